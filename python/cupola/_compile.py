"""cupola.compile."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from cupola import _check, _examples, _fallback, _settings, ts
from cupola._errors import InvalidArgumentError
from cupola._job import Job
from cupola._module import CompiledModule
from cupola._progress import Progress
from cupola._signature import Signature


def is_for_torchscript(module: object, ir: str) -> bool:
    if ir in ("ts", "torchscript", "torch_compile") and isinstance(module, ExportedProgram):
        raise InvalidArgumentError(f"ir={ir!r} takes an nn.Module, not an ExportedProgram")
    if ir in ("ts", "torchscript") and not isinstance(module, torch.nn.Module):
        raise InvalidArgumentError(f"expected a ScriptModule or an nn.Module, got a {type(module).__name__}")
    return ir in ("ts", "torchscript") or (ir == "default" and isinstance(module, torch.jit.ScriptModule))


def compile(
    module: torch.nn.Module | ExportedProgram,
    ir: str = "default",
    inputs: Any = None,
    arg_inputs: Any = None,
    kwarg_inputs: Mapping[str, Any] | None = None,
    enabled_precisions: Any = None,
    **settings: Any,
) -> Any:
    """Compiles `module` for its example inputs, each a tensor or an Input, and checks the engine against PyTorch.

    Returns a CompiledModule with the original's signature, on the device that the model is on. The engine has its
    own copy of the weights. TorchScript gives a ScriptModule. docs/settings.md lists the settings.
    """
    if not isinstance(ir, str):
        raise InvalidArgumentError(f"the second argument is `ir`, not a {type(ir).__name__}: pass inputs=[...] by name")
    if enabled_precisions is not None:
        settings["enabled_precisions"] = enabled_precisions
    if ir == "torch_compile" and not isinstance(module, ExportedProgram):
        _settings.make(settings)
        return torch.compile(module, backend="cupola", options=settings)
    if is_for_torchscript(module, ir):
        assert isinstance(module, torch.nn.Module)
        return ts.compile(module, inputs, arg_inputs=arg_inputs, kwarg_inputs=kwarg_inputs, **settings)
    if ir not in ("default", "dynamo"):
        raise InvalidArgumentError(f"ir must be 'default', 'dynamo', 'ts' or 'torch_compile', not {ir!r}")
    given = _examples.or_signature(_examples.gather(inputs, arg_inputs, kwarg_inputs), settings)

    with Progress() as progress:
        progress.report("exporting")
        job = Job.of(module, given, settings)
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
