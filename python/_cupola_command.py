"""The commands of an installed wheel. They are outside the package so that they start without importing PyTorch."""

import os
import signal
import subprocess
import sys
from pathlib import Path

_BRIDGE_WANTED = 69


def main() -> int:
    return _run(sys.argv[1:])


def torchtrtc() -> int:
    return _run(["compile", *sys.argv[2 if sys.argv[1:2] == ["compile"] else 1 :]])


def _run(arguments: list[str]) -> int:
    command = [str(Path(__file__).parent / "cupola" / "bin" / "cupola"), *arguments]
    if sys.platform != "win32" and arguments[:1] not in (["compile"], ["inspect"]):
        os.execv(command[0], command)
    status = _call(command, CUPOLA_HAS_LAUNCHER="1")
    if status != _BRIDGE_WANTED:
        return status
    from cupola import CupolaError, _bridge

    try:
        return _call(command, CUPOLA_BRIDGE=str(_bridge.path()))
    except CupolaError as error:
        print(f"cupola: {error}", file=sys.stderr)
        return 1


def _call(command: list[str], **variables: str) -> int:
    # The program may be given descriptors as paths, and ends with its launcher.
    with subprocess.Popen(command, env=os.environ | variables, close_fds=False) as program:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: program.terminate())
        status = program.wait()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return 128 - status if status < 0 else status
