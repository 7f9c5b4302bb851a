"""Adds an operator to Cupola, as a function of other operators or as kernels of its own."""

import dataclasses
import functools
import os
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, overload

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _pytree as pytree

from cupola import _kernels, _native
from cupola._errors import InvalidArgumentError, UnsupportedError
from cupola._job import Job
from cupola._specs import Input

Function = TypeVar("Function", bound=Callable[..., Any])
Callback = Callable[[_native.Call], tuple[int, str] | None]

_INVALID_ARGUMENT, _UNSUPPORTED, _OUT_OF_MEMORY = 1, 2, 5


@overload
def register_converter(op: Any) -> Callable[[Function], Function]: ...
@overload
def register_converter(op: Any, function: Function) -> Function: ...
def register_converter(op: Any, function: Any = None) -> Any:
    """Makes Cupola compile `function` in place of the operator `op`. It serves as a decorator too.

    `op` is `torch.ops.library.name`, the result of `torch.library.custom_op`, or "library::name". `function` takes the
    operator's arguments, and is traced as a model is. It may raise NotImplementedError to leave a call to PyTorch.
    """
    operator = _Operator.of(op)
    if function is None:
        return functools.partial(register_converter, op)
    _require_functions(function=function)
    _native.register_extension(operator.name, operator.parameters, _reporting(_Converter(operator, function)))
    return function


def register_plugin(
    op: Any,
    *,
    cpu: Callable[..., Any] | None = None,
    cuda: Callable[..., Any] | None = None,
    outputs: Callable[..., Any] | None = None,
    workspace: Callable[..., int] | None = None,
    capturable: bool = False,
    version: int = 0,
) -> None:
    """Makes engines run these kernels for the operator `op`, which is named as for `register_converter`.

    Every function takes the operator's arguments. A kernel also takes the keyword `out`, a tensor or a list of several,
    which it fills. `outputs` returns empty tensors like the results, and defaults to the operator's fake kernel.
    `workspace` returns a count of bytes, which kernels then get as a uint8 tensor in the keyword `workspace`.
    Set `capturable` where `cuda` only launches kernels and allocates nothing, so that a CUDA graph may replay it.
    An engine file loads only with the `version` that it was built with.
    """
    operator = _Operator.of(op)
    _require_functions(cpu=cpu, cuda=cuda, outputs=outputs, workspace=workspace)
    if cpu is None and cuda is None:
        raise InvalidArgumentError(f"the plugin for {operator.name} needs a `cpu` or a `cuda` kernel")
    if operator.overload._schema.is_mutable:
        raise InvalidArgumentError(
            f"{operator.name} writes to an argument, which a plugin cannot. Make the plugin of an operator that "
            "returns the new value, and register a converter that copies that into the argument"
        )

    is_one_tensor = [str(result.type) for result in operator.overload._schema.returns] == ["Tensor"]

    def kernel(function: Callable[..., Any] | None) -> Callback | None:
        return function and _reporting(functools.partial(run, function))

    def run(function: Callable[..., Any], call: _native.Call) -> None:
        with _kernels.surroundings(call.device, call.stream):
            arguments, results = operator.arguments(call), call.results()
            keywords: dict[str, Any] = {"out": results[0] if is_one_tensor else results}
            if workspace is not None:
                keywords["workspace"] = call.workspace()
            _kernels.run(functools.partial(operator.call, function), arguments, keywords, capturable)

    def ask(call: _native.Call) -> None:
        assert workspace is not None
        size = operator.call(workspace, operator.arguments(call))
        if not isinstance(size, int) or not 0 <= size < 2**63:
            raise TypeError(f"it must return a count of bytes, not {size!r}")
        call.ask_for_workspace(size)

    describe = _reporting(_Converter(operator, outputs or operator.fake))
    sizing = workspace and _reporting(ask)
    _native.register_extension(
        operator.name, operator.parameters, describe, kernel(cpu), kernel(cuda), sizing, capturable, version
    )


