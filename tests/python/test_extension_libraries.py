"""Converters and plugins in shared libraries, through Python and the command; and the examples of both kinds."""

import importlib.util
import json
import os
import shutil
import sys

import numpy as np
import pytest
import torch

import cupola
from binaries import BUILD, SOURCE, execute, export
from cupola.accuracy import assert_matches
from small_models import compiled, module_of

EXAMPLES = SOURCE / "examples" / "extensions"
EXAMPLE_LIBRARY = BUILD / "lib" / "libexample_extensions.so"
COMMAND = BUILD / "bin" / "cupola"
SIZES = cupola.Input(min_shape=(1, 6, 16), opt_shape=(2, 9, 16), max_shape=(4, 40, 16))
ROWS = cupola.Input(min_shape=(1, 4), opt_shape=(3, 4), max_shape=(9, 4))
EAGER = {
    "arithmetic": lambda x: (2 - x) / x.shape[0] + 3 * x % 2 + 1 / (x * x + 1),
    "named": lambda x: x - x.mean(0, keepdim=True),
    "several": lambda x: x * x.sort(0).values,
    "nested": lambda x: x + x,
    "constant": lambda x: x * torch.arange(1, 5),
}


def example(name):
    spec = importlib.util.spec_from_file_location(name, EXAMPLES / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


operators = example("operators")


@torch.library.custom_op("native::converted", mutates_args=())
def converted(x: torch.Tensor, how: str) -> torch.Tensor:
    return EAGER.get(how, torch.clone)(x)


@torch.library.custom_op("native::plugged", mutates_args=())
def plugged(x: torch.Tensor, how: str) -> tuple[torch.Tensor, torch.Tensor]:
    return x.clone(), torch.tensor(x.numel())


converted.register_fake(lambda x, how: torch.empty_like(x))
plugged.register_fake(lambda x, how: (torch.empty_like(x), x.new_empty((), dtype=torch.int64)))


@pytest.fixture(autouse=True)
def _libraries():
    cupola.load_extensions(EXAMPLE_LIBRARY)
    cupola.load_extensions(BUILD / "lib" / "libtest_extensions.so")


def assert_example_model_matches(device):
    model = operators.Model().eval().to(device)
    fast = cupola.compile(model, inputs=[SIZES], require_full_compilation=True)
    for shape in [(1, 6, 16), *[(3, 17, 16)] * 4]:
        assert_matches(fast, model, torch.randn(shape, device=device))


def test_the_cpp_example_serves_dynamic_sizes():
    assert_example_model_matches("cpu")


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_cpp_example_runs_its_cuda_kernel(tmp_path):
    sources = [EXAMPLES / "extensions.cpp", EXAMPLES / "moving_median.cu"]
    folders = [f"-I{SOURCE / 'include'}", f"-I{BUILD / 'include'}", f"-L{BUILD / 'lib'}"]
    flags = ["-std=c++17", "-shared", "-Xcompiler=-fPIC", "-arch=native", "-DEXAMPLE_WITH_CUDA"]
    execute("nvcc", *flags, *folders, *sources, "-lcupola", "-o", tmp_path / "with_cuda.so")
    cupola.load_extensions(tmp_path / "with_cuda.so")
    assert_example_model_matches("cuda")


def test_the_python_example_runs(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "operators", operators)
    example("extensions").main()
    assert float(capsys.readouterr().out.split()[-1]) < 1e-5


@pytest.mark.bridge
def test_both_examples_serve_torchscript():
    """In a new process, where the converter's trace is the first."""
    script = """if True:
        import sys, torch, cupola, extensions
        model, x = extensions.Model().eval(), torch.randn(3, 17, 16)
        sizes = cupola.Input(min_shape=(1, 6, 16), opt_shape=(2, 9, 16), max_shape=(4, 40, 16))
        for _ in ("Python", "C++"):
            for module in (cupola._jit.trace(model, x), cupola._jit.script(model)):
                fast = cupola.compile(module, inputs=[sizes], require_full_compilation=True)
                assert "example::" not in str(fast.inlined_graph)
                torch.testing.assert_close(fast(x), model(x))
            cupola.load_extensions(sys.argv[1])
    """
    paths = os.pathsep.join([str(EXAMPLES), *sys.path])
    execute(sys.executable, "-c", script, EXAMPLE_LIBRARY, env={**os.environ, "PYTHONPATH": paths})


def test_the_command_compiles_with_a_library_and_needs_it_again(tmp_path):
    model, x = operators.Model().eval(), torch.randn(2, 9, 16)
    program, engine = export(tmp_path / "model.pt2", model, x), tmp_path / "model.cupola"
    np.save(tmp_path / "x.npy", x.numpy())
    shutil.copy(EXAMPLE_LIBRARY, tmp_path / "mine.so")

    def command(*words, status=0):
        return execute(COMMAND, *words, "--backend", "cpu", status=status, cwd=tmp_path)

    library = ("--custom-converters", "mine.so")
    assert "example.swiglu" in command("compile", program, engine, status=1).stderr
    command("compile", program, engine, *library)
    assert b"mine.so" not in engine.read_bytes()

    run = ("run", engine, "--input", "x.npy", "--output", "out")
    message = command(*run, status=1).stderr
    assert "'example::moving_median'" in message and "--custom-converters" in message
    command(*run, *library)
    assert_matches(lambda _: torch.from_numpy(np.load(tmp_path / "out" / "0.npy")), model, x)
    assert "plugin example::moving_median" in command("inspect", engine, *library).stdout
    assert json.loads(command("bench", engine, "-n", "2", "--json", *library).stdout)


def test_a_wrong_library_is_named(tmp_path):
    (tmp_path / "text.so").write_text("not a library")
    for path, message in [
        (tmp_path / "absent.so", "cannot open .*absent.so"),
        (tmp_path / "text.so", "cannot open .*text.so"),
        (BUILD / "lib" / "libcupola.so", "has no function cupola_extensions"),
    ]:
        with pytest.raises(cupola.BadFileError, match=message):
            cupola.load_extensions(path)


def test_a_converter_builds_with_operators_sizes_and_constants():
    model = module_of(lambda x: [converted(x, how) for how in EAGER])
    fast = cupola.compile(model, inputs=[ROWS], device="cpu", require_full_compilation=True)
    assert_matches(fast, model, torch.randn(7, 4))


@pytest.mark.parametrize(
    ("how", "reason"),
    [("declines", "not today"), ("dynamic", "must be a constant"), ("unknown", "aten.no_such_operator")],
)
def test_a_converter_may_decline(how, reason):
    model = module_of(lambda x: converted(x, how))
    with pytest.raises(cupola.UnsupportedError, match=reason):
        cupola.compile(model, inputs=[ROWS], require_full_compilation=True)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("throws", "the converter for native::converted failed: it broke"),
        ("throws int", "not a std::exception"),
        ("recurses", "^the converter for native::converted calls itself"),
        ("nothing", "does not give the tensors"),
        ("misnames", "'y' is not one of its parameters"),
        ("stale", "does not come from this call"),
    ],
)
def test_a_broken_converter_stops_the_compile(how, message):
    model = module_of(lambda x: converted(converted(x, "keeps"), how))
    with pytest.raises(cupola.InvalidArgumentError, match=message):
        cupola.compile(model, inputs=[torch.ones(3, 4)])


def test_a_kernel_that_throws_fails_only_that_call():
    x = torch.rand(3, 4)
    fast = compiled(lambda x: plugged(x, "copies"), x)
    with pytest.raises(cupola.InvalidArgumentError, match="CPU kernel of native::plugged failed: the first element"):
        fast(-x)
    torch.testing.assert_close(fast(x), (x, torch.tensor(12)))


@pytest.mark.parametrize(("how", "message"), [("mistypes", "than its float32"), ("converts", "only while converting")])
def test_a_kernel_that_misuses_its_call_is_told(how, message):
    with pytest.raises(cupola.InvalidArgumentError, match=message):
        compiled(lambda x: plugged(x, how), torch.rand(3, 4))
