"""Models of which PyTorch runs a part."""

import copy
import os
import random

import pytest
import torch
from torch import nn

import cupola
from bench.weights import randomise
from binaries import execute
from cupola.accuracy import assert_matches
from small_models import module_of
from test_cli import COMMAND
from test_semantics_random import Programs, make_inputs, random_program


@torch.library.custom_op("cupola_fallback::foreign", mutates_args=())
def _foreign(x: torch.Tensor) -> torch.Tensor:
    return x.flip(-1).contiguous() + 1


@torch.library.custom_op("cupola_fallback::bump", mutates_args=("x",))
def _bump(x: torch.Tensor) -> None:
    x.add_(1)


_foreign.register_fake(lambda x: x.new_empty(x.shape))
foreign, bump = torch.ops.cupola_fallback.foreign, torch.ops.cupola_fallback.bump


def block():
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 16), nn.Tanh())


def sandwich(device):
    model = nn.Sequential(block(), nn.Sequential(module_of(lambda x: foreign(x))), block())
    return randomise(model, [torch.randn(4, 16)]).to(device)


def kinds(fast):
    return [step["kind"] for step in fast.inspect()["steps"][1:]]


def left(fast):
    return [node["op"] for node in fast.inspect()["left"]]


def test_an_unknown_operator_runs_between_two_engines_with_one_warning(device, capfd):
    model = sandwich(device)
    fast = cupola.compile(model, inputs=[torch.randn(4, 16, device=device)])
    assert kinds(fast) == ["engine", "pytorch", "engine"]
    warnings = capfd.readouterr().err
    assert warnings.count("PyTorch runs 1 of 11 operators") == 1
    assert "cupola_fallback.foreign.default in module '1.0': Cupola has no lowering" in warnings
    assert_matches(fast, model, torch.randn(4, 16, device=device))


def test_views_and_writes_do_not_cut_an_engine():
    def function(x):
        y = foreign(x).sin()
        y[1:, ::2].mul_(2)
        return torch.stack(y.t().unbind()[:2]).cos()[0] + y[:, 3]

    fast = cupola.compile(module_of(function), inputs=[torch.randn(4, 6)])
    assert left(fast) == ["cupola_fallback.foreign.default"]


def test_an_engine_takes_sizes_that_only_pytorch_computes(device):
    def function(x):
        kept = torch.unique(x.round())[None, None]
        torch._check(kept.shape[2] >= 3)
        return torch.conv1d(kept.sin(), x[:6].view(2, 1, 3)).relu().amax(2) + kept[0, 0, 1]

    fast = cupola.compile(
        module_of(function),
        inputs=[torch.randn(99, device=device) * 3],
        min_block_size=1,
        check=False,
        disable_tf32=True,
    )
    assert left(fast) == ["aten._unique2.default"]
    for scale in (2, 50):
        assert_matches(fast, function, torch.randn(99, device=device) * scale)


def test_full_compilation_names_the_operator_the_module_and_the_reason():
    inputs = [torch.randn(4, 16)]
    with pytest.raises(cupola.UnsupportedError, match=r"foreign.default in module '1.0': Cupola has no lowering"):
        cupola.compile(sandwich("cpu"), inputs=inputs, require_full_compilation=True)
    with pytest.raises(cupola.UnsupportedError, match=r"aten.gelu.default in module '1': torch_executed_ops"):
        cupola.compile(block().eval(), inputs=inputs, require_full_compilation=True, torch_executed_ops=["aten.gelu"])


def test_a_small_block_stays_in_pytorch():
    model, x = sandwich("cpu").append(nn.ReLU()).eval(), torch.randn(4, 16)
    fast = cupola.compile(model, inputs=[x], min_block_size=6)
    assert kinds(fast) == ["pytorch", "engine"]
    assert "min_block_size" in fast.inspect()["left"][0]["reason"]


def test_a_block_that_mostly_passes_tensors_stays_in_pytorch():
    model = module_of(lambda x: torch.cat([foreign(x + i) for i in range(8)]))
    fast = cupola.compile(model, inputs=[torch.randn(3)], min_block_size=1)
    assert left(fast)[-1] == "aten.cat.default"
    assert "passing tensors" in fast.inspect()["left"][-1]["reason"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"torch_executed_ops": {torch.ops.aten.gelu.default}}, ["aten.gelu.default"] * 2),
        ({"torch_executed_ops": ["torch.ops.aten.tanh"]}, ["aten.tanh.default"] * 2),
        ({"torch_executed_ops": ["aten::relu"]}, ["aten.relu_.default"]),
        ({"torch_executed_modules": ["0.2"]}, ["aten.layer_norm.default"]),
        ({"torch_executed_modules": ["torch.nn.modules.activation.GELU"]}, ["aten.gelu.default"] * 2),
        ({"torch_executed_modules": [nn.LayerNorm]}, ["aten.layer_norm.default"] * 2),
    ],
)
def test_settings_leave_operators_and_modules_to_pytorch(settings, expected):
    model = nn.Sequential(block(), nn.ReLU(inplace=True), block()).eval()
    assert left(cupola.compile(model, inputs=[torch.randn(4, 16)], min_block_size=1, **settings)) == expected


