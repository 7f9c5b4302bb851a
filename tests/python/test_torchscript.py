"""TorchScript modules, from Python."""

import copy
import json
import os
import re
import subprocess
import sys

import pytest
import torch
from torch import Tensor, nn

import cupola
from bench.weights import randomise
from binaries import BUILD, SOURCE, execute, libtorch_on_a_gpu
from cupola import _bridge, _jit
from cupola.accuracy import assert_matches
from small_models import Counter, convnet, mlp

pytestmark = pytest.mark.bridge
ROWS = cupola.Input(min_shape=(1, 16), opt_shape=(1, 16), max_shape=(9, 16))


class Winding(nn.Module):
    """Tuple and list inputs, a branch and a loop on the data, and an unsupported operator in the middle."""

    def __init__(self):
        super().__init__()
        self.first, self.inner, self.last = nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 4)

    def forward(self, pair: tuple[Tensor, Tensor], rest: list[Tensor]):
        y = torch.special.i1(self.first(pair[0] - pair[1]).tanh())
        y = self.inner(y).sin() if bool(pair[0].sum() > 0) else y * 3
        while bool(y.abs().max() < 20):
            y = self.inner(y).abs() + y.abs() * 2 + 1
        return self._finish(y), [y * torch.stack(rest).sum(0)]

    def _finish(self, y: Tensor):
        return self.last(y)

    @torch.jit.export
    def width(self) -> int:
        return self.last.weight.size(0)


class Flagged(nn.Module):
    def forward(self, x: Tensor, scale: float = 2.0, twice: bool = False, bias: Tensor | None = None):
        y = x * scale * (2 if twice else 1)
        return y if bias is None else y + bias

    @torch.jit.export
    def halves(self, x: Tensor):
        return x / 2, x / 4


def operators(module):
    return str(module.inlined_graph)


def engines(module):
    names = [node.s("name") for node in module.graph.findAllNodes("prim::GetAttr")]
    return [json.loads(getattr(module, name).inspect()) for name in names if name.startswith("cupola_")]


@pytest.mark.parametrize("ir", ["default", "ts", "torchscript"])
def test_each_way_in_gives_one_engine(ir, device):
    model, x = mlp(device), torch.randn(5, 16, device=device)
    source = {"default": _jit.trace(model, x), "ts": model, "torchscript": _jit.script(model)}[ir]
    fast = cupola.compile(source, ir, [ROWS], require_full_compilation=True, optimization_level=0)
    assert isinstance(fast, torch.jit.ScriptModule) and "aten::" not in operators(fast)
    (engine,) = engines(fast)
    assert engine["backend"] == device
    assert_matches(fast, model, x)
    with pytest.raises(RuntimeError, match="1 to 9, not 10"):
        fast(torch.randn(10, 16, device=device))


def test_profiles_are_tuned_for_and_random_numbers_follow_the_seed():
    class Noisy(nn.Module):
        def forward(self, x):
            return x + torch.rand_like(x)

    ranges = [{"min_shape": (low,), "opt_shape": (best,), "max_shape": (20,)} for low, best in ((1, 1), (8, 12))]
    fast = cupola.compile(Noisy(), "ts", [cupola.Input(profiles=ranges)], require_full_compilation=True)
    assert {1, 12} <= set(engines(fast)[0]["sizes"][0]["profiles"])
    draws = [(torch.manual_seed(seed), fast(torch.zeros(9)))[1] for seed in (1, 1, 2)]
    assert torch.equal(draws[0], draws[1]) and not torch.equal(draws[0], draws[2])


def test_control_flow_and_nested_inputs_reload_in_a_new_process(device, tmp_path):
    a, b = torch.rand(3, 16, device=device), torch.randn(3, 16, device=device)
    model = Winding().eval().to(device)
    fast = cupola.ts.compile(
        model, input_signature=((ROWS, ROWS), [ROWS, ROWS]), min_block_size=1, optimization_level=0
    )
    assert all(kind in operators(fast) for kind in ("prim::If", "prim::Loop", "special_i1"))
    assert "aten::linear" not in operators(fast)
    assert fast.width() == 4 and not hasattr(fast, "_finish")
    cupola.save(fast, tmp_path / "model.ts", extra_files={"labels": "cat"})
    calls = [((a, b), [a, b]), ((-a[:1], b[:1]), [a[:1], a[:1]])]
    torch.save(calls, tmp_path / "calls.pt")
    script = (
        "import torch, cupola; torch.set_grad_enabled(False); fast = cupola._jit.load('model.ts');"
        "torch.save([fast(*call) for call in torch.load('calls.pt')], 'results.pt')"
    )
    execute(sys.executable, "-c", script, cwd=tmp_path)
    for call, result in zip(calls, torch.load(tmp_path / "results.pt"), strict=True):
        assert_matches(lambda *_, result=result: result, model, *call)
    extra = {"labels": ""}
    assert_matches(cupola.load(tmp_path / "model.ts", extra_files=extra).module(), model, *calls[0])
    assert extra == {"labels": b"cat"}


