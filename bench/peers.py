"""The other ways to run a model. Each takes the model and its input buffers, and returns a callable."""

import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

from bench.timing import Buffers
from cupola import _jit

Function = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Peer:
    devices: tuple[str, ...]
    prepare: Callable[[torch.nn.Module, Buffers], Function]
    in_graph: bool = False  # on a GPU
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
    # On a CPU, max-autotune compiles several C++ templates for each product, which takes minutes a model.
    mode = "max-autotune-no-cudagraphs" if buffers[0][0].is_cuda else None
    compiled = torch.compile(model, mode=mode, dynamic=False)
    compiled(*buffers[0])
    return compiled


def _tensorrt(model: torch.nn.Module, buffers: Buffers) -> Function:
    compiled: Function = importlib.import_module("torch_tensorrt").compile(model, ir="dynamo", inputs=list(buffers[0]))
    return compiled


def _torchscript(model: torch.nn.Module, buffers: Buffers) -> Function:
    traced = _jit.trace(model, buffers[0], strict=False, check_trace=False)
    frozen: Function = _jit.freeze(traced)
    return frozen


@functools.cache
def _onnx_of(model: torch.nn.Module, *examples: torch.Tensor) -> bytes:
    program: Any = torch.onnx.export(model, examples, verbose=False)
    return bytes(program.model_proto.SerializeToString())


def _on_arrays(run: Callable[[list[Any]], Any], buffers: Buffers) -> Function:
    """Each input is laid out beforehand as ONNX wants it, so that the peer pays for no copy."""
    arrays = {id(inputs[0]): [tensor.contiguous().numpy() for tensor in inputs] for inputs in buffers}
    return lambda *inputs: run(arrays[id(inputs[0])])


def _onnxruntime(model: torch.nn.Module, buffers: Buffers) -> Function:
    onnxruntime = importlib.import_module("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(_onnx_of(model, *buffers[0]), options, ["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return _on_arrays(lambda arrays: session.run(None, dict(zip(names, arrays, strict=True))), buffers)


def _openvino(model: torch.nn.Module, buffers: Buffers) -> Function:
    core = importlib.import_module("openvino").Core()
    # Left to itself, it computes in bfloat16 where the processor can.
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    request = core.compile_model(core.read_model(_onnx_of(model, *buffers[0])), "CPU", options).create_infer_request()
    return _on_arrays(lambda arrays: request.infer(arrays, share_inputs=True, share_outputs=True), buffers)


PEERS = {
    "eager": Peer(("cpu", "cuda"), _eager),
    "eager-graph": Peer(("cuda",), _eager, in_graph=True),
    "inductor": Peer(("cpu", "cuda"), _inductor, in_graph=True, slow=True),
    "tensorrt": Peer(("cuda",), _tensorrt, in_graph=True, slow=True, needs="torch_tensorrt"),
    "torchscript": Peer(("cpu",), _torchscript, slow=True),
    "onnxruntime": Peer(("cpu",), _onnxruntime, slow=True, needs="onnxscript"),
    "openvino": Peer(("cpu",), _openvino, slow=True, needs="openvino"),
}
