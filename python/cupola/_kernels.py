"""Runs a plugin's Python kernel on the engine's memory, and catches the mistakes that would spoil a result."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from cupola._eager import tensors_in


@contextlib.contextmanager
def surroundings(device: torch.device, stream: int) -> Iterator[None]:
    on_stream = torch.cuda.stream(_stream_at(device, stream)) if device.type == "cuda" else contextlib.nullcontext()
    # Outside inference mode, tensors count the writes to them.
    with on_stream, torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def run(kernel: Callable[..., Any], arguments: list[Any], keywords: dict[str, Any], capturable: bool) -> None:
    written = tensors_in(keywords)
    places = [(tensor.data_ptr(), tensor.shape) for tensor in written]
    is_recorded = capturable and written[0].is_cuda and torch.cuda.is_current_stream_capturing()
    with NoAllocations() if is_recorded else contextlib.nullcontext():
        returned = kernel(arguments, **keywords)
    if any(tensor._version > 0 for tensor in tensors_in(arguments)):
        raise ValueError("it wrote to an argument; a kernel may write only to `out` and `workspace`")
    if places != [(tensor.data_ptr(), tensor.shape) for tensor in written]:
        raise ValueError(f"it resized `out` or `workspace`, whose shapes are {[list(shape) for _, shape in places]}")
    if not _storages(returned) <= _storages(written):
        raise ValueError("it returned a new tensor; a kernel must write its results into `out`")


class NoAllocations(TorchDispatchMode):
    """PyTorch does not know of the engine's graph, and would hand out again memory that the graph goes on using."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = func(*args, **(kwargs or {}))
        if not _storages(results) <= _storages((args, kwargs)):
            raise ValueError(f"it is registered as capturable, but {func} allocates a tensor")
        return results


def _storages(tree: Any) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors_in(tree) if tensor.numel() > 0}


def _stream_at(device: torch.device, address: int) -> torch.cuda.Stream:
    for known in (torch.cuda.current_stream(device), torch.cuda.default_stream(device)):
        if known.cuda_stream == address:
            return known
    return torch.cuda.ExternalStream(address, device)
