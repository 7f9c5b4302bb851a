"""The rule that decides whether a result is as accurate as eager PyTorch's.

Both are measured against the model run in higher precision. A result may make three times eager's error, or a floor
that depends on the precision, whichever is larger.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from cupola import _eager
from cupola._errors import AccuracyError

__all__ = ["Baseline", "Report", "assert_matches", "baseline", "compare", "floor_for", "judge"]

_FLOORS = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
_TF32_FLOOR = 2e-3
_TIMES_EAGER = 3
# One element may be this many times further out than the whole is allowed to be on average.
_TIMES_AVERAGE = 10


@dataclasses.dataclass(frozen=True)
class Report:
    """Relative L2 errors of the output that is nearest to its bound, and what failed."""

    error: float = 0.0
    eager_error: float = 0.0
    bound: float = 0.0
    problem: str | None = None

    @property
    def ok(self) -> bool:
        return self.problem is None


@dataclasses.dataclass(frozen=True)
class Baseline:
    """What a model gives for one set of inputs."""

    eager: Any
    precise: Any
    floor: float = 0.0
    # Positions, among the flattened outputs, of those that depend on random numbers.
    random: frozenset[int] = frozenset()
    # Runs the model several times with its floats disturbed. An integer that changes is decided by rounding.
    disturbed: Callable[[], list[Any]] | None = None
    # A quantised result is judged as a whole, since one value that is cut off at its range can be far out.
    bounds_elements: bool = True


def floor_for(weights: Sequence[torch.Tensor], device: torch.device) -> float:
    """The floor of the lowest precision that PyTorch would use, on `device`, for a model with these weights."""
    floors = [_FLOORS.get(weight.dtype, 0.0) for weight in weights]
    if device.type == "cuda":
        tf32 = _eager.tf32_flags()
        if tf32["matmul"] or (tf32["conv"] and any(w.dtype == torch.float32 and w.dim() > 2 for w in weights)):
            floors.append(_TF32_FLOOR)
    return max(floors, default=0.0)


def baseline(
    model: Callable[..., Any], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None, *, ties: bool = False
) -> Baseline:
    """Runs copies of `model`, as it is and in higher precision. The model and the inputs are left unchanged.

    With `ties`, integers that rounding decides (an argmax between near-equal scores) may differ from eager's.
    """
    inputs = (tuple(args), dict(kwargs or {}))
    eager, drew_random = _eager.run(model, inputs)
    random: frozenset[int] = frozenset()
    if drew_random:
        others = [pytree.tree_leaves(_eager.run(model, inputs, seed=seed)[0]) for seed in range(1, 9)]
        leaves = pytree.tree_leaves(eager)
        random = frozenset(i for i, leaf in enumerate(leaves) if not all(_identical(leaf, run[i]) for run in others))

    tensors = _eager.tensors_in((inputs, eager))
    device = next((tensor.device for tensor in tensors if tensor.is_cuda), torch.device("cpu"))
    floor = max(floor_for(_eager.state_of(model), device), *(_FLOORS.get(t.dtype, 0.0) for t in tensors), 0.0)

    floats = {tensor.dtype for tensor in _eager.tensors_in(eager) if tensor.is_floating_point()}
    wide = torch.float32 if floats and floats <= {torch.float16, torch.bfloat16} else torch.float64
    try:
        precise = _eager.run(model, inputs, wide=wide)[0]
    except (RuntimeError, AssertionError, _eager.NeedsOwnPrecisionError):
        # Some operator exists in one precision only. With no error of eager's to allow for, the floor alone applies.
        precise = eager

    def disturbed() -> list[Any]:
        size = 4 * max(floor, _FLOORS[torch.float32])
        return [_eager.run(model, inputs, noise=(seed, sign * size))[0] for seed in range(4) for sign in (1, -1)]

    return Baseline(eager, precise, floor, random, disturbed if ties else None)


def compare(actual: Any, expected: Baseline) -> Report:
    """Judges one result, of any structure."""
    return judge([(actual, expected)])


def judge(results: Sequence[tuple[Any, Baseline]]) -> Report:
    """Judges one model's results for several inputs together, which steadies the figures for tiny outputs."""
    pools: dict[str, list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]] = {}
    for actual, expected in results:
        leaves, structure = pytree.tree_flatten(actual)
        named, eager_structure = _flatten_with_paths(expected.eager)
        if structure != eager_structure:
            return Report(problem=f"the result is a {structure}, but eager's is a {eager_structure}")
        precise = pytree.tree_leaves(expected.precise)
        for index, (leaf, (path, eager)) in enumerate(zip(leaves, named, strict=True)):
            name = "output" + pytree.keystr(path)
            problem = _differs_in_kind(leaf, eager)
            if problem is None and isinstance(eager, torch.Tensor) and index not in expected.random:
                better = precise[index] if precise[index].shape == eager.shape else eager
                if eager.is_floating_point():
                    pools.setdefault(name, []).append((leaf, eager, better))
                else:
                    problem = _integers_differ(leaf, eager, better, expected, index)
            if problem is not None:
                return Report(problem=f"{name} {problem}")

    floor = max(expected.floor for _, expected in results)
    reports = []
    for name, pool in pools.items():
        actual, eager, better = (
            torch.cat([t.detach().flatten() for t in column]) for column in zip(*pool, strict=True)
        )
        own_floor = max(floor, _FLOORS.get(eager.dtype, 0.0))
        reports.append(_judge_floats(name, actual, eager, better, own_floor, results[0][1].bounds_elements))
    return max(reports, key=lambda r: (not r.ok, r.error / r.bound if r.bound else 0.0), default=Report())


