"""Runs a model in the steps that the core's partitioner chose: some in engines, and the rest in PyTorch."""

import copy
import io
import json
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, cast

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from cupola import _capture, _check_lowered, _eager, _host_inputs, _module, _native, _pickling, _settings, _weights
from cupola._errors import UnsupportedError
from cupola._job import Job
from cupola._progress import Progress

Report = dict[str, Any]  # as cupola/partition.h describes it


def build(job: Job, progress: Progress, metadata: bytes = b"", is_fragment: bool = False) -> _native.Engine:
    """One engine where the model compiles whole, and otherwise something that is used in the same way."""
    native = job.native()
    report = json.loads(progress.run(lambda: native.partition(is_fragment)))

    data = job.data.for_steps(job.program, job.examples, report["steps"], job.settings) if report["steps"] else []

    def engine(step: int) -> _native.Engine:
        if step >= 0:
            data[step].give_to(job.settings)
        return progress.run(lambda: native.compile(metadata, progress.report, step))

    if not report["steps"]:
        return engine(-1)
    engines = {index: engine(index) for index, step in enumerate(report["steps"]) if step["kind"] != "pytorch"}
    return cast(_native.Engine, Stitched(job, report, engines))


def dry_run(job: Job, is_fragment: bool = False) -> str:
    """What `build` would compile, and what it would leave to PyTorch, where and why."""
    native = job.native()
    report = json.loads(native.inspect())
    partition = json.loads(native.partition(True)) if is_fragment else report["partition"]
    return describe(report, partition)


def describe(report: Report, partition: Report) -> str:
    """Of what the core says of a program and of its partition."""
    lines = [f"{count:6} {name}" for name, count in report["operators"].items()]
    lines.append(partition["summary"].partition("\n")[0] or "Every operator is compiled.")
    for node in partition["left"]:
        place = f" in module '{node['module']}'" if node["module"] else ""
        lines.append(f"  {node['op']}{place}: {node['reason']}")
    return "\n".join(["The model's operators:", *lines])


