"""The two halves of cupola.compile, and the backend for torch.compile."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from cupola import _compile, _examples, _torch_compile
from cupola._errors import InvalidArgumentError
from cupola._job import Job

__all__ = ["backend", "compile", "trace"]


def trace(
    module: torch.nn.Module,
    inputs: Any = None,
    *,
    arg_inputs: Any = None,
    kwarg_inputs: Mapping[str, Any] | None = None,
    **settings: Any,
) -> ExportedProgram:
    """Exports `module` as cupola.compile would, with a dynamic size wherever an Input has a range."""
    return Job.of(module, _examples.gather(inputs, arg_inputs, kwarg_inputs), settings).program


def compile(
    exported_program: ExportedProgram,
    inputs: Any = None,
    *,
    arg_inputs: Any = None,
    kwarg_inputs: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Any:
    """Compiles an export. With no inputs, it uses the export's own examples and ranges."""
    if not isinstance(exported_program, ExportedProgram):
        raise InvalidArgumentError(f"expected an ExportedProgram, got a {type(exported_program).__name__}")
    return _compile.compile(exported_program, "dynamo", inputs, arg_inputs, kwarg_inputs, **settings)


def backend(
    graph: torch.fx.GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """What `torch.compile(model, backend="cupola", options={...})` calls.

    Dynamo passes the weights as arguments of each call, and they stay so unless `immutable_weights` is given: changes
    to them are honoured, but nothing is folded into them. docs/fallback.md has the rest.
    """
    return torch.compiler.disable(_torch_compile.Fragment(graph, example_inputs, options or {}).__call__)  # type: ignore[no-any-return]
