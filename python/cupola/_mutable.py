"""A compiled module that follows changes to its model."""

import functools
import inspect
import itertools
import operator
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from cupola import _attributes, _check_lowered, _compile, _eager, _native, _settings, _trees, _weights, logging
from cupola._errors import InvalidArgumentError, UnsupportedError
from cupola._methods import ModelView
from cupola._module import CompiledModule
from cupola._specs import Input

_MOST_ENGINES = 4
_MEMBERS = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
_END = (object(),)  # so that an item is seen to move from one container to the next


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether it has one shape, and bytes to read."""
    return tensor.layout == torch.strided and not (
        tensor.is_meta or tensor.is_nested or torch.nn.parameter.is_lazy(tensor)
    )


def _counts_writes(tensor: torch.Tensor) -> bool:
    return not (torch.nn.parameter.is_lazy(tensor) or tensor.is_inference())


def _checksum(tensor: torch.Tensor) -> object:
    if not _is_plain(tensor) or not (tensor.is_cpu or tensor.is_cuda):
        return id(tensor), _counts_writes(tensor) and tensor._version
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    flat = dense.as_strided((dense.numel(),), (1,))  # a view would keep the stride of a lone element
    return _native.digest([flat.view(torch.uint8)] if flat.numel() else [])


def _outline(value: Any, depth: int = 0) -> Any:
    """All of an attribute but the values of its tensors, and the attributes of its objects."""
    if isinstance(value, torch.Tensor):
        return (value.shape, value.dtype, value.device) if _is_plain(value) else id(value)
    if isinstance(value, dict) and depth <= _attributes.DEEPEST:
        return [(key, _outline(item, depth + 1)) for key, item in value.items()]
    if isinstance(value, _attributes.SEQUENCES) and depth <= _attributes.DEEPEST:
        return [_outline(item, depth + 1) for item in value]
    if isinstance(value, torch.nn.Module):
        return type(value)
    if isinstance(value, bool | int | float | str):
        return repr(value)
    return id(value), value.tobytes() if hasattr(type(value), "tobytes") else None


class _Snapshot:
    """A model as it was when its engines last followed it."""

    def __init__(self, model: torch.nn.Module) -> None:
        holders = list(_attributes.holders(model))
        # These are live views. A tuple's items never change.
        self._views: list[Iterable[Any]] = []
        tensors: list[torch.Tensor] = []
        for holder in holders:
            _, owner, table = holder
            if isinstance(owner, torch.nn.Module) and table is vars(owner):
                tables = [table, *(table[name] for name in _MEMBERS)]
                self._views += map(dict.values, tables)
                tensors += _eager.tensors_in([owner._parameters, owner._buffers])
            elif not isinstance(table, tuple):
                self._views += [table, table.values(), _END] if isinstance(table, Mapping) else [table, _END]
            tensors += [value for _, _, value in holder.entries() if isinstance(value, torch.Tensor)]
        self._values = list(itertools.chain.from_iterable(self._views))
        self._plain = list(filter(_is_plain, tensors))
        self._counted = list(filter(_counts_writes, tensors))
        self._stamps = self._present_stamps()
        self.weights = _weights.tensors_of(model)
        named = set(map(id, self.weights.values()))
        self.weight_sums = {name: _checksum(tensor) for name, tensor in self.weights.items()}
        # Tensors that are plain attributes have no names to refit by, and weights that were tied must stay so.
        self.other_sums = [_checksum(tensor) for tensor in tensors if id(tensor) not in named]
        firsts: dict[int, str] = {}
        self.structure = [_outline(dict(table)) for _, owner, table in holders if table is not owner]
        self.structure.append([firsts.setdefault(tensor.data_ptr(), name) for name, tensor in self.weights.items()])

    def _present_stamps(self) -> tuple[list[int], list[int]]:
        return list(map(torch.Tensor.data_ptr, self._plain)), [tensor._version for tensor in self._counted]

    def looks_current(self) -> bool:
        """Quick enough for every call, but blind to a write through `.data` or into a NumPy array."""
        values = list(itertools.chain.from_iterable(self._views))
        is_same = len(values) == len(self._values) and all(map(operator.is_, values, self._values))
        return is_same and self._present_stamps() == self._stamps

    def changed_weights(self, before: "_Snapshot") -> dict[str, torch.Tensor] | None:
        """None where a refit is not enough."""
        if self.structure != before.structure or self.other_sums != before.other_sums:
            return None
        sums = self.weight_sums.items()
        return {name: self.weights[name] for name, now in sums if now != before.weight_sums[name]}


class MutableTorchTensorRTModule(ModelView):
    """Stands in for a model. It compiles on the first call, refits when weights change, and compiles again when the
    inputs or the model's structure do. Attributes are the model's own. docs/weights.md has the rest."""

    _follower: "_Follower"

    def __init__(self, pytorch_model: torch.nn.Module, **settings: Any) -> None:
        if not isinstance(pytorch_model, torch.nn.Module):
            raise InvalidArgumentError(f"expected an nn.Module, got a {type(pytorch_model).__name__}")
        _settings.make(settings)
        _trees.register_caches()
        super().__init__(pytorch_model)
        vars(self)["_follower"] = _Follower(pytorch_model, settings)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._follower.engine_for(args, kwargs)(*args, **kwargs)

    @property
    def original_model(self) -> torch.nn.Module:
        return self._follower.lend()

    @property
    def compiled(self) -> CompiledModule:
        """The engine of the latest call, with the model's present weights, such as for cupola.save."""
        return self._follower.latest()

    def refit_gm(self) -> None:
        """Looks for changes now. Only a write that PyTorch does not record, to a part fetched elsewhere, needs it."""
        self._follower.lend()
        self._follower.follow()

    def set_expected_dynamic_shape_range(
        self, args_dynamic_shape: Sequence[Any] = (), kwargs_dynamic_shape: Mapping[str, Any] | None = None
    ) -> None:
        """For each tensor argument, a dict from axes to torch.export.Dim. Sizes in these ranges share one engine."""
        self._follower.set_ranges(dict(enumerate(args_dynamic_shape)) | dict(kwargs_dynamic_shape or {}))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_follower" not in vars(self):
            raise AttributeError(name)
        value = getattr(self._follower.model, name)
        if not isinstance(value, bool | int | float | str | torch.dtype | torch.device):
            self._follower.lend()
        is_method = inspect.ismethod(value) and value.__self__ is self._follower.model
        return self._follower.warning_if_eager(name, value) if is_method else value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._follower.lend(), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._follower.lend(), name)

    # Whoever gets the model's parts in these ways may write to them unseen.
    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        self._follower.lend()
        return super().named_modules(*args, **kwargs)

    def named_children(self) -> Any:
        return self._follower.lend().named_children()

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._follower.lend().state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._follower.lend().load_state_dict(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._follower.model, self._follower.settings, self._follower.ranges)


