"""Checks ONNX files, and runs them under ONNX Runtime."""

import collections

import pytest
import torch

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

# All that the export may use. The operator table of TensorRT 10.0's parser marks each as supported.
TENSORRT_OPERATORS = {
    *("Abs", "Acos", "Acosh", "Add", "And", "Asin", "Asinh", "Atan", "Atanh", "AveragePool", "Cast", "Ceil", "Clip"),
    *("Concat", "Conv", "Cos", "Cosh", "CumSum", "DequantizeLinear", "Div", "Equal", "Erf", "Exp", "Expand", "Floor"),
    *("Gather", "GatherElements", "Gelu", "Gemm", "GlobalAveragePool", "Identity", "If", "InstanceNormalization"),
    *("LayerNormalization", "LeakyRelu", "Less", "LessOrEqual", "Log", "LogSoftmax", "MatMul", "Max", "MaxPool", "Min"),
    *("Mod", "Mul", "Neg", "Not", "Or", "Pad", "Pow", "QuantizeLinear", "Range", "Reciprocal", "ReduceMax"),
    *("ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum", "Relu", "Reshape", "Resize", "Round", "Scan"),
    *("ScatterElements", "Shape", "Sigmoid", "Sin", "Sinh", "Slice", "Softmax", "Sqrt", "Sub", "Tan", "Tanh", "TopK"),
    *("Transpose", "Where", "Xor"),
}
BF16, FLOAT = onnx.TensorProto.BFLOAT16, onnx.TensorProto.FLOAT


def _graphs(graph):
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute if attribute.HasField("g")):
        yield from _graphs(attribute.g)


def _widen_bfloat16(model):
    """ONNX Runtime's CPU has almost no bfloat16 kernels. A cast to bfloat16 still rounds."""
    for graph in list(_graphs(model.graph)):
        for port in (*graph.input, *graph.output):
            if port.type.tensor_type.elem_type == BF16:
                port.type.tensor_type.elem_type = FLOAT
        for tensor in graph.initializer:
            if tensor.data_type == BF16:
                values = onnx.numpy_helper.to_array(tensor).astype("float32")
                tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
        for place, node in reversed(list(enumerate(graph.node))):
            if node.op_type == "Cast" and node.attribute[0].i == BF16:
                graph.node.insert(place + 1, onnx.helper.make_node("Cast", [f"{node.name} 16"], node.output, to=FLOAT))
                node.output[0] = f"{node.name} 16"


class OnnxFile:
    """Called with the flat inputs, it gives the flat outputs."""

    def __init__(self, path):
        onnx.checker.check_model(path, full_check=True)
        model = onnx.load(path, load_external_data=False)
        self.operators = collections.Counter(node.op_type for graph in _graphs(model.graph) for node in graph.node)
        assert self.operators.keys() <= TENSORRT_OPERATORS
        self.metadata = {entry.key: entry.value for entry in model.metadata_props}
        self.inputs, self.outputs = ([port.name for port in ports] for ports in (model.graph.input, model.graph.output))
        self.shapes = {
            port.name: [size.dim_param or size.dim_value for size in port.type.tensor_type.shape.dim]
            for port in (*model.graph.input, *model.graph.output)
        }
        self._makers = {node.output[0]: (node.op_type, node.input[0]) for node in model.graph.node}
        self._narrow = [port.type.tensor_type.elem_type == BF16 for port in model.graph.output]
        original = model.SerializeToString()
        _widen_bfloat16(model)
        widened = model.SerializeToString()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        # What is tested is the file, and not what the runtime would rewrite it to.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        source = str(path) if widened == original else widened
        self._session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])

    def made_by(self, name):
        """The operators that lead to a value, by way of their first inputs."""
        operator, source = self._makers.get(name, ("", None))
        return f"{self.made_by(source)} {operator}".strip() if source else ""

    def __call__(self, *tensors):
        arrays = [(t.float() if t.dtype == torch.bfloat16 else t).detach().contiguous().numpy() for t in tensors]
        results = map(torch.from_numpy, self._session.run(None, dict(zip(self.inputs, arrays, strict=True))))
        return [t.bfloat16() if narrow else t for t, narrow in zip(results, self._narrow, strict=True)]
