"""Sizes that depend on the contents of a tensor."""

import pytest
import torch
from torch import nn

import cupola
from cupola._job import Job
from cupola.accuracy import assert_matches
from small_models import module_of


def whole(model, *inputs, **settings):
    return cupola.compile(model, inputs=inputs, require_full_compilation=True, **settings)


def select_and_write(x):
    y = x.clone()
    y[x > 0] *= 2
    y[x[:, 0] < 0, 1:] = x[x[:, 0] < 0][:, :-1]
    return y


def select_twice(x):
    scaled = x.tanh()
    kept = scaled[x[:, 0] > 0]
    return kept[kept[:, 1] > 0] + scaled.sum(0), scaled


CASES = {
    "nonzero": lambda x: (
        (x > 0).nonzero(),
        torch.argwhere(x.relu()),
        *torch.where(x.t() > 0),
        x.sum().relu().nonzero(),
    ),
    "masks": lambda x: (x[x > 0], x[:, x[0] > 0], x.masked_select(x[:1] > 0), x[x[:, 0] > 0, 1:].softmax(1)),
    "reduced": lambda x: (x[x > 0] * x.exp()[x > 0]).sum() + x[x < 0].shape[0],
    "writes": select_and_write,
    "in turn": select_twice,
    "repeats": lambda x: x.repeat_interleave((x[:, 0] * 2).long().clamp(min=0), 0),
}


@pytest.mark.parametrize("name", CASES)
def test_none_some_or_all_may_be_chosen(device, name, tmp_path):
    function = CASES[name]
    rows = cupola.Input(min_shape=(2, 4), opt_shape=(6, 4), max_shape=(300, 4))
    cupola.save(whole(module_of(function), rows, device=device), tmp_path / "counted.cupola")
    fast = cupola.load(tmp_path / "counted.cupola", device)
    x = torch.randn(300, 4, device=device)
    one = torch.cat([x[:1].abs(), -x[1:6].abs()])
    for given in (x[:6], x[:6], x[6:12], -x[:6].abs(), x[:6].abs(), one, x, x[::2], x[:6]):
        assert_matches(fast, function, given)


class Experts(nn.Module):
    """Sends each row to one of three layers, and counts the rows that the first has had."""

    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(16, 3), nn.ModuleList(nn.Linear(16, 16) for _ in range(3))
        self.register_buffer("load", torch.zeros((), dtype=torch.int64))

    def forward(self, x):
        choice, result = self.gate(x).argmax(1), torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            (rows,) = torch.where(choice == number)
            result.index_add_(0, rows, expert(x[rows]).relu())
            if number == 0:
                self.load += rows.shape[0]
        return result, self.load.clone()


def test_rows_are_routed_to_experts(device):
    model = Experts().eval().to(device)
    fast = whole(model, torch.randn(9, 16, device=device))
    for _ in range(4):
        x = torch.randn(9, 16, device=device)
        assert_matches(fast, model, x)
        with torch.no_grad():
            model(x)


def test_a_count_can_cut_rows_that_were_computed_before_it(device):
    def function(x, weight):
        y = x @ weight
        return y.narrow(0, 0, (x[:, 0] > 0).nonzero().shape[0])

    inputs = torch.randn(8, 4, device=device), torch.randn(4, 4, device=device)
    assert_matches(whole(module_of(function), *inputs), function, *inputs)


def put(x, values):
    x[x > 0] = values
    return x.repeat_interleave(x.long())


def test_wrong_contents_are_errors_that_leave_the_inputs_alone(device):
    def tensor(*values):
        return torch.tensor(values, device=device)

    fast = whole(module_of(put), tensor(1, 0, 1), tensor(2, 3))
    x = tensor(1, 1, 1)
    with pytest.raises(cupola.InvalidArgumentError, match="is 3 from the contents of a tensor"):
        fast(x, tensor(2, 3))
    with pytest.raises(cupola.InvalidArgumentError, match="negative"):
        fast(tensor(5, -1, 5), tensor(2, 3))
    assert x.tolist() == [1, 1, 1]
    x = tensor(0, 7, 7)
    assert fast(x, tensor(1, 2)).tolist() == [1, 2, 2]
    assert x.tolist() == [0, 1, 2]


def test_a_bad_index_is_reported_before_its_count_is_used(device):
    x, good = torch.ones(4, device=device), torch.tensor([0, 3], device=device)
    fast = whole(module_of(lambda x, i: x[i].nonzero()), x, good)
    with pytest.raises(cupola.IndexOutOfRangeError):
        fast(x, good + 1)
    assert fast(x, good).tolist() == [[0], [1]]


def test_an_operator_whose_meaning_depends_on_a_count_is_refused():
    with pytest.raises(cupola.UnsupportedError, match=r"squeeze.*comes from the contents of a tensor"):
        whole(module_of(lambda x: x.nonzero().squeeze()), torch.ones(4))


def test_a_count_passes_to_and_from_pytorch(device):
    def function(x):
        kept = (x * 2)[x[:, 0] > 0].tanh() + 1
        return kept.sin().cumsum(0)[kept[:, 1] > 1] * kept.shape[0]

    x = torch.randn(12, 4, device=device)
    fast = cupola.compile(module_of(function), inputs=[x], torch_executed_ops={"aten.sin.default"}, min_block_size=1)
    for given in (x, -x, -x.abs()):
        assert_matches(fast, function, given)


def test_the_kernels_of_loops_and_counts_compile_for_a_gpu():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.read = nn.LSTM(16, 24, proj_size=16)

        def forward(self, x):
            return self.read(x[x[:, 0, 0] > 0].repeat(2, 1, 1))[0]

    model, x = Model().eval().half(), torch.rand(5, 3, 16).half()
    assert Job.of(model, ((x,), {}), {}).native().compile_cuda_kernels("sm_90a") > 0


def test_a_mask_larger_than_its_tensor_is_refused():
    with pytest.raises(cupola.UnsupportedError, match=r"masked_select.*expand its tensor"):
        whole(module_of(lambda x: x[0].masked_select(x > 0)), torch.ones(3, 4))
