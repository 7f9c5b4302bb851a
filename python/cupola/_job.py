"""Everything that one compile needs, gathered from the user's arguments."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from cupola import _calibration, _capture, _eager, _examples, _host_inputs, _native, _ranges, _settings, _trees
from cupola._errors import InvalidArgumentError, UnsupportedError
from cupola._examples import Examples
from cupola._progress import Progress
from cupola._specs import Input


@dataclasses.dataclass(frozen=True)
class Job:
    model: torch.nn.Module | None  # None where the user gave an export
    program: ExportedProgram
    examples: Examples
    settings: _native.Settings
    data: _calibration.Data = dataclasses.field(default_factory=_calibration.Data)
    branches: _ranges.Branches = dataclasses.field(default_factory=_ranges.Branches)

    @classmethod
    def of(cls, source: object, given: _eager.Inputs | None, settings: Mapping[str, Any]) -> "Job":
        """Exports `source` unless it is an export already, and reads the calibration data."""
        values = _calibration.spelled_out(settings)
        loader = values.pop("calibrator")
        job = cls._exported(source, given, values)
        data = _calibration.Data.read(loader, job.settings, job.program, job.model, job.examples)
        return dataclasses.replace(job, data=data)

    @classmethod
    def _exported(cls, source: object, given: _eager.Inputs | None, settings: Mapping[str, Any]) -> "Job":
        _trees.register_caches()
        if isinstance(source, ExportedProgram):
            examples = _examples_for_export(source, given)
            return cls(None, source, examples, _settings.for_compile(settings, examples.device))
        if isinstance(source, torch.jit.ScriptModule):
            raise UnsupportedError(
                "torch.export cannot capture a ScriptModule: compile it with ir='ts', or pass the nn.Module"
            )
        if not isinstance(source, torch.nn.Module):
            raise InvalidArgumentError(f"expected an nn.Module or an ExportedProgram, got a {type(source).__name__}")
        if given is None:
            raise InvalidArgumentError("an nn.Module needs example inputs: pass inputs=[...] or kwarg_inputs={...}")
        state = _eager.state_of(source)
        weight_type = next((t.dtype for t in state if t.is_floating_point()), torch.get_default_dtype())
        device = _examples.choose_device(given, state, settings.get("device"))
        examples = Examples.of(given, device, [weight_type] * len(pytree.tree_leaves(given)))
        # A wrong setting should not wait for the export.
        native_settings = _settings.for_compile(settings, device)
        return cls(source, _capture.trace(source, examples), examples, native_settings)

    def declared(self) -> list[Input | None]:
        """For each tensor input, the sizes to build for. An export keeps its own unless an Input narrows them."""
        pairs = zip(self.examples.tensor_leaves, self.examples.tensor_specs, strict=True)
        return [spec if self.model is not None or isinstance(leaf, Input) else None for leaf, spec in pairs]

    def native(self, document: dict[str, Any] | None = None, sibling: _native.Program | None = None) -> _native.Program:
        """The program as the core holds it. `document` stands in for the export's own JSON.

        `sibling` is that of another of the model's methods, whose parameters and buffers it shares.
        """
        if document is not None or not any(spec and spec.dynamic_axes for spec in self.declared()):
            return self._read(document or _capture.serialise(self.program), self.program, sibling)
        if self.model is None:
            native = self._read(_capture.serialise(self.program), self.program, sibling)
        else:
            native = self.branches.cover(self.model, self.program, self.examples, self._read, sibling)
        _ranges.add_profiles(native, self.examples.tensor_specs)
        return native

    def _read(
        self, document: dict[str, Any], program: ExportedProgram, sibling: _native.Program | None
    ) -> _native.Program:
        specs = []
        for spec, declared in zip(self.examples.tensor_specs, self.declared(), strict=True):
            low, best, high = (spec.min_shape, spec.opt_shape, spec.max_shape) if declared else ((), (), ())
            specs.append((low, best, high, spec.format != torch.contiguous_format))
        text = json.dumps(document, allow_nan=False)
        # The core has no complex type, and leaves what uses such a weight to PyTorch.
        weights = {k: t for k, t in _capture.weights_of(program).items() if not t.is_complex()}
        if sibling is not None:
            weights = {name: tensor for name, tensor in weights.items() if name not in program.state_dict}
        return _native.Program(text.encode(), _capture.readable(weights), specs, self.settings, sibling)

    def build(
        self, progress: Progress, metadata: bytes = b"", document: dict[str, Any] | None = None
    ) -> _native.Engine:
        native = self.native(document)
        return progress.run(lambda: native.compile(metadata, progress.report))


def _examples_for_export(program: ExportedProgram, given: _eager.Inputs | None) -> Examples:
    structure = program.call_spec.in_spec
    kinds = [spec.kind for spec in program.graph_signature.input_specs]
    placeholders = program.graph.find_nodes(op="placeholder")
    user_input = torch.export.graph_signature.InputKind.USER_INPUT
    traced = [node.meta.get("val") for node, kind in zip(placeholders, kinds, strict=True) if kind == user_input]
    are_stand_ins = not (given or program.example_inputs)
    given = given or program.example_inputs or structure.unflatten(list(map(_stand_in, traced)))
    try:
        given = structure.unflatten(structure.flatten_up_to(given))
    except ValueError as error:
        raise InvalidArgumentError(f"the inputs are not nested as the exported model's are: {error}") from None
    assert given is not None
    for position, (leaf, value) in enumerate(zip(pytree.tree_leaves(given), traced, strict=False)):
        is_tensor = isinstance(value, torch.Tensor)
        if is_tensor != isinstance(leaf, torch.Tensor | Input) or (is_tensor and leaf.dtype not in (None, value.dtype)):
            exported = f"a {value.dtype} tensor" if is_tensor else repr(value)
            raise InvalidArgumentError(f"input {position} was exported as {exported}, which its example is not")
    tensors = [*_capture.weights_of(program).values(), *_eager.tensors_in(traced)]
    device = next((tensor.device for tensor in tensors if tensor.is_cuda), torch.device("cpu"))
    examples = Examples.of(given, device, [getattr(value, "dtype", torch.float32) for value in traced])
    return dataclasses.replace(examples, on_host=_host_inputs.of(program), are_stand_ins=are_stand_ins)


def _stand_in(traced: Any) -> Any:
    """An example for an input of which the export has only its traced form."""
    if not isinstance(traced, torch.Tensor):
        return traced
    shape = list(map(_capture.size_hint, traced.shape))
    return Input(shape, dtype=traced.dtype).example_tensor()
