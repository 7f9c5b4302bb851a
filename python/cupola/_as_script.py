"""Writes an ExportedProgram that runs engines as a TorchScript module that runs the same."""

import operator
import typing
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.utils import _pytree as pytree

from cupola import _bridge, _capture, _engine_op, _jit, _settings
from cupola._as_program import parameter_name
from cupola._errors import UnsupportedError

aten = torch.ops.aten
_RENAMED: dict[Any, Any] = {
    aten.sym_size.int: aten.size,
    aten.sym_stride.int: aten.stride,
    aten.sym_numel.default: aten.numel,
    aten.sym_storage_offset.default: aten.storage_offset,
    aten._assert_scalar.default: torch._assert,
    torch.sym_max: torch.ops.prim.max,
    torch.sym_min: torch.ops.prim.min,
    torch.sym_int: aten.Int,
    torch.sym_float: aten.Float,
    torch.sym_not: aten.__not__,
}
# These tell only the export what it may assume.
_DROPPED = (
    aten._assert_tensor_metadata.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
)
_NUMBERS = {torch.SymInt: aten.Int, torch.SymFloat: aten.Float, torch.SymBool: aten.Bool}
# TorchScript reads fx's annotations only in their old spelling.
_generics: Any = typing


def _type_of(value: Any, name: str) -> Any:
    if isinstance(value, fx.Node):
        return torch.Tensor
    if isinstance(value, bool | int | float | str | None):
        return _generics.Optional[torch.Tensor] if value is None else type(value)
    items = (
        [_type_of(item, name) for item in (value.values() if isinstance(value, dict) else value)]
        if isinstance(value, dict | list | tuple)
        else []
    )
    if isinstance(value, tuple) and items:
        return _generics.Tuple[tuple(items)]
    if len(set(items)) == 1 and isinstance(value, list):
        return _generics.List[items[0]]
    if len(set(items)) == 1 and all(isinstance(key, str) for key in value):
        return _generics.Dict[str, items[0]]
    raise UnsupportedError(f"TorchScript has no type for argument '{name}': save the module as an exported program")


def _plain(spec: pytree.TreeSpec, leaves: Iterator[Any]) -> Any:
    """Lists and dicts of tensors stay so. Every other container becomes a tuple."""
    if spec.is_leaf():
        return next(leaves)
    items = [_plain(child, leaves) for child in spec.children()]
    is_uniform = all(isinstance(item, fx.Node) and item.meta.get("is_tensor", True) for item in items)
    is_named = isinstance(spec.type, type) and issubclass(spec.type, Mapping) and isinstance(spec.context, list)
    if is_uniform and is_named and all(isinstance(key, str) for key in spec.context):
        return dict(zip(spec.context, items, strict=True))
    return items if is_uniform and spec.type is list else tuple(items)


