"""Spares an export the work whose results Cupola never reads. None of it changes the graph."""

import builtins
import contextlib
import dataclasses
import functools
import gc
import importlib
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

_AUTOGRAD_COMPILER = "torch._functorch.aot_autograd"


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
def _sparing(importer: str, module: str, stand_in: Callable[[Any], Any]) -> Iterator[None]:
    """Until `module` is loaded, `importer` gets `stand_in(names)` in its place, unless that is None."""
    usual = builtins.__import__

    def load(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        is_spared = name == module and name not in sys.modules and (globals or {}).get("__name__") == importer
        return (is_spared and stand_in(fromlist)) or usual(name, globals, locals, fromlist, level)

    with mock.patch.object(builtins, "__import__", load):
        yield


def _autograd_compiler(names: Any) -> Any:
    """It brings hundreds of modules, for a function that only the export of a backward pass calls."""
    if set(names or ()) != {"_detect_attribute_assignment", "aot_export_joint_with_descriptors"}:
        return None
    from torch._functorch._aot_autograd.frontend_utils import _detect_attribute_assignment

    def export_joint(*args: Any, **kwargs: Any) -> Any:
        return importlib.import_module(_AUTOGRAD_COMPILER).aot_export_joint_with_descriptors(*args, **kwargs)

    return SimpleNamespace(
        _detect_attribute_assignment=_detect_attribute_assignment, aot_export_joint_with_descriptors=export_joint
    )


class _ClassesWithoutInstances:
    _Empty = type("_Empty", (), {})

    def __getattr__(self, name: str) -> type:
        return self._Empty


def _inductor_classes(names: Any) -> Any:
    """The serialiser asks whether an argument is of these classes, which none can be before they are loaded."""
    return None if names else SimpleNamespace(_inductor=SimpleNamespace(ir=_ClassesWithoutInstances()))


@contextlib.contextmanager
def exporting() -> Iterator[None]:
    with _without_collections():
        with _sparing("torch.export._trace", _AUTOGRAD_COMPILER, _autograd_compiler):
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
def serialising(graph_module: object) -> Iterator[None]:
    from torch._export.serde import serialize, union

    def fields(of: Any) -> Any:
        return _fields_of(of if isinstance(of, type) else type(of))

    usual = serialize._dataclass_to_dict

    def to_json(value: Any) -> Any:
        """Spares the commonest values the usual search for their kind."""
        if type(value) in (str, int, bool):
            return value
        if isinstance(value, union._Union):
            tag = str(value.type)
            return {tag: to_json(vars(value)[tag])}
        return list(map(to_json, value)) if type(value) is list else usual(value)

    with (
        _without_collections(),
        mock.patch.object(union, "fields", fields),
        mock.patch.object(serialize, "_dataclass_to_dict", to_json),
        # The whole graph would be printed for a log that is off.
        mock.patch.object(graph_module, "print_readable", lambda **_: ""),
        _sparing(serialize.__name__, "torch._inductor.ir", _inductor_classes),
    ):
        yield
