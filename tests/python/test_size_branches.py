"""Ranges of sizes within which a model takes more than one branch."""

import pytest
import torch
import torchvision
from torch import nn

import cupola
from bench import zoo
from bench.weights import randomise
from cupola.accuracy import assert_matches
from small_models import mlp, module_of


def ranged(low, best, high, **options):
    return cupola.Input(min_shape=low, opt_shape=best, max_shape=high, **options)


def through_a_file(fast, folder):
    cupola.save(fast, folder / "model.cupola")
    return cupola.load(folder / "model.cupola", fast.device)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 1 if x.shape[0] == 1 else x - 1,
        lambda x: x + 1 if x.shape[0] == 4 else x - 1,
        lambda x: x + 1 if x.shape[0] == 5 else x - 1,
        lambda x: x.mean() if x.shape[0] > 0 else x.new_ones(()),
        lambda x: x.flip(0) if x.shape[0] % 2 else x * 3 if x.shape[0] > 6 else x.cumsum(0),
    ],
    ids=["one", "the optimal size", "inside", "empty", "three ways"],
)
def test_every_size_takes_its_own_branch(device, tmp_path, function):
    model = module_of(function)
    fast = cupola.compile(model, inputs=[ranged((0,), (4,), (8,))], device=device, check=False)
    fast = through_a_file(fast, tmp_path)
    for size in range(9):
        assert_matches(fast, model, torch.randn(size, device=device))
    with pytest.raises(cupola.InvalidArgumentError, match="0 to 8, not 9"):
        fast(torch.randn(9, device=device))


class Branching(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.body = mlp(device)
        self.register_buffer("calls", torch.zeros((), device=device))
        self.eval()

    def forward(self, x, rows):
        if x.shape[0] > 3:
            return self.body(x) + self.calls
        self.calls.add_(1)
        return self.body(x[rows]).tanh()


def test_branches_share_weights_state_and_checks(device):
    model = Branching(device)
    shared = {"shared_dims": {0: "rows"}}
    specs = [
        ranged((1, 16), (2, 16), (9, 16), **shared),
        ranged((1,), (2,), (9,), dtype=torch.int64, tensor_domain=(0, 1), **shared),
    ]
    fast = cupola.compile(model, inputs=specs, optimization_level=0)
    fast.refit(randomise(model.body, [torch.randn(4, 16, device=device)], seed=5).state_dict(prefix="body."))
    for size in (2, 7, 1, 3, 9):
        x, rows = torch.randn(size, 16, device=device), torch.arange(size, device=device).flip(0)
        torch.testing.assert_close(fast(x, rows), model(x, rows), rtol=1e-3, atol=1e-3)
    with pytest.raises(cupola.IndexOutOfRangeError):
        fast(x[:2], rows[:2])
        fast.synchronize()


class Alike(nn.Module):
    """Its branches differ only in the tensors that they use, whose values at first give the same result."""

    def __init__(self, step):
        super().__init__()
        self.step = step
        for name in ("first", "second"):
            self.register_buffer(name, torch.zeros(4))
        self.register_buffer("order", torch.arange(4))
        self.register_buffer("mask", torch.ones(4, 4, dtype=torch.bool).tril())
        self.eval()

    def forward(self, x):
        return self.step(self, x, x.shape[0] == 2)


@pytest.mark.parametrize(
    "step",
    [
        lambda m, x, odd: (m.first if odd else m.second).add_(1) + x,
        lambda m, x, odd: x + (m.order if odd else torch.arange(4)),
        lambda m, x, odd: nn.functional.scaled_dot_product_attention(
            x, x, x, m.mask if odd else None, is_causal=not odd
        ),
    ],
    ids=["state", "indices", "mask"],
)
def test_branches_that_only_look_alike_stay_apart(step):
    model = Alike(step)
    fast = cupola.compile(model, inputs=[ranged((2, 1, 4, 4), (4, 1, 4, 4), (6, 1, 4, 4))])
    weights = {"order": model.order.flip(0), "mask": model.mask.t().contiguous()}
    fast.refit(weights)
    model.load_state_dict(weights, strict=False)
    for size in (2, 3, 3, 2):
        x = torch.randn(size, 1, 4, 4)
        torch.testing.assert_close(fast(x), model(x))


def test_a_branch_with_another_kind_of_result_is_refused_by_name():
    model = module_of(lambda x: x[0] if x.shape[0] == 1 else x - 1)
    with pytest.raises(cupola.UnsupportedError, match=r"nearest that it covers is \[\[2\]\].*another rule"):
        cupola.compile(model, inputs=[ranged((1,), (4,), (8,))])


def test_sizes_at_which_the_model_fails_are_refused():
    model = module_of(lambda x: x.view(-1, 2).sum(1))
    fast = cupola.compile(model, inputs=[ranged((2,), (4,), (8,))], device="cpu")
    assert_matches(fast, model, torch.randn(6))
    with pytest.raises(cupola.InvalidArgumentError, match="5"):
        fast(torch.randn(5))


@pytest.mark.parametrize("name", ["bert-small", "gpt2-small"])
def test_transformers_take_a_batch_and_a_length_of_1_in_one_plan(device, tmp_path, name):
    model = zoo.CASES[name].model(device, torch.float32)
    spec = ranged((1, 1), (1, 24), (4, 70), dtype=torch.int64, tensor_domain=(0, 500))
    fast = through_a_file(cupola.compile(model, inputs=[spec], check=False, optimization_level=0), tmp_path)
    assert fast.inspect()["branches"] == 1
    for shape in ((1, 1), (3, 1), (1, 70), (4, 33)):
        assert_matches(fast, model, spec.example_tensor(shape, device))


def test_resnet_takes_images_from_32_to_512_pixels(device):
    model = randomise(torchvision.models.resnet18(), [torch.randn(4, 3, 64, 64)]).to(device)
    spec = ranged((1, 3, 32, 32), (1, 3, 224, 224), (2, 3, 512, 512))
    fast = cupola.compile(model, inputs=[spec], check=False, optimization_level=0)
    for shape in ((1, 3, 32, 32), (2, 3, 33, 97), (1, 3, 512, 32)):
        assert_matches(fast, model, torch.randn(shape, device=device))