class Stitched:
    """Has the methods of an engine."""

    metadata = b""
    methods = ()
    _refitting = threading.Lock()

    def __init__(self, job: Job, report: Report, engines: dict[int, _native.Engine]) -> None:
        self._report, self._disables_tf32 = report, _settings.get(job.settings, "disable_tf32")
        stitcher = _Stitcher(job.program, report, engines, job.examples.device)
        self._on_host = _host_inputs.of(job.program)
        self._orders = [stitcher.input_orders.get(port["name"]) for port in engines[0].inputs]
        self._attach(engines, stitcher.module)

        self.inputs = [port | {"written": port["name"] in report["written"]} for port in self._check.inputs]
        self.written_inputs = [index for index, port in enumerate(self.inputs) if port["written"]]
        self.has_engines = len(engines) > 1
        self.keeps_state = len(report["written"]) > len(self.written_inputs)
        in_pytorch = any(step["kind"] == "pytorch" for step in report["steps"])
        self.only_computes = not (report["written"] or in_pytorch or any(e.is_random for e in engines.values()))
        self.outputs = [{"dtype": value.dtype} for value in stitcher.results if isinstance(value, torch.Tensor)]
        self._last_shapes: list[torch.Size] | None = None

        weights = _capture.weights_of(job.program)
        self._first_weights = _own_copies([weights[spec.target] for spec in stitcher.weights], stitcher.place)
        self._changing = [s.kind != InputKind.PARAMETER or s.arg.name in report["written"] for s in stitcher.weights]
        self._names = [spec.target for spec in stitcher.weights]
        self._outline = _weights.Outline(weights)
        self.weights = self._outline.types
        self.reset_state()

    def _attach(self, engines: dict[int, _native.Engine], module: fx.GraphModule) -> None:
        """Sets what a pickle cannot hold as it is."""
        self._engines, self._check, self._module = engines, engines[0], module
        self.device, self.backend, self.check_shapes = self._check.device, self._check.backend, self._check.check_shapes
        self._kinds = [
            (port["dtype"], torch.device("cpu") if index in self._on_host else self.device)
            for index, port in enumerate(self._check.inputs)
        ]
        self._ordered = [(index, order) for index, order in enumerate(self._orders) if order is not None]
        self._forward = module.forward
        if self.device.type == "cuda" and self._disables_tf32:
            self._forward = _eager.without_tf32()(self._forward)

    def pack(self) -> _pickling.Packed:
        return _PackedStitched(self)

    def run(self, tensors: tuple[torch.Tensor, ...]) -> list[Any]:
        if [(getattr(t, "dtype", None), getattr(t, "device", None)) for t in tensors] != self._kinds:
            self._check.run(_host_inputs.moved(tensors, self._on_host, self.device))  # for its message
        shapes = [tensor.shape for tensor in tensors]
        if shapes != self._last_shapes:
            self.check_shapes(shapes)
            self._last_shapes = shapes
        return self.run_unchecked(tensors)

    def run_unchecked(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        # The export has its own autocast regions, and the caller's must not add to them.
        with torch.no_grad(), torch._C._DisableAutocast():
            laid_out = list(tensors)
            for index, order in self._ordered:
                laid_out[index] = _laid_out(tensors[index], order)
            own = vars(self)  # a refit replaces it whole
            results: list[Any] = own["_forward"](own["_weights"], laid_out)
            for index, _ in self._ordered:
                if laid_out[index] is not tensors[index] and laid_out[index]._version > 1:
                    tensors[index].copy_(laid_out[index])
        return results

    def synchronize(self) -> None:
        for engine in self._engines.values():
            engine.synchronize()

    def reset_state(self) -> None:
        pairs = list(zip(self._first_weights, self._changing, strict=True))
        copies = iter(_own_copies([weight for weight, changes in pairs if changes], lambda device: device))
        self._weights = [next(copies) if changes else weight for weight, changes in pairs]

    def new_sequence(self) -> NoReturn:
        raise UnsupportedError("a partly compiled model has one sequence: copy.deepcopy makes another module")

    def method(self, name: str) -> NoReturn:
        raise UnsupportedError("a partly compiled model has no methods: call it")

    def _require_ranges_to_hold(self, tensors: dict[str, torch.Tensor]) -> None:
        """An engine guards its calibrated ranges from its own weights, but not from those of the steps before it."""
        last = max((step for step, engine in self._engines.items() if _check_lowered.is_calibrated(engine)), default=0)
        if not last:
            return
        earlier = [engine.weights for step, engine in self._engines.items() if step < last]
        for name in tensors:
            if name in self._names or any(weights.get(name) is not None for weights in earlier):
                raise UnsupportedError(
                    f"a new '{name}' may change the input of an engine whose ranges were calibrated with the old "
                    "weights: compile the model again, with its calibration data"
                )

    def refit_copy(self, tensors: dict[str, torch.Tensor]) -> "Stitched":
        tensors = self._outline.checked(tensors)
        self._require_ranges_to_hold(tensors)
        other, engines = copy.copy(self), {}
        for step, engine in self._engines.items():
            own = {name: tensors[name] for name in engine.weights if name in tensors}
            engines[step] = engine.refit_copy(own) if own else engine
        graph = _pickling.PackedGraph(self._module)
        other._attach(engines, graph.unpack(lambda step: _engine_call(engines, step), lambda device: device))
        other._first_weights = _own_copies(self._first_weights, lambda device: device)
        for name, weight in zip(self._names, other._first_weights, strict=True):
            if name in tensors:
                weight.copy_(tensors[name])
        other.reset_state()
        self._check.synchronize()  # for the copies, as calls may come on any stream
        return other

    def refit(self, tensors: dict[str, torch.Tensor]) -> None:
        with self._refitting:
            other, named, old = self.refit_copy(tensors), self._outline.checked(tensors), vars(self)
            for index, name in enumerate(self._names):
                if self._changing[index] and name not in named:
                    other._weights[index] = self._weights[index]
            self.synchronize()
            self.__dict__ = vars(other)
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)  # other streams may still be reading the old weights
            del old

    def inspect(self) -> str:
        return self._report_with(lambda engine: engine.inspect())

    def profile(self, tensors: tuple[torch.Tensor, ...]) -> str:
        if tensors and [list(tensor.shape) for tensor in tensors] != [port["opt_shape"] for port in self.inputs]:
            raise UnsupportedError("a partly compiled model is profiled at its tuned sizes only: pass no arguments")
        return self._report_with(lambda engine: engine.profile(()))

    def _report_with(self, describe: Callable[[_native.Engine], str]) -> str:
        engines = [json.loads(describe(engine)) for index, engine in self._engines.items() if index > 0]
        heading = {"kind": "partition", "backend": self.backend, "device": str(self.device), "engines": engines}
        return json.dumps(heading | self._report)

    def save(self, path: str) -> NoReturn:
        self.serialize()

    def serialize(self) -> NoReturn:
        raise UnsupportedError(
            "this model is only partly compiled, and an engine file cannot hold what PyTorch runs; a path that does "
            "not end in .cupola can. " + self._report["summary"]
        )


