"""People's models compile whole, with no wrapper and their default options, and match eager.

A seeded handful run by default. CUPOLA_MODEL_FAMILIES is "all", a seed, or names with commas between them.
"""

import copy
import functools
import os
import random

import pytest
import torch
from torch import nn

import cupola
from bench.weights import randomise
from cupola.accuracy import assert_matches
from model_families import DECODER, FAMILIES, hugging_face, tokens
from small_models import module_of


def chosen():
    choice = os.environ.get("CUPOLA_MODEL_FAMILIES", "0")
    if choice.isdigit():
        return random.Random(int(choice)).sample(sorted(FAMILIES), 4)
    return list(FAMILIES) if choice == "all" else [name for name in choice.split(",") if "pretrained" not in name]


class _ByKeyword(nn.Module):
    """For `randomise`, which passes its inputs by position."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors):
        return self.model(**dict(zip(self.names, tensors, strict=True)))


def draw(arguments, device, seed):
    return {name: make(seed * 10 + index).to(device) for index, (name, make) in enumerate(arguments.items())}


@functools.cache
def _model_of(family):
    make, arguments = FAMILIES[family]
    return randomise(_ByKeyword(make(), list(arguments)), list(draw(arguments, "cpu", 0).values())).model


def model_of(family, device):
    return _model_of(family).requires_grad_(False).to(device)


@pytest.mark.parametrize("family", chosen())
def test_a_family_compiles_whole(family, device):
    model, arguments = model_of(family, device), FAMILIES[family][1]
    # The check is made below, on inputs that the compiler has not seen.
    fast = cupola.compile(model, kwarg_inputs=draw(arguments, device, 1), require_full_compilation=True, check=False)
    report = assert_matches(fast, model, **draw(arguments, device, 2))
    assert device == "cuda" or report.bound < 1e-3, "these weights make the model chaotic, so any answer would pass"


def test_bart_compiles_in_half_precision(device):
    """Its encoder then looks for an overflow after each layer."""
    model, arguments = copy.deepcopy(model_of("bart", device)).half(), FAMILIES["bart"][1]
    fast = cupola.compile(model, kwarg_inputs=draw(arguments, device, 1), require_full_compilation=True, check=False)
    assert_matches(fast, model, **draw(arguments, device, 2))


def test_a_decoder_takes_the_cache_that_it_gave(device):
    model = model_of("llama", device)

    def step(seed):
        with torch.no_grad():
            cache = model(tokens(2, 6)(seed).to(device)).past_key_values
        return {"input_ids": tokens(2, 1)(seed).to(device), "past_key_values": cache}

    fast = cupola.compile(model, kwarg_inputs=step(1), require_full_compilation=True)
    arguments = step(2)
    assert_matches(fast, model, **arguments)
    assert arguments["past_key_values"].get_seq_length() == 7


def test_a_cache_that_an_engine_cannot_follow_is_refused():
    model = hugging_face("MistralForCausalLM", sliding_window=8, **DECODER)().eval()
    cache = cupola.compile(model, inputs=[tokens(2, 6)(0)])(tokens(2, 6)(1)).past_key_values
    with pytest.raises(cupola.UnsupportedError, match="sliding window"):
        cupola.compile(model, inputs=[tokens(2, 12)(0)])
    with pytest.raises(cupola.UnsupportedError, match="does not return"):
        cupola.compile(model, kwarg_inputs={"input_ids": tokens(2, 1)(0), "past_key_values": cache, "use_cache": False})


@pytest.mark.parametrize("mask_check", [True, False])
def test_pytorchs_encoder_gives_what_it_does_in_inference(device, mask_check):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = nn.TransformerEncoder(layer, 2, nn.LayerNorm(16), mask_check=mask_check)
    x = torch.randn(3, 5, 16, device=device)
    model = randomise(model, [x.cpu()]).to(device)
    at_the_end = torch.arange(5, device=device) >= torch.tensor([[5], [3], [1]], device=device)
    fast = cupola.compile(
        model, inputs=[x], kwarg_inputs={"src_key_padding_mask": at_the_end}, require_full_compilation=True
    )
    for padded in (at_the_end.roll(1, 0), at_the_end.flip(1)):
        assert_matches(fast, model, x, src_key_padding_mask=padded)
    causal = nn.Transformer.generate_square_subsequent_mask(5, device)
    assert_matches(cupola.compile(model, inputs=[x, causal], require_full_compilation=True), model, x, causal.T)


def test_a_mixture_of_experts_takes_any_number_of_tokens(device):
    model = model_of("mixtral", device)
    spec = cupola.Input(min_shape=(2, 2), opt_shape=(2, 12), max_shape=(2, 40), dtype=torch.int64)
    fast = cupola.compile(model, inputs=[spec], require_full_compilation=True, check=False)
    for length in (2, 40):
        assert_matches(fast, model, tokens(2, length)(length).to(device))


def test_experts_may_have_any_share_of_the_rows(device):
    import transformers.integrations.moe  # noqa: F401 - defines the operator

    model = module_of(lambda x, weights, ends: torch.ops.transformers.grouped_mm_fallback(x, weights, ends))
    x, weights = torch.randn(11, 8, device=device), torch.randn(4, 8, 6, device=device)
    shares = torch.tensor([[3, 6, 9, 11], [11] * 4, [0, 0, 0, 11], [1, 5, 6, 10], [0] * 4], device=device).int()
    fast = cupola.compile(model, inputs=[x, weights, shares[0]], require_full_compilation=True)
    for ends in shares:
        assert_matches(fast, model, x, weights, ends)
