"""INT8, FP8 and narrow weights: calibration, a model's own scales, the budget, and bad input."""

import json
import pickle

import pytest
import torch
import torch.ao.quantization.fx._decomposed  # defines the quantized_decomposed operators
from torch import nn
from torch.ao import quantization

import cupola
from bench.precision import relative_error
from bench.weights import randomise
from cupola import _eager, ptq
from cupola._job import Job

INT8 = {"enabled_precisions": {torch.int8}}


def unit(inputs, outputs, size, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.body = nn.Sequential(
            unit(inputs, 16, 1), nn.ReLU(), unit(16, 16, 3, stride), nn.ReLU(), unit(16, outputs, 1)
        )
        self.shortcut = nn.Identity() if inputs == outputs else unit(inputs, outputs, 1, stride)

    def forward(self, x):
        return torch.relu(self.body(x) + self.shortcut(x))


def resnet():
    stem = [unit(3, 16, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    blocks = [Bottleneck(16, 32, 1), Bottleneck(32, 32, 1), Bottleneck(32, 64, 2)]
    return randomise(nn.Sequential(*stem, *blocks), [torch.randn(8, 3, 16, 16)]), (3, 16, 16)


def transformer():
    layer = nn.TransformerEncoderLayer(64, 2, 128, 0, "gelu", batch_first=True, norm_first=True)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return randomise(model, [torch.randn(2, 12, 64)], seed=1), (12, 64)


def chain(count=4):
    layers = [layer for _ in range(count) for layer in (nn.Linear(32, 32), nn.ReLU())]
    return randomise(nn.Sequential(*layers[:-1]), [torch.randn(4, 32)])


def report(fast):
    return fast.inspect()["precision"]


def work(fast):
    return [group["work"] for group in fast.inspect()["groups"]]


def narrow_products(fast):
    return sum(" by " in each for each in work(fast))


@pytest.mark.parametrize("make", [resnet, transformer])
@pytest.mark.parametrize("narrow", [torch.int8, torch.float8_e4m3fn], ids=["int8", "fp8"])
@pytest.mark.parametrize("wide", [torch.float32, torch.float16], ids=["float32", "float16"])
def test_calibrated_models_keep_to_the_budget_on_new_inputs(make, narrow, wide, device):
    model, shape = make()
    model, data, x = model.to(device), torch.randn(8, 4, *shape), torch.randn(4, *shape, device=device)
    fast = cupola.compile(model, inputs=[x], enabled_precisions={narrow, wide}, calibrator=list(data))
    assert 5e-3 < report(fast)["error"] <= 0.1
    assert report(fast)["error"] / 2 < relative_error(fast(x), model(x)) < 0.1
    assert narrow_products(fast) >= 5
    assert torch.equal(pickle.loads(pickle.dumps(fast))(x), fast(x))


def test_activations_stay_in_eight_bits_between_convolutions():
    model, shape = resnet()
    x = torch.randn(64, *shape)
    fast, wide = (cupola.compile(model, inputs=[x], **s) for s in ({"calibrator": [x]} | INT8, {}))
    assert len(work(fast)) == len(work(wide)) + 2  # which look for a NaN in the input
    assert narrow_products(fast) == 9  # each projected shortcut is part of its block's last product
    assert fast.inspect()["memory"]["arena_bytes"] < 0.45 * wide.inspect()["memory"]["arena_bytes"]


@pytest.mark.parametrize(("weights", "bits", "bound"), [("int8", 8, 0.01), ("int4", 5, 0.1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_narrow_weights_need_no_calibration(weights, bits, bound, dtype, device):
    model = nn.Sequential(nn.Linear(256, 512, bias=False)).to(device, dtype).eval()
    rows = cupola.Input(min_shape=(1, 256), opt_shape=(1, 256), max_shape=(40, 256))
    fast = cupola.compile(model, inputs=[rows], weight_precision=weights, accuracy_budget=0.2)
    for x in torch.randn(41, 256, device=device, dtype=dtype).split([1, 40]):
        assert bound / 10 < relative_error(fast(x), model(x).float()) < bound
    assert fast.inspect()["memory"]["weight_bytes"] < 1.05 * 256 * 512 * bits / 8


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90a"])
def test_narrow_kernels_compile(architecture):
    model, x = chain(2).half(), torch.randn(4, 32).half()
    for settings in (INT8, {"enabled_precisions": {torch.float8_e4m3fn}}, {"weight_precision": "int4"}):
        program = Job.of(model, ((x,), {}), settings | {"calibrator": [x], "accuracy_budget": 1}).native()
        if architecture == "sm_75" and torch.float8_e4m3fn in settings.get("enabled_precisions", ()):
            with pytest.raises(cupola.UnavailableError, match="is in fp8, which this device cannot multiply"):
                program.compile_cuda_kernels(architecture)
        else:
            assert program.compile_cuda_kernels(architecture) > 0


def test_each_algorithm_finds_its_own_range(tmp_path):
    model, data = nn.Sequential(nn.Linear(32, 32)).eval(), torch.randn(4096, 32)
    data[0] = 100  # in every channel, so balancing the channels changes nothing
    highs = {}
    for algorithm in ptq.CalibrationAlgo:
        calibrator = ptq.DataLoaderCalibrator([data], tmp_path / "cache", algo_type=algorithm)
        cupola.compile(
            model, inputs=[data], **INT8, calibrator=calibrator, calibration_percentile=99, accuracy_budget=1
        )
        highs[algorithm.value] = json.loads((tmp_path / "cache").read_text())["layers"][0]["high"]
    assert highs["min_max"] == 100
    assert highs["percentile"] == pytest.approx(float(data.abs().quantile(0.99)), rel=1e-3)
    assert 3 < highs["entropy"] < 15


def test_one_large_channel_does_not_drown_the_others():
    model, data = nn.Sequential(nn.Linear(32, 32, bias=False)).eval(), torch.randn(1024, 32)
    data[:, 5] *= 30
    model[0].weight.data[:, 5] /= 30
    fast = cupola.compile(model, inputs=[data], **INT8, calibrator=[data])
    assert report(fast)["narrow"] == ["0"]
    assert relative_error(fast(data), model(data)) < 0.08  # one scale for all would take steps of about 0.8


def test_a_channel_that_few_samples_left_unused_keeps_its_range():
    model, data, x = nn.Sequential(nn.Linear(32, 32)).eval(), torch.rand(4, 32), torch.rand(4, 32)
    data[:, :8] = 0
    assert relative_error(cupola.compile(model, inputs=[x], **INT8, calibrator=[data])(x), model(x)) < 0.02


class Offset(nn.Module):
    """Hides its input in a large offset, which the layer takes away again."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(32, 32)

    def forward(self, x):
        return self.linear(x + 300) - 300 * self.linear.weight.sum(1)


def test_the_budget_raises_the_fewest_layers_and_names_them(device):
    model = nn.Sequential(chain(2), Offset(), chain(2)).to(device).eval()
    x = torch.randn(64, 32, device=device)
    fast = cupola.compile(model, inputs=[x], **INT8, calibrator=[x])
    assert report(fast)["raised"] == ["1.linear"]
    assert "1.linear" in report(fast)["summary"]
    sensitivity = report(fast)["sensitivity"]
    assert sensitivity.pop("1.linear") > 0.1 > max(sensitivity.values())
    assert narrow_products(fast) == 4
    assert relative_error(fast(x), model(x)) <= report(fast)["error"] * 1.01 <= 0.1

    budget = 0.8 * report(fast)["error"]
    stricter = cupola.compile(model, inputs=[x], **INT8, calibrator=[x], accuracy_budget=budget)
    assert 2 <= len(report(stricter)["raised"]) < 5
    assert relative_error(stricter(x), model(x)) <= budget


def test_the_check_holds_a_budget_that_is_tighter_than_the_floor():
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(64, 64, bias=False)
            self.register_buffer("gain", torch.full([64], 0.1, dtype=torch.bfloat16))

        def forward(self, x):
            return x + self.linear(x) * self.gain.float()

    model, data = Residual().eval(), list(torch.randn(30, 32, 64))
    data[0] *= 0.08
    with pytest.raises(cupola.AccuracyError, match=r"the bound is 0\.004"):
        cupola.compile(model, inputs=[data[1]], **INT8, calibrator=data, accuracy_budget=2e-3)


def test_the_budget_sees_what_new_data_would_lose():
    model, x = nn.Sequential(nn.Linear(32, 32)).eval(), torch.randn(4, 32)
    steady, growing = ([x * step**i for i in range(4)] for step in (1, 3))
    assert not report(cupola.compile(model, inputs=[x], **INT8, calibrator=steady))["raised"]
    assert report(cupola.compile(model, inputs=[x], **INT8, calibrator=growing))["raised"] == ["0"]


@pytest.mark.parametrize("outliers", [[0], [3], [7], [0, 3]])
def test_an_outlier_in_the_data_hides_no_error(outliers):
    """Batch 0 only sets ranges, 3 is judged too, and 7 is kept for judging but passed over."""
    model, data = chain(), list(torch.randn(40, 8, 32))
    x = torch.randn(64, 32)
    for batch in outliers:
        data[batch][0] = 1000 * x[0]
    fast = cupola.compile(model, inputs=[x], **INT8, calibrator=[torch.cat([each] * 8) for each in data], check=False)
    assert relative_error(fast(x), model(x)) < 0.1


def test_an_outlier_in_a_single_batch_hides_no_error():
    model, x = chain(), torch.randn(32, 32)
    data = torch.cat([1000 * x[:1], x[1:]])
    fast = cupola.compile(model, inputs=[x], **INT8, calibrator=[data], check=False)
    assert relative_error(fast(x), model(x)) < 0.1


def test_an_offset_in_the_outputs_hides_no_error():
    model, x = nn.Sequential(Offset()).eval(), torch.randn(64, 32)
    model[0].linear.bias.data += 100
    assert report(cupola.compile(model, inputs=[x], **INT8, calibrator=[x]))["raised"] == ["0.linear"]


def fake(x, scale, zero, low, high, axis=None):
    if axis is None:
        return torch.fake_quantize_per_tensor_affine(x, scale, zero, low, high)
    return torch.fake_quantize_per_channel_affine(x, scale, zero, axis, low, high)


def decomposed(x, scale, zero, low, high, axis=None):
    ops, rest = torch.ops.quantized_decomposed, (low, high, torch.int8 if low < 0 else torch.uint8)
    if axis is None:
        return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, scale, zero, *rest), scale, zero, *rest)
    return ops.dequantize_per_channel(ops.quantize_per_channel(x, scale, zero, axis, *rest), scale, zero, axis, *rest)


class Trained(nn.Module):
    """Its scales are so coarse that any others would give another result."""

    def __init__(self, rounding):
        super().__init__()
        self.round, self.conv, self.linear = rounding, unit(16, 16, 3), nn.Linear(64, 16)
        self.register_buffer("scales", torch.linspace(0.01, 0.03, 16))
        self.register_buffer("zeros", torch.zeros(16, dtype=torch.int32))

    def forward(self, x):
        weight = self.round(self.conv[0].weight, self.scales, self.zeros, -128, 127, 0)
        x = self.conv[1](nn.functional.conv2d(self.round(x, 0.25, 9, 0, 127), weight, padding=1))
        x = nn.functional.max_pool2d(self.round(x, 0.3, -5, -128, 127), 2).flatten(1)
        return nn.functional.linear(x, self.round(self.linear.weight, 0.002, 0, -128, 127), self.linear.bias)


@pytest.mark.parametrize("rounding", [fake, decomposed])
def test_a_model_keeps_its_own_scales(rounding, device):
    model = randomise(Trained(rounding), [torch.randn(8, 16, 4, 4)]).to(device)
    x = torch.randn(2, 16, 4, 4, device=device)
    fast = cupola.compile(model, inputs=[x], **INT8, disable_tf32=True, require_full_compilation=True)
    assert narrow_products(fast) == 2
    assert len(report(fast)["own_scales"]) > 0
    assert relative_error(fast(x).cpu(), model.cpu()(x.cpu())) < 1e-5
    assert narrow_products(cupola.compile(model, inputs=[x.cpu()], require_full_compilation=True)) == 0


def prepared_for_training(version, device):
    layers = [quantization.QuantStub(), nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 24, 3)]
    model = nn.Sequential(*layers).train()
    model.qconfig = quantization.get_default_qat_qconfig("x86", version)
    return quantization.prepare_qat(model).to(device).eval(), torch.randn(2, 16, 9, 9, device=device)


# Version 0 has plain fake quantisers, and 1 fused ones, which set no scale while they only observe.
@pytest.mark.filterwarnings("ignore:(?s).*deprecated", "ignore:Please use quant_min")
@pytest.mark.parametrize("version", [0, 1])
def test_a_model_from_quantisation_aware_training(version, device):
    model, x = prepared_for_training(version, device)
    model.apply(quantization.disable_fake_quant)(x)
    model.apply(quantization.disable_observer)
    settings = {"disable_tf32": True, "require_full_compilation": True}
    unrounded = cupola.compile(model, inputs=[x], **settings)
    model.apply(quantization.enable_fake_quant)
    fast = cupola.compile(model, inputs=[x], **INT8, **settings)
    assert narrow_products(fast) == 2
    with _eager.without_tf32():
        expected = model(x)
    # A sum that lies midway between two steps may go to either.
    shares = [((each(x) - expected).abs() < 1e-5).float().mean() for each in (fast, unrounded)]
    assert shares[0] > 0.95 > 0.1 > shares[1]

    with pytest.raises(cupola.CupolaError, match="switches of a fake quantiser"):
        unrounded.refit(model.state_dict())


@pytest.mark.filterwarnings("ignore:(?s).*deprecated", "ignore:Please use quant_min")
def test_an_observer_that_is_still_on_is_named(capfd):
    model, x = prepared_for_training(0, "cpu")
    with pytest.raises(cupola.UnsupportedError):
        cupola.compile(model, inputs=[x], **INT8)
    assert "disable_observer" in capfd.readouterr().err


def test_data_as_loaders_give_it():
    model, samples = chain(), torch.randn(22, 32)
    dataset = torch.utils.data.TensorDataset(samples.double(), torch.arange(22))
    loaders = [
        [samples],
        torch.utils.data.DataLoader(dataset, batch_size=5),
        dataset,
        ({"input": batch, "label": 1} for batch in samples.split(7)),
        [samples.numpy()],
    ]
    results = [cupola.compile(model, inputs=[samples[:4]], **INT8, calibrator=each)(samples[:4]) for each in loaders]
    assert all(torch.equal(result, results[0]) for result in results)


def test_batches_are_regrouped_where_each_input_has_its_own_size():
    class Masked(nn.Sequential):
        def forward(self, x, mask):
            return super().forward(x), mask.sum()

    model, x = Masked(*chain()).eval(), torch.randn(32, 32)
    rows = cupola.Input(min_shape=(2, 32), opt_shape=(4, 32), max_shape=(8, 32))
    fast = cupola.compile(model, inputs=[rows, rows], **INT8, calibrator=[(each, each) for each in x.split(16)])
    assert relative_error(fast(x[:8], x[:3])[0], model(x[:8], x[:3])[0]) < 0.05


def test_dynamic_sizes_and_refit():
    model, x = chain(), torch.randn(64, 32)
    rows = cupola.Input(min_shape=(0, 32), opt_shape=(4, 32), max_shape=(64, 32))
    fast = cupola.compile(model, inputs=[rows], **INT8, calibrator=x.split(30), calibration_algorithm="percentile")
    assert torch.equal(fast(x[:3]), fast(x)[:3])
    assert fast(x[:0]).shape == (0, 32)
    model[6].weight.data.neg_()
    fast.refit(model.state_dict())
    assert relative_error(fast(x), model(x)) < 0.05


def test_each_engine_of_a_partly_compiled_model_is_calibrated():
    model, x = nn.Sequential(chain(2), nn.Tanh(), chain(2)).eval(), torch.randn(64, 32)
    fast = cupola.compile(model, inputs=[x], **INT8, calibrator=[x], torch_executed_ops={"aten.tanh"}, min_block_size=1)
    assert [each["precision"]["narrow"] for each in fast.inspect()["engines"]] == [["0.0", "0.2"], ["2.0", "2.2"]]
    assert 1e-3 < relative_error(fast(x), model(x)) < 0.05


def test_a_cache_gives_the_same_engine_and_only_to_its_own_model(tmp_path):
    model, x, cache = nn.Sequential(chain(2), Offset()).eval(), torch.randn(64, 32), tmp_path / "cache"

    def from_cache(model=model, rows=64, **settings):
        return cupola.compile(model, inputs=[x[:rows]], calibrator=ptq.CacheCalibrator(cache), **(INT8 | settings))

    with pytest.raises(cupola.BadFileError, match="cache"):
        from_cache()
    first = cupola.compile(model, inputs=[x], **INT8, calibrator=ptq.DataLoaderCalibrator([x], cache))
    assert report(from_cache()) == report(first)
    assert torch.equal(from_cache(rows=3)(x[:3]), first(x)[:3])
    for settings, message in [
        ({"model": nn.Sequential(chain(2), Offset()).eval()}, "from another model"),
        ({"enabled_precisions": {torch.float8_e4m3fn}}, "is for int8, not fp8"),
        ({"accuracy_budget": 1e-4}, "above the accuracy_budget"),
    ]:
        with pytest.raises(cupola.InvalidArgumentError, match=message):
            from_cache(**settings)
    whole = cache.read_text()
    for text, message in [(whole[:-9], "damaged"), ("", "damaged"), ("TRT-8601-EntropyCalibration2\n", "TensorRT's")]:
        cache.write_text(text)
        with pytest.raises(cupola.BadFileError, match=message):
            from_cache()
    cache.write_text("\ufeff" + json.dumps(json.loads(whole), indent=1), encoding="utf-8", newline="\r\n")
    assert torch.equal(from_cache()(x), first(x))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "neither calibration data nor a calibration cache, nor has the model scales"),
        ({"calibrator": []}, "calibration data is empty"),
        ({"calibrator": [torch.ones(0, 32)]}, "calibration data is empty"),
        ({"calibrator": [torch.ones(4, 32), torch.full((4, 32), torch.nan)]}, "batch 1: input 'input' holds a NaN"),
        ({"calibrator": [torch.full((4, 32), torch.inf)]}, "the input of '0' holds a NaN or an infinity"),
        ({"calibrator": [torch.ones(4, 31)]}, "calibration batch does not fit the model: input 'input'"),
        ({"calibrator": [torch.ones(4, 32).long()]}, "is int64, but the model takes float32"),
        ({"calibrator": ["a sentence"]}, "it has 0 tensors, but the model takes 1"),
        ({"calibrator": [{"pixels": torch.ones(4, 32)}]}, r"has the keys \['pixels'\]"),
        ({"calibrator": [torch.zeros(4, 32)]}, "holds only zeros"),
        ({"calibrator": "cache.json"}, "not a path: .*CacheCalibrator"),
        ({"calibrator": len}, "iterable of inputs"),
        ({"calibrator": [torch.ones(4, 32)], "enabled_precisions": {torch.float32}}, "has no use unless"),
        ({"weight_precision": "int4"}, "do not combine"),
        ({"weight_precision": "int3"}, "int8 or int4"),
        ({"accuracy_budget": 0}, "a positive number"),
        ({"calibration_algorithm": "best"}, "min_max, percentile or entropy"),
    ],
)
def test_bad_input_is_named(settings, message):
    with pytest.raises(cupola.InvalidArgumentError, match=message):
        cupola.compile(chain(1), inputs=[torch.ones(4, 32)], **(INT8 | settings))
