"""The benchmark runs, and reports failures as failures. No figure is judged."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import cupola
from bench import interfaces, overhead, programs, report
from binaries import BUILD, SOURCE, execute


def run_benchmark(tmp_path, *arguments):
    output = tmp_path / "bench.json"
    command = [sys.executable, "-m", "bench", "convnext-small", "--calls=3", f"--output={output}", *arguments]
    process = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    return process, json.loads(output.read_text())["cases"]["convnext-small"]


@pytest.mark.slow
def test_a_peer_that_misses_its_deadline_loses_nothing_else(device, tmp_path):
    slow_peer = "torchscript" if device == "cpu" else "inductor"
    arguments = [f"--device={device}", f"--peers=eager,{slow_peer}", "--peer-deadline=0.001"]
    process, result = run_benchmark(tmp_path, *arguments)
    assert process.returncode == 0, process.stdout
    assert result["cupola"]["accuracy"]["error"] <= result["cupola"]["accuracy"]["bound"]
    assert result["speed_up"] == result["peers"]["eager"]["ms"] / result["cupola"]["ms"]
    assert all(result["cupola"][key] > 0 for key in (*report.COSTS, "file_bytes"))
    assert f"has no {slow_peer} figure" in process.stdout


def test_a_wrong_answer_has_no_speed_up():
    right = {"cupola": {"ms": 1.0, "accuracy": {"problem": None}}, "peers": {"a": {"ms": 4.0}, "b": {"ms": 2.0}}}
    wrong = right | {"cupola": {"ms": 1.0, "accuracy": {"problem": "output is wrong"}}}
    results = {"right": right, "wrong": wrong}
    assert report.geometric_means(results, {"one": ["right"], "both": ["right", "wrong"]}) == {"one": 2.0}
    assert report.geometric_means({"right": right | {"peers": {"a": {"ms": 4.0}, "b": {}}}}, {"one": ["right"]}) == {}
    assert "FAILED wrong: output is wrong" in report.table(results, ["a", "b"], {})


@pytest.mark.slow
@pytest.mark.bridge
def test_every_interface_is_measured(tmp_path):
    if not cupola._bridge.is_for_this_pytorch(BUILD / "lib" / "libcupola_torch.so"):
        pytest.skip("the build's C++ programs are linked to another libtorch")
    command = [sys.executable, "-m", "bench.interfaces", "convnext-small", "--calls=3", "--overlap"]
    execute(
        *command, f"--output={tmp_path / 'out.json'}", cwd=SOURCE, env=os.environ | {"CUPOLA_BUILD_DIR": str(BUILD)}
    )
    rows = {row["interface"]: row for row in json.loads((tmp_path / "out.json").read_text())["rows"]}
    assert rows.pop("command")["first_call_ms"] > 0
    assert rows.keys() == {"Python", "torch.compile", "immutable_weights", "TorchScript", "C ABI"}
    assert min(row["gap"] for row in rows.values()) == 1
    assert all(row["peak_bytes"] > 0 for row in rows.values())


def test_failures_and_then_the_worst_gaps_come_first():
    times = [("a", "one", 2.0), ("a", "two", 3.0), ("b", "one", 1.0), ("b", "two", 0.25)]
    rows = [{"case": case, "interface": name, "call_ms": ms} for case, name, ms in times]
    rows = interfaces.ranked([*rows, {"case": "a", "interface": "three", "failed": "no program"}])
    assert [row.get("gap") for row in rows] == [None, 4, 1.5, 1, 1]
    assert interfaces.table(rows).startswith("FAILED a, three: no program")


def test_the_overhead_of_a_call_is_measured(device, monkeypatch):
    monkeypatch.setattr(programs, "BUILD", BUILD)
    times = overhead.measure(device, rounds=2)
    assert all(times[way] > 0 for way in ("bare", "c_abi", "python", "eager"))
