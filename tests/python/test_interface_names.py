"""What Torch-TensorRT's users type: the examples of docs/torch-tensorrt.md, and names that no other test shows."""

import os
import re
import sys

import pytest
import torch

import cupola
from binaries import BUILD, SOURCE, execute
from cupola.accuracy import assert_matches
from small_models import mlp, module_of

WITHOUT_EFFECT = """
    allow_shape_tensors assume_dynamic_shape_support attn_bias_is_causal autocast_max_depth_of_reduction
    cpu_memory_budget decompose_attention disabled_constant_fold_exclusions dla_global_dram_size dla_local_dram_size
    dla_sram_size dynamically_allocate_resources enable_experimental_decompositions enable_resource_partitioning
    fallback_data_dependent_ops hardware_compatible l2_limit_for_tiling lazy_engine_init max_aux_streams
    offload_module_to_cpu pass_through_build_failures refit_identical_engine_weights sparse_weights
    tiling_optimization_level truncate_double truncate_long_and_double use_complex_decomposition
    use_distributed_mode_trace use_explicit_typing use_fast_partitioner use_fp32_acc use_python_runtime
    version_compatible
"""


@pytest.mark.bridge
def test_the_examples_of_the_move_run(tmp_path, monkeypatch):
    """The bridge's own tests build the other two."""
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", (SOURCE / "docs" / "torch-tensorrt.md").read_text(), re.DOTALL))
    assert blocks.keys() == {"python", "cmake", "cpp", "sh"}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(BUILD / "bin"), os.pathsep)
    exec(blocks["python"], names := {})
    cupola._jit.trace(names["model"], names["x"]).save("model.ts")
    execute("sh", "-e", "-c", blocks["sh"].strip() + " --disable-tf32")
    for result in (names["y"], names["z"], cupola.load("command.ts", "cpu")(names["x"])):
        assert_matches(lambda _, result=result: result, names["model"], names["x"])


def test_settings_without_effect_are_accepted_and_mentioned_once():
    script = (
        "import sys; from cupola import _settings\n"
        "flags = ('truncate', 'use_fp32', 'sparse', 'version', 'hardware')\n"
        "for _ in range(2): _settings.make({name: name.startswith(flags) or 4096 for name in sys.argv[1:]})"
    )
    warnings = execute(sys.executable, "-c", script, *WITHOUT_EFFECT.split()).stderr
    assert re.findall(r"setting '(\w+)' has no effect", warnings) == WITHOUT_EFFECT.split()


@pytest.mark.parametrize("name", ["strip_engine_weights", "enable_weight_streaming", "custom_engine_cache"])
def test_what_is_not_offered_is_an_error_when_switched_on(name):
    with pytest.raises(cupola.UnsupportedError, match=name):
        cupola.compile(mlp("cpu"), inputs=[torch.ones(4, 16)], **{name: True})


def test_nested_inputs_have_their_names_types_and_layouts(device):
    image = cupola.Input((1, 2, 3, 4), dtype=cupola.dtype.f64, format=cupola.memory_format.channels_last, name="image")
    model = module_of(lambda pair: pair[0] + pair[1])
    signature = ((image, cupola.Input((4,), dtype=torch.int64)),)
    fast = cupola.compile(
        model, input_signature=signature, device=cupola.Device(device), backend=device, optimization_level=0
    )
    ports = [(port["name"], port["dtype"]) for port in fast.inspect()["inputs"]]
    assert (ports, fast.device.type) == ([("image", "float64"), ("pair_1", "int64")], device)
    assert_matches(fast, model, (image.example_tensor(device=device), torch.arange(4, device=device)))


@pytest.mark.parametrize("ir", ["dynamo", pytest.param("ts", marks=pytest.mark.bridge)])
def test_arguments_are_taken_as_users_write_them(ir):
    model, x = mlp("cpu"), torch.randn(4, 16)
    spec = cupola.Input([4, 16], tensor_domain=None)
    assert_matches(cupola.compile(model, ir, [], input_signature=(spec,), torch_executed_ops={}), model, x)
    assert 1e-5 < (cupola.compile(model, ir, [x], None, None, {torch.half})(x) - model(x)).abs().max() < 0.05
    with pytest.raises(cupola.InvalidArgumentError, match="give only one"):
        cupola.compile(model, ir, [x], input_signature=(spec,))


def test_torch_compile_takes_a_mode():
    model, x = mlp("cpu"), torch.randn(4, 16)
    with torch.no_grad():
        assert_matches(torch.compile(model, backend=cupola.dynamo.backend_for_tensorrt, mode="max-autotune"), model, x)


def test_a_malformed_input_or_device_is_named():
    for make, message in [
        (lambda: cupola.Input(3), "whole numbers.*not 3"),
        (lambda: cupola.Input((1.5, 3)), r"not \(1.5, 3\)"),
        (lambda: cupola.Input((3,), tensor_domain=(1,)), r"is \(low, high\)"),
        (lambda: cupola.Device({"gpu_id": 0}), "not on '{'gpu_id': 0}'"),
    ]:
        with pytest.raises(cupola.InvalidArgumentError, match=message):
            make()


def test_each_logging_context_sets_its_level(capfd):
    log = cupola.logging
    for count, context in enumerate((log.errors, log.warnings, log.info, log.debug, log.graphs), 2):
        with context():
            for level in log.Level:
                log.log(level, "shown")
        assert capfd.readouterr().err.count("shown") == count


def test_debug_logs_and_the_tuning_settings_decide_what_is_timed(tmp_path, capfd):
    model, x = torch.nn.Conv2d(16, 16, 3).eval(), torch.randn(1, 16, 8, 8)

    def is_timed(**settings):
        fast = cupola.compile(model, inputs=[x], check=False, engine_cache_dir=tmp_path, debug=True, **settings)
        return "cupola debug:" in capfd.readouterr().err and any(group["seconds"] for group in fast.inspect()["groups"])

    assert not is_timed(optimization_level=0)
    assert is_timed()
    entries = len(list(tmp_path.rglob("*.cupola-cache")))
    assert is_timed(num_avg_timing_iters=3)
    assert len(list(tmp_path.rglob("*.cupola-cache"))) > entries


def test_cuda_graphs_are_switched(device, capfd):
    model, x = mlp(device), torch.randn(4, 16, device=device)
    fast, runtime = cupola.compile(model, inputs=[x], check=False, optimization_level=0), cupola.runtime

    def records():
        with cupola.logging.debug():
            for _ in range(3):
                assert_matches(fast, model, x)
        return "recorded a CUDA graph" in capfd.readouterr().err

    assert runtime.get_cudagraphs_mode()
    runtime.set_cudagraphs_mode(False)
    try:
        assert not records()
        with runtime.enable_cudagraphs(fast) as module:
            assert module is fast and runtime.get_cudagraphs_mode() and records() == (device == "cuda")
        assert not runtime.get_cudagraphs_mode() and not records()
    finally:
        runtime.set_cudagraphs_mode(True)
