"""The weights that torch.compile passes with each call, where engines hold copies that must follow them."""

import dataclasses
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import fx
from torch.utils.weak import WeakIdKeyDictionary

from cupola import _native
from cupola._errors import CupolaError

Variant = TypeVar("Variant")
# A refit costs about as much as folding saves in this many calls.
_CALLS_FOR_A_REFIT = 32
_FREE_REFITS = 8
_MOST_MODULES = 256


class NotWorthFoldingError(Exception):
    """The weights change too often, or the graph itself changes them."""


def held_weights(graph: fx.GraphModule, examples: Sequence[Any]) -> list[int]:
    """The positions of the arguments that are a module's parameters and buffers, but not statistics in training."""

    def is_held(node: fx.Node, example: Any) -> bool:
        if isinstance(example, torch.nn.Parameter):
            return True
        # These operators write their running statistics, and their schemas do not say so.
        norms = [user for user in node.users if re.search("(batch|instance)_norm", str(user.target))]
        is_written = any(flag is True for norm in norms for flag in (*norm.args, *norm.kwargs.values()))
        return isinstance(example, torch.Tensor) and "_buffers_" in node.name and not is_written

    nodes = graph.graph.find_nodes(op="placeholder")
    return [index for index, pair in enumerate(zip(nodes, examples, strict=True)) if is_held(*pair)]


def worth_following(graph: fx.GraphModule, examples: Sequence[Any]) -> list[int]:
    """The weights that it pays to fold although each call must then read them all, to see whether they changed.

    Those are a convolution's and the vectors around it, on the CPU. Matrices stay arguments: reading one costs as much
    as a small batch's product, and far more than a look-up. On a GPU the call would have to wait for the answer.
    A weight that is mapped from a file at an odd byte is folded too, since each call would otherwise copy it.
    """
    nodes = graph.graph.find_nodes(op="placeholder")
    results = [node.meta.get("example_value") for node in graph.graph.output_node().all_input_nodes]
    returned = {
        x.untyped_storage()._cdata for x in results if isinstance(x, torch.Tensor) and x.layout == torch.strided
    }

    def suits(weight: torch.Tensor, traced: torch.Tensor) -> bool:
        is_plain = type(weight) in (torch.Tensor, torch.nn.Parameter) and weight.layout == torch.strided
        if not (is_plain and weight.is_cpu and weight.is_floating_point()):
            return False
        return all(isinstance(n, int) for n in traced.shape) and traced.untyped_storage()._cdata not in returned

    chosen = [
        i for i in held_weights(graph, examples) if suits(examples[i], nodes[i].meta.get("example_value", examples[i]))
    ]
    convolves = any(examples[i].dim() > 2 for i in chosen)
    return [
        i for i in chosen if (convolves and examples[i].dim() != 2) or examples[i].data_ptr() % examples[i].itemsize
    ]


@dataclasses.dataclass(frozen=True)
class _Entry(Generic[Variant]):
    stamp: Any
    variants: list[Variant]
    others: Sequence[torch.Tensor]  # held, so that no new tensor can take the id of one


class ByWeights(Generic[Variant]):
    """The engines for each set of weights: Dynamo gives one graph to all the modules that have its code."""

    def __init__(self, reads_contents: bool, refit: Callable[[Variant, Sequence[torch.Tensor]], Variant]) -> None:
        self._reads_contents, self._refit = reads_contents, refit
        self._entries = WeakIdKeyDictionary()
        self._lock = threading.Lock()
        self._calls = self._changes = self._modules = 0

    def variants_for(self, weights: list[torch.Tensor]) -> list[Variant]:
        # PyTorch records no write through .data or NumPy.
        stamp: Any = (
            _native.digest(weights) if self._reads_contents else [(id(w), w.data_ptr(), w._version) for w in weights]
        )
        self._calls += 1
        entry: _Entry[Variant] | None = self._entries.get(weights[0])
        if entry is not None and entry.stamp == stamp:
            return entry.variants
        with self._lock:
            self._changes += entry is not None
            self._modules += entry is None
            is_restless = (
                self._changes > _FREE_REFITS + self._calls // _CALLS_FOR_A_REFIT or self._modules > _MOST_MODULES
            )
            if is_restless and self._reads_contents:
                raise NotWorthFoldingError
            model = entry or next(iter(self._entries.values()), None)
            try:
                variants = [self._refit(variant, weights) for variant in (model.variants if model else ())]
            except CupolaError:
                variants = []  # the weights are tied in another way, so they are compiled again
            self._entries[weights[0]] = _Entry(stamp, variants, weights[1:])
        return variants
