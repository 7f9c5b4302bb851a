"""The Windows build under Wine, beside the Linux build. `./run cross` runs these."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from bench.zoo import CASES
from binaries import BUILD, SOURCE, declared_functions, execute, export
from cupola.accuracy import assert_matches
from small_models import mlp, module_of

LINUX = (BUILD / "bin" / "cupola",)
CPU = ("--backend", "cpu")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """No one code page holds all the letters of its name."""
    path = tmp_path_factory.mktemp("windows") / "a földer 模型"
    path.mkdir()
    return path


@pytest.fixture(scope="module")
def prefix(folder):
    path = folder / "Program Files"
    execute("cmake", "--install", os.environ["CUPOLA_WINDOWS_BUILD_DIR"], "--prefix", path, "--component", "core")
    return path


@pytest.fixture(scope="module")
def windows(prefix):
    return ("wine", prefix / "bin" / "cupola.exe")


def with_drive(path):
    return "Z:" + str(path).replace("/", "\\")


def as_function(command, engine, spell=str):
    def call(x):
        source, results = engine.with_name("ïnput.npy"), engine.with_name(f"{engine.stem} by {Path(command[0]).name}")
        np.save(source, x.numpy())
        execute(*command, "run", spell(engine), *CPU, "--input", spell(source), "--output", spell(results))
        return torch.from_numpy(np.load(results / "0.npy"))

    return call


@pytest.fixture(scope="module")
def resnet18(folder):
    case = CASES["resnet18-fp32"]
    model, (x,) = case.model("cpu", torch.float32), case.inputs("cpu", torch.float32)
    return model, x, export(folder / "résnet 18.pt2", model, x)


def test_resnet18_compiled_on_windows_matches_eager_there_and_on_linux(resnet18, windows, folder):
    model, x, program = resnet18
    engine = folder / "from windows.cupola"
    execute(*windows, "compile", with_drive(program), with_drive(engine), *CPU)
    assert_matches(as_function(windows, engine, with_drive), model, x)
    assert_matches(as_function(LINUX, engine), model, x)


def test_resnet18_compiled_on_linux_matches_eager_on_windows(resnet18, windows, folder):
    model, x, program = resnet18
    engine = folder / "from linux.cupola"
    execute(*LINUX, "compile", program, engine, *CPU)
    assert_matches(as_function(windows, engine), model, x)


def test_a_transformer_matches_eager(windows, folder):
    torch.manual_seed(0)
    model, x = (
        torch.nn.TransformerEncoderLayer(64, 4, 128, activation="gelu", batch_first=True).eval(),
        torch.randn(2, 19, 64),
    )
    engine = folder / "transformer.cupola"
    execute(*windows, "compile", export(folder / "transformer.pt2", model, x), engine, *CPU)
    assert_matches(as_function(windows, engine), model, x)


def test_integers_are_wider_than_a_windows_long(windows, folder):
    model, x = module_of(lambda x: (x * (2**40 + 1) // 3 - 2**35).abs().cumsum(0)), torch.arange(-20, 20)
    engine = folder / "integers.cupola"
    execute(*windows, "compile", export(folder / "integers.pt2", model, x), engine, *CPU)
    assert torch.equal(as_function(windows, engine)(x), model(x))


def test_an_error_names_the_path(windows, folder):
    damaged = folder / "dämaged.pt2"
    damaged.write_text("PK")
    error = execute(*windows, "compile", with_drive(damaged), folder / "unused.cupola", status=1).stderr
    assert f"'{with_drive(damaged)}' is truncated or damaged" in error


def test_the_cuda_backend_asks_for_the_windows_driver(windows):
    assert "nvcuda.dll" in execute(*windows, "doctor", "--backend", "cuda", status=1).stdout


@pytest.mark.parametrize("library", ["bin/cublasLt64_13.dll", "bin/x64/nvrtc64_130_0.dll", "bin/13.0/cudnn64_9.dll"])
def test_doctor_finds_a_library_in_a_windows_layout(library, windows, folder):
    root = folder / Path(library).stem
    (root / library).parent.mkdir(parents=True)
    (root / library).touch()
    report = execute(*windows, "doctor", "--json", env={**os.environ, "CUDA_PATH": with_drive(root)}).stdout
    assert json.dumps(with_drive(root / library))[1:-1] in report


def headers_of(binary):
    return execute("x86_64-w64-mingw32-objdump", "--private-headers", binary).stdout


def test_the_library_exports_exactly_what_the_headers_declare(prefix):
    names = headers_of(prefix / "bin" / "cupola.dll").split("[Ordinal/Name Pointer] Table")[1].split("\n\n")[0]
    assert sorted(re.findall(r"^\s*\[ *\d+\].* (\S+)$", names, re.MULTILINE)) == declared_functions()


@pytest.mark.parametrize("binary", ["cupola.dll", "cupola.exe"])
def test_it_needs_only_what_windows_has(binary, prefix):
    needed = set(re.findall(r"DLL Name: (\S+)\.dll", headers_of(prefix / "bin" / binary)))
    assert {name.lower() for name in needed} - {"cupola", "shell32", "advapi32"} == {"kernel32", "msvcrt"}


def test_an_msvc_abi_client_links_the_import_library_and_runs_a_model(prefix, tmp_path):
    model, x = mlp("cpu"), (torch.arange(16) % 7 / 4)[None]  # the input that the client makes
    export(tmp_path / "model.pt2", model, x)
    (tmp_path / "msvcrt.def").write_text("LIBRARY msvcrt.dll\nEXPORTS\nexit\nmemcpy\nmemset\nprintf\n")
    client, source = prefix / "bin" / "client.exe", SOURCE / "tests" / "cross" / "client.c"
    for command in [
        ("clang", "--driver-mode=cl", "/c", "/W4", "/WX", "/GS-", "/Zl", f"/I{prefix / 'include'}", "--", source),
        ("lld-link", "/machine:x64", "/def:msvcrt.def", "/out:msvcrt.lib"),
        (
            "lld-link",
            "/nodefaultlib",
            "/entry:start",
            "/subsystem:console",
            f"/libpath:{prefix / 'lib'}",
            f"/out:{client}",
            "client.obj",
            "cupola.lib",
            "msvcrt.lib",
        ),
    ]:
        execute(*command, cwd=tmp_path)
    dtype, progress_calls, *values = execute("wine", client, cwd=tmp_path).stdout.split()
    assert dtype == "float32"
    assert int(progress_calls) > 0
    assert_matches(lambda _: torch.tensor([[float(value) for value in values]]), model, x)
