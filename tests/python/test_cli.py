"""The cupola command."""

import json
import os
import re
import resource
import subprocess

import numpy as np
import pytest
import safetensors.torch
import torch

import cupola
from binaries import BUILD, SOURCE, execute, export
from cupola.accuracy import assert_matches
from small_models import convnet, mlp, module_of

COMMAND = BUILD / "bin" / "cupola"


def report(*arguments):
    return json.loads(execute(COMMAND, *arguments, "--json").stdout)


def refusal(*arguments, status=1, **options):
    return execute(COMMAND, *arguments, status=status, **options).stderr


def compile_file(program, device, *arguments):
    engine = program.with_suffix(".cupola")
    execute(COMMAND, "compile", program, engine, "--backend", device, "--disable-tf32", *arguments)
    return engine


def run_file(engine, device, *arrays):
    paths = [engine.with_name(f"input {i}.npy") for i in range(len(arrays))]
    for path, array in zip(paths, arrays, strict=True):
        np.save(path, array)
    folder = engine.with_name("results")
    outputs = report("run", engine, "--backend", device, "--input", *paths, "--output", folder)["outputs"]
    return [torch.from_numpy(np.load(folder / f"{i}.npy")) for i in range(len(outputs))]


def as_function(engine, device):
    return lambda x: run_file(engine, device, x.numpy())[0]


@pytest.fixture
def folder(tmp_path):
    path = tmp_path / "a földer 模型"
    path.mkdir()
    return path


@pytest.fixture
def ranged(folder):
    """An MLP for batches of up to 64, and its .pt2 file."""
    model, batch = mlp("cpu"), torch.export.Dim("batch", min=1, max=64)
    return model, export(folder / "mlp.pt2", model, torch.randn(4, 16), dynamic_shapes=({0: batch},))


@pytest.fixture
def difference(folder):
    function = module_of(lambda a, b: {"less": a - b, "mask": a > b})
    return export(folder / "difference.pt2", function, torch.zeros(2, 3), torch.zeros(3))


@pytest.mark.parametrize("spec", ["(2,3,12,12)", " input = ( 2, 3, 12, 12 ) @FP32\t%NHWC\r\n"])
def test_a_compiled_file_matches_eager_on_both_backends(spec, device, folder):
    model, x = convnet("cpu"), torch.randn(2, 3, 12, 12)
    program = export(folder / "convnet.pt2", model, x)
    engine = compile_file(program, device, spec)
    program.unlink()
    for backend in {device, "cpu"}:
        assert_matches(as_function(engine, backend), model, x)


def test_a_spec_narrows_a_range(ranged, device, folder):
    model, program = ranged
    engine = compile_file(program, device, "[(2,16);(3,16);(8,16)]")
    (size,) = report("inspect", engine, "--backend", device)["sizes"]
    assert (size["min"], size["opt"], size["max"]) == (2, 3, 8)
    for batch in (2, 8):
        assert_matches(as_function(engine, device), model, torch.randn(batch, 16))
    np.save(folder / "x.npy", np.zeros((9, 16), np.float32))
    message = refusal("run", engine, "--backend", device, "--input", folder / "x.npy", "-o", folder)
    assert "input 'input'" in message and "2 to 8, not 9" in message


def test_fortran_order_and_big_endian_arrays_give_the_same_values(difference, device):
    engine = compile_file(difference, device)
    a, b = torch.randn(2, 3), torch.randn(3)
    less, mask = run_file(engine, device, np.asfortranarray(a.numpy()), b.numpy().astype(">f4"))
    assert torch.equal(less, a - b) and torch.equal(mask, a > b)


def test_safetensors_and_named_files_are_matched_by_name(difference, device, folder):
    run = ["run", compile_file(difference, device), "--backend", device, "--output", folder / "out.safetensors"]
    a, b = torch.randn(2, 3), torch.randn(3)
    safetensors.torch.save_file({"b": b, "a": a}, folder / "in.safetensors", metadata={"note": "ignored"})
    np.save(folder / "a.npy", a.numpy())
    np.save(folder / "b.npy", b.numpy())
    for inputs in ([folder / "in.safetensors"], [f"b={folder / 'b.npy'}", "--input", folder / "a.npy"]):
        report(*run, "--input", *inputs)
        results = safetensors.torch.load((folder / "out.safetensors").read_bytes())
        assert torch.equal(results["less"], a - b) and torch.equal(results["mask"], a > b)


