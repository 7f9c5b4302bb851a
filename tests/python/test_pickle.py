"""Compiled modules as pickles and deep copies, and on another device."""

import copy
import os
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

import cupola
from cupola import _module, _pickling
from cupola.accuracy import assert_matches
from small_models import Counter, Pair, mlp, module_of


def through_pickle(module):
    return pickle.loads(pickle.dumps(module))


both_ways = pytest.mark.parametrize("duplicate", [through_pickle, copy.deepcopy])


class PartlyCompiled(Counter):
    """PyTorch runs the inverse and the branch, and reads a weight and a view of the state."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(4) + 0.1 * torch.randn(4, 4))
        self.eval()

    def forward(self, x):
        y = torch.linalg.inv(self.weight * 2) @ super().forward(x) + torch.ones(4, device=x.device)
        return torch.cond(x.sum() > 0, lambda y: torch.linalg.det(y.diag()), lambda y: y.sum(), (y,)).tanh() + y[1:]


@both_ways
def test_a_copy_has_the_same_bits_signature_and_sizes(duplicate, device):
    model = mlp(device)
    sizes = cupola.Input(min_shape=(1, 16), opt_shape=(4, 16), max_shape=(9, 16))
    fast = cupola.compile(module_of(lambda x: {"y": Pair(model(x), None)}), inputs=[sizes], device=device)
    x, other = torch.randn(7, 16, device=device), duplicate(fast)
    assert other.device == fast.device and torch.equal(other(x=x)["y"].low, fast(x)["y"].low)


@both_ways
@pytest.mark.parametrize("kind", [Counter, PartlyCompiled])
def test_a_copy_goes_on_from_the_present_state_by_itself(duplicate, kind, device):
    x = torch.ones(4, device=device)
    fast = cupola.compile(kind().to(device), inputs=[x], min_block_size=1)
    first = fast(x)
    other = duplicate(fast)
    second, third = fast(x), fast(x)
    assert not torch.equal(first, second) and torch.equal(other(x), second) and torch.equal(other(x), third)
    other.reset_state()
    assert torch.equal(other(x), first)


def test_a_copy_of_a_method_is_that_method():
    class Both(Counter):
        def peek(self, x):
            return self.total - x

    x = torch.ones(4)
    fast = cupola.compile_methods(Both(), {"forward": [x], "peek": [x]})
    fast(3 * x)
    assert through_pickle(fast.peek)(x).tolist() == [2] * 4


def test_a_pickle_of_the_first_release_still_loads():
    model, x = mlp("cpu"), torch.randn(4, 16)
    data = cupola.compile(model, inputs=[x])._engine.serialize()
    assert_matches(_module._deserialize(data, "cpu"), model, x)


@pytest.mark.parametrize(
    ("left", "sender_had_gpu", "gpus", "expected"),
    [
        ("cuda:1", True, 2, "cuda:1"),
        ("cuda:3", True, 1, "cuda:0"),
        ("cuda:0", True, 0, "cpu"),
        ("cpu", True, 1, "cpu"),
        ("cpu", False, 1, "cuda:0"),
        ("cpu", False, 0, "cpu"),
    ],
)
def test_where_a_pickle_arrives(left, sender_had_gpu, gpus, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    assert _pickling.arrival_device(torch.device(left), sender_had_gpu) == torch.device(expected)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [Counter, PartlyCompiled])
def test_a_module_moves_between_devices_with_its_state(kind):
    model, x = kind(), torch.ones(4)
    fast = cupola.compile(model, inputs=[x], min_block_size=1)
    for device in ("cpu", "cuda", "cpu"):
        torch.testing.assert_close(fast.to(device)(x.to(device)).cpu(), model(x))


@pytest.mark.gpu
def test_a_gpu_module_arrives_in_a_process_that_has_none():
    model, x = mlp("cuda"), torch.randn(4, 16, device="cuda")
    script = "import pickle, sys; m, x = pickle.load(sys.stdin.buffer); pickle.dump(m(x), sys.stdout.buffer)"
    sent = pickle.dumps((cupola.compile(model, inputs=[x]), x.cpu()))
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = pickle.loads(subprocess.check_output([sys.executable, "-c", script], input=sent, env=hidden))
    torch.testing.assert_close(result, model(x).cpu())
