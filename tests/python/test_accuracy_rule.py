"""The rule that every other test leans on must itself reject wrong answers."""

import dataclasses
import itertools

import pytest
import torch

from bench import zoo
from cupola import accuracy
from small_models import Counter, compiled, mlp, module_of


@pytest.fixture
def expected():
    return accuracy.baseline(mlp("cpu").half(), [torch.randn(512, 16).half()])


def test_eager_and_the_rounded_precise_answer_pass(expected):
    assert expected.precise.dtype == torch.float32
    assert 0 < accuracy.compare(expected.eager, expected).error < 2e-3
    assert accuracy.compare(expected.precise.half(), expected).ok


def _with_element(tensor, value):
    changed = tensor.clone()
    changed[-1, -1] = value
    return changed


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda y: y * 1.01, "relative error"),
        (lambda y: _with_element(y, y[-1, -1] + 0.08), "1 of 4096 elements"),
        (lambda y: _with_element(y, torch.nan), "is nan"),
        (lambda y: _with_element(y, torch.inf), "is inf"),
        (lambda y: y.float(), "torch.float32"),
        (lambda y: y[None], "[1, 512, 8]"),
        (lambda y: (y,), "the result is a"),
    ],
)
def test_wrong_answers_fail(expected, spoil, message):
    assert message in accuracy.compare(spoil(expected.eager), expected).problem


@pytest.mark.parametrize("value", [1.25, torch.nan])
def test_a_large_result_is_judged_as_a_whole(value):
    eager = torch.cat([torch.zeros(100_000), torch.ones(200_000), torch.tensor([-torch.inf])]).half()
    expected, actual = accuracy.Baseline(eager, eager.float()), eager.clone()
    actual[:100_000] = 2**-12
    assert accuracy.compare(actual, expected).error == pytest.approx(2**-12.5)
    actual[-2] = value
    assert "wrong in 1 of 300001 elements: element 299999 is" in accuracy.compare(actual, expected).problem


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("spoiled", [slice(None), slice(1)])
def test_what_passes_beside_eager_alone_meets_the_rule(dtype, spoiled):
    """Both errors point the same way, which is the worst case."""
    floor, precise = accuracy.floor_for([torch.empty(0, dtype=dtype)], torch.device("cpu")), torch.ones(10_000).double()
    verdicts = set()
    for theirs, ours in itertools.product(torch.logspace(-1.5, 1.5, 31).double() * floor, repeat=2):
        eager, actual = precise.clone(), precise.clone()
        eager[spoiled] += theirs
        actual[spoiled] += theirs + ours
        rough = accuracy.compare(actual, accuracy.Baseline(eager, eager, floor, is_rough=True)).ok
        verdicts.add((rough, accuracy.compare(actual, accuracy.Baseline(eager, precise, floor)).ok))
    assert verdicts == {(True, True), (False, True), (False, False)}


def test_zeros_from_eager_decide_nothing_alone():
    zeros = torch.zeros(4).half()
    assert accuracy.compare(zeros, accuracy.Baseline(zeros, zeros, is_rough=True)).ok
    assert not accuracy.compare(zeros + 1e-4, accuracy.Baseline(zeros, zeros, is_rough=True)).ok


@pytest.mark.parametrize(("offset", "expected"), [(0.0, False), (1000.0, True)])
def test_the_check_runs_in_higher_precision_only_where_that_decides(offset, expected, device):
    """Eager rounds the sum to float16, and the engine does not."""
    types = set()

    def forward(x):
        types.add(x.dtype)
        return x + offset - offset

    compiled(forward, torch.randn(256, device=device).half())
    assert (torch.float32 in types) == expected


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("window", [{"padding": 3}, {"stride": (2, 1), "dilation": 2}, {"stride": (2,)}])
def test_a_baseline_has_eagers_depthwise_convolution(window, dtype, layout, device):
    model = torch.nn.Conv2d(16, 32, (7, 3), groups=16, **window).to(device, dtype).requires_grad_(False)
    x = torch.randn(2, 16, 20, 20).to(device, dtype, memory_format=layout)
    eager, expected = model(x), accuracy.baseline(model, [x])
    assert expected.eager.stride() == eager.stride()
    assert expected.precise.dtype != dtype
    assert accuracy.compare(eager, expected).ok


