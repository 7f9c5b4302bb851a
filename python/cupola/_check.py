"""Checks a new engine against PyTorch, and finds where a wrong one first goes astray."""

import bisect
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from cupola import (
    _attributes,
    _calibration,
    _capture,
    _check_lowered,
    _eager,
    _host_inputs,
    _native,
    _settings,
    accuracy,
    logging,
)
from cupola._errors import AccuracyError, CupolaError, IndexOutOfRangeError, InvalidArgumentError, UnsupportedError
from cupola._examples import Examples
from cupola._job import Job
from cupola._module import CompiledModule
from cupola._progress import Progress
from cupola._specs import Input

Shapes = list[list[int]]
# An output with fewer elements is judged on several inputs, since eager's error on one may be small by luck.
_TINY = 64
_NEAR = 10  # times the bound, which rounding may explain
_USE_BUFFERS = "Keep state in a registered buffer: other attributes are fixed when the model is compiled."
_LOWERED = "Its precision was lowered: try a smaller accuracy_budget, or autocast_excluded_nodes."
_MADE_UP = (
    "The inputs were made up, and a model can be too sensitive to rounding on values that it never meets: give each "
    "Input a tensor_domain like the real data's, such as (1, 2) for a mask."
)


def _refusal(engine: _native.Engine, shapes: Shapes) -> str | None:
    try:
        engine.check_shapes(shapes)
    except InvalidArgumentError as error:
        return str(error)
    return None


def _shapes(job: Job, engine: _native.Engine) -> tuple[Shapes, Shapes, Shapes]:
    """The examples' shapes, and the smallest and largest that the engine takes."""
    best = [list(spec.opt_shape) for spec in job.examples.tensor_specs]
    ports = engine.inputs
    high = [
        [size if size >= 0 else opt for size, opt in zip(p["max_shape"], p["opt_shape"], strict=True)] for p in ports
    ]
    return best, [port["min_shape"] for port in ports], high


def check_range(job: Job, engine: _native.Engine) -> None:
    """Export may attach conditions to sizes. Raises where they rule out an end of a range that the user asked for."""
    best = [list(spec.opt_shape) for spec in job.examples.tensor_specs]
    engine.check_shapes(best)
    for end in ("min_shape", "max_shape"):
        asked = [list(getattr(spec, end)) if spec else shape for spec, shape in zip(job.declared(), best, strict=True)]
        reason = _refusal(engine, asked)
        if reason is None:
            continue
        raise UnsupportedError(
            f"the model's export does not cover the {end} {asked} ({reason}); "
            f"the nearest that it covers is {_nearest_covered(engine, asked, best)}"
            + (f". Exporting it again failed {job.branches.obstacle}" if job.branches.obstacle else "")
        )


def _nearest_covered(engine: _native.Engine, asked: Shapes, best: Shapes) -> Shapes:
    """Moves from `best` towards `asked`. Axes with the same two sizes move together, since they may be one size."""

    def shapes(sizes: dict[tuple[int, int], int]) -> Shapes:
        return [[sizes[ends] for ends in zip(*pair, strict=True)] for pair in zip(asked, best, strict=True)]

    sizes = {ends: ends[1] for pair in zip(asked, best, strict=True) for ends in zip(*pair, strict=True)}
    for ends in sizes:
        candidates = range(*ends, 1 if ends[0] < ends[1] else -1)
        covered = (size for size in candidates if _refusal(engine, shapes(sizes | {ends: size})) is None)
        sizes[ends] = next(covered, ends[1])
    return shapes(sizes)


class _WithInputs(torch.nn.Module):
    """Also returns the arguments, so that writes to them are checked."""

    def __init__(self, model: Callable[..., Any]) -> None:
        super().__init__()
        self.model = model

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return {"result": self.model(*args, **kwargs), "arguments": _eager.tensors_in((args, kwargs))}


class _SecondCall(_WithInputs):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        first_args, first_kwargs = _eager.copy_inputs((args, kwargs))
        self.model(*first_args, **first_kwargs)
        return self.model(*args, **kwargs)


class _InTurn(torch.nn.Module):
    """Calls each of a model's methods after each of the others."""

    def __init__(self, model: torch.nn.Module, method: Callable[[Any, str], Any]) -> None:
        super().__init__()
        self.model, self.method = model, method

    def forward(self, calls: dict[str, _eager.Inputs]) -> Any:
        results: dict[str, list[Any]] = {name: [] for name in calls}
        for name in [*calls, *calls][:-1]:
            args, kwargs = _eager.copy_inputs(calls[name])
            result = self.method(self.model, name)(*args, **kwargs)
            # Eager may return a buffer that the next call writes.
            results[name].append(pytree.tree_map_only(torch.Tensor, torch.clone, result))
        return results


