"""The TensorRT backend. The tests that take `tensorrt` run only where it and a GPU are installed."""

import concurrent.futures
import functools
import json
import os
import shutil

import pytest
import torch
from torch import nn

import cupola
from binaries import BUILD, SOURCE, execute, export
from cupola.accuracy import assert_matches
from small_models import Counter, convnet, mlp, module_of

COMMAND = BUILD / "bin" / "cupola"
FLAG = {"backend": "tensorrt"}


def doctor(**environment):
    report = json.loads(execute(COMMAND, "doctor", "--json", env=os.environ | environment).stdout)
    return [next(x for x in report[part] if x["name"].lower() == "tensorrt") for part in ("findings", "backends")]


@functools.cache
def problem():
    return doctor()[1]["problem"]


@pytest.fixture
def tensorrt():
    if problem():
        pytest.skip(f"needs TensorRT: {problem().splitlines()[0]}")


@pytest.fixture
def no_tensorrt():
    if doctor()[0]["path"]:
        pytest.skip("needs a machine without TensorRT")


def rows(most):
    return cupola.Input(min_shape=(1, 16), opt_shape=(4, 16), max_shape=(most, 16))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_an_engine_matches_eager_and_survives_its_file(tensorrt, dtype, tmp_path):
    model, x = convnet("cuda").to(dtype), torch.randn(2, 3, 12, 12, device="cuda", dtype=dtype)
    cupola.save(cupola.compile(model, inputs=[x], **FLAG), tmp_path / "model.cupola")
    for settings, backend in [({}, "tensorrt"), ({"backend": "cuda"}, "cuda")]:
        fast = cupola.load(tmp_path / "model.cupola", **settings)
        assert fast.inspect()["backend"] == backend
        assert_matches(fast, model, x.contiguous(memory_format=torch.channels_last))


@pytest.mark.gpu
def test_calls_are_checked_and_threads_and_streams_share_an_engine(tensorrt):
    model = mlp("cuda")
    fast = cupola.compile(model, inputs=[rows(9)], **FLAG)
    with pytest.raises(cupola.InvalidArgumentError, match="range 1 to 9"):
        fast(torch.randn(10, 16, device="cuda"))

    def call(size):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.randn(size, 17, device="cuda")[:, 1:]
            return all(torch.allclose(fast(x), model(x), atol=1e-4) for _ in range(20))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(call, [1, 3, 9, 4]))


@pytest.mark.gpu
def test_a_call_can_be_captured(tensorrt):
    model, x = mlp("cuda"), torch.randn(4, 16, device="cuda")
    fast, graph = cupola.compile(model, inputs=[x], **FLAG), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = fast(x)
    x.normal_()
    graph.replay()
    assert_matches(lambda _: y, model, x)


@pytest.mark.gpu
def test_state_is_kept_and_a_bad_index_raises(tensorrt):
    ones = torch.ones(4, device="cuda")
    counter = cupola.compile(Counter().cuda(), inputs=[ones], **FLAG)
    assert [counter(ones)[0].item() for _ in range(3)] == [2, 4, 6]
    model, ids = nn.Embedding(5, 8).cuda().eval(), torch.tensor([0, 4], device="cuda")
    fast = cupola.compile(model, inputs=[ids], **FLAG)
    with pytest.raises(cupola.IndexOutOfRangeError):
        fast(ids + 1)
        fast.synchronize()
    assert_matches(fast, model, ids)


@pytest.mark.gpu
def test_new_weights_get_a_new_plan(tensorrt):
    x = torch.randn(4, 16, device="cuda")
    fast, other = cupola.compile(mlp("cuda"), inputs=[x], **FLAG), mlp("cuda")
    other[0].weight.data.neg_()
    assert_matches(cupola.dynamo.refit_module_weights(fast, torch.export.export(other, (x,))), other, x)


@pytest.mark.gpu
def test_a_bare_plan_is_saved_and_taken_back(tensorrt, tmp_path):
    model = mlp("cuda")
    program = export(tmp_path / "m.pt2", mlp("cpu"), torch.randn(4, 16), dynamic_shapes=[{0: torch.export.Dim("n")}])
    model.load_state_dict(torch.export.load(program).state_dict)
    execute(
        COMMAND,
        "compile",
        program,
        tmp_path / "m.plan",
        "[(1,16);(4,16);(9,16)]",
        "--backend=tensorrt",
        "--save-engine",
    )
    assert (tmp_path / "m.plan").read_bytes().startswith(b"ftrt")
    assert cupola.convert_method_to_trt_engine(model, inputs=[rows(9)], **FLAG).startswith(b"ftrt")
    cupola.save(cupola.load(tmp_path / "m.plan"), tmp_path / "m.cupola")
    assert_matches(cupola.load(tmp_path / "m.cupola"), model, torch.randn(7, 16, device="cuda"))


def cannot_all_be_expressed(x):
    return ((x + 1).relu() * 2).cumprod(0).sin() - 1


