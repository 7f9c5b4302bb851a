"""The command line with TorchScript, and each of torchtrtc's flags."""

import json
import os
import shutil
import sys

import pytest
import torch
from torch import nn

import cupola
from binaries import BUILD, SOURCE, execute, export, libtorch_on_a_gpu
from cupola import _jit
from cupola.accuracy import assert_matches
from small_models import convnet, mlp
from test_torchscript import Winding, engines, operators

pytestmark = pytest.mark.bridge
TORCHTRTC = BUILD / "bin" / "torchtrtc"


def torchtrtc(*arguments, device="cpu", **options):
    if device == "cuda":
        return execute(TORCHTRTC, *arguments, "-d", "gpu", "-O", "0", env=libtorch_on_a_gpu(), **options)
    return execute(TORCHTRTC, *arguments, "-d", device, **options)


def library(folder, source, *flags):
    (folder / "library.c").write_text(source)
    execute("cc", "-shared", "-fPIC", folder / "library.c", "-o", folder / "library.so", *flags)
    return folder / "library.so"


@pytest.fixture
def saved(tmp_path):
    """An MLP, and its TorchScript file."""
    model = mlp("cpu")
    _jit.script(model).save(tmp_path / "módel 1.ts")
    return model, tmp_path / "módel 1.ts"


def test_torchscript_in_and_out(device, tmp_path):
    model, x = convnet("cpu"), torch.randn(3, 3, 12, 12)
    _jit.trace(model, x).save(tmp_path / "in.ts")
    spec = "[(1,3,12,12);(2,3,12,12);(4,3,12,12)]@F16%NHWC"
    flags = ["--disable-tf32", "--require-full-compilation", "--num-avg-timing-iters=2", "--workspace-size=4096"]
    done = torchtrtc(tmp_path / "in.ts", tmp_path / "out", spec, *flags, "--json", device=device)
    assert json.loads(done.stdout)["kind"] == "torchscript"
    fast = cupola.load(tmp_path / "out")
    assert [(engine["backend"], engine["tf32_conv"]) for engine in engines(fast)] == [(device, False)]
    assert_matches(lambda x: fast(x.to(device).half()).cpu(), model, x.half().float())


def test_engines_are_saved_and_embedded(saved, device, tmp_path):
    (model, path), x = saved, torch.randn(4, 16)
    torchtrtc(path, tmp_path / "engine.ts", "(4,16)", "--save-engine", device=device)
    assert_matches(cupola.load(tmp_path / "engine.ts", "cpu"), model, x)
    torchtrtc(tmp_path / "engine.ts", tmp_path / "embedded.ts", "--embed-engine", device=device)
    torchtrtc(export(tmp_path / "a.pt2", model, x), tmp_path / "exported.ts", device=device)
    for name in ("embedded.ts", "exported.ts"):
        assert_matches(cupola.load(tmp_path / name, "cpu"), model, x)


def test_parts_are_left_to_torchscript(saved, tmp_path):
    model, path = saved
    done = torchtrtc(path, tmp_path / "a.ts", "(4,16)", "--teo", "aten::gelu", "--tem=LayerNorm", "--mbs", "1")
    fast = cupola.load(tmp_path / "a.ts")
    assert "PyTorch runs 2 of 4" in done.stderr and "aten::layer_norm" in operators(fast)
    assert_matches(fast, model, torch.randn(4, 16))
    refused = torchtrtc(path, tmp_path / "b.ts", "(4,16)", "--teo=aten::gelu", "--require-full-compilation", status=1)
    assert "gelu" in refused.stderr
    report = execute(BUILD / "bin" / "cupola", "inspect", path, "(4,16)", "--json", "-d", "cpu").stdout
    assert json.loads(report)["operators"]["aten.linear.default"] == 2


def test_the_threshold_decides_the_exit_status(saved, tmp_path):
    compiling = [saved[1], tmp_path / "a.ts", "(4,16)", "-p", "f16", "--rtol", "1e-6"]
    assert "atol and rtol allow" in torchtrtc(*compiling, status=1).stderr
    assert not (tmp_path / "a.ts").exists()
    torchtrtc(*compiling, "--atol", "0.1")
    torchtrtc(*compiling, "--no-threshold-check")


def test_method_support_is_checked_without_compiling(tmp_path):
    _jit.script(Winding().eval()).save(tmp_path / "a.ts")
    assert "is supported" in torchtrtc(tmp_path / "a.ts", "--check-method-support=width").stdout
    assert "special_i1" in torchtrtc(tmp_path / "a.ts", "--check-method-support", "forward", status=1).stderr


