"""How long new weights take to reach a compiled model: `python -m bench.refit`."""

import argparse
import copy
import statistics
import time

import torch

import cupola
from bench import zoo
from bench.weights import randomise


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.refit", description=__doc__)
    parser.add_argument("case", nargs="?", default="resnet50-1", choices=zoo.CASES)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    case, dtype = zoo.CASES[options.case], torch.float16 if options.device == "cuda" else torch.float32
    model, inputs = case.model(options.device, dtype), case.inputs(options.device, dtype)
    other = randomise(copy.deepcopy(model), inputs, seed=1)
    fast = cupola.compile(model, inputs=inputs, check=False)

    times = []
    for weights in [model.state_dict(), other.state_dict()] * 3:
        start, processor = time.perf_counter(), time.process_time()
        fast.refit(weights)
        times.append((time.perf_counter() - start, time.process_time() - processor))
    cupola.accuracy.assert_matches(fast, other, *inputs)
    waits, work = zip(*times, strict=True)
    print(
        f"{options.case} on {options.device}: a refit takes {statistics.median(waits):.3f} s, "
        f"at most {max(waits):.3f} s, and {statistics.median(work):.3f} s of processor time"
    )


if __name__ == "__main__":
    main()
