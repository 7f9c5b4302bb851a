"""What a GPU's kernels need not keep apart, or keep at all, takes no memory."""

import pytest
import torch
from torch import nn

import cupola
from cupola.accuracy import assert_matches

pytestmark = pytest.mark.gpu


def arena_in_tensors(model, x, monkeypatch):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("other GPUs use the libraries' kernels")
    monkeypatch.setenv("CUPOLA_CUDA_TACTICS", "cudnn,cublas,stages")
    fast = cupola.compile(model.to(x).eval(), inputs=[x])
    assert_matches(fast, model, x)
    return fast.inspect()["memory"]["arena_bytes"] / x.nbytes


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Linear(520, 40), nn.Linear(40, 520)

    def forward(self, x):
        return x + self.up(self.down(x).relu())


def test_a_residual_stream_is_updated_in_place(monkeypatch):
    x = torch.randn(4099, 520, device="cuda", dtype=torch.float16)
    assert arena_in_tensors(nn.Sequential(*(Block() for _ in range(4))), x, monkeypatch) < 1.2


class Forked(Block):
    def forward(self, x):
        total = super().forward(x)
        return total + self.up(self.down(total.tanh()))


def test_two_results_of_one_operand_stay_apart(monkeypatch):
    x = torch.randn(4099, 520, device="cuda", dtype=torch.float16)
    assert arena_in_tensors(nn.Sequential(*(Forked() for _ in range(3))), x, monkeypatch) >= 2


def test_what_stays_in_registers_has_no_buffer(monkeypatch):
    x = torch.randn(40000, 64, device="cuda", dtype=torch.float16)
    assert arena_in_tensors(nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64)), x, monkeypatch) == 0
