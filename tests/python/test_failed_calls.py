"""A call that fails leaves the state as eager does, and the next one works."""

import copy

import pytest
import torch
from torch import nn

import cupola


class Logs(nn.Module):
    def __init__(self, check):
        super().__init__()
        self.check, self.table = check, nn.Embedding(5, 3)
        self.register_buffer("length", torch.zeros(1, dtype=torch.int64))
        self.register_buffer("total", torch.zeros(3))
        self.register_buffer("rows", torch.zeros(4, 3))
        self.register_buffer("latest", torch.zeros(2, 3))

    def forward(self, tokens):
        row = self.check(self, tokens)
        self.rows.index_copy_(0, self.length, row)
        self.latest[0] = row[0]
        self.latest[1, self.length % 3] = row[0, 0]
        self.total += row[0]
        self.length += 1
        return torch.cat([self.rows, self.latest, self.total[None]]) + self.length


def asserts(self, tokens):
    torch._check(tokens.max().item() < 5)
    return self.table(tokens[:1] % 5)


def indexes(self, tokens):
    return self.table(tokens).sum(0, keepdim=True)


def reads_one_row(self, tokens):
    return self.table(tokens)[:1]


@pytest.mark.parametrize("check", [asserts, indexes, reads_one_row])
def test_a_failed_call_loses_nothing(device, check):
    if device != "cpu" and check is not asserts:
        pytest.skip("eager does not outlive a bad index on a GPU")
    model = Logs(check).eval().to(device).requires_grad_(False)
    good, bad = torch.tensor([[1, 2], [3, 7]], device=device)
    fast, eager = cupola.compile(model, inputs=[good], require_full_compilation=True), copy.deepcopy(model)
    for _ in range(3):
        torch.testing.assert_close(fast(good), eager(good))
        with pytest.raises((IndexError, RuntimeError)):
            eager(bad)
        with pytest.raises(cupola.IndexOutOfRangeError):
            fast(bad)
            fast.synchronize()
