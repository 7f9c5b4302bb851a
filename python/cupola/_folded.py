"""The weights that torch.compile passes with each call, where engines hold copies that must follow them."""

import dataclasses
import math
import re
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, TypeVar, cast

import torch
from torch import fx
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from cupola import _capture, _native
from cupola._errors import CupolaError


class _Compiled(Protocol):
    @property
    def steps(self) -> object | None:
        """None where PyTorch runs the graph."""


Variant = TypeVar("Variant", bound=_Compiled)
# A refit costs about as much as folding saves in this many calls.
_CALLS_FOR_A_REFIT = {"cpu": 32, "cuda": 512}
_FREE_REFITS = 8
_MOST_MODULES = 256
# On a GPU. With fewer rows a product is no slower than a hash of its matrix, and past that size the copy matters more.
_FEWEST_ROWS = 64
_MOST_BYTES = 2 << 30
_SHARE_OF_FREE_MEMORY = 8
_PRODUCTS = re.compile("conv|linear|mm|matmul|einsum|attention|transformer")
_SMALL_BYTES = 1 << 20


class NotWorthFoldingError(Exception):
    """The weights change too often, the graph itself changes them, or there is no room for their copy."""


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


def _meets_many_rows(matrix: fx.Node) -> bool:
    """Whether a product with it, or with a view of it, has a tall result."""

    def is_tall(user: fx.Node) -> bool:
        result = next(iter(pytree.tree_leaves(user.meta.get("example_value"))), None)
        if not isinstance(result, torch.Tensor):
            return False
        if len(user.all_input_nodes) == 1:
            return _meets_many_rows(user)
        rows = math.prod(map(_capture.size_hint, result.shape[:-1]))
        return rows >= _FEWEST_ROWS and bool(_PRODUCTS.search(getattr(user.target, "__name__", str(user.target))))

    return any(map(is_tall, matrix.users))


def worth_following(graph: fx.GraphModule, examples: Sequence[Any]) -> list[int]:
    """The weights that it pays to fold although each call must then read them all, to see whether they changed.

    Those are a convolution's, on a GPU a matrix that meets many rows, and the small ones around either. A CPU takes as
    long to read a matrix as for a small batch's product. A weight that is mapped from a file at an odd byte is folded
    too, since each call would otherwise copy it.
    """
    nodes = graph.graph.find_nodes(op="placeholder")
    results = [node.meta.get("example_value") for node in graph.graph.output_node().all_input_nodes]
    returned = {
        x.untyped_storage()._cdata for x in results if isinstance(x, torch.Tensor) and x.layout == torch.strided
    }

    def suits(weight: torch.Tensor, traced: torch.Tensor) -> bool:
        is_plain = type(weight) in (torch.Tensor, torch.nn.Parameter) and weight.layout == torch.strided
        if not (is_plain and weight.device.type in _CALLS_FOR_A_REFIT and weight.is_floating_point()):
            return False
        return all(isinstance(n, int) for n in traced.shape) and traced.untyped_storage()._cdata not in returned

    chosen = [
        i for i in held_weights(graph, examples) if suits(examples[i], nodes[i].meta.get("example_value", examples[i]))
    ]
    heavy = [i for i in chosen if (_meets_many_rows(nodes[i]) if examples[i].is_cuda else examples[i].dim() > 2)]
    folded = [
        i
        for i in chosen
        if i in heavy or (heavy and examples[i].nbytes <= _SMALL_BYTES) or examples[i].data_ptr() % examples[i].itemsize
    ]
    return [i for i in folded if examples[i].device == examples[(heavy or folded)[0]].device]


@dataclasses.dataclass(frozen=True, eq=False)
class _Entry(Generic[Variant]):
    stamp: Any
    variants: list[Variant]
    others: Sequence[torch.Tensor]  # held, so that no new tensor can take the id of one
    device: torch.device
    nbytes: int

    @property
    def copies(self) -> int:
        """Of the weights."""
        return sum(variant.steps is not None for variant in self.variants)


# Of all graphs, since a model may be many.
_ENTRIES: "weakref.WeakValueDictionary[int, _Entry[Any]]" = weakref.WeakValueDictionary()


def _bytes_of(weights: Sequence[torch.Tensor]) -> int:
    return sum(weight.nbytes for weight in weights)


def require_room(weights: Sequence[torch.Tensor], copies: int = 1) -> None:
    """For so many more copies of them, beside those that the process has already folded on their GPU."""
    device = weights[0].device
    if device.type != "cuda" or copies == 0:
        return
    entries = [reference() for reference in _ENTRIES.valuerefs()]
    held = sum(entry.nbytes * entry.copies for entry in entries if entry and entry.device == device)
    free, _ = torch.cuda.mem_get_info(device)
    if held + copies * _bytes_of(weights) > min(_MOST_BYTES, (free + held) // _SHARE_OF_FREE_MEMORY):
        raise NotWorthFoldingError


class ByWeights(Generic[Variant]):
    """The engines for each set of weights: Dynamo gives one graph to all the modules that have its code."""

    def __init__(self, reads_contents: bool, refit: Callable[[Variant, Sequence[torch.Tensor]], Variant]) -> None:
        self._reads_contents, self._refit = reads_contents, refit
        self._entries = WeakIdKeyDictionary()
        self._lock = threading.Lock()
        self._calls = self._changes = self._modules = 0

    def variants_for(
        self, weights: list[torch.Tensor], start: Callable[[list[Variant]], Any]
    ) -> tuple[list[Variant], Any]:
        """The variants, and what `start` gave for them or None.

        So that a GPU need not idle until the weights are known, `start` gets the last call's variants beforehand. Its
        outcome is dropped if they prove stale.
        """
        entry: _Entry[Variant] | None = self._entries.get(weights[0])
        outcome = None

        def guess() -> None:
            nonlocal outcome
            try:
                outcome = start(cast(_Entry[Variant], entry).variants)
            except CupolaError as error:
                outcome = error

        stamp = self._stamp(weights, guess if entry is not None and weights[0].is_cuda else None)
        self._calls += 1
        if entry is None or entry.stamp != stamp:
            return self._follow(weights, stamp, entry), None
        if isinstance(outcome, CupolaError):
            raise outcome
        return entry.variants, outcome

    def _stamp(self, weights: list[torch.Tensor], meanwhile: Callable[[], None] | None) -> Any:
        # PyTorch records no write through .data or NumPy.
        if self._reads_contents:
            return _native.digest(weights, meanwhile)
        if meanwhile is not None:
            meanwhile()
        return [(id(w), w.data_ptr(), w._version) for w in weights]

    def _follow(self, weights: list[torch.Tensor], stamp: Any, entry: _Entry[Variant] | None) -> list[Variant]:
        with self._lock:
            self._changes += entry is not None
            self._modules += entry is None
            model = entry or next(iter(self._entries.values()), None)
            if self._reads_contents:
                most_changes = _FREE_REFITS + self._calls // _CALLS_FOR_A_REFIT[weights[0].device.type]
                if self._changes > most_changes or self._modules > _MOST_MODULES:
                    raise NotWorthFoldingError
                require_room(weights, model.copies if model and entry is None else 0)
            try:
                variants = [self._refit(variant, weights) for variant in (model.variants if model else ())]
            except CupolaError:
                variants = []  # the weights are tied in another way, so they are compiled again
            entry = _Entry(stamp, variants, weights[1:], weights[0].device, _bytes_of(weights))
            self._entries[weights[0]] = _ENTRIES[id(entry)] = entry
        return variants
