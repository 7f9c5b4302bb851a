"""Traces the modules of quantisation-aware training as the plain rounding that they do once they no longer observe."""

import copy
import functools
import sys
from typing import Any

import torch

from cupola import logging

_SWITCHED = "a refit changed the switches of a fake quantiser: compile the model again"


def _rounded(module: Any, rounds: bool, x: torch.Tensor) -> torch.Tensor:
    torch._assert_async(((module.observer_enabled == 0) & (module.fake_quant_enabled == int(rounds))).all(), _SWITCHED)
    if not rounds:
        return x
    steps = module.activation_post_process.quant_min, module.activation_post_process.quant_max
    if module.is_per_channel:
        return torch.fake_quantize_per_channel_affine(x, module.scale, module.zero_point, module.ch_axis, *steps)
    return torch.fake_quantize_per_tensor_affine(x, module.scale, module.zero_point, *steps)


def _refresh_scales(module: Any) -> None:
    """The fused kind derives them from its ranges at each call, so those that it holds may be out of date."""
    called = copy.deepcopy(module)
    lows = called.activation_post_process.min_val
    called(lows.new_zeros(*[1] * max(module.ch_axis, 0), lows.numel(), 1))
    module.scale, module.zero_point = called.scale, called.zero_point


def freeze(model: torch.nn.Module) -> None:
    """Changes `model`, but none of its tensors."""
    # A model that has such modules has imported them.
    kinds = sys.modules.get("torch.ao.quantization.fake_quantize")
    if kinds is None:
        return
    fused = kinds.FusedMovingAvgObsFakeQuantize.forward
    modules: list[Any] = [each for each in model.modules() if isinstance(each, kinds.FakeQuantize)]
    modules = [each for each in modules if type(each).forward in (kinds.FakeQuantize.forward, fused)]
    if any(module.observer_enabled for module in modules):
        logging.log(
            logging.Level.Warning,
            "a fake quantiser that still observes changes its scale at each call, and cannot be compiled: "
            "call model.apply(torch.ao.quantization.disable_observer) first",
        )
    for module in modules:
        if module.observer_enabled:
            continue
        rounds = bool(module.fake_quant_enabled)
        if rounds and type(module).forward is fused:
            _refresh_scales(module)
        module.forward = functools.partial(_rounded, module, rounds)
