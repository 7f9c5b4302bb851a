"""Checks an engine whose precision was lowered against the model as it was given."""

import dataclasses
import json
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from cupola import _eager, _native, accuracy

# The budget holds over all the data that was measured. One batch of it may do worse.
_TIMES_BUDGET = 2


def reports_of(engine: _native.Engine) -> list[dict[str, Any]]:
    """One for each engine whose precision was lowered."""
    whole = json.loads(engine.inspect())
    return [each["precision"] for each in whole.get("engines", [whole]) if each.get("precision")]


def is_quantised(reports: list[dict[str, Any]]) -> bool:
    return any(report["narrow"] or report["own_scales"] for report in reports)


def needs_real_data(reports: list[dict[str, Any]]) -> bool:
    """Whether it clips activations to ranges that only inputs like the calibration data stay within."""
    return any(report["narrow"] and not report["precision"].endswith("weights") for report in reports)


def is_calibrated(engine: _native.Engine) -> bool:
    return needs_real_data(reports_of(engine))


def loosened(
    expected: accuracy.Baseline, reports: list[dict[str, Any]], model: Callable[..., Any], inputs: _eager.Inputs
) -> accuracy.Baseline:
    """Narrow engines answer to their budget, and 16-bit ones to what PyTorch's own autocast makes of the model."""
    # Rounding this coarse decides many integers. The budget counts those that change.
    leaves = pytree.tree_leaves(expected.eager)
    integers = {i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor) and not leaf.is_floating_point()}
    expected = dataclasses.replace(expected, random=expected.random | integers)
    budget = reports[0]["budget"]
    if is_quantised(reports):
        return dataclasses.replace(
            expected, floor=_TIMES_BUDGET * budget * math.sqrt(len(reports)), bounds_elements=False
        )
    types = [getattr(torch, report["precision"].split()[0], None) for report in reports]
    low = next((dtype for dtype in types if dtype in (torch.float16, torch.bfloat16)), None)
    if low is None:
        return expected
    device = next((tensor.device for tensor in _eager.tensors_in(expected.eager)), torch.device("cpu"))
    try:
        with torch.autocast(device.type, low):
            mixed = pytree.tree_leaves(_eager.run(model, inputs)[0])
    except RuntimeError:
        return dataclasses.replace(expected, floor=budget)
    restored = [x.to(like) if isinstance(like, torch.Tensor) else like for x, like in zip(mixed, leaves, strict=True)]
    error = accuracy.compare(pytree.tree_unflatten(restored, pytree.tree_structure(expected.eager)), expected).error
    floor = accuracy.floor_for([torch.empty(0, dtype=low)], device)
    # Where PyTorch's autocast overflows, it sets no standard.
    return dataclasses.replace(expected, floor=max(expected.floor, floor, min(3 * error, budget)))
