"""Descriptions of inputs and devices."""

import enum
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from cupola._errors import InvalidArgumentError, UnsupportedError


class dtype(enum.Enum):  # noqa: N801 - Torch-TensorRT's spelling
    """Element types. PyTorch's own serve wherever one of these does."""

    u8 = uint8 = torch.uint8
    i8 = int8 = torch.int8
    i32 = int32 = int = torch.int32
    i64 = int64 = long = torch.int64
    f8 = float8 = fp8 = torch.float8_e4m3fn
    f16 = float16 = fp16 = half = torch.float16
    bf16 = bfloat16 = torch.bfloat16
    f32 = float32 = fp32 = float = torch.float32
    f64 = float64 = fp64 = double = torch.float64
    b = bool = torch.bool


class memory_format(enum.Enum):  # noqa: N801 - Torch-TensorRT's spelling
    """Layouts. PyTorch's own serve wherever one of these does."""

    linear = contiguous = torch.contiguous_format
    hwc = channels_last = torch.channels_last
    dhwc = channels_last_3d = torch.channels_last_3d


_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Device:
    """Where an engine runs: `Device("cuda:0")`, `Device("cpu")`, `Device(gpu_id=0)` or `Device("dla:0")`."""

    def __init__(
        self,
        name: "str | torch.device | Device | None" = None,
        *,
        gpu_id: int | None = None,
        dla_core: int | None = None,
        allow_gpu_fallback: bool = False,
    ) -> None:
        if name is None and dla_core is not None and not gpu_id:
            name, gpu_id = f"dla:{dla_core}", None
        elif dla_core is not None:
            raise InvalidArgumentError("a DLA belongs to GPU 0: give Device either dla_core, or a name such as 'dla:0'")
        if (name is None) == (gpu_id is None):
            raise InvalidArgumentError("Device takes either a name, such as 'cuda:0', or gpu_id")
        text = f"cuda:{gpu_id}" if name is None else str(name).lower().replace("gpu", "cuda")
        kind, _, index = text.partition(":")
        if kind not in ("cpu", "cuda", "dla") or not (index or "0").isdigit():
            raise InvalidArgumentError(
                f"Cupola runs on 'cpu' or 'cuda:N', or with TensorRT 'dla:N', not on '{name or text}'"
            )
        self.allow_gpu_fallback = allow_gpu_fallback
        self.dla_core = int(index or 0) if kind == "dla" else -1
        if kind == "dla":
            index = "0"  # its tensors are those of the GPU beside it
        if kind == "cuda" and not index:
            index = str(torch.cuda.current_device() if torch.cuda.is_available() else 0)
        self.torch_device = torch.device("cpu") if kind == "cpu" else torch.device("cuda", int(index))

    @property
    def gpu_id(self) -> int:
        return self.torch_device.index if self.torch_device.type == "cuda" else -1

    def __str__(self) -> str:
        return f"dla:{self.dla_core}" if self.dla_core >= 0 else str(self.torch_device)

    def __repr__(self) -> str:
        return f"Device('{self}')"


def best_device() -> Device:
    """PyTorch's current GPU, or the CPU where PyTorch can use none."""
    return Device("cuda" if torch.cuda.is_available() else "cpu")


