"""Several methods of one model, compiled to share its weights and its state."""

from collections.abc import Mapping
from typing import Any

import torch

from cupola import _check, _examples, _native, _settings
from cupola._errors import InvalidArgumentError, UnsupportedError
from cupola._job import Job
from cupola._module import CompiledModule
from cupola._progress import Progress
from cupola._signature import Signature


class ModelView(torch.nn.Module):
    """Has a model's own members under their own names, with no prefix, so that the two have one state_dict."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        members = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules", "training")
        vars(self).update({name: vars(model)[name] for name in members}, _viewed=model)

    def train(self, mode: bool = True) -> "ModelView":
        vars(self)["training"] = vars(self)["_viewed"].train(mode).training
        return self


class _Method(ModelView):
    """Export takes only a module's forward."""

    def __init__(self, model: torch.nn.Module, name: str) -> None:
        super().__init__(model)
        vars(self).update({key: value for key, value in vars(model).items() if isinstance(value, torch.Tensor)})
        self.forward = getattr(model, name)


def compile_methods(module: torch.nn.Module, methods: Mapping[str, Any], **settings: Any) -> CompiledModule:
    """Compiles each named method for its example inputs: a list, or a dict of keyword arguments.

    The result has these methods, and calling it calls the first. That one also chooses how the shared weights are laid
    out, so name first the method whose speed matters most.
    """
    if not isinstance(module, torch.nn.Module) or not isinstance(methods, Mapping) or not methods:
        raise InvalidArgumentError("compile_methods takes an nn.Module, and a dict from method names to their inputs")
    for name in methods:
        if not callable(getattr(module, name, None)):
            raise InvalidArgumentError(f"a {type(module).__name__} has no method '{name}'")
        if name != "forward" and hasattr(CompiledModule, name):
            raise UnsupportedError(f"a compiled module has its own '{name}': give the method another name")
    if _settings.get(_settings.make(settings), "dryrun"):
        raise UnsupportedError("a dry run takes one method: use cupola.compile")

    with Progress() as progress:
        jobs: dict[str, Job] = {}
        programs: list[tuple[str, _native.Program, bytes]] = []
        for name, inputs in methods.items():
            progress.report(f"exporting {name}")
            given = (
                _examples.gather(None, None, inputs) if type(inputs) is dict else _examples.gather(inputs, None, None)
            )
            method = module if name == "forward" else _Method(module, name)
            job = jobs[name] = Job.of(method, given, settings)
            native = job.native(sibling=programs[0][1] if programs else None)
            programs.append((name, native, Signature.of(job.program, method.forward).dumps()))
        compiled = CompiledModule(progress.run(lambda: _native.compile_methods(programs, progress.report)))
        for name, job in jobs.items():
            _check.check_range(job, compiled.method(name)._engine)
            if _settings.get(job.settings, "check"):
                _check.check_results(job, compiled.method(name), progress)
        if _settings.get(job.settings, "check"):
            _check.check_methods_in_turn(module, jobs, compiled)
    return compiled
