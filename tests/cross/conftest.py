import pytest
import torch


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """No one code page holds all the letters of its name."""
    path = tmp_path_factory.mktemp("cross") / "a földer 模型"
    path.mkdir()
    return path


def pytest_runtest_setup():
    torch.manual_seed(0)
