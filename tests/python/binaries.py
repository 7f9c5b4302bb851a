"""The programs of the build that is being tested."""

import os
import re
import subprocess
from pathlib import Path

import torch

import cupola

SOURCE = Path(__file__).parents[2]
# The package is either installed, or is <build>/python/cupola.
BUILD = Path(os.environ.get("CUPOLA_BUILD_DIR") or Path(cupola.__file__).parents[2]).absolute()


def execute(*command, status=0, **options):
    """Runs a program to its end, and checks its exit status."""
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def libtorch_on_a_gpu():
    """The environment for a program that has no Python to load PyTorch's libraries for it."""
    root = Path(torch.__file__).parent
    folders = [root / "lib", *root.parent.glob("nvidia/*/lib"), os.environ.get("LD_LIBRARY_PATH")]
    # TorchScript's own fuser would compile kernels for the references.
    return os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(map(str, filter(None, folders))), "PYTORCH_TENSOREXPR": "0"}


def export(path, model, *inputs, **options):
    torch.export.save(torch.export.export(model, inputs, **options), path)
    return path


def declared_functions():
    """The names that the C headers promise, sorted."""
    headers = "".join(path.read_text() for path in (SOURCE / "include" / "cupola").glob("*.h"))
    return sorted(re.findall(r"CUPOLA_API [^(;]*?(\w+)\(", headers))
