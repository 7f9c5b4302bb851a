"""Compiles the graphs that torch.compile captures. Each is a fragment of a model that goes on in PyTorch."""

import dataclasses
import functools
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, cast

import torch
from torch import fx

from cupola import _capture, _check, _fallback, _floats, _folded, _native, _settings, logging
from cupola._errors import InvalidArgumentError, UnsupportedError
from cupola._job import Job
from cupola._progress import Progress

# For one graph: each set of conditions on its sizes needs its own engines.
_MOST_VARIANTS = 8


class _NoBackward(torch.autograd.Function):
    """Without it, backward() would skip the engine in silence and give gradients that look right."""

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        return result.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> NoReturn:
        raise UnsupportedError("Cupola runs inference only: a model that it compiled has no gradients")


class _Traceable(torch.nn.Module):
    """The graph as a module of tensors alone. `arguments` makes the graph's own arguments from them."""

    def __init__(self, graph: fx.GraphModule, arguments: Callable[..., list[Any]], frozen: Sequence[Any]) -> None:
        super().__init__()
        self._call = lambda *args: _floats.Interpreter(graph, garbage_collect_values=True).run(*args)
        self._arguments, self._count = arguments, len(frozen)
        for index, tensor in enumerate(frozen):
            self.register_buffer(f"weight_{index}", tensor.detach())
        self.eval()

    def forward(self, *tensors: torch.Tensor) -> Any:
        frozen = [getattr(self, f"weight_{index}") for index in range(self._count)]
        # So that each traced operator keeps the module that it came from.
        with fx.traceback.preserve_node_meta():
            return self._call(*self._arguments(tensors, frozen))


@dataclasses.dataclass(frozen=True)
class _Variant:
    constants: list[Any]
    steps: _fallback.Stitched | None  # None where all of it stays in PyTorch
    build_result: Callable[[list[Any]], Any] = tuple
    fixed: dict[int, str] = dataclasses.field(default_factory=dict)  # the floats that it is compiled for, by position
    varying: Sequence[int] = ()  # the positions of the others, which are its last inputs


class _Call(NamedTuple):
    args: Sequence[Any]
    tensors: list[torch.Tensor]
    constants: list[Any]
    floats: dict[int, str]

    def inputs(self, varying: Sequence[int]) -> list[torch.Tensor]:
        return self.tensors + [self.args[index] for index in varying] if varying else self.tensors


def function_for(graph: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any]) -> Callable[..., Any]:
    """What runs in the graph's place."""
    _floats.fix_settings(graph, examples)
    _floats.keep_unchanged(graph)
    _name_modules(graph)
    if options.get("immutable_weights") is True:
        held = [i for i in _folded.held_weights(graph, examples) if not examples[i].is_inference()]
        return Fragment(graph, examples, options, held).__call__
    plain, followed = Fragment(graph, examples, options, []), _folded.worth_following(graph, examples)
    if not followed:
        return plain.__call__
    return _Following(Fragment(graph, examples, options, followed), plain, examples[followed[0]].device).__call__


class _Following:
    """Runs the fragment with folded weights for as long as that pays, and the plain one where it cannot."""

    def __init__(self, folded: "Fragment", plain: "Fragment", device: torch.device) -> None:
        self._folded: Fragment | None = folded
        self._plain, self._gpu = plain, device.index if device.type == "cuda" else None

    def __call__(self, *args: Any) -> Any:
        folded = self._folded
        if folded is None:
            return self._plain(*args)
        if self._gpu is not None and not folded.is_left_to_pytorch and torch._C._cuda_getCurrentRawStream(self._gpu):
            # A CUDA graph must read the weights at each replay, and nothing can be compiled while it is captured.
            # PyTorch has users warm up on a side stream first.
            is_capturing, is_warm = torch.cuda.is_current_stream_capturing(), self._plain.is_built_for(args)
            if is_capturing and not is_warm:
                advice = "warm up on a side stream, or set immutable_weights"
                logging.log(logging.Level.Warning, f"your CUDA graph captures PyTorch's kernels: {advice}")
                return folded.graph(*args)
            if is_capturing or not is_warm:
                return self._plain(*args)
        try:
            return folded(*args)
        except _folded.NotWorthFoldingError:
            self._folded = None
            return self._plain(*args)


