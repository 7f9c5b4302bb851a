"""Float32 models run in 16 bits."""

import pytest
import torch
from torch import nn

import cupola
from bench import zoo
from bench.precision import overflowing_model, relative_error
from small_models import Counter, mlp, module_of

HALF = {"enabled_precisions": {torch.float16}}


def kept(fast):
    return {each["module"]: each for each in fast.inspect()["precision"]["float32"]}


@pytest.mark.parametrize("case", zoo.SMALL, ids=lambda case: case.name)
def test_a_float32_model_gets_the_kernels_of_a_half_one(case, device):
    model, inputs = case.model(device, torch.float32), case.inputs(device, torch.float32)
    fast = cupola.compile(model, inputs=inputs, **HALF, check=False, optimization_level=0)
    other = case.inputs(device, torch.float32, seed=1)
    actual, expected = (torch.utils._pytree.tree_leaves(run(*other))[0] for run in (fast, model))
    assert actual.dtype == torch.float32
    assert 1e-4 < relative_error(actual, expected) < 1e-2
    assert not kept(fast)

    halves = [x.half() if x.is_floating_point() else x for x in inputs]
    by_hand = cupola.compile(model.half(), inputs=halves, check=False, optimization_level=0)
    assert len(fast.inspect()["groups"]) <= len(by_hand.inspect()["groups"]) + 2


def test_an_overflow_stays_in_float32_and_is_named(device, tmp_path):
    model = overflowing_model().to(device)
    example, x = torch.randn(2, 16, 64, device=device)
    fast = cupola.compile(model, inputs=[example], **HALF)
    assert relative_error(fast(x), model(x)) < 2e-3
    assert set(kept(fast)) == {"blocks.6", "blocks.6.down"}
    assert kept(fast)["blocks.6"]["reason"] == "overflow"
    assert kept(fast)["blocks.6"]["largest"] > 65504

    cupola.save(fast, tmp_path / "model.cupola")
    loaded = cupola.load(tmp_path / "model.cupola", device)
    assert torch.equal(loaded(x), fast(x))
    assert kept(loaded) == kept(fast)
    assert not model.half()(x.half()).isfinite().all()


def test_bfloat16_has_the_range_for_it(device):
    model, x = overflowing_model().to(device), torch.randn(16, 64, device=device)
    fast = cupola.compile(model, inputs=[x], enable_autocast=True, autocast_low_precision_type=torch.bfloat16)
    assert 1e-3 < relative_error(fast(x), model(x)) < 2e-2
    assert not kept(fast)


def test_structure_keeps_what_the_example_does_not_show(device):
    weight = torch.eye(32, device=device)

    def forward(x, positions):
        y = x @ weight
        angles = positions @ weight
        return y * y.square().mean(-1, keepdim=True).rsqrt(), y.exp() + y, angles.sin()

    example = torch.rand(4, 32, device=device)
    fast = cupola.compile(module_of(forward), inputs=[example, example.clone()], **HALF)
    positions = 3000 + 10 * torch.rand_like(example)
    for which, x in enumerate([400 + example, torch.full_like(example, 20), example]):
        assert relative_error(fast(x, positions)[which], forward(x, positions)[which]) < 2e-3


def test_tiny_values_keep_their_digits(device):
    model = nn.Sequential(nn.Linear(32, 32, bias=False)).to(device).eval()
    x = 1e-7 * torch.randn(4, 32, device=device)
    fast = cupola.compile(model, inputs=[x], **HALF)
    assert relative_error(fast(x), model(x)) < 1e-5
    assert kept(fast)["0"]["reason"] == "underflow"


@pytest.mark.parametrize("fused", [True, False])
def test_an_additive_mask_of_the_lowest_float(device, fused):
    def forward(q, k, v, visible):
        mask = (1 - visible)[:, None, None] * torch.finfo(torch.float32).min
        if fused:
            return nn.functional.scaled_dot_product_attention(q, k, v, mask)
        return (q @ k.mT / 4 + mask).softmax(-1) @ v

    q, k, v = torch.randn(3, 2, 2, 9, 16, device=device)
    visible = (torch.arange(9, device=device) < torch.tensor([[9], [4]], device=device)).float()
    fast = cupola.compile(module_of(forward), inputs=[q, k, v, visible], **HALF)
    assert 1e-4 < relative_error(fast(q, k, v, visible), forward(q, k, v, visible)) < 2e-3
    assert fast(q, k, v, torch.zeros_like(visible)).isfinite().all()


@pytest.mark.parametrize(
    ("settings", "modules"),
    [
        ({"autocast_excluded_nodes": {"3"}}, {"3"}),
        ({"autocast_excluded_nodes": {"^linear$"}}, {"0"}),
        ({"autocast_excluded_ops": {torch.ops.aten.linear}}, {"0", "3"}),
        ({"autocast_max_output_threshold": 0.01}, {"0", "3"}),
    ],
)
def test_the_user_keeps_parts_in_float32(settings, modules):
    fast = cupola.compile(mlp("cpu"), inputs=[torch.randn(4, 16)], enable_autocast=True, **settings)
    assert set(kept(fast)) == modules


def test_a_loader_shows_what_the_example_does_not():
    model, x = mlp("cpu"), torch.randn(4, 16)
    fast = cupola.compile(model, inputs=[x], enable_autocast=True, autocast_calibration_dataloader=[x, 1e6 * x])
    assert "0" in kept(fast)
    assert relative_error(fast(1e6 * x), model(1e6 * x)) < 2e-3


def test_state_dynamic_sizes_and_refit():
    model = nn.Sequential(nn.Linear(16, 4), nn.Flatten(0), Counter()).eval()
    x = torch.randn(1, 16)
    fast = cupola.compile(model, inputs=[x], **HALF)
    for _ in range(2):
        assert relative_error(fast(x), model(x)) < 2e-3

    model = mlp("cpu")
    rows = cupola.Input(min_shape=(0, 16), opt_shape=(4, 16), max_shape=(64, 16))
    fast, x = cupola.compile(model, inputs=[rows], **HALF), torch.randn(33, 16)
    model[0].weight.data.neg_()
    fast.refit(model.state_dict())
    assert relative_error(fast(x), model(x)) < 2e-3


def test_a_stated_budget_that_16_bits_miss_is_an_error():
    with pytest.raises(cupola.InvalidArgumentError, match=r"in float16 the error is .* accuracy_budget is 1e-06"):
        cupola.compile(mlp("cpu"), inputs=[torch.randn(4, 16)], **HALF, accuracy_budget=1e-6)


def test_torch_compile_takes_the_setting():
    model, x = mlp("cpu"), torch.randn(4, 16)
    fast = torch.compile(model, backend=cupola.dynamo.backend, options=HALF | {"min_block_size": 1})
    with torch.no_grad():
        assert 1e-4 < relative_error(fast(x), model(x)) < 2e-3
