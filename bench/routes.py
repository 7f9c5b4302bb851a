"""Times the TorchScript route against the export route: `python -m bench.routes [CASE...]`."""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch

import cupola
from bench import timing
from bench.turns import Turns
from bench.zoo import CASES
from cupola import _jit

_MOST_RATIO = 1.1
_ROUNDS = 3
_STEP_SECONDS = 600


class _OneResult(torch.nn.Module):
    """A trace returns only tensors, so both routes get a model that does."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> Any:
        result = self.model(x)
        return result if isinstance(result, torch.Tensor) else result[0]


@torch.no_grad()
def _measure(name: str, device: str, calls: int, folder: Path) -> None:
    warnings.simplefilter("ignore")
    case, turns = CASES[name], Turns(folder, _STEP_SECONDS)
    dtype = case.dtype if device == "cuda" else torch.float32
    with turns.together():
        model = _OneResult(case.model(device, dtype)).eval()
        buffers = [case.inputs(device, dtype, seed) for seed in range(4)]
        sources = {"export": model, "TorchScript": _jit.trace(model, buffers[0], check_trace=False)}
        routes = {
            route: cupola.compile(source, inputs=buffers[0], check=False, require_full_compilation=True)
            for route, source in sources.items()
        }
        for fast in routes.values():
            cupola.accuracy.assert_matches(fast, model, *buffers[1])
    turns.wait_for_the_others()
    with turns.alone():
        # They take turns, so that a drifting clock favours neither.
        rounds = [[timing.latency(f, buffers, device, calls)["ms"] for f in routes.values()] for _ in range(_ROUNDS)]
    exported, scripted = map(statistics.median, zip(*rounds, strict=True))
    print(f"{name:12} export {exported:.3f} ms, TorchScript {scripted:.3f} ms, ratio {scripted / exported:.3f}")
    sys.exit(scripted > _MOST_RATIO * exported)


def main() -> int:
    parser = argparse.ArgumentParser(description=f"Fails where TorchScript takes over {_MOST_RATIO} times as long.")
    parser.add_argument("cases", nargs="*", default=["resnet50-1", "bert-1"], help="as bench/zoo.py names them")
    parser.add_argument("--calls", type=int, default=200)
    options = parser.parse_args()
    if unknown := set(options.cases) - CASES.keys():
        parser.error(f"unknown case '{unknown.pop()}'")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with tempfile.TemporaryDirectory() as folder:
        start = multiprocessing.get_context("spawn").Process
        workers = [start(target=_measure, args=(name, device, options.calls, Path(folder))) for name in options.cases]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
    return int(any(worker.exitcode != 0 for worker in workers))


if __name__ == "__main__":
    sys.exit(main())
