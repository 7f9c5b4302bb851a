"""PyTorch's own samples of each operator: every one is either answered as eager does, or refused by name.

A seeded share of the entries runs by default. CUPOLA_SAMPLES runs every entry: "all" its samples, or a seeded number.
"""

import os
import random
import re
from unittest import mock

import pytest
import torch
from torch.utils import _pytree as pytree

import cupola
from cupola import _host_inputs, accuracy

pytestmark = pytest.mark.slow

SAMPLES = os.environ.get("CUPOLA_SAMPLES")
PARTS = 12 if SAMPLES else 1
# Their values are random or unspecified, so there is nothing to compare.
UNREPEATABLE = re.compile(r"rand|empty|resize|jiterator|^(normal|uniform|bernoulli|exponential|multinomial)")
# Eager leaves the order of equal elements open, and only float32 samples have none.
TIED = ("sort", "argsort", "topk", "kthvalue")
# Their end points are sums that cancel almost exactly, so the order of the additions decides every digit.
CANCELLING = ("signal.windows.blackman", "signal.windows.nuttall")


class Samples(torch.nn.Module):
    """Applies a function to each sample. The samples' tensors are the inputs."""

    def __init__(self, function, samples):
        super().__init__()
        self.function = function
        self.leaves, self.structure = pytree.tree_flatten(samples, is_leaf=lambda x: isinstance(x, torch.Size))
        self.leaves = [NotImplemented if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]

    def forward(self, *tensors):
        given = iter(tensors)
        leaves = [next(given) if leaf is NotImplemented else leaf for leaf in self.leaves]
        return [apply(self.function, *sample) for sample in self.structure.unflatten(leaves)]


def apply(function, args, kwargs):
    return pytree.tree_leaves(function(*args, **kwargs))


def divides_by_zero(entry, sample):
    """For integers that is an error on the CPU, and undefined on a GPU."""
    try:
        apply(entry.op, *pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, sample))
    except RuntimeError as error:
        return "ZeroDivisionError" in str(error)
    return False


def problems_of(entry, samples, device):
    """None where the entry cannot be exported or is refused."""
    tensors = [leaf.detach().clone() for leaf in pytree.tree_leaves(samples) if isinstance(leaf, torch.Tensor)]
    try:
        program = torch.export.export(Samples(entry.op, samples), tuple(tensors))
    except Exception:
        return None
    if not _host_inputs.uses_a_gpu(program):
        device = "cpu"  # a sample may name no device
    try:
        fast = cupola.compile(
            program,
            inputs=tensors or None,
            device=device,
            check=False,
            require_full_compilation=True,
            disable_tf32=True,
        )
    except cupola.UnsupportedError:
        return None
    pairs = zip(fast(*tensors), samples, strict=True)
    results = [(result, accuracy.baseline(apply, (entry.op, *sample))) for result, sample in pairs]
    # Eager's rounding error on a few halves may be small by luck, so those are judged together.
    pools = [results] if any(t.dtype == torch.float16 for t in tensors) else [[result] for result in results]
    reports = [accuracy.judge(pool) for pool in pools]
    return [f"{entry.full_name}, sample {i}: {report.problem}" for i, report in enumerate(reports) if not report.ok]


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64, torch.bool], ids=str)
def test_samples_match_or_are_refused(device, dtype, part):
    pytest.importorskip("expecttest")
    # Importing it would forbid every later test in this process to set cuDNN's flags.
    with mock.patch("torch.backends.disable_global_flags"):
        from torch.testing._internal.common_methods_invocations import op_db

    chance = random.Random(str(dtype))
    entries = [e for e in op_db if dtype in e.supported_dtypes(device) and not UNREPEATABLE.search(e.full_name)]
    entries = [e for e in entries if e.name not in CANCELLING and (dtype == torch.float32 or e.name not in TIED)]
    entries = entries[part::PARTS] if SAMPLES else chance.sample(entries, 40)
    matched, problems = 0, []
    for entry in entries:
        samples = [((s.input, *s.args), s.kwargs) for s in entry.sample_inputs(device, dtype)]
        samples = samples if SAMPLES == "all" else chance.sample(samples, min(len(samples), int(SAMPLES or 6)))
        if device == "cuda" and dtype == torch.int64:
            samples = [sample for sample in samples if not divides_by_zero(entry, sample)]
        found = problems_of(entry, samples, device) if samples else None
        matched += found == []
        problems += (found or [])[:2]
    print(f"{matched} of {len(entries)} entries match on every sample")
    assert not problems, "\n".join(problems)
    assert matched >= len(entries) / 2