def test_eagers_own_special_values_must_be_matched():
    expected = accuracy.baseline(torch.log, [torch.tensor([0.0, -1.0, 2.0])])
    assert accuracy.compare(expected.eager, expected).ok
    assert not accuracy.compare(expected.eager.nan_to_num(), expected).ok
    assert not accuracy.compare(expected.eager.abs(), expected).ok


def test_a_difference_too_large_for_float64_fails():
    eager = torch.tensor([torch.finfo(torch.float64).min, 1], dtype=torch.float64)
    assert not accuracy.compare(-eager, accuracy.Baseline(eager, eager)).ok


def test_the_lowest_float_does_not_widen_the_bound():
    def mask(x):
        return x.masked_fill(x < 0, torch.finfo(x.dtype).min)

    expected = accuracy.baseline(mask, [torch.randn(100).half()])
    assert not accuracy.compare(torch.zeros(100).half(), expected).ok


def test_casts_in_the_model_do_not_lower_the_reference():
    x = torch.rand(100)
    assert torch.equal(accuracy.baseline(lambda x: x.half().float(), [x]).precise, x.double())


def test_integers_are_exact_unless_rounding_decides_them():
    scores = torch.tensor([[1.0, 1.0, 0.0], [0.0, 1.0, 2.0]])
    tolerant = accuracy.baseline(lambda x: (x * 3).argmax(1), [scores], ties=True)
    assert accuracy.compare(torch.tensor([1, 2]), tolerant).ok
    assert not accuracy.compare(torch.tensor([0, 1]), tolerant).ok
    exact = accuracy.baseline(lambda x: x % 64, [torch.tensor([2**53 + 63])], ties=True)
    assert not accuracy.compare(torch.tensor([0]), exact).ok


def test_only_random_outputs_are_excused():
    x = torch.ones(8)
    state = torch.get_rng_state()
    expected = accuracy.baseline(lambda x: (torch.rand_like(x), x + 1), [x])
    assert torch.equal(state, torch.get_rng_state())
    assert accuracy.compare((x / 2, x + 1), expected).ok
    assert not accuracy.compare((x / 2, x + 2), expected).ok


def test_the_model_and_its_inputs_are_left_unchanged():
    model, x = Counter(), torch.ones(4)
    accuracy.baseline(model, [x])
    accuracy.baseline(module_of(lambda x: x.mul_(2)), [x])
    assert model.total.eq(0).all()
    assert x.eq(1).all()


def _skip_block(block, args, _):
    shortcut = getattr(block, "downsample", None)
    return args[0] if shortcut is None else shortcut(args[0]).relu()


@pytest.mark.slow
@pytest.mark.parametrize("case", zoo.BATCH_ONE, ids=lambda case: case.name)
def test_dropping_any_block_fails_the_check(case):
    model, inputs = case.model("cpu", torch.float32), case.inputs("cpu", torch.float32)
    # Eager float16 takes minutes on a CPU, so this uses a bound that is looser than any that float16 gets.
    expected = dataclasses.replace(accuracy.baseline(model, inputs), floor=zoo.LOOSEST_FLOAT16_BOUND)

    def verdict():
        with torch.no_grad():
            return accuracy.compare(model(*inputs), expected)

    assert verdict().ok
    kinds = ("Bottleneck", "BertLayer", "EncoderBlock", "GPT2Block", "CNBlock")
    blocks = {name: m for name, m in model.named_modules() if type(m).__name__ in kinds}
    assert len(blocks) >= 12
    for name, block in blocks.items():
        with block.register_forward_hook(_skip_block):
            assert not verdict().ok, name