def assert_matches(compiled: Callable[..., Any], model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Calls `compiled`, and raises AccuracyError unless it gives what `model` does."""
    expected = baseline(model, args, kwargs)
    report = compare(compiled(*args, **kwargs), expected)
    if report.problem is not None:
        raise AccuracyError(report.problem)
    return report


def _flatten_with_paths(tree: Any) -> tuple[list[tuple[Any, Any]], pytree.TreeSpec]:
    try:
        return pytree.tree_flatten_with_path(tree)
    except ValueError:
        # Diffusers registers its output classes without names for their fields.
        leaves, structure = pytree.tree_flatten(tree)
        return [((pytree.SequenceKey(index),), leaf) for index, leaf in enumerate(leaves)], structure


def _identical(a: Any, b: Any) -> bool:
    if not isinstance(a, torch.Tensor):
        return bool(a == b)
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())


def _differs_in_kind(actual: Any, eager: Any) -> str | None:
    def describe(value: Any) -> str:
        if isinstance(value, torch.Tensor):
            return f"{value.dtype} {list(value.shape)} on {value.device}"
        return repr(value)

    if describe(actual) == describe(eager):
        return None
    return f"is {describe(actual)}, but eager's is {describe(eager)}"


def _integers_differ(
    actual: torch.Tensor, eager: torch.Tensor, precise: torch.Tensor, expected: Baseline, index: int
) -> str | None:
    wrong = (actual != eager) & (actual != precise)
    if wrong.any() and expected.disturbed is not None:
        for result in expected.disturbed():
            other = pytree.tree_leaves(result)[index]
            if other.shape == eager.shape:
                wrong &= other == eager
    return _describe_wrong(wrong, actual, eager)


def _describe_wrong(wrong: torch.Tensor, actual: torch.Tensor, expected: torch.Tensor) -> str | None:
    if not wrong.any():
        return None
    first = int(wrong.flatten().nonzero()[0])
    return (
        f"is wrong in {int(wrong.sum())} of {wrong.numel()} elements: element {first} is "
        f"{actual.flatten()[first].item()}, and should be {expected.flatten()[first].item()}"
    )


def _judge_floats(
    name: str, actual: torch.Tensor, eager: torch.Tensor, precise: torch.Tensor, floor: float, bounds_elements: bool
) -> Report:
    # A value that the output's type cannot hold (the lowest float, as a mask) says nothing about eager's error.
    representable = precise.to(eager.dtype).double().isfinite()
    actual, eager = actual.double(), eager.double()
    precise = torch.where(representable, precise.double(), eager)

    # Where only eager overflowed, either its answer or the precise one will do.
    same_special = ~eager.isfinite() & ((actual == eager) | (actual.isnan() & eager.isnan()))
    problem = _describe_wrong(~same_special & ~(actual.isfinite() & precise.isfinite()), actual, eager)
    if problem is not None:
        return Report(float("inf"), 0.0, floor, f"{name} {problem}")
    if same_special.all():
        return Report(bound=floor)

    exact = torch.where(same_special, 0, precise)
    ours = torch.where(same_special, 0, actual - precise).abs()
    theirs = torch.where(eager.isfinite(), eager - precise, 0).abs()
    # Dividing first keeps the squares finite.
    peak = float(exact.abs().max()) or 1.0
    norm = float((exact / peak).norm()) or 1.0
    error, eager_error = (float((difference / peak).norm()) / norm for difference in (ours, theirs))
    bound = max(_TIMES_EAGER * eager_error, floor)
    if error > bound:
        problem = f"has a relative error of {error:.3g}; eager's is {eager_error:.3g}, and the bound is {bound:.3g}"
    elif bounds_elements:
        rms = peak * (norm / exact.numel() ** 0.5)
        limit = (_TIMES_AVERAGE * bound * (rms + exact.abs())).clamp(min=_TIMES_EAGER * float(theirs.max()))
        problem = _describe_wrong(ours > limit, actual, precise)
    return Report(error, eager_error, bound, None if problem is None else f"{name} {problem}")
