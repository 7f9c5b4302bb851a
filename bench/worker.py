"""Measures one case, in a process of its own: `python -m bench.worker FOLDER CASE`."""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import functools
import json
import math
import multiprocessing
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import cupola
from bench import report, timing
from bench.peers import PEERS, graphed
from bench.turns import Turns
from bench.zoo import CASES

_BUFFERS = 4
_SECONDS_FOR_TIMING = 30
_ROUNDS = 5


class Measurement:
    def __init__(self, folder: Path, name: str, options: argparse.Namespace) -> None:
        self.folder, self.options, self.case = folder, options, CASES[name]
        self.device: str = options.device
        dtype = options.dtype or ("float32" if self.device == "cpu" else str(self.case.dtype).removeprefix("torch."))
        self.dtype: torch.dtype = getattr(torch, dtype)
        self.result: dict[str, Any] = {"shape": self.case.shape, "dtype": dtype, "cupola": {}}
        self.result["peers"] = {peer: {} for peer in options.peers}
        self.compiled: cupola.CompiledModule | None = None
        self.contenders: list[tuple[dict[str, Any], Callable[..., Any]]] = []  # on a CPU, each with its entry

    def write(self) -> None:
        report.write_json(self.folder / f"{self.case.name}.json", self.result)

    @contextlib.contextmanager
    def recording(self, entry: dict[str, Any], step: str) -> Iterator[None]:
        """Notes a failure and goes on. Should the process die instead, the file already says where."""
        earlier = entry.get("failed")
        entry["failed"] = earlier or f"{step} did not finish"
        self.write()
        try:
            yield
            if not earlier:
                del entry["failed"]
        except Exception as error:
            traceback.print_exc()
            entry["failed"] = earlier or f"{step}: {type(error).__name__}: {error}"
        self.write()

    def timed(self, entry: dict[str, Any], key: str, work: Callable[[], Any]) -> Any:
        value, entry[key] = timing.once(work, self.device)
        return value

    def time_calls(self, entry: dict[str, Any], function: Callable[..., Any]) -> None:
        entry |= timing.latency(function, self.buffers, self.device, self.options.calls)
        if self.device == "cpu":
            self.contenders.append((entry, function))

    def time_in_rounds(self) -> None:
        """A shared processor's speed changes from minute to minute, so all contenders are timed again, in turn."""
        calls = math.ceil(self.options.calls / _ROUNDS)
        rounds = [
            [timing.latency(function, self.buffers, self.device, calls) for _, function in self.contenders]
            for _ in range(_ROUNDS)
        ]
        for (entry, _), *figures in zip(self.contenders, *rounds, strict=True):
            entry |= {key: statistics.median(each[key] for each in figures) for key in figures[0]}
        self.write()

    @functools.cached_property
    def baselines(self) -> list[cupola.accuracy.Baseline]:
        return [cupola.accuracy.baseline(self.model, inputs) for inputs in self.buffers[:2]]

    def make_model(self) -> None:
        self.model = self.case.model(self.device, self.dtype)
        self.buffers = [self.case.inputs(self.device, self.dtype, seed) for seed in range(_BUFFERS)]

    def prepare(self) -> None:
        if self.case.name not in self.options.quick:
            # It imports and makes its model now, while nothing is timed.
            self.new_process = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            self.new_process.submit(_await_compile, self.folder, self.case.name, self.options).result()
        self.make_model()
        if self.device == "cuda":
            self.result["gpu"] = torch.cuda.get_device_name()
        # PyTorch keeps the first cuDNN algorithm that it picks, so eager as a peer must run before the baseline does.
        if not self.options.peers:
            _ = self.baselines
        with self.recording(self.result["cupola"], "export"):
            export = functools.partial(cupola.dynamo.trace, self.model, self.buffers[0])
            self.program = self.timed(self.result["cupola"], "export_s", export)

    def settings(self, check: bool = False) -> dict[str, Any]:
        settings: dict[str, Any] = {"check": check, "require_full_compilation": True}
        if self.case.narrow is not None:
            calibration = [self.case.inputs(self.device, self.dtype, _BUFFERS + seed) for seed in range(2)]
            settings |= {"enabled_precisions": {self.dtype, self.case.narrow}, "calibrator": calibration}
        return settings | dict(self.options.settings)

    def compile(self) -> None:
        if "failed" not in self.result["cupola"]:
            with self.recording(self.result["cupola"], "compile"):
                build = functools.partial(cupola.dynamo.compile, self.program, self.buffers[0], **self.settings())
                self.compiled = self.timed(self.result["cupola"], "build_s", build)

    def whole_compile_seconds(self, check: bool) -> float:
        whole = functools.partial(cupola.compile, self.model, inputs=self.buffers[0], **self.settings(check))
        return timing.once(whole, self.device)[1]

    def measure_ours(self) -> None:
        entry, compiled = self.result["cupola"], self.compiled
        if compiled is None:
            return
        with self.recording(entry, "timing"):
            self.time_calls(entry, compiled)
            baselines = self.baselines
            if self.case.narrow is not None:
                entry["precision"] = compiled.inspect()["precision"]
                baselines = [dataclasses.replace(each, floor=entry["precision"]["budget"]) for each in baselines]
            pairs = zip(self.buffers, baselines, strict=False)
            verdict = cupola.accuracy.judge([(compiled(*inputs), expected) for inputs, expected in pairs])
            entry["accuracy"] = dataclasses.asdict(verdict)
            if self.options.profile:
                entry["engine"] = compiled.inspect()
        if self.case.name in self.options.quick:
            return
        with self.recording(entry, "cached compile"), self.new_process:
            entry["cached_s"] = self.whole_compile_seconds(check=False)
            entry["checked_s"] = self.new_process.submit(_compile_with_check).result()
        with self.recording(entry, "save and load"):
            self.measure_loading(compiled)

    def measure_loading(self, compiled: cupola.CompiledModule) -> None:
        entry, path = self.result["cupola"], self.folder / f"{self.case.name}.cupola"
        cupola.save(compiled, path)
        entry["file_bytes"] = path.stat().st_size
        before = timing.device_bytes_outside_torch() if self.device == "cuda" else 0
        loaded = self.timed(entry, "load_s", lambda: cupola.load(path, self.device))
        results = [loaded(*inputs) for inputs in self.buffers]
        if self.device == "cuda":
            outputs = sum(tensor.nbytes for tensor in torch.utils._pytree.tree_leaves(results[0]))
            entry["device_bytes"] = timing.device_bytes_outside_torch() - before + outputs
            self.result["eager_peak_bytes"] = timing.eager_peak_bytes(self.model, self.buffers[0])
        path.unlink()

    def prepare_peer(self, name: str) -> Any:
        entry = self.result["peers"][name]
        with self.recording(entry, "compile"):
            return self.timed(entry, "compile_s", lambda: PEERS[name].prepare(self.model, self.buffers))
        return None

    def measure_peer(self, name: str, function: Any) -> None:
        if function is None:
            return
        entry = self.result["peers"][name]
        with self.recording(entry, "timing"):
            function = graphed(function, self.buffers) if PEERS[name].in_graph and self.device == "cuda" else function
            self.time_calls(entry, function)

    def profile(self) -> None:
        """Comes last, because the profiler slows every later launch in its process."""
        if self.options.profile and self.device == "cuda" and self.compiled is not None:
            with self.recording(self.result["cupola"], "profile"):
                self.result["cupola"]["kernels"] = timing.kernels(self.compiled, self.buffers)

    def run(self, turns: Turns) -> None:
        options = self.options
        with turns.together(), self.recording(self.result, "building the model"):
            self.prepare()
            if options.overlap:
                self.compile()
        if "failed" in self.result:
            return

        slow = [name for name in options.peers if PEERS[name].slow]
        with turns.alone():
            if not options.overlap:
                self.compile()
            torch.backends.cudnn.benchmark = True
            for name in options.peers:
                if name not in slow:
                    self.measure_peer(name, self.prepare_peer(name))
            torch.backends.cudnn.benchmark = False
            self.measure_ours()
            torch.backends.cudnn.benchmark = True
            if not slow:
                self.profile()
        # Even a process that only exits would disturb the others' timing and their count of memory.
        turns.wait_for_the_others()

        # A slow peer comes late, so that its deadline, which ends the process, loses no other figure.
        for name in slow:
            # No peer is timed while another compiles, so the slowest must give up before the whole run does.
            time_left = max(options.ends_at - time.time() - _SECONDS_FOR_TIMING, 1)
            with turns.together(min(options.peer_deadline, time_left)):
                function = self.prepare_peer(name)
            with turns.alone():
                self.measure_peer(name, function)
        if len(self.contenders) > 1:
            with turns.alone():
                self.time_in_rounds()
        if slow:
            with turns.alone():
                self.profile()


_awaiting: list[Measurement] = []  # in the process that times its first compile


def _await_compile(folder: Path, name: str, options: argparse.Namespace) -> None:
    torch.set_grad_enabled(False)
    _awaiting.append(Measurement(folder, name, options))
    _awaiting[0].make_model()


def _compile_with_check() -> float:
    return _awaiting[0].whole_compile_seconds(check=True)


def main() -> None:
    folder, name = Path(sys.argv[1]), sys.argv[2]
    options = argparse.Namespace(**json.loads((folder / "options").read_text()))
    if CASES[name].lowers in options.cases:
        options.peers = []
    with torch.no_grad():
        Measurement(folder, name, options).run(Turns(folder, options.step_deadline))


if __name__ == "__main__":
    main()