def unregister(op: Any) -> None:
    """Removes an operator's converter or plugin. Engines that exist keep theirs."""
    _native.unregister_extension(op if isinstance(op, str) else _Operator.of(op).name)


def load_extensions(path: str | os.PathLike[str]) -> None:
    """Registers the converters and plugins of a shared library that was built with `cupola/extend.h`."""
    _native.load_extensions(str(Path(path).expanduser()))


def _require_functions(**functions: Any) -> None:
    for name, function in functions.items():
        if function is not None and not callable(function):
            raise InvalidArgumentError(f"`{name}` must be a function, not {function!r}")


@dataclasses.dataclass(frozen=True)
class _Operator:
    overload: Any

    @classmethod
    def of(cls, op: Any) -> "_Operator":
        found = getattr(op, "_opoverload", op)
        if isinstance(op, str):
            try:
                found = functools.reduce(getattr, op.replace("::", ".").split("."), torch.ops)
            except AttributeError:
                raise InvalidArgumentError(f"PyTorch has no operator '{op}': import what defines it first") from None
        if isinstance(found, torch._ops.OpOverloadPacket):
            if len(found.overloads()) != 1:
                raise InvalidArgumentError(f"name one of the overloads of {found}: {', '.join(found.overloads())}")
            found = getattr(found, found.overloads()[0])
        if not isinstance(found, torch._ops.OpOverload):
            raise InvalidArgumentError(f"expected an operator, such as torch.ops.library.name, but got {op!r}")
        if any(result.alias_info is not None for result in found._schema.returns):
            raise InvalidArgumentError(f"{found.name()} returns a view of an argument, which an extension cannot")
        return cls(found)

    @property
    def name(self) -> str:
        return str(self.overload.name())

    @property
    def parameters(self) -> str:
        return ",".join(parameter.name for parameter in self.overload._schema.arguments)

    def arguments(self, call: _native.Call) -> list[Any]:
        """As the operator's own implementation would get them."""

        def complete(value: Any, parameter: Any) -> Any:
            kind = str(parameter.real_type)
            if value is ...:
                value = parameter.default_value
                is_code = "ScalarType" in kind and isinstance(value, int)
                return _dtype_numbered(value) if is_code else value
            if value is None and kind == "Device":
                return call.device
            return pytree.tree_map_only(int, float, value) if "float" in kind else value

        return list(map(complete, call.arguments(), self.overload._schema.arguments))

    def call(self, function: Callable[..., Any], arguments: list[Any], **more: Any) -> Any:
        pairs = list(zip(self.overload._schema.arguments, arguments, strict=True))
        keywords = {parameter.name: value for parameter, value in pairs if parameter.kwarg_only}
        return function(*(value for parameter, value in pairs if not parameter.kwarg_only), **keywords, **more)

    def fake(self, *args: Any, **kwargs: Any) -> Any:
        keys = torch._C.DispatchKeySet(torch._C.DispatchKey.Meta)
        try:
            kernel = torch.library.get_kernel(self.overload, "Meta")
        except RuntimeError:
            raise TypeError("the operator has no fake kernel: register one, or give the plugin `outputs`") from None
        return kernel.call_boxed(keys, *args, **kwargs)


def _dtype_numbered(code: int) -> torch.dtype:
    """A schema holds a default dtype as its number."""
    kinds = [torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.float8_e4m3fn, torch.bool]
    kinds += [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
    return {torch.ops.prim.dtype(torch.empty(0, dtype=kind)): kind for kind in kinds}[code]


def _reporting(function: Callable[[_native.Call], None]) -> Callback:
    """Only text is kept of an exception, since its frames hold tensors on memory that the engine takes back."""

    def callback(call: _native.Call) -> tuple[int, str] | None:
        try:
            function(call)
        except NotImplementedError as error:
            return _UNSUPPORTED, str(error) or type(error).__name__
        except Exception as error:
            ours = tuple(os.path.dirname(path) + os.sep for path in (__file__, torch.__file__))
            frames = [
                frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)
            ]
            text = f"{type(error).__name__}: {error}\n{''.join(traceback.format_list(frames))}".rstrip()
            is_memory = isinstance(error, MemoryError | torch.OutOfMemoryError)
            return _OUT_OF_MEMORY if is_memory else _INVALID_ARGUMENT, text.encode(errors="replace").decode()
        return None

    return callback