class Input:
    """One tensor input: a fixed `shape`, or a range from `min_shape` to `max_shape` that is tuned at `opt_shape`.

    `dtype` defaults to the type of the model's weights. `tensor_domain` is the half-open interval that made-up
    examples are drawn from, by default (0, 2). `shared_dims` maps axes to names; axes of one name have the same size.
    `profiles` are several ranges, each with those three shapes. The engine takes every size from the least to the
    greatest, and is tuned at each one's `opt_shape`.
    """

    min_shape: tuple[int, ...]
    opt_shape: tuple[int, ...]
    max_shape: tuple[int, ...]

    def __init__(
        self,
        shape: Sequence[int] | None = None,
        *,
        min_shape: Sequence[int] | None = None,
        opt_shape: Sequence[int] | None = None,
        max_shape: Sequence[int] | None = None,
        dtype: Any = None,
        format: Any = torch.contiguous_format,
        name: str = "",
        tensor_domain: tuple[float, float] | None = None,
        shared_dims: Mapping[int, str] | None = None,
        profiles: Sequence[Any] | Mapping[Any, Any] | None = None,
    ) -> None:
        each = [_profile(given) for given in (profiles.values() if isinstance(profiles, Mapping) else profiles or ())]
        if each:
            if any(given is not None for given in (shape, min_shape, opt_shape, max_shape)):
                raise InvalidArgumentError("Input takes either profiles or shapes, not both")
            if len({len(profile.opt_shape) for profile in each}) > 1:
                raise InvalidArgumentError("Input's profiles must all have one rank")
            min_shape = [min(sizes) for sizes in zip(*(profile.min_shape for profile in each), strict=True)]
            max_shape = [max(sizes) for sizes in zip(*(profile.max_shape for profile in each), strict=True)]
            opt_shape = each[0].opt_shape
        self.profiles: list[tuple[int, ...]] = [profile.opt_shape for profile in each]
        ranged = [given for given in (min_shape, opt_shape, max_shape) if given is not None]
        if len(ranged) != (3 if shape is None else 0):
            raise InvalidArgumentError("Input takes either a shape, or all of min_shape, opt_shape and max_shape")
        shapes = [_sizes(given) for given in (ranged if shape is None else [shape] * 3)]
        self.min_shape, self.opt_shape, self.max_shape = shapes
        if len({len(given) for given in shapes}) != 1 or not all(
            0 <= a <= b <= c for a, b, c in zip(*shapes, strict=True)
        ):
            raise InvalidArgumentError(f"Input needs shapes of one rank with 0 <= min <= opt <= max, but got {shapes}")
        rank = len(self.opt_shape)

        self.dtype: torch.dtype | None = getattr(dtype, "value", dtype)
        if not isinstance(self.dtype, torch.dtype | None):
            raise InvalidArgumentError(f"Input's dtype must be a torch.dtype or a cupola.dtype, not {dtype!r}")
        self.format: torch.memory_format = getattr(format, "value", format)
        if self.format not in (torch.contiguous_format, _CHANNELS_LAST.get(rank, torch.contiguous_format)):
            raise InvalidArgumentError(f"an Input with {rank} axes cannot have the format {format!r}")
        tensor_domain = (0, 2) if tensor_domain is None else tensor_domain
        if not isinstance(tensor_domain, Sequence) or len(tensor_domain) != 2:
            raise InvalidArgumentError(f"Input's tensor_domain is (low, high), not {tensor_domain!r}")
        if not tensor_domain[0] < tensor_domain[1]:
            raise InvalidArgumentError(f"Input's tensor_domain {tensor_domain} is empty")
        if not all(-rank <= axis < rank for axis in shared_dims or {}):
            raise InvalidArgumentError(f"shared_dims {shared_dims} names an axis that an Input with {rank} axes lacks")
        self.name = name
        self.tensor_domain: tuple[float, float] = tensor_domain
        self.shared_dims = {axis % rank: label for axis, label in (shared_dims or {}).items()}

    @classmethod
    def from_tensor(cls, tensor: torch.Tensor) -> "Input":
        if tensor.layout != torch.strided:
            raise UnsupportedError(f"an input has the layout {tensor.layout}; only dense tensors are supported")
        layout = _CHANNELS_LAST.get(tensor.dim(), torch.contiguous_format)
        if tensor.is_contiguous() or not tensor.is_contiguous(memory_format=layout):
            layout = torch.contiguous_format
        return cls(tensor.shape, dtype=tensor.dtype, format=layout)

    @property
    def dynamic_axes(self) -> list[int]:
        return [axis for axis, low in enumerate(self.min_shape) if low != self.max_shape[axis]]

    def example_tensor(
        self, shape: str | Sequence[int] = "opt_shape", device: torch.device | str = "cpu", seed: int = 0
    ) -> torch.Tensor:
        """Random values from the domain, at "min_shape", "opt_shape", "max_shape" or a given shape."""
        sizes = getattr(self, shape) if isinstance(shape, str) else shape
        kind = self.dtype or torch.get_default_dtype()
        low, high = self.tensor_domain
        generator = torch.Generator().manual_seed(seed)
        if kind.is_floating_point:
            values = low + (high - low) * torch.rand(sizes, generator=generator, device="cpu")
        else:
            values = torch.randint(int(low), int(high), sizes, generator=generator, device="cpu")
        return values.to(device, kind).contiguous(memory_format=self.format)

    def __repr__(self) -> str:
        shapes = f"min_shape={self.min_shape}, opt_shape={self.opt_shape}, max_shape={self.max_shape}"
        return f"Input({shapes if self.dynamic_axes else self.opt_shape}, dtype={self.dtype})"


def _sizes(shape: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, shape))
    except TypeError:
        raise InvalidArgumentError(f"a shape is whole numbers, such as (1, 3, 224, 224), not {shape!r:.60}") from None


def _profile(given: Any) -> Input:
    """From an Input, a (min, opt, max) triple, or a mapping whose keys are those words with or without "_shape"."""
    if isinstance(given, Input):
        return given
    if isinstance(given, Mapping):
        given = [given.get(f"{key}_shape", given.get(key)) for key in ("min", "opt", "max")]
    if not isinstance(given, Sequence) or len(given) != 3 or not all(isinstance(part, Sequence) for part in given):
        raise InvalidArgumentError("each of Input's profiles needs a min_shape, an opt_shape and a max_shape")
    return Input(min_shape=given[0], opt_shape=given[1], max_shape=given[2])
