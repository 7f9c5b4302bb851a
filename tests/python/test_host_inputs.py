"""Inputs that a model on a GPU takes from the CPU."""

import copy

import pytest
import torch
from torch._subclasses import FakeTensorMode

import cupola
from cupola import _host_inputs
from cupola._signature import Signature
from small_models import module_of

QUICK = {"optimization_level": 0}
PARTLY = QUICK | {"torch_executed_ops": [torch.ops.aten.index.Tensor], "min_block_size": 1}


def denoise(x, step, rows):
    return (x * step).sin()[rows] + (step + 1)


def arguments(step=0.5, rows=(2, 0)):
    return torch.randn(3, 8, device="cuda"), torch.tensor(step), torch.tensor(rows)


def assert_takes_them(fast):
    for given in (arguments(), arguments(3.0, (1, -1))):
        torch.testing.assert_close(fast(*given), denoise(*given))


@pytest.mark.gpu
@pytest.mark.parametrize(("is_exported", "settings"), [(False, QUICK), (True, QUICK), (False, PARTLY)])
def test_they_are_taken_from_there_also_after_a_reload(is_exported, settings, tmp_path):
    model = torch.export.export(module_of(denoise), arguments()) if is_exported else module_of(denoise)
    fast = cupola.compile(model, inputs=arguments(), **settings)
    path = tmp_path / ("model.pt2" if settings is PARTLY else "model.cupola")
    cupola.save(fast, path)
    for each in (fast, copy.deepcopy(fast), cupola.load(path)):
        assert_takes_them(each)
    x, step, rows = arguments()
    torch.testing.assert_close(fast(x, step.cuda(), rows.cuda()), denoise(x, step, rows))
    with pytest.raises(cupola.InvalidArgumentError, match=r"'x'.*expected device cuda:0, got cpu"):
        fast(x.cpu(), step, rows)


@pytest.mark.gpu
def test_a_result_that_eager_leaves_there_is_returned_there():
    def function(x, step):
        return x * step, step + 1

    given = arguments()[:2]
    torch.testing.assert_close(cupola.compile(module_of(function), inputs=given, **QUICK)(*given), function(*given))


@pytest.mark.gpu
def test_torch_compile_takes_them():
    options = QUICK | {"min_block_size": 1}
    assert_takes_them(torch.compile(module_of(denoise), backend=cupola.dynamo.backend, options=options))


@pytest.mark.gpu
def test_a_write_to_one_reaches_the_caller():
    x, step, _ = arguments()
    fast = cupola.compile(module_of(lambda x, step: x * step.add_(1)), inputs=[x, step], **QUICK)
    torch.testing.assert_close(fast(x, step), x * 1.5)
    assert step.item() == 1.5


def test_a_signature_keeps_their_positions():
    with FakeTensorMode():
        given = (torch.empty(3, device="meta"), 2, torch.empty(()))
        program = torch.export.export(module_of(lambda x, times, step: x * times * step), given)
    assert Signature.loads(Signature.of(program, None).dumps()).host_inputs == {1}


def test_only_they_are_moved():
    ports = [{"name": name, "written": name == "total"} for name in ("x", "step", "total")]
    run = _host_inputs.accepting(list, {1}, torch.device("meta"), ports)
    assert [tensor.is_meta for tensor in run((torch.ones(1), torch.ones(1)))] == [False, True]
    assert _host_inputs.accepting(list, (), torch.device("meta"), ports) is list
    run, shared = _host_inputs.accepting(list, {1, 2}, torch.device("meta"), ports), torch.ones(2)
    with pytest.raises(cupola.InvalidArgumentError, match=r"'total'.*cannot share memory"):
        run((torch.ones(1), shared[0], shared))
