"""The rule that decides whether a result is as accurate as eager PyTorch's.

Both are measured against the model run in higher precision. A result may make three times eager's error, or a floor
that depends on the precision, whichever is larger.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
# The processor judges this many elements in less time than a GPU takes to load the kernels for it.
_MOST_ON_HOST = 1 << 20
# One output for each of some inputs: as it is, as eager has it, and in higher precision.
_Pool = list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]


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
    # Eager's result stands in for the precise one. What passes then meets the rule; what does not is undecided.
    is_rough: bool = False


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
    return completed(rough_baseline(model, inputs, ties), model, inputs)


def rough_baseline(model: Callable[..., Any], inputs: _eager.Inputs, ties: bool) -> Baseline:
    """Saves the run in higher precision, which takes the longest."""
    eager, drew_random = _eager.run(model, inputs)
    random: frozenset[int] = frozenset()
    if drew_random:
        others = [pytree.tree_leaves(_eager.run(model, inputs, seed=seed)[0]) for seed in range(1, 9)]
        leaves = pytree.tree_leaves(eager)
        random = frozenset(i for i, leaf in enumerate(leaves) if not all(_identical(leaf, run[i]) for run in others))

    tensors = _eager.tensors_in((inputs, eager))
    device = next((tensor.device for tensor in tensors if tensor.is_cuda), torch.device("cpu"))
    floor = max(floor_for(_eager.state_of(model), device), *(_FLOORS.get(t.dtype, 0.0) for t in tensors), 0.0)

    def disturbed() -> list[Any]:
        size = 4 * max(floor, _FLOORS[torch.float32])
        return [_eager.run(model, inputs, noise=(seed, sign * size))[0] for seed in range(4) for sign in (1, -1)]

    return Baseline(eager, eager, floor, random, disturbed if ties else None, is_rough=True)


def completed(rough: Baseline, model: Callable[..., Any], inputs: _eager.Inputs) -> Baseline:
    floats = {tensor.dtype for tensor in _eager.tensors_in(rough.eager) if tensor.is_floating_point()}
    wide = torch.float32 if floats and floats <= {torch.float16, torch.bfloat16} else torch.float64
    try:
        precise = _eager.run(model, inputs, wide=wide)[0]
    except (RuntimeError, AssertionError, _eager.NeedsOwnPrecisionError):
        # Some operator exists in one precision only. With no error of eager's to allow for, the floor alone applies.
        precise = rough.eager
    return dataclasses.replace(rough, precise=precise, is_rough=False)


def compare(actual: Any, expected: Baseline) -> Report:
    """Judges one result, of any structure."""
    return judge([(actual, expected)])


def judge(results: Sequence[tuple[Any, Baseline]]) -> Report:
    """Judges one model's results for several inputs together, which steadies the figures for tiny outputs."""
    pools: dict[str, _Pool] = {}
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
        own_floor = max(floor, _FLOORS.get(pool[0][1].dtype, 0.0))
        report = _judge_floats(pool, own_floor, results[0][1])
        reports.append(report if report.ok else dataclasses.replace(report, problem=f"{name} {report.problem}"))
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
    if wrong.any() and expected.disturbed is not None and not expected.is_rough:
        for result in expected.disturbed():
            other = pytree.tree_leaves(result)[index]
            if other.shape == eager.shape:
                wrong &= other == eager
    return _describe_wrong([(wrong, actual, eager)])


def _describe_wrong(parts: Iterable[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]) -> str | None:
    """Each part of a result is where it is wrong, its values, and those that it should have."""
    count, seen, first = 0, 0, None
    for wrong, actual, expected in parts:
        here = int(wrong.sum())
        if here and first is None:
            at = int(wrong.flatten().nonzero()[0])
            first = f"{seen + at} is {actual.flatten()[at].item()}, and should be {expected.flatten()[at].item()}"
        count, seen = count + here, seen + wrong.numel()
    return f"is wrong in {count} of {seen} elements: element {first}" if count else None


