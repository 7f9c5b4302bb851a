"""The Python floats that torch.compile passes as tensors, so that one graph serves all their values."""

import dataclasses
import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

_PURE = (operator.add, operator.sub, operator.mul, operator.truediv)
_IN_PLACE = dict(zip((operator.iadd, operator.isub, operator.imul, operator.itruediv), _PURE, strict=True))


def fix_settings(graph: fx.GraphModule, examples: Sequence[Any]) -> None:
    """Has Dynamo trace again, as Inductor does, with a guard in place of each setting of a module, such as `eps`.

    This only saves time: otherwise each call makes a tensor of every such float, and reads it.
    """
    nodes = graph.graph.find_nodes(op="placeholder")
    held = [nodes[i] for i in positions(graph, examples) if re.search("^l_self_|_modules_", nodes[i].name)]
    reads = [
        read for node in held for read in node.users if any(u.target not in (*_PURE, *_IN_PLACE) for u in read.users)
    ]
    try:
        from torch._dynamo.exc import TensorifyScalarRestartAnalysis
        from torch._dynamo.symbolic_convert import TensorifyState

        symbols = {read.meta["example_value"].node._expr.name for read in reads} - TensorifyState.force_specializations
    except (ImportError, AttributeError, KeyError):
        return
    if symbols:
        TensorifyState.force_specializations.update(symbols)
        raise TensorifyScalarRestartAnalysis


def keep_unchanged(graph: fx.GraphModule) -> None:
    """The code that FX writes for `t *= x` rebinds t, so a float's later readers would get the product."""
    nodes = [node for target in _IN_PLACE for node in graph.graph.find_nodes(op="call_function", target=target)]
    on_floats = [n for n in nodes if isinstance(getattr(n.args[0], "meta", {}).get("example_value"), torch.SymFloat)]
    for node in on_floats:
        node.target = _IN_PLACE[node.target]
    if on_floats:
        graph.recompile()


def positions(graph: fx.GraphModule, examples: Sequence[Any]) -> list[int]:
    """Of the arguments that the graph only reads a float from."""

    def is_float(node: fx.Node, example: Any) -> bool:
        is_scalar = isinstance(example, torch.Tensor) and example.dim() == 0 and example.is_cpu
        is_read = {(user.op, user.target) for user in node.users} == {("call_method", "item")}
        return is_scalar and is_read and example.dtype == torch.float64

    nodes = graph.graph.find_nodes(op="placeholder")
    return [index for index, pair in enumerate(zip(nodes, examples, strict=True)) if is_float(*pair)]


@dataclasses.dataclass(frozen=True)
class Varying:
    """A float that stays in its tensor for as long as it can, since an engine takes nothing else."""

    tensor: torch.Tensor


class Interpreter(fx.Interpreter):
    """Takes a float or a Varying in the place of each such argument."""

    def call_method(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target == "item" and isinstance(args[0], float | Varying):
            return args[0]
        return super().call_method(target, *_read((args, kwargs)))

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        pure = _IN_PLACE.get(target, target)
        if pure in _PURE and any(isinstance(each, Varying) for each in args):
            operands = [each.tensor if isinstance(each, Varying) else each for each in args]
            if tensors := [each for each in args if isinstance(each, torch.Tensor)]:
                # A Python float is never rounded to 16 bits, and widens no float tensor.
                is_whole = not (tensors[0].is_floating_point() or tensors[0].is_complex())
                dtype = torch.get_default_dtype() if is_whole else tensors[0].dtype
                wide = dtype if dtype.itemsize >= 4 else torch.float32
                result = pure(*(each.to(wide) for each in operands)).to(dtype)
                return args[0].copy_(result) if target is not pure and args[0] is tensors[0] else result
            if pure is not operator.truediv or not isinstance(args[1], Varying):  # Python raises on a zero divisor
                return Varying(pure(*operands))
        return super().call_function(target, *_read((args, kwargs)))

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        return super().call_module(target, *_read((args, kwargs)))

    def output(self, target: Any, args: Any, kwargs: Any) -> Any:
        return super().output(target, *_read((args, kwargs)))


def _read(tree: Any) -> Any:
    return fx.node.map_aggregate(tree, lambda each: each.tensor.item() if isinstance(each, Varying) else each)
