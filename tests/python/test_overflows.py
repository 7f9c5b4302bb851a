"""A sum or a product that overflows before a calibrated layer fails the call, and one that fits does not."""

import copy
import json
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import cupola
from bench.precision import relative_error
from cupola import ptq
from small_models import module_of
from test_lost_nans import FP8, assert_refuses, quantised
from test_quantisation import chain, narrow_products, resnet, work


def by_hand(x):
    wide = x.float()
    return (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


NORMS = {
    "layer": lambda x: F.layer_norm(x, (32,)),
    "rms": lambda x: F.rms_norm(x, (32,), eps=1e-6),
    "group": lambda x: F.group_norm(x.mT, 2).mT,
    "by hand": by_hand,
    "softmax": lambda x: x.softmax(-1) * 8,
}


class Stream(nn.Module):
    """Each block adds a row of a table to the residual stream. Token 7's row passes 65,504 in the second block."""

    def __init__(self, norm, first_only=False):
        super().__init__()
        self.norm, self.first_only = norm, first_only
        self.table = nn.Embedding(8, 32)
        self.table.weight.data[7, 3] = 30000
        self.blocks, self.head = nn.ModuleList(chain(1) for _ in range(4)), chain(1)

    def forward(self, ids):
        x = row = self.table(ids)
        for block in self.blocks:
            y = block(self.norm(x))
            x = x + row + y.mean(1, keepdim=True)
        x = self.norm(x)
        return self.head(x[:, 0] if self.first_only else x)


def assert_refuses_the_stream(norm, device, first_only=False):
    model, ids = Stream(NORMS[norm], first_only).to(device).half(), torch.arange(24, device=device).view(4, 6) % 7
    fast, spoiled = quantised(model, ids), ids.clone()
    spoiled[2, 4] = 7
    assert narrow_products(fast) == 5
    assert model(spoiled).isnan().any()
    assert_refuses(fast, "holds a NaN or an infinity.*overflow", spoiled)
    assert relative_error(fast(ids), model(ids)) < 0.1
    return fast


@pytest.mark.parametrize("first_only", [False, True], ids=["all tokens", "another token"])
def test_a_float16_residual_stream(first_only, device):
    assert_refuses_the_stream("layer", device, first_only)


@pytest.mark.parametrize("norm", list(NORMS)[1:])
def test_whatever_normalises_it(norm):
    assert_refuses_the_stream(norm, "cpu")


@pytest.mark.parametrize("norm", ["layer", "rms", "by hand"])
def test_the_last_norm_answers_for_the_whole_stream(norm):
    checks = [each for each in work(assert_refuses_the_stream(norm, "cpu")) if "abs" in each]
    assert len(checks) == 1
    assert checks[0].startswith("reduce 1 over 24 ")


def test_fp8_passes_on_the_nan_that_a_norm_makes_of_it(device):
    model, ids = Stream(NORMS["layer"]).to(device).half(), torch.arange(24, device=device).view(4, 6) % 7
    fast = quantised(model, ids, **FP8)
    ids[2, 4] = 7
    assert torch.equal(fast(ids).isnan(), model(ids).isnan())


@pytest.mark.parametrize(("dtype", "huge"), [(torch.float16, 60000), (torch.float32, 3e38)], ids=["float16", "float32"])
def test_an_input_so_large_that_the_stem_overflows(dtype, huge, device):
    model, shape = resnet()
    model, x = model.to(device, dtype), torch.randn(4, *shape, device=device, dtype=dtype)
    fast = quantised(model, x)
    assert not model(x.sign() * huge).isfinite().all()
    assert_refuses(fast, "'input' has a magnitude above .*, which could overflow", x.sign() * huge)
    assert fast(x * 16).isfinite().all()
    fast.synchronize()


def test_a_batch_norm_that_magnifies_a_faint_channel_adds_no_check():
    (model, shape), faint = resnet(), 1e-3
    x = torch.randn(4, *shape).half()
    plain = work(quantised(copy.deepcopy(model).half(), x))
    convolution, norm = model[0]
    convolution.weight.data[0] *= faint
    norm.running_mean[0] *= faint
    norm.running_var[0] *= faint**2
    assert work(quantised(model.half(), x)) == plain


def test_an_input_may_be_as_large_as_its_calibration_data():
    first = nn.Linear(24, 32)
    first.weight.data.normal_(0, 0.2)
    model, x = nn.Sequential(first, chain(1)).half(), torch.randn(16, 24).half() * 6000
    fast, spoiled = quantised(model, x), x.clone()
    assert relative_error(fast(x).float(), model(x).float()) < 0.05
    spoiled[5] = first.weight[0].sign() * 30000
    assert not model(spoiled).isfinite().all()
    assert_refuses(fast, "a value in '0' holds a NaN or an infinity", spoiled)


def test_a_norm_takes_any_input_that_fits():
    model, x = nn.Sequential(nn.LayerNorm(32), chain(1)), torch.randn(16, 32)
    fast = quantised(model, x)
    assert relative_error(fast(x * 1e15), model(x * 1e15)) < 0.05
    assert_refuses(fast, "holds a NaN or an infinity", x.sign() * 3e38)


# Each is finite for the first seven rows of the table, and not for the last.
MAKERS = {
    "sum": lambda x: x + x.flip(-1) + x.roll(1, -1),
    "product": lambda x: (x * x.flip(-1) - x * x.roll(1, -1)).tanh(),
    "reduction": lambda x: (x.sum(-1, keepdim=True) - x.abs().sum(-1, keepdim=True)).tanh() * x.tanh(),
    "running sum": lambda x: x.cumsum(-1),
    "matmul": lambda x: (x @ x.mT).softmax(-1).pow(2) @ x.tanh(),
    "cast": lambda x: (x.float() * 4).to(x.dtype),
}


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.parametrize("settings", [{}, FP8], ids=["int8", "fp8"])
def test_the_result_is_never_finite_and_wrong(name, settings):
    model, ids = nn.Sequential(nn.Embedding(8, 32), module_of(MAKERS[name]), chain(1)).half(), torch.arange(16) % 7
    model[0].weight.data[7] = 30000
    fast = quantised(model, ids, **settings)
    assert relative_error(fast(ids), model(ids)) < 0.1
    assert not model(ids + 1).isfinite().all()
    try:
        result = fast(ids + 1)
    except cupola.CupolaError as error:
        assert "an infinity" in str(error)
    else:
        assert result.isnan().any() or relative_error(result.float(), model.float()(ids + 1)) < 0.1


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.values, self.last = chain(1), chain(1)

    def forward(self, x):
        x = self.values(x)
        return self.last(F.scaled_dot_product_attention(x.tanh(), x.tanh(), x))


def test_a_narrow_product_whose_weights_can_overflow_it(device):
    model, x = Attends(), torch.randn(2, 2, 9, 32, device=device).half()
    weight = model.values[0].weight.data
    weight[20] = weight[20].sign() * 1200
    fast, spoiled = quantised(model.to(device).half(), x), x.clone()
    assert narrow_products(fast) == 2
    spoiled[0, 0, 0] = model.values[0].weight[20].sign() * 3
    assert not model(spoiled).isfinite().all()
    assert_refuses(fast, "holds a NaN or an infinity", spoiled)


class Accumulates(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.layers = nn.LayerNorm(32), chain(1)
        self.register_buffer("total", torch.randn(16, 32))

    def forward(self, x):
        y = self.layers(self.norm(self.total))
        self.total += x.tanh() * 20000
        return y


def test_state_that_grows_from_call_to_call():
    x = torch.full((16, 32), math.inf).half()
    fast = quantised(Accumulates().half(), torch.full_like(x, 1e-4))
    for _ in range(4):
        fast(x)
    assert_refuses(fast, "a value in 'norm' holds a NaN or an infinity", x)


@pytest.mark.parametrize("is_older", [False, True])
def test_a_cache_gives_the_same_checks_and_an_older_one_exact_ones(is_older, tmp_path):
    (model, shape), path = resnet(), tmp_path / "cache"
    model, x = model.half(), torch.randn(4, *shape).half()
    first = quantised(model, x, calibration_cache_file=str(path))
    if is_older:
        path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "input_magnitudes"}))
    settings = {"enabled_precisions": {torch.int8}, "accuracy_budget": 1.0, "optimization_level": 0}
    fast = cupola.compile(model, inputs=[x], calibrator=ptq.CacheCalibrator(path), **settings)
    assert (work(fast) == work(first)) != is_older
    assert_refuses(fast, "overflow", x.sign() * 60000)