def _call(function: Callable[..., Any], engine: _native.Engine, inputs: _eager.Inputs, home: torch.device) -> Any:
    """Runs the engine on copies of `inputs` and brings the result home. The engine's state is left as it began."""
    args, kwargs = _eager.copy_inputs(
        inputs, lambda t: t.to(engine.device if t.device.type == home.type else t.device, copy=True)
    )
    with torch.random.fork_rng([engine.device] if engine.device.type == "cuda" else []):
        result = function(*args, **kwargs)
    engine.synchronize()
    engine.reset_state()
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(home), result)


def _at_home(job: Job, result: Any) -> Any:
    """A model on a GPU may leave a result on the CPU."""
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(job.examples.device), result)


def _rough_baseline(job: Job, engine: _native.Engine, model: Any, inputs: _eager.Inputs) -> accuracy.Baseline:
    disabled = _settings.get(job.settings, "disable_tf32")
    with _eager.without_tf32() if disabled else contextlib.nullcontext():
        rough = accuracy.rough_baseline(model, inputs, ties=True)
        # torch.compile passes the weights as arguments.
        passed = [leaf for leaf in job.examples.leaves if isinstance(leaf, torch.nn.Parameter)]
        weights = [*_capture.weights_of(job.program).values(), *passed]
        floor = max(rough.floor, accuracy.floor_for(weights, engine.device))
    eager = _at_home(job, rough.eager)
    return dataclasses.replace(rough, eager=eager, precise=eager, floor=floor)


def _baseline(
    job: Job, engine: _native.Engine, model: Any, inputs: _eager.Inputs, rough: accuracy.Baseline | None = None
) -> accuracy.Baseline:
    expected = accuracy.completed(rough or _rough_baseline(job, engine, model, inputs), model, inputs)
    expected = dataclasses.replace(expected, precise=_at_home(job, expected.precise))
    reports = _lowered(job, engine)
    return _check_lowered.loosened(expected, reports, model, inputs) if reports else expected


def _lowered(job: Job, engine: _native.Engine) -> list[dict[str, Any]]:
    may_be = job.data.is_calibration or _calibration.lowers_precision(job.settings)
    return _check_lowered.reports_of(engine) if may_be else []


def check_results(job: Job, compiled: CompiledModule, progress: Progress) -> None:
    engine = compiled._engine
    model: Callable[..., Any] = job.program.module() if job.model is None else job.model
    corners: Sequence[Shapes] = [*_shapes(job, engine), *(shapes for shapes, _ in job.branches.exports)]
    given, reports = job, _lowered(job, engine)
    if job.data.is_calibration:
        job = dataclasses.replace(job, examples=job.data.as_examples(job.examples, 0))
    if job.model is not None:
        try:
            _check_attributes(job.model, {"forward": job.examples.at(corners[0])})
        except RuntimeError:
            _require_model_to_take(job, model, job.examples.at(corners[0]))
            raise
    if _check_lowered.needs_real_data(reports):
        _warn_unless_calibrated_for_examples(given, compiled, model)
        if not job.data.is_calibration:
            return  # the cache holds the error that was measured
    if _check_lowered.is_quantised(reports):
        corners = corners[:1]  # the budget says nothing of data that is cut or repeated to other sizes
    for index, shapes in enumerate(corners):
        if shapes in corners[:index] or _refusal(engine, shapes) is not None:
            continue
        try:
            check_on(job, engine, compiled, model, job.examples.at(shapes), progress, twice=index == 0)
        except CupolaError:
            raise
        except (RuntimeError, AssertionError, IndexError):
            # An export's own range may reach sizes at which the model itself fails.
            if index == 0 or any(job.declared()):
                _require_model_to_take(job, model, job.examples.at(shapes))
                raise


