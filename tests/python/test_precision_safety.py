"""What a lowered engine must not get wrong in silence: new weights, stale caches, masks and misread data."""

import copy
import json
import pickle

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

import cupola
from bench.precision import relative_error
from cupola import ptq
from small_models import module_of
from test_quantisation import INT8, chain, narrow_products, report


@pytest.mark.parametrize("narrow", [torch.int8, torch.float8_e4m3fn], ids=["int8", "fp8"])
def test_a_refit_that_would_move_a_calibrated_range_is_refused(narrow):
    model, x = chain(2), torch.randn(64, 32)
    fast = cupola.compile(model, inputs=[x], enabled_precisions={narrow}, calibrator=[x])
    fast, before = pickle.loads(pickle.dumps(fast)), fast(x)
    fast.refit(model)
    assert report(fast)["error"] > 0
    model[0].bias.data += 10
    with pytest.raises(cupola.UnsupportedError, match=r"a new '0.bias' changes the input of '2'.*compile the model"):
        fast.refit(model)
    with pytest.raises(cupola.UnsupportedError, match="calibrated with the old weights"):
        cupola.dynamo.refit_module_weights(fast, torch.export.export(model, (x,)))
    assert torch.equal(fast(x), before)


@pytest.mark.parametrize("settings", [{"weight_precision": "int8"}, {"enabled_precisions": {torch.half}}])
def test_another_refit_withdraws_what_was_measured(settings, capfd):
    model, x = chain(2), torch.randn(64, 32)
    fast = cupola.compile(model, inputs=[x], **settings, accuracy_budget=0.1)
    model[0].weight.data *= 10
    fast.refit(model)
    assert "weights that a refit has replaced" in capfd.readouterr().err
    assert report(fast)["error"] is None
    assert relative_error(fast(x), model(x)) < 0.02


def test_a_partly_compiled_model_guards_ranges_from_earlier_steps():
    model, x = nn.Sequential(chain(1), nn.Hardshrink(), chain(1)).eval(), torch.randn(64, 32)
    apart = {"torch_executed_ops": {"aten.hardshrink"}, "min_block_size": 1}
    fast = cupola.compile(model, inputs=[x], **INT8, calibrator=[x], **apart)
    with pytest.raises(cupola.UnsupportedError, match=r"a new '0\.0\.weight' may change the input of an engine"):
        fast.refit({"0.0.weight": 10 * model[0][0].weight})
    fast.refit({"2.0.weight": model[2][0].weight.data.neg_()})
    assert relative_error(fast(x), model(x)) < 0.1


def test_a_mutable_module_calibrates_again():
    model, x = chain(2), torch.randn(64, 32)
    fast = cupola.MutableTorchTensorRTModule(model, **INT8, calibrator=[x])
    with torch.no_grad():
        fast(x)
        model[0].weight *= 10
        assert 1e-3 < relative_error(fast(x), model(x)) < 0.05


def test_a_cache_notices_other_biases_and_activations(tmp_path):
    model, x, cache = chain(2), torch.randn(64, 32), tmp_path / "cache"
    cupola.compile(model, inputs=[x], **INT8, calibrator=ptq.DataLoaderCalibrator([x], cache))
    shifted, bent = copy.deepcopy(model), copy.deepcopy(model)
    shifted[0].bias.data += 10
    bent[1] = nn.Tanh()
    for other in (shifted, bent):
        with pytest.raises(cupola.InvalidArgumentError, match="from another model"):
            cupola.compile(other, inputs=[x], **INT8, calibrator=ptq.CacheCalibrator(cache))


def test_a_cache_notices_other_numbers_in_the_code_and_weights_that_have_moved(tmp_path):
    layers, x, cache = chain(2), torch.randn(64, 5, 32), tmp_path / "cache"

    def compiled(factor, example, layers=layers, data=None):
        model = nn.Sequential(module_of(lambda x: (x - x.mean()) / factor), layers).eval()
        return cupola.compile(
            model, inputs=[example], **INT8, calibrator=ptq.DataLoaderCalibrator(data, cache, data is None)
        )

    expected = compiled(255, x, data=[x])
    for example in (x[:3], x[:, :4]):
        assert report(compiled(255, example)) == report(expected)
    for factor, others in [(2, layers), (255, nn.Sequential(layers[2], layers[1], layers[0]))]:
        with pytest.raises(cupola.InvalidArgumentError, match="from another model"):
            compiled(factor, x[:3], others)
    older = {key: value for key, value in json.loads(cache.read_text()).items() if key not in ("code", "shapes")}
    cache.write_text(json.dumps(older))
    assert torch.equal(compiled(255, x)(x), expected(x))


def test_a_fault_in_a_cache_or_its_path_is_named(tmp_path):
    model, x, cache = chain(1), torch.randn(64, 32), tmp_path / "cache"
    settings = {"inputs": [x], **INT8, "calibration_algorithm": ptq.CalibrationAlgo.ENTROPY_CALIBRATION}
    with pytest.raises(cupola.BadFileError, match="there is no folder"):
        cupola.compile(model, **settings, calibrator=[x], calibration_cache_file=tmp_path / "missing" / "cache")
    cupola.compile(model, **settings, calibrator=[x], calibration_cache_file=cache)
    whole = cache.read_text()
    for text, message in [("", "is empty"), (whole[:-20], "at byte"), (whole.replace("narrow", "n"), "is missing")]:
        cache.write_text(text)
        with pytest.raises(cupola.BadFileError, match=message):
            cupola.compile(model, **settings, calibration_cache_file=cache)


@pytest.mark.parametrize(("scale", "warns"), [(255, True), (1 / 255, True), (3, False)])
def test_data_that_is_unlike_the_example_gets_a_warning(scale, warns, capfd):
    x = torch.randn(64, 32)
    cupola.compile(chain(1), inputs=[x], **INT8, calibrator=[x * scale])
    assert ("prepare both in the same way" in capfd.readouterr().err) == warns


