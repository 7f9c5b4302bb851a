"""Reads calibration data, and hands it to the core as flat lists of tensors."""

import dataclasses
import os
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from cupola import _eager, _native, _settings, logging
from cupola._errors import InvalidArgumentError, UnsupportedError
from cupola._examples import Examples
from cupola._signature import Signature
from cupola.ptq import CalibrationAlgo, DataLoaderCalibrator

Batch = list[torch.Tensor]

# Examples this many times larger or smaller than the calibration data were probably prepared in another way.
_UNLIKE = 16


def spelled_out(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings with a calibrator's options as settings of their own, and its data under "calibrator"."""
    values = dict(settings)
    other = values.pop("autocast_calibration_dataloader", None)
    source = values["calibrator"] = other if values.get("calibrator") is None else values["calibrator"]
    if isinstance(source, DataLoaderCalibrator):
        options = {
            "calibration_cache_file": source.cache_file,
            "use_calibration_cache": source.use_cache,
            "calibration_algorithm": source.algo_type,
        }
        is_cached = source.use_cache and source.cache_file is not None and os.path.exists(source.cache_file)
        values = options | values | {"calibrator": None if is_cached else source.dataloader}
    if isinstance(values.get("calibration_algorithm"), CalibrationAlgo):
        values["calibration_algorithm"] = values["calibration_algorithm"].value
    return values


def lowers_precision(settings: _native.Settings) -> bool:
    wide = {"float32", "float64"}
    asked = [_settings.get(settings, name) for name in ("enable_autocast", "weight_precision")]
    return any(asked) or not wide.issuperset(_settings.get(settings, "enabled_precisions"))


@dataclasses.dataclass(frozen=True)
class Data:
    """What the core measures a model on."""

    batches: Sequence[Batch] = ()
    is_calibration: bool = False  # otherwise the one batch is the example inputs

    @classmethod
    def read(
        cls, loader: Any, settings: _native.Settings, program: ExportedProgram, model: Any, examples: Examples
    ) -> "Data":
        """Also gives it to `settings`."""
        if loader is not None:
            data = cls.load(loader, settings, Signature.of(program, None if model is None else model.forward).arguments)
            data.warn_if_unlike(examples)
            return data
        if not lowers_precision(settings):
            return cls()
        data = cls.of(examples)
        data.give_to(settings)
        return data

    @classmethod
    def of(cls, examples: Examples, is_calibration: bool = False) -> "Data":
        return cls([_on_host(_eager.tensors_in(examples.where(lambda spec: spec.opt_shape)))], is_calibration)

    @classmethod
    def load(cls, loader: Any, settings: _native.Settings, arguments: Mapping[str, pytree.TreeSpec]) -> "Data":
        """Gives it to `settings` a batch at a time, so that an endless loader meets the core's limit."""
        if not lowers_precision(settings):
            raise InvalidArgumentError("a calibrator has no use unless enabled_precisions has a lower precision")
        if isinstance(loader, torch.Tensor | Mapping):
            loader = [loader]
        if isinstance(loader, str | bytes | os.PathLike):
            raise InvalidArgumentError(
                "a calibrator is an iterable of inputs, not a path: for a cache, pass cupola.ptq.CacheCalibrator(path)"
            )
        if not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
            raise InvalidArgumentError(
                f"a calibrator is an iterable of inputs or a cupola.ptq calibrator, not a {type(loader).__name__}"
            )
        batches = []
        for batch in loader:
            batches.append(_on_host(_tensors_of(batch, arguments)))
            settings.add_batch(batches[-1], True)
        if not batches:
            raise InvalidArgumentError("the calibration data is empty: its loader gave no batch")
        return cls(batches, True)

    def warn_if_unlike(self, examples: Examples) -> None:
        """The budget is measured on the data alone, and so cannot show that it was not normalised."""
        for position, (example, *seen) in enumerate(zip(examples.tensor_leaves, *self.batches, strict=False)):
            if not examples.is_given(example) or not all(x.is_floating_point() for x in (example, *seen)):
                continue
            ours, theirs = _magnitude(example), max(map(_magnitude, seen))
            if ours > 0 and theirs > 0 and max(ours / theirs, theirs / ours) > _UNLIKE:
                logging.log(
                    logging.Level.Warning,
                    f"the example of input {position} reaches {ours:.3g}, but its calibration data {theirs:.3g}: "
                    "the engine is accurate only for inputs like that data, so prepare both in the same way",
                )

    def give_to(self, settings: _native.Settings) -> None:
        settings.clear_batches()
        for batch in self.batches:
            settings.add_batch(batch, self.is_calibration)

    def as_examples(self, examples: Examples, number: int) -> Examples:
        """One batch in the place of the example tensors."""
        tensors = iter(self.batches[number])

        def leaf_for(old: Any, spec: Any) -> Any:
            if spec is None:
                return old
            tensor = next(tensors).to(spec.dtype)
            return tensor[None] if tensor.dim() + 1 == len(spec.opt_shape) else tensor

        return dataclasses.replace(examples, leaves=list(map(leaf_for, examples.leaves, examples.specs)))

    def for_steps(
        self, program: ExportedProgram, examples: Examples, steps: Sequence[Mapping[str, Any]], settings: Any
    ) -> list["Data"]:
        """What reaches each step of a partly compiled model, found by running the model in PyTorch."""
        if self.batches and _settings.get(settings, "calibration_cache_file"):
            raise UnsupportedError("a calibration cache serves one engine, but this model is only partly compiled")
        names: list[Sequence[str]] = [step["inputs"] if step["kind"] == "engine" else [] for step in steps]
        seen = []
        for number in range(len(self.batches)):
            inputs = self.as_examples(examples, number).where(lambda spec: spec.opt_shape)
            arguments = program._graph_module_flat_inputs(*inputs)
            recorder = _Recorder(program.graph_module, {name for each in names for name in each})
            _eager.run(recorder.run, (tuple(arguments), {}))
            seen.append(recorder.values)
        return [Data([[values[name] for name in each] for values in seen], self.is_calibration) for each in names]


class _Recorder(torch.fx.Interpreter):
    def __init__(self, module: torch.fx.GraphModule, names: set[str]) -> None:
        super().__init__(module)
        self._names = names
        self.values: dict[str, torch.Tensor] = {}

    def run_node(self, n: torch.fx.Node) -> Any:
        value = super().run_node(n)
        if n.name in self._names:
            self.values[n.name] = torch.as_tensor(value).to("cpu", copy=True)
        return value


def _magnitude(tensor: torch.Tensor) -> float:
    return float(tensor.detach().float().nan_to_num(0, 0, 0).abs().max()) if tensor.numel() else 0.0


def _on_host(tensors: Batch) -> Batch:
    return [tensor.detach().resolve_neg().to("cpu", copy=True) for tensor in tensors]


def _tensors_of(batch: Any, arguments: Mapping[str, pytree.TreeSpec]) -> Batch:
    """In the engine's order. A mapping goes by the names of the arguments, or by the keys of the first argument."""
    values = batch if isinstance(batch, list | tuple) else [batch]
    first = next(iter(arguments.values()), None)
    if values and isinstance(values[0], Mapping):
        named = values[0]
        is_first = first is not None and first.type is dict and next(iter(arguments)) not in named
        names = list(first.context if first is not None and is_first else arguments)
        if not any(name in named for name in names):
            raise InvalidArgumentError(f"a calibration batch has the keys {list(named)}, but the model takes {names}")
        if not is_first:
            values = [*map(named.get, arguments), *values[1:]]
    leaves = pytree.tree_leaves(_in_order(values, list(arguments.values())))
    return _eager.tensors_in([torch.as_tensor(x) if hasattr(x, "__array__") else x for x in leaves])


def _in_order(values: Sequence[Any], structures: Sequence[pytree.TreeSpec]) -> list[Any]:
    """Gives each mapping among the values the order of keys that the example had."""
    ordered = list(values)
    for index, (value, structure) in enumerate(zip(values, structures, strict=False)):
        if isinstance(value, Mapping) and structure.type in (dict, OrderedDict):
            ordered[index] = _in_order([value.get(key) for key in structure.context], structure.children())
        elif isinstance(value, list | tuple):
            ordered[index] = _in_order(value, structure.children())
    return ordered
