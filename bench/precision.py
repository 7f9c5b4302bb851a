"""What lower precision costs pretrained models, and what INT8 gains on the CPU: python -m bench.precision

Each check prints its figures, and the exit status says whether all that ran met their targets.
"""

import argparse
import os
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

import cupola

# Photographs that come with scikit-image. No crop that is judged shares a photograph with one that calibrates.
CALIBRATION_PHOTOGRAPHS = ("astronaut.png", "rocket.jpg", "ihc.png", "coins.png", "grass.png", "clock_motion.png")
JUDGED_PHOTOGRAPHS = ("chelsea.png", "coffee.png", "motorcycle_left.png", "camera.png")
CONFIDENT = 0.7  # the probability of float32's top class
JUDGED_CROPS = 500


class MissingModelError(Exception):
    pass


def source_of(name: str) -> str:
    """CUPOLA_TEST_MODELS names a folder of saved models, for a machine that cannot reach Hugging Face."""
    root = os.environ.get("CUPOLA_TEST_MODELS")
    if not root:
        return name
    folder = Path(root) / name.partition("/")[2]
    if not folder.is_dir():
        raise MissingModelError(f"CUPOLA_TEST_MODELS has no {folder.name}")
    return str(folder)


def crops(names: Sequence[str], batch: int) -> Iterator[torch.Tensor]:
    """Endless batches of seeded random crops, normalised as for ImageNet."""
    import PIL.Image
    import skimage.data
    from torchvision.transforms import v2

    images = [PIL.Image.open(Path(skimage.data.__file__).parent / name).convert("RGB") for name in names]
    transform = v2.Compose(
        [
            v2.RandomResizedCrop(224, scale=(0.3, 1)),
            v2.RandomHorizontalFlip(),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )
    for first in range(0, sys.maxsize, batch):
        torch.manual_seed(first)
        yield torch.stack([transform(images[i]) for i in torch.randint(len(images), (batch,))])


def sentences(count: int) -> list[str]:
    """From Python's language reference, which every installation has."""
    from pydoc_data.topics import topics

    text = " ".join(" ".join(topics.values()).split())
    found = sorted({s for s in re.split(r"(?<=\.) ", text) if re.fullmatch(r"[A-Z][a-z ,\-]{40,150}\.", s)})
    order = torch.randperm(len(found), generator=torch.Generator().manual_seed(0))
    return [found[i] for i in order[:count]]


def resnet(name: str) -> nn.Module:
    import timm

    source = source_of(f"timm/{name}.a1_in1k")
    model: nn.Module = timm.create_model(f"local-dir:{source}" if os.path.isdir(source) else f"hf-hub:{source}", True)
    return model.eval()


def calibration_crops() -> list[torch.Tensor]:
    return list(next(crops(CALIBRATION_PHOTOGRAPHS, 128)).split(8))


def precisions(narrow: torch.dtype, device: str) -> set[torch.dtype]:
    return {narrow, torch.float16} if device == "cuda" else {narrow}


def summary(fast: cupola.CompiledModule) -> str:
    return f"    {fast.inspect()['precision']['summary']}"


def check_resnet(options: argparse.Namespace) -> bool:
    """INT8 against float32's top class, on the crops where that is confident."""
    device, batch = options.device, 32 if options.device == "cuda" else 2
    model, data = resnet(options.resnet).to(device), calibration_crops()
    x = torch.zeros(batch, 3, 224, 224, device=device)
    narrow = cupola.compile(model, inputs=[x], enabled_precisions=precisions(torch.int8, device), calibrator=data)
    exact = model if device == "cuda" else cupola.compile(model, inputs=[x])
    seen = judged = agreed = 0
    for images in crops(JUDGED_PHOTOGRAPHS, batch):
        probability, label = exact(images.to(device)).softmax(1).max(1)
        confident = probability >= CONFIDENT
        seen, judged = seen + batch, judged + int(confident.sum())
        agreed += int((confident & (narrow(images.to(device)).argmax(1) == label)).sum())
        if judged >= JUDGED_CROPS:
            break
    print(f"{options.resnet} in int8 agrees on {agreed} of {judged} confident crops ({agreed / judged:.1%}), of {seen}")
    print(summary(narrow))
    return agreed >= 0.98 * judged


def check_minilm(options: argparse.Namespace) -> bool:
    """The cosine between narrow and float32 sentence embeddings."""
    import transformers

    source = source_of("sentence-transformers/all-MiniLM-L6-v2")
    model = transformers.AutoModel.from_pretrained(source, dtype=torch.float32).to(options.device).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    encoded = tokenizer(sentences(264), padding="max_length", truncation=True, max_length=32, return_tensors="pt")
    batches = [{k: v[i : i + 8].to(options.device) for k, v in encoded.items()} for i in range(0, 264, 8)]
    calibration, judged = batches[:8], batches[8:]

    def embed(run: Callable[..., Any]) -> torch.Tensor:
        return torch.cat([(run(**b).last_hidden_state * b["attention_mask"][..., None]).sum(1) for b in judged])

    expected, met = embed(model), True
    for dtype in (torch.int8, torch.float8_e4m3fn):
        settings: dict[str, Any] = {"enabled_precisions": precisions(dtype, options.device), "calibrator": calibration}
        fast = cupola.compile(model, kwarg_inputs=calibration[0], **settings)
        cosines = torch.cosine_similarity(embed(fast), expected)
        print(f"MiniLM in {dtype}: mean cosine {cosines.mean():.4f}, least {cosines.min():.4f}, of {len(cosines)}")
        print(summary(fast))
        met &= bool(cosines.mean() >= 0.99)
    return met


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float(((actual.float() - expected).norm() / expected.norm()).detach())


def check_t5(options: argparse.Namespace) -> bool:
    """T5's residual stream outgrows float16."""
    import transformers

    source = source_of("google-t5/t5-small")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(source, dtype=torch.float32).to(options.device).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)

    def encode(texts: list[str]) -> dict[str, Any]:
        prompts = [f"summarize: {text}" for text in texts]
        inputs = tokenizer(prompts, padding="max_length", truncation=True, max_length=40, return_tensors="pt")
        targets = tokenizer(texts, truncation=True, max_length=8, return_tensors="pt").input_ids
        targets = nn.functional.pad(targets[:, :-1], (1, 0), value=model.config.decoder_start_token_id)
        return {**inputs.to(options.device), "decoder_input_ids": targets.to(options.device), "use_cache": False}

    texts = sentences(8)
    fast = cupola.compile(model, kwarg_inputs=encode(texts[:4]), enabled_precisions={torch.float16})
    actual, expected = fast(**encode(texts[4:])).logits, model(**encode(texts[4:])).logits
    error, same = relative_error(actual, expected), (actual.argmax(-1) == expected.argmax(-1)).float().mean()
    print(f"T5-small in float16: relative error {error:.2g}; the top token agrees in {same:.0%}")
    print(summary(fast))
    return error < 5e-3


