"""Traces past a branch that only a NaN or an infinity would take, and leaves an assertion in its place."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import fx

from cupola import logging

_TESTS = {"isfinite": True, "isnan": False, "isinf": False, "isposinf": False, "isneginf": False}
_NEGATIONS = ("logical_not", "bitwise_not")
_JOINS = {"logical_and": all, "bitwise_and": all, "__and__": all, "logical_or": any, "bitwise_or": any, "__or__": any}
_MESSAGE = "a NaN or an infinity reached a branch that was compiled for finite values only"


def _when_finite(node: Any) -> bool | None:
    """What every element of a mask is while the values that it tests are finite, if that settles it."""
    if not isinstance(node, fx.Node) or getattr(node.target, "namespace", None) != "aten":
        return None
    name = node.target._opname  # type: ignore[union-attr]
    if name in _TESTS:
        return _TESTS[name]
    if name not in ("all", "any", *_NEGATIONS, *_JOINS):
        return None
    operands = [_when_finite(operand) for operand in node.args[: 2 if name in _JOINS else 1]]
    if None in operands:
        return None
    return _JOINS[name](operands) if name in _JOINS else not operands[0] if name in _NEGATIONS else operands[0]


@contextlib.contextmanager
def assumed() -> Iterator[None]:
    from torch._subclasses.fake_tensor import FakeTensor
    from torch.fx.experimental import proxy_tensor

    def decide(tensor: torch.Tensor) -> bool:
        mode = proxy_tensor.get_proxy_mode()
        traced = proxy_tensor.get_proxy_slot(tensor, mode.tracer, None) if mode is not None else None
        usual = _when_finite(traced.proxy.node) if traced is not None and tensor.dim() == 0 else None
        if usual is None:
            return torch.Tensor.__bool__(tensor)
        torch._assert_async(tensor if usual else ~tensor, _MESSAGE)
        return usual

    with mock.patch.object(FakeTensor, "__bool__", decide, create=True):
        yield


def warn_if_assumed(program: torch.export.ExportedProgram) -> None:
    assertions = program.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_async.msg)
    if any(node.args[1] == _MESSAGE for node in assertions):
        logging.log(
            logging.Level.Warning,
            "the model branches on NaNs or infinities: only the side for finite values is compiled, "
            "and a call that would take the other raises",
        )
