"""Checks ONNX files, and runs them under ONNX Runtime."""

import collections

import pytest
import torch

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

# All that the export may use, with the types that the operator table of TensorRT 10.0's parser lists for each.
_FLOATS = {"FLOAT", "FLOAT16", "BFLOAT16"}
_NUMBERS = _FLOATS | {"INT32", "INT64"}
TENSORRT_OPERATORS = {
    name: types
    for types, names in [
        (_FLOATS, "Acos Acosh Asin Asinh Atan Atanh AveragePool Ceil Clip Conv Cos Cosh CumSum Erf Exp Floor Gelu"),
        (_FLOATS, "Gemm GlobalAveragePool InstanceNormalization LayerNormalization LeakyRelu Log LogSoftmax MatMul"),
        (_FLOATS, "MaxPool Pow QuantizeLinear Reciprocal Resize Round Scan Sigmoid Sin Sinh Softmax Sqrt Tan Tanh"),
        (_NUMBERS, "Abs Add Div Equal Less LessOrEqual Max Min Mod Mul Neg Pad Range ReduceMax ReduceMean ReduceMin"),
        (_NUMBERS, "ReduceProd ReduceSum Relu ScatterElements Sub TopK"),
        (_NUMBERS | {"BOOL"}, "Concat Expand Gather GatherElements Identity If Reshape Shape Slice Transpose Where"),
        (_NUMBERS | {"BOOL", "UINT8"}, "Cast"),
        ({"BOOL"}, "And Not Or Xor"),
        ({"INT8", "FLOAT8E4M3FN"}, "DequantizeLinear"),
    ]
    for name in names.split()
}
BF16, FLOAT = onnx.TensorProto.BFLOAT16, onnx.TensorProto.FLOAT


def _graphs(graph):
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute if attribute.HasField("g")):
        yield from _graphs(attribute.g)


def _assert_tensorrt_takes(model):
    graphs = list(_graphs(onnx.shape_inference.infer_shapes(model).graph))
    values = {v.name: v.type.tensor_type for graph in graphs for v in (*graph.input, *graph.value_info, *graph.output)}
    codes = {name: value.elem_type for name, value in values.items()}
    codes |= {weight.name: weight.data_type for weight in model.graph.initializer}
    types = {name: onnx.TensorProto.DataType.Name(code) for name, code in codes.items()}
    ports = {port.name for port in (*model.graph.input, *model.graph.output)}
    assert {name for name, dtype in types.items() if dtype == "UINT8"} <= ports
    for node in (node for graph in graphs for node in graph.node):
        dtype = types[node.output[0] if node.op_type in ("If", "Where") else node.input[0]]
        assert dtype in TENSORRT_OPERATORS[node.op_type], f"{node.op_type} of {dtype}"
        if node.op_type == "TopK" and node.input[0] in values:
            assert onnx.helper.get_node_attr_value(node, "axis") >= len(values[node.input[0]].shape.dim) - 4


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
        _assert_tensorrt_takes(model)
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
