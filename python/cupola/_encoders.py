"""Traces torch.nn's transformer stacks as they run in inference, which is not how they would be exported."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn


def _skips_padding(encoder: nn.TransformerEncoder, src: Tensor) -> bool:
    """Whether eager would pack the tokens into a nested tensor, given a padding mask and no other."""
    return (
        torch.backends.mha.get_fastpath_enabled()
        and getattr(encoder, "use_nested_tensor", False)
        and not encoder.layers[0].training
        and src.dim() == 3
        and not torch.is_autocast_enabled()
    )


def _without_padding(encoder: nn.TransformerEncoder, src: Tensor, mask: Tensor) -> Tensor:
    """What comes back from a nested tensor has zeros in place of the padding."""
    padded = mask != 0
    at_the_end = torch.arange(src.shape[1], device=src.device) >= (~padded).sum(1, keepdim=True)
    if not getattr(encoder, "mask_check", True):
        mask = padded = at_the_end
    # Eager packs the tokens only where all padding is at the end.
    dropped = padded & (padded == at_the_end).all()
    if mask.is_floating_point():
        mask = mask.masked_fill(dropped, -torch.inf)
    for layer in encoder.layers:
        src = layer(src, src_key_padding_mask=mask)
    src = src.masked_fill(dropped[..., None], 0)
    return src if encoder.norm is None else encoder.norm(src)


@contextlib.contextmanager
def as_in_inference() -> Iterator[None]:
    usual = nn.TransformerEncoder.forward

    def forward(
        self: nn.TransformerEncoder,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        if mask is None and src_key_padding_mask is not None and not is_causal and _skips_padding(self, src):
            return _without_padding(self, src, src_key_padding_mask)
        return usual(self, src, mask, src_key_padding_mask, is_causal)

    def is_said_to_be_causal(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
        return is_causal is True

    with (
        mock.patch.object(nn.TransformerEncoder, "forward", forward),
        # It reads the mask's values, only to choose a kernel.
        mock.patch.object(nn.modules.transformer, "_detect_is_causal_mask", is_said_to_be_causal),
    ):
        yield