class Fragment:
    """Builds engines at the first call, when there are real tensors to check them with."""

    def __init__(
        self, graph: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any], frozen: list[int]
    ) -> None:
        """The arguments at the positions `frozen` are folded into the engines."""
        self.graph, self._options, self._frozen = graph, dict(options), frozen
        self._is_promised = options.get("immutable_weights") is True
        if options.get("calibrator") is not None or options.get("autocast_calibration_dataloader") is not None:
            raise UnsupportedError("torch.compile takes no calibrator, since it compiles fragments: use cupola.compile")
        self._settings = _settings.make(options)
        self._lock = threading.Lock()
        self._variants: list[_Variant] = []
        self.is_left_to_pytorch = False
        self._by_weights = _folded.ByWeights(not self._is_promised, _refitted)

        nodes = graph.graph.find_nodes(op="placeholder")
        traced = [node.meta.get("example_value", example) for node, example in zip(nodes, examples, strict=True)]
        self._floats = [i for i in _floats.positions(graph, examples) if i not in frozen]
        self._tensors = [
            i for i, x in enumerate(traced) if isinstance(x, torch.Tensor) and i not in frozen + self._floats
        ]
        self._dynamic = [
            [a for a, size in enumerate(traced[i].shape) if not isinstance(size, int)] for i in self._tensors
        ]
        # An int that is the size of a tensor is read from it. Any other is passed as the size of an empty one.
        axes = {
            str(traced[index].shape[axis]): (position, axis)
            for position, index in enumerate(self._tensors)
            for axis in self._dynamic[position]
        }
        ints = [i for i, x in enumerate(traced) if isinstance(x, torch.SymInt)]
        self._sizes = {i: axes[str(traced[i])] for i in ints if str(traced[i]) in axes}
        self._ints = [i for i in ints if i not in self._sizes and nodes[i].users]
        self._others = [i for i, x in enumerate(traced) if not isinstance(x, torch.Tensor | torch.SymInt)]
        self._is_static = not any(self._dynamic) and not self._ints

        results = graph.graph.output_node().args[0]
        values = [getattr(node, "meta", {}).get("example_value") for node in cast(Sequence[Any], results)]
        self._differentiable = [i for i, value in enumerate(values) if getattr(value, "requires_grad", False)]

    def __call__(self, *args: Any) -> Any:
        if self.is_left_to_pytorch:
            return self.graph(*args)
        call, frozen = self._call_of(args), [args[i] for i in self._frozen]
        variants, results = self._variants, None
        if frozen:
            variants, results = self._by_weights.variants_for(frozen, functools.partial(self._run_if_harmless, call))
        if results is None:
            variant = self._find(variants, call) or self._add(variants, call)
            tensors = call.inputs(variant.varying)
            if variant.steps is None or _writes_shared_memory(variant.steps, tensors + frozen):
                return self.graph(*args)
            results = variant.build_result(variant.steps.run_unchecked(tensors))
        marks = self._differentiable
        source = next((x for x in args if getattr(x, "requires_grad", False)), None) if marks else None
        if source is None:
            return results
        return tuple(_NoBackward.apply(x, source) if i in marks else x for i, x in enumerate(results))

    def is_built_for(self, args: Sequence[Any]) -> bool:
        """Whether the call would compile nothing, where no weights are folded."""
        return self._find(self._variants, self._call_of(args)) is not None

    def _call_of(self, args: Sequence[Any]) -> _Call:
        tensors = [args[i] for i in self._tensors]
        constants = [args[i] for i in self._others]
        for index in self._ints:
            constants.append(min(args[index], 0))
            device = tensors[0].device if tensors else None
            tensors.append(torch.empty((max(args[index], 0), 0), device=device))
        # As text, so that the two zeros differ and a NaN equals itself.
        return _Call(args, tensors, constants, {index: args[index].item().hex() for index in self._floats})

    def _run_if_harmless(self, call: _Call, variants: list[_Variant]) -> Any:
        """None, unless a run with stale weights would leave no trace."""
        variant = self._find(variants, call)
        if variant is None or variant.steps is None or not variant.steps.only_computes:
            return None
        return variant.build_result(variant.steps.run_unchecked(call.inputs(variant.varying)))

    def _find(self, variants: list[_Variant], call: _Call) -> _Variant | None:
        for variant in variants:
            if variant.steps is None:
                return variant
            is_alike = variant.constants == call.constants and variant.fixed.items() <= call.floats.items()
            if is_alike and (self._is_static or _accepts(variant.steps, call.inputs(variant.varying))):
                return variant
        return None

    def _add(self, variants: list[_Variant], call: _Call) -> _Variant:
        with self._lock:
            variant = self._find(variants, call)
            if variant is not None:
                return variant
            if self._frozen and not self._is_promised:
                _folded.require_room([call.args[index] for index in self._frozen])
            try:
                if len(variants) == _MOST_VARIANTS:
                    raise UnsupportedError(f"its sizes or numbers have already needed {_MOST_VARIANTS} compilations")
                # Most floats never change, and serve best as constants. One that has changed will do so again.
                changes = ([i for i, text in call.floats.items() if each.fixed.get(i) != text] for each in variants)
                variant = self._compile(call, min(changes, key=len, default=[]))
            except UnsupportedError as error:
                if _settings.get(self._settings, "require_full_compilation"):
                    raise
                logging.log(logging.Level.Warning, f"PyTorch runs one of torch.compile's graphs: {error}")
                variant = _Variant(call.constants, None)
            variants.append(variant)
            self.is_left_to_pytorch = variants[0].steps is None
            return variant

    def _compile(self, call: _Call, varying: list[int]) -> _Variant:
        def arguments(given: Sequence[torch.Tensor], frozen: Sequence[torch.Tensor]) -> list[Any]:
            values: dict[int, Any] = dict(zip(self._frozen + self._tensors, [*frozen, *given], strict=False))
            values |= {index: given[position].shape[axis] for index, (position, axis) in self._sizes.items()}
            carriers = dict(zip(self._ints + varying, given[len(self._tensors) :], strict=True))
            values |= {index: carriers[index].shape[0] for index in self._ints if plain[index] >= 0}
            values |= {index: _floats.Varying(carriers[index]) for index in varying}
            values |= {index: float.fromhex(text) for index, text in fixed.items()}
            return [values.get(index, value) for index, value in enumerate(plain)]

        def build(shapes: Any) -> _Variant:
            variant = self._build(model, call.inputs(varying), call.constants, shapes)
            return dataclasses.replace(variant, fixed=fixed, varying=varying)

        fixed = {index: text for index, text in call.floats.items() if index not in varying}
        plain: list[Any] = [None if isinstance(value, torch.Tensor) else value for value in call.args]
        model = _Traceable(self.graph, arguments, [call.args[index] for index in self._frozen])
        if not self._is_static:
            dynamic = self._dynamic + [[0]] * len(self._ints) + [[]] * len(varying)
            try:
                return build({"tensors": tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in dynamic)})
            except UnsupportedError as error:
                logging.log(logging.Level.Info, f"a graph is compiled for one set of sizes at a time: {error}")
        try:
            return build(None)
        except UnsupportedError as error:
            if not varying:
                raise
            logging.log(logging.Level.Info, f"a graph is compiled for one set of floats at a time: {error}")
        return self._compile(call, [])

    def _build(self, model: _Traceable, tensors: list[torch.Tensor], constants: list[Any], shapes: Any) -> _Variant:
        inputs: Any = (tuple(tensors), {})
        state = [*tensors, *model.buffers()]
        kind = next((tensor.device.type for tensor in state if not tensor.is_cpu), "cpu")
        with Progress() as progress:
            progress.report("exporting")
            program = _capture.export_call(model, (tuple(t.detach() for t in tensors), {}), shapes, kind)
            # Dynamo met the same conditions when it traced these operators, and checks them before each call.
            program._guards_code = []
            job = Job.of(program, inputs, self._options)
            if _settings.get(job.settings, "dryrun"):
                print(_fallback.dry_run(job, is_fragment=True))
                return _Variant(constants, None)
            steps = cast(_fallback.Stitched, _fallback.build(job, progress, is_fragment=True))
            if not steps.has_engines:
                return _Variant(constants, None)
            if steps.keeps_state and not self._is_promised:
                raise _folded.NotWorthFoldingError
            if steps.keeps_state:
                raise UnsupportedError("it writes to a weight, although immutable_weights is set")
            variant = _Variant(constants, steps, _result_builder(job))
            if _settings.get(job.settings, "check"):

                def ours(*given: torch.Tensor) -> Any:
                    return variant.build_result(steps.run_unchecked(given))

                _check.check_on(job, cast(_native.Engine, steps), ours, model.forward, inputs, progress)
        return variant