def test_a_name_that_matches_nothing_is_reported(capfd):
    fast = cupola.compile(block().eval(), inputs=[torch.randn(4, 16)], torch_executed_ops=["aten.gel"])
    assert fast.inspect()["kind"] == "engine"
    assert "'aten.gel' is to run in PyTorch, but names no operator" in capfd.readouterr().err


def _view_written_by_pytorch(x):
    y = x * 2
    row = y[1]
    bump(row)
    return y + 1, row * 3


def _base_written_by_an_engine(x):
    y = x * 2
    column = y.t()[1]
    z = foreign(column)
    y.add_(1)
    return foreign(column) + z, column


def _views_written_on_both_sides(x):
    top, bottom = (x + 1).chunk(2)
    top.mul_(foreign(bottom))
    bottom.add_(top)
    bump(top)
    return top - bottom


def _value_saved_and_restored(x):
    y = x + 1
    saved = y.clone()
    bump(y)
    z = y * 2
    y.copy_(saved)
    return foreign(y) + z


def _input_written(x):
    x[0].add_(1)
    y = foreign(x)
    bump(x[1])
    return x * y


def _unknown_view_written(x):
    y = x + 1
    pairs = torch.view_as_complex(y.view(-1, 2))
    flat = torch.view_as_real(pairs)
    flat.mul_(2)
    pairs.mul_(1j)
    y.add_(3)
    return flat + y.view(-1, 2)


def _shape_changed_in_place(x):
    y = x + 1
    row = y[0]
    y.t_()
    z = foreign(y).sin()
    y.unsqueeze_(0)
    return (z * 2).sum() + row, y + 1


def _layout_matters(x):
    y = x.t() * 2
    return foreign(y.t().view(-1)), foreign(y.as_strided((5,), (3,)))


def _numbers_from_data(x):
    count = (x > 0).sum().item()
    return (foreign(x * 2) * count).sin() + 1


def _sizes_from_data(x):
    kept = torch.unique(foreign(x).round())
    both = torch.cat([kept * 2, kept.cos(), x[0]])
    return (foreign(both) + both).softmax(0) * both.shape[0]


def _autocast_region(x):
    y = x + 1
    with torch.autocast(x.device.type, torch.bfloat16):
        z = foreign(y.round() @ torch.eye(6, device=x.device))
    return z.float() * y


@pytest.mark.parametrize(
    "function",
    [
        _view_written_by_pytorch,
        _base_written_by_an_engine,
        _views_written_on_both_sides,
        _value_saved_and_restored,
        _input_written,
        _unknown_view_written,
        _shape_changed_in_place,
        _layout_matters,
        _numbers_from_data,
        _sizes_from_data,
        _autocast_region,
    ],
    ids=lambda function: function.__name__[1:],
)
def test_values_cross_as_in_eager(function, device):
    fast = cupola.compile(module_of(function), inputs=[torch.randn(4, 6, device=device)], min_block_size=1, check=False)
    assert {"engine", "pytorch"} <= set(kinds(fast))
    for ours in (torch.randn(4, 6, device=device) * 3, torch.randn(6, 4, device=device).t()):
        theirs = ours.contiguous().clone()
        torch.testing.assert_close((fast(ours), ours), (function(theirs), theirs))


class _Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))
        self.register_buffer("calls", torch.zeros(4))
        self.register_buffer("turn", torch.tensor([1j, 1, -1j, -1]))
        self.eval()

    def forward(self, x):
        self.total.add_(x * self.calls)
        bump(self.calls)
        return (foreign(self.total) * self.turn).real + self.total * self.calls


@pytest.mark.parametrize("decompose", [False, True])
def test_buffers_are_shared_by_all_steps(decompose, device):
    model, x = _Stateful().to(device), torch.arange(4.0, device=device)
    source = torch.export.export(model, (x,)).run_decompositions() if decompose else model
    fast = cupola.compile(source, inputs=[x], min_block_size=1)
    assert "engine" in kinds(fast)
    for _ in range(2):
        eager = copy.deepcopy(model)
        for _ in range(3):
            assert torch.equal(fast(x), eager(x))
        fast.reset_state()
    assert not model.calls.any()


