"""Shows a long compile's progress on a terminal, and lets Ctrl-C stop it."""

import concurrent.futures
import sys
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from cupola import logging

Result = TypeVar("Result")
_QUIET_SECONDS = 1.0


class Progress:
    def __init__(self) -> None:
        terminal = sys.stderr is not None and sys.stderr.isatty()
        # At other levels the line would be unwanted, or torn by messages.
        self._visible = terminal and logging.get_level() == logging.Level.Warning
        self._start = time.monotonic()
        self._width = 0
        self._stop = threading.Event()

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._width:
            print("\r" + " " * self._width, end="\r", file=sys.stderr, flush=True)

    def report(self, phase: str, done: int = 0, total: int = 0) -> bool:
        """Returns whether to go on."""
        seconds = time.monotonic() - self._start
        if self._visible and seconds >= _QUIET_SECONDS:
            line = f"cupola: {phase}{f' {done}/{total}' if total > 1 else ''} ({seconds:.0f} s)"
            print("\r" + line.ljust(self._width), end="", file=sys.stderr, flush=True)
            self._width = max(self._width, len(line))
        return not self._stop.is_set()

    def run(self, work: Callable[[], Result]) -> Result:
        """Runs native code on another thread, since Python sees signals only between its main thread's steps."""
        with concurrent.futures.ThreadPoolExecutor(1, "cupola-compile") as pool:
            # The thread is started first: the pool would not wait for one whose start was interrupted.
            pool.submit(lambda: None).result()
            try:
                future = pool.submit(work)
                # On Windows a wait with no timeout cannot be interrupted.
                while not concurrent.futures.wait([future], timeout=0.2).done:
                    pass
            except BaseException:
                self._stop.set()
                raise
        return future.result()
