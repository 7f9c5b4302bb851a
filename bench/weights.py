"""Random weights for which every part of a model matters to its output.

Default initialisation makes a comparison empty: torchvision's ViT gives exactly 0, and ConvNeXt scales each block by
1e-6.
"""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

Model = TypeVar("Model", bound=nn.Module)


@torch.no_grad()
def randomise(model: Model, inputs: Sequence[torch.Tensor], seed: int = 0) -> Model:
    """Redraws every parameter, sets batch-norm statistics to those that `inputs` produce, and selects eval mode.

    Each layer keeps its input's scale, so activations stay well inside float16's range.
    """
    generator = torch.Generator(inputs[0].device).manual_seed(seed)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            _draw(module, name, parameter, generator)
    model.eval()

    norms = [module for module in model.modules() if isinstance(module, _BatchNorm)]
    if norms:
        momenta = [norm.momentum for norm in norms]
        for norm in norms:
            norm.train().momentum = 1.0
        model(*inputs)
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.eval().momentum = momentum
    return model


def _draw(module: nn.Module, name: str, parameter: torch.Tensor, generator: torch.Generator) -> None:
    is_vector = parameter.squeeze().dim() <= 1
    if "bias" in name:
        # A deep stack of batch norms and half-open ReLUs is chaotic: it multiplies rounding errors until any
        # answer is within three times eager's. Opening the ReLUs a little calms it, as training does.
        parameter.normal_(0.5 if isinstance(module, _BatchNorm) else 0.0, 0.2, generator=generator)
    elif is_vector and not isinstance(module, nn.Linear | nn.modules.conv._ConvNd):
        parameter.uniform_(0.4, 1.0, generator=generator)  # the scale of a norm or a layer
    elif isinstance(module, nn.Embedding) or "weight" not in name:
        parameter.normal_(0.0, 0.5, generator=generator)  # a table of tokens or positions
    else:
        # Hugging Face's Conv1D stores its matrix transposed.
        fan_in = parameter.shape[0] if type(module).__name__ == "Conv1D" else parameter[0].numel()
        parameter.normal_(0.0, fan_in**-0.5, generator=generator)