def test_engines_do_not_draw_the_same_random_numbers():
    model = module_of(lambda x: (foreign(torch.rand_like(x) - x).flip(0) - 1, torch.rand_like(x) - x))
    first, second = cupola.compile(model, inputs=[torch.zeros(64)], min_block_size=1)(torch.zeros(64))
    assert not torch.allclose(first, second, atol=0.01)


def test_dynamic_sizes_cross(device):
    convolution = nn.Conv2d(3, 4, 3, stride=2, padding=1).to(device)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution = convolution

        def forward(self, x):
            y = self.convolution(x).relu()
            rows = foreign(y.flatten(0, 1))
            return (rows.reshape(y.shape) + y).mean((2, 3)) * x.shape[2], y.shape[3]

    model = Model().eval()
    spec = cupola.Input(min_shape=(1, 3, 4, 4), opt_shape=(2, 3, 9, 12), max_shape=(5, 3, 20, 20))
    fast = cupola.compile(model, inputs=[spec], min_block_size=1, disable_tf32=True)
    assert kinds(fast)[:3] == ["engine", "pytorch", "engine"]
    for shape in ((1, 3, 7, 20), (5, 3, 16, 5)):
        assert_matches(fast, model, torch.randn(shape, device=device))


def test_a_wrong_input_is_refused_before_any_step_runs(device):
    def function(x):
        bump(x)
        return foreign(x) * 2

    fast = cupola.compile(module_of(function), inputs=[torch.zeros(4, device=device)])
    for wrong, message in ((torch.zeros(5), r"'x': expected shape \[4\]"), (torch.zeros(4).half(), "expected dtype")):
        wrong = wrong.to(device)
        with pytest.raises(cupola.InvalidArgumentError, match=message):
            fast(wrong)
        assert not wrong.any()


def test_it_has_its_own_weights_and_ignores_the_callers_autocast():
    model, x = block().eval(), torch.randn(4, 16)
    fast = cupola.compile(model, inputs=[x], torch_executed_modules=["3"], min_block_size=1)
    before = fast(x)
    model[3].weight.data.zero_()
    with torch.autocast("cpu"):
        assert torch.equal(fast(x), before)


def test_a_partly_compiled_model_cannot_be_saved(tmp_path):
    fast = cupola.compile(sandwich("cpu"), inputs=[torch.randn(4, 16)])
    with pytest.raises(cupola.UnsupportedError, match=r"(?s)only partly compiled.*foreign"):
        cupola.save(fast, tmp_path / "model.cupola")
    assert not list(tmp_path.iterdir())


def test_a_dry_run_and_the_command_say_what_stays(tmp_path, capsys):
    model, x = sandwich("cpu"), torch.randn(4, 16)
    assert cupola.compile(model, inputs=[x], dryrun=True, torch_executed_modules=["2.4"]) is model
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    inspected = execute(COMMAND, "inspect", tmp_path / "model.pt2", "--tem", "2.4").stdout
    for text in (capsys.readouterr().out, inspected):
        lines = text.splitlines()
        for words in (
            ("foreign", "1.0", "no lowering"),
            ("tanh", "2.4", "torch_executed"),
            ("gelu", "2.1", "min_block"),
        ):
            assert any(all(word in line for word in words) for line in lines), text


@pytest.mark.parametrize("first", range(0, int(os.environ.get("CUPOLA_CUT_PROGRAMS", 24)), 4))
def test_random_programs_of_views_and_writes_cut_anywhere(first, device):
    model = Programs([random_program(seed) for seed in range(first, first + 4)]).eval()
    ours = [make_inputs(6, device) for _ in model.programs]
    eager = copy.deepcopy(ours)
    shapes = [[[{0: torch.export.Dim.AUTO}] * 2] * 4] if first % 3 == 2 else None
    program = torch.export.export(model, (copy.deepcopy(ours),), dynamic_shapes=shapes)
    used = sorted({str(node.target) for node in program.graph.nodes if str(node.target).startswith("aten.")})
    cuts = random.Random(first).sample(used, 3)
    results = cupola.compile(program, inputs=[ours], check=False, min_block_size=1, torch_executed_ops=cuts)(ours)
    for steps, *pair, given, written in zip(model.programs, results, model(eager), ours, eager, strict=True):
        torch.testing.assert_close([pair[0], given], [pair[1], written], rtol=0, atol=0, msg=f"{steps} cut at {cuts}")
