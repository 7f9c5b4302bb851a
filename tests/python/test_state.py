"""State for each sequence, written in place, and methods that share it."""

import concurrent.futures
import copy
import math
import sys

import pytest
import torch
import transformers
from torch import nn

import cupola
from bench.weights import randomise
from binaries import BUILD, SOURCE, execute, export
from cupola.accuracy import assert_matches
from small_models import Counter
from test_models import local_copy


def test_each_sequence_has_its_own_state(device):
    x = torch.ones(4, device=device)
    first = cupola.compile(Counter().to(device), inputs=[x])
    first(x)
    second = first.new_sequence()
    assert [float(f(x)[0]) for f in (second, first, second, second)] == [2, 4, 4, 6]
    second.reset_state()
    assert [float(f(x)[0]) for f in (second, first)] == [2, 6]
    del first
    assert float(second(x)[0]) == 4


def delays(m, x):
    y, m.older, m.newer = x - m.older, m.newer, x
    return y


def returns_the_old_value(m, x):
    old, m.older = m.older, x * 2
    return old, old[:1]


def keeps_a_view_of_the_old_value(m, x):
    old, m.newer = m.newer.view(-1), x * 2
    y, m.older = x + m.older, old
    return y


def swaps(m, x):
    m.newer.add_(x)
    m.older, m.newer = m.newer, m.older
    return m.newer * 2


