import os

import pytest
import torch

import cupola
from binaries import BUILD

# Many tests compare the bits of two builds, which a close race between tactics would upset. test_onednn.py undoes this.
os.environ.setdefault("CUPOLA_NO_ONEDNN", "1")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test once for each backend."""
    return request.param


def pytest_addoption(parser):
    parser.addoption("--random-graphs", type=int, default=80, help="how many random graphs to compare with eager")
    parser.addoption("--random-seed", type=int, default=0, help="the seed of the first random graph")
    parser.addoption("--endurance", action="store_true", help="make 100,000 calls and 50 compiles, and more on a GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("bridge"):
        # The build's own serves where it is for this PyTorch. Otherwise the package builds one.
        if cupola._bridge.is_for_this_pytorch(BUILD / "lib" / "libcupola_torch.so"):
            os.environ["CUPOLA_BRIDGE"] = str(BUILD / "lib" / "libcupola_torch.so")
        os.environ["CUPOLA_BRIDGE"] = str(cupola._bridge.path())


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
