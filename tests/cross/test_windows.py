"""The Windows build under Wine, beside the Linux build. `./run cross` runs these."""

import json
import os
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from binaries import SOURCE, declared_functions, execute, export
from cupola.accuracy import assert_matches
from foreign_build import ModelTests, as_function, install
from small_models import mlp

HERE = Path(__file__).parent
WINDOWS_PYTHON = SOURCE / "build" / "windows-python" / "python.exe"
PROGRAM = ("/entry:start", "/subsystem:console")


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


def compile_for_msvc(folder, *arguments):
    execute("clang", "--driver-mode=cl", "/c", "/W4", "/WX", "/GS-", "/Zl", *arguments, cwd=folder)


def link_for_msvc(folder, output, *inputs):
    """With no Windows SDK, it makes the import libraries of the few system functions that the tests call."""
    functions = {"msvcrt": "exit memcpy memset printf puts", "kernel32": "GetModuleHandleA"}
    for library, names in functions.items():
        (folder / "system.def").write_text("\n".join([f"LIBRARY {library}.dll", "EXPORTS", *names.split()]))
        execute("lld-link", "/machine:x64", "/def:system.def", f"/out:{library}.lib", cwd=folder)
    execute(
        "lld-link", "/nodefaultlib", "/opt:ref", f"/out:{output}", *inputs, "msvcrt.lib", "kernel32.lib", cwd=folder
    )


@pytest.fixture
def client_model(tmp_path):
    """Saves model.pt2, and checks the row that a client prints for it."""
    model, x = mlp("cpu"), (torch.arange(16) % 7 / 4)[None]  # the input that the clients make
    export(tmp_path / "model.pt2", model, x)
    return lambda words: assert_matches(lambda _: torch.tensor([[float(word) for word in words]]), model, x)


def test_an_msvc_abi_client_links_the_import_library_and_runs_a_model(prefix, client_model, tmp_path):
    client = prefix / "bin" / "client.exe"
    compile_for_msvc(tmp_path, f"/I{prefix / 'include'}", "--", HERE / "client.c")
    link_for_msvc(tmp_path, client, *PROGRAM, f"/libpath:{prefix / 'lib'}", "client.obj", "cupola.lib")
    dtype, progress_calls, *values = execute("wine", client, cwd=tmp_path).stdout.split()
    assert dtype == "float32"
    assert int(progress_calls) > 0
    client_model(values)


@pytest.mark.skipif(not WINDOWS_PYTHON.exists(), reason="needs micromamba, which installs Python for Windows")
def test_windows_python_runs_a_model_through_ctypes(prefix, client_model, tmp_path):
    def call(program, **options):
        paths = (SOURCE / "examples" / "with_ctypes.py", prefix / "bin" / "cupola.dll", program)
        return execute("wine", WINDOWS_PYTHON, "-X", "utf8", *map(with_drive, paths), input="", **options)

    client_model(call((tmp_path / "model.pt2").rename(tmp_path / "mödel 模型.pt2")).stdout.split())
    assert "äbsent.pt2" in call(tmp_path / "äbsent.pt2", status=1).stderr


@pytest.mark.parametrize("anchored", [True, False])
@pytest.mark.parametrize("abi", ["msvc", "mingw"])
def test_only_the_bridges_anchor_keeps_an_unreferenced_dll_loaded(abi, anchored, tmp_path):
    """The anchor is the bridge's own. The DLL is a stand-in, since there is no libtorch for Windows here."""
    (tmp_path / "cupola").mkdir()
    (tmp_path / "cupola" / "torch_export.h").write_text("#define CUPOLA_TORCH_API __declspec(dllimport)\n")
    library, sources = HERE / "anchor_library.cpp", [HERE / "anchor_program.cpp"]
    sources += [SOURCE / "bridge" / "anchor.cpp"] if anchored else []
    if abi == "msvc":
        compile_for_msvc(tmp_path, "/O2", "/std:c++17", "/I.", "--", library, *sources)
        link_for_msvc(tmp_path, "bridge.dll", "/dll", "/noentry", "anchor_library.obj")
        objects = [f"{path.stem}.obj" for path in sources]
        link_for_msvc(tmp_path, "program.exe", *PROGRAM, *objects, "bridge.lib")
    else:
        compiler = ("x86_64-w64-mingw32-g++-posix", "-O2", "-static", "-I.", "-ffunction-sections", "-Wl,--gc-sections")
        execute(*compiler, "-shared", library, "-o", "bridge.dll", "-Wl,--out-implib,bridge.lib", cwd=tmp_path)
        execute(*compiler, *sources, "-Wl,--no-as-needed", "bridge.lib", "-o", "program.exe", cwd=tmp_path)
    printed = execute("wine", tmp_path / "program.exe").stdout.split()
    assert printed == (["registered", "loaded"] if anchored else ["absent"])


@pytest.mark.parametrize("sheet", ["cupola.props", "cupola_torch.props"])
def test_a_property_sheet_is_well_formed_and_names_only_what_is_installed(sheet, prefix):
    text = (prefix / "share" / "cupola" / sheet).read_text()
    assert ElementTree.fromstring(text).tag.endswith("}Project")
    named = [path.replace("\\", "/") for path in re.findall(r"\$\(CupolaRoot\)([\w.\\]+)", text)]
    assert named
    assert [path for path in named if not (prefix / path).exists()] == []
