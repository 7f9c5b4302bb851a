"""Two custom operators, and a model that uses both. Cupola knows neither until it is given an extension."""

import torch


@torch.library.custom_op("example::swiglu", mutates_args=())
def swiglu(x: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
    gate, up = x.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up * scale


@swiglu.register_fake
def _swiglu_result(x: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
    return x.new_empty(*x.shape[:-1], x.shape[-1] // 2)


@torch.library.custom_op("example::moving_median", mutates_args=())
def moving_median(x: torch.Tensor, window: int = 3) -> torch.Tensor:
    """Over the last axis of finite values."""
    return x.unfold(-1, window, 1).median(-1).values.contiguous()


@moving_median.register_fake
def _moving_median_result(x: torch.Tensor, window: int = 3) -> torch.Tensor:
    return x.new_empty(*x.shape[:-1], x.shape[-1] - window + 1)


class Model(torch.nn.Module):
    """Takes [batch, length, 16]."""

    def __init__(self) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(16, 32)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gated = torch.ops.example.swiglu(self.linear(x), 0.5)
        smooth: torch.Tensor = torch.ops.example.moving_median(gated.transpose(1, 2), 5)
        return smooth.relu()