def test_files_in_another_order_than_the_engines_inputs_do_not_pass_unseen(folder):
    model, a, b = module_of(lambda a, b: a - b), torch.randn(3), torch.randn(3)
    cupola.save(cupola.compile(model, kwarg_inputs={"b": b, "a": a}), folder / "keywords.cupola")
    for name, tensor in {"a": a, "b": b, "first": a, "second": b}.items():
        np.save(folder / f"{name}.npy", tensor.numpy())
    run = ["run", folder / "keywords.cupola", "--backend", "cpu", "--output", folder / "out", "--input"]

    message = refusal(*run, folder / "a.npy", folder / "b.npy")
    assert "is named after input 'a', but its place is that of 'b'" in message and not (folder / "out").exists()
    assert not execute(COMMAND, *run, folder / "b.npy", folder / "a.npy").stderr
    assert np.array_equal(np.load(folder / "out" / "0.npy"), a - b)
    told = execute(COMMAND, *run, folder / "first.npy", folder / "second.npy").stderr
    assert f"b={folder / 'first.npy'} a={folder / 'second.npy'}" in told
    execute(COMMAND, *run, f"a={folder / 'a.npy'}", folder / "a.npy")
    assert not np.load(folder / "out" / "0.npy").any()


def test_scalars_empty_arrays_large_integers_and_bfloat16_pass_through_npy(device, folder):
    inputs = torch.tensor(2**53 + 63), torch.zeros(0, 2), torch.randn(5).bfloat16()
    program = export(folder / "types.pt2", module_of(lambda n, none, x: (n + 2, none * 2, -x)), *inputs)
    arrays = inputs[0].numpy(), inputs[1].numpy(), inputs[2].float().numpy()
    n, none, x = run_file(compile_file(program, device), device, *arrays)
    assert (n.shape, n.item(), none.shape) == ((), 2**53 + 65, (0, 2))
    assert torch.equal(x, -inputs[2].float())


def test_an_index_out_of_range_fails_the_run(device, folder):
    program = export(folder / "table.pt2", torch.nn.Embedding(4, 8).eval(), torch.tensor([0, 1]))
    np.save(folder / "ids.npy", np.array([0, 4]))
    run = ["run", compile_file(program, device), "--backend", device]
    assert "index out of range" in refusal(*run, "--input", folder / "ids.npy", "-o", folder / "out")
    assert not (folder / "out").exists()


def test_bench_and_inspect_report_on_an_engine(ranged, device):
    engine = compile_file(ranged[1], device)
    timed = report("bench", engine, "(7,16)", "--backend", device, "-n", "20")
    assert (timed["backend"], timed["iterations"], timed["inputs"][0]["shape"]) == (device, 20, [7, 16])
    assert 0 < timed["latency_ms"]["min"] <= timed["latency_ms"]["p50"] <= timed["latency_ms"]["max"]
    assert timed["load_seconds"] > 0 and timed["first_call_ms"] > 0
    assert "median" in execute(COMMAND, "bench", engine, "--backend", device).stdout

    described = report("inspect", engine, "--backend", device)
    assert described["outputs"][0]["shape"] == [described["sizes"][0]["name"], 8]
    assert {"0", "3"} <= {module for group in described["groups"] for module in group["modules"]}
    assert described["memory"]["weight_bytes"] >= 4 * (16 * 32 + 32 * 8)
    assert described["groups"][0]["tactic"] in execute(COMMAND, "inspect", engine, "--backend", device).stdout


def test_an_unsupported_operator_is_named(folder):
    program = export(folder / "det.pt2", module_of(lambda x: torch.linalg.det(x.relu())), torch.randn(3, 3))
    assert [node["op"] for node in report("inspect", program)["unsupported"]] == ["aten.linalg_det.default"]
    assert "aten.linalg_det" in execute(COMMAND, "inspect", program).stdout
    assert "aten.linalg_det" in refusal("compile", program, folder / "det.cupola")
    assert not (folder / "det.cupola").exists()


def test_doctor_says_which_backends_work(device):
    found = report("doctor", "--backend", device)
    assert {backend["name"]: backend["usable"] for backend in found["backends"]}[device]
    assert all(finding["usable"] or finding["problem"] for finding in found["findings"])
    assert found["version"] in execute(COMMAND, "doctor").stdout
    hidden = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    assert "cuda backend cannot be used" in refusal("doctor", "--backend", "cuda", env=hidden)