def _result_builder(job: Job) -> Callable[[list[Any]], Any]:
    """Puts the results that the export found to be constants among the others."""
    results = [spec.arg for spec in job.program.graph_signature.output_specs]
    fixed = {i: x.value for i, x in enumerate(results) if isinstance(x, torch.export.graph_signature.ConstantArgument)}

    def build(values: list[Any]) -> tuple[Any, ...]:
        rest = iter(values)
        return tuple(fixed[i] if i in fixed else next(rest) for i in range(len(results)))

    return build if fixed else tuple


def _refitted(variant: _Variant, weights: Sequence[torch.Tensor]) -> _Variant:
    if variant.steps is None:
        return variant
    named = {f"weight_{index}": weight for index, weight in enumerate(weights)}
    steps = variant.steps.refit_copy(_capture.readable({n: w for n, w in named.items() if n in variant.steps.weights}))
    return dataclasses.replace(variant, steps=steps)


def _accepts(steps: _fallback.Stitched, tensors: list[torch.Tensor]) -> bool:
    try:
        steps.check_shapes([tensor.shape for tensor in tensors])
    except InvalidArgumentError:
        return False
    return True


def _writes_shared_memory(steps: _fallback.Stitched, tensors: list[torch.Tensor]) -> bool:
    """Dynamo does not guard against arguments that are views of one another, and an engine takes them to be apart."""
    if not steps.written_inputs:
        return False
    storages = [tensor.untyped_storage()._cdata for tensor in tensors]
    return any(storages.count(storages[index]) > 1 for index in steps.written_inputs)


def _name_modules(graph: fx.GraphModule) -> None:
    """Dynamo calls a module L['self'].layers[0]; everywhere else it is layers.0."""

    def path(source: str) -> str:
        inside = re.sub(r"^[LG]\['[^']*'\]|\._modules", "", source)
        return re.sub(r"\['?([^\]']*)'?\]", r".\1", inside).lstrip(".")

    def kind(module: Any) -> str:
        return module if isinstance(module, str) else f"{module.__module__}.{module.__qualname__}"

    for node in graph.graph.nodes:
        stack = node.meta.get("nn_module_stack", {}).values()
        node.meta["nn_module_stack"] = {
            f"m{i}": (path(source), kind(module)) for i, (source, module) in enumerate(stack)
        }
