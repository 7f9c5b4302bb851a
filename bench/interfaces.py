"""Times one model through every interface, from the import to a refit, and lists the worst gaps first."""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bench import interface_worker, programs, report
from bench.interface_worker import Task

Figures = dict[str, Any]
_DEFAULT_CASES = {"cpu": ["bert-small", "resnet50-1"], "cuda": ["resnet50-1", "bert-32"]}
_COLUMNS = {
    "call ms": ("call_ms", ".3f", 1),
    "gap": ("gap", ".2f", 1),
    "start s": ("start_s", ".2f", 1),
    "cold s": ("cold_s", ".1f", 1),
    "cached s": ("cached_s", ".2f", 1),
    "repeated s": ("repeated_s", ".2f", 1),
    "load s": ("load_s", ".2f", 1),
    "first call ms": ("first_call_ms", ".1f", 1),
    "refit s": ("refit_s", ".2f", 1),
    "peak MiB": ("peak_bytes", ".0f", 2**20),
}


def _from_worker(task: Task, part: str) -> Figures:
    path = task.folder / f"{part}.json"
    if not path.exists():
        raise RuntimeError(f"its worker '{part}' failed")
    return dict(json.loads(path.read_text()))


def _python(task: Task) -> Figures:
    return _from_worker(task, "files") | _from_worker(task, "python")


def _torchscript(task: Task) -> Figures:
    compiling = _from_worker(task, "torchscript")
    run = programs.run("cupola_time_script", task.folder / "model.ts", task.folder / "input.pt", task.calls)
    return compiling | dict(json.loads(run.output)) | {"peak_bytes": run.peak_bytes}


def _c_abi(task: Task) -> Figures:
    engine, calls = task.folder / "model.cupola", task.calls
    run = programs.run("cupola", "bench", engine, "-d", task.device, "-n", calls, "--warmup", calls // 2, "--json")
    timed = json.loads(run.output)
    return {
        "call_ms": timed["latency_ms"]["p50"],
        "load_s": timed["load_seconds"],
        "first_call_ms": timed["first_call_ms"],
        "peak_bytes": run.peak_bytes,
    }


def _command(task: Task) -> Figures:
    """Whole processes, so a call includes the start, the load and the files."""
    folder, engine = task.folder, task.folder / "command.cupola"
    _from_worker(task, "files")
    start = programs.run("cupola", "--version")
    built = programs.run(
        "cupola", "compile", folder / "model.pt2", engine, (folder / "spec").read_text(), "-d", task.device
    )
    run = programs.run("cupola", "run", engine, "-d", task.device, "--input", folder / "input.npy", "-o", folder / "y")
    return {
        "start_s": start.seconds,
        "cached_s": built.seconds,
        "first_call_ms": 1e3 * run.seconds,
        "peak_bytes": max(built.peak_bytes, run.peak_bytes),
    }


_INTERFACES: dict[str, Callable[[Task], Figures]] = {
    "Python": _python,
    "torch.compile": lambda task: _from_worker(task, "torch_compile"),
    "immutable_weights": lambda task: _from_worker(task, "immutable"),
    "TorchScript": _torchscript,
    "C ABI": _c_abi,
    "command": _command,
}


def ranked(rows: list[Figures]) -> list[Figures]:
    """Adds each call's time over the best for its case, and sorts by that. Failures come first."""
    for row in rows:
        if "call_ms" in row:
            times = [other["call_ms"] for other in rows if other["case"] == row["case"] and "call_ms" in other]
            row["gap"] = row["call_ms"] / min(times)
    return sorted(rows, key=lambda row: ("failed" not in row, -row.get("gap", 0)))


def table(rows: list[Figures]) -> str:
    names = [f"{row['case']}, {row['interface']}" for row in rows]
    cells = [[report.cell(row.get(key), style, unit) for key, style, unit in _COLUMNS.values()] for row in rows]
    lines = report.aligned([["", *_COLUMNS], *([name, *row] for name, row in zip(names, cells, strict=True))])
    notes = [f"FAILED {name}: {row['failed']}" for name, row in zip(names, rows, strict=True) if "failed" in row]
    return "\n".join(notes + lines)


def _measure(tasks: list[Task]) -> list[Figures]:
    process = multiprocessing.get_context("spawn").Process
    workers = [
        process(target=interface_worker.work, args=(part, task)) for task in tasks for part in interface_worker.PARTS
    ]
    for task in tasks:
        task.folder.mkdir()
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    rows = []
    for task in tasks:
        for interface, measure in _INTERFACES.items():
            try:
                figures = measure(task)
            except RuntimeError as error:
                figures = {"failed": str(error)}
            rows.append({"case": task.case, "interface": interface} | figures)
    return rows


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench.interfaces", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", help="as bench/zoo.py names them (default: a small input and a large one)")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="(%(default)s)")
    add("--calls", type=int, default=100, help="timed calls for each figure (%(default)s)")
    add("--overlap", action="store_true", help="all but the calls run side by side: quicker, but it disturbs times")
    add("--output", type=Path, default=Path("build/interfaces.json"), help="(%(default)s)")
    options = parser.parse_args()
    if options.calls < 1:
        parser.error("--calls must be positive")
    return options


def main() -> int:
    options = _parse()
    if (bridge := programs.BUILD / "lib" / "libcupola_torch.so").exists():
        os.environ.setdefault("CUPOLA_BRIDGE", str(bridge))
    with tempfile.TemporaryDirectory(prefix="cupola-bench-") as folder:
        os.environ["CUPOLA_CACHE_DIR"] = str(Path(folder) / "cache")
        cases = dict.fromkeys(options.cases or _DEFAULT_CASES[options.device])
        tasks = [Task(case, options.device, options.calls, options.overlap, Path(folder)) for case in cases]
        rows = ranked(_measure(tasks))
    options.output.parent.mkdir(parents=True, exist_ok=True)
    report.write_json(options.output, {"device": options.device, "overlap": options.overlap, "rows": rows})
    print(f"Wrote {options.output}.\n{table(rows)}")
    return int(any("failed" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