class _PackedStitched:
    def __init__(self, source: Stitched) -> None:
        self._fields = dict(vars(source))
        for name in ("_engines", "_check", "_module", "check_shapes", "_forward", "_first_weights", "_weights"):
            del self._fields[name]
        self._engines = {step: _pickling.pack(engine) for step, engine in source._engines.items()}
        self._graph = _pickling.PackedGraph(source._module)
        # Unlike pickle, this keeps views of one storage so, and can load onto another device.
        torch.save([source._first_weights, source._weights], weights := io.BytesIO())
        self._weights = weights.getvalue()

    def unpack(self, device: torch.device) -> _native.Engine:
        result, left = Stitched.__new__(Stitched), self._fields["device"]
        vars(result).update(self._fields)
        engines = {step: packed.unpack(device) for step, packed in self._engines.items()}
        module = self._graph.unpack(lambda step: _engine_call(engines, step), lambda d: device if d == left else d)
        result._attach(engines, module)
        with torch.inference_mode(False):
            weights = torch.load(io.BytesIO(self._weights), {str(left): str(device)}, weights_only=True)
        result._first_weights, result._weights = weights
        return cast(_native.Engine, result)


def _engine_call(engines: dict[int, _native.Engine], step: int) -> Callable[..., list[torch.Tensor]]:
    run = _module.runner(engines[step])

    def run_engine(*tensors: torch.Tensor) -> list[torch.Tensor]:
        return run(tensors)

    vars(run_engine)["engine_step"] = step  # for pickling and saving
    return run_engine


def _own_copies(tensors: list[torch.Tensor], place: Callable[[torch.device], torch.device]) -> list[torch.Tensor]:
    """Views of one storage stay so."""
    storages: dict[int, torch.UntypedStorage] = {}
    copies = []
    with torch.inference_mode(False):
        for tensor in tensors:
            device = place(tensor.device)
            if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
                copies.append(tensor.detach().to(device, copy=True))
                continue
            storage = tensor.untyped_storage()
            if storage._cdata not in storages:
                storages[storage._cdata] = torch.UntypedStorage(storage.nbytes(), device=device).copy_(storage)
            empty = torch.empty(0, dtype=tensor.dtype, device=device)
            copies.append(empty.set_(storages[storage._cdata], tensor.storage_offset(), tensor.shape, tensor.stride()))
    return copies


def _laid_out(tensor: torch.Tensor, order: list[int]) -> torch.Tensor:
    """The export's views hold only for the layout that it saw. A copy has been written once."""
    if (tensor.permute(order) if order else tensor).is_contiguous():
        return tensor
    with torch.inference_mode(False), torch.no_grad():
        order = order or list(range(tensor.dim()))
        return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _dense_order(traced: torch.Tensor) -> list[int] | None:
    """The axes in memory, outermost first: [] for row-major, and None where it is not dense."""
    sizes, strides = (list(map(_capture.size_hint, ns)) for ns in (traced.shape, traced.stride()))
    example = torch.empty_strided(sizes, strides, device="meta")
    order = sorted(range(len(sizes)), key=lambda axis: -strides[axis])
    return [] if example.is_contiguous() else order if example.permute(order).is_contiguous() else None


def _method_for(node: fx.Node) -> str | None:
    """x.mul(2) costs half of what torch.ops.aten.mul.Tensor(x, 2) does. For simple pointwise calls they are one."""
    target = node.target
    if not isinstance(target, torch._ops.OpOverload) or target.namespace != "aten" or node.kwargs or len(node.args) > 2:
        return None
    if torch.Tag.pointwise not in target.tags or not hasattr(torch._C.TensorBase, target._opname):
        return None
    return target._opname if isinstance(getattr(node.args[0], "meta", {}).get("val"), torch.Tensor) else None


