"""Passes keyword arguments to the core, which defines and checks every setting."""

import enum
import json
import os
from collections.abc import Mapping
from typing import Any

import torch

from cupola import _eager, _native
from cupola._errors import InvalidArgumentError
from cupola._specs import Device, best_device


def _plain(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.value if isinstance(value.value, torch.dtype) else value.name
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(value)
    # The core then says whether the name is unknown, not offered, or needs another type.
    return {"object": type(value).__name__}


def make(values: Mapping[str, Any]) -> _native.Settings:
    settings = _native.Settings()
    if getattr(values.get("device"), "allow_gpu_fallback", False):
        values = {"allow_gpu_fallback": True} | dict(values)
    # The backend decides which of the others have an effect.
    for name, value in sorted(values.items(), key=lambda item: item[0] != "backend"):
        plain: Any = str(Device(value)) if name == "device" and value is not None else value
        if isinstance(plain, dict) and not plain:
            plain = []  # users write {} for an empty set
        try:
            text = json.dumps(plain, default=_plain, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(f"setting '{name}' cannot be {value!r}") from error
        settings.set(name, text)
    return settings


def get(settings: _native.Settings, name: str) -> Any:
    return json.loads(settings.get(name))


def for_load(device: Any, values: Mapping[str, Any] | None = None) -> _native.Settings:
    """With no device and no backend, the best device there is."""
    values = dict(values or {})
    return make(values | {"device": best_device() if device is None and "backend" not in values else device})


def for_compile(values: Mapping[str, Any], home: torch.device) -> _native.Settings:
    """Adds what PyTorch decides: the device, which is `home` unless the user says otherwise, and the use of TF32."""
    tf32 = _eager.tf32_flags()
    decided: dict[str, Any] = {"allow_tf32_matmul": tf32["matmul"], "allow_tf32_conv": tf32["conv"]}
    if values.get("backend") in (None, "auto", home.type, "tensorrt" if home.type == "cuda" else None):
        decided["device"] = home
    return make(decided | {name: value for name, value in values.items() if value is not None or name not in decided})
