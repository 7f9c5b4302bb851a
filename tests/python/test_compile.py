"""cupola.compile: its arguments, settings, check, and what it leaves alone."""

import collections
import copy
import logging
import os
import signal
import sys
import threading

import pytest
import torch
from torch import nn

import cupola
from binaries import execute
from cupola import _capture, _progress
from cupola.accuracy import assert_matches
from small_models import Counter, compiled, convnet, mlp, module_of


def test_runs_where_the_model_is(device):
    model, x = mlp(device), torch.randn(4, 16, device=device)
    fast = cupola.compile(model, inputs=[x])
    assert fast.device == x.device
    assert fast.inspect()["backend"] == device
    assert_matches(fast, model, torch.randn_like(x))
    assert torch.equal(fast(x), fast(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_an_input_takes_the_type_and_device_of_the_weights(device, dtype):
    model = convnet(device).to(dtype)
    fast = cupola.compile(model, inputs=[cupola.Input((2, 3, 12, 12), format=cupola.memory_format.channels_last)])
    assert_matches(fast, model, torch.randn(2, 3, 12, 12, device=device, dtype=dtype))


@pytest.mark.parametrize("decompose", [False, True])
def test_takes_an_exported_program(device, decompose):
    model, x = convnet(device), torch.randn(2, 3, 12, 12, device=device)
    program = cupola.dynamo.trace(model, [x])
    program = program.run_decompositions() if decompose else program
    assert_matches(cupola.dynamo.compile(program, [x]), model, x)
    program.example_inputs = None
    assert_matches(cupola.compile(program), model, x)
    with pytest.raises(cupola.InvalidArgumentError, match=r"\[2, 3, 12, 12\]"):
        cupola.compile(program, inputs=[x[:1]])
    with pytest.raises(cupola.InvalidArgumentError, match=r"exported as a torch\.float32 tensor"):
        cupola.compile(program, inputs=[x.half()])


@pytest.mark.gpu
def test_the_device_setting_overrides_the_models():
    model, x = convnet("cpu"), torch.randn(2, 3, 12, 12)
    fast = cupola.compile(model, inputs=[x], device=cupola.Device(gpu_id=0))
    assert_matches(fast, model.cuda(), x.cuda())
    with pytest.raises(cupola.InvalidArgumentError, match="cpu and cuda:0"):
        cupola.compile(model, inputs=[x])


@pytest.mark.gpu
def test_tf32_follows_pytorch(monkeypatch):
    model, x = nn.Conv2d(64, 64, 3).cuda().eval(), torch.randn(8, 64, 32, 32, device="cuda")
    asked = cupola.compile(model, inputs=[x], disable_tf32=True)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert assert_matches(asked, model, x).bound < 1e-4
    assert assert_matches(cupola.compile(model, inputs=[x]), model, x).bound < 1e-4


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"workspace_sise": 1}, cupola.InvalidArgumentError, "did you mean 'workspace_size'"),
        ({"check": "no"}, cupola.InvalidArgumentError, "'check'"),
        ({"debug": object()}, cupola.InvalidArgumentError, "'debug'"),
        ({"enable_weight_streaming": True}, cupola.UnsupportedError, "enable_weight_streaming"),
        ({"device": "mps"}, cupola.InvalidArgumentError, "mps"),
        ({"ir": "onnx"}, cupola.InvalidArgumentError, "onnx"),
        ({"arg_inputs": []}, cupola.InvalidArgumentError, "only one"),
        ({"inputs": None}, cupola.InvalidArgumentError, "example inputs"),
        ({"inputs": [torch.ones(4, 15)]}, cupola.UnsupportedError, "cannot capture"),
    ],
)
def test_wrong_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        cupola.compile(mlp("cpu"), **({"inputs": [torch.ones(4, 16)]} | arguments))


def test_torch_tensorrts_settings_are_accepted():
    model, x = mlp("cpu").half(), torch.randn(4, 16).half()
    precisions = {torch.float32, cupola.dtype.half}
    fast = cupola.compile(model, "dynamo", [x], enabled_precisions=precisions, use_explicit_typing=True)
    assert_matches(fast, model, x)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"shape": (1,), "min_shape": (1,)},
        {"shape": (-1, 3)},
        {"min_shape": (4,), "opt_shape": (2,), "max_shape": (8,)},
        {"min_shape": (1,), "opt_shape": (2, 2), "max_shape": (8,)},
        {"shape": (1, 3), "format": torch.channels_last},
        {"shape": (1, 3), "dtype": "half"},
        {"shape": (1, 3), "shared_dims": {2: "n"}},
    ],
)
def test_an_impossible_input_is_refused(arguments):
    with pytest.raises(cupola.InvalidArgumentError, match="Input"):
        cupola.Input(**arguments)


