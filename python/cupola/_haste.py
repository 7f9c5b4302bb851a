"""Spares an export the work whose results Cupola never reads. None of it changes the graph."""

import contextlib
import dataclasses
import functools
import gc
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Tracing makes so many objects that Python would search all those of the libraries for garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def exporting() -> Iterator[None]:
    with _without_collections():
        from torch.export import _trace
        from torch.fx import proxy

        run_passes = _trace._produce_aten_artifact

        def without_code(*, gm: Any, **others: Any) -> Any:
            # Each pass would write the module's Python again, and the export then makes a module of its own.
            with mock.patch.object(gm, "recompile", lambda: None):
                return run_passes(gm=gm, **others)

        no_frames = SimpleNamespace(extract=lambda: SimpleNamespace(summary=list))
        with (
            mock.patch.object(_trace, "_produce_aten_artifact", without_code),
            mock.patch.object(proxy, "CapturedTraceback", no_frames),
        ):
            yield


_fields_of = functools.cache(dataclasses.fields)


@contextlib.contextmanager
def serialising() -> Iterator[None]:
    from torch._export.serde import union

    def fields(of: Any) -> Any:
        return _fields_of(of if isinstance(of, type) else type(of))

    with _without_collections(), mock.patch.object(union, "fields", fields):
        yield
