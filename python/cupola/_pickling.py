"""Engines as plain data, for pickle, and their return on the device that the receiving process has."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import fx

from cupola import _native, _settings
from cupola._specs import best_device


class Packed(Protocol):
    def unpack(self, device: torch.device) -> _native.Engine: ...


@dataclasses.dataclass(frozen=True)
class _PackedEngine:
    file: bytes
    state: bytes
    method: str
    backend: str

    def unpack(self, device: torch.device) -> _native.Engine:
        is_kept = (self.backend == "cpu") == (device.type == "cpu")
        settings = _settings.make({"device": device, "backend": self.backend if is_kept else "auto"})
        engine = _native.deserialize(self.file, settings).method(self.method)
        engine.set_state(self.state)
        return engine


def pack(engine: Any) -> Packed:
    """Takes an engine, or what stands in for one."""
    if isinstance(engine, _native.Engine):
        return _PackedEngine(engine.serialize(), engine.get_state(), engine.method_name, engine.backend)
    packed: Packed = engine.pack()
    return packed


def arrival_device(left: torch.device, sender_had_gpu: bool) -> torch.device:
    """The device that a module left, where this process has it and it was a choice. Otherwise the best there is."""
    stays = sender_had_gpu if left.type == "cpu" else left.index < torch.cuda.device_count()
    return left if stays else torch.device(str(best_device()))


@dataclasses.dataclass(frozen=True)
class _Value:
    name: str


@dataclasses.dataclass(frozen=True)
class _Operator:
    path: str  # under torch.ops


@dataclasses.dataclass(frozen=True)
class _EngineCall:
    step: int


class PackedGraph:
    """A graph of operators and engine calls. PyTorch's own pickles trace its code again, which these do not survive."""

    def __init__(self, module: fx.GraphModule) -> None:
        names = [str(node.target) for node in module.graph.find_nodes(op="get_attr")]
        self._subgraphs = {name: PackedGraph(operator.attrgetter(name)(module)) for name in names}
        self._nodes = [
            (node.name, node.op, fx.node.map_aggregate((node.target, node.args, dict(node.kwargs)), _plain))
            for node in module.graph.nodes
        ]

    def unpack(
        self, call_of: Callable[[int], Callable[..., Any]], place: Callable[[torch.device], torch.device]
    ) -> fx.GraphModule:
        graph, values = fx.Graph(), dict[str, fx.Node]()

        def restored(part: Any) -> Any:
            if isinstance(part, _Value):
                return values[part.name]
            if isinstance(part, _Operator):
                return operator.attrgetter(part.path)(torch.ops)
            if isinstance(part, _EngineCall):
                return call_of(part.step)
            return place(part) if isinstance(part, torch.device) else part

        for name, op, parts in self._nodes:
            target, args, kwargs = fx.node.map_aggregate(parts, restored)
            values[name] = graph.create_node(op, target, args, kwargs)
        return fx.GraphModule({name: sub.unpack(call_of, place) for name, sub in self._subgraphs.items()}, graph)


def _plain(part: Any) -> Any:
    if isinstance(part, fx.Node):
        return _Value(part.name)
    if isinstance(part, torch._ops.HigherOrderOperator):
        return _Operator(f"higher_order.{part.name()}")
    if isinstance(part, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return _Operator(str(part))
    return _EngineCall(part.engine_step) if hasattr(part, "engine_step") else part
