"""The Windows build under Wine, beside the Linux build. `./run cross` runs these."""

import json
import os
import re
from pathlib import Path

import pytest
import torch

from binaries import SOURCE, declared_functions, execute, export
from cupola.accuracy import assert_matches
from foreign_build import ModelTests, as_function, install
from small_models import mlp


@pytest.fixture(scope="module")
def prefix(folder):
    return install("mingw", folder / "Program Files")


@pytest.fixture(scope="module")
def foreign(prefix):
    return ("wine", prefix / "bin" / "cupola.exe")


def with_drive(path):
    return "Z:" + str(path).replace("/", "\\")


class TestModels(ModelTests):
    """Their paths start with a slash, which a Windows program could take for an option."""

    case = "resnet18-fp32"


def test_paths_with_a_drive_and_backslashes_work(foreign, folder):
    model, x, engine = mlp("cpu"), torch.randn(4, 16), folder / "mlp.cupola"
    execute(*foreign, "compile", with_drive(export(folder / "mlp.pt2", model, x)), with_drive(engine))
    assert_matches(as_function(foreign, engine, with_drive), model, x)


def test_an_error_names_the_path(foreign, folder):
    damaged = folder / "dämaged.pt2"
    damaged.write_text("PK")
    error = execute(*foreign, "compile", with_drive(damaged), folder / "unused.cupola", status=1).stderr
    assert f"'{with_drive(damaged)}' is truncated or damaged" in error


def test_the_cuda_backend_asks_for_the_windows_driver(foreign):
    assert "nvcuda.dll" in execute(*foreign, "doctor", "--backend", "cuda", status=1).stdout


@pytest.mark.parametrize("library", ["bin/cublasLt64_13.dll", "bin/x64/nvrtc64_130_0.dll", "bin/13.0/cudnn64_9.dll"])
def test_doctor_finds_a_library_in_a_windows_layout(library, foreign, folder):
    root = folder / Path(library).stem
    (root / library).parent.mkdir(parents=True)
    (root / library).touch()
    report = execute(*foreign, "doctor", "--json", env={**os.environ, "CUDA_PATH": with_drive(root)}).stdout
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