def test_plain_arguments_are_fixed_and_checked(tmp_path):
    model, x = Flagged(), torch.randn(4)
    fast = cupola.ts.compile(model, [x, 3], kwarg_inputs={"bias": x})
    cupola.save(fast, tmp_path / "a.ts")
    for module in (fast, cupola.load(tmp_path / "a.ts")):
        assert_matches(module, model, x, 3.0, bias=-x)
        with pytest.raises(torch.jit.Error, match="argument 'twice': expected False"):
            module(x, 3.0, True, x)
    assert_matches(cupola.ts.compile(model, [x, 2.0, True, None]), model, x, 2.0, True)


def test_a_method_becomes_an_engine_and_a_module_again(device):
    model, x = Flagged(), torch.randn(4, device=device)
    named = cupola.Input((4,), name="pixels")
    for ir in ("ts", "dynamo"):
        engine = cupola.convert_method_to_trt_engine(
            model, "halves", [named], ir=ir, device=device, optimization_level=0
        )
        assert_matches(cupola.ts.embed_engine_in_new_module(engine, device, ["pixels"]), model.halves, x)
    with pytest.raises(cupola.InvalidArgumentError, match=r"not the engine's: \(pixels\)"):
        cupola.ts.embed_engine_in_new_module(engine, device, ["x"])
    with pytest.raises(cupola.BadFileError):
        cupola.ts.embed_engine_in_new_module(engine[:-9], device)


def test_support_is_checked_by_method_and_a_dry_run_builds_nothing(capfd):
    module, x = _jit.script(Winding().eval()), torch.ones(3, 16)
    assert cupola.ts.check_method_op_support(module, "width")
    assert not cupola.ts.check_method_op_support(module)
    assert "special_i1" in capfd.readouterr().err
    assert cupola.compile(module, inputs=[(x, x), [x]], dryrun=True) is module
    assert "special_i1.default: Cupola has no lowering" in capfd.readouterr().out


def test_a_frozen_module_takes_other_types_and_layouts(device):
    model, x = convnet(device), torch.randn(2, 3, 12, 12, device=device).half()
    spec = cupola.Input(x.shape, dtype=cupola.dtype.half, format=cupola.memory_format.channels_last)
    fast = cupola.compile(_jit.freeze(_jit.script(model)), inputs=[spec], optimization_level=0)
    assert engines(fast)[0]["inputs"][0]["dtype"] == "float16"
    assert_matches(lambda x: fast(x.half()), model, x.float())


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)

    def forward(self, x):
        return self.attention(x, x, x, need_weights=False)[0], self.attention(x, x, x)[1]


@torch.no_grad()
def test_fused_attention_compiles_whole(device):
    x = torch.randn(2, 5, 16, device=device)
    spec = cupola.Input(min_shape=(1, 2, 16), opt_shape=(2, 5, 16), max_shape=(4, 9, 16))
    layers = [
        nn.TransformerEncoderLayer(16, 2, 32, activation=activation, batch_first=True, norm_first=first)
        for activation, first in (("relu", False), ("gelu", True))
    ]
    model = randomise(nn.Sequential(nn.TransformerEncoder(layers[0], 1), layers[1], Attends()), [x.cpu()]).to(device)
    for module in (_jit.trace(model, x, check_trace=False), _jit.script(model)):
        assert "_native_multi_head_attention" in operators(module)
        fast = cupola.compile(module, inputs=[spec], require_full_compilation=True, optimization_level=0)
        torch.testing.assert_close(fast(x), module(x), atol=1e-4, rtol=1e-4)


