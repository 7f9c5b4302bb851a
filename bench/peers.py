"""The other ways to run a model. Each takes the model and its input buffers, and returns a callable."""

import dataclasses
import importlib
from collections.abc import Callable
from typing import Any

import torch

from bench.timing import Buffers

Function = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Peer:
    devices: tuple[str, ...]
    prepare: Callable[[torch.nn.Module, Buffers], Function]
    in_graph: bool = False
    # Takes minutes to prepare, so all cases do that side by side, and last.
    slow: bool = False
    needs: str = "torch"


def graphed(function: Function, buffers: Buffers) -> Function:
    """One CUDA graph for each input buffer, so that the peer pays for no copy, in or out."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for inputs in buffers:
            function(*inputs)
    torch.cuda.synchronize()
    pool = torch.cuda.graph_pool_handle()
    graphs = {}
    for inputs in buffers:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool, stream=stream):
            graphs[id(inputs[0])] = (graph, function(*inputs))

    def replay(*inputs: torch.Tensor) -> Any:
        graph, result = graphs[id(inputs[0])]
        graph.replay()
        return result

    return replay


def _eager(model: torch.nn.Module, _: Buffers) -> Function:
    return model


def _inductor(model: torch.nn.Module, buffers: Buffers) -> Function:
    from torch._inductor import config

    config.freezing = True
    compiled = torch.compile(model, mode="max-autotune-no-cudagraphs", dynamic=False)
    compiled(*buffers[0])
    return compiled


def _tensorrt(model: torch.nn.Module, buffers: Buffers) -> Function:
    compiled: Function = importlib.import_module("torch_tensorrt").compile(model, ir="dynamo", inputs=list(buffers[0]))
    return compiled


def _torchscript(model: torch.nn.Module, buffers: Buffers) -> Function:
    traced = torch.jit.trace(model, buffers[0], strict=False, check_trace=False)
    frozen: Function = torch.jit.freeze(traced)
    return frozen


PEERS = {
    "eager": Peer(("cpu", "cuda"), _eager),
    "eager-graph": Peer(("cuda",), _eager, in_graph=True),
    "inductor": Peer(("cuda",), _inductor, in_graph=True, slow=True),
    "tensorrt": Peer(("cuda",), _tensorrt, in_graph=True, slow=True, needs="torch_tensorrt"),
    "torchscript": Peer(("cpu",), _torchscript, slow=True),
}
