"""How engines run, for the whole process."""

import contextlib
from collections.abc import Iterator
from typing import TypeVar

from cupola import _native

__all__ = ["enable_cudagraphs", "get_cudagraphs_mode", "set_cudagraphs_mode"]

Module = TypeVar("Module")


def set_cudagraphs_mode(mode: bool) -> None:
    """They are on at first. While they are off, an engine launches its kernels one by one."""
    _native.set_cuda_graphs(bool(mode))


def get_cudagraphs_mode() -> bool:
    return _native.get_cuda_graphs()


@contextlib.contextmanager
def enable_cudagraphs(module: Module) -> Iterator[Module]:
    """Turns CUDA graphs on for a block, and gives `module`."""
    before = get_cudagraphs_mode()
    set_cudagraphs_mode(True)
    try:
        yield module
    finally:
        set_cudagraphs_mode(before)