class _Stitcher:
    """Writes a graph that takes a list of weights and a list of inputs, and gives a list of results."""

    def __init__(
        self, program: ExportedProgram, report: Report, engines: dict[int, _native.Engine], home: torch.device
    ) -> None:
        self._aliases, self._home, self._device = report["aliases"], home, engines[0].device
        self._nodes = {node.name: node for node in program.graph.nodes}
        self._specs = {spec.arg.name: spec for spec in program.graph_signature.input_specs}
        self._graph = fx.Graph()
        self._values: dict[str, Any] = {}
        self._weight_list, inputs = self._graph.placeholder("weights"), self._graph.placeholder("inputs")
        self.weights: list[Any] = []
        self.input_orders: dict[str, list[int] | None] = {}  # of those that PyTorch's operators see
        for index, name in enumerate(report["steps"][0]["inputs"]):
            self._values[name] = self._graph.call_function(operator.getitem, (inputs, index))

        for index, step in enumerate(report["steps"]):
            if step["kind"] == "engine":
                self._call(_engine_call(engines, index), step)
            for name in step.get("nodes", ()):
                self._copy(self._nodes[name])
        self._finish(program)
        root = {
            node.target: operator.attrgetter(node.target)(program.graph_module)
            for node in self._graph.find_nodes(op="get_attr")
        }
        self.module = fx.GraphModule(root, self._graph)

    def place(self, device: torch.device) -> torch.device:
        """The engines' device stands in for the one that the model was exported on."""
        is_home = device.type == self._home.type and device.index in (None, self._home.index)
        return self._device if is_home else device

    def _value(self, name: str) -> Any:
        name = self._aliases.get(name, name)
        if name not in self._values:
            spec = self._specs.get(name)
            if spec is None:
                self._values[name] = self._graph.node_copy(self._nodes[name])  # a subgraph
            elif isinstance(spec.arg, ConstantArgument):
                self._values[name] = spec.arg.value
            else:
                self._values[name] = self._graph.call_function(operator.getitem, (self._weight_list, len(self.weights)))
                self.weights.append(spec)
        return self._values[name]

    def _operand(self, node: fx.Node) -> Any:
        name = self._aliases.get(node.name, node.name)
        traced = self._nodes[name].meta.get("val")
        if name in self._specs and self._specs[name].kind == InputKind.USER_INPUT and isinstance(traced, torch.Tensor):
            self.input_orders[name] = _dense_order(traced)
        return self._value(name)

    def _copy(self, node: fx.Node) -> None:
        copied = self._values[node.name] = self._graph.node_copy(node, self._operand)
        copied.meta = {}
        if (method := _method_for(node)) is not None:
            copied.op, copied.target = "call_method", method
        copied.args, copied.kwargs = fx.node.map_aggregate(
            (copied.args, copied.kwargs), lambda a: self.place(a) if isinstance(a, torch.device) else a
        )
        self._take_parts(node)

    def _take_parts(self, node: fx.Node) -> None:
        """The core counts the parts of a tuple as results of its node."""
        whole = self._values[node.name]
        for user in node.users:
            if user.target is operator.getitem:
                self._values[user.name] = self._graph.call_function(operator.getitem, (whole, user.args[1]))
                self._take_parts(user)

    def _device_of(self, name: str) -> torch.device:
        return self.place(self._nodes[name].meta["val"].device)

    def _move(self, value: fx.Node, source: torch.device, target: torch.device) -> fx.Node:
        return value if source == target else self._graph.call_method("to", (value, target))

    def _call(self, run_engine: Callable[..., list[torch.Tensor]], step: Report) -> None:
        inputs = [self._move(self._value(name), self._device_of(name), self._device) for name in step["inputs"]]
        results = self._graph.call_function(run_engine, tuple(inputs))
        for index, output in enumerate(step["outputs"]):
            name, order = output["name"], output["order"]
            value = self._graph.call_function(operator.getitem, (results, index))
            if order != sorted(order):
                value = self._graph.call_method("permute", (value, [order.index(axis) for axis in range(len(order))]))
            self._values[name] = self._move(value, self._device, self._device_of(name))

    def _finish(self, program: ExportedProgram) -> None:
        by_target = {spec.target or name: name for name, spec in self._specs.items()}
        results, writes = [], []
        for spec, node in zip(program.graph_signature.output_specs, program.graph.output_node().args[0], strict=True):
            if spec.kind != OutputKind.USER_OUTPUT:
                # All are read before any is written, since one's new value may be another's old one.
                writes.append((by_target[spec.target], self._graph.call_method("clone", (self._operand(node),))))
            elif not isinstance(spec.arg, ConstantArgument):
                results.append(node)
        values = list(map(self._operand, results))
        for target, value in writes:
            self._graph.call_method("copy_", (self._value(target), value))
        self._graph.output(values)
        self.results = [node.meta.get("val") for node in results]
