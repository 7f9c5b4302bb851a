"""The `cupola` command of an installed wheel. It is outside the package so that it starts without importing PyTorch."""

import os
import subprocess
import sys
from pathlib import Path


def main() -> int:
    program = Path(__file__).parent / "cupola" / "bin" / "cupola"
    if sys.platform == "win32":
        return subprocess.call([program.with_suffix(".exe"), *sys.argv[1:]])
    os.execv(program, [str(program), *sys.argv[1:]])