class _Piece:
    """Part of a float result, in float64. Whole copies of a language model's logits would take gigabytes."""

    def __init__(self, actual: torch.Tensor, eager: torch.Tensor, precise: torch.Tensor) -> None:
        self.actual, self.eager, self.precise = actual.double(), eager.double(), precise.double()
        self.exact, self.ours, self.theirs = self.precise, self.actual - self.precise, self.eager - self.precise
        self.stray = torch.zeros_like(actual, dtype=torch.bool)
        held = precise.to(eager.dtype).double()
        if bool((self.ours.sum() + self.theirs.sum() + held.sum()).isfinite()):
            return
        # A value that the output's type cannot hold (the lowest float, as a mask) says nothing about eager's error.
        actual, eager = self.actual, self.eager
        precise = self.precise = torch.where(held.isfinite(), self.precise, eager)
        # Where only eager overflowed, either its answer or the precise one will do.
        same_special = ~eager.isfinite() & ((actual == eager) | (actual.isnan() & eager.isnan()))
        self.stray = ~same_special & ~(actual.isfinite() & precise.isfinite())
        self.exact = torch.where(same_special, 0, precise)
        self.ours = torch.where(same_special, 0, actual - precise)
        self.theirs = torch.where(eager.isfinite(), eager - precise, 0)


def _pieces(pool: _Pool) -> Iterator[_Piece]:
    for tensors in pool:
        flat = [tensor.detach().flatten() for tensor in tensors]
        if len(flat[0]) <= _MOST_ON_HOST:
            flat = [tensor.cpu() for tensor in flat]
        # A processor's cache holds one. On a GPU each costs a few waits.
        size = 1 << 16 if flat[0].is_cpu else 1 << 24
        if len(flat[0]):
            yield from map(_Piece, *(tensor.split(size) for tensor in flat))


def _peak_and_norm(values: torch.Tensor) -> tuple[float, float]:
    """The norm is in units of the peak, which keeps the squares finite."""
    peak = float(values.abs().max())
    return peak, float((values / (peak or 1.0)).norm())


def _sure_distance(floor: float) -> float:
    """A result this near to eager's meets the rule, whatever eager's own error is.

    That error is at most a third of the bound, which leaves two thirds of the floor for the distance. The last term
    allows for sizes that are taken from eager's elements and RMS, where the rule takes the precise ones.
    """
    return floor * (_TIMES_EAGER - 1) / (_TIMES_EAGER + 2 * _TIMES_AVERAGE * floor)


def _judge_floats(pool: _Pool, floor: float, expected: Baseline) -> Report:
    sizes = []
    for piece in _pieces(pool):
        if piece.stray.any():
            problem = _describe_wrong((each.stray, each.actual, each.eager) for each in _pieces(pool))
            return Report(math.inf, 0.0, floor, problem)
        sizes.append([_peak_and_norm(each) for each in (piece.exact, piece.ours, piece.theirs)])
    if not sizes:
        return Report(bound=floor)

    columns = list(zip(*sizes, strict=True))
    peak, worst_ours, worst_theirs = (max(column)[0] for column in columns)
    peak = peak or 1.0
    norm, ours, theirs = (math.hypot(*(own / peak * norm for own, norm in column)) for column in columns)
    if expected.is_rough:
        floor = _sure_distance(floor) if norm else 0.0  # zeros give no scale
    norm = norm or 1.0
    error, eager_error = ours / norm, theirs / norm
    bound = max(_TIMES_EAGER * eager_error, floor)
    rms = peak * (norm / sum(actual.numel() for actual, _, _ in pool) ** 0.5)
    share, least = _TIMES_AVERAGE * bound, _TIMES_EAGER * worst_theirs
    problem = None
    if not error <= bound:  # a difference that overflows makes it NaN
        problem = f"has a relative error of {error:.3g}; eager's is {eager_error:.3g}, and the bound is {bound:.3g}"
    elif expected.bounds_elements and worst_ours > max(share * rms, least):
        problem = _describe_wrong(
            (each.ours.abs() > (share * (rms + each.exact.abs())).clamp(min=least), each.actual, each.precise)
            for each in _pieces(pool)
        )
    return Report(error, eager_error, bound, problem)
