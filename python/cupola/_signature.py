"""Maps between the model's own arguments and result, and the engine's flat lists of tensors."""

import dataclasses
import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export import graph_signature as kinds
from torch.utils import _pytree as pytree

from cupola import _caches, _host_inputs, _trees
from cupola._errors import BadFileError, InvalidArgumentError, UnsupportedError

_PLAIN = (bool, int, float, str, type(None))

# A leaf is {"is": "tensor"}, {"is": "size"}, or {"is": "constant", "value": ...}.
# A tensor that a model on a GPU takes from the CPU also has "on_host".
Leaf = dict[str, Any]


def _leaf(argument: Any) -> Leaf:
    if isinstance(argument, kinds.TensorArgument):
        return {"is": "tensor"}
    if isinstance(argument, kinds.SymIntArgument):
        return {"is": "size"}
    if isinstance(argument, kinds.ConstantArgument):
        return {"is": "constant", "value": argument.value}
    raise UnsupportedError(f"'{argument.name}' is not a tensor, a size or a constant, so an engine cannot pass it")


def _same(a: Any, b: Any) -> bool:
    # By text, so that 1, 1.0 and True differ, and a NaN equals itself.
    return type(a) is type(b) and repr(a) == repr(b)


def _number(size: Any) -> Any:
    """An engine gives a size as a tensor. While a module is exported, it stays a symbol."""
    return size.item() if isinstance(size, torch.Tensor) else size


def _describe(value: Any) -> str:
    return repr(value) if isinstance(value, _PLAIN) else f"a {type(value).__name__}"


