"""New weights for an engine, in the form that the core reads."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from cupola import _capture, _native
from cupola._errors import InvalidArgumentError


def tensors_of(source: Any) -> Mapping[str, Any]:
    """A state_dict as it is, or a module's or an export's tensors by name."""
    if isinstance(source, ExportedProgram):
        return _capture.weights_of(source)
    if isinstance(source, torch.nn.Module):
        return dict(source.named_parameters(remove_duplicate=False)) | dict(
            source.named_buffers(remove_duplicate=False)
        )
    if not isinstance(source, Mapping):
        raise InvalidArgumentError(
            f"expected a state_dict, an nn.Module or an ExportedProgram, got a {type(source).__name__}"
        )
    return source


def for_engine(engine: _native.Engine, source: Any, strict: bool = True) -> dict[str, torch.Tensor]:
    """Floats take the type of the weight that they replace, as in load_state_dict."""
    types = engine.weights
    tensors = {}
    for name, value in tensors_of(source).items():
        if not strict and name not in types:
            continue
        if not isinstance(name, str) or not isinstance(value, torch.Tensor):
            raise InvalidArgumentError(f"weight {name!r}: expected a tensor, got a {type(value).__name__}")
        dtype = types.get(name)
        converts = dtype is not None and dtype.is_floating_point and value.is_floating_point()
        tensors[name] = value.detach().to(dtype) if converts else value
    if not tensors:
        raise InvalidArgumentError("none of the model's weights was given")
    return _capture.readable(tensors)


def _overlapping(weights: Mapping[str, torch.Tensor]) -> list[list[str]]:
    """The sets of weights whose bytes lie among each other's."""
    plain = {name: tensor for name, tensor in weights.items() if tensor.layout == torch.strided and tensor.numel() > 0}
    sets: list[list[str]] = []
    end = 0
    for name, tensor in sorted(plain.items(), key=lambda entry: entry[1].data_ptr()):
        if tensor.data_ptr() >= end:
            sets.append([])
        sets[-1].append(name)
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        end = max(end, tensor.data_ptr() + (last + 1) * tensor.itemsize)
    return [names for names in sets if len(names) > 1]


class Outline:
    """The names, shapes and ties of a partly compiled model's weights, of which no one engine knows them all."""

    def __init__(self, weights: Mapping[str, torch.Tensor]) -> None:
        self.types = {name: tensor.dtype for name, tensor in weights.items()}
        self._shapes = {name: tensor.shape for name, tensor in weights.items()}
        sets: dict[Any, list[str]] = {}
        self._tied = {}
        self._overlapping = _overlapping(weights)
        for name, tensor in weights.items():
            is_plain = tensor.layout == torch.strided and tensor.numel() > 0
            key = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()) if is_plain else name
            self._tied[name] = sets.setdefault(key, [])
            self._tied[name].append(name)

    def checked(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The tensors under every name that is tied to theirs."""
        spread: dict[str, torch.Tensor] = {}
        for name, tensor in tensors.items():
            if name not in self.types:
                raise InvalidArgumentError(f"the model has no weight named '{name}'")
            if (tensor.dtype, tensor.shape) != (self.types[name], self._shapes[name]):
                raise InvalidArgumentError(
                    f"weight '{name}': expected {self.types[name]} {list(self._shapes[name])}, "
                    f"got {tensor.dtype} {list(tensor.shape)}"
                )
            if name in spread and not torch.equal(spread[name], tensor.to(spread[name].device)):
                raise InvalidArgumentError(f"{self._tied[name]} are one tied weight, but their new values differ")
            spread |= dict.fromkeys(self._tied[name], tensor)
        for names in self._overlapping:
            given, stale = [n for n in names if n in tensors], [n for n in names if n not in spread]
            if given and stale:
                raise InvalidArgumentError(
                    f"'{given[0]}' and '{stale[0]}' are different views of one storage: give new values for both"
                )
        return spread
