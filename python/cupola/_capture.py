"""Exports a model, and writes the export in the form that the core reads."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import keyword
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any
from unittest import mock

import torch
from torch.export import ExportedProgram

from cupola import (
    _assignments,
    _caches,
    _detection,
    _eager,
    _encoders,
    _fake_quantisers,
    _finite,
    _guards,
    _haste,
    _recurrent,
    _trees,
    logging,
)
from cupola._errors import InvalidArgumentError, UnsupportedError
from cupola._examples import Examples
from cupola._specs import Input

# An export changes parts of PyTorch for a while, and two at once would not put them back.
_ONE_AT_A_TIME = threading.RLock()


def trace(model: torch.nn.Module, examples: Examples) -> ExportedProgram:
    try:
        program = _export_somehow(model, examples)
    except UnsupportedError as error:
        if "specialized it to be a constant" not in str(error):
            raise
        # The model has a branch for the optimal size alone, which a later export can cover.
        examples = _tuned_at(examples, [spec.max_shape for spec in examples.tensor_specs])
        program = _export_somehow(model, examples)
    training = any(module.training for module in model.modules())
    if training and _code_of(program) != _code_of(_export_somehow(model, examples, in_eval_mode=True)):
        raise InvalidArgumentError("the model is in training mode, which changes its result: call model.eval() first")
    _name_inputs(program, examples.specs)
    _finite.warn_if_assumed(program)
    return program


def _name_inputs(program: ExportedProgram, specs: list[Input | None]) -> None:
    """An engine's inputs go by the names of the graph's."""
    signature, nodes = program.graph_signature, program.graph.find_nodes(op="placeholder")
    user_input = torch.export.graph_signature.InputKind.USER_INPUT
    given = [node for node, entry in zip(nodes, signature.input_specs, strict=True) if entry.kind == user_input]
    for node, spec in zip(given, specs, strict=True):
        if spec is None or spec.name in ("", node.name):
            continue
        is_free = all(other.name != spec.name for other in program.graph.nodes)
        if not is_free or not spec.name.isidentifier() or keyword.iskeyword(spec.name):
            logging.log(
                logging.Level.Warning,
                f"input '{node.name}' keeps its name: '{spec.name}' is taken, or is no identifier",
            )
            continue
        signature.replace_all_uses(node.name, spec.name)
        node.name = node.target = spec.name
        program.graph_module.recompile()


def trace_branch(model: torch.nn.Module, examples: Examples, shapes: Sequence[Sequence[int]]) -> ExportedProgram:
    """Exports what the model does at these shapes, for as much of the ranges as it does the same."""
    examples = _tuned_at(examples, shapes)
    for spec in examples.tensor_specs:
        spec.min_shape, spec.max_shape = (
            tuple(size if size < 2 else max(end, 1) for size, end in zip(spec.opt_shape, ends, strict=True))
            for ends in (spec.min_shape, spec.max_shape)
        )
    return _export_somehow(model, examples, kind=torch.export.Dim.AUTO)


def _tuned_at(examples: Examples, shapes: Sequence[Sequence[int]]) -> Examples:
    moved = dataclasses.replace(examples, specs=list(map(copy.copy, examples.specs)))
    for spec, shape in zip(moved.tensor_specs, shapes, strict=True):
        spec.opt_shape = tuple(shape)
    return moved


def _export_somehow(
    model: torch.nn.Module, examples: Examples, in_eval_mode: bool = False, kind: Any = torch.export.Dim.DYNAMIC
) -> ExportedProgram:
    try:
        return _export(model, examples, in_eval_mode, kind)
    except UnsupportedError as error:
        if "data-dependent" not in str(error) or not any(spec.dynamic_axes for spec in examples.tensor_specs):
            raise
    with _guards.exact_slices():
        return _export(model, examples, in_eval_mode, kind)


def _code_of(program: ExportedProgram) -> list[Any]:
    """The graph without the dropouts that drop nothing."""

    def line(node: torch.fx.Node) -> Any:
        is_idle_dropout = "dropout" in str(node.target) and node.args[1:2] == (0,)
        return node.name if is_idle_dropout else node.format_node()

    modules = [m for m in program.graph_module.modules() if isinstance(m, torch.fx.GraphModule)]
    return [line(node) for module in modules for node in module.graph.nodes]


def _traced_shape(spec: Input) -> list[int]:
    """Tracing at a size of 0 or 1 would record conditions that hold for that size alone."""
    return [max(size, min(2, high)) for size, high in zip(spec.opt_shape, spec.max_shape, strict=True)]


def _dynamic_shapes(examples: Examples, inputs: _eager.Inputs, kind: Any) -> torch.export.ShapesCollection | None:
    if not any(spec.dynamic_axes for spec in examples.tensor_specs):
        return None
    shapes = torch.export.ShapesCollection()
    for tensor, spec in zip(_eager.tensors_in(inputs), examples.tensor_specs, strict=True):
        shapes[tensor] = {axis: kind(min=spec.min_shape[axis], max=spec.max_shape[axis]) for axis in spec.dynamic_axes}
    return shapes


def _tie_shared_sizes(model: torch.nn.Module, specs: list[Input]) -> None:
    """A named Dim would tie them too, but export then refuses a model that has any condition on that size."""
    axes = [(spec.shared_dims.get(axis), index, axis) for index, spec in enumerate(specs) for axis in spec.dynamic_axes]
    first = {label: (index, axis) for label, index, axis in reversed(axes)}
    ties = [(label, (index, axis), first[label]) for label, index, axis in axes if label is not None]
    for label, *pair in ties:
        if len({(specs[i].min_shape[a], specs[i].opt_shape[a], specs[i].max_shape[a]) for i, a in pair}) > 1:
            raise InvalidArgumentError(f"the axes that share the size '{label}' have different ranges")

    def tie(_: Any, args: Any, kwargs: Any) -> None:
        tensors = _eager.tensors_in((args, kwargs))
        for _, (index, axis), (other, other_axis) in ties:
            torch._check(tensors[index].shape[axis] == tensors[other].shape[other_axis])

    if ties:
        model.register_forward_pre_hook(tie, with_kwargs=True, prepend=True)


def _export(model: torch.nn.Module, examples: Examples, in_eval_mode: bool, kind: Any) -> ExportedProgram:
    # Tracing runs forward's Python, which may set attributes, so it gets a copy that shares the tensors.
    model = _eager.replica(model, lambda tensor: tensor)
    if in_eval_mode:
        model.eval()
    _fake_quantisers.freeze(model)
    inputs = examples.where(_traced_shape)
    shapes = _dynamic_shapes(examples, inputs, kind)
    _tie_shared_sizes(model, examples.tensor_specs)
    with contextlib.ExitStack() as stack:
        if shapes is not None:
            stack.enter_context(_ONE_AT_A_TIME)
            stack.enter_context(_guards.exact_guards())
            stack.enter_context(_guards.dynamic_lengths(model))
        updates = stack.enter_context(_caches.watching(model))
        try:
            program = export_call(model, inputs, shapes, examples.device.type)
        except UnsupportedError as error:
            raise UnsupportedError(f"{error}{examples.advice(error)}") from error.__cause__
    program.graph_module.meta["cupola_cache_updates"] = updates
    return program


def _naming(forward: Callable[..., Any], keywords: Collection[str]) -> Callable[..., Any]:
    """`forward` with a parameter for each keyword, since export cannot match dynamic sizes with **kwargs."""
    signature = inspect.signature(forward)
    named = {name: each for name, each in signature.parameters.items() if each.kind != each.VAR_KEYWORD}
    extra = [name for name in keywords if name not in named]
    if not extra or len(named) == len(signature.parameters):
        return forward

    @functools.wraps(forward)
    def call(*args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    added = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in extra]
    vars(call)["__signature__"] = signature.replace(parameters=[*named.values(), *added])
    return call


def _logging_partial_graphs() -> contextlib.AbstractContextManager[Any]:
    """A failed export prints all that it has traced. Redirecting the stream would also hide other threads' output."""
    from torch.export import _trace

    def log(*parts: Any, **_: Any) -> None:
        logging.log(logging.Level.Debug, " ".join(map(str, parts)))

    return mock.patch.object(_trace, "print", log, create=True)


