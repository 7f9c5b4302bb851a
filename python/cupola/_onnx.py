"""cupola.export_onnx."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from cupola import _examples, _native, logging
from cupola._errors import InvalidArgumentError, UnsupportedError
from cupola._job import Job
from cupola._module import CompiledModule
from cupola._progress import Progress


def export_onnx(
    module: torch.nn.Module | ExportedProgram,
    path: str | os.PathLike[str],
    inputs: Any = None,
    arg_inputs: Any = None,
    kwarg_inputs: Mapping[str, Any] | None = None,
    *,
    input_names: Sequence[str] = (),
    output_names: Sequence[str] = (),
    external_data: bool = False,
    **settings: Any,
) -> None:
    """Writes the optimised graph as ONNX, in the operators that TensorRT's parser reads.

    Takes what `compile` does, or its result. Names go to the tensors in the order of the flattened arguments and
    result. Weights past 2 GB, or all with `external_data`, go to a second file, `path` with ".data" added.
    """
    path = os.fspath(path)
    input_names, output_names = _names(input_names, "input_names"), _names(output_names, "output_names")
    given = _examples.gather(inputs, arg_inputs, kwarg_inputs)
    with Progress() as progress:
        if isinstance(module, CompiledModule):
            if settings:
                raise InvalidArgumentError(
                    f"a compiled module has its settings already: leave out {', '.join(settings)}"
                )
            if not isinstance(module._engine, _native.Engine):
                raise UnsupportedError("PyTorch runs a part of this module, so it cannot be exported")
            source: _native.Engine | _native.Program = module._engine
        else:
            progress.report("exporting")
            job = Job.of(module, given, settings)
            input_names = input_names or [spec.name for spec in job.examples.tensor_specs]
            source = job.native()
            if job.branches.obstacle:
                logging.log(logging.Level.Warning, f"the file is not valid at every size: {job.branches.obstacle}")
        progress.report("writing ONNX")
        progress.run(lambda: source.export_onnx(path, input_names, output_names, external_data))


def _names(given: Sequence[str], argument: str) -> list[str]:
    names = [given] if isinstance(given, str) else list(given or ())
    if not all(isinstance(name, str) and "\0" not in name for name in names):
        raise InvalidArgumentError(f"{argument} must be a list of names, not {given!r}")
    return names
