"""Runs a model in PyTorch without changing it, its inputs, or the random number generators."""

import collections
import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._prims_common import suggest_memory_format
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

# Positional and keyword arguments.
Inputs = tuple[tuple[Any, ...], dict[str, Any]]
_LARGE_BYTES = 1 << 30
_TABLES = (dict, collections.OrderedDict, set)


class NeedsOwnPrecisionError(Exception):
    """The model reads the bits of its floats, so it means something else in another precision."""


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _is_empty_table(value: object) -> bool:
    """Each module has over a dozen, for hooks. They would take most of the time to search or copy a model."""
    return type(value) in _TABLES and not value


def _attributes_of(model: torch.nn.Module) -> list[Any]:
    return [value for module in model.modules() for value in vars(module).values()]


def state_of(model: object) -> list[torch.Tensor]:
    """Parameters, buffers, and tensors that are plain attributes."""
    if not isinstance(model, torch.nn.Module):
        return []
    return tensors_in([value for value in _attributes_of(model) if not _is_empty_table(value)])


def replica(model: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A copy of `model` that holds `convert(tensor)` for each of its tensors."""
    if not isinstance(model, torch.nn.Module):
        return model
    tensors = {id(tensor): tensor for tensor in state_of(model)}
    memo: dict[int, Any] = {}
    for key, tensor in tensors.items():
        converted = convert(tensor.detach())
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        memo[key] = torch.nn.Parameter(converted, requires_grad=False) if is_parameter else converted
    try:
        empty = {id(value): type(value)() for value in _attributes_of(model) if _is_empty_table(value)}
        # Copying the module of an ExportedProgram trips one of PyTorch's own deprecation warnings.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            return copy.deepcopy(model, empty | memo)
    except (TypeError, RuntimeError):
        # Something such as a lock or an open file cannot be copied, so share all but the modules.
        attributes = pytree.tree_leaves(_attributes_of(model))
        shared = {id(value): value for value in attributes if not isinstance(value, torch.nn.Module)}
        return copy.deepcopy(model, shared | memo)


def copy_inputs(inputs: Inputs, convert: Callable[[torch.Tensor], torch.Tensor] = torch.clone) -> Inputs:
    copied: Inputs = pytree.tree_map_only(torch.Tensor, lambda tensor: convert(tensor.detach()), inputs)
    return copied


def _tf32_switches() -> dict[str, Any]:
    backends: Any = torch.backends
    return {"matmul": backends.cuda.matmul, "conv": backends.cudnn.conv, "rnn": backends.cudnn.rnn}


def tf32_flags() -> dict[str, bool]:
    """Whether PyTorch would now use TF32 on a GPU, for "matmul", "conv" and "rnn"."""
    return {name: switch.fp32_precision == "tf32" for name, switch in _tf32_switches().items()}


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    enabled = [switch for switch in _tf32_switches().values() if switch.fp32_precision == "tf32"]
    for switch in enabled:
        switch.fp32_precision = "ieee"
    try:
        yield
    finally:
        for switch in enabled:
            switch.fp32_precision = "tf32"


class _Widen(TorchDispatchMode):
    """Makes every float one wide type, whatever casts the model has written into it."""

    supports_higher_order_operators = True

    def __init__(self, wide: torch.dtype, borrowed: set[int]) -> None:
        super().__init__()
        self._wide, self._borrowed = wide, borrowed

    def _is_borrowed(self, tensor: torch.Tensor) -> bool:
        return bool(self._borrowed) and tensor.untyped_storage()._cdata in self._borrowed

    def _widen(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            return value.to(self._wide)
        return self._wide if isinstance(value, torch.dtype) and value.is_floating_point else value

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.view.dtype:
            raise NeedsOwnPrecisionError
        if getattr(func, "is_view", False) and self._is_borrowed(args[0]):
            return func(*args, **(kwargs or {}))  # so that a write through it is seen
        # A vocabulary's table can be a third of a model, so it is never widened whole.
        if func is torch.ops.aten.embedding.default:
            return self._widen(func(*args, **(kwargs or {})))
        if func is torch.ops.aten.mm.default and self._is_borrowed(args[1]):
            return torch.cat([func(self._widen(args[0]), self._widen(part)) for part in args[1].split(8192, 1)], 1)
        args, kwargs = pytree.tree_map(self._widen, (args, kwargs or {}))
        return pytree.tree_map(self._widen, func(*args, **kwargs))


class _Disturb(TorchDispatchMode):
    """Adds a relative error to each float that an operator computes, as a coarser rounding would."""

    supports_higher_order_operators = True

    def __init__(self, seed: int, size: float) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)
        self._size = size

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = {tensor.untyped_storage().data_ptr() for tensor in tensors_in((args, kwargs))}
        for tensor in tensors_in(result):
            if tensor.is_floating_point() and tensor.untyped_storage().data_ptr() not in given:
                noise = torch.randn(tensor.shape, generator=self._generator, device="cpu")
                tensor.mul_((1 + self._size * noise).to(tensor.device))
        return result


class _Protect(TorchDispatchMode):
    """Raises before an operator writes to one of these storages."""

    supports_higher_order_operators = True

    def __init__(self, storages: set[int]) -> None:
        super().__init__()
        self._storages = storages

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, getattr(func, "_schema", None)
        if schema is not None and schema.is_mutable:
            given = dict(zip((parameter.name for parameter in schema.arguments), args, strict=False)) | kwargs
            written = [given.get(parameter.name) for parameter in schema.arguments if parameter.is_write]
            if any(tensor.untyped_storage()._cdata in self._storages for tensor in tensors_in(written)):
                raise RuntimeError("the model writes to a parameter")
        return func(*args, **kwargs)


class _OwnDepthwise(TorchDispatchMode):
    """cuDNN compiles a kernel for each depthwise convolution, in a fifth of a second. PyTorch has one ready."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.convolution.default:
            x, weight, bias, *window, transposed, _, groups = args
            if _may_be_depthwise(weight) and not transposed and x.shape[1] == groups > 1:
                # What this kernel refuses, such as a tensor past 32-bit indices, cuDNN takes or explains.
                with contextlib.suppress(RuntimeError):
                    result = torch.ops.aten._conv_depthwise2d(x, weight, weight.shape[2:], bias, *window)
                    # The model may count on the layout that cuDNN gives.
                    is_last = torch.channels_last in map(suggest_memory_format, (x, weight))
                    return result.contiguous(memory_format=torch.channels_last) if is_last else result
        return func(*args, **(kwargs or {}))


def _may_be_depthwise(weight: torch.Tensor) -> bool:
    return weight.is_cuda and weight.dim() == 4 and weight.shape[1] == 1


def run(
    model: Callable[..., Any],
    inputs: Inputs,
    *,
    wide: torch.dtype | None = None,
    noise: tuple[int, float] | None = None,
    seed: int = 0,
) -> tuple[Any, bool]:
    """The result of a copy of the model, and whether it drew random numbers.

    `wide` is a type to compute all floats in. `noise` is a seed and a relative size for errors to add.
    """
    parameters = list(model.parameters()) if isinstance(model, torch.nn.Module) else []
    if sum(parameter.nbytes for parameter in parameters) >= _LARGE_BYTES:
        # A copy of a large model, and a wider one, would need several times its memory. Borrowed parameters are
        # widened as they are read. A model that cannot bear that is copied after all.
        with contextlib.suppress(RuntimeError):
            return _run(model, inputs, wide, noise, seed, {p.untyped_storage()._cdata for p in parameters})
    return _run(model, inputs, wide, noise, seed, set())


def _run(
    model: Callable[..., Any],
    inputs: Inputs,
    wide: torch.dtype | None,
    noise: tuple[int, float] | None,
    seed: int,
    borrowed: set[int],
) -> tuple[Any, bool]:
    def convert(tensor: torch.Tensor) -> torch.Tensor:
        if borrowed and tensor.untyped_storage()._cdata in borrowed:
            return tensor
        return tensor.to(wide if wide is not None and tensor.is_floating_point() else tensor.dtype, copy=True)

    state = state_of(model)
    gpus = {tensor.device.index for tensor in tensors_in(inputs) + state if tensor.is_cuda}
    generators = [torch.default_generator, *(torch.cuda.default_generators[index] for index in gpus)]
    with contextlib.ExitStack() as stack:
        # In inference mode, the dispatch modes would meet composite operators whole, and not their parts.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        copied, (args, kwargs) = replica(model, convert), copy_inputs(inputs, convert)
        for generator in generators:
            stack.callback(generator.set_state, generator.get_state())
        before = [generator.manual_seed(seed).get_state() for generator in generators]
        # The last sees each operator first.
        modes: list[TorchDispatchMode] = [_OwnDepthwise()] if any(map(_may_be_depthwise, state)) else []
        if wide is not None:
            stack.enter_context(without_tf32())
            modes.append(_Widen(wide, borrowed))
        if noise is not None:
            modes.append(_Disturb(*noise))
        if borrowed:
            modes.append(_Protect(borrowed))
        if modes:
            # Dynamo, which torch.cond uses, gives up for good on code that it meets under a dispatch mode.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for mode in modes:
            stack.enter_context(mode)
        result = copied(*args, **kwargs)
        after = [generator.get_state() for generator in generators]
        return result, not all(map(torch.equal, before, after))
