"""A calibrated layer never turns a NaN or an infinity into a number, and only what can hold one is checked."""

import math
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import cupola
from bench.precision import relative_error
from bench.zoo import CASES
from small_models import module_of
from test_quantisation import INT8, chain, narrow_products, resnet, transformer, work

FP8 = {"enabled_precisions": {torch.float8_e4m3fn}}


def quantised(model, *inputs, **settings):
    settings = INT8 | {"optimization_level": 0, "accuracy_budget": 1.0} | settings
    return cupola.compile(model.eval(), inputs=inputs, calibrator=[inputs], **settings)


def after(function):
    return nn.Sequential(module_of(lambda x: function(x)), chain(2)).eval()


def assert_refuses(fast, message, *inputs):
    def call():
        fast(*inputs)
        fast.synchronize()

    with pytest.raises(cupola.CupolaError, match=message):
        call()


@pytest.mark.parametrize("make", [resnet, transformer])
def test_one_in_an_input_is_refused(make, device):
    model, shape = make()
    x = torch.randn(4, *shape, device=device)
    rows = cupola.Input(min_shape=(1, *shape), opt_shape=(4, *shape), max_shape=(8, *shape))
    settings = {"enabled_precisions": {torch.int8, torch.half}, "calibrator": [x], "optimization_level": 0}
    fast = pickle.loads(pickle.dumps(cupola.compile(model.to(device), inputs=[rows], **settings)))
    clean, spoiled = fast(x), x[:3].clone()
    for value in (math.nan, math.inf, -math.inf):
        spoiled.view(-1)[-7] = value
        assert_refuses(fast, '"an input .*holds a NaN or an infinity', spoiled)
    assert torch.equal(fast(x), clean)


# Each is finite between 1 and 2, and not at this value.
MAKERS = {
    "log": (torch.log, -1),
    "log of 0": (torch.log, 0),
    "sqrt": (lambda x: x.sqrt().tanh(), -1),
    "0/0": (lambda x: (x / x.abs()).relu() * x, 0),
    "inf-inf": (lambda x: (x.exp() - (2 * x).exp()).sigmoid(), 200),
    "overflow": (lambda x: (x * 1e37 - x * 5e36).tanh() * x, 200),
    "acos": (lambda x: (x / 2).acos(), 3),
    "pow": (lambda x: x**1.5, -1),
    "chosen": (lambda x: torch.where(x > 5, math.nan, x), 6),
    "gathered": (lambda x: x.log()[:, torch.arange(32) * 3 % 32], -1),
    "softmax of nothing": (lambda x: x.masked_fill(x < 0, -math.inf).softmax(-1), -1),
}


def assert_refuses_what_it_makes(name, device):
    function, value = MAKERS[name]
    model, x = after(function).to(device), torch.rand(16, 32, device=device) + 1
    fast, spoiled = quantised(model, x), x.clone()
    spoiled[3] = value
    assert narrow_products(fast) == 2
    assert not model(spoiled).isfinite().all()
    assert_refuses(fast, "a value in '0' holds a NaN or an infinity|above 64, which could overflow", spoiled)
    assert relative_error(fast(x), model(x)) < 0.1


def test_one_that_the_model_makes_is_refused(device):
    assert_refuses_what_it_makes("log", device)


@pytest.mark.parametrize("name", list(MAKERS)[1:])
def test_whatever_makes_it(name):
    assert_refuses_what_it_makes(name, "cpu")


def test_fp8_passes_a_nan_on_and_refuses_an_infinity(device):
    model, shape = resnet()
    x = torch.randn(4, *shape, device=device)
    fast = quantised(model.to(device), x, **FP8)
    x[1] = math.nan
    assert torch.equal(fast(x).isnan(), model(x).isnan())
    x[1] = math.inf
    assert_refuses(fast, '"an input holds an infinity', x)


def test_a_row_of_a_table_that_calibration_did_not_meet():
    model, ids = nn.Sequential(nn.Embedding(9, 32), chain(2)), torch.arange(8)
    model[0].weight.data[8, 5] = math.nan
    assert_refuses(quantised(model, ids), "a value in '0' holds a NaN", ids + 1)


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = chain(2)
        self.register_buffer("last", torch.randn(16, 32))

    def forward(self, x):
        y = self.layers(self.last + x)
        self.last.copy_(x.log())
        return y


def test_a_refused_call_leaves_the_state_and_one_that_waits_there_is_found():
    x = torch.rand(16, 32) + 1
    fast = quantised(Remembers(), x)
    untouched = fast.new_sequence()
    assert_refuses(fast, "holds a NaN", x * math.nan)
    assert torch.equal(fast(-x), untouched(-x))
    assert_refuses(fast, "holds a NaN", x)


