"""scikit-build-core, plus NVIDIA's wheels as a source of headers where no CUDA toolkit with cuDNN is installed."""

import shutil
import subprocess
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403 - the other hooks are scikit-build-core's own

_HEADER_WHEELS = [
    "nvidia-cublas~=13.1.0",
    "nvidia-cuda-cccl~=13.0.0",
    "nvidia-cuda-crt~=13.0.0",
    "nvidia-cuda-nvrtc~=13.0.0",
    "nvidia-cuda-runtime~=13.0.0",
    "nvidia-cudnn-cu13~=9.19.0",
]


def header_wheels() -> list[str]:
    """Asks the build's own search, so that the two cannot disagree."""
    cmake = shutil.which("cmake")
    search = ["-DCMAKE_DISABLE_FIND_PACKAGE_Python=ON", "-P", "src/backends/cuda/cuda_headers.cmake"]
    found = cmake is not None and subprocess.run([cmake, *search], capture_output=True, check=False).returncode == 0
    return [] if found else _HEADER_WHEELS


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return build.get_requires_for_build_wheel(config_settings) + header_wheels()


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return build.get_requires_for_build_editable(config_settings) + header_wheels()
