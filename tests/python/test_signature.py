"""A compiled module takes and returns what the model does."""

import dataclasses

import pytest
import torch

import cupola
from cupola.accuracy import assert_matches
from small_models import Pair, compiled, module_of


def test_nested_arguments_and_results(device):
    def function(batch, pair, *, extra):
        total = batch["a"] - batch["b"][0] * batch["b"][1]
        return {"total": total, "rest": [Pair(pair.low + extra, pair.high), None, ("text", 3, True, 0.5)]}

    a, b, c, d, e, f = torch.randn(6, 3, device=device)
    fast = compiled(function, {"a": a, "b": [b, c]}, Pair(d, e), extra=f)
    assert_matches(fast, function, {"b": [f, e], "a": d}, Pair(c, b), extra=a)
    with pytest.raises(cupola.InvalidArgumentError, match="'batch' is not nested"):
        fast({"a": a, "b": [b]}, Pair(d, e), extra=f)


def test_arguments_may_be_given_by_position_or_name():
    def function(x, y, z):
        return x - 2 * y + 4 * z

    x, y, z = torch.randn(3, 5)
    fast = compiled(function, x, z=z, y=y)
    assert_matches(fast, function, x, y, z)
    assert_matches(fast, function, x, z=z, y=y)
    assert_matches(fast, function, y=y, x=x, z=z)
    with pytest.raises(cupola.InvalidArgumentError, match="'z' is missing"):
        fast(x, y)
    with pytest.raises(cupola.InvalidArgumentError, match="'x' was given both"):
        fast(x, y, x=z)
    with pytest.raises(cupola.InvalidArgumentError, match=r"'w'.*compiled without it"):
        fast(x, y, z, w=x)


def test_a_skipped_parameter_keeps_its_position():
    def function(x, mask=None, bias=None):
        return (x if mask is None else x * mask) + (0 if bias is None else bias)

    x, bias = torch.randn(2, 5)
    fast = compiled(function, x, bias=bias)
    assert_matches(fast, function, x, None, bias)
    with pytest.raises(cupola.InvalidArgumentError, match="'mask'"):
        fast(x, bias)


def test_variadic_arguments():
    def function(*tensors, **named):
        return tensors[0] - tensors[1] * named["scale"]

    x, y, z = torch.randn(3, 5)
    assert_matches(compiled(function, x, y, scale=z), function, y, z, scale=x)


@pytest.mark.parametrize("change", [{"negate": False}, {"negate": 1}, {"scale": 3.0}, {"shift": 1}, {"scale": None}])
def test_a_changed_python_value_is_refused(change):
    def function(x, negate=False, scale=2.0, shift=0):
        return (-x if negate else x) * scale + shift

    x = torch.randn(5)
    fast = compiled(function, x, negate=True, scale=2.0)
    assert_matches(fast, function, x, True, shift=0)
    with pytest.raises(cupola.InvalidArgumentError, match=f"'{next(iter(change))}'"):
        fast(x, **({"negate": True} | change))
    with pytest.raises(cupola.InvalidArgumentError, match="'negate': expected True"):
        fast(x)


def test_unused_repeated_and_passed_through_values(device):
    def function(x, unused, y):
        total = x + 2 * y
        return total, x, total, y.t()

    x, y = torch.randn(2, 3, 3, device=device)
    fast = compiled(function, x, x, x)
    assert_matches(fast, function, x, y, y)
    assert_matches(fast, function, y, y, y)


def test_a_registered_dataclass():
    @dataclasses.dataclass
    class Result:
        mean: torch.Tensor
        note: torch.Tensor | None = None

    torch.export.register_dataclass(Result)
    x = torch.randn(5)
    result = compiled(lambda x: Result(x.mean()), x)(x)
    assert isinstance(result, Result)
    torch.testing.assert_close(result.mean, x.mean())


def test_a_hugging_face_decoder_returns_its_class_and_cache(device):
    import transformers

    config = transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model, ids = transformers.GPT2LMHeadModel(config).to(device).eval(), torch.randint(50, (2, 7), device=device)
    fast = cupola.compile(model, kwarg_inputs={"input_ids": ids})
    assert_matches(fast, model, ids)
    result = fast(input_ids=ids)
    assert type(result) is type(model(ids))
    assert result.past_key_values.get_seq_length() == 7


def test_it_behaves_as_a_module():
    x = torch.randn(5)
    fast = cupola.compile(module_of(lambda x: x + 1), inputs=x)
    outer = torch.nn.Sequential(fast, torch.nn.ReLU()).eval().to("cpu").float()
    with fast.register_forward_hook(lambda _module, _args, y: -y):
        assert torch.equal(outer(x), (-x - 1).relu())
    assert torch.equal(outer(x), (x + 1).relu())
    for change in (outer.half, outer.train):
        with pytest.raises(cupola.UnsupportedError):
            change()