class Block(nn.Module):
    """`gain` changes the size of the hidden values, but not the result."""

    def __init__(self, width: int, gain: float) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.gain = gain

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = x + self.down(torch.relu(self.up(self.norm(x)) * self.gain)) / self.gain
        return result


def overflowing_model() -> nn.Module:
    """Eight blocks, of which the seventh passes 65,504."""
    blocks = nn.Sequential(*(Block(64, 1e5 if number == 6 else 1) for number in range(8)))
    model = nn.Sequential()
    model.add_module("blocks", blocks)
    return model.eval()


def check_overflow(options: argparse.Namespace) -> bool:
    """A planted overflow."""
    model = overflowing_model().to(options.device)
    example, x = torch.randn(2, 16, 64, device=options.device)
    fast = cupola.compile(model, inputs=[example], enabled_precisions={torch.float16})
    error = relative_error(fast(x), model(x))
    finite = bool(model.half()(x.half()).isfinite().all())
    print(f"An overflow in blocks.6: relative error {error:.2g}; .half() gives {'finite values' if finite else 'NaN'}")
    print(summary(fast))
    named = {".".join(kept["module"].split(".")[:2]) for kept in fast.inspect()["precision"]["float32"]}
    return error < 2e-3 and named == {"blocks.6"}


def onnx_runtime_calls(model: nn.Module, x: torch.Tensor, data: list[torch.Tensor]) -> dict[str, Callable[[], Any]]:
    """Its static quantisation, with a scale for each channel of the weights."""
    import onnxruntime
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        feeds = ({"x": image[None].numpy()} for image in data[0])

        def get_next(self) -> Any:
            return next(self.feeds, None)

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    with tempfile.TemporaryDirectory() as folder:
        wide, narrow = f"{folder}/wide.onnx", f"{folder}/narrow.onnx"
        torch.onnx.export(model, (x,), wide, input_names=["x"], dynamo=False)
        quantization.quantize_static(
            wide, narrow, Reader(), per_channel=True, activation_type=quantization.QuantType.QUInt8
        )
        sessions = [onnxruntime.InferenceSession(path, settings) for path in (wide, narrow)]
    feed = {"x": x.numpy()}
    return {
        "ONNX Runtime float32": lambda: sessions[0].run(None, feed),
        "ONNX Runtime int8": lambda: sessions[1].run(None, feed),
    }


