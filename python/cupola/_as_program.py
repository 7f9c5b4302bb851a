"""Writes a compiled module, or a module that holds some, as an ExportedProgram that runs its engines."""

import contextlib
import copy
import inspect
import keyword
import types
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from cupola import _capture, _eager, _engine_op, _examples, _guards, _host_inputs, _trees
from cupola._errors import UnsupportedError
from cupola._fallback import Stitched
from cupola._module import CompiledModule


class _Traceable(torch.nn.Module):
    """Stands in for a compiled module. Its buffers are the engines' files, and the weights that PyTorch uses."""

    def __init__(self, compiled: CompiledModule) -> None:
        super().__init__()
        self.training = False
        engine: Any = compiled._engine
        stitched = engine if isinstance(engine, Stitched) else None
        if stitched is None and len(engine.methods) > 1:
            raise UnsupportedError("only an engine file holds a module of several methods: use a .cupola path")
        engines = {0: engine} if stitched is None else stitched._engines
        calls = {step: _engine_op.call_of(each) for step, each in engines.items()}
        ports = engines[0].inputs
        weights = [] if stitched is None else stitched._first_weights
        for step, each in engines.items():
            self.register_buffer(f"engine_{step}", _engine_op.file_of(each))
        for index, weight in enumerate(weights):
            self.register_buffer(f"weight_{index}", weight)

        def run(module: _Traceable, tensors: tuple[torch.Tensor, ...]) -> list[Any]:
            def call(step: int, inputs: Any) -> list[torch.Tensor]:
                return calls[step](module.get_buffer(f"engine_{step}"), inputs)

            # Of a partly compiled model, this only checks the inputs.
            first = _host_inputs.accepting(lambda inputs: call(0, inputs), signature.host_inputs, engine.device, ports)
            results = first(tensors)
            if stitched is None:
                return results
            return _run_steps(stitched, call, [module.get_buffer(f"weight_{i}") for i in range(len(weights))], tensors)

        signature, build_result = compiled._signature, compiled._signature.result_builder()

        def forward(module: _Traceable, /, *args: Any, **kwargs: Any) -> Any:
            return build_result(run(module, signature.flatten(args, kwargs)))

        # Export cannot match dynamic sizes with **kwargs.
        names = [parameter_name(name, index) for index, name in enumerate(signature.arguments)]
        parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", *names)]
        vars(forward)["__signature__"] = inspect.Signature(parameters)
        self.forward = types.MethodType(forward, self)


def parameter_name(name: str, index: int) -> str:
    is_usable = name.isidentifier() and not keyword.iskeyword(name) and name not in ("self", "torch")
    return name if is_usable else f"argument_{index}"


def _run_steps(stitched: Stitched, call: Any, weights: list[torch.Tensor], tensors: Any) -> list[Any]:
    class Steps(fx.Interpreter):
        def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
            step = getattr(target, "engine_step", None)
            return call(step, args) if step else super().call_function(target, args, kwargs)

    def laid_out(tensor: torch.Tensor, order: list[int] | None) -> Any:
        if not order:
            return tensor if order is None else torch.ops.aten.contiguous.default(tensor)
        return laid_out(tensor.permute(order), []).permute([order.index(axis) for axis in range(len(order))])

    inputs = list(map(laid_out, tensors, stitched._orders))
    results: list[Any] = Steps(stitched._module).run(weights, inputs, enable_io_processing=False)
    for index in stitched.written_inputs:
        if stitched._orders[index] is not None:
            tensors[index].copy_(inputs[index])
    return results


def _own_inputs(compiled: CompiledModule) -> tuple[_eager.Inputs, torch.export.ShapesCollection | None]:
    """Empty arguments, and the ranges that the module was compiled for."""
    shapes, ports, leaves = torch.export.ShapesCollection(), iter(compiled._engine.inputs), []
    for leaf in compiled._signature.inputs:
        if leaf["is"] == "constant":
            leaves.append(leaf["value"])
            continue
        port = next(ports)
        ranges = list(zip(port["min_shape"], port["opt_shape"], port["max_shape"], strict=True))
        sizes = [max(best, 2 if high < 0 else min(2, high)) for _, best, high in ranges]
        leaves.append(torch.empty(sizes, dtype=port["dtype"], device="cpu" if leaf.get("on_host") else compiled.device))
        dynamic = torch.export.Dim.DYNAMIC
        axes = {
            a: dynamic(min=low, max=None if high < 0 else high)
            for a, (low, _, high) in enumerate(ranges)
            if low != high
        }
        if axes:
            shapes[leaves[-1]] = axes
    return compiled._signature.in_spec.unflatten(leaves), shapes if len(shapes) else None


def _export(model: torch.nn.Module, inputs: _eager.Inputs, shapes: Any) -> ExportedProgram:
    with contextlib.nullcontext() if shapes is None else _guards.exact_guards():
        return _capture.export_call(model, inputs, shapes, "cpu")


def program_of(module: torch.nn.Module, given: _eager.Inputs | None, dynamic_shapes: Any) -> ExportedProgram:
    """With no inputs, `module` is a compiled one, and keeps its own. Otherwise it holds some."""
    _trees.register_caches()
    if given is None:
        assert isinstance(module, CompiledModule)
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            program = _export(_Traceable(module), *_own_inputs(module))
        # The first engine checks the inputs. These conditions would add those that only the example's strides met.
        program._guards_code = []
    else:
        stand_ins = {id(each): _Traceable(each) for each in module.modules() if isinstance(each, CompiledModule)}
        shared: dict[int, Any] = {id(tensor): tensor for tensor in _eager.state_of(module)}
        model = copy.deepcopy(module, shared | stand_ins)
        if dynamic_shapes is not None:
            program = _export(model, given, dynamic_shapes)
        else:
            first = next(each for each in module.modules() if isinstance(each, CompiledModule))
            floats = (port["dtype"] for port in first._engine.inputs if port["dtype"].is_floating_point)
            defaults = [next(floats, torch.get_default_dtype())] * len(pytree.tree_leaves(given))
            program = _capture.trace(model, _examples.Examples.of(given, first.device, defaults))
    _trees.name_signature_types(program)
    # They would be pickled, and would tie the file to their device.
    program.example_inputs = None
    return program
