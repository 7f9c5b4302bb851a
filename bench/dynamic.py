"""One BERT-base engine for batch 1 to 32 and length 8 to 512, beside static engines: `python -m bench.dynamic`.

Each engine is made in a process of its own. They export at once, and then one compiles kernels while another has the
GPU for tuning. This process loads their files and times them, with nothing else running.
"""

import argparse
import json
import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

# PyTorch is imported late, so that the workers need not wait for this process to import it.

Shape = tuple[int, int]
SMALLEST, OPTIMAL, LARGEST = (1, 8), (8, 128), (32, 512)
# Both ends, the commonest small size, and one that no kernel is tuned at.
OTHERS = [SMALLEST, (1, 128), (13, 200), LARGEST]
MOST_RATIO, MOST_EXTRA_MS = 1.25, 20.0


def _model(options: argparse.Namespace) -> Any:
    import torch

    from bench import zoo

    return zoo.CASES[options.case].model(options.device, torch.float16 if options.device == "cuda" else torch.float32)


def _make_engine(shape: Shape | None, path: Path, options: argparse.Namespace, turns: Any, gpu: Any) -> None:
    """`turns` are the events that give the cores to this worker and to the next."""
    import torch

    import cupola
    from cupola import _progress

    low, best, high = (SMALLEST, OPTIMAL, LARGEST) if shape is None else (shape, shape, shape)
    spec = cupola.Input(min_shape=low, opt_shape=best, max_shape=high, dtype=torch.int64)
    has_gpu = False

    def take_turns(_: object, phase: str, done: int = 0, total: int = 0) -> bool:
        nonlocal has_gpu
        if phase == "optimising" and done == total:
            turns[0].wait()
        if phase.startswith("tuning") and not has_gpu:
            turns[1].set()
            has_gpu = gpu.acquire()
        return True

    try:
        with mock.patch.object(_progress.Progress, "report", take_turns):
            fast = cupola.compile(_model(options), inputs=[spec], check=False, require_full_compilation=True)
    finally:
        turns[1].set()
        if has_gpu:
            gpu.release()
    cupola.save(fast, path)


def _measure(shapes: list[Shape], paths: list[Path], model: Any, options: argparse.Namespace) -> dict[str, Any]:
    import torch

    import cupola
    from bench import timing, zoo
    from cupola.accuracy import assert_matches

    def inputs(shape: Shape) -> list[tuple[torch.Tensor, ...]]:
        vocabulary = zoo.CASES[options.case].vocabulary or 2
        return [(torch.randint(1, vocabulary, shape, device=options.device),) for _ in range(4)]

    def one_call(tokens: torch.Tensor) -> float:
        timing.synchroniser(options.device)()
        start = time.perf_counter()
        dynamic(tokens)
        timing.synchroniser(options.device)()
        return 1e3 * (time.perf_counter() - start)

    dynamic = cupola.load(paths[0], options.device)
    chance = random.Random(0)
    drawn = [(chance.randint(1, LARGEST[0]), chance.randint(8, LARGEST[1])) for _ in range(options.new_sizes)]
    extra = {}
    # From small to large, so that as many calls as can must grow the engine's memory.
    for shape in sorted({*shapes, *drawn}, key=lambda shape: shape[0] * shape[1]):
        first, *later = [one_call(tokens) for (tokens,) in inputs(shape)]
        extra[f"{shape[0]}x{shape[1]}"] = max(first, *later) - min(later)

    rows = []
    for shape, path in zip(shapes, paths[1:], strict=True):
        buffers, engines = inputs(shape), (cupola.load(path, options.device), dynamic)
        calls = max(options.calls // (1 + shape[0] * shape[1] // 4096), 1)
        static_ms, dynamic_ms = (timing.latency(engine, buffers, options.device, calls)["ms"] for engine in engines)
        assert_matches(dynamic, model, *buffers[0])
        rows.append({"shape": shape, "static_ms": static_ms, "dynamic_ms": dynamic_ms, "ratio": dynamic_ms / static_ms})
    weights = [engine.inspect()["memory"]["weight_bytes"] / 2**20 for engine in engines]
    return {"shapes": rows, "first_call_extra_ms": extra, "weights_mib": weights, "groups": dynamic.inspect()["groups"]}


def _shape(text: str) -> Shape:
    batch, length = map(int, text.split("x"))
    return batch, length


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.dynamic", description=__doc__)
    parser.add_argument("--shapes", nargs="+", type=_shape, default=[OPTIMAL, *OTHERS], help="such as 8x128")
    parser.add_argument("--new-sizes", type=int, default=20, help="how many more sizes to time a first call at")
    parser.add_argument("--calls", type=int, default=200)
    parser.add_argument("--case", default="bert-1", help="the text model, from bench/zoo.py")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--json", type=Path, help="where to write the figures and the tactics")
    options = parser.parse_args()

    start = time.monotonic()
    context = multiprocessing.get_context("spawn")
    shapes = [None, *options.shapes]
    turns, gpu = [context.Event() for _ in range(len(shapes) + 1)], context.Lock()
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{index}.cupola") for index in range(len(shapes))]
        workers = [
            context.Process(
                target=_make_engine, args=(shape, path, options, turns[index : index + 2], gpu), daemon=True
            )
            for index, (shape, path) in enumerate(zip(shapes, paths, strict=True))
        ]
        for worker in workers:
            worker.start()
        model = _model(options)
        turns[0].set()
        for shape, worker in zip(shapes, workers, strict=True):
            worker.join()
            if worker.exitcode != 0:
                sys.exit(f"the engine for {shape or 'the range'} was not made")
            print(f"the engine for {shape or 'the range'} is made, after {time.monotonic() - start:.0f} s", flush=True)
        result = _measure(options.shapes, paths, model, options)

    print(f"{'shape':>10}{'static (ms)':>14}{'dynamic (ms)':>14}{'ratio':>8}")
    for row in result["shapes"]:
        print(
            f"{'{}x{}'.format(*row['shape']):>10}{row['static_ms']:14.3f}{row['dynamic_ms']:14.3f}{row['ratio']:8.2f}"
        )
    extra = result["first_call_extra_ms"]
    worst = max(extra, key=extra.get)
    print(f"An early call at a new size costs at most {extra[worst]:.1f} ms more (at {worst}; {len(extra)} sizes).")
    print(
        "Weights take {:.0f} MiB in a static engine, and {:.0f} MiB in the dynamic one.".format(*result["weights_mib"])
    )
    if options.json:
        options.json.write_text(json.dumps(result, indent=1))
    if extra[worst] >= MOST_EXTRA_MS or any(row["ratio"] > MOST_RATIO for row in result["shapes"]):
        sys.exit(f"The targets, a ratio of {MOST_RATIO} and {MOST_EXTRA_MS:.0f} ms, are not met.")


if __name__ == "__main__":
    main()