@torch.library.custom_op("cupola_tests::mystery", mutates_args=())
def _mystery(x: torch.Tensor) -> torch.Tensor:
    return x + 1


_mystery.register_fake(torch.empty_like)


def test_an_unsupported_operator_is_named_with_its_module(capsys):
    model = nn.Sequential(nn.Identity(), nn.Sequential(module_of(lambda x: _mystery(x)))).eval()
    with pytest.raises(cupola.UnsupportedError, match=r"(?s)mystery.*1\.0"):
        cupola.compile(model, inputs=[torch.ones(2)], require_full_compilation=True)
    assert cupola.compile(model, inputs=[torch.ones(2)], dryrun=True) is model
    assert "mystery" in capsys.readouterr().out


@pytest.mark.parametrize("layer", [nn.Dropout(0.5), nn.BatchNorm1d(4), nn.RReLU()])
def test_training_mode_is_refused_where_it_matters(layer):
    with pytest.raises(cupola.InvalidArgumentError, match=r"\.eval\(\)"):
        cupola.compile(layer, inputs=[torch.ones(3, 4)])
    assert layer.training


def test_training_mode_is_accepted_where_it_changes_nothing():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.0)), torch.randn(3, 4)
    assert_matches(cupola.compile(model, inputs=[x]), model, x)


def test_the_model_is_unchanged_and_no_longer_matters(device):
    model, x = convnet(device), torch.randn(2, 3, 12, 12, device=device)
    model.lock = threading.Lock()
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    fast = cupola.compile(model, inputs=[x])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(random_state, torch.get_rng_state())
    first = fast(x)
    for tensor in model.state_dict().values():
        tensor.zero_()
    assert torch.equal(fast(x), first)


def test_the_check_leaves_state_as_it_began(device):
    model, x = Counter().to(device), torch.ones(4, device=device)
    fast = cupola.compile(model, inputs=[x])
    assert [fast(x)[0].item() for _ in range(3)] == [2, 4, 6]
    fast.reset_state()
    assert fast(x)[0].item() == 2
    assert model.total.eq(0).all()


