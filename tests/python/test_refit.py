"""New weights for a compiled module."""

import copy
import dataclasses
import functools
import threading
import types

import pytest
import torch
from torch import nn

import cupola
from bench.weights import randomise
from cupola.accuracy import assert_matches
from small_models import Counter, convnet, mlp


def redrawn(model, x, seed=1):
    return randomise(copy.deepcopy(model), [x], seed)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_weights_that_come_back_give_the_same_bits_also_after_a_reload(device, dtype, tmp_path):
    x = torch.randn(2, 3, 12, 12, device=device, dtype=dtype)
    a = convnet(device).to(dtype)
    b = redrawn(a, x)
    compiled = cupola.compile(a, inputs=[x])
    first = compiled(x)
    cupola.save(compiled, tmp_path / "a.cupola")
    for fast in (compiled, cupola.load(tmp_path / "a.cupola", device)):
        fast.refit(b.state_dict())
        assert_matches(fast, b, x)
        cupola.save(fast, tmp_path / "b.cupola")
        assert torch.equal(cupola.load(tmp_path / "b.cupola", device)(x), fast(x))
        fast.refit(a)
        assert torch.equal(fast(x), first)


class Decided(nn.Module):
    """The passes decide something from the values of each of its tensors."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16, bias=False)
        self.scale = nn.Parameter(torch.ones(16))
        self.register_buffer("order", torch.arange(6))
        self.register_buffer("mask", torch.ones(6, 6, dtype=torch.bool).tril())
        self.register_buffer("kept", torch.ones(16, dtype=torch.bool))

    def forward(self, x):
        x = (self.linear(x) * self.scale)[:, :, self.order]
        return nn.functional.scaled_dot_product_attention(x, x, x, self.mask) * self.kept


def test_what_was_decided_from_old_values_is_decided_again(device):
    model, x = Decided().eval().to(device), torch.randn(1, 2, 6, 16, device=device)
    fast = cupola.compile(model, inputs=[x], optimization_level=0)
    changes = {
        "scale": torch.randn(16),
        "order": torch.tensor([3, 3, 0, 5, 1, 2]),
        "mask": torch.rand(6, 6) < 0.7,
        "kept": torch.arange(16) % 3 > 0,
    }
    changes["mask"][:, 0] = True
    for name, value in changes.items():
        model.load_state_dict({name: value}, strict=False)
        fast.refit({name: value})
        assert_matches(fast, model, x)


def test_wrong_weights_are_named_and_change_nothing(device):
    model, x = (
        nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)).eval().to(device),
        torch.randn(2, 8).to(device),
    )
    model[2].weight = model[0].weight
    fast = cupola.compile(model, inputs=[x])
    first, good = fast(x), {"0.bias": torch.ones(8)}
    for weights, message in [
        ({"module.2.bias": torch.ones(8)}, "no weight named 'module.2.bias'; did you mean '2.bias'"),
        ({"2.bias": torch.ones(9)}, r"'2.bias': expected float32 \[8\], got float32 \[9\]"),
        ({"2.bias": torch.ones(8).long()}, "expected float32 .*, got int64"),
        ({"2.bias": 1.0}, "expected a tensor"),
        ({"2.bias": torch.ones(8, device="meta")}, "'2.bias': expected a dense tensor"),
        ({"0.weight": torch.ones(8, 8), "2.weight": torch.zeros(8, 8)}, "one tied weight"),
    ]:
        with pytest.raises(cupola.InvalidArgumentError, match=message):
            fast.refit(good | weights)
        assert torch.equal(fast(x), first)

    # Either name stands for a tied weight, and one tensor for two weights does not tie them.
    bias = torch.randn(8, device=device)
    for weights in ({"2.weight": torch.randn(8, 8).double().t(), "0.bias": bias, "2.bias": bias}, good | {"x": bias}):
        fast.refit(weights, strict=False)
        model.load_state_dict(weights, strict=False)
        assert_matches(fast, model, x)


def test_a_running_call_has_the_old_weights_or_the_new(device):
    x = torch.randn(4, 16, device=device)
    models = [mlp(device)]
    models.append(redrawn(models[0], x))
    fast = cupola.compile(models[0], inputs=[x])
    answers = [fast(x)]
    fast.refit(models[1])
    answers.append(fast(x))
    done, seen = threading.Event(), []

    def call():
        while not done.is_set():
            y = fast(x)
            seen.append([torch.equal(y, answer) for answer in answers])

    threads = [threading.Thread(target=call) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        for turn in range(20):
            fast.refit(models[turn % 2])
            assert torch.equal(fast(x), answers[turn % 2])
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert seen and all(map(any, seen))


def test_a_refit_keeps_the_state_unless_it_names_it(device):
    model, x = nn.Sequential(nn.Linear(4, 4), Counter()).eval().to(device), torch.randn(4, device=device)
    fast = cupola.compile(model, inputs=[x])
    for weights in ({"0.bias": torch.ones(4)}, {"1.total": torch.full([4], 7.0)}):
        with torch.no_grad():
            torch.testing.assert_close(fast(x), model(x))
            fast.refit(weights)
            model.load_state_dict(weights, strict=False)
            torch.testing.assert_close(fast(x), model(x))


def test_refit_module_weights_gives_another_module_unless_in_place(device):
    x = torch.randn(4, 16, device=device)
    a = mlp(device)
    b = redrawn(a, x)
    fast, program = cupola.compile(a, inputs=[x]), torch.export.export(b, (x,))
    assert_matches(cupola.dynamo.refit_module_weights(fast, program, verify_output=True), b, x)
    assert_matches(fast, a, x)
    b[1] = nn.Tanh()
    with pytest.raises(cupola.AccuracyError):
        cupola.dynamo.refit_module_weights(fast, torch.export.export(b, (x,)), verify_output=True, in_place=True)
    assert_matches(fast, a, x)
    assert cupola.dynamo.refit_module_weights(fast, program, in_place=True) is fast
    assert_matches(fast, program.module(), x)


def test_a_partly_compiled_model_refits_on_both_sides(device):
    x = torch.randn(4, 16, device=device)
    a = nn.Sequential(mlp(device), nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 4)).eval().to(device)
    a[2].weight = a[1].weight
    b = redrawn(a, x)
    fast = cupola.compile(a, inputs=[x], torch_executed_modules=["1"], min_block_size=1)
    first = fast(x)
    fast.refit({name: value for name, value in b.state_dict().items() if name != "2.weight"})
    assert_matches(fast, b, x)
    with pytest.raises(cupola.InvalidArgumentError, match=r"'1\.bias': expected"):
        fast.refit(a.state_dict() | {"1.bias": torch.ones(1)})
    assert torch.equal(cupola.dynamo.refit_module_weights(fast, torch.export.export(a, (x,)))(x), first)
    assert_matches(fast, b, x)


def test_narrow_weights_are_made_again_from_the_new_floats(device):
    x = torch.randn(4, 256, device=device, dtype=torch.float16)
    a = randomise(nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 64)).to(x), [x])
    b = redrawn(a, x)
    # Two tunings need not choose the same kernels.
    settings = {"inputs": [x], "weight_precision": "int8", "optimization_level": 0}
    fast = cupola.compile(a, **settings)
    fast.refit(b)
    assert torch.equal(fast(x), cupola.compile(b, **settings)(x))


@pytest.mark.gpu
def test_a_captured_call_is_never_left_with_old_weights():
    model, x = mlp("cuda"), torch.randn(4, 16, device="cuda")
    fast, graph = cupola.compile(model, inputs=[x]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = fast(x)
    with pytest.raises(cupola.UnsupportedError, match="CUDA graph has captured"):
        fast.refit(redrawn(model, x))
    graph.replay()
    assert torch.equal(y, fast(x))


def test_a_mutable_module_refits_for_weights_and_compiles_for_all_else(device, monkeypatch):
    compiles, compile_ = [], cupola._compile.compile
    monkeypatch.setattr(cupola._compile, "compile", lambda *a, **k: compiles.append(1) or compile_(*a, **k))
    model, x = mlp(device), torch.randn(4, 16, device=device)
    model.note = "kept"
    fast = cupola.MutableTorchTensorRTModule(model, check=False, optimization_level=0)
    assert fast.note == "kept" and fast.state_dict().keys() == model.state_dict().keys() and not compiles

    def check(count, x=x):
        assert_matches(fast, model, x)
        assert len(compiles) == count

    check(1)
    fast.load_state_dict(redrawn(model, x).state_dict())
    check(1)
    with torch.no_grad():
        model[0].weight.mul_(0.5)
    check(1)
    model[3].bias = nn.Parameter(torch.ones(8, device=device))
    check(1)
    for parameter in fast.parameters():  # as merging a LoRA does, which PyTorch does not record
        parameter.data += 0.1
    check(1)
    model[3].weight.data.copy_(model[3].weight.flip(0))
    fast.refit_gm()
    check(1)

    check(2, x[:2])
    check(2)
    model[2].eps = 0.5
    check(3)
    fast.set_expected_dynamic_shape_range([{0: torch.export.Dim("batch", min=1, max=4)}])
    for rows in (3, 1, 4):
        check(4, x[:rows])
    assert torch.equal(fast.compiled(x), fast(x))


@pytest.mark.parametrize("change", [torch.neg, lambda w: w * 2, lambda w: w.roll(1, 0)], ids=["sign", "scale", "order"])
def test_a_mutable_module_sees_changes_that_keep_the_sums_of_the_bits(device, change):
    model, x = nn.Linear(512, 512).eval().to(device), torch.randn(2, 512, device=device)
    model.weight.data = torch.eye(512, device=device) + 1
    fast = cupola.MutableTorchTensorRTModule(model, check=False, optimization_level=0)
    fast(x)
    fast.weight.data.copy_(change(model.weight.detach()))
    assert_matches(fast, model, x)


@dataclasses.dataclass(slots=True)
class Slotted:
    value: float = 1.0


class Configured(nn.Module):
    def __init__(self, device):
        super().__init__()
        inner = types.SimpleNamespace(act=lambda x: x + 1, shift=torch.ones(4, device=device), slotted=Slotted())
        self.config = types.SimpleNamespace(scale=2, inner=(inner,), first=[1], second=[], flags=set(), table={"a": 3})
        self.config.table["itself"] = self.config
        self.config.unused = torch.eye(2).to_sparse(), torch.ones(2, device="meta")
        self.steps = [1.0]

    def forward(self, x):
        config, (inner,) = self.config, self.config.inner
        y = inner.act(x) * config.scale + inner.shift * inner.slotted.value + getattr(config, "added", 0)
        return y + sum(self.steps) + sum(config.first) + config.table.get("a", 0) + len(config.flags)


EDITS = [
    lambda m: setattr(m.config, "scale", 3),
    lambda m: setattr(m.config, "added", 5),
    lambda m: setattr(m.config.inner[0], "act", lambda x: x - 1),
    lambda m: setattr(m.config.inner[0].slotted, "value", 4.0),
    lambda m: m.config.inner[0].shift.mul_(2),
    lambda m: m.steps.append(2.0),
    lambda m: m.config.second.append(m.config.first.pop()),
    lambda m: m.config.flags.add("on"),
    lambda m: setattr(m.config, "table", {"a": 4}),
    lambda m: m.config.table.update(b=m.config.table.pop("a")),
]


@pytest.mark.parametrize("is_fetched", [False, True])
def test_a_mutable_module_sees_changes_inside_attributes(device, is_fetched):
    model, x = Configured(device).eval(), torch.randn(4, device=device)
    fast = cupola.MutableTorchTensorRTModule(model, check=False, optimization_level=0)
    fast(x)
    for edit in EDITS:
        edit(fast if is_fetched else model)
        assert_matches(fast, model, x)
        engine = fast.compiled
        fast.refit_gm()
        assert fast.compiled is engine


@pytest.mark.parametrize(
    "holder", [type("Child", (Slotted,), {})(), type("Table", (dict,), {})(), functools.partial(max)]
)
def test_a_mutable_module_looks_into_any_object(holder):
    is_partial = isinstance(holder, functools.partial)
    write = holder.keywords.__setitem__ if is_partial else holder.__setattr__

    class Scaling(nn.Module):
        def forward(self, x):
            return x * (self.holder.keywords["value"] if is_partial else self.holder.value)

    model = Scaling().eval()
    model.holder, model.unused = holder, [torch.ones(1, 4)[:, 0], types.SimpleNamespace(layer=nn.LazyLinear(1))]
    fast = cupola.MutableTorchTensorRTModule(model)
    for value in (2, 3):
        write("value", value)
        assert fast(torch.ones(1)).item() == value


def test_a_mutable_module_sees_a_write_to_a_sparse_tensor():
    model = mlp("cpu")
    model.table = torch.eye(2).to_sparse()
    fast = cupola.MutableTorchTensorRTModule(model, check=False, optimization_level=0)
    fast(torch.ones(1, 16))
    engine = fast.compiled
    assert fast.compiled is engine
    model.table.mul_(2)
    fast(torch.ones(1, 16))
    assert fast.compiled is not engine


def test_a_mutable_module_does_not_follow_its_own_compile():
    class Logged(nn.Linear):
        def forward(self, x):
            self.record.calls += 1
            return super().forward(x)

    model, x = Logged(4, 4).eval(), torch.ones(4)
    model.record = types.SimpleNamespace(calls=0, lock=threading.Lock())
    fast = cupola.MutableTorchTensorRTModule(model, check=False)
    fast(x)
    calls = model.record.calls
    fast(x)
    assert model.record.calls == calls


def test_a_mutable_module_says_once_that_another_method_runs_in_pytorch(device, capfd):
    class Model(nn.Sequential):
        def generate(self, x):
            return self(self(x))

        def width(self):
            return self[0].in_features

    model, x = Model(nn.Linear(4, 4)).eval().to(device), torch.randn(4, device=device)
    fast = cupola.MutableTorchTensorRTModule(model)
    assert fast.width() == 4 and not capfd.readouterr().err
    for _ in range(2):
        assert torch.equal(fast.generate(x), model.generate(x))
    assert capfd.readouterr().err.count("PyTorch runs 'generate'") == 1


def test_a_mutable_module_refuses_state_that_it_would_lose():
    with pytest.raises(cupola.UnsupportedError, match="updates a buffer"):
        cupola.MutableTorchTensorRTModule(Counter())(torch.ones(4))


@pytest.mark.parametrize("view", [torch.t, lambda weight: weight[1:]])
@pytest.mark.parametrize("settings", [{}, {"torch_executed_modules": ["1"], "min_block_size": 1}])
def test_a_refit_of_one_view_of_a_storage_must_name_the_other(view, settings, tmp_path):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4, bias=False)).eval(), torch.randn(2, 4)
    model[1].weight = nn.Parameter(view(model[0].weight.detach()))
    modules = [cupola.compile(model, inputs=[x], **settings)]
    if not settings:
        cupola.save(modules[0], tmp_path / "views.cupola")
        modules.append(cupola.load(tmp_path / "views.cupola", "cpu"))
    model.load_state_dict({"0.weight": torch.randn(4, 4)}, strict=False)
    for fast in modules:
        fast.refit({"0.bias": model[0].bias})
        fast.refit(model.state_dict())
        for name, other in (("0.weight", "1.weight"), ("1.weight", "0.weight")):
            with pytest.raises(cupola.InvalidArgumentError, match=f"'{name}' and '{other}' are different views"):
                fast.refit({name: model.state_dict()[name] * 2})
        assert_matches(fast, model, x)
