"""Whole kinds of fault that compilers have: lost writes, rounded integers, overflowing halves and frozen randomness."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cupola
from cupola.accuracy import assert_matches
from small_models import Counter, compiled, module_of


def check(function, *inputs):
    model = module_of(function)
    assert_matches(cupola.compile(model, inputs=inputs, check=False, require_full_compilation=True), model, *inputs)


@pytest.mark.parametrize(
    ("kernel", "stride", "dilation"), [(3, 2, 1), (4, 2, 1), (2, 3, 1), (3, 1, 2), (3, 2, 2), (4, 3, 2), ((3, 4), 2, 1)]
)
def test_a_transposed_convolution_spreads_an_infinity_no_further_than_its_taps(device, kernel, stride, dilation):
    layer = (
        nn.ConvTranspose2d(4, 6, kernel, stride, padding=1, dilation=dilation, groups=2).eval().requires_grad_(False)
    )
    x = torch.randn(2, 4, 9, 8)
    x[0, 1, 4, 3] = x[1, 2, 0, 7] = torch.inf
    reached = (
        F.conv_transpose2d(x.isinf().float(), torch.ones_like(layer.weight), None, stride, 1, 0, 2, dilation) > 0.5
    )
    expected = layer(x.nan_to_num(posinf=0))
    actual = cupola.compile(layer.to(device), inputs=[x.to(device)], check=False)(x.to(device)).cpu()
    assert torch.equal(actual.isinf(), reached)
    torch.testing.assert_close(actual[~reached], expected[~reached], atol=5e-3, rtol=5e-3)


def test_integers_are_exact(device):
    def divisions(a, b, large):
        return a / b, a // b, torch.div(a, b, rounding_mode="trunc"), a % b, a.fmod(b), large % 64, large + 1

    inputs = [torch.tensor([value], device=device) for value in (-9, 4, 2**53 + 63)]
    assert [t.item() for t in compiled(divisions, *inputs)(*inputs)] == [-2.25, -3, -2, 3, -1, 63, 2**53 + 64]


def writes_through_views(x):
    base = x * 2
    row, flat, turned, window = base[1], base.view(-1), base.mT, base.as_strided((2, 2), (7, 1), 1)
    before = base + 0
    row.add_(10)
    turned[2] = -1
    flat[::5].mul_(3)
    turned.relu_()
    base.diagonal().zero_()
    window.sub_(1)
    base.split(2, 1)[1].copy_(x[:, :2])
    return before, base, row, flat, turned, window


def writes_to_copies(x):
    base = x * 2
    for copy in (base.mT.reshape(-1), base.mT.contiguous(), base.clone(), base[:, :2].flatten(), base.double()):
        copy.add_(1)
    for view in (base.reshape(-1), base.contiguous(), base[1:].flatten(), base.float(), base.detach()):
        view.mul_(2)
    # A pointwise result keeps its operand's layout, so this one is a view only once it is turned back.
    turned = x.mT + 1
    turned.reshape(-1).zero_()
    turned.mT.reshape(-1).neg_()
    return base, turned


def writes_by_index(x):
    base = x.clone()
    rows = torch.tensor([2, -4], device=x.device)
    base[rows] = x[:2]
    base[:, rows] += 1
    base[base > 1] = 0.5
    base[1:3].masked_fill_(x[:2] < 0, -7)
    base.mT.index_add_(1, rows.abs() // 2, x[:2].mT)
    return base


def writes_of_shape_and_type(x):
    base, counts = x.clone(), torch.ones_like(x, dtype=torch.int32)
    base.t_().unsqueeze_(0)
    counts[0] = x[0] * 3
    counts &= 6
    total = torch.empty_like(x)
    torch.add(x, counts, out=total)
    return base, counts, total


@pytest.mark.parametrize(
    "function", [writes_through_views, writes_to_copies, writes_by_index, writes_of_shape_and_type]
)
def test_writes_show_where_they_do_in_eager(device, function):
    check(function, torch.randn(4, 6, device=device))


@pytest.mark.parametrize("decompose", [False, True])
def test_writes_to_inputs_reach_the_caller(device, decompose):
    def swap_and_scale(a, b):
        old = a.clone()
        a.copy_(b)
        b[:, 1:].copy_(old[:, :-1])
        return a.mT.mul_(2).sum(0)

    def inputs():
        return torch.arange(6.0, device=device).view(2, 3), torch.full((2, 3), -1.0, device=device)

    program = torch.export.export(module_of(swap_and_scale), inputs())
    fast = cupola.compile(program.run_decompositions() if decompose else program, inputs=inputs())
    ours, eager = inputs(), inputs()
    torch.testing.assert_close((fast(*ours), ours), (swap_and_scale(*eager), eager), rtol=0, atol=0)


@pytest.mark.parametrize("decompose", [False, True])
def test_a_buffer_keeps_its_value_between_calls(device, decompose):
    x = torch.arange(4.0, device=device)
    program = torch.export.export(Counter().to(device), (x,))
    fast = cupola.compile(program.run_decompositions() if decompose else program, inputs=[x])
    for calls in (1, 2, 3):
        assert torch.equal(fast(x), x * 2 * calls)


def test_a_write_to_one_of_two_overlapping_buffers_is_refused():
    model = Counter()
    model.register_buffer("tail", model.total[1:])
    model.register_forward_hook(lambda module, _, result: result[1:] + module.tail)
    with pytest.raises(cupola.UnsupportedError, match=r"'total'.*'tail'"):
        cupola.compile(model, inputs=[torch.ones(4)], check=False, require_full_compilation=True)


def test_a_cache_is_written_at_a_position_from_a_tensor(device):
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.zeros(5, 3, device=device))

        def forward(self, row, position):
            self.rows[position] = row
            return self.rows.cumsum(0)

    model = Cache().eval()
    fast = cupola.compile(model, inputs=[torch.ones(1, 3, device=device), torch.tensor([0], device=device)])
    for position in (3, 0, -2):
        inputs = torch.randn(1, 3, device=device), torch.tensor([position], device=device)
        torch.testing.assert_close(fast(*inputs), model(*inputs))


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda x, i: x[i], -5),
        (lambda x, i: F.embedding(i, x), -1),
        (lambda x, i: x.gather(1, i[None]), 3),
        (lambda x, i: x.index_add(0, i, x[:1]), 4),
        (lambda x, i: x.index_put((i,), x[0]), 2**40),
        (lambda x, i: F.one_hot(i, 3), 3),
    ],
)
def test_an_index_out_of_range_is_an_error(device, function, bad):
    x, good = torch.randn(4, 3, device=device), torch.tensor([2], device=device)
    fast = compiled(function, x, good)
    with pytest.raises(cupola.IndexOutOfRangeError):
        fast(x, torch.tensor([bad], device=device))
        fast.synchronize()
    assert_matches(fast, function, x, good)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_halves_do_not_overflow_where_eager_does_not(device, dtype):
    def norms(x):
        wide = x.float()
        by_hand = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
        return by_hand.to(x.dtype), F.layer_norm(x, (512,)), F.rms_norm(x, (512,), eps=1e-6), x.mean(-1), x.std(-1)

    check(norms, (400 + 8 * torch.randn(5, 512, device=device)).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_masks_and_fully_masked_rows(device, dtype):
    def attend(q, hidden):
        scores = q @ q.mT
        lowest = hidden.to(dtype) * torch.finfo(dtype).min
        return (
            (scores + hidden.to(dtype) * -1e4).softmax(-1)[..., 1:, :],
            (scores + (hidden * -1e9).to(dtype)).softmax(-1),
            scores.masked_fill(hidden, torch.finfo(dtype).min).softmax(-1) @ q,
            scores.masked_fill(hidden, -torch.inf).softmax(-1) @ q,
            F.scaled_dot_product_attention(q, q, q, lowest)[..., 1:, :],
            F.scaled_dot_product_attention(q, q, q, ~hidden)[..., 1:, :],
        )

    hidden = torch.ones(6, 6, dtype=torch.bool, device=device).triu()
    q = torch.randn(2, 2, 6, 16, device=device).to(dtype) / 2
    check(attend, q, hidden)
    fast = compiled(lambda q: F.scaled_dot_product_attention(q, q, q, torch.zeros_like(hidden)), q.float())
    assert not fast(q.float()).any()


def test_an_extreme_of_computed_halves_has_a_position_that_holds_it(device):
    def extremes(a, b):
        total = a * b + a
        return total, *total.max(-1), *F.max_pool1d(total, 3, return_indices=True)

    a, b = torch.randn(2, 64, 300, device=device).half()
    total, best, position, pooled, places = compiled(extremes, a, b)(a, b)
    assert torch.equal(best, total.amax(-1))
    assert torch.equal(total.gather(1, position[:, None])[:, 0], best)
    assert torch.equal(total.gather(1, places), pooled)


def test_autocast_regions_keep_their_types(device):
    def mixed(x, weight):
        with torch.autocast(device, dtype=torch.bfloat16):
            low = F.linear(x, weight).relu()
            with torch.autocast(device, enabled=False):
                high = x @ weight
            return low, high, low.softmax(-1), low + x

    check(mixed, torch.randn(8, 16, device=device), torch.randn(16, 16, device=device))


def test_random_numbers_are_new_each_time_and_well_distributed(device):
    def draw(x):
        size = {"size": (20000,), "device": x.device}
        integers = torch.randint(3, 8, **size), torch.randperm(50, device=x.device)
        return torch.rand(**size), torch.rand_like(x), torch.randn(**size), x.bernoulli(0.25), *integers

    x = torch.zeros(20000, device=device)
    fast = compiled(draw, x)
    first, second = fast(x), fast(x)
    assert not any(map(torch.equal, first, second))
    uniform, other, normal, coins, dice, shuffled = first
    assert 0 <= uniform.min() < 0.001 and 0.999 < uniform.max() < 1
    assert uniform.mean().item() == pytest.approx(0.5, abs=0.01)
    assert (normal.mean().item(), normal.std().item()) == pytest.approx((0, 1), abs=0.03)
    assert coins.mean().item() == pytest.approx(0.25, abs=0.015)
    assert dice.unique().tolist() == [3, 4, 5, 6, 7]
    assert sorted(shuffled.tolist()) == list(range(50))
    related = torch.stack([uniform, other, second[0], uniform.roll(1)]).corrcoef()
    assert related.triu(1).abs().max() < 0.03


def test_sampling_follows_its_probabilities(device):
    def sample(weights):
        coins = torch.zeros(8000, device=weights.device).bernoulli_()
        return weights.multinomial(8000, replacement=True), weights.expand(8000, 4).multinomial(3), coins

    weights = torch.tensor([1.0, 0.0, 3.0, 4.0], device=device)
    repeated, distinct, coins = compiled(sample, weights)(weights)
    for draws in (repeated, distinct[:, 0]):
        assert (draws.bincount() / 8000).tolist() == pytest.approx([0.125, 0, 0.375, 0.5], abs=0.025)
    assert distinct.sort().values.unique(dim=0).tolist() == [[0, 2, 3]]
    assert coins.mean().item() == pytest.approx(0.5, abs=0.025)


@pytest.mark.parametrize("layer", [nn.Dropout(0.5), nn.BatchNorm1d(3)], ids=["dropout", "batch_norm"])
def test_an_export_in_training_mode_is_refused(layer):
    with pytest.raises(cupola.UnsupportedError, match=r"\.eval\(\)"):
        cupola.compile(torch.export.export(layer.train(), (torch.randn(4, 3),)))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.unique(), "aten._unique2.default: .*contents of a tensor"),
        (lambda x: x.view(torch.int32), "aten.view.dtype: .*bits"),
        (lambda x: torch.fft.rfft(x).abs(), "aten.fft_rfft.default"),
    ],
)
def test_what_cannot_be_lowered_is_refused_by_name(function, message):
    with pytest.raises(cupola.UnsupportedError, match=message):
        compiled(function, torch.randn(4))


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a // b,
        lambda a, b: a % b,
        lambda a, b: torch.fmod(a, b).float() * 2,
        lambda a, b: a.clone().div_(b[1], rounding_mode="trunc"),
    ],
    ids=["floor", "remainder", "fmod", "in place"],
)
def test_integer_division_by_zero_raises_on_the_cpu(function):
    a, b = torch.arange(-3, 3).reshape(2, 3), torch.tensor([2, -3, 5])
    fast = compiled(function, a, b)
    with pytest.raises(cupola.IndexOutOfRangeError, match="integer division by zero"):
        fast(a, torch.tensor([2, 0, 5]))
    assert_matches(fast, function, a, b)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64], ids=str)
def test_a_tensor_with_no_axes_is_not_rounded_to_half(device, dtype):
    def scaled(x, scale):
        return x * scale, x * 1000 / scale, x * -3e7 + scale

    x, scale = torch.full((2,), 2**-10, dtype=torch.float16, device=device), torch.tensor(2**16, dtype=dtype)
    fast = cupola.compile(module_of(scaled), inputs=[x, scale], check=False)
    product, quotient, total = (each[0].item() for each in fast(x, scale))
    assert (product, quotient) == (64, 250 * 2**-24)
    assert total == pytest.approx(2**16 - 3e7 / 1024, rel=1e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_an_overflow_is_seen_before_it_is_stored(device, dtype):
    def tests(x, y):
        named = (x + y).isinf(), (y + x).isfinite(), (x - -y).isposinf(), (-x - y).isneginf()
        return *named, (x + y).nan_to_num(0, 7), x + y == torch.inf, x + y > x, (x + y).abs() <= info.max

    info = torch.finfo(dtype)
    x = torch.tensor([1, 1, -1, 0], dtype=dtype, device=device) * info.max
    y = torch.tensor([0.2, 0.26, -0.26, 0], dtype=dtype, device=device) * (info.max * info.eps)
    fast = cupola.compile(module_of(tests), inputs=[x, y], check=False)
    assert fast(x, y)[0].tolist() == [False, True, True, False]
    torch.testing.assert_close(fast(x, y), tests(x, y), rtol=0, atol=0)


def test_the_lowest_half_rounds_the_scores_of_a_hidden_row(device):
    def attend(q, k, mask):
        return (q @ k.mT + mask).softmax(-1) @ k

    q, k = (torch.randint(-3, 4, (1, 2, 24, 16), device=device).half() for _ in range(2))
    mask = torch.full((24, 24), -65504, device=device).half().triu(-8)
    fast = cupola.compile(module_of(attend), inputs=[q, k, mask], check=False)
    assert any("attention" in group["work"] for group in fast.inspect()["groups"])
    torch.testing.assert_close(fast(q, k, mask), attend(q, k, mask), rtol=0, atol=1e-2)


@pytest.mark.parametrize("lowered", [False, True])
def test_a_float32_mask_hides_a_row_of_half_attention(device, lowered):
    def attend(q, mask):
        return F.scaled_dot_product_attention(q, q, q, mask)

    q = torch.randn(1, 2, 16, 16, device=device)
    mask = torch.full((16, 16), torch.finfo(q.dtype).min, device=device).triu()
    expected = (q @ q.mT / 4 + mask).softmax(-1) @ q
    inputs = [q if lowered else q.half(), mask]
    fast = cupola.compile(module_of(attend), inputs=inputs, enabled_precisions={torch.half}, check=False)
    torch.testing.assert_close(fast(*inputs).float(), expected, rtol=0, atol=1e-2)


def test_masks_that_overflow_together_hide_a_row(device):
    def attend(q, first, second):
        return (q @ q.mT + first + second).softmax(-1) @ q

    q, mask = torch.randn(1, 2, 8, 16, device=device).half() / 4, torch.zeros(1, 2, 8, 8, device=device).half()
    mask[:, :, 0] = -65504
    check(attend, q, mask, mask.clone())