class _Converter:
    """Exports a function for the types and sizes of each call, and hands the export to the core."""

    def __init__(self, operator: _Operator, function: Callable[..., Any]) -> None:
        self._operator, self._function = operator, function
        self._cache: tuple[int, dict[str, tuple[_native.Program, pytree.TreeSpec]]] = (-1, {})
        # Without a GPU, the first thread to trace owns a stand-in for CUDA that PyTorch 2.11 goes on using after that
        # thread has ended, and crashes. So the first must not be the short-lived one that compiles.
        with FakeTensorMode():
            pass

    def __call__(self, call: _native.Call) -> None:
        leaves, structure = pytree.tree_flatten(self._operator.arguments(call))
        # An export takes only tensors, so a dynamic integer travels as the size of an empty one.
        inputs = [leaf for leaf in leaves if isinstance(leaf, _native.Symbolic)]
        specs = list(map(_spec_of, inputs))
        inputs = [x if x.dtype else call.apply_operator("aten::empty", [[x, 0]]) for x in inputs]

        # Repeated layers share an export, but the next compile sees whatever the function has come to refer to.
        if self._cache[0] != call.compilation:
            self._cache = (call.compilation, {})
        exports = self._cache[1]
        constants = [(..., leaf.dtype) if isinstance(leaf, _native.Symbolic) else leaf for leaf in leaves]
        key = repr((structure, constants, [(x.min_shape, x.opt_shape, x.max_shape) for x in specs], call.device))
        if key not in exports:
            exports[key] = self._export(leaves, structure, specs, call.device)
        program, results = exports[key]
        call.give(results.unflatten(call.apply_program(program.handle, inputs)))

    def _export(
        self, leaves: list[Any], structure: pytree.TreeSpec, specs: list[Input], device: torch.device
    ) -> tuple[_native.Program, pytree.TreeSpec]:
        def forward(*tensors: torch.Tensor) -> Any:
            remaining = iter(tensors)

            def fill(leaf: _native.Symbolic) -> Any:
                return next(remaining) if leaf.dtype else next(remaining).shape[0]

            arguments = structure.unflatten(pytree.tree_map_only(_native.Symbolic, fill, leaves))
            return self._operator.call(self._function, arguments)

        model = type("Converter", (torch.nn.Module,), {"forward": staticmethod(forward)})().eval()
        kind = device.type if torch.cuda.is_available() else "cpu"
        try:
            # The core applies the model's own autocast regions.
            with torch.autocast(kind, enabled=False):
                job = Job.of(model, (tuple(specs), {}), {"device": kind})
        except UnsupportedError as error:
            raise (error.__cause__ or error) from None
        return job.native(), job.program.call_spec.out_spec


def _spec_of(value: _native.Symbolic) -> Input:
    if value.dtype is None and (value.range is None or value.range[0] < 0):
        raise NotImplementedError("an argument is neither a tensor, a constant, nor a size that cannot be negative")
    sizes: list[Any] = value.shape if value.shape is not None else [value, 0]
    ranges = [[size] * 3 if isinstance(size, int) else [max(bound, 0) for bound in size.range or ()] for size in sizes]
    low, typical, high = ([bounds[i] for bounds in ranges] for i in range(3))
    return Input(min_shape=low, opt_shape=typical, max_shape=high, dtype=value.dtype or torch.float32)
