"""Measurements of one callable."""

import collections
import gc
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

Buffers = Sequence[tuple[torch.Tensor, ...]]
# An idle GPU needs a while to raise its clocks.
_WARM_UP_SECONDS = 0.2


def synchroniser(device: str) -> Callable[[], None]:
    return torch.cuda.synchronize if device == "cuda" else lambda: None


def once(work: Callable[[], Any], device: str) -> tuple[Any, float]:
    """The work's result, and the seconds until the device has finished it."""
    start = time.perf_counter()
    value = work()
    synchroniser(device)()
    return value, time.perf_counter() - start


def latency(function: Callable[..., Any], buffers: Buffers, device: str, calls: int) -> dict[str, float]:
    """What a caller waits, on the host's clock. Inputs rotate and recent outputs stay alive, as they do in use."""
    synchronise = synchroniser(device)
    recent: collections.deque[Any] = collections.deque(maxlen=len(buffers))
    waits: list[float] = []
    returns: list[float] = []
    warm_up = 0
    warm_at = time.perf_counter() + _WARM_UP_SECONDS
    while len(waits) < warm_up + calls:
        if warm_up < max(len(buffers), calls // 10) or time.perf_counter() < warm_at:
            warm_up += 1
        inputs = buffers[len(waits) % len(buffers)]
        start = time.perf_counter()
        result = function(*inputs)
        returned = time.perf_counter()
        synchronise()
        waits.append(1e3 * (time.perf_counter() - start))
        returns.append(1e3 * (returned - start))
        recent.append(result)
    ordered = sorted(waits[warm_up:])
    return {
        "ms": statistics.median(ordered),
        "p10_ms": ordered[calls // 10],
        "p90_ms": ordered[9 * calls // 10],
        "return_ms": statistics.median(returns[warm_up:]),
    }


def kernels(function: Callable[..., Any], buffers: Buffers) -> list[dict[str, Any]]:
    """The GPU's work in one call, in launch order, in microseconds."""
    from torch.profiler import ProfilerActivity, profile

    pause = 0.02
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for inputs in buffers:
            time.sleep(pause)
            function(*inputs)
            torch.cuda.synchronize()
    events = [event for event in profiler.events() if event.device_type.name == "CUDA"]
    spans = sorted((event.time_range.start, event.time_range.end, event.name) for event in events)
    # The first calls pay for the profiler's start, so keep what follows the last pause.
    starts = [i for i in range(1, len(spans)) if spans[i][0] - spans[i - 1][1] > 0.9e6 * pause]
    spans = spans[max(starts, default=0) :]

    rows = []
    origin = finished = spans[0][0] if spans else 0.0
    for start, end, name in spans:
        # Kernels overlap under dependent launch. `adds` is how much later each makes the call end.
        adds = max(end - finished, 0.0)
        rows.append(
            {"name": name, "start": start - origin, "duration": end - start, "gap": start - finished, "adds": adds}
        )
        finished += adds
    return rows


def eager_peak_bytes(model: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> int:
    """The weights, and the most that a call allocates at once."""
    weights = sum(tensor.nbytes for tensor in [*model.parameters(), *model.buffers()])
    # PyTorch keeps cuBLAS's workspace from earlier calls. Dropping it makes this call count its own.
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model(*inputs)
    return weights + torch.cuda.max_memory_allocated() - before


def device_bytes_outside_torch() -> int:
    """Counts every process on the GPU, so it means something only while the others stand still."""
    gc.collect()
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()