def _warn_unless_calibrated_for_examples(job: Job, compiled: CompiledModule, model: Callable[..., Any]) -> None:
    """The budget is measured on the calibration data alone. This is no error, since examples are often made up."""
    engine, examples = compiled._engine, job.examples
    # In a partly compiled model PyTorch would meet them first, and a bad index there ends all work on the GPU.
    if not isinstance(engine, _native.Engine) or not all(map(examples.is_given, examples.tensor_leaves)):
        return
    inputs = examples.where(lambda spec: spec.opt_shape)
    try:
        actual = _call(compiled, engine, inputs, examples.device)
    except IndexOutOfRangeError as error:
        engine.reset_state()
        problem: str | None = f"the engine fails ({error})"
    else:
        try:
            expected = _baseline(job, engine, model, inputs)
        except Exception:
            return  # the model refuses them, so they were made up
        problem = accuracy.compare(actual, expected).problem
    if problem is not None:
        logging.log(
            logging.Level.Warning,
            f"on the example inputs, {problem}. The accuracy budget holds only for inputs like the calibration data: "
            "unless these examples are made up, calibrate with more samples like them",
        )


def _require_model_to_take(job: Job, model: Callable[..., Any], inputs: _eager.Inputs) -> None:
    """An export checks few types, so wrong examples may get this far."""
    try:
        _eager.run(model, inputs)
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        return
    except RuntimeError as error:
        given = ", ".join(f"{tensor.dtype} {list(tensor.shape)}" for tensor in _eager.tensors_in(inputs))
        advice = job.examples.advice(error)
        raise InvalidArgumentError(f"the model itself fails on its examples ({given}): {error}{advice}") from error


def check_on(
    job: Job,
    engine: _native.Engine,
    ours: Callable[..., Any],
    model: Callable[..., Any],
    inputs: _eager.Inputs,
    progress: Progress,
    twice: bool = False,
) -> None:
    """Raises unless `ours`, which calls the engine, gives what `model` does for these inputs."""
    if any(port["written"] for port in engine.inputs):
        model, ours = _WithInputs(model), _WithInputs(ours)

    def results(inputs: _eager.Inputs) -> tuple[Any, accuracy.Baseline]:
        expected = _baseline(job, engine, model, inputs)
        return _call(ours, engine, inputs, job.examples.device), expected

    progress.report("checking against PyTorch")
    rough = _rough_baseline(job, engine, model, inputs)
    first = _call(ours, engine, inputs, job.examples.device), rough
    # A budget can be tighter than the floor.
    if _lowered(job, engine) or not (report := accuracy.judge([first])).ok:
        first = first[0], _baseline(job, engine, model, inputs, rough)
        report = accuracy.judge([first])
    if not report.ok and any(tensor.numel() < _TINY for tensor in _eager.tensors_in(first[0])):
        report = accuracy.judge([first, *(results(_scaled(inputs, 1 - step / 61)) for step in range(1, 8))])
    if not report.ok:
        shapes = [list(tensor.shape) for tensor in _eager.tensors_in(inputs)]
        advice = _LOWERED if _lowered(job, engine) else _locate(job, inputs, progress)
        if report.error < _NEAR * report.bound and any(isinstance(leaf, Input) for leaf in job.examples.leaves):
            advice += f" {_MADE_UP}"
        raise AccuracyError(
            f"the engine differs from PyTorch for inputs of shapes {shapes}: {report.problem}. "
            f"{advice} (check=False skips this check.)"
        )
    if twice:
        _check_second_call(job, engine, _SecondCall(model), _SecondCall(ours), inputs, first[1])


def _check_second_call(
    job: Job,
    engine: _native.Engine,
    model: _SecondCall,
    ours: _SecondCall,
    inputs: _eager.Inputs,
    first: accuracy.Baseline,
) -> None:
    """Export sees one call, and so misses any state that is not in a buffer."""
    try:
        # The engine goes first, since an index out of range in eager would end all work on the GPU.
        actual = _call(ours, engine, inputs, job.examples.device)
    except IndexOutOfRangeError:
        engine.reset_state()
        return  # the example does not fit twice, as in a short cache
    if accuracy.compare(_eager.run(model, inputs)[0], first).ok:
        return
    report = accuracy.compare(actual, _baseline(job, engine, model, inputs))
    if not report.ok:
        raise AccuracyError(
            f"the model's second call differs from its first, and the engine does not follow it: {report.problem}. "
            f"{_USE_BUFFERS}"
        )


def _check_attributes(model: torch.nn.Module, calls: dict[str, _eager.Inputs]) -> None:
    """State outside a buffer may first show after any number of calls, as at the end of a warm-up."""
    if names := _attributes.hidden_state(model, calls):
        raise AccuracyError(
            f"the model changes {', '.join(map(repr, names))} from call to call, and its result may depend on that. "
            f"{_USE_BUFFERS} (check=False skips this check.)"
        )