def test_precision_is_lowered_and_calibrated():
    model, x = randomise(nn.Sequential(nn.Linear(64, 64), nn.ReLU()), [torch.randn(9, 64)]), torch.randn(8, 64)
    module, expected = _jit.trace(model, x), model(x)
    for settings, low, high in [
        ({"enabled_precisions": {torch.half}}, 1e-5, 2e-3),
        ({"enabled_precisions": {torch.int8}, "calibrator": [x, -x]}, 2e-3, 0.1),
    ]:
        assert low < (cupola.compile(module, inputs=[x], **settings)(x) - expected).norm() / expected.norm() < high


def test_the_check_finds_a_wrong_engine_and_leaves_the_seed_alone():
    library = torch.library.Library("cupola_script_tests", "FRAGMENT")
    library.define("triple(Tensor x) -> Tensor")
    library.impl("triple", lambda x: x * 3, "CompositeExplicitAutograd")

    class Model(nn.Module):
        def __init__(self, noise):
            super().__init__()
            self.noise = noise

        def forward(self, x):
            y = torch.ops.cupola_script_tests.triple(x)
            return y + torch.rand_like(x) if self.noise else y

    x = torch.randn(64)
    cupola.register_converter("cupola_script_tests::triple", lambda x: x * 3.001)
    try:
        with pytest.raises(cupola.AccuracyError, match=r"output 0 has a relative error of 0\.00033"):
            cupola.ts.compile(Model(False), [x])
        assert not torch.allclose(cupola.ts.compile(Model(False), [x], check=False)(x), x * 3)
        before = torch.get_rng_state()
        cupola.ts.compile(Model(True), [x])
        assert torch.equal(torch.get_rng_state(), before)
    finally:
        cupola.unregister("cupola_script_tests::triple")


def test_a_module_that_changes_itself_is_refused_and_unchanged():
    class Writer(nn.Linear):
        def forward(self, x):
            return x + self.weight[0].mul_(2)

    class Resettable(nn.Linear):
        @torch.jit.export
        def reset(self):
            self.weight.zero_()

    for model in (Counter(), Writer(4, 4), Resettable(4, 4)):
        before = copy.deepcopy(model.eval().requires_grad_(False).state_dict())
        with pytest.raises(cupola.UnsupportedError, match=r"attribute '(total|weight)'"):
            cupola.compile(model, "ts", [torch.ones(4)])
        torch.testing.assert_close(model.state_dict(), before)


def test_wrong_arguments_are_named(tmp_path):
    module, x = _jit.script(mlp("cpu")), torch.ones(4, 16)
    for arguments, message in [
        ({}, "needs example inputs"),
        ({"inputs": [x, x]}, r"too many inputs \(2\)"),
        ({"inputs": []}, r"too few inputs \(0\)"),
        ({"inputs": [x[:, 1:]]}, "aten::linear"),
        ({"inputs": [1.5]}, "argument 'input' is of type Tensor"),
        ({"inputs": [{"x": x}]}, "tuples and lists"),
        ({"kwarg_inputs": {"y": x}}, "argument 'y'"),
        ({"inputs": [x], "ir": "dynamo"}, "ir='ts'"),
        ({"inputs": [x], "capability": "safety"}, "only standard"),
        ({"inputs": [x], "min_blok_size": 1}, "did you mean"),
    ]:
        with pytest.raises(cupola.CupolaError, match=message):
            cupola.compile(module, **arguments)
    for training in (_jit.script(nn.Dropout()), _jit.trace(nn.BatchNorm1d(16), x, check_trace=False)):
        with pytest.raises(cupola.InvalidArgumentError, match=r"eval\(\)"):
            cupola.compile(training, inputs=[x])
    layer = nn.Linear(16, 2)
    assert_matches(cupola.compile(layer, "ts", [x]), layer, x)
    with pytest.raises(cupola.InvalidArgumentError, match="convert_method_to_trt_engine"):
        cupola.save(module, tmp_path / "a.cupola")


@pytest.mark.gpu
def test_engines_follow_the_stream_and_leave_results_where_torchscript_does():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = mlp("cuda")

        def forward(self, x):
            y = self.body(x)
            return y, torch.special.i1(y.tanh()).cpu() + 1

    model, x = Mixed().eval(), torch.randn(4, 16, device="cuda")
    fast = cupola.compile(model, "ts", [x], min_block_size=1, optimization_level=0)
    late = torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        result = fast(late.copy_(x))
    torch.cuda.synchronize()
    assert_matches(lambda _: result, model, x)