@pytest.mark.parametrize("from_cache", [False, True])
def test_an_example_that_the_calibration_data_does_not_cover_gets_a_warning(from_cache, tmp_path, capfd):
    model, x, cache = chain(1), torch.randn(64, 32), tmp_path / "cache"
    # The same magnitude, but with no negative value in the range.
    data = x.abs()
    cupola.compile(model, inputs=[data], **INT8, calibrator=[data], calibration_cache_file=cache)
    settings = INT8 | {"calibrator": ptq.CacheCalibrator(cache) if from_cache else [data]}
    cupola.compile(model, inputs=[cupola.Input(x.shape)], **settings)
    assert "on the example inputs" not in capfd.readouterr().err
    fast = cupola.compile(model, inputs=[x], **settings)
    assert relative_error(fast(x), model(x)) > 2 * report(fast)["budget"]
    assert "calibrate with more samples like them" in capfd.readouterr().err


def test_an_example_that_a_calibrated_engine_refuses_gets_a_warning(capfd):
    model, x = chain(1), torch.randn(64, 32)
    fast = cupola.compile(model, inputs=[torch.full_like(x, torch.nan)], **INT8, calibrator=[x])
    assert "on the example inputs, the engine fails" in capfd.readouterr().err
    assert relative_error(fast(x), model(x)) < report(fast)["budget"]


def test_made_up_examples_do_not_stop_a_calibrated_compile(capfd):
    class Choosy(nn.Sequential):
        def forward(self, x):
            if not torch.compiler.is_exporting() and x.min() < 0:
                raise ValueError("negative")
            return super().forward(x)

    model, x = Choosy(*chain(1)).eval(), torch.randn(64, 32)
    data = x.abs() / 100
    program = torch.export.export(model, (x,))
    program.example_inputs = None
    with FakeTensorMode():
        fake = torch.empty(64, 32)
    for source, inputs in [(program, None), (program, [x.to("meta")]), (model, [fake]), (model, [x / 100])]:
        fast = cupola.compile(source, inputs=inputs, **INT8, calibrator=[data])
        assert relative_error(fast(data), model(data)) < report(fast)["budget"]
    assert "example" not in capfd.readouterr().err


@pytest.mark.parametrize("precision", [torch.half, torch.int8], ids=["fp16", "int8"])
def test_a_refit_is_verified_to_the_bound_of_its_precision(precision):
    model, x = chain(1), torch.randn(64, 32)
    fast = cupola.compile(model, inputs=[x], enabled_precisions={precision}, calibrator=[x])
    same = cupola.dynamo.refit_module_weights(fast, torch.export.export(model, (x,)), verify_output=True)
    assert torch.equal(same(x), fast(x))
    with pytest.raises(cupola.AccuracyError):
        cupola.dynamo.refit_module_weights(
            fast, torch.export.export(model.append(nn.Tanhshrink()), (x,)), verify_output=True
        )


def test_a_request_that_lowers_nothing_gets_a_warning(tmp_path, capfd):
    x = torch.randn(4, 32)
    cupola.compile(chain(1), inputs=[x], calibrator=ptq.CacheCalibrator(tmp_path / "cache"))
    assert "calibration has no use" in capfd.readouterr().err
    cupola.compile(chain(1).double(), inputs=[x.double()], enabled_precisions={torch.half})
    assert "float64, which is not lowered" in capfd.readouterr().err


def test_a_cache_replaces_only_a_cache_and_must_state_its_error(tmp_path):
    model, x, cache = chain(1), torch.randn(64, 32), tmp_path / "cache"
    settings = {"inputs": [x], **INT8, "calibration_cache_file": cache}
    cache.write_text("my notes")
    with pytest.raises(cupola.BadFileError, match="would replace"):
        cupola.compile(model, **settings, calibrator=[x])
    assert cache.read_text() == "my notes"
    cache.write_text("TRT-8601-EntropyCalibration2")
    for _ in range(2):
        cupola.compile(model, **settings, calibrator=[x])
    whole = json.loads(cache.read_text())
    for changes, encoding, message in [({"error": None}, "utf-8", "state its error"), ({}, "utf-16", "UTF-16")]:
        cache.write_text(json.dumps(whole | changes), encoding=encoding)
        with pytest.raises(cupola.BadFileError, match=message):
            cupola.compile(model, **settings)


def test_a_mask_that_the_example_does_not_show_stays_finite():
    def forward(q, k, mask):
        return (q @ k.mT / 4 + mask).softmax(-1)

    q, k = torch.randn(2, 2, 9, 16)
    mask = torch.zeros(2, 1, 9)
    fast = cupola.compile(module_of(forward), inputs=[q, k, mask], enabled_precisions={torch.half})
    mask[0, :, 4:] = mask[1] = -1e9
    assert 1e-5 < relative_error(fast(q, k, mask), forward(q, k, mask)) < 2e-3


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.small, self.large = chain(1), chain(1)

    def forward(self, x, pair):
        return x + self.small(pair["small"]) + self.large(pair["large"])


def test_mappings_in_the_data_go_by_their_keys():
    model, (x, small, large) = Towers().eval(), torch.randn(3, 64, 32)
    pair = {"small": small, "large": 10 * large}
    other_order = {"id": x, **dict(reversed(pair.items()))}
    for batch in [(x, other_order, torch.zeros(64)), {"pair": other_order, "x": x}]:
        fast = cupola.compile(model, inputs=[x, pair], **INT8, calibrator=[batch])
        assert narrow_products(fast) > 0
        assert relative_error(fast(x, pair), model(x, pair)) < 0.03