def test_state_that_an_export_would_lose_is_refused():
    class Forgetful(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x * self.calls

    model = Forgetful()
    with pytest.raises(cupola.AccuracyError, match="registered buffer"):
        cupola.compile(model, inputs=[torch.ones(3)])
    assert model.calls == 0


def test_compiling_under_autocast_keeps_it(device):
    model, x = mlp(device), torch.randn(4, 16, device=device)
    with torch.autocast(device, torch.bfloat16):
        fast = cupola.compile(model, inputs=[x])
        assert_matches(fast, model, x)
    assert fast(x).dtype == torch.bfloat16


def test_the_check_names_the_first_module_that_diverges(monkeypatch):
    readable = _capture.readable
    monkeypatch.setattr(
        _capture, "readable", lambda weights: readable(weights | {"0.2.bias": weights["0.2.bias"] + 0.1})
    )
    model, x = nn.Sequential(mlp("cpu"), nn.Tanh()).eval(), torch.randn(16, 16)
    with pytest.raises(cupola.AccuracyError, match=r"diverges is '0\.2', at aten\.layer_norm"):
        cupola.compile(model, inputs=[x])
    with pytest.raises(cupola.AccuracyError):
        assert_matches(cupola.compile(model, inputs=[x], check=False), model, x)


def test_the_check_searches_the_branch_that_diverges(monkeypatch):
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh() if x.shape[0] == 1 else x * 2

    readable = _capture.readable
    monkeypatch.setattr(_capture, "readable", lambda weights: readable({k: w * 1.00005 for k, w in weights.items()}))
    rows = cupola.Input(min_shape=(1, 99), opt_shape=(4, 99), max_shape=(8, 99))
    with pytest.raises(cupola.AccuracyError, match=r"itself, at aten\.linear.* made up"):
        cupola.compile(Branching(99, 99).eval(), inputs=[rows])


def test_the_check_notices_an_export_that_differs_from_forward():
    with pytest.raises(cupola.AccuracyError, match=r"torch\.export"):
        compiled(lambda x: x + (1 if torch.compiler.is_exporting() else 2), torch.ones(3))


def test_progress_shows_on_a_terminal_only(monkeypatch, capsys):
    monkeypatch.setattr(_progress, "_QUIET_SECONDS", 0)
    compiled(lambda x: x + 1, torch.ones(3))
    assert capsys.readouterr().err == ""
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    compiled(lambda x: x + 1, torch.ones(3))
    assert "\rcupola: checking" in capsys.readouterr().err


def test_ctrl_c_stops_a_compile(monkeypatch, request):
    # A process that a shell starts in the background ignores the signal.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    report, answers = _progress.Progress.report, []

    def interrupt(self, *arguments):
        if threading.current_thread() is not threading.main_thread():
            os.kill(os.getpid(), signal.SIGINT)
            self._stop.wait(60)
            answers.append(report(self, *arguments))
        return report(self, *arguments)

    monkeypatch.setattr(_progress.Progress, "report", interrupt)
    with pytest.raises(KeyboardInterrupt):
        cupola.compile(mlp("cpu"), inputs=[torch.ones(4, 16)])
    assert answers == [False]


def test_logging_levels(capfd):
    log = cupola.logging
    with log.debug():
        log.log(log.Level.Debug, "shown")
        log.set_level(logging.ERROR)
        assert log.get_level() == log.Level.Error
        log.log(log.Level.Warning, "hidden")
    assert log.get_level() == log.Level.Warning
    text = capfd.readouterr().err
    assert "shown" in text
    assert "hidden" not in text


def test_compiling_loads_none_of_pytorchs_compilers_and_they_still_work_afterwards():
    script = """
import builtins, sys, torch, cupola
model, x, usual = torch.nn.Linear(3, 2).eval(), torch.ones(1, 3), builtins.__import__
cupola.compile(model, inputs=[x], device="cpu")
assert not {"torch._functorch.aot_autograd", "torch._inductor.ir"} & sys.modules.keys()
assert builtins.__import__ is usual
program = torch.export.export(model, (x,)).run_decompositions()
cupola.accuracy.assert_matches(cupola.compile(program), model, x)
"""
    execute(sys.executable, "-c", script)


def test_the_usual_slips_with_examples_are_named():
    model, x = mlp("cpu"), torch.randn(4, 16)
    slips = [
        ((model, [x]), {}, r"pass inputs=\[...\] by name"),
        ((model,), {"inputs": {"input": x}}, "pass kwarg_inputs"),
        ((model,), {"inputs": collections.UserDict(input=x)}, "pass kwarg_inputs"),
        ((model,), {"inputs": [x.numpy()]}, "torch.as_tensor"),
        ((nn.Embedding(4, 2).eval(),), {"inputs": [cupola.Input((3,))]}, "An Input with no dtype"),
        (
            (nn.Linear(16, 2).eval(),),
            {"inputs": [x.double()]},
            r"itself fails.*float64 \[4, 16\]|cannot capture.*dtype",
        ),
    ]
    for args, kwargs, advice in slips:
        with pytest.raises(cupola.CupolaError, match=advice):
            cupola.compile(*args, **kwargs)


def test_the_usual_slips_with_a_compiled_module_are_named():
    fast = cupola.compile(mlp("cpu"), inputs=[torch.randn(4, 16)])
    with pytest.raises(cupola.InvalidArgumentError, match="compiled for one shape and not a range"):
        fast(torch.randn(5, 16))
    with pytest.raises(AttributeError, match=r"'generate'.*none of its attributes.*cupola\.generation"):
        fast.generate()


class Previous(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)
        self.register_buffer("last", torch.zeros(4))

    @torch.inference_mode()
    def forward(self, x):
        y = self.norm(x) + self.last
        self.last = x.sum(0)
        return y


@pytest.mark.parametrize(("built_inside", "compiled_inside"), [(False, True), (True, True), (True, False)])
def test_inference_mode_changes_nothing(device, built_inside, compiled_inside):
    with torch.inference_mode(built_inside):
        plain, stateful = nn.BatchNorm1d(4).eval().to(device), Previous().eval().to(device)
        x = torch.randn(3, 4, device=device)
    rows = cupola.Input(min_shape=(1, 4), opt_shape=(3, 4), max_shape=(5, 4))
    with torch.inference_mode(compiled_inside):
        for fast in (cupola.compile(plain, inputs=[rows]), cupola.MutableTorchTensorRTModule(plain)):
            assert_matches(fast, plain, x)
        cupola.compile(module_of(lambda x: x.add_(1) * 2), inputs=[x])
        modules = cupola.compile(stateful, inputs=[x]), cupola.compile_methods(stateful, {"forward": [x]})
        for _ in range(2):
            torch.testing.assert_close([fast(x) for fast in modules], [stateful(x)] * 2)


def test_a_failed_export_shows_its_graph_only_for_debugging(capfd):
    model = module_of(lambda x: x.sin() if x.sum() > 0 else x)
    for level, is_shown in ((cupola.logging.warnings, False), (cupola.logging.debug, True)):
        with level(), pytest.raises(cupola.UnsupportedError, match="data-dependent"):
            cupola.compile(model, inputs=[torch.ones(2)])
        assert ("def forward" in capfd.readouterr().err) == is_shown