@pytest.mark.gpu
def test_a_saved_module_moves_between_devices(tmp_path):
    model, x = mlp("cuda"), torch.randn(4, 16)
    cupola.save(cupola.compile(model, "ts", [x.cuda()], optimization_level=0), tmp_path / "a.ts")
    assert_matches(cupola.load(tmp_path / "a.ts"), model, x.cuda())
    assert_matches(cupola.load(tmp_path / "a.ts", "cpu"), model.cpu(), x)


@pytest.fixture
def nothing_built(tmp_path, monkeypatch):
    """A package with the bridge's sources and no bridge, and a compiler that copies the real one."""
    (tmp_path / "sources" / "src").mkdir(parents=True)
    compiler = tmp_path / "compiler"
    compiler.write_text(
        f'#!/bin/sh\necho run >> "{tmp_path}/runs"; sleep 0.3\n'
        f'while [ "$1" != -o ]; do shift; done; cp "{_bridge.path()}" "$2"\n'
    )
    compiler.chmod(0o755)
    monkeypatch.delenv("CUPOLA_BRIDGE")
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("CUPOLA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(_bridge, "_SOURCES", tmp_path / "sources")
    monkeypatch.setattr(_bridge._native, "library_path", lambda: str(tmp_path / "libcupola.so"))
    return tmp_path


def test_the_bridge_is_built_once_for_each_pytorch_and_source(nothing_built, monkeypatch):
    children = []
    for _ in range(3):
        if (child := os.fork()) == 0:
            try:
                os._exit(not _bridge.path().read_bytes().startswith(b"\x7fELF"))
            finally:
                os._exit(2)
        children.append(child)
    assert [os.waitpid(child, 0)[1] for child in children] == [0] * 3
    first = _bridge.path()
    assert (nothing_built / "runs").read_text().split() == ["run"]
    (nothing_built / "sources" / "src" / "new.cpp").write_text("int x;")
    second = _bridge.path()
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    assert len({first, second, _bridge.path()}) == 3


def test_a_bridge_that_cannot_serve_says_what_to_do(nothing_built, monkeypatch):
    for compiler, message in [("absent-compiler", "needs a C\\+\\+20 compiler"), ("false", "does not build")]:
        monkeypatch.setenv("CXX", compiler)
        with pytest.raises(cupola.UnavailableError, match=message):
            _bridge.path()
    # The export route needs neither.
    cupola.save(cupola.compile(mlp("cpu"), inputs=[torch.ones(1, 16)]), nothing_built / "a.pt2")
    assert cupola.load(nothing_built / "a.pt2", "cpu")(torch.ones(1, 16)).shape == (1, 8)
    (nothing_built / "old.so").touch()
    monkeypatch.setenv("CUPOLA_BRIDGE", str(nothing_built / "old.so"))
    (nothing_built / "cupola_torch.version").write_text("2.3.1")
    with pytest.raises(cupola.UnavailableError, match=r"built for libtorch 2\.3\.1, and this is PyTorch.*Unset"):
        _bridge.path()


def test_the_bridge_exports_all_that_its_headers_declare():
    symbols = execute("nm", "--dynamic", "--defined-only", "--demangle", _bridge.path()).stdout
    headers = "".join(path.read_text() for path in (SOURCE / "bridge" / "include" / "cupola").iterdir())
    declared = re.findall(r"^CUPOLA_TORCH_API [^(;]*?(\w+|operator<<)\(", headers, re.MULTILINE)
    members = ["DataType::DataType", "DataType::scalar_type", "TensorFormat::TensorFormat", "Input::Input"]
    assert len(declared) > 20
    for name in declared + members:
        found = re.findall(rf" T (?:cupola::(?:\w+::)*)?{name}\b(?:\[abi:\w+\])?|cupola::{name}\(", symbols)
        assert len(found) >= max(declared.count(name), 1), name


@pytest.mark.gpu
def test_the_cpp_tests_pass_on_a_gpu(tmp_path):
    execute(sys.executable, SOURCE / "bridge" / "tests" / "save_models.py", tmp_path, "cuda")
    environment = libtorch_on_a_gpu() | {"CUPOLA_BRIDGE_MODELS": str(tmp_path), "CUPOLA_BRIDGE_DEVICE": "cuda"}
    shards = [
        subprocess.Popen(
            [BUILD / "tests" / "bridge_test", "--gtest_brief=1"],
            env=environment | {"GTEST_TOTAL_SHARDS": "12", "GTEST_SHARD_INDEX": str(index)},
        )
        for index in range(12)
    ]
    assert [shard.wait() for shard in shards] == [0] * 12
