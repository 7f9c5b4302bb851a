"""The benchmark runs, and reports failures as failures. No figure is judged."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from bench import report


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
    assert result["cupola"]["file_bytes"] > 0
    assert f"has no {slow_peer} figure" in process.stdout


def test_a_wrong_answer_has_no_speed_up():
    right = {"cupola": {"ms": 1.0, "accuracy": {"problem": None}}, "peers": {"a": {"ms": 4.0}, "b": {"ms": 2.0}}}
    wrong = right | {"cupola": {"ms": 1.0, "accuracy": {"problem": "output is wrong"}}}
    results = {"right": right, "wrong": wrong}
    assert report.geometric_means(results, {"one": ["right"], "both": ["right", "wrong"]}) == {"one": 2.0}
    assert report.geometric_means({"right": right | {"peers": {"a": {"ms": 4.0}, "b": {}}}}, {"one": ["right"]}) == {}
    assert "FAILED wrong: output is wrong" in report.table(results, ["a", "b"], {})
