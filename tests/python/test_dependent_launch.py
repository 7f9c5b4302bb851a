"""Kernels that start before the last has finished must not change a bit. No sanitizer finds such races."""

import pytest
import torch

import cupola
from bench import zoo

RUNS = 10_000


def first_tensor(result):
    return torch.utils._pytree.tree_leaves(result)[0]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["resnet50-1", "bert-1", "vit-small", "gpt2-small", "convnext-small"])
def test_overlap_changes_no_bits(name, tmp_path, monkeypatch):
    case = zoo.CASES[name]
    # Inputs rotate, so that a kernel which reads too early finds another call's values.
    inputs = [case.inputs("cuda", torch.float16, seed) for seed in range(3)]
    overlapped = cupola.compile(case.model("cuda", torch.float16), inputs=inputs[0])
    cupola.save(overlapped, tmp_path / "model.cupola")
    with monkeypatch.context() as patch:
        patch.setenv("CUPOLA_NO_PDL", "1")
        serial = cupola.load(tmp_path / "model.cupola")
        expected = [first_tensor(serial(*arguments)) for arguments in inputs]
    assert not torch.equal(expected[0], expected[1])

    for engine in (overlapped, serial):
        differences = torch.zeros((), dtype=torch.int64, device="cuda")
        for run in range(RUNS):
            differences += (first_tensor(engine(*inputs[run % 3])) != expected[run % 3]).sum()
        assert differences.item() == 0