def export_call(model: torch.nn.Module, inputs: _eager.Inputs, shapes: Any, kind: str) -> ExportedProgram:
    """Exports a model that may be changed, on a device of this kind."""
    # Export records only the autocast regions that begin inside forward, so move the caller's there.
    if torch.is_autocast_enabled(kind):
        model.forward = torch.autocast(kind, torch.get_autocast_dtype(kind))(model.forward)

    args, kwargs = inputs
    with (
        _ONE_AT_A_TIME,
        _haste.exporting(),
        _logging_partial_graphs(),
        _assignments.as_in_eager(model),
        # A tensor that was made in inference mode can be written only there.
        torch.inference_mode(
            any(tensor.is_inference() for tensor in _eager.tensors_in(inputs) + _eager.state_of(model))
        ),
        torch.no_grad(),
        torch.autocast(kind, enabled=False),
        _recurrent.whole_layers(),
        _detection.any_number_of_boxes(),
        _encoders.as_in_inference(),
        _finite.assumed(),
    ):
        try:
            if shapes is not None:
                model.forward = _naming(model.forward, kwargs)
            return torch.export.export(model, args, kwargs, dynamic_shapes=shapes, strict=False)
        except Exception as error:
            raise UnsupportedError(f"torch.export cannot capture the model: {error}") from error


def serialise(program: ExportedProgram) -> dict[str, Any]:
    """What a .pt2 file holds as its model's JSON. PyTorch's own entry point would also pickle every weight."""
    with _ONE_AT_A_TIME, _haste.serialising(program.graph_module):
        return _document_of(program)


def _document_of(program: ExportedProgram) -> dict[str, Any]:
    from torch._export.serde import schema, serialize

    _trees.name_signature_types(program)
    writer = serialize.GraphModuleSerializer(program.graph_signature, program.module_call_graph)
    try:
        graph = writer.serialize(program.graph_module)
    except (serialize.SerializeError, NotImplementedError, TypeError) as error:
        raise UnsupportedError(f"PyTorch cannot serialise the exported model: {error}") from error
    document: dict[str, Any] = serialize._dataclass_to_dict(
        schema.ExportedProgram(
            graph_module=graph,
            opset_version={"aten": torch._C._get_max_operator_version()},
            range_constraints=serialize.serialize_range_constraints(program.range_constraints),
            schema_version=schema.SchemaVersion(*schema.SCHEMA_VERSION),
            torch_version=torch.__version__,
            guards_code=program._guards_code,
        )
    )
    return document


def size_hint(size: int | torch.SymInt) -> int:
    """What a traced size was in the example. One that depends on data counts as 0."""
    return size if isinstance(size, int) else size.node.hint or 0


def weights_of(program: ExportedProgram) -> dict[str, torch.Tensor]:
    tensors = program.state_dict | program.constants
    return {name: tensor for name, tensor in tensors.items() if isinstance(tensor, torch.Tensor)}


def readable(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The core copies them from where they are, which it may do once the work that writes them has finished."""
    plain = {name: tensor.detach().resolve_neg() for name, tensor in weights.items()}
    for device in {tensor.device for tensor in plain.values() if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
    return plain