@pytest.mark.parametrize(
    ("clean", "value"),
    [
        (lambda x: torch.nan_to_num(x).tanh(), math.nan),
        (lambda x: x[:, 1:].repeat(1, 2)[:, :32].tanh(), math.nan),
        (lambda x: torch.where(torch.arange(32) > 0, x, 0).tanh(), math.nan),
        (lambda x: torch.where(x > 0, x.sqrt(), 0), -1),
        (lambda x: x.clamp(-2, 2), math.inf),
        (torch.relu, -math.inf),
        (lambda x: x.softmax(-1), -math.inf),
    ],
    ids=["replaced", "cut", "masked", "avoided", "clamped", "rectified", "softmax"],
)
def test_a_model_may_deal_with_them_itself(clean, value):
    model, x = after(clean), torch.randn(64, 32)
    x[3, 0] = 0
    fast = quantised(model, x)
    x[3, 0] = value
    assert narrow_products(fast) == 2
    assert relative_error(fast(x), model(x)) < 0.05


class Attends(nn.Module):
    def __init__(self, by_hand):
        super().__init__()
        self.by_hand, self.first, self.last = by_hand, chain(1), chain(1)

    def forward(self, x, mask):
        x = self.first(x)
        if self.by_hand:
            return self.last((x @ x.mT / 32 + mask).softmax(-1) @ x)
        return self.last(F.scaled_dot_product_attention(x, x, x, mask))


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_mask_may_hide_with_an_infinity(by_hand):
    model, x, mask = Attends(by_hand), torch.randn(2, 2, 9, 32), torch.zeros(2, 1, 9, 9)
    mask[..., 7:] = -math.inf
    fast = quantised(model, x, mask)
    assert sum("attention" in each for each in work(fast)) == 1
    assert relative_error(fast(x, mask), model(x, mask)) < 0.1
    mask[0, 0, 0, 0] = math.inf
    assert_refuses(fast, "holds a NaN or an infinity", x, mask)


def test_a_finite_mask_adds_no_check_to_attention_by_hand():
    def attend(x, hidden):
        mask = torch.where(hidden, torch.finfo(x.dtype).min, 0).to(x.dtype)
        return model.inner(x, mask)

    model, x, hidden = module_of(attend), torch.randn(2, 2, 9, 32).half(), torch.rand(2, 1, 9, 9) > 0.8
    model.inner = Attends(by_hand=True).half()
    assert_refuses(quantised(model, x, hidden), '"an input holds', x * math.nan, hidden)


def test_padding_a_max_pool_with_an_infinity_is_no_fault():
    pool = module_of(lambda x: F.max_pool2d(F.pad(x, (0, 1, 0, 1), value=-math.inf), 2, 1))
    model, x = nn.Sequential(nn.Conv2d(3, 16, 1), pool, nn.Conv2d(16, 16, 1)), torch.randn(4, 3, 8, 8)
    assert relative_error(quantised(model, x)(x), model(x)) < 0.05


def test_ordinary_functions_need_no_check():
    functions = [nn.SiLU(), nn.ELU(), nn.Mish(), nn.GELU("tanh"), nn.Softmax(-1), nn.LogSoftmax(-1), nn.RMSNorm(32)]
    functions.append(module_of(lambda x: F.normalize(x) / (1 + torch.exp(-x))))
    model = nn.Sequential(chain(1), *(layer for function in functions for layer in (function, chain(1))))
    x = torch.randn(16, 32)
    assert_refuses(quantised(model, x, check=False, accuracy_budget=100.0), '"an input holds', x * math.nan)


@pytest.mark.parametrize(
    ("name", "more"), [("resnet-small", 2), ("vit-small", 2), ("bert-small", 0), ("gpt2-small", 0)]
)
def test_the_benchmarks_families_check_an_input_or_the_statistics_of_two_norms(name, more):
    case = CASES[name]
    (x,) = case.inputs("cpu", torch.float16)
    fast = quantised(case.model("cpu", torch.float16), x, enabled_precisions={torch.int8, torch.half})
    assert sum(each.startswith("reduce") and ("+ abs" in each or "+ equal" in each) for each in work(fast)) == more
    if x.is_floating_point():
        assert_refuses(fast, '"an input .*holds', x * math.nan)
        assert_refuses(fast, "overflow", x.sign() * 60000)
    else:
        assert_refuses(fast, "^(?!.*NaN).*index out of range", x + case.vocabulary)
