"""What `./run dist` made. `./run package` runs these."""

import re
import shutil
import zipfile
from pathlib import Path

import pytest

from binaries import SOURCE, execute
from test_cpp_example import assert_example_matches_eager

# Every Linux distribution has these.
SYSTEM_LIBRARY = re.compile(r"lib(c|dl|gcc_s|m|pthread|rt|stdc\+\+|z)\.so")


def made(pattern):
    (path,) = (SOURCE / "dist").glob(pattern)
    return path


def assert_self_contained(root, *binaries):
    for binary in binaries:
        for name, path in re.findall(r"(\S+) => (.*?)(?: \(0x|$)", execute("ldd", binary).stdout, re.MULTILINE):
            assert SYSTEM_LIBRARY.match(name) or Path(path).resolve().is_relative_to(root), f"{binary} needs {path}"


def test_the_wheel_is_self_contained(tmp_path):
    zipfile.ZipFile(made("cupola-*manylinux*.whl")).extractall(tmp_path)
    (binding,) = tmp_path.glob("cupola/_native*.so")
    assert_self_contained(tmp_path, binding, tmp_path / "cupola/bin/cupola", tmp_path / "cupola/lib/libcupola.so")


@pytest.fixture(scope="module")
def linux(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a földer")
    shutil.unpack_archive(made("cupola-*-linux-*.tar.gz"), folder)
    (prefix,) = folder.iterdir()
    return prefix


def test_the_linux_archive_is_self_contained(linux):
    assert_self_contained(linux, linux / "bin/cupola", linux / "lib/libcupola.so")


def test_the_stripped_library_is_under_15_megabytes(linux):
    assert (linux / "lib/libcupola.so").stat().st_size < 15e6


def test_a_cmake_project_builds_against_the_linux_archive(linux, tmp_path):
    execute("cmake", "-S", SOURCE / "examples" / "cpp", "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={linux}")
    execute("cmake", "--build", tmp_path)
    assert_example_matches_eager(tmp_path / "cupola_example", "cpu", tmp_path)


def test_the_windows_archive_holds_the_installed_tree():
    names = {name.partition("/")[2] for name in zipfile.ZipFile(made("cupola-*-windows-*.zip")).namelist()}
    binaries = {"bin/cupola.dll", "bin/cupola.exe", "lib/cupola.lib"}
    assert names >= binaries | {
        "include/cupola/export.h",
        "lib/cmake/Cupola/CupolaConfig.cmake",
        "share/cupola/cupola.props",
    }
    assert not [name for name in names if "hwy" in name]
