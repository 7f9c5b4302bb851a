"""Every kernel that the test models generate must compile for each generation of GPU. NVRTC needs no GPU for that."""

import functools

import pytest
import torch

from bench import zoo
from cupola._job import Job


@functools.cache
def program_of(name, dtype):
    case = zoo.CASES[name]
    return Job.of(case.model("cpu", dtype), (case.inputs("cpu", dtype), {}), {}).native()


@pytest.mark.parametrize("architecture", ["sm_75", "sm_87", "sm_90a", "sm_120"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", [case.name for case in zoo.SMALL])
def test_kernels_compile(name, dtype, architecture):
    assert program_of(name, dtype).compile_cuda_kernels(architecture) > 0
