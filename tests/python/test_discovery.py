"""Finding NVIDIA's libraries: their headers when CMake configures, and themselves at run time. And libtorch."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from binaries import BUILD, SOURCE, execute, export
from cupola.accuracy import assert_matches
from layouts import LAYOUTS, add_headers, add_libraries, build_stand_in, write

COMMAND = BUILD / "bin" / "cupola"
LIBRARIES = ("NVRTC", "cuBLASLt", "cuDNN")


@pytest.fixture
def root(tmp_path, monkeypatch):
    """An empty tree, in an environment that names no other."""
    for variable in ("CUDA_ROOT", "CUDNN_ROOT", "CUDAToolkit_ROOT", "CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"):
        monkeypatch.delenv(variable, raising=False)
    for variable in ("VIRTUAL_ENV", "Torch_ROOT", "LibTorchRoot", "CMAKE_PREFIX_PATH"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("ProgramFiles", str(tmp_path / "Program Files"))  # CMake then leaves out this machine's toolkits
    return tmp_path / "NVIDIA's fïles"


def run_cmake(root, code, *options, status=0):
    write(root / "script.cmake", f"cmake_minimum_required(VERSION 3.25)\n{code}")
    without_python = "-DCMAKE_DISABLE_FIND_PACKAGE_Python=ON"
    return execute("cmake", without_python, *options, "-P", root / "script.cmake", status=status)


def header_folders(root, *options):
    code = f'include("{SOURCE}/src/backends/cuda/cuda_headers.cmake")\nmessage("${{CUPOLA_CUDA_INCLUDE_DIRS}}")'
    return [Path(folder) for folder in run_cmake(root, code, *options).stderr.strip().split(";")]


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_cmake_finds_the_headers_in_each_layout(layout, root, monkeypatch):
    folders = add_headers(root, layout.headers)
    monkeypatch.setenv(layout.variable, str(root))
    assert set(header_folders(root)) == folders


def test_cmake_finds_the_headers_of_a_jetson_in_its_system_root(root):
    toolkit, cudnn = root / "usr/local/cuda-12.6/targets/aarch64-linux/include", root / "usr/include/aarch64-linux-gnu"
    add_headers(toolkit, "", 12060)
    cudnn.mkdir(parents=True)
    (toolkit / "cudnn_graph.h").rename(cudnn / "cudnn_graph.h")
    assert header_folders(root, f"-DCMAKE_SYSROOT={root}") == [cudnn, toolkit]


def test_cmake_takes_the_newest_toolkit_in_program_files(root):
    toolkits = Path(os.environ["ProgramFiles"]) / "NVIDIA GPU Computing Toolkit" / "CUDA"  # noqa: SIM112
    add_headers(toolkits, "v13.9/include")
    assert add_headers(toolkits, "v13.10/include") == set(header_folders(root))


def test_cmake_finds_the_headers_that_pip_installed_for_its_python(root, monkeypatch):
    folders = add_headers(root, "nvidia/{}/include")
    monkeypatch.setenv("PYTHONPATH", str(root))
    options = ("-DCMAKE_DISABLE_FIND_PACKAGE_Python=OFF", f"-DPython_EXECUTABLE={sys.executable}")
    assert set(header_folders(root, *options)) == folders


def test_cmake_prefers_its_own_variables_and_passes_over_an_old_toolkit(root, monkeypatch):
    for name, version in [("old", 12020), ("new", 12040), ("other", 13000), ("cudnn", 13000)]:
        add_headers(root / name, "include", version)
    monkeypatch.setenv("CUDA_ROOT", str(root / "other"))
    options = (f"-DCUDA_ROOT={root / 'old'}", f"-DCUDAToolkit_ROOT={root / 'new'}", f"-DCUDNN_ROOT={root / 'cudnn'}")
    assert header_folders(root, *options) == [root / "cudnn" / "include", root / "new" / "include"]


def test_a_missing_header_is_reported_with_where_cmake_looked(root):
    add_headers(root, "include")
    code = f"""include("{SOURCE}/cmake/CupolaSearch.cmake")
        cupola_header_folders(folders WIDGET_ROOT)
        cupola_require_headers(found "${{folders}}" "Install a widget." widget.h)"""
    error = run_cmake(root, code, f"-DWIDGET_ROOT={root}", status=1).stderr
    assert "widget.h was not found.  Install a widget." in error
    assert str(root / "include") in error


FIND_LIBTORCH = f'include("{SOURCE}/bridge/find_libtorch.cmake")\nmessage("${{CUPOLA_TORCH_ROOT}}")'


@pytest.mark.parametrize(
    ("variable", "named", "folder", "library"),
    [
        pytest.param("Torch_ROOT", "", "libtorch", "libtorch_cpu.so", id="zip"),
        pytest.param("LibTorchRoot", "libtorch", "libtorch", "torch_cpu.lib", id="zip for Windows"),
        pytest.param("CMAKE_PREFIX_PATH", "torch/share/cmake", "torch", "libtorch_cpu.so", id="pip"),
        pytest.param("Torch_ROOT", "", "lib/python3.12/site-packages/torch", "libtorch_cpu.so", id="environment"),
        pytest.param("CONDA_PREFIX", "", "", "libtorch_cpu.so", id="conda"),
        pytest.param("CONDA_PREFIX", "", "Library", "torch_cpu.lib", id="conda on Windows"),
        pytest.param("Torch_ROOT", "pytorch", "pytorch/torch", "libtorch_cpu.so", id="source build"),
    ],
)
def test_cmake_finds_libtorch_in_each_layout(variable, named, folder, library, root, monkeypatch):
    write(root / folder / "include/torch/script.h")
    write(root / folder / "lib" / library)
    monkeypatch.setenv(variable, str(root / named))
    assert Path(run_cmake(root, FIND_LIBTORCH).stderr.strip()) == root / folder


def test_a_libtorch_that_is_named_and_missing_is_not_replaced_by_another(root):
    options = ("-DCMAKE_DISABLE_FIND_PACKAGE_Python=OFF", f"-DPython_EXECUTABLE={sys.executable}")
    assert Path(run_cmake(root, FIND_LIBTORCH, *options).stderr.strip()) == Path(torch.__file__).parent
    assert str(root) in run_cmake(root, FIND_LIBTORCH, *options, f"-DCUPOLA_TORCH_ROOT={root}", status=1).stderr


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    return build_stand_in(tmp_path_factory.mktemp("driver") / "libcuda.so.1")


def findings(**variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    report = json.loads(execute(COMMAND, "doctor", "--json", env=environment).stdout)
    return {finding["name"]: finding for finding in report["findings"]}


def made_up_findings(driver, **variables):
    usual = {"DRIVER_CUDA": 13000, "DRIVER_STATUS": 0, "GPU_ARCH": 90, "LIBRARY_CUDA": 13, "CUDNN_CUDA": 13}
    return findings(LD_LIBRARY_PATH=f"{driver.parent}:{COMMAND.parents[1] / 'lib'}", **usual | variables)


def problem_of(finding):
    if finding["usable"]:
        pytest.skip(f"this machine has a copy that serves, at {finding['path']}")
    return finding["problem"]


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_the_libraries_are_found_in_each_layout(layout, stand_in, root):
    add_libraries(stand_in, root, layout.libraries)
    found = made_up_findings(stand_in, **{layout.variable: root})
    assert [found[name]["version"] for name in LIBRARIES] == ["13.1", "13.1.2", "9.12.3"]
    assert all(Path(found[name]["path"]).is_relative_to(root) for name in LIBRARIES)


@pytest.mark.parametrize("driver", [12040, 13000])
def test_cuda_12_serves_either_driver(driver, stand_in, root):
    add_libraries(stand_in, root, "lib", cuda=12)
    found = made_up_findings(stand_in, CUDA_ROOT=root, DRIVER_CUDA=driver, LIBRARY_CUDA=12, CUDNN_CUDA=12)
    assert [found[name]["version"] for name in LIBRARIES] == ["12.1", "12.1.2", "9.12.3"]


def test_the_cudnn_for_the_drivers_cuda_is_chosen(stand_in, root):
    add_libraries(stand_in, root, "bin/12.9", cuda=12)
    add_libraries(stand_in, root, "bin/13.0")
    found = made_up_findings(stand_in, CUDNN_ROOT=root, DRIVER_CUDA=12040, LIBRARY_CUDA=12, CUDNN_CUDA=12)
    assert found["cuDNN"]["path"] == str(root / "bin/12.9/libcudnn.so.9")


def test_doctor_explains_a_driver_that_is_too_old(root):
    driver = build_stand_in(root / "libcuda.so.1", "-DBEFORE_CUDA_12")
    problem = made_up_findings(driver, DRIVER_CUDA=11040)["NVIDIA driver"]["problem"]
    assert f"{driver} is for CUDA 11.4, and Cupola needs CUDA 12. Install version 525 or newer." in problem


def test_doctor_explains_the_toolkits_stub_of_a_driver(stand_in, root):
    assert "stub, not a driver" in made_up_findings(stand_in, DRIVER_STATUS=34)["NVIDIA driver"]["problem"]


def test_doctor_explains_a_gpu_that_is_too_old(stand_in, root):
    add_libraries(stand_in, root, "lib")
    assert made_up_findings(stand_in, CUDA_ROOT=root, GPU_ARCH=75)["GPU 0"]["usable"]
    problem = made_up_findings(stand_in, CUDA_ROOT=root, GPU_ARCH=70)["GPU 0"]["problem"]
    assert "(Made-up GPU) is sm_70, and Cupola needs sm_75 or newer" in problem


def test_doctor_explains_libraries_that_are_too_new_for_the_driver(stand_in, root):
    add_libraries(stand_in, root, "lib")
    found = made_up_findings(stand_in, CUDA_ROOT=root, DRIVER_CUDA=12040)
    assert "libcudnn.so.9 is for CUDA 13, and the driver for CUDA 12.4" in found["cuDNN"]["problem"]
    for name, file in [("NVRTC", "libnvrtc.so.13"), ("cuBLASLt", "libcublasLt.so.13")]:
        assert f"{root / 'lib' / file}: it is for CUDA 13, and the driver for CUDA 12.4" in problem_of(found[name])


def test_doctor_explains_a_cudnn_and_a_cublaslt_for_different_cudas(stand_in, root):
    add_libraries(stand_in, root, "lib")
    problem = problem_of(made_up_findings(stand_in, CUDA_ROOT=root, CUDNN_CUDA=12)["cuDNN"])
    assert "is for CUDA 12, and needs the cuBLASLt of that version" in problem
    assert f"{root}/lib/libcublasLt.so.13: it is for CUDA 13, not 12" in problem


def test_doctor_names_a_release_that_is_too_old(stand_in, root):
    write(root / "lib" / "libnvrtc.so.11.2")
    problem = problem_of(made_up_findings(stand_in, CUDA_ROOT=root, DRIVER_CUDA=12040)["NVRTC"])
    assert "libnvrtc.so.11.2: it is for CUDA 11, and Cupola needs 12 or 13" in problem


@pytest.fixture(params=["toolkit", "pip"])
def real_layout(request, root, monkeypatch):
    """Chooses one of this machine's two real installations, and gives what doctor finds."""
    if request.param == "pip":
        monkeypatch.setenv("CUDA_ROOT", str(Path(torch.__file__).parents[1]))
    else:
        toolkit = Path("/usr/local/cuda")
        if not any(toolkit.glob("lib64/libnvrtc.so.*")):
            pytest.skip("needs a CUDA toolkit")
        monkeypatch.setenv("CUDA_ROOT", str(toolkit))
        if not any(toolkit.glob("lib64/libcudnn.so.9")):
            if not any(Path("/usr/lib").glob("*/libcudnn.so.9")):
                pytest.skip("needs cuDNN in the toolkit or the system")
            monkeypatch.setenv("CUDNN_ROOT", "/usr")
    found = findings()
    return request.param, {name: found[name] for name in LIBRARIES}