class _Writer:
    def __init__(self, program: ExportedProgram) -> None:
        self._program, self._weights = program, _capture.weights_of(program)
        self._graph, self._root = fx.Graph(), torch.nn.Module()
        self._values: dict[fx.Node, Any] = {}
        nodes = program.graph.find_nodes(op="placeholder")
        self._specs = dict(zip(nodes, program.graph_signature.input_specs, strict=True))

    def write(self, names: Sequence[str]) -> fx.GraphModule:
        self._take_arguments(names)
        for node in self._program.graph.nodes:
            if node.op == "call_function" and node.target not in _DROPPED:
                self._values[node] = self._call(node)
                self._values[node].meta["is_tensor"] = isinstance(node.meta.get("val"), torch.Tensor)
        kinds = [spec.kind for spec in self._program.graph_signature.output_specs]
        if any(kind != OutputKind.USER_OUTPUT for kind in kinds):
            raise UnsupportedError("a program whose writes are among its outputs cannot be saved as TorchScript")
        results = fx.map_arg(self._program.graph.output_node().args[0], self._value)
        self._graph.output(_plain(self._program.call_spec.out_spec, iter(typing.cast(Sequence[Any], results))))
        return fx.GraphModule(self._root, self._graph, "CupolaModule").eval()

    def _take_arguments(self, names: Sequence[str]) -> None:
        leaves = [
            spec.arg.value if isinstance(spec.arg, ConstantArgument) else node
            for node, spec in self._specs.items()
            if spec.kind == InputKind.USER_INPUT
        ]
        args, kwargs = (part.children() for part in self._program.call_spec.in_spec.children())
        rest = iter(leaves)
        values = [_argument(spec, rest) for spec in (*args, *kwargs)]
        placeholders = []
        for index, (name, value) in enumerate(zip(names, values, strict=True)):
            has_default = all(isinstance(later, bool | int | float | str | None) for later in values[index:])
            default = {"default_value": value} if has_default else {}
            placeholders.append(self._graph.placeholder(parameter_name(name, index), _type_of(value, name), **default))
        for name, value, placeholder in zip(names, values, placeholders, strict=True):
            self._unpack(placeholder, value, name)

    def _unpack(self, given: fx.Node, value: Any, name: str) -> None:
        call = self._graph.call_function
        message = f"argument '{name}' is not as it was when the model was compiled"
        if isinstance(value, fx.Node):
            self._values[value] = given
        elif not isinstance(value, dict | list | tuple):
            call(
                torch._assert,
                (call(aten.__is__ if value is None else operator.eq, (given, value)), message),
            )
        else:
            if not isinstance(value, tuple):
                call(torch._assert, (call(operator.eq, (call(aten.len, (given,)), len(value))), message))
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                self._unpack(call(operator.getitem, (given, key)), item, name)

    def _value(self, node: fx.Node) -> Any:
        spec = self._specs.get(node)
        if node not in self._values and spec is not None:
            if isinstance(spec.arg, ConstantArgument):
                return spec.arg.value
            name = f"weight_{len(self._root._buffers)}"
            self._root.register_buffer(name, self._weights[spec.target or ""].detach().clone())
            self._values[node] = self._graph.get_attr(name)
        return self._values[node]

    def _call(self, node: fx.Node) -> fx.Node:
        target: Any = node.target
        if isinstance(target, torch._ops.HigherOrderOperator):
            raise UnsupportedError(
                f"the model leaves {target.name()} to PyTorch, which TorchScript lacks: save it as an exported program"
            )
        if target in (torch.ops.cupola.run_engine.default, torch.ops.cupola.run_engine_.default):
            return self._run_engine(node)
        args, kwargs = fx.node.map_aggregate(
            (node.args, node.kwargs),
            lambda x: self._value(x) if isinstance(x, fx.Node) else str(x) if isinstance(x, torch.device) else x,
        )
        result = self._graph.call_function(
            _RENAMED.get(target, getattr(target, "overloadpacket", target)), args, kwargs
        )
        convert = _NUMBERS.get(type(node.meta.get("val"))) if target is aten.item.default else None
        return result if convert is None else self._graph.call_function(convert, (result,))

    def _run_engine(self, node: fx.Node) -> fx.Node:
        file, inputs = typing.cast(Any, node.args[:2])
        name = f"cupola_{file.name}"
        if not hasattr(self._root, name):
            data = _engine_op.bytes_in(self._weights[self._specs[file].target or ""])
            settings = _settings.for_load(node.kwargs["device"])
            setattr(self._root, name, _bridge.perform({"action": "engine"}, settings, data=data))
        arguments = (list(map(self._value, inputs)), self._graph.get_attr(name))
        return self._graph.call_function(torch.ops.cupola.execute_engine, arguments)


def _argument(spec: pytree.TreeSpec, leaves: Iterator[Any]) -> Any:
    if spec.is_leaf():
        return next(leaves)
    items = [_argument(child, leaves) for child in spec.children()]
    return (
        dict(zip(spec.context, items, strict=True))
        if spec.type is dict
        else items
        if spec.type is list
        else tuple(items)
    )


def script_of(program: ExportedProgram, names: Sequence[str]) -> torch.jit.ScriptModule:
    """`names` has one for each argument, the positional ones first."""
    _bridge.load()
    module = _Writer(program).write(names)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The TorchScript type system")  # of fx's own class
            scripted: torch.jit.ScriptModule = _jit.script(module)
    except (RuntimeError, torch.jit.frontend.FrontendError) as error:
        raise UnsupportedError(
            f"TorchScript cannot hold what the model leaves to PyTorch; save it as an exported program: {error}"
        ) from error
    return scripted
