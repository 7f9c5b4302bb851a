"""Finds state that a model keeps in plain attributes, which an export fixes at the values that it met.

A copy of the model is called twice. What the second call changes is no cache that is filled once. For a third call each
such value gives way to a stand-in, which shows whether it only feeds other attributes, as a count of calls does.
"""

import collections
import contextlib
import functools
import logging
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

import torch
from torch.utils import _pytree as pytree

from cupola import _eager

DEEPEST = 6
SEQUENCES = (list, tuple, set, collections.deque)
_NOT_THE_MODELS = (type, types.ModuleType, types.FunctionType, types.MethodType, logging.Logger, torch.Tensor)
_MODULE_MEMBERS = frozenset(vars(torch.nn.Module()))
_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor", "lshift", "rshift")
_OTHER_OPERATORS = ("neg", "pos", "abs", "invert", "round", "lt", "le", "gt", "ge", "eq", "ne", "call", "next")
_ITEMS = ("getitem", "setitem", "delitem")
_DECISIONS = ("bool", "int", "float", "index", "len", "iter", "contains", "hash", "array")


class _Used(BaseException):
    """Not an Exception, which the model might catch."""

    def __init__(self, names: list[str]) -> None:
        self.names = names


class _StandIn:
    """What is computed from one is another. It raises where its value would steer Python or reach a real tensor."""

    def __init__(self, names: list[str]) -> None:
        self._stands_for = names

    def __getattr__(self, name: str) -> "_StandIn":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __format__(self, spec: str) -> str:
        return "?"

    def _derive(self, *args: Any, **kwargs: Any) -> "_StandIn":
        return _StandIn(_names_in((self, args, kwargs)))

    def _decide(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise _Used(self._stands_for)

    @classmethod
    def __torch_function__(cls, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> "_StandIn":
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        writes = name in ("__setitem__", "__set__", *(f"__i{each}__" for each in _BINARY))
        writes |= name.endswith("_") and not name.endswith("__")
        if _eager.tensors_in((args[:1] if writes else (), kwargs.get("out"))):
            raise _Used(_names_in((args, kwargs)))
        return cls(_names_in((args, kwargs)))


for _name in (*_BINARY, *(f"r{each}" for each in _BINARY), *_OTHER_OPERATORS, *_ITEMS):
    setattr(_StandIn, f"__{_name}__", _StandIn._derive)
for _name in _DECISIONS:
    setattr(_StandIn, f"__{_name}__", _StandIn._decide)


def _names_in(tree: Any) -> list[str]:
    leaves = pytree.tree_leaves(tree)
    leaves += [end for leaf in leaves if isinstance(leaf, slice) for end in (leaf.start, leaf.stop, leaf.step)]
    return sorted({name for leaf in leaves if isinstance(leaf, _StandIn) for name in leaf._stands_for})


class _Slot(NamedTuple):
    table: Any
    key: Any
    mark: Any  # differs once the value has changed
    held: Any  # so that no new tensor takes the address of an old one


def _mark(value: Any, depth: int = 0) -> Any:
    if isinstance(value, torch.Tensor):
        # An export follows writes in place, so only another tensor is a change.
        return (value.data_ptr() if value.layout == torch.strided and value.numel() else 0), value.shape
    if isinstance(value, SEQUENCES) and depth < DEEPEST:
        return [_mark(each, depth + 1) for each in value]
    if isinstance(value, dict):
        return list(map(_mark, value))
    if isinstance(value, _NOT_THE_MODELS) or hasattr(value, "__dict__"):
        return type(value)
    return value.tobytes() if hasattr(value, "tobytes") else repr(value)


class _Fields(Mapping[str, Any]):
    """What vars() would give, for an object whose class has __slots__."""

    def __init__(self, owner: Any) -> None:
        kinds = (kind for kind in type(owner).__mro__ if "__slots__" in vars(kind) or kind is functools.partial)
        members = (each for kind in kinds for each in vars(kind).values())
        self._owner = owner
        self._names = [each.__name__ for each in members if isinstance(each, types.MemberDescriptorType)]

    def __getitem__(self, name: str) -> Any:
        return getattr(self._owner, name, None)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class Holder(NamedTuple):
    """A module, or a container or an object among a module's attributes."""

    path: str
    owner: Any
    table: Any  # the container itself, or the attributes

    def entries(self) -> Iterator[tuple[str, Any, Any]]:
        """The name, key and value of each, but for those that every module has."""
        path, owner, table = self
        for key, value in list(table.items() if isinstance(table, Mapping) else enumerate(table)):
            if not (isinstance(owner, torch.nn.Module) and key in _MODULE_MEMBERS):
                yield f"{path}[{key!r}]" if table is owner else _member(path, key), key, value


def _member(path: str, key: object) -> str:
    return f"{path}.{key}".removeprefix(".")


def holders(owner: Any, path: str = "", seen: set[int] | None = None, depth: int = 0) -> Iterator[Holder]:
    """All that a model's attributes lead to and that holds values, each once."""
    seen = set() if seen is None else seen
    if id(owner) in seen or isinstance(owner, _NOT_THE_MODELS) or depth > DEEPEST:
        return
    # A subclass of a container, or of a class with slots, may have attributes besides.
    has_fields = isinstance(owner, functools.partial) or getattr(type(owner), "__slots__", None) is not None
    tables = (
        owner if isinstance(owner, (dict, *SEQUENCES)) else None,
        getattr(owner, "__dict__", None),
        (has_fields and _Fields(owner)) or None,
    )
    for holder in (Holder(path, owner, table) for table in tables if table is not None):
        seen.add(id(owner))
        yield holder
        for name, key, value in holder.entries():
            # A method's view of its model adds nothing to the names.
            yield from holders(value, path if key == "_viewed" else name, seen, depth + 1)
    if isinstance(owner, torch.nn.Module):
        for key, child in owner._modules.items():
            yield from holders(child, _member(path, key), seen, depth)


def _slots(model: torch.nn.Module) -> Iterator[tuple[str, _Slot]]:
    for holder in holders(model):
        path, owner, table = holder
        if isinstance(table, dict | list):
            for name, key, value in holder.entries():
                yield name, _Slot(table, key, _mark(value), _eager.tensors_in(value))
        if isinstance(owner, torch.nn.Module) and table is vars(owner):
            for key, buffer in owner._buffers.items():
                # One that grows cannot be an engine's state.
                yield _member(path, key), _Slot(owner._buffers, key, getattr(buffer, "shape", None), None)


class _Probe(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def _call(self, calls: dict[str, _eager.Inputs]) -> list[Any]:
        """Leaves the buffers as they were, or a cache might overflow, which on a GPU ends all work in the process."""
        buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers() if buffer.layout == torch.strided]
        results = []
        for name, inputs in calls.items():
            args, kwargs = _eager.copy_inputs(inputs)
            results.append((self.model if name == "forward" else getattr(self.model, name))(*args, **kwargs))
        # A buffer that the model made in inference mode counts no writes, and takes none outside that mode.
        with torch.inference_mode():
            for buffer, before in buffers:
                if buffer.shape == before.shape and not torch.equal(buffer, before):
                    buffer.copy_(before)
        return results

    def _changed_by(self, calls: dict[str, _eager.Inputs]) -> dict[str, _Slot]:
        before = dict(_slots(self.model))
        self._call(calls)
        after = _slots(self.model)
        return {name: slot for name, slot in after if name not in before or before[name].mark != slot.mark}

    def forward(self, calls: dict[str, _eager.Inputs]) -> list[str]:
        changing = self._changed_by(calls) and self._changed_by(calls)
        if not changing:
            return []
        with contextlib.ExitStack() as stack:
            for name, (table, key, _, _) in changing.items():
                # What cannot be copied is shared with the user's model.
                stack.callback(table.__setitem__, key, table[key])
                table[key] = _StandIn([name])
            try:
                return _names_in(self._call(calls))
            except _Used as used:
                return used.names
            except (TypeError, ValueError, RuntimeError, AssertionError):
                return list(changing)  # something would not take a stand-in


def hidden_state(model: torch.nn.Module, calls: dict[str, _eager.Inputs]) -> list[str]:
    """The attributes that these calls of the model's methods go on changing, and on which a result may depend."""
    try:
        names: list[str] = _eager.run(_Probe(model), ((calls,), {}))[0]
    except IndexError:
        return []  # the examples do not fit one after another, as in a short cache
    return names
