"""How much Cupola reports on standard error."""

import contextlib
import enum
import logging
from collections.abc import Iterator

from cupola import _native

__all__ = ["Level", "debug", "errors", "get_level", "graphs", "info", "internal_errors", "log", "set_level", "warnings"]


class Level(enum.Enum):
    InternalError = 0
    Error = 1
    Warning = 2
    Info = 3
    Debug = 4
    Graph = 5


_STANDARD_LEVELS = (logging.CRITICAL, logging.ERROR, logging.WARNING, logging.INFO, logging.DEBUG)


def set_level(level: Level | int) -> None:
    """Takes a Level, or one of the standard library's levels, such as `logging.INFO`."""
    if not isinstance(level, Level):
        level = Level(sum(level < standard for standard in _STANDARD_LEVELS))
    _native.set_log_level(level.value)


def get_level() -> Level:
    return Level(_native.get_log_level())


def log(level: Level, message: str) -> None:
    _native.log(level.value, message)


@contextlib.contextmanager
def _at(level: Level) -> Iterator[None]:
    before = get_level()
    set_level(level)
    try:
        yield
    finally:
        set_level(before)


def internal_errors() -> contextlib.AbstractContextManager[None]:
    return _at(Level.InternalError)


def errors() -> contextlib.AbstractContextManager[None]:
    return _at(Level.Error)


def warnings() -> contextlib.AbstractContextManager[None]:
    return _at(Level.Warning)


def info() -> contextlib.AbstractContextManager[None]:
    return _at(Level.Info)


def debug() -> contextlib.AbstractContextManager[None]:
    return _at(Level.Debug)


def graphs() -> contextlib.AbstractContextManager[None]:
    """Also prints the graph at each stage."""
    return _at(Level.Graph)
