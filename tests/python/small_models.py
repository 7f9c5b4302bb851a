"""Tiny models for the tests of the Python interface."""

import collections

import torch
from torch import nn

import cupola
from bench.weights import randomise

Pair = collections.namedtuple("Pair", ["low", "high"])


def module_of(function):
    """A module whose forward is `function`, with the same parameter names."""
    return type("Function", (nn.Module,), {"forward": staticmethod(function)})().eval()


def compiled(function, *args, **kwargs):
    return cupola.compile(module_of(function), arg_inputs=args, kwarg_inputs=kwargs, require_full_compilation=True)


def mlp(device):
    """Takes [..., 16]."""
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 8))
    return randomise(model, [torch.randn(4, 16)]).to(device)


def convnet(device):
    """Takes [N, 3, H, W]."""
    model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3, 2, 1))
    return randomise(model, [torch.randn(4, 3, 12, 12)]).to(device)


class Counter(nn.Module):
    """Adds each input to a buffer, and returns twice the sum so far."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))
        self.eval()

    def forward(self, x):
        self.total.add_(x)
        return self.total * 2
