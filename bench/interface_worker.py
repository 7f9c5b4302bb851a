"""The parts of bench.interfaces that need PyTorch. Each has a process, which times its own imports."""

import dataclasses
import importlib
import resource
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bench import report
from bench.turns import Turns

_BUFFERS = 4
_STEP_SECONDS = 900


@dataclasses.dataclass(frozen=True)
class Task:
    case: str
    device: str
    calls: int
    overlap: bool
    shared: Path  # by all the workers

    @property
    def folder(self) -> Path:
        return self.shared / self.case


class _Worker:
    def __init__(self, task: Task) -> None:
        self.task, self.turns = task, Turns(task.shared, _STEP_SECONDS)
        self.turn = self.turns.together if task.overlap else self.turns.alone
        self.figures: dict[str, Any] = {}
        with self.turn():
            importlib.import_module("torch").set_grad_enabled(False)
            start = time.perf_counter()
            self.cupola = importlib.import_module("cupola")
            self.import_seconds = time.perf_counter() - start
            self._make_model()

    def _make_model(self) -> None:
        import torch

        from bench import timing, zoo

        if self.task.case not in zoo.CASES:
            raise SystemExit(f"no case is called {self.task.case}")
        self.timing, case, device = timing, zoo.CASES[self.task.case], self.task.device
        dtype = case.dtype if device == "cuda" else torch.float32
        self.model = case.model(device, dtype)
        self.buffers = [case.inputs(device, dtype, seed) for seed in range(_BUFFERS)]

    def timed(self, key: str, work: Callable[[], Any]) -> Any:
        value, seconds = self.timing.once(work, self.task.device)
        self.figures[key] = seconds * (1e3 if key.endswith("_ms") else 1)
        return value

    def compile(self, model: Any, **settings: Any) -> Any:
        return self.cupola.compile(model, inputs=self.buffers[0], require_full_compilation=True, **settings)

    def time_calls(self, function: Callable[..., Any]) -> None:
        self.figures["call_ms"] = self.timing.latency(function, self.buffers, self.task.device, self.task.calls)["ms"]
        self.figures["peak_bytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def files(worker: _Worker) -> None:
    """Fills the cache, and writes what the other interfaces start from."""
    import numpy
    import torch

    folder, (x,) = worker.task.folder, worker.buffers[0]
    with worker.turn():
        worker.cupola.save(worker.timed("cold_s", lambda: worker.compile(worker.model)), folder / "model.cupola")
    worker.turns.wait_for_the_others()
    with worker.turn():
        torch.export.save(worker.cupola.dynamo.trace(worker.model, [x]), folder / "model.pt2")
        numpy.save(folder / "input.npy", (x.float() if x.dtype == torch.bfloat16 else x).contiguous().cpu().numpy())
        (folder / "spec").write_text(f"({','.join(map(str, x.shape))}){'' if x.is_contiguous() else '%nhwc'}")


def python(worker: _Worker) -> None:
    from bench.weights import randomise

    cupola, model, inputs = worker.cupola, worker.model, worker.buffers[0]
    worker.figures["start_s"] = worker.import_seconds
    worker.turns.wait_for_the_others()
    with worker.turn():
        worker.timed("cached_s", lambda: worker.compile(model))
        worker.timed("repeated_s", lambda: worker.compile(model))
        fast = worker.timed("load_s", lambda: cupola.load(worker.task.folder / "model.cupola", worker.task.device))
        worker.timed("first_call_ms", lambda: fast(*inputs))
    with worker.turns.alone():
        worker.time_calls(fast)
    with worker.turn():
        weights = randomise(model, inputs, seed=1).state_dict()
        worker.timed("refit_s", lambda: fast.refit(weights))
        cupola.accuracy.assert_matches(fast, model, *inputs)


def torch_compile(worker: _Worker, immutable_weights: bool = False) -> None:
    import torch

    options: dict[str, Any] = {"require_full_compilation": True, "immutable_weights": immutable_weights}
    fast = torch.compile(worker.model, backend=worker.cupola.dynamo.backend, options=options)
    with worker.turn():
        worker.timed("cold_s", lambda: fast(*worker.buffers[0]))
    worker.turns.wait_for_the_others()
    with worker.turns.alone():
        worker.time_calls(fast)


def immutable(worker: _Worker) -> None:
    torch_compile(worker, immutable_weights=True)


def torchscript(worker: _Worker) -> None:
    import torch

    from cupola import _jit

    class FirstResult(torch.nn.Module):
        """A trace returns only tensors."""

        def __init__(self) -> None:
            super().__init__()
            self.model = worker.model

        def forward(self, x: torch.Tensor) -> Any:
            result = self.model(x)
            return result if isinstance(result, torch.Tensor) else result[0]

    with worker.turn(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        traced = _jit.trace(FirstResult().eval(), worker.buffers[0], check_trace=False)
    worker.turns.wait_for_the_others()
    with worker.turn():
        _jit.save(worker.timed("cached_s", lambda: worker.compile(traced)), str(worker.task.folder / "model.ts"))
        torch.save(worker.buffers[0][0], worker.task.folder / "input.pt")


PARTS = {part.__name__: part for part in (files, python, torch_compile, immutable, torchscript)}


def work(part: str, task: Task) -> None:
    worker = _Worker(task)
    PARTS[part](worker)
    report.write_json(task.folder / f"{part}.json", worker.figures)
