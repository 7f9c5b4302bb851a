"""What every cross build must do. A platform's file supplies the fixture `foreign`, which starts its cupola command."""

from pathlib import Path

import numpy as np
import pytest
import torch

from bench.zoo import CASES
from binaries import BUILD, SOURCE, execute, export
from cupola.accuracy import assert_matches
from small_models import module_of

NATIVE = (BUILD / "bin" / "cupola",)
CPU = ("--backend", "cpu")


def install(preset, prefix):
    execute("cmake", "--install", SOURCE / "build" / preset, "--prefix", prefix, "--component", "core")
    return prefix


def compile_file(command, program):
    engine = program.with_name(f"{program.stem} from {Path(command[0]).name}.cupola")
    execute(*command, "compile", program, engine, *CPU)
    return engine


def as_function(command, engine, spell=str):
    def call(x):
        source, results = engine.with_name("ïnput.npy"), engine.with_name(f"{engine.stem} on {Path(command[0]).name}")
        np.save(source, x.numpy())
        execute(*command, "run", spell(engine), *CPU, "--input", spell(source), "--output", spell(results))
        return torch.from_numpy(np.load(results / "0.npy"))

    return call


class ModelTests:
    case: str  # the ResNet that is tested

    @pytest.fixture
    def resnet(self, folder):
        case = CASES[self.case]
        model, (x,) = case.model("cpu", torch.float32), case.inputs("cpu", torch.float32)
        return model, x, export(folder / "rés net.pt2", model, x)

    def test_a_resnet_compiled_there_matches_eager_there_and_here(self, resnet, foreign):
        model, x, program = resnet
        engine = compile_file(foreign, program)
        assert_matches(as_function(foreign, engine), model, x)
        assert_matches(as_function(NATIVE, engine), model, x)

    def test_a_resnet_compiled_here_matches_eager_there(self, resnet, foreign):
        model, x, program = resnet
        assert_matches(as_function(foreign, compile_file(NATIVE, program)), model, x)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
    def test_a_transformer_layer_matches_eager(self, dtype, foreign, folder):
        model = torch.nn.TransformerEncoderLayer(64, 4, 128, activation="gelu", batch_first=True, dtype=dtype).eval()
        x = torch.randn(2, 19, 64, dtype=dtype)
        engine = compile_file(foreign, export(folder / "transformer.pt2", model, x))
        assert_matches(as_function(foreign, engine), model, x)

    def test_integers_do_not_depend_on_the_width_of_long_or_the_sign_of_char(self, foreign, folder):
        model = module_of(lambda x: (x.long() * (2**40 + 1) // 3 - 2**35).abs().cumsum(0) + x // 3)
        x = torch.arange(-20, 20, dtype=torch.int8)
        engine = compile_file(foreign, export(folder / "integers.pt2", model, x))
        assert torch.equal(as_function(foreign, engine)(x), model(x))
