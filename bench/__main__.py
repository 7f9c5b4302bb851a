"""Times Cupola beside its peers, checks its accuracy in the same run, and writes JSON.

Each case has a process. They build and export side by side, and take turns at whatever is timed.
"""

import argparse
import contextlib
import importlib.util
import json
import math
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import cupola
from bench import report
from bench.peers import PEERS
from bench.zoo import CASES, SUITES

_SUITES = {suite: [case.name for case in cases] for suite, cases in SUITES.items()}
_SUITES["table"] = _SUITES["batch-one"] + _SUITES["large"]


def _cases_in(words: list[str]) -> list[str]:
    return list(dict.fromkeys(name for word in words for name in _SUITES.get(word, [word])))


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("bench", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", help=f"suites ({', '.join(_SUITES)}) or cases ({', '.join(CASES)})")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--dtype", choices=["float32", "float16", "bfloat16"], help="default: the case's own, or float32 on the CPU")
    add("--peers", help=f"'none', or some of {','.join(PEERS)} (default: all that are installed for the device)")
    add("--output", type=Path, default=Path("build/bench.json"), help="rewritten as results come (%(default)s)")
    add("--calls", type=int, default=200, help="timed calls for each figure (%(default)s)")
    add("--jobs", type=int, help="cases at a time (default: one for each core)")
    add("--profile", action="store_true", help="list the GPU kernels of one call, and keep each engine's description")
    add("--quick", nargs="*", metavar="CASE", help="leave out the cached compile, load and memory: of these, or of all")
    add("--overlap", action="store_true", help="compile side by side: quicker, but it disturbs tuning and build times")
    add("--keep-cache", action="store_true", help="use Cupola's usual cache, so that the build may not be cold")
    add("--settings", type=json.loads, default={}, metavar="JSON", help="passed to cupola.compile")
    add("--peer-deadline", type=float, default=900, metavar="S", help="go on without a peer that compiles for longer")
    add("--step-deadline", type=float, default=600, metavar="S", help="give up on a case when one step takes longer")
    add("--deadline", type=float, default=math.inf, metavar="S", help="then stop, and report what there is")
    options = parser.parse_args()

    options.cases = _cases_in(options.cases or ["table" if options.device == "cuda" else "batch-one"])
    options.quick = [] if options.quick is None else _cases_in(options.quick) or options.cases
    usable = [name for name, p in PEERS.items() if options.device in p.devices and importlib.util.find_spec(p.needs)]
    options.peers = {None: usable, "none": []}.get(options.peers, (options.peers or "").split(","))
    if unknown := [name for name in options.cases + options.quick if name not in CASES]:
        parser.error(f"no case or suite is called {unknown[0]}")
    if unknown := [name for name in options.peers if name not in usable]:
        parser.error(f"{unknown[0]} is not a peer here; those for {options.device} are {', '.join(usable)}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    options.ends_at = time.time() + options.deadline
    options.jobs = min(len(options.cases), options.jobs or os.cpu_count() or 1)
    if options.calls < 1 or options.jobs < 1:
        parser.error("--calls and --jobs must be positive")
    return options


def _start(name: str, folder: Path, options: argparse.Namespace) -> "subprocess.Popen[bytes]":
    environment = dict(os.environ)
    environment.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(max(2, 2 * (os.cpu_count() or 1) // options.jobs)))
    environment["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    if not options.keep_cache:
        environment["CUPOLA_CACHE_DIR"] = str(folder / f"{name}.cache")
    with (folder / f"{name}.log").open("wb") as log:
        # A process group of its own, so that Inductor's compilers can be ended with it.
        command = [sys.executable, "-m", "bench.worker", str(folder), name]
        return subprocess.Popen(command, env=environment, stdout=log, stderr=log, preexec_fn=os.setpgrp)


def _end(worker: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(worker.pid, signal.SIGKILL)
    worker.wait()


def _publish(folder: Path, options: argparse.Namespace) -> dict[str, report.Result]:
    results = {}
    for name in options.cases:
        path, log = folder / f"{name}.json", folder / f"{name}.log"
        result = results[name] = json.loads(path.read_text()) if path.exists() else {}
        result["log"] = log.read_text(errors="replace")[-20_000:] if log.exists() else ""
    for name, result in results.items():
        if CASES[name].lowers in results:
            result["peers"] = results[CASES[name].lowers].get("peers", {})
        result["speed_up"] = report.speed_up(result)
    versions = {"cupola": cupola.__version__, "torch": torch.__version__, "python": platform.python_version()}
    document = {
        "machine": {"processor": platform.machine(), "cores": os.cpu_count(), **versions},
        "options": {key: str(value) for key, value in vars(options).items()},
        "geometric_means": report.geometric_means(results, _SUITES),
        "cases": results,
    }
    report.write_json(options.output, document)
    return results


def _supervise(folder: Path, options: argparse.Namespace) -> None:
    start = time.monotonic()
    waiting = list(options.cases)
    running: dict[str, subprocess.Popen[bytes]] = {}
    announced: set[str] = set()
    stamps: list[int] = []
    try:
        while (waiting or running) and time.monotonic() - start < options.deadline:
            # Whole waves, since a newcomer would wait for the others' slow peers before its own could begin.
            if not running:
                running = {name: _start(name, folder, options) for name in waiting[: options.jobs]}
                del waiting[: options.jobs]
            time.sleep(0.5)
            for name in [name for name, worker in running.items() if worker.poll() is not None]:
                _end(running.pop(name))
            previous, stamps = stamps, [path.stat().st_mtime_ns for path in sorted(folder.glob("*.json"))]
            if stamps == previous:
                continue
            for name, result in _publish(folder, options).items():
                if name not in announced and "ms" in result.get("cupola", {}):
                    announced.add(name)
                    print(f"[{time.monotonic() - start:4.0f} s] {name}: {result['cupola']['ms']:.3f} ms", flush=True)
    except KeyboardInterrupt:
        print("Interrupted.")
    finally:
        # A second interrupt, such as `timeout` sends, would leave the other workers running.
        for interrupt in (signal.SIGINT, signal.SIGTERM):
            signal.signal(interrupt, signal.SIG_IGN)
        for worker in running.values():
            _end(worker)


def main() -> int:
    options = _parse()
    options.output.parent.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="cupola-bench-") as temporary:
        folder = Path(temporary)
        (folder / "options").write_text(json.dumps(vars(options), default=str))
        _supervise(folder, options)
        results = _publish(folder, options)

    for name, result in results.items():
        if "kernels" in result.get("cupola", {}):
            print(report.profile(name, result["cupola"]["kernels"]))
    failed = [name for name, result in results.items() if report.problems(result)]
    for name in failed:
        print(f"The end of {name}'s log:\n{results[name]['log'][-800:]}")
    print(f"Wrote {options.output}. {next((r['gpu'] for r in results.values() if 'gpu' in r), options.device)}:")
    print(report.table(results, options.peers, report.geometric_means(results, _SUITES)))
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
