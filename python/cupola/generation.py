"""Generates text with a Hugging Face causal language model, whose keys and values stay on the device.

fast = cupola.generation.compile(model, max_length=512)
tokens = list(cupola.generation.greedy(fast, prompt_ids, max_new_tokens=50))
"""

import inspect
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch

from cupola._errors import InvalidArgumentError, UnsupportedError
from cupola._methods import ModelView, compile_methods
from cupola._module import CompiledModule
from cupola._specs import Input

__all__ = ["WithStaticCache", "compile", "greedy"]

_USUAL_PROMPT = 128


def _cache_of_one_token(model: Any) -> Any:
    try:
        with torch.no_grad():
            return model(torch.zeros(1, 1, dtype=torch.int64, device=model.device), use_cache=True).past_key_values
    except (AttributeError, TypeError, ValueError) as error:
        raise UnsupportedError(
            f"a {type(model).__name__} is no Hugging Face causal language model ({error}). "
            "Of an encoder-decoder, give model.get_encoder() to cupola.compile"
        ) from error


class WithStaticCache(ModelView):
    """A model with a cache of `max_length` tokens in buffers. Its weights keep their names."""

    cache_length: torch.Tensor

    def __init__(self, model: Any, max_length: int, batch_size: int = 1) -> None:
        super().__init__(model)
        vars(self).update(
            _buffers=dict(self._buffers), _non_persistent_buffers_set=set(self._non_persistent_buffers_set)
        )
        cache = _cache_of_one_token(model)
        kinds = {type(layer).__name__ for layer in getattr(cache, "layers", [None])}
        if not kinds <= {"DynamicLayer", "DynamicSlidingWindowLayer"}:
            raise UnsupportedError(
                f"a {type(model).__name__} keeps something other than keys and values for each layer"
            )
        self.layer_count, self.max_length = len(cache.layers), max_length
        self.register_buffer("cache_length", torch.zeros((), dtype=torch.int64, device=model.device), persistent=False)
        for index, layer in enumerate(cache.layers):
            for name, one in (("keys", layer.keys), ("values", layer.values)):
                room = one.new_zeros(batch_size, one.shape[1], max_length, one.shape[3])
                self.register_buffer(f"cache_{name}_{index}", room, persistent=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """Appends [batch, count] tokens to the sequence, and gives the [batch, vocabulary] logits of the next."""
        from transformers.cache_utils import Cache, StaticLayer

        layers: list[Any] = []
        for index in range(self.layer_count):
            layer: Any = StaticLayer(self.max_length)
            layer.keys, layer.values = getattr(self, f"cache_keys_{index}"), getattr(self, f"cache_values_{index}")
            # The layers would each count their tokens, at the cost of a kernel. One count serves them all.
            layer.cumulative_length = self.cache_length.clone()
            layer.batch_size, layer.num_heads = layer.keys.shape[:2]
            layer.device, layer.dtype, layer.is_initialized = layer.keys.device, layer.keys.dtype, True
            layers.append(layer)
        model = vars(self)["_viewed"]
        last_only = {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
        logits: torch.Tensor = model(tokens, past_key_values=Cache(layers=layers), use_cache=True, **last_only).logits
        self.cache_length.add_(tokens.shape[1])
        return logits[:, -1]

    # One computation, compiled for one token and for two or more.
    decode = prefill = forward


def compile(model: Any, max_length: int, batch_size: int = 1, **settings: Any) -> CompiledModule:
    """Gives a module with `prefill` and `decode`, as WithStaticCache has them. The model is left unchanged."""
    if max_length < 4 or batch_size < 1:
        raise InvalidArgumentError(f"max_length is at least 4 and batch_size 1, but got {max_length} and {batch_size}")
    cached = WithStaticCache(model, max_length, batch_size)
    low, best, high = ((batch_size, count) for count in (2, min(_USUAL_PROMPT, max_length // 2), max_length))
    domain = (0, model.get_input_embeddings().num_embeddings)
    methods = {
        "decode": [Input((batch_size, 1), dtype=torch.int64, tensor_domain=domain)],
        "prefill": [Input(min_shape=low, opt_shape=best, max_shape=high, dtype=torch.int64, tensor_domain=domain)],
    }
    return compile_methods(cached, methods, **settings)


def greedy(
    compiled: CompiledModule, prompt: Sequence[int] | torch.Tensor, max_new_tokens: int, stop: Collection[int] = ()
) -> Iterator[int]:
    """Yields the likeliest tokens, up to one in `stop`. It has its own sequence, so threads may share `compiled`."""
    prompt = _tokens_of(prompt)
    rows, room = compiled.method("prefill")._engine.inputs[0]["max_shape"]
    if rows != 1:
        raise InvalidArgumentError(f"greedy needs a batch_size of 1, not {rows}: call prefill and decode for a batch")
    if len(prompt) + max_new_tokens - 1 > room:
        raise InvalidArgumentError(
            f"{len(prompt)} tokens and {max_new_tokens} new ones exceed the max_length of {room}"
        )
    return _greedy(compiled.new_sequence(), prompt, max_new_tokens, stop)


def _tokens_of(prompt: Any) -> list[int]:
    """Takes [count] or, as a tokenizer gives them, [1, count]."""
    try:
        tokens = torch.as_tensor(prompt)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidArgumentError(f"the prompt must be one sequence of token ids: {error}") from None
    if tokens.numel() == 0:
        raise InvalidArgumentError("the prompt has no tokens")
    if tokens.dim() == 0 or tokens.shape[:-1] not in ((), (1,)) or tokens.is_floating_point():
        raise InvalidArgumentError(
            f"greedy takes one prompt, of [count] or [1, count] token ids, but got {tokens.dtype} {list(tokens.shape)}"
        )
    return tokens.flatten().tolist()


def _greedy(sequence: CompiledModule, prompt: Sequence[int], count: int, stop: Collection[int]) -> Iterator[int]:
    decode = sequence.method("decode")
    step = decode if len(prompt) == 1 else sequence.method("prefill")
    tokens = torch.tensor([list(prompt)], dtype=torch.int64, device=sequence.device)
    for _ in range(count):
        tokens = step(tokens).argmax(-1, keepdim=True)
        sequence.synchronize()
        token = int(tokens)
        yield token
        if token in stop:
            return
        step = decode
