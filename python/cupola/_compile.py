"""cupola.compile."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from cupola import _check, _examples, _fallback, _settings
from cupola._errors import InvalidArgumentError, UnsupportedError
from cupola._job import Job
from cupola._module import CompiledModule
from cupola._progress import Progress
from cupola._signature import Signature


def compile(
    module: torch.nn.Module | ExportedProgram,
    ir: str = "default",
    inputs: Any = None,
    arg_inputs: Any = None,
    kwarg_inputs: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Any:
    """Compiles `module` for its example inputs, each a tensor or an Input, and checks the engine against PyTorch.

    Returns a CompiledModule with the original's signature, on the device that the model is on. The engine has its
    own copy of the weights. docs/settings.md lists the settings.
    """
    if ir == "torch_compile" and not isinstance(module, ExportedProgram):
        _settings.make(settings)
        return torch.compile(module, backend="cupola", options=settings)
    if ir in ("ts", "torchscript"):
        raise UnsupportedError("TorchScript is not supported: leave `ir` out, and pass the nn.Module")
    if ir not in ("default", "dynamo"):
        raise InvalidArgumentError(f"ir must be 'default', 'dynamo' or, for an nn.Module, 'torch_compile', not {ir!r}")
    if "input_signature" in settings and inputs is None:
        inputs = settings.pop("input_signature")

    with Progress() as progress:
        progress.report("exporting")
        job = Job.of(module, _examples.gather(inputs, arg_inputs, kwarg_inputs), settings)
        if _settings.get(job.settings, "dryrun"):
            print(_fallback.dry_run(job))
            return module
        signature = Signature.of(job.program, None if job.model is None else job.model.forward)
        engine = _fallback.build(job, progress, signature.dumps())
        compiled = CompiledModule(engine, signature)
        _check.check_range(job, engine)
        if _settings.get(job.settings, "check"):
            _check.check_results(job, compiled, progress)
    return compiled