def test_custom_operators_are_loaded_first(tmp_path):
    """The library defines its operator through libtorch's C interface, which compiles in no time."""
    source = """
        #include <stdint.h>
        int aoti_torch_library_init_fragment(const char*, const char*, uint32_t, void**);
        int aoti_torch_library_init_impl(const char*, const char*, const char*, uint32_t, void**);
        int aoti_torch_library_def(void*, const char*);
        int aoti_torch_library_impl(void*, const char*, void (*)(uint64_t*, uint64_t, uint64_t));
        static void same(uint64_t* stack, uint64_t inputs, uint64_t outputs) {}
        __attribute__((constructor)) static void define(void) {
          void* library;
          aoti_torch_library_init_fragment("cupola_cli_tests", "", 0, &library);
          aoti_torch_library_def(library, "same(Tensor x) -> Tensor");
          aoti_torch_library_init_impl("cupola_cli_tests", "CompositeExplicitAutograd", "", 0, &library);
          aoti_torch_library_impl(library, "same", same);
        }"""
    custom = library(tmp_path, source, f"-L{os.path.dirname(torch.__file__)}/lib", "-ltorch_cpu")
    torch.ops.load_library(custom)

    class Custom(nn.Module):
        def forward(self, x):
            return torch.ops.cupola_cli_tests.same(x + 1) * 2

    _jit.script(Custom()).save(tmp_path / "a.ts")
    compiling = [tmp_path / "a.ts", tmp_path / "b.ts", "(4)", "--mbs=1"]
    assert "cupola_cli_tests::same" in torchtrtc(*compiling, status=1).stderr
    torchtrtc(*compiling, "--custom-torch-ops", custom)
    assert cupola.load(tmp_path / "b.ts")(torch.ones(4)).tolist() == [4] * 4


def test_the_other_flags_log_what_they_do_and_need_no_libtorch(tmp_path, monkeypatch):
    monkeypatch.setenv("CUPOLA_BRIDGE", "absent")
    compiling = [export(tmp_path / "a.pt2", nn.ReLU(), torch.ones(2)), tmp_path / "a.cupola"]
    for flag, text in {
        "--sparse-weights": "'sparse_weights' has no effect",
        "--truncate": "64-bit types run as they are",
        "--truncate-long-double": "64-bit types run as they are",
        "--truncate-64bit": "64-bit types run as they are",
        "--allow-shape-tensors": "'allow_shape_tensors' has no effect",
        "--dla-sram-size=1": "'dla_sram_size' has no effect",
        "--dla-local-dram-size=1": "'dla_local_dram_size' has no effect",
        "--dla-global-dram-size=1": "'dla_global_dram_size' has no effect",
        "--dla-core=1": "only to a DLA",
        "--allow-gpu-fallback": "only to a DLA",
        "--atol=1": "no effect",
        "--build-debuggable-engine": "cupola debug:",
        "--verbose": "cupola debug:",
        "--i": "cupola info:",
    }.items():
        assert text in torchtrtc(*compiling, flag).stderr, flag
    assert torchtrtc(*compiling, "--engine-capability=standard", "--warnings", "--dla-core=1").stderr == ""
    for flag, text in {"--engine-capability=safety": "only standard", "--num-avg-timing-iters=0": "from 1"}.items():
        assert text in torchtrtc(*compiling, flag, status=1).stderr
    assert "cuda" in torchtrtc(*compiling, "--gpu-id=99", device="cuda", status=1).stderr.lower()
    assert "-DCUPOLA_BUILD_TORCH=ON" in torchtrtc(compiling[0], tmp_path / "a.ts", status=1).stderr


def test_wrong_files_and_specs_are_explained(saved, tmp_path):
    path, output, bad = saved[1], tmp_path / "out.ts", tmp_path / "bad.ts"
    bad.write_bytes(path.read_bytes()[:-20])
    for arguments, message in [
        ([path, output], "needs a spec for each input"),
        ([path, output, "(4,16)", "(4,16)"], "too many inputs"),
        ([path, output, "x=(4,16)"], "by position"),
        ([path, output, "[(8,16);(4,16);(2,16)]"], "min <= opt <= max"),
        ([path, output, "--embed-engine"], "engine"),
        ([bad, output, "(4,16)"], "libtorch cannot load"),
    ]:
        assert message in torchtrtc(*arguments, status=1).stderr
    assert "output is required" in torchtrtc(path, status=2).stderr
    assert not output.exists()


def test_a_bridge_for_another_libtorch_says_so(saved, tmp_path):
    compiling = [saved[1], tmp_path / "a.ts", "(4,16)"]
    other = library(tmp_path, "unsigned long aoti_torch_abi_version(void) { return 2ul << 56 | 99ul << 48; }")
    message = torchtrtc(*compiling, status=1, env=os.environ | {"LD_PRELOAD": str(other)}).stderr
    assert "but this process has libtorch 2.99. Build it again" in message
    unlinkable = library(tmp_path, "extern int removed; int* uses = &removed;")
    (tmp_path / "cupola_torch.version").write_text("2.3.1")
    message = torchtrtc(*compiling, status=1, env=os.environ | {"CUPOLA_BRIDGE": str(unlinkable)}).stderr
    assert "built for libtorch 2.3.1, and cannot be opened" in message


def test_the_wheels_command_has_python_find_the_bridge(saved, tmp_path):
    (tmp_path / "cupola" / "bin").mkdir(parents=True)
    (tmp_path / "cupola" / "bin" / "cupola").symlink_to(BUILD / "bin" / "cupola")
    shutil.copy(SOURCE / "python" / "_cupola_command.py", tmp_path)
    script = (
        "import os, sys, _cupola_command; named = os.environ.pop('CUPOLA_BRIDGE');"
        "sys.addaudithook(lambda event, args: event == 'import' and args[0] == 'cupola' and"
        " os.environ.update(CUPOLA_BRIDGE=named));"
        "sys.exit(_cupola_command.torchtrtc() or 'cupola' not in sys.modules)"
    )
    execute(sys.executable, "-c", script, saved[1], "a.ts", "(4,16)", "-d", "cpu", cwd=tmp_path)
    assert_matches(cupola.load(tmp_path / "a.ts"), saved[0], torch.randn(4, 16))