class Assigns(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.register_buffer("newer", torch.zeros(2))
        self.register_buffer("older", torch.zeros(2))
        self.step = step

    def forward(self, x):
        return self.step(self, x)


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("step", [delays, returns_the_old_value, keeps_a_view_of_the_old_value, swaps])
def test_an_assignment_to_a_buffer_leaves_its_old_tensor_as_it_was(step, is_nested):
    model = (nn.Sequential(Assigns(step)) if is_nested else Assigns(step)).eval()
    fast = cupola.compile(model, inputs=[torch.ones(2)], require_full_compilation=True)
    for x in torch.randn(4, 2):
        torch.testing.assert_close(fast(x), model(x))


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(256, 512)
        self.register_buffer("rows", torch.zeros(8, 512))

    def write(self, x, at):
        self.rows[at] = self.linear(x)
        return at + 1

    def read(self, x):
        return self.linear(x) + self.rows.sum(0)

    def twice(self, x):
        return self(x) * 2

    def forward(self, x):
        return x + 1


def test_methods_share_weights_and_state_also_in_their_file(device, tmp_path):
    model, x, at = Memory().eval().to(device), torch.randn(2, 256, device=device), torch.tensor([5, 1], device=device)
    compiled = cupola.compile_methods(model, {"read": [x], "write": {"x": x, "at": at}, "twice": [x]})
    cupola.save(compiled, tmp_path / "memory.cupola")
    weight_bytes = model.linear.weight.nbytes
    # A GPU's file also holds its kernels.
    assert device == "cuda" or (tmp_path / "memory.cupola").stat().st_size < 1.9 * weight_bytes
    for fast in (compiled, cupola.load(tmp_path / "memory.cupola", device), copy.deepcopy(compiled.write).read):
        eager, other = copy.deepcopy(model), fast.new_sequence()
        assert fast.write.inspect()["memory"]["weight_bytes"] < weight_bytes / 2
        with torch.no_grad():
            assert torch.equal(fast.write(x, at), eager.write(x, at))
            torch.testing.assert_close(fast(x), eager.read(x))
            torch.testing.assert_close(other.read(x), model.read(x))
            torch.testing.assert_close(fast.twice(x), eager.twice(x))
            eager.linear.weight.mul_(2)
            fast.write.refit({"linear.weight": eager.linear.weight})
            torch.testing.assert_close(fast.read(x), eager.read(x))
    with pytest.raises(cupola.InvalidArgumentError, match="no method 'erase'; it has read, write, twice"):
        compiled.method("erase")


def test_what_one_method_leaves_for_another_outside_a_buffer_is_refused():
    class Remembers(nn.Module):
        features = 0

        def encode(self, x):
            self.features = x * 3
            return x + 1

        def decode(self, x):
            return x + self.features

    for names in (("encode", "decode"), ("decode", "encode")):
        with pytest.raises(cupola.AccuracyError, match=r"'decode'.*registered buffer"):
            cupola.compile_methods(Remembers().eval(), dict.fromkeys(names, (torch.ones(4),)))


class Total(nn.Module):
    def __init__(self, adds):
        super().__init__()
        self.scale, self.adds = nn.Parameter(torch.full([2], 2.0), requires_grad=False), adds
        self.register_buffer("total", torch.full([2], 100.0))

    def forward(self, x):
        return self.total.add_(x * self.scale) + 0 if self.adds else self.total + x * self.scale


def test_methods_sequences_and_refits_from_cpp(device, tmp_path):
    for name in ("add", "read"):
        export(tmp_path / f"{name}.pt2", Total(name == "add"), torch.ones(2))
    assert execute(BUILD / "bin" / "model_client", tmp_path, device).stdout == (
        "add read scale:2 total:2 102 104 102 105 104 109 105 102 the model has no weight named 'scales'"
    )


class Cache(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.register_buffer("cache", torch.randn(2, 1000, 8))
        self.step = step

    def forward(self, x, at):
        return self.step(self.cache, x, at)


def by_index(cache, x, at):
    return cache.index_copy_(1, at, x)[:, at] * 2


def layer_by_layer(cache, x, at):
    cache[0, at] = x[0]
    seen = cache[0].sum(0)
    cache[1, at] = x[1] + seen
    return cache[1].amax(0)


def accumulating(cache, x, at):
    cache[:, 3:5] = x
    return cache.index_add_(1, at, x).sum(1)


def read_before(cache, x, at):
    before = cache.sum(1)
    cache[:, at] = x
    return before + cache.sum(1)


def returns_the_old_rows(cache, x, at):
    old = cache[:, at]
    cache[:, at] = x
    return old + 1


def swaps_rows(cache, x, at):
    cache[:, at] = cache[:, at.flip(0)] + x
    return cache.sum(1)


@pytest.mark.parametrize(
    "step", [by_index, layer_by_layer, accumulating, read_before, returns_the_old_rows, swaps_rows]
)
def test_a_write_to_some_rows_is_right_and_copies_nothing(device, step):
    model, x = Cache(step).eval().to(device), torch.randn(2, 2, 8, device=device)
    fast = cupola.compile(model, inputs=[x, torch.tensor([0, 1], device=device)], check=False)
    for rows in ([4, 999], [999, 2], [2, 4]):
        at = torch.tensor(rows, device=device)
        torch.testing.assert_close(fast(x, at), model(x, at), rtol=1e-4, atol=1e-3)
    # The last two read old rows in or after the kernel that writes, and so work on a copy.
    if step not in (returns_the_old_rows, swaps_rows):
        assert fast.inspect()["memory"]["arena_bytes"] < model.cache.nbytes / 4


def test_attention_never_reads_the_empty_part_of_a_cache(device):
    class Attend(nn.Module):
        def forward(self, q, cache, length):
            seen = torch.arange(608, device=q.device) < length + torch.arange(q.shape[2], device=q.device)[:, None]
            return nn.functional.scaled_dot_product_attention(q, cache, cache, seen)

    for queries, dtype in ((1, torch.float16), (20, torch.float16), (3, torch.float32)):
        q, cache = (torch.randn(1, 2, rows, 32, device=device, dtype=dtype) for rows in (queries, 608))
        fast = cupola.compile(Attend().eval(), inputs=[q, cache, torch.tensor(500, device=device)])
        for length in (1, 17, 300):
            poisoned, count = cache.clone(), torch.tensor(length, device=device)
            poisoned[:, :, length + queries - 1 :] = math.nan
            assert_matches(lambda q, _, n, f=fast, c=poisoned: f(q, c, n), Attend(), q, cache, count)


CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(
        hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2
    ),
    "gpt2": lambda: transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, tie_word_embeddings=False),
    "mistral": lambda: transformers.MistralConfig(
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        sliding_window=6,
    ),
}