def check_methods_in_turn(model: torch.nn.Module, jobs: Mapping[str, Job], compiled: CompiledModule) -> None:
    """Each export sees one method, and so misses what that leaves for another outside a buffer."""
    job, engine = next(iter(jobs.values())), compiled._engine
    if len(jobs) == 1 or _check_lowered.needs_real_data(_lowered(job, engine)):
        return
    calls = {name: each.examples.where(lambda spec: spec.opt_shape) for name, each in jobs.items()}
    theirs = _InTurn(model, lambda copy, name: copy if name == "forward" else getattr(copy, name))
    try:
        # The engine goes first, since an index out of range in eager would end all work on the GPU.
        actual = _call(_InTurn(compiled, CompiledModule.method), engine, ((calls,), {}), job.examples.device)
        for name in jobs:
            compiled.method(name).synchronize()
    except IndexOutOfRangeError:
        # These examples do not fit one after another, as in a short cache.
        for name in jobs:
            with contextlib.suppress(IndexOutOfRangeError):
                compiled.method(name).synchronize()
        engine.reset_state()
        return
    report = accuracy.compare(actual, _baseline(job, engine, theirs, ((calls,), {})))
    if not report.ok:
        raise AccuracyError(
            f"one method changes what another gives, which the engine misses: {report.problem}. {_USE_BUFFERS}"
        )
    _check_attributes(model, calls)


def _scaled(inputs: _eager.Inputs, factor: float) -> _eager.Inputs:
    return _eager.copy_inputs(inputs, lambda tensor: tensor * factor if tensor.is_floating_point() else tensor)


def _locate(job: Job, inputs: _eager.Inputs, progress: Progress) -> str:
    """Bisects over engines that end at one operator. Making every value an output would undo the fusion at fault."""
    if job.model is not None and job.branches.exports:
        # The first export covers only a part of the range.
        examples = Examples.of(inputs, job.examples.device, [torch.float32] * len(job.examples.leaves))
        job = Job(job.model, _capture.trace(job.model, examples), examples, job.settings)
    document = _capture.serialise(job.program)
    nodes = {node.name: node for node in job.program.graph.nodes}
    ends = [
        (position, nodes[name])
        for position, node in enumerate(document["graph_module"]["graph"]["nodes"])
        for output in node["outputs"][:1]
        if (name := output.get("as_tensor", {}).get("name")) in nodes
    ]
    arguments = job.program._graph_module_flat_inputs(*inputs)

    def is_wrong(end: tuple[int, torch.fx.Node]) -> bool:
        position, node = end
        engine = job.build(progress, document=_ending_at(document, position))
        expected = _baseline(job, engine, functools.partial(_value_of, job.program.graph_module, node), (arguments, {}))
        tensors = _host_inputs.moved(_eager.tensors_in(inputs), job.examples.on_host, job.examples.device)
        actual = _call(lambda *given: engine.run(given)[0], engine, (tensors, {}), job.examples.device)
        return not accuracy.compare(actual, expected).ok

    try:
        first = bisect.bisect_left(ends, True, key=is_wrong)
    except CupolaError as error:
        return f"The search for the first module that diverges failed: {error}."
    if first == len(ends):
        return "No single operator was found at fault: torch.export may have captured something else than forward does."
    node = ends[first][1]
    path, _ = list(node.meta.get("nn_module_stack", {"": ("", "")}).values())[-1]
    place = f"'{path}'" if path else "the model itself"
    return f"The first module that diverges is {place}, at {node.target}."


def _ending_at(document: dict[str, Any], position: int) -> dict[str, Any]:
    module = document["graph_module"]
    nodes = module["graph"]["nodes"][: position + 1]
    result = nodes[-1]["outputs"][0]
    root = module["module_call_graph"][0]
    one_tensor = pytree.treespec_dumps(pytree.tree_structure(0))
    changes = {
        "graph": module["graph"] | {"nodes": nodes, "outputs": [result]},
        "signature": module["signature"] | {"output_specs": [{"user_output": {"arg": result}}]},
        "module_call_graph": [root | {"signature": root["signature"] | {"out_spec": one_tensor}}],
    }
    return document | {"graph_module": module | changes}


def _value_of(module: torch.fx.GraphModule, end: torch.fx.Node, *arguments: Any) -> Any:
    interpreter = torch.fx.Interpreter(module)
    interpreter.args_iter = iter(arguments)
    for node in module.graph.nodes:
        interpreter.env[node] = interpreter.run_node(node)
        if node is end:
            break
    return interpreter.env[end]
