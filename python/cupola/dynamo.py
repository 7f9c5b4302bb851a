"""The two halves of cupola.compile, and the backend for torch.compile."""

import dataclasses
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from cupola import _calibration, _check, _check_lowered, _compile, _examples, _torch_compile, _weights
from cupola._errors import InvalidArgumentError, UnavailableError
from cupola._job import Job
from cupola._module import CompiledModule
from cupola._progress import Progress

__all__ = ["backend", "backend_for_tensorrt", "compile", "refit_module_weights", "trace"]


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


def refit_module_weights(
    compiled_module: CompiledModule,
    new_weight_module: ExportedProgram,
    arg_inputs: Any = None,
    kwarg_inputs: Mapping[str, Any] | None = None,
    verify_output: bool = False,
    use_weight_map_cache: bool = True,
    in_place: bool = False,
) -> CompiledModule:
    """Gives a module that has the weights of another export of the model: a new one, unless `in_place` is set.

    `verify_output` first compares it with that export, on the inputs or else the export's own examples.
    """
    if not isinstance(compiled_module, CompiledModule) or not isinstance(new_weight_module, ExportedProgram):
        raise InvalidArgumentError("refit_module_weights takes a compiled module and an ExportedProgram")
    engine = compiled_module._engine
    tensors = _weights.for_engine(engine, new_weight_module)
    if missing := [name for name, dtype in engine.weights.items() if dtype is not None and name not in tensors]:
        raise InvalidArgumentError(f"the export lacks the weight '{missing[0]}', so it is of another model")
    refitted = compiled_module
    if verify_output or not in_place:
        refitted = CompiledModule(engine.refit_copy(tensors), compiled_module._signature)
    if verify_output:
        with Progress() as progress:
            job = Job.of(new_weight_module, _examples.gather(None, arg_inputs, kwarg_inputs), {})
            if _check_lowered.reports_of(engine):
                # Its calibration data is gone, so it answers for its budget on these inputs.
                job = dataclasses.replace(job, data=_calibration.Data.of(job.examples, is_calibration=True))
            _check.check_results(job, refitted, progress)
    if not in_place:
        return refitted
    engine.refit(tensors)
    return compiled_module


def backend(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(model, backend="cupola", options={...})` calls.

    Dynamo passes the weights as arguments of each call, and every change to them is honoured. docs/fallback.md says
    which of them are folded into the engines. `mode` steers only Inductor.
    """
    return torch.compiler.disable(_torch_compile.function_for(graph, example_inputs, options or {}))  # type: ignore[no-any-return]


def backend_for_tensorrt(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """What the backends "tensorrt" and "torch_tensorrt" are, unless Torch-TensorRT has registered its own."""
    if getattr(importlib.util.find_spec("torch_tensorrt"), "name", None) == "torch_tensorrt":
        raise UnavailableError(
            "Torch-TensorRT is installed and owns this backend's name: import it first, or ask for backend='cupola'"
        )
    return backend(graph, example_inputs, options, mode)