def test_doctor_opens_the_real_libraries(real_layout):
    layout, found = real_layout
    for finding in found.values():
        assert finding["usable"], finding["problem"]
        assert ("-packages/" in finding["path"]) == (layout == "pip"), finding["path"]


@pytest.mark.gpu
def test_the_real_libraries_run_a_model(real_layout, tmp_path, monkeypatch):
    test_doctor_opens_the_real_libraries(real_layout)
    monkeypatch.setenv("CUPOLA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CUPOLA_CUDA_TACTICS", "-hopper,-split,-matrix_vector")
    layers = (torch.nn.Conv2d(128, 128, 3, padding=1), torch.nn.ReLU(), torch.nn.Flatten(2), torch.nn.Linear(1024, 512))
    model, x = torch.nn.Sequential(*layers).eval().half().cuda(), torch.randn(8, 128, 32, 32).half().cuda()
    engine = tmp_path / "model.cupola"
    report = execute(COMMAND, "compile", export(tmp_path / "model.pt2", model, x), engine, "--json").stdout
    assert {"cudnn", "cublaslt"} <= {group["tactic"].split("_")[0] for group in json.loads(report)["groups"]}
    np.save(tmp_path / "x.npy", x.cpu().numpy())
    execute(COMMAND, "run", engine, "--input", tmp_path / "x.npy", "--output", tmp_path / "results")
    assert_matches(lambda _: torch.from_numpy(np.load(tmp_path / "results" / "0.npy")).cuda(), model, x)
