"""Made-up installations of NVIDIA's libraries, and a stand-in for the libraries themselves."""

import re
import shutil
from typing import NamedTuple

from binaries import SOURCE, execute


class Layout(NamedTuple):
    variable: str  # the environment variable that names the tree
    headers: str  # folders in the tree, where {} is pip's name for the package
    libraries: str


LAYOUTS = {
    "toolkit": Layout("CUDA_HOME", "include", "lib64"),
    "toolkit with targets": Layout("CUDA_PATH", "targets/x86_64-linux/include", "targets/x86_64-linux/lib"),
    "tarball": Layout("CUDA_ROOT", "include", "lib"),
    "distribution": Layout("CUDA_ROOT", "include/x86_64-linux-gnu", "lib/x86_64-linux-gnu"),
    "jetpack": Layout("CUDA_ROOT", "targets/aarch64-linux/include", "lib/aarch64-linux-gnu"),
    "pip for CUDA 12": Layout("CUDA_ROOT", "nvidia/{}/include", "nvidia/{}/lib"),
    "pip for CUDA 13": Layout(
        "CUDA_ROOT", "lib/python3.12/site-packages/nvidia/cu13/include", "lib/python3.12/site-packages/nvidia/cu13/lib"
    ),
    "conda": Layout("CONDA_PREFIX", "targets/x86_64-linux/include", "lib"),
    "conda on Windows": Layout("CONDA_PREFIX", "Library/include", "Library/bin"),
    "Windows installer": Layout("CUDA_PATH", "include/13.0", "bin/13.0/x64"),
}

HEADERS = {
    "cuda_runtime": ["cudaTypedefs.h"],
    "cuda_nvrtc": ["nvrtc.h"],
    "cublas": ["cublasLt.h"],
    "cuda_nvcc": ["crt/host_defines.h"],
    "cuda_cccl": ["nv/target"],
    "cudnn": ["cudnn_graph.h"],
}


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def add_headers(root, folder, cuda_version=13000):
    """Returns the folders that it filled."""
    write(root / folder.format("cuda_runtime") / "cuda.h", f"#define CUDA_VERSION {cuda_version}\n")
    for package, headers in HEADERS.items():
        for header in headers:
            write(root / folder.format(package) / header)
    return {root / folder.format(package) for package in HEADERS}


def add_libraries(stand_in, root, folder, cuda=13):
    packages = {
        "cuda_nvrtc": [f"libnvrtc.so.{cuda}", f"libnvrtc-builtins.so.{cuda}.1"],
        "cublas": [f"libcublasLt.so.{cuda}"],
        "cudnn": ["libcudnn.so.9", "libcudnn_graph.so.9"],
    }
    for package, files in packages.items():
        (root / folder.format(package)).mkdir(parents=True, exist_ok=True)
        for file in files:
            shutil.copy(stand_in, root / folder.format(package) / file)


# The driver and every library in one. The environment says what each claims to be.
STAND_IN = r"""
#include <stdlib.h>
#include <string.h>
static int setting(const char* name) { return atoi(getenv(name)); }
static int succeed(void) { return 0; }
static int count(int* devices) { *devices = 1; return 0; }
static int name(char* text) { strcpy(text, "Made-up GPU"); return 0; }
static int attribute(int* value, int which) {
  *value = which == 75 ? setting("GPU_ARCH") / 10 : which == 76 ? setting("GPU_ARCH") % 10 : 1;
  return 0;
}
int cuDriverGetVersion(int* version) { *version = setting("DRIVER_CUDA"); return 0; }
#ifndef BEFORE_CUDA_12
int cuGetProcAddress_v2(const char* wanted, void** address) {
  *address = !strcmp(wanted, "cuDriverGetVersion") ? (void*)cuDriverGetVersion
           : !strcmp(wanted, "cuDeviceGetCount") ? (void*)count
           : !strcmp(wanted, "cuDeviceGetName") ? (void*)name
           : !strcmp(wanted, "cuDeviceGetAttribute") ? (void*)attribute : (void*)succeed;
  return setting("DRIVER_STATUS");
}
#endif
int nvrtcVersion(int* major, int* minor) { *major = setting("LIBRARY_CUDA"); *minor = 1; return 0; }
size_t cublasLtGetVersion(void) { return setting("LIBRARY_CUDA") * 10000 + 102; }
size_t cudnnGetVersion(void) { return 91203; }
size_t cudnnGetCudartVersion(void) { return setting("CUDNN_CUDA") * 1000; }
"""


def build_stand_in(path, *flags):
    sources = "".join(file.read_text() for file in (SOURCE / "src" / "backends" / "cuda").glob("*.?pp"))
    others = {name for name in re.findall(r"\bX\((\w+)\)", sources) if f" {name}(" not in STAND_IN}
    code = STAND_IN + "".join(f"int {name}(void) {{ return 0; }}\n" for name in others)
    path.parent.mkdir(parents=True, exist_ok=True)
    execute("cc", "-shared", "-fPIC", *flags, "-x", "c", "-", "-o", path, input=code)
    return path
