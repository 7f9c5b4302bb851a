"""Lets worker processes share a machine. The kernel drops a dead process's locks, so no failure blocks the rest."""

import contextlib
import faulthandler
import fcntl
from collections.abc import Iterator
from pathlib import Path


class Turns:
    """A step that outlasts its limit prints a traceback and ends the process. Waiting for a turn does not count."""

    def __init__(self, folder: Path, limit: float) -> None:
        self._machine = (folder / "machine.lock").open("a")
        self._gate = (folder / "gate.lock").open("a")
        self._limit = limit
        fcntl.flock(self._gate, fcntl.LOCK_SH)

    @contextlib.contextmanager
    def _step(self, kind: int, limit: float) -> Iterator[None]:
        fcntl.flock(self._machine, kind)
        faulthandler.dump_traceback_later(limit, exit=True)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()
            fcntl.flock(self._machine, fcntl.LOCK_UN)

    def together(self, limit: float | None = None) -> contextlib.AbstractContextManager[None]:
        """For work that is not timed, but would disturb another's timing."""
        return self._step(fcntl.LOCK_SH, limit or self._limit)

    def alone(self) -> contextlib.AbstractContextManager[None]:
        return self._step(fcntl.LOCK_EX, self._limit)

    def wait_for_the_others(self) -> None:
        """Returns when every running worker has come this far."""
        fcntl.flock(self._gate, fcntl.LOCK_UN)
        fcntl.flock(self._gate, fcntl.LOCK_EX)
        fcntl.flock(self._gate, fcntl.LOCK_UN)
