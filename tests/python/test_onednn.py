"""oneDNN's tactics, as a user meets them. The C++ tests check each kind of layer."""

import copy
import importlib.metadata
import json
import os
import re

import pytest
import torch
from torch import nn

import cupola
from bench.weights import randomise
from binaries import BUILD, execute, export
from cupola.accuracy import assert_matches

COMMAND = BUILD / "bin" / "cupola"


@pytest.fixture(autouse=True)
def library(monkeypatch):
    try:
        files = importlib.metadata.files("onednn-cpu-gomp")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs onednn-cpu-gomp")
    path = next(file for file in files if file.name == "libdnnl.so.3").locate().resolve()
    if not path.exists():
        pytest.skip("this environment borrows its packages from another")
    monkeypatch.delenv("CUPOLA_NO_ONEDNN")
    # An installed package finds it unaided.
    if "site-packages" not in cupola.__file__:
        monkeypatch.setenv("ONEDNN_ROOT", str(path.parent))
    return path


def layers():
    model = nn.Sequential(nn.Conv2d(64, 96, 3, 2, 1), nn.ReLU(), nn.Flatten(2), nn.Linear(256, 512), nn.Tanh())
    return randomise(model, [torch.randn(2, 64, 32, 32)])


def uses_onednn(compiled):
    return any(group["tactic"].startswith("onednn") for group in compiled.inspect()["groups"])


def test_doctor_finds_it(library):
    report = json.loads(execute(COMMAND, "doctor", "--json", env=os.environ | {"ONEDNN_ROOT": library.parent}).stdout)
    found = next(finding for finding in report["findings"] if finding["name"] == "oneDNN")
    assert (found["problem"], found["path"], found["version"][:2]) == ("", str(library), "3.")


def test_it_is_checked_and_timed_in_full_precision(library, tmp_path):
    program = export(tmp_path / "model.pt2", layers(), torch.randn(1, 64, 32, 32))
    variables = {"ONEDNN_ROOT": library.parent, "ONEDNN_DEFAULT_FPMATH_MODE": "BF16", "CUPOLA_CACHE_DIR": tmp_path}

    def log(**more):
        command = [COMMAND, "compile", program, tmp_path / "model.cupola", "--device", "cpu"]
        return execute(*command, env=os.environ | variables | {"CUPOLA_LOG": "debug"} | more).stderr

    assert "onednn" not in log(CUPOLA_NO_ONEDNN="1")
    # A tactic that fails its check has the reason in place of a time.
    assert len(re.findall(r"\| onednn 3[\d.]+ \d+\.\d\d \(", log())) == 2


def test_an_engine_that_chose_it_refits_and_loads_without_it(monkeypatch, tmp_path):
    model = layers().bfloat16()
    shapes = {"min_shape": (1, 64, 32, 32), "opt_shape": (2, 64, 32, 32), "max_shape": (8, 64, 32, 32)}
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        fast = cupola.compile(model, inputs=[cupola.Input(**shapes)], reuse_cached_engines=False)
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(threads)
    if not uses_onednn(fast):
        pytest.skip("oneDNN does not win on this processor")
    x = torch.randn(5, 64, 32, 32).bfloat16()
    retrained = randomise(copy.deepcopy(model), [x], 1)
    fast.refit(retrained)
    assert_matches(fast, retrained, x)
    cupola.save(fast, tmp_path / "model.cupola")
    assert torch.equal(cupola.load(tmp_path / "model.cupola", "cpu")(x), fast(x))
    monkeypatch.setenv("CUPOLA_NO_ONEDNN", "1")
    without = cupola.load(tmp_path / "model.cupola", "cpu")
    assert uses_onednn(fast) and not uses_onednn(without)
    assert_matches(without, retrained, x)
