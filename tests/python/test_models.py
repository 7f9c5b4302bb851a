"""Whole models against eager."""

import os
from pathlib import Path

import pytest
import torch

import cupola
from bench import zoo
from cupola import accuracy


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def check_case(case, device, dtype):
    model = case.model(device, dtype)
    # The check is made below, on inputs that the compiler has not seen.
    fast = cupola.compile(model, inputs=case.inputs(device, dtype), check=False, require_full_compilation=True)
    report = accuracy.assert_matches(fast, model, *case.inputs(device, dtype, seed=1))
    assert dtype == torch.bfloat16 or report.bound < zoo.LOOSEST_FLOAT16_BOUND
    return fast


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@each(zoo.SMALL)
def test_small_model(case, device, dtype):
    check_case(case, device, dtype)


@pytest.mark.gpu
@each(zoo.SMALL)
def test_small_model_as_on_other_gpus(case, monkeypatch):
    monkeypatch.setenv("CUPOLA_CUDA_TACTICS", "-hopper")
    tactics = [group["tactic"] for group in check_case(case, "cuda", torch.float16).inspect()["groups"]]
    assert any(tactic.startswith(("cublaslt", "cudnn")) for tactic in tactics)
    assert not any("hopper" in tactic or "wgmma" in tactic for tactic in tactics)


@pytest.mark.slow
@each(zoo.BATCH_ONE)
def test_full_size_model_on_the_cpu(case):
    check_case(case, "cpu", torch.float32)


@pytest.mark.slow
@pytest.mark.gpu
@each(zoo.BATCH_ONE + zoo.LARGE + zoo.HELD_OUT)
def test_benchmark_case_on_the_gpu(case):
    check_case(case, "cuda", case.dtype)


def local_copy(name):
    """CUPOLA_TEST_MODELS names a folder of saved models, for a machine that cannot reach Hugging Face."""
    root = os.environ.get("CUPOLA_TEST_MODELS")
    if root and not (Path(root) / name).is_dir():
        pytest.skip(f"CUPOLA_TEST_MODELS has no {name}")
    return root and str(Path(root) / name)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_pretrained_resnet18_on_photographs(device, dtype):
    import PIL.Image
    import skimage.data
    import timm

    folder = local_copy("resnet18.a1_in1k")
    model = timm.create_model(f"local-dir:{folder}" if folder else "resnet18.a1_in1k", pretrained=True)
    model = model.to(device, dtype).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    photographs = [skimage.data.chelsea(), skimage.data.coffee(), skimage.data.astronaut(), skimage.data.rocket()]
    batch = torch.stack([transform(PIL.Image.fromarray(pixels)) for pixels in photographs]).to(device, dtype)

    fast = cupola.compile(model, inputs=[torch.randn_like(batch)], check=False, require_full_compilation=True)
    accuracy.assert_matches(fast, model, batch)
    cat, coffee = fast(batch).argmax(1)[:2].tolist()
    assert 281 <= cat <= 285  # ImageNet's house cats
    assert coffee == 967  # espresso


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_pretrained_minilm_on_padded_sentences(device, dtype):
    import transformers

    source = local_copy("all-MiniLM-L6-v2") or "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(source).to(device, dtype).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)

    def encode(*sentences):
        return dict(tokenizer(list(sentences), padding="max_length", max_length=20, return_tensors="pt").to(device))

    # The example has no padding, so an engine that dropped the mask would fail below.
    example = {name: torch.ones_like(ids) for name, ids in encode("a", "b", "c").items()}
    fast = cupola.compile(model, kwarg_inputs=example, require_full_compilation=True)
    batch = encode("A cat sleeps.", "The kitten is having a long nap on the sofa.", "Interest rates rose again in May.")
    accuracy.assert_matches(fast, model, **batch)

    states = fast(**batch).last_hidden_state.float() * batch["attention_mask"][..., None]
    cat, kitten, rates = torch.nn.functional.normalize(states.sum(1))
    assert cat @ kitten > cat @ rates + 0.3
