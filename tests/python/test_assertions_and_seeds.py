"""A model's own assertions raise, and its random numbers follow PyTorch's seed."""

import pytest
import torch

import cupola
from small_models import compiled, module_of


def asserts_async(x):
    torch._assert_async((x > 0).all(), "x must be positive")
    return x.log()


def checks_an_item(x):
    torch._check(x.min().long().item() >= 1, lambda: "x must be positive")
    return (x * 2).long()


def asserts_in_a_branch(x):
    return torch.cond(x.sum() < 50, asserts_async, torch.abs, (x,))


@pytest.mark.parametrize("function", [asserts_async, checks_an_item, asserts_in_a_branch])
def test_a_failed_assertion_raises_and_the_next_call_works(device, tmp_path, function):
    good = torch.tensor([1.0, 2.0, 3.0], device=device)
    cupola.save(compiled(function, good), tmp_path / "model.cupola")
    fast = cupola.load(tmp_path / "model.cupola", device)
    with pytest.raises(cupola.CupolaError, match="assertion in the model failed"):
        fast(good - 2)
        fast.synchronize()
    torch.testing.assert_close(fast(good + 1), function(good + 1))


def test_an_assertion_in_the_branch_that_is_not_taken_does_not_raise(device):
    fast = compiled(asserts_in_a_branch, torch.ones(2, device=device))
    assert fast(torch.tensor([-1.0, 99.0], device=device)).tolist() == [1, 99]
    fast.synchronize()


def test_a_partly_compiled_model_keeps_its_assertion():
    model = module_of(lambda x: torch.special.bessel_j0(asserts_async(x)))
    fast = cupola.compile(model, inputs=[torch.ones(3)], min_block_size=1)
    with pytest.raises(RuntimeError, match="x must be positive"):
        fast(-torch.ones(3))


def clamps_an_overflow(x):
    return x.clamp(-9, 9) if not torch.isfinite(x).all() else x * 2


def mends_nans(x):
    return x.nan_to_num() if x.isnan().any() or (x.isinf() | ~x.isfinite()).any() else x * 2


def refuses_nans(x):
    assert not torch.any(torch.isnan(x))
    return x * 2


@pytest.mark.parametrize("function", [clamps_an_overflow, mends_nans, refuses_nans])
def test_a_branch_for_values_that_are_not_finite_raises(device, capfd, function):
    x = torch.tensor([1.0, 20.0], device=device)
    fast = compiled(function, x)
    assert capfd.readouterr().err.count("only the side for finite values") == 1
    with pytest.raises(cupola.CupolaError, match="compiled for finite values only"):
        fast(x * torch.tensor([1, torch.nan], device=device))
        fast.synchronize()
    assert fast(-x).tolist() == [-2, -40]


def test_a_branch_for_an_overflow_raises(device):
    x = torch.ones(4, device=device).half()
    fast = compiled(lambda x: clamps_an_overflow(x + x), x)
    with pytest.raises(cupola.CupolaError, match="compiled for finite values only"):
        fast(x * 4e4)
        fast.synchronize()


def test_a_branch_on_anything_else_is_refused():
    with pytest.raises(cupola.UnsupportedError, match="data-dependent"):
        compiled(lambda x: x if (x.isnan() | (x > 0)).any() else -x, torch.ones(2))


def test_random_numbers_follow_the_seed(device):
    x = torch.zeros(64, device=device)
    states = torch.get_rng_state(), torch.cuda.get_rng_state() if device == "cuda" else None
    fast = compiled(lambda x: x + torch.randn_like(x), x)
    assert torch.equal(states[0], torch.get_rng_state())
    assert device == "cpu" or torch.equal(states[1], torch.cuda.get_rng_state())

    def two_calls(seed):
        torch.manual_seed(seed)
        return torch.stack([fast(x), fast(x)])

    first = two_calls(1)
    assert torch.equal(first, two_calls(1))
    assert len(torch.cat([first, two_calls(2)]).unique(dim=0)) == 4