def check_speed(options: argparse.Namespace) -> bool:
    """ResNet at batch 1 on the CPU. The contenders take turns, so that a change of clock speed meets them all."""
    model, data = resnet(options.resnet), calibration_crops()
    x = next(crops(JUDGED_PHOTOGRAPHS, 1))
    wide = cupola.compile(model, inputs=[x])
    narrow = cupola.compile(model, inputs=[x], enabled_precisions={torch.int8}, calibrator=data)
    calls = {"Cupola float32": lambda: wide(x), "Cupola int8": lambda: narrow(x)} | onnx_runtime_calls(model, x, data)
    clock = time.process_time if options.cpu_time else time.perf_counter
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(6):
        for name, call in calls.items():
            call()
            for _ in range(5):
                start = clock()
                call()
                times[name].append(clock() - start)
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    gain = medians["Cupola float32"] / medians["Cupola int8"]
    figures = ", ".join(f"{name} {seconds * 1e3:.1f} ms" for name, seconds in medians.items())
    print(f"{options.resnet} on {torch.get_num_threads()} threads: {figures}; int8 is {gain:.2f}x float32")
    print(summary(narrow))
    return gain >= 2.5


CHECKS = {
    "resnet": check_resnet,
    "minilm": check_minilm,
    "t5": check_t5,
    "overflow": check_overflow,
    "speed": check_speed,
}


def outcome_of(name: str, options: argparse.Namespace) -> str:
    """A check that cannot run, or that fails, does not stop the others."""
    try:
        return "Met" if CHECKS[name](options) else "Missed"
    except MissingModelError as error:
        print(f"{name}: {error}")
        return "Not run"
    except cupola.CupolaError as error:
        print(f"{name}: {error}")
        return "Missed"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.precision", description=__doc__)
    parser.add_argument("checks", nargs="*", help=f"any of {', '.join(CHECKS)}; on a GPU, t5 and speed are left out")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--resnet", choices=["resnet18", "resnet50"], help="resnet50 on the CPU, and resnet18 on a GPU")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    options = parser.parse_args()
    if unknown := set(options.checks) - set(CHECKS):
        parser.error(f"there is no check named {', '.join(unknown)}")
    on_cpu = options.device == "cpu"
    options.resnet = options.resnet or ("resnet50" if on_cpu else "resnet18")
    names = options.checks or (list(CHECKS) if on_cpu else ["resnet", "minilm", "overflow"])
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # the reference is true float32
    with torch.no_grad(), cupola.logging.errors():
        outcomes = {name: outcome_of(name, options) for name in names}
    for name, outcome in outcomes.items():
        print(f"{outcome}: {name}")
    return "Missed" in outcomes.values() or "Met" not in outcomes.values()


if __name__ == "__main__":
    sys.exit(main())
