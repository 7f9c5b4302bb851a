"""Lower precision from the command line."""

import numpy as np
import safetensors.torch
import torch
from torch import nn

import cupola
from bench.precision import overflowing_model, relative_error
from binaries import BUILD, execute, export
from cupola import ptq

COMMAND = BUILD / "bin" / "cupola"


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(32, 32), nn.Linear(16, 32)

    def forward(self, wide, narrow):
        return self.left(wide).relu() * self.right(narrow)


def test_int8_from_data_and_from_a_cache_that_python_wrote(tmp_path):
    model, wide, narrow = Pair().eval(), torch.randn(50, 32), torch.randn(50, 16)
    inputs = (wide[:4].clone(), narrow[:4].clone())
    program, engine, cache = export(tmp_path / "pair.pt2", model, *inputs), tmp_path / "pair.cupola", tmp_path / "cache"
    compiling = (COMMAND, "compile", program, engine, "-d", "cpu", "-p", "int8")
    calibrator = ptq.DataLoaderCalibrator([(wide, narrow)], cache)
    expected = cupola.compile(model, inputs=inputs, enabled_precisions={torch.int8}, calibrator=calibrator)(*inputs)
    assert 1e-3 < relative_error(expected, model(*inputs)) < 0.05

    safetensors.torch.save_file({"narrow": narrow, "wide": wide}, tmp_path / "data")
    for source in (["--calibration-cache-file", cache], ["--calibration-data", tmp_path / "data"]):
        assert "2 of 2 layers are in int8" in execute(*compiling, *source).stdout
        assert torch.equal(cupola.load(engine, "cpu")(*inputs), expected)

    assert "neither calibration data" in execute(*compiling, status=1).stderr
    export(program, Pair().eval(), *inputs)
    assert "from another model" in execute(*compiling, "--calibration-cache-file", cache, status=1).stderr


def test_float16_finds_an_overflow_in_the_data(tmp_path):
    model, x = overflowing_model(), torch.randn(16, 64)
    program, engine = export(tmp_path / "model.pt2", model, x), tmp_path / "model.cupola"
    compiling = (COMMAND, "compile", program, engine, "-d", "cpu", "-p", "half")
    assert "structure alone" in execute(*compiling).stderr
    np.save(tmp_path / "x.npy", np.asfortranarray(x.numpy()))
    execute(*compiling, "--calibration-data", tmp_path / "x.npy")
    assert "Kept in float32: blocks.6" in execute(COMMAND, "inspect", engine, "-d", "cpu").stdout
    assert relative_error(cupola.load(engine, "cpu")(x), model(x)) < 2e-3
