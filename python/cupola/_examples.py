"""Turns what the user said of the inputs into tensors to trace and check with."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from cupola import _host_inputs
from cupola._eager import Inputs, tensors_in
from cupola._errors import InvalidArgumentError
from cupola._specs import Device, Input, best_device


def gather(inputs: Any, arg_inputs: Any, kwarg_inputs: Mapping[str, Any] | None) -> Inputs | None:
    """The positional and keyword examples, or None where none were given."""
    if inputs is not None and arg_inputs is not None:
        raise InvalidArgumentError("`inputs` and `arg_inputs` mean the same: give only one")
    args = arg_inputs if inputs is None else inputs
    if args is None and kwarg_inputs is None:
        return None
    if args is None:
        args = ()
    return tuple(args) if type(args) in (list, tuple) else (args,), dict(kwarg_inputs or {})


def or_signature(given: Inputs | None, settings: dict[str, Any]) -> Inputs | None:
    """Takes input_signature out of `settings`. It serves where there are no other examples."""
    signature = gather(settings.pop("input_signature", None), None, None)
    if signature is None or given is None:
        return signature or given
    if given[0]:
        raise InvalidArgumentError("`inputs` and `input_signature` describe the same arguments: give only one")
    return signature[0], given[1]


def choose_device(given: Inputs, state: Sequence[torch.Tensor], asked: Any) -> torch.device:
    """The device that the model and its examples are on. Where neither has a tensor, the best one, or `asked`."""
    tensors = [*tensors_in(given), *state]
    if not tensors:
        return Device(asked or best_device()).torch_device
    # PyTorch lets CPU scalars and indices mix with tensors on a GPU, and models keep stray tables on the CPU.
    inputs = [t for t in tensors_in(given) if not t.is_cpu] or [t for t in tensors_in(given) if t.dim() > 0]
    deciding = inputs + [t for t in state if isinstance(t, torch.nn.Parameter)]
    devices = {t.device for t in deciding} or {t.device for t in tensors if not t.is_cpu}
    if len(devices) > 1:
        names = " and ".join(sorted(map(str, devices)))
        raise InvalidArgumentError(f"the model and its inputs are on {names}: move them to one device")
    return Device(next(iter(devices), "cpu")).torch_device


@dataclasses.dataclass(frozen=True)
class Examples:
    """The model's arguments, flattened. Each tensor has an Input that describes it."""

    structure: pytree.TreeSpec
    leaves: list[Any]
    specs: list[Input | None]
    device: torch.device
    on_host: frozenset[int] = frozenset()  # positions among the tensors, of those that stay on the CPU
    are_stand_ins: bool = False  # for an export that came with no examples

    @classmethod
    def of(cls, given: Inputs, device: torch.device, default_types: Sequence[torch.dtype]) -> "Examples":
        """`default_types` has one entry for each leaf, and serves where that is an Input with no dtype."""
        leaves, structure = pytree.tree_flatten(given)

        def describe(leaf: Any, default_type: torch.dtype) -> Input | None:
            if isinstance(leaf, torch.Tensor):
                return Input.from_tensor(leaf)
            if not isinstance(leaf, Input):
                return None
            spec = copy.copy(leaf)
            spec.dtype = leaf.dtype or default_type
            return spec

        on_host = _host_inputs.among(
            [x for x in leaves if device.type != "cpu" and isinstance(x, torch.Tensor | Input)]
        )
        return cls(structure, leaves, list(map(describe, leaves, default_types)), device, on_host)

    @property
    def tensor_specs(self) -> list[Input]:
        return [spec for spec in self.specs if spec is not None]

    @property
    def tensor_leaves(self) -> list[Any]:
        return [leaf for leaf, spec in zip(self.leaves, self.specs, strict=True) if spec is not None]

    def is_given(self, leaf: Any) -> bool:
        """Whether a leaf is a tensor with values from the user."""
        return type(leaf) is torch.Tensor and not leaf.is_meta and not self.are_stand_ins

    def advice(self, error: Exception) -> str:
        """For the usual slips, to follow the message of a model that failed on these."""
        if any(type(leaf).__module__ == "numpy" for leaf in self.leaves):
            return "\nAn example is NumPy's: convert it with torch.as_tensor."
        if any(isinstance(argument, Mapping) for argument in self.structure.unflatten(self.leaves)[0]):
            return (
                "\nA mapping in `inputs` is one argument. For a call such as model(**batch), pass kwarg_inputs=batch."
            )
        if "type" in str(error) and any(isinstance(leaf, Input) and leaf.dtype is None for leaf in self.leaves):
            return "\nAn Input with no dtype has that of the weights."
        return ""

    def at(self, shapes: Sequence[Sequence[int]]) -> Inputs:
        """New tensors of these shapes. An example that the user gave is cut or repeated to fit."""
        remaining = enumerate(shapes)
        leaves = []
        for seed, (leaf, spec) in enumerate(zip(self.leaves, self.specs, strict=True)):
            if spec is None:
                leaves.append(leaf)
                continue
            position, shape = next(remaining)
            device = torch.device("cpu") if position in self.on_host else self.device
            if isinstance(leaf, Input) or leaf.numel() == 0:
                leaves.append(spec.example_tensor(shape, device, seed))
                continue
            tensor = leaf.detach().to(device)
            for axis, size in enumerate(shape):
                if size != tensor.shape[axis]:
                    tensor = tensor.index_select(axis, torch.arange(size, device=device) % tensor.shape[axis])
            # A copy, because export takes one tensor that is given twice for a promise that it always will be.
            # It keeps the example's layout, which decides whether a reshape of it is a view.
            leaves.append(
                tensor.clone(memory_format=torch.preserve_format if tensor.shape == leaf.shape else spec.format)
            )
        inputs: Inputs = pytree.tree_unflatten(leaves, self.structure)
        return inputs

    def where(self, shape_of: Callable[[Input], Sequence[int]]) -> Inputs:
        return self.at([shape_of(spec) for spec in self.tensor_specs])
