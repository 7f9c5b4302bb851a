"""The operator by which an exported program runs an engine. It is defined in Python, and so needs no bridge."""

import ast
import functools
import json
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from cupola import _bridge, _module, _native, _settings

_LIBRARY = torch.library.Library("cupola", "FRAGMENT")
_ARITHMETIC: dict[Any, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    "min": torch.sym_min,
    "max": torch.sym_max,
}
# For each tensor that holds an engine's file, the engine on each device.
_loaded = WeakIdKeyDictionary()
_loading = threading.Lock()


def file_of(engine: _native.Engine) -> torch.Tensor:
    return torch.frombuffer(bytearray(engine.serialize()), dtype=torch.uint8)


def bytes_in(file: torch.Tensor) -> bytes:
    host = file.cpu().contiguous()
    return _bridge.bytes_at(host.data_ptr(), host.nbytes)


def _engine_in(file: torch.Tensor, device: torch.device) -> tuple[_native.Engine, Any]:
    with _loading:
        engines: dict[torch.device, tuple[_native.Engine, Any]] = _loaded.setdefault(file, {})
        if device not in engines:
            engine = _native.deserialize(bytes_in(file), _settings.for_load(device))
            engines[device] = engine, _module.runner(engine)
        return engines[device]


def loaded_from(file: torch.Tensor) -> list[_native.Engine]:
    return [engine for engine, _ in _loaded.get(file, {}).values()]


def call_of(engine: _native.Engine) -> Callable[[torch.Tensor, Sequence[torch.Tensor]], list[torch.Tensor]]:
    """What an export traces in place of this engine: a function of its file and its inputs."""
    report = json.loads(engine.inspect())
    names = sorted((size["name"] for size in report["sizes"]), key=len, reverse=True)

    def formula(size: int | str) -> str:
        text = functools.reduce(lambda text, i: text.replace(names[i], f"\0{i}"), range(len(names)), str(size))
        return text.replace("\0", "n_")

    ports = {
        role: [[port["dtype"], list(map(formula, port["shape"]))] for port in report[role]]
        for role in ("inputs", "outputs")
    }
    run = (
        torch.ops.cupola.run_engine_ if any(port["written"] for port in engine.inputs) else torch.ops.cupola.run_engine
    )
    return lambda file, inputs: run.default(file, list(inputs), json.dumps(ports), device=engine.device)[
        : len(engine.outputs)
    ]


def _evaluate(node: ast.expr, sizes: dict[str, Any]) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return sizes[name]
        case ast.UnaryOp(ast.USub(), operand):
            return -_evaluate(operand, sizes)
        case ast.BinOp(a, op, b):
            return _ARITHMETIC[type(op)](_evaluate(a, sizes), _evaluate(b, sizes))
        case ast.Call(ast.Name(name), [a, b]):
            return _ARITHMETIC[name](_evaluate(a, sizes), _evaluate(b, sizes))
    raise KeyError(ast.dump(node))


def _run(file: torch.Tensor, inputs: list[torch.Tensor], ports: str, *, device: torch.device) -> Any:
    # PyTorch cannot load a program in which an operator gives an empty list.
    return _engine_in(file, device)[1](tuple(inputs)) or [torch.empty(0, device=device)]


def _trace(file: torch.Tensor, inputs: list[torch.Tensor], ports: str, *, device: torch.device) -> Any:
    described = json.loads(ports)
    sizes: dict[str, Any] = {}
    for (_, shape), tensor in zip(described["inputs"], inputs, strict=True):
        sizes = dict(zip(shape, tensor.shape, strict=True)) | sizes

    def size_of(formula: str) -> Any:
        try:
            return _evaluate(ast.parse(formula, mode="eval").body, sizes)
        except KeyError:
            # It depends on the data, or on a size that no axis has alone.
            if formula not in sizes:
                sizes[formula] = torch.library.get_ctx().new_dynamic_size()
            return sizes[formula]

    return [
        torch.empty(list(map(size_of, shape)), dtype=getattr(torch, dtype), device=device)
        for dtype, shape in described["outputs"] or [("float32", ["0"])]
    ]


for _name, _inputs in (("run_engine", "Tensor[]"), ("run_engine_", "Tensor(a!)[]")):
    _LIBRARY.define(f"{_name}(Tensor file, {_inputs} inputs, str ports, *, Device device) -> Tensor[]")
    _LIBRARY.impl(_name, _run, "CompositeExplicitAutograd")
    _LIBRARY.impl(_name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"cupola::{_name}", _trace, lib=_LIBRARY)
    # An engine may keep state, or only check its inputs, so no pass may drop a call.
    torch.fx.node.has_side_effect(getattr(torch.ops.cupola, _name).default)
