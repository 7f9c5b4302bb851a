"""libcupola as a C or C++ program meets it: the example, the exported symbols and the installed package."""

import os
import re

import pytest
import torch

from binaries import BUILD, SOURCE, declared_functions, execute, export
from cupola.accuracy import assert_matches
from small_models import mlp

EXAMPLE = BUILD / "bin" / "cupola_example"


def assert_example_matches_eager(example, backend, folder):
    model, x = mlp("cpu"), (torch.arange(16) % 7 / 4)[None]  # the input that the example makes
    lines = execute(example, export(folder / "mlp.pt2", model, x), folder / "mlp.cupola", backend).stdout.splitlines()
    assert lines[0] == f"backend: {backend}"
    printed = torch.tensor([[float(word) for word in lines[1].split()[1:]]])
    assert_matches(lambda _: printed, model, x)


def test_the_example_compiles_saves_loads_and_runs(device, tmp_path):
    assert_example_matches_eager(EXAMPLE, device, tmp_path)


def test_the_example_reports_a_failure(tmp_path):
    assert "absent.pt2" in execute(EXAMPLE, tmp_path / "absent.pt2", tmp_path / "a.cupola", "cpu", status=1).stderr


def test_it_links_neither_pytorch_nor_python_nor_cuda():
    libraries = [line.split()[0] for line in execute("ldd", EXAMPLE).stdout.splitlines()]
    assert "libcupola.so" in libraries
    assert not [name for name in libraries if re.search("torch|c10|python|cuda|cudnn|cublas|nvrtc|omp", name)]


def test_the_library_exports_exactly_what_the_headers_declare():
    symbols = execute("nm", "--dynamic", "--defined-only", BUILD / "lib" / "libcupola.so").stdout
    assert sorted(line.split()[-1] for line in symbols.splitlines()) == declared_functions()


@pytest.fixture(scope="module")
def moved_prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    execute("cmake", "--install", BUILD, "--prefix", folder / "first", "--component", "core")
    return (folder / "first").rename(folder / "moved")


def test_a_cmake_project_builds_against_a_moved_install(moved_prefix, tmp_path):
    execute("cmake", "-S", SOURCE / "examples" / "cpp", "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={moved_prefix}")
    execute("cmake", "--build", tmp_path)
    assert_example_matches_eager(tmp_path / "cupola_example", "cpu", tmp_path)
    assert str(moved_prefix) in execute(moved_prefix / "bin" / "cupola", "doctor").stdout


def test_a_c99_program_builds_with_pkg_config(moved_prefix, tmp_path):
    (tmp_path / "main.c").write_text(
        "#include <cupola/cupola.h>\n"
        'int main(void) { cupola_engine* engine; return cupola_engine_load("absent", 0, &engine); }\n'
    )
    (package,) = moved_prefix.rglob("cupola.pc")
    flags = execute("pkg-config", "--cflags", "--libs", package).stdout.split()
    execute("cc", "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "main.c", *flags, "-o", "main", cwd=tmp_path)
    bad_file = 3
    execute(tmp_path / "main", status=bad_file, env={**os.environ, "LD_LIBRARY_PATH": str(package.parents[1])})
