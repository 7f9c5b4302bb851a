"""Covers a range of sizes on which the model branches, by exporting it again wherever the core finds a gap."""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram

from cupola import _capture, _native, logging
from cupola._errors import CupolaError, InvalidArgumentError, UnsupportedError
from cupola._examples import Examples
from cupola._specs import Input

Shapes = list[list[int]]
_MOST_EXPORTS = 16


def _against_empty_axes(examples: Examples) -> list[str]:
    """Export takes every size to be positive, and records nothing where a model asks. These are its conditions."""
    return [
        f"L['flat_args'][{index}].size()[{axis}] != 0"
        for index, spec in enumerate(examples.specs)
        if spec is not None
        for axis in spec.dynamic_axes
        if spec.min_shape[axis] == 0
    ]


class Branches:
    """The further exports of one model, each made once."""

    def __init__(self) -> None:
        self.exports: list[tuple[Shapes, ExportedProgram]] = []
        self.obstacle: str | None = None  # why a gap stays
        self._doubts_empty_axes = True

    def cover(
        self,
        model: torch.nn.Module,
        first: ExportedProgram,
        examples: Examples,
        read: Callable[[dict[str, Any], ExportedProgram, _native.Program | None], _native.Program],
        sibling: _native.Program | None,
    ) -> _native.Program:
        """The first export as the core holds it, joined with as many others as the ranges need."""
        document = _capture.serialise(first)
        if self._doubts_empty_axes:
            document["guards_code"] = [*document["guards_code"], *_against_empty_axes(examples)]
        native = read(document, first, sibling)
        for _, program in self.exports:
            native.add_export(read(_capture.serialise(program), program, native))
        while self.obstacle is None and (gap := json.loads(native.find_gap())) is not None:
            try:
                if len(self.exports) + 1 == _MOST_EXPORTS or any(gap == shapes for shapes, _ in self.exports):
                    raise UnsupportedError(f"{len(self.exports) + 1} exports have not been enough")
                program = _capture.trace_branch(model, examples, gap)
                native.add_export(read(_capture.serialise(program), program, native))
                self.exports.append((gap, program))
            except CupolaError as error:
                # Unless it is seen to differ there, the model is taken at its word. The check tries the smallest sizes.
                is_empty = any(0 in shape for shape in gap)
                if self._doubts_empty_axes and is_empty and not str(error).endswith("at those sizes"):
                    self._doubts_empty_axes = False
                    return self.cover(model, first, examples, read, sibling)
                self.obstacle = f"at {gap}, {error}"
                logging.log(logging.Level.Info, f"the engine will refuse some sizes of its range: {self.obstacle}")
                self._require_the_ends(native)
        return native

    def _require_the_ends(self, native: _native.Program) -> None:
        try:
            native.inspect()
        except InvalidArgumentError as error:
            reason = str(error).removesuffix("; export it again with these sizes")
            raise UnsupportedError(f"{reason}. Exporting it again failed {self.obstacle}") from None


def add_profiles(native: _native.Program, specs: list[Input]) -> None:
    counts = {len(spec.profiles) for spec in specs} - {0}
    if len(counts) > 1:
        raise InvalidArgumentError(f"the inputs that have profiles must have equally many, not {sorted(counts)}")
    for index in range(max(counts, default=0)):
        native.add_profile([spec.profiles[index] if spec.profiles else () for spec in specs])
