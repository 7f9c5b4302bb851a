"""Traces a recurrent layer by its shapes alone.

Export records the layer as one operator, but finds its result by running every step. That takes time in proportion to
the length, and ties the export to the length of the example.
"""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch


def _results(
    input: torch.Tensor,
    hx: torch.Tensor | list[torch.Tensor],
    params: list[torch.Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[torch.Tensor, ...]:
    states = [hx] if isinstance(hx, torch.Tensor) else hx
    steps_first = input.transpose(0, 1) if batch_first else input
    output = input.new_empty(*steps_first.shape[:2], states[0].shape[-1] * (2 if bidirectional else 1))
    return output.transpose(0, 1) if batch_first else output, *(state.new_empty(state.shape) for state in states)


def _next_state(input: torch.Tensor, hx: torch.Tensor, *weights: torch.Tensor | None) -> torch.Tensor:
    """On a GPU a GRU cell is a fused kernel that cannot be traced at dynamic sizes."""
    return hx.new_empty(hx.shape)


@contextlib.contextmanager
def whole_layers() -> Iterator[None]:
    keys: Any = torch._C.DispatchKey
    aten = torch.ops.aten
    shapes: dict[Any, Any] = {getattr(aten, name).input: _results for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")}
    shapes[aten.gru_cell.default] = _next_state
    with contextlib.ExitStack() as stack, warnings.catch_warnings():
        # The layers only refresh a list of their own parameters.
        warnings.filterwarnings("ignore", r"The tensor attributes (\S*\._flat_weights\[\d+\],? )+were assigned")
        # On a GPU it asks for the addresses of the weights, which have none while they are traced.
        stack.enter_context(mock.patch.object(torch.nn.RNNBase, "flatten_parameters", lambda _: None))
        for operator, kernel in shapes.items():
            kernels = dict.fromkeys([keys.Autograd, keys.CompositeImplicitAutograd], kernel)
            operator._dispatch_cache.clear()
            stack.callback(operator._dispatch_cache.clear)
            stack.enter_context(mock.patch.dict(operator.py_kernels, kernels))
        yield