def _restore(model: torch.nn.Module, settings: dict[str, Any], ranges: dict[Any, Any]) -> MutableTorchTensorRTModule:
    module = MutableTorchTensorRTModule(model, **settings)
    module._follower.ranges = ranges
    return module


class _Follower:
    """The engines of one model, for the kinds of input that it has had lately."""

    def __init__(self, model: torch.nn.Module, settings: dict[str, Any]) -> None:
        self.model, self.settings = model, settings
        self.ranges: dict[Any, dict[int, tuple[str, int, int]]] = {}  # by an argument's position or name
        self._lock = threading.RLock()
        self._engines: dict[Any, CompiledModule] = {}  # the latest last
        self._snapshot: _Snapshot | None = None
        self._is_lent = False
        self._warned_of: set[str] = set()

    def lend(self) -> torch.nn.Module:
        self._is_lent = True
        return self.model

    def warning_if_eager(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        """One of the model's own methods, which says once if it runs the model, since that passes the engines by."""

        def warn(module: torch.nn.Module, _: Any) -> None:
            if name not in self._warned_of and any(module is each for each in self.model.modules()):
                self._warned_of.add(name)
                advice = "see cupola.generation" if name == "generate" else "see cupola.compile_methods"
                logging.log(
                    logging.Level.Warning,
                    f"PyTorch runs '{name}': only a call of the module itself is compiled; {advice}",
                )

        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            # A hook on the model itself would be a change to it.
            with torch.nn.modules.module.register_module_forward_pre_hook(warn):
                return method(*args, **kwargs)

        return method if name in self._warned_of else call

    def set_ranges(self, dims: Mapping[Any, Mapping[int, Any] | None]) -> None:
        def bounds(dim: Any) -> tuple[str, int, int]:
            if not isinstance(getattr(dim, "max", None), int) or not isinstance(dim.min, int):
                raise InvalidArgumentError(f"expected a torch.export.Dim with a min and a max, got {dim!r}")
            return dim.__name__, dim.min, dim.max

        self.ranges = {key: {a: bounds(d) for a, d in (axes or {}).items() if d} for key, axes in dims.items()}

    def follow(self) -> None:
        with self._lock:
            if self._snapshot is not None and not self._is_lent and self._snapshot.looks_current():
                return
            # Should anything below fail, no engine is left behind the model.
            engines, before, self._engines, self._is_lent = self._engines, self._snapshot, {}, False
            self._snapshot = _Snapshot(self.model)
            changed = None if before is None else self._snapshot.changed_weights(before)
            if changed:
                engines = dict(list(engines.items())[-1:])
                # Calibrated ranges belong to the old weights, so such an engine is compiled again.
                engines = {key: e for key, e in engines.items() if not _check_lowered.is_calibrated(e._engine)}
                for engine in engines.values():
                    engine.refit(changed)
            self._engines = {} if changed is None else engines

    def latest(self) -> CompiledModule:
        with self._lock:
            self.follow()
            if not self._engines:
                raise InvalidArgumentError("the model has not been compiled as it is now: call the module first")
            return next(reversed(self._engines.values()))

    def engine_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CompiledModule:
        specs = tuple(itertools.starmap(self._spec, enumerate(args))), {k: self._spec(k, v) for k, v in kwargs.items()}
        leaves, structure = pytree.tree_flatten(specs)
        modes = [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")]
        key = (structure, *modes, *map(_kind, leaves))
        with self._lock:
            self.follow()
            engine = self._engines.pop(key, None)
            if engine is None:
                engine = self._compile(*specs)
                self._allow_for_tracing()
            self._engines[key] = engine
            if len(self._engines) > _MOST_ENGINES:
                del self._engines[next(iter(self._engines))]
        return engine

    def _allow_for_tracing(self) -> None:
        """A compile shares the objects that it cannot copy. What forward did to them must not ask for another."""
        if self._snapshot is not None and not self._snapshot.looks_current():
            sums, self._snapshot = self._snapshot.weight_sums, _Snapshot(self.model)
            # Another thread may have written the weights meanwhile.
            if sums.keys() == self._snapshot.weight_sums.keys():
                self._snapshot.weight_sums, self._is_lent = sums, True

    def _spec(self, key: Any, value: Any) -> Any:
        """A range in place of a tensor whose sizes are within those expected."""
        axes = self.ranges.get(key)
        if not axes or not isinstance(value, torch.Tensor):
            return value
        low, high = list(value.shape), list(value.shape)
        for axis, (_, least, most) in axes.items():
            if not -value.dim() <= axis < value.dim() or not least <= value.shape[axis] <= most:
                return value
            low[axis], high[axis] = least, most
        names = {axis: name for axis, (name, _, _) in axes.items()}
        return Input(min_shape=low, opt_shape=value.shape, max_shape=high, dtype=value.dtype, shared_dims=names)

    def _compile(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CompiledModule:
        engine: CompiledModule = _compile.compile(self.model, arg_inputs=args, kwarg_inputs=kwargs, **self.settings)
        report = engine.inspect()
        written = [state["name"] for state in report.get("state", []) if state["name"] != "random_state"]
        if written or getattr(engine._engine, "keeps_state", False):
            raise UnsupportedError(
                "the model updates a buffer, whose value would be lost whenever it is compiled again: "
                "use cupola.compile, and refit"
            )
        return engine


def _kind(leaf: Any) -> Any:
    if isinstance(leaf, Input):
        return leaf.min_shape, leaf.max_shape, leaf.dtype
    return (leaf.shape, leaf.dtype, leaf.device) if isinstance(leaf, torch.Tensor) else (type(leaf), repr(leaf))
