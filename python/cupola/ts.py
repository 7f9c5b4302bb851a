"""Compiles TorchScript modules. docs/torchscript.md describes what is compiled."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from cupola import _bridge, _calibration, _eager, _examples, _fallback, _jit, _native, _settings
from cupola._errors import InvalidArgumentError, UnsupportedError
from cupola._specs import Input

__all__ = [
    "check_method_op_support",
    "compile",
    "convert_method_to_trt_engine",
    "embed_engine_in_new_module",
    "register",
]


def register() -> None:
    """Lets torch.jit.load read compiled modules. Importing cupola does too, unless the bridge must be built."""
    _bridge.load()


def compile(
    module: torch.nn.Module,
    inputs: Any = None,
    *,
    arg_inputs: Any = None,
    kwarg_inputs: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Any:
    """Gives a frozen ScriptModule whose forward runs engines, and checks it against the original.

    A module that is not TorchScript yet is scripted. docs/settings.md lists the settings.
    """
    return _perform("compile", module, "forward", _examples.gather(inputs, arg_inputs, kwarg_inputs), settings)


def convert_method_to_trt_engine(
    module: torch.nn.Module,
    method_name: str = "forward",
    inputs: Any = None,
    *,
    arg_inputs: Any = None,
    kwarg_inputs: Mapping[str, Any] | None = None,
    **settings: Any,
) -> bytes:
    """Gives the bytes of an engine file. The method must compile whole."""
    given = _examples.gather(inputs, arg_inputs, kwarg_inputs)
    engine: bytes = _perform("convert", module, method_name, given, settings)
    return engine


def check_method_op_support(module: torch.nn.Module, method_name: str = "forward") -> bool:
    """Whether Cupola knows each operator on tensors in the method. It logs those that it does not."""
    request = {"action": "supports", "method": method_name}
    return bool(json.loads(_bridge.perform(request, _native.Settings(), _scripted(module))))


def embed_engine_in_new_module(
    serialized_engine: bytes,
    device: Any = None,
    input_binding_names: Sequence[str] | None = None,
    output_binding_names: Sequence[str] | None = None,
) -> Any:
    """Gives a ScriptModule that runs the bytes of an engine file. The names, where given, order its tensors."""
    if not isinstance(serialized_engine, bytes | bytearray | memoryview):
        raise InvalidArgumentError(f"expected the bytes of an engine, got a {type(serialized_engine).__name__}")
    names = {"input_names": list(input_binding_names or ()), "output_names": list(output_binding_names or ())}
    return _bridge.perform({"action": "embed"} | names, _settings.for_load(device), data=bytes(serialized_engine))


def _scripted(module: Any) -> torch.jit.ScriptModule:
    if not isinstance(module, torch.nn.Module):
        raise InvalidArgumentError(f"expected a ScriptModule or an nn.Module, got a {type(module).__name__}")
    try:
        scripted: torch.jit.ScriptModule = _jit.script(module)
    except Exception as error:
        raise UnsupportedError(
            f"torch.jit.script cannot capture the model; trace it, or leave `ir` out: {error}"
        ) from error
    return scripted


def _perform(action: str, source: Any, method: str, given: _eager.Inputs | None, options: dict[str, Any]) -> Any:
    module = _scripted(source)
    if not module._c._has_method(method):
        raise InvalidArgumentError(f"the module has no method '{method}'")
    given = _examples.or_signature(given, options)
    if given is None:
        raise InvalidArgumentError("a TorchScript module needs example inputs: pass inputs=[...]")
    if "capability" in options:
        options["engine_capability"] = options.pop("capability")

    options = _calibration.spelled_out(options)
    loader = options.pop("calibrator")

    state = [*module.parameters(), *module.buffers()]
    settings = _settings.for_compile(options, _examples.choose_device(given, state, options.get("device")))
    if not state and not _eager.tensors_in(given) and options.get("device") is None:
        settings.set("device", "null")  # a frozen module's weights are in its graph, where the bridge finds them
    examples: list[torch.Tensor] = []
    parameters = module._c._get_method(method).schema.arguments[1:]
    arguments = _in_order(parameters, given)
    named = {
        parameter.name: pytree.tree_structure(value) for parameter, value in zip(parameters, arguments, strict=False)
    }
    if loader is not None:
        _calibration.Data.load(loader, settings, named)
    request = {"action": action, "method": method, "signature": [_entry(value, examples) for value in arguments]}
    if not _settings.get(settings, "dryrun"):
        return _bridge.perform(request, settings, module, examples)
    report = json.loads(_bridge.perform(request | {"action": "inspect"}, settings, module, examples))
    print(_fallback.describe(report, report["partition"]))
    return source if action == "compile" else b""


def _in_order(parameters: Sequence[Any], given: _eager.Inputs) -> list[Any]:
    """The arguments by position, up to the last that is given."""
    values, named = list(given[0]), dict(given[1])
    rest = parameters[len(values) :]
    if unknown := named.keys() - {parameter.name for parameter in rest}:
        raise InvalidArgumentError(f"argument '{unknown.pop()}' is not the method's, or is given by position too")
    for parameter in rest:
        if not named:
            break
        if parameter.name not in named and not parameter.has_default_value():
            raise InvalidArgumentError(f"argument '{parameter.name}' has no example")
        values.append(named.pop(parameter.name, parameter.default_value))
    return values


def _entry(value: Any, examples: list[torch.Tensor]) -> dict[str, Any]:
    if isinstance(value, torch.Tensor):
        examples.append(value)
        return _entry(Input.from_tensor(value), examples) | {"example": len(examples) - 1}
    if isinstance(value, tuple | list):
        return {"items": [_entry(item, examples) for item in value]}
    if isinstance(value, bool | int | float | str | None) and value == value and value not in (torch.inf, -torch.inf):
        return {"constant": value}
    if not isinstance(value, Input):
        raise UnsupportedError(
            f"a TorchScript module is compiled for tensors, plain values, tuples and lists, not for {value!r:.60}"
        )
    shapes = {
        "name": value.name,
        "profiles": value.profiles,
        "min": value.min_shape,
        "opt": value.opt_shape,
        "max": value.max_shape,
    }
    entry = shapes | {"domain": value.tensor_domain, "channels_last": value.format != torch.contiguous_format}
    return entry if value.dtype is None else entry | {"dtype": str(value.dtype).removeprefix("torch.")}
