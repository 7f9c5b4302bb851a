"""Traces torchvision's non-maximum suppression for any number of boxes."""

import contextlib
import sys
from collections.abc import Iterator
from unittest import mock

import torch


def _batched_nms(boxes: torch.Tensor, scores: torch.Tensor, idxs: torch.Tensor, iou_threshold: float) -> torch.Tensor:
    """Moves the classes apart, as torchvision does for few boxes. It runs with that module's globals."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    corners = torch.cat([boxes.flatten(), boxes.new_zeros(1)])
    step = corners.max() + 1
    # For many boxes torchvision takes each class by itself, so there the move must round nothing.
    most = 4000 if boxes.device.type == "cpu" else 100_000
    if statically_known_true(boxes.numel() > most):
        boxes, scores, step = boxes.double(), scores.double(), (step - corners.min()).double()
    elif not statically_known_true(boxes.numel() <= most):
        # Each call decides. A step that leaves out negative corners would let classes meet.
        step = torch.where(idxs.new_full((), boxes.numel(), dtype=torch.int64) > most, step - corners.min(), step)
    kept: torch.Tensor = torch.ops.torchvision.nms(boxes + (idxs.to(boxes) * step)[:, None], scores, iou_threshold)
    return kept


@contextlib.contextmanager
def any_number_of_boxes() -> Iterator[None]:
    module = sys.modules.get("torchvision.ops.boxes")
    if module is None:
        yield
        return
    context = torch._library.fake_impl.FakeImplCtx
    # batched_nms branches on their number. Models import it by name, so it is the function itself that must change.
    function = module.batched_nms
    usual, function.__code__ = function.__code__, _batched_nms.__code__
    try:
        # torchvision sizes its result with this, which takes every size to be at least 2.
        with mock.patch.object(context, "create_unbacked_symint", context.new_dynamic_size, create=True):
            yield
    finally:
        function.__code__ = usual