@pytest.mark.parametrize("family", CONFIGS)
def test_greedy_generation_gives_eagers_tokens(device, family, tmp_path):
    config = CONFIGS[family]()
    config.vocab_size, config.eos_token_id, config.bos_token_id = 200, None, None
    model = randomise(transformers.AutoModelForCausalLM.from_config(config), [torch.zeros(1, 2).long()]).to(device)
    cupola.save(cupola.generation.compile(model, max_length=32, optimization_level=0), tmp_path / "model.cupola")
    fast = cupola.load(tmp_path / "model.cupola", device)

    # The rotation of a layer's queries and the writes of its key and value are one kernel.
    works = [group["work"] for group in fast.inspect()["groups"]]
    before_attention = [works[i - 2 : i] for i, work in enumerate(works) if work.startswith("attention")]
    assert len(before_attention) == config.num_hidden_layers
    # On a GPU, other small steps may be moved beside these. On the CPU, the first layer also checks the indices.
    later = before_attention[1:]
    assert device == "cuda" or all("matmul" in first and "pointwise" in then for first, then in later)

    prompts = [[7], [1, 50, 3], list(range(100, 120))]
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda prompt: list(cupola.generation.greedy(fast, prompt, 13)), prompts)
    for prompt, tokens in zip(prompts, results, strict=True):
        expected = model.generate(torch.tensor([prompt], device=device), max_new_tokens=13, do_sample=False)
        assert prompt + tokens == expected[0].tolist() and len(set(tokens)) > 2

    for prompt in (expected[0, :20], expected[:, :20], expected[:, :20].cpu().numpy(), prompts[2:]):
        assert list(cupola.generation.greedy(fast, prompt, 13)) == tokens
    for prompt in (expected.repeat(2, 1), prompts, "text", [0.5], {"input_ids": expected}, expected[:, :0]):
        with pytest.raises(cupola.InvalidArgumentError, match="prompt"):
            cupola.generation.greedy(fast, prompt, 1)
    with pytest.raises(cupola.InvalidArgumentError, match="exceed the max_length of 32"):
        cupola.generation.greedy(fast, prompts[2], 14)
    fast.prefill(torch.zeros(1, 32, dtype=torch.int64, device=device))
    with pytest.raises(cupola.IndexOutOfRangeError):
        fast.decode(torch.zeros(1, 1, dtype=torch.int64, device=device))
        fast.synchronize()
    fast.refit(model.state_dict())


@pytest.mark.slow
def test_the_example_generates_eagers_text_with_a_pretrained_model(device, request):
    if device != "cpu" and not request.config.getoption("--endurance"):
        pytest.skip("needs --endurance")
    model = local_copy("SmolLM2-135M-Instruct") or "HuggingFaceTB/SmolLM2-135M-Instruct"
    example = SOURCE / "examples" / "generate.py"
    printed = execute(
        sys.executable, example, "--model", model, "--device", device, "--tokens", "30", "--compare"
    ).stdout
    assert "blue" in printed and "gives the same tokens" in printed


def test_generation_refuses_what_is_no_causal_language_model():
    config = transformers.T5Config(vocab_size=20, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    for model in (transformers.T5ForConditionalGeneration(config), torch.nn.Linear(2, 2)):
        with pytest.raises(cupola.UnsupportedError, match=f"{type(model).__name__} is no .* causal language model"):
            cupola.generation.compile(model.eval(), max_length=8)


def test_a_bad_token_leaves_a_sequence_as_it_was():
    config = CONFIGS["llama"]()
    config.vocab_size, config.eos_token_id, config.bos_token_id = 200, None, None
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    fast = cupola.generation.compile(model, max_length=8, optimization_level=0, check=False)
    tokens = torch.tensor([[1, 50, 3, 9]])
    fast.prefill(tokens[:, :3])
    for method, bad in ((fast.decode, [200]), (fast.prefill, [4, 200]), (fast.prefill, [4] * 6)):
        with pytest.raises(cupola.IndexOutOfRangeError):
            method(torch.tensor([bad]))
    torch.testing.assert_close(fast.decode(tokens[:, 3:]), model(tokens).logits[:, -1])