@dataclasses.dataclass(frozen=True)
class Signature:
    in_spec: pytree.TreeSpec
    out_spec: pytree.TreeSpec
    inputs: list[Leaf]
    outputs: list[Leaf]
    # forward's parameters that can be given by position, and the defaults of those that have plain ones.
    positional: list[str]
    defaults: dict[str, Any]
    # The caches that forward updates, as _caches.watching finds them.
    cache_updates: list[list[int]] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, program: ExportedProgram, forward: Callable[..., Any] | None) -> "Signature":
        graph = program.graph_signature
        inputs = [_leaf(spec.arg) for spec in graph.input_specs if spec.kind == kinds.InputKind.USER_INPUT]
        tensors = [leaf for leaf in inputs if leaf["is"] == "tensor"]
        for index in _host_inputs.of(program):
            tensors[index]["on_host"] = True
        results = [spec.arg for spec in graph.output_specs if spec.kind == kinds.OutputKind.USER_OUTPUT]
        on_host = _host_inputs.names_left_there(program)
        outputs = [_leaf(result) | ({"on_host": True} if result.name in on_host else {}) for result in results]
        call = program.module_call_graph[0].signature
        assert call is not None
        updates = program.graph_module.meta.get("cupola_cache_updates", [])
        if forward is None:
            names = _exported_names(call.in_spec, call.forward_arg_names)
            return cls(call.in_spec, call.out_spec, inputs, outputs, names, {}, updates)
        parameters = inspect.signature(forward).parameters.values()
        positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        defaults = {p.name: p.default for p in parameters if isinstance(p.default, _PLAIN)}
        return cls(call.in_spec, call.out_spec, inputs, outputs, positional, defaults, updates)

    @classmethod
    def flat(cls, inputs: Sequence[str], output_count: int) -> "Signature":
        """Tensors in; a tensor or a tuple out."""
        in_spec = pytree.tree_structure(((0,) * len(inputs), {}))
        out_spec = pytree.tree_structure(0 if output_count == 1 else (0,) * output_count)
        tensor = {"is": "tensor"}
        return cls(in_spec, out_spec, [tensor] * len(inputs), [tensor] * output_count, list(inputs), {})

    def dumps(self) -> bytes:
        _trees.name_types(self.in_spec)
        _trees.name_types(self.out_spec)
        specs = {name: pytree.treespec_dumps(getattr(self, name)) for name in ("in_spec", "out_spec")}
        return json.dumps({"python_signature": vars(self) | specs}).encode()

    @classmethod
    def loads(cls, metadata: bytes) -> "Signature | None":
        """None where another interface made the engine."""
        if not metadata.startswith(b'{"python_signature"'):
            return None
        try:
            fields = json.loads(metadata)["python_signature"]
            return cls(**(fields | {name: _trees.loads(fields[name]) for name in ("in_spec", "out_spec")}))
        except (KeyError, TypeError, ValueError) as error:
            raise BadFileError(f"the engine's Python signature is damaged: {error!r}") from error

    def _by_name(self, args: Sequence[Any]) -> dict[str, Any]:
        names = self.positional + [f"*args[{i}]" for i in range(len(args) - len(self.positional))]
        return dict(zip(names, args, strict=False))

    @property
    def arguments(self) -> dict[str, pytree.TreeSpec]:
        """The structure of each argument that the model was compiled with, in the engine's order."""
        args, kwargs = self.in_spec.children()
        return self._by_name(args.children()) | dict(zip(kwargs.context, kwargs.children(), strict=True))

    @property
    def host_inputs(self) -> frozenset[int]:
        """Positions among the engine's inputs."""
        passed = [leaf for leaf in self.inputs if leaf["is"] != "constant"]
        return frozenset(index for index, leaf in enumerate(passed) if leaf.get("on_host"))

    def plain_calls(self) -> dict[int, tuple[str, ...]]:
        """Where every argument is one tensor: for each count of positional arguments, the keywords that remain."""
        arguments = self.arguments
        if not all(spec.is_leaf() for spec in arguments.values()) or any(x["is"] != "tensor" for x in self.inputs):
            return {}
        names = list(arguments)
        return {
            count: tuple(names[count:])
            for count in range(len(names) + 1)
            if list(self._by_name([None] * count)) == names[:count]
        }

    def flatten(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[torch.Tensor, ...]:
        """The tensors of a call. All else must be as it was when the model was compiled."""
        given, expected = self._by_name(args), self.arguments
        if repeated := given.keys() & kwargs.keys():
            raise InvalidArgumentError(f"argument '{repeated.pop()}' was given both by position and by name")
        values = self.defaults | given | kwargs
        for name, value in values.items():
            if name not in expected and not (name in self.defaults and _same(value, self.defaults[name])):
                raise InvalidArgumentError(
                    f"argument '{name}' is {_describe(value)}, but the model was compiled without it; "
                    f"it takes {', '.join(expected) or 'nothing'}"
                )
        leaves: list[tuple[str, Any]] = []
        for name, structure in expected.items():
            if name not in values:
                raise InvalidArgumentError(f"argument '{name}' is missing; the model takes {', '.join(expected)}")
            try:
                leaves += [(name, leaf) for leaf in structure.flatten_up_to(values[name])]
            except ValueError as error:
                raise InvalidArgumentError(
                    f"argument '{name}' is not nested as it was when compiled: {error}"
                ) from None

        tensors = []
        for (name, value), leaf in zip(leaves, self.inputs, strict=True):
            if leaf["is"] != "constant":
                tensors.append(value)
            elif not _same(value, leaf["value"]):
                raise InvalidArgumentError(
                    f"argument '{name}': expected {leaf['value']!r}, which the model was compiled for, "
                    f"got {_describe(value)}; compile it again for another value"
                )
        return tuple(tensors)

    def update_caches(self, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        given = self._by_name(args) | kwargs
        _caches.update(self.cache_updates, {name: given.get(name) for name in self.arguments}, result)

    def result_builder(self) -> Callable[[list[torch.Tensor]], Any]:
        """A function from the engine's outputs to the model's result."""
        if all(leaf["is"] == "tensor" and "on_host" not in leaf for leaf in self.outputs):
            if self.out_spec.is_leaf():
                return list.pop
            if self.out_spec.type is tuple and all(child.is_leaf() for child in self.out_spec.children()):
                return tuple
            return self.out_spec.unflatten

        def build(tensors: list[torch.Tensor]) -> Any:
            rest = iter(tensors)
            take = {
                "tensor": lambda x: next(rest).cpu() if "on_host" in x else next(rest),
                "size": lambda _: _number(next(rest)),
                "constant": lambda x: x["value"],
            }
            return self.out_spec.unflatten([take[leaf["is"]](leaf) for leaf in self.outputs])

        return build


def _exported_names(in_spec: pytree.TreeSpec, names: list[str] | None) -> list[str]:
    """An export lists its positional arguments and then its keywords, whose positions it does not record."""
    return (names or [])[: in_spec.child(0).num_children]
