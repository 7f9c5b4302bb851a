"""Recurrent layers and torch.cond."""

import pytest
import torch
from torch import nn

import cupola
from cupola.accuracy import assert_matches
from small_models import compiled, module_of

LAYERS = {
    "lstm": lambda: nn.LSTM(5, 16),
    "lstm-deep": lambda: nn.LSTM(5, 7, num_layers=2, bidirectional=True, batch_first=True, dropout=0.5),
    "lstm-projected": lambda: nn.LSTM(5, 9, num_layers=2, bidirectional=True, proj_size=3, bias=False),
    "gru": lambda: nn.GRU(5, 7, num_layers=2, bidirectional=True),
    "tanh": lambda: nn.RNN(5, 1, batch_first=True),
    "relu": lambda: nn.RNN(5, 8, num_layers=3, nonlinearity="relu", bias=False),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", LAYERS)
def test_a_recurrent_layer_takes_any_length_and_batch(device, name, tmp_path):
    model = LAYERS[name]().eval().to(device)
    spec = cupola.Input(min_shape=(1, 1, 5), opt_shape=(4, 3, 5), max_shape=(60, 60, 5))
    cupola.save(
        cupola.compile(model, inputs=[spec], check=False, require_full_compilation=True), tmp_path / "layer.cupola"
    )
    fast = cupola.load(tmp_path / "layer.cupola", device)
    for shape in ((4, 3), (1, 1), (37, 2), (1, 9), (4, 3), (4, 3)):
        assert_matches(fast, model, torch.randn(*shape, 5, device=device))


@pytest.mark.parametrize("batch", [1, 7, 300])
def test_a_recurrent_layer_whose_weights_overflow_the_cpus_cache(batch):
    model, x = nn.GRU(5, 1000).eval(), torch.randn(5, batch, 5)
    assert_matches(cupola.compile(model, inputs=[x], check=False, require_full_compilation=True), model, x)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
@pytest.mark.parametrize("batch", [(), (3,)], ids=["unbatched", "batched"])
def test_an_lstm_goes_on_from_the_state_that_it_returned(device, dtype, batch):
    model = nn.LSTM(8, 32, num_layers=2).eval().to(device, dtype)
    x, *state = (
        torch.randn(size, *batch, width, device=device, dtype=dtype) for size, width in [(6, 8), *[(2, 32)] * 2]
    )
    fast = cupola.compile(model, arg_inputs=[x, tuple(state)], check=False, require_full_compilation=True)
    assert_matches(fast, model, x, tuple(state))
    assert_matches(fast, model, -x, fast(x, tuple(state))[1])


class Tagger(nn.Module):
    """Its second layer reads a constant alone, and a later value needs one from before both."""

    def __init__(self):
        super().__init__()
        self.embed, self.read, self.head = nn.Embedding(11, 8), nn.GRU(8, 8, batch_first=True), nn.Linear(8, 4)
        self.prompt, self.prepare = nn.Parameter(torch.randn(3, 8)), nn.LSTM(8, 8)

    def forward(self, tokens):
        x = self.embed(tokens).tanh()
        return self.head(self.read(x)[0] + x + self.prepare(self.prompt)[0][-1])


def test_an_engine_does_not_grow_with_the_length(device):
    model = Tagger().eval().to(device)
    groups = []
    for length in (4, 500):
        tokens = torch.randint(11, (2, length), device=device)
        fast = cupola.compile(model, inputs=[tokens], check=False, require_full_compilation=True)
        assert_matches(fast, model, tokens)
        groups.append(len(fast.inspect()["groups"]))
    assert groups[0] == groups[1]


def test_cond_gives_the_branch_that_is_taken(device):
    def function(x, weight):
        def inner(x):
            return torch.cond(x[0, 0] > 0, lambda x: x @ weight, lambda x: x.cumsum(0), (x,))

        return torch.cond(x.sum() > 0, lambda x: (inner(x), x.log()), lambda x: (x.relu(), -x), (x,))

    x, weight = torch.rand(3, 4, device=device) + 1, torch.randn(4, 4, device=device)
    fast = compiled(function, x, weight)
    for given in (x, -x, torch.cat([-x[:1] / 9, x[1:]])):
        torch.testing.assert_close(fast(given, weight), function(given, weight), equal_nan=True)


def test_cond_on_a_size(device):
    model = module_of(lambda x: torch.cond(x.shape[0] > 4, torch.sin, torch.cos, (x,)))
    fast = cupola.compile(
        model,
        inputs=[cupola.Input(min_shape=(2,), opt_shape=(3,), max_shape=(9,))],
        device=device,
        require_full_compilation=True,
    )
    for size, branch in ((4, torch.cos), (5, torch.sin)):
        assert_matches(fast, branch, torch.randn(size, device=device))


def test_only_the_branch_that_is_taken_can_index_out_of_range(device):
    def function(x, i):
        return torch.cond(i.max() < 6, lambda: x[i] + x.index_fill(0, i, 7)[:2], lambda: x[:2] * 2)

    x = torch.arange(5, device=device)
    fast = compiled(function, x, torch.tensor([3, 1], device=device))
    assert fast(x, torch.tensor([3, 1], device=device)).tolist() == [3, 8]
    assert fast(x, torch.tensor([3, 1000], device=device)).tolist() == [0, 2]
    with pytest.raises(cupola.IndexOutOfRangeError):
        fast(x, torch.tensor([3, 5], device=device))


def test_branches_of_different_shapes_are_refused():
    model = module_of(lambda x: torch.cond(x.sum() > 0, lambda: x[:2] + 1, lambda: x + 1))
    with pytest.raises(cupola.UnsupportedError, match=r"cond.*different types or shapes"):
        cupola.compile(model, inputs=[torch.randn(4)], require_full_compilation=True)