@pytest.mark.gpu
def test_the_rest_runs_in_pytorch(tensorrt):
    x = torch.rand(3, 4, device="cuda")
    fast = cupola.compile(module_of(cannot_all_be_expressed), inputs=[x], min_block_size=1, **FLAG)
    assert_matches(fast, cannot_all_be_expressed, x)


def test_the_partitioner_leaves_out_what_tensorrt_cannot_express(tmp_path):
    program = export(tmp_path / "m.pt2", module_of(cannot_all_be_expressed), torch.rand(3, 4))
    report = json.loads(execute(COMMAND, "inspect", program, "--json", "--mbs", "1", "--backend", "tensorrt").stdout)
    assert [step["kind"] for step in report["partition"]["steps"]] == ["check", "engine", "pytorch", "engine"]
    assert [node["reason"] for node in report["partition"]["left"]] == ["TensorRT cannot express cumprod of floats"]
    assert not json.loads(execute(COMMAND, "inspect", program, "--json").stdout)["partition"]["steps"]


def test_asking_for_it_where_it_is_absent_says_what_is_missing_and_where_cupola_looked(no_tensorrt, tmp_path):
    with pytest.raises(cupola.UnavailableError, match=r"(?s)TENSORRT_ROOT.*libnvinfer\.so\.1.*Looked in /"):
        cupola.compile(mlp("cpu"), inputs=[torch.randn(4, 16)], **FLAG)
    (tmp_path / "m.plan").write_bytes(b"ftrt" + bytes(60))
    with pytest.raises(cupola.UnavailableError, match="which is a TensorRT plan"):
        cupola.load(tmp_path / "m.plan")
    assert "TENSORRT_ROOT" in execute(COMMAND, "doctor", "--backend", "tensorrt", status=1).stderr


def test_a_dla_needs_the_backend():
    for device in ("dla:1", cupola.Device(dla_core=0, allow_gpu_fallback=True)):
        with pytest.raises(cupola.UnsupportedError, match="only TensorRT runs on a DLA"):
            cupola.compile(mlp("cpu"), inputs=[torch.randn(4, 16)], device=device)


@pytest.fixture(scope="module")
def versioned(tmp_path_factory):
    """A library that only tells a version. It shows where the search goes, and nothing about TensorRT."""
    path = tmp_path_factory.mktemp("library") / "versioned.so"
    execute("cc", "-shared", "-x", "c", "-", "-o", path, input="int getInferLibVersion(void) { return 119901; }")
    return path


@pytest.mark.parametrize(
    ("variable", "folder"),
    [
        pytest.param("TENSORRT_ROOT", "targets/x86_64-linux-gnu/lib", id="tarball"),
        pytest.param("TENSORRT_ROOT", "lib/aarch64-linux-gnu", id="distribution"),
        pytest.param("VIRTUAL_ENV", "lib/python3.12/site-packages/tensorrt_libs", id="pip"),
        pytest.param("TENSORRT_ROOT", "lib", id="zip with lib"),
        pytest.param("TENSORRT_ROOT", "bin", id="zip with bin"),
    ],
)
def test_the_libraries_are_found_in_each_layout(no_tensorrt, variable, folder, versioned, tmp_path):
    root = tmp_path / "Tensor RT"
    (root / folder).mkdir(parents=True)
    for major in (10, 11):
        shutil.copy(versioned, root / folder / f"libnvinfer.so.{major}")
    if folder.startswith("targets"):
        (root / "lib").symlink_to(folder)
    finding = doctor(**{variable: str(root)})[0]
    assert (os.path.realpath(os.path.dirname(finding["path"])), finding["version"]) == (str(root / folder), "11.99.1")
    assert not finding["usable"]


@pytest.mark.parametrize(
    ("folder", "numbers", "version"),
    [
        ("targets/x86_64-linux-gnu/include", {"NV_TENSORRT_MAJOR": 10, "NV_TENSORRT_MINOR": 3}, 100300),
        ("include/aarch64-linux-gnu", {"TRT_MAJOR_ENTERPRISE": 11, "TRT_MINOR_ENTERPRISE": 1}, 110100),
        ("include", {"NV_TENSORRT_MAJOR": 8, "NV_TENSORRT_MINOR": 6}, None),
    ],
)
def test_cmake_finds_the_headers_of_the_versions_that_it_knows(folder, numbers, version, tmp_path):
    headers = tmp_path / "Tensor RT" / folder
    headers.mkdir(parents=True)
    for name in ("NvInfer.h", "NvOnnxParser.h", "NvInferVersion.h"):
        (headers / name).write_text("".join(f"#define {key} {value} //!< \n" for key, value in numbers.items()))
    script = tmp_path / "script.cmake"
    script.write_text(
        f'include("{SOURCE}/src/backends/tensorrt/headers.cmake")\n'
        'message("${CUPOLA_TENSORRT_VERSION} ${CUPOLA_TENSORRT_INCLUDE_DIR}")'
    )
    options = (f"-DTENSORRT_ROOT={tmp_path / 'Tensor RT'}", "-DCMAKE_DISABLE_FIND_PACKAGE_Python=ON")
    found = execute("cmake", *options, "-P", script).stderr.strip()
    assert found == f"{version} {headers}" if version else str(headers) not in found
