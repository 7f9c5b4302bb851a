"""Traces an assignment to a buffer, such as `self.previous = x`, as it acts in eager.

Export drops those of submodules. It turns the model's own into writes that also reach what was read before.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.utils import _pytree as pytree


def _fits(old: torch.Tensor, new: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

    is_alike = isinstance(new, torch.Tensor) and (new.dtype, new.dim()) == (old.dtype, old.dim())
    return is_alike and statically_known_true(sym_eq(tuple(new.shape), tuple(old.shape)))


@contextlib.contextmanager
def as_in_eager(model: torch.nn.Module) -> Iterator[None]:
    from torch.export import _trace

    before: list[tuple[dict[str, Any], str, torch.Tensor]] = []

    def note(root: torch.nn.Module, _: Any) -> None:
        tables = [module._buffers for module in root.modules()]
        before[:] = [(table, name, old) for table in tables for name, old in table.items() if old is not None]

    def write(root: torch.nn.Module, _: Any, result: Any) -> Any:
        assigned = [(table, name, old) for table, name, old in before if table.get(name, old) is not old]
        # A submodule that outgrows a table of positions makes another. The check finds any that is more than a memo.
        kept = [
            (table, name, old) for table, name, old in assigned if table is root._buffers or _fits(old, table[name])
        ]
        if not kept:
            return None
        # All are read before any is written, since a result or a new value may be an old one.
        result = pytree.tree_map_only(torch.Tensor, torch.clone, result)
        values = [table[name].clone() for table, name, _ in kept]
        for (table, name, old), value in zip(kept, values, strict=True):
            table[name] = old.copy_(value)
        return result

    with (
        mock.patch.object(_trace, "register_buffer_assignment_hook", lambda *_: mock.Mock()),
        model.register_forward_pre_hook(note, prepend=True),
        model.register_forward_hook(write),
    ):
        yield
