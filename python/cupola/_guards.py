"""Makes export record the conditions on sizes that the graph depends on, and no others."""

import contextlib
import inspect
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

# To give each traced result its strides, PyTorch asks which kernel would run and whether sizes are 1, and keeps the
# answers as conditions: BERT would refuse a batch of 1, and ResNet half of all image sizes. For these operators the
# answers cannot change the graph or the result's shape, and the core checks the operands' sizes for itself.
_SHAPE_IS_A_FORMULA = frozenset(
    f"aten::{name}"
    for name in (
        *(f"{kind}{rank}d" for kind in ("conv", "conv_transpose", "avg_pool", "max_pool") for rank in (1, 2, 3)),
        *(f"adaptive_avg_pool{rank}d" for rank in (1, 2, 3)),
        *("batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm"),
        *("linear", "scaled_dot_product_attention"),
        *("clone", "contiguous", "flatten", "reshape", "to", "unflatten", "view"),
    )
)


def _needs_no_guards(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    schema = getattr(operator, "_schema", None)
    if schema is None or schema.name not in _SHAPE_IS_A_FORMULA:
        return False
    named = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    return not named.get("ceil_mode")  # which decides by a comparison whether there is a last window


def _contiguous(tensor: torch.Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> Any:
    return torch.ops.aten.contiguous.default(tensor, memory_format=memory_format)


@contextlib.contextmanager
def exact_guards() -> Iterator[None]:
    from torch._dynamo import config as dynamo_config
    from torch.fx.experimental import _config as shape_config
    from torch.fx.experimental import proxy_tensor

    trace_call = proxy_tensor.proxy_call

    def quiet_call(mode: Any, operator: Any, pre_dispatch: bool, args: Any, kwargs: Any) -> Any:
        sizes = getattr(torch._guards.detect_fake_mode(args), "shape_env", None)
        quiet = _needs_no_guards(operator, args, kwargs)
        with sizes.suppress_guards() if sizes and quiet else contextlib.nullcontext():
            return trace_call(mode, operator, pre_dispatch, args, kwargs)

    with (
        # Otherwise export assumes that no dynamic size is 0 or 1, and silently takes one side of `if size == 1`.
        shape_config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
        # That cache's bookkeeping adds conditions too.
        dynamo_config.patch(fake_tensor_cache_enabled=False),
        mock.patch.object(proxy_tensor, "proxy_call", quiet_call),
        # The method itself asks about strides, before any operator is traced.
        mock.patch.object(torch.Tensor, "contiguous", _contiguous),
    ):
        yield


def _length(value: Any, /) -> Any:
    return value.shape[0] if isinstance(value, torch.Tensor) and value.dim() > 0 else len(value)


@contextlib.contextmanager
def dynamic_lengths(model: torch.nn.Module) -> Iterator[None]:
    """Python's `len` gives a plain number, which would fix the size. The files that define the model get another."""
    kinds = {kind for module in model.modules() for kind in type(module).__mro__}
    methods: list[Any] = [each for kind in kinds for each in vars(kind).values() if inspect.isfunction(each)]
    with contextlib.ExitStack() as stack:
        for names in (getattr(inspect.unwrap(method), "__globals__", {}) for method in (*methods, model.forward)):
            if "len" not in names and not names.get("__name__", "").startswith("torch."):
                names["len"] = _length
                stack.callback(names.pop, "len")
        yield


@contextlib.contextmanager
def exact_slices() -> Iterator[None]:
    """Gives each slice of a dynamic axis its length as a formula.

    Where a bound may lie past the end, PyTorch takes the length for one that depends on data, and then cannot trace an
    operator that asks about it. It is not the default, since PyTorch often fails to prove conditions on the formula.
    """
    from torch._subclasses import fake_impls
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    operator = torch.ops.aten.slice.Tensor
    usual = fake_impls.op_implementations_dict[operator]

    def sliced(mode: Any, func: Any, self: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
        sizes, strides = list(self.shape), list(self.stride())
        size = sizes[dim]
        if free_unbacked_symbols([size, 0 if start is None else start, 0 if end is None else end]):
            return usual(mode, func, self, dim, start, end, step)

        def clamped(index: Any) -> Any:
            return torch.sym_max(index + size, 0) if index < 0 else torch.sym_min(index, size)

        first = 0 if start is None else clamped(start)
        last = size if end is None or (isinstance(end, int) and end == sys.maxsize) else clamped(end)
        offset = self.storage_offset() + first * strides[dim]
        sizes[dim], strides[dim] = (torch.sym_max(last - first, 0) + step - 1) // step, strides[dim] * step
        return self.as_strided(sizes, strides, offset)

    with mock.patch.dict(fake_impls.op_implementations_dict, {operator: sliced}):
        yield