def test_wrong_arguments_are_explained(ranged, folder):
    compiling = ["compile", ranged[1], folder / "a.cupola"]
    for arguments, message in [
        (["(1,16"], "bad input spec '(1,16': expected ')'"),
        (["(1,-16)"], "not negative"),
        (["(1,16)@f12"], "unknown dtype 'f12'"),
        (["(1,16)%diagonal"], "unknown format"),
        (["(1,16,1)"], "has rank 2"),
        (["(65,16)"], "input"),
        (["(1,16)", "(1,16)"], "input spec 2 has no input"),
        (["other=(1,16)"], "input spec 'other' has no input"),
        (["--set", "disable_tf23=true"], "did you mean 'disable_tf32'"),
        (["-p", "float", "-p", "int8"], "neither calibration data nor a calibration cache"),
        (["-d", "dla"], "DLA"),
        (["-d", "cpu", "--gpu-id", "1"], "contradicts"),
    ]:
        assert message in refusal(*compiling, *arguments)
    assert "--no-such-flag" in refusal(*compiling, "--no-such-flag", status=2)
    assert "--save-engine" in refusal("compile", ranged[1], folder / "a.ep")
    assert "both the input and the output" in refusal("compile", ranged[1], ranged[1])
    assert "no effect" in execute(COMMAND, *compiling, "--sparse-weights").stderr
    assert execute(COMMAND, *compiling, "--sparse-weights", "-w").stderr == ""


def test_wrong_tensor_files_are_explained(difference, folder):
    run = ["run", compile_file(difference, "cpu"), "--backend", "cpu", "-o", folder / "out", "--input"]
    good, bad = folder / "good.npy", folder / "bad.npy"
    np.save(good, np.zeros((2, 3), np.float32))
    assert "input 'b' is missing" in refusal(*run, good)
    assert "too many inputs" in refusal(*run, good, good, good)
    assert "input 'b': expected shape [3], got [2, 3]" in refusal(*run, good, good)
    assert "absent.npy" in refusal(*run, folder / "absent.npy")
    assert "neither a .npy nor a safetensors" in refusal(*run, difference)
    for array, message in [
        (np.zeros(3), "input 'b': expected dtype float32, got float64"),
        (np.zeros(3, np.complex64), "'c8' is not supported"),
        (np.array([{}, {}, {}]), "never unpickled"),
        (np.zeros(3, [("field", "f4")]), "structured array"),
    ]:
        np.save(bad, array)
        assert message in refusal(*run, good, bad)
    for whole in (good.read_bytes(), safetensors.torch.save({"a": torch.zeros(2, 3)})):
        for length in range(9, len(whole), 11):
            bad.write_bytes(whole[:length])
            assert "truncated" in refusal(*run, bad)


def test_damaged_and_foreign_model_files_are_explained(difference, folder):
    engine, bad = compile_file(difference, "cpu"), folder / "bad"
    assert "must be compiled first" in refusal("bench", difference)
    assert engine.name in refusal("compile", engine, folder / "again.cupola")
    bad.write_bytes(engine.read_bytes()[:-40])
    assert "truncated" in refusal("inspect", bad)
    bad.write_bytes(engine.read_bytes().replace(b"float32", b"float64"))
    assert "damaged" in refusal("inspect", bad)
    bad.write_bytes(difference.read_bytes()[:-40])
    assert str(bad) in refusal("compile", bad, folder / "again.cupola")


def test_a_save_that_runs_out_of_room_leaves_the_old_file_whole(ranged, folder):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    engine = compile_file(ranged[1], "cpu")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    message = refusal("compile", ranged[1], engine, "--backend", "cpu", preexec_fn=limit_file_size)
    assert f"cannot write '{engine}': File too large" in message
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_progress_shows_only_on_a_terminal(ranged, folder):
    command = [COMMAND, "compile", ranged[1], folder / "a.cupola", "--backend", "cpu"]
    assert execute(*command).stderr == ""
    screen, terminal = os.openpty()
    with open(screen, "rb", buffering=0) as reader, open(terminal, "wb") as writer:
        subprocess.run(command, stdout=subprocess.DEVNULL, stderr=writer, check=True)
        os.set_blocking(screen, False)
        assert b"building kernels" in reader.read(4096)


def test_every_setting_is_documented():
    table = (SOURCE / "src" / "runtime" / "settings.cpp").read_text()
    names = re.findall(r'^    \{"(\w+)", (?:Core|FrontEnd|None|Missing)', table, re.MULTILINE)
    documented = re.findall(r"`(\w+)`", (SOURCE / "docs" / "settings.md").read_text())
    assert "backend" in names and set(names) <= set(documented)
