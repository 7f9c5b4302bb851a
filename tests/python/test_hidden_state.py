"""State outside a buffer is refused by name, unless no result can depend on it."""

import pytest
import torch
from torch import nn

import cupola


class Keeps(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.calls, self.history, self.last = step, 0, [], None
        self.stats, self.total = {"calls": 0, "scale": 2.0}, torch.zeros(())

    def forward(self, x):
        return self.step(self, x)


def warms_up(self, x):
    self.calls += 1
    return x * 2 if self.calls > 1000 else x


def scales_late(self, x):
    self.stats["calls"] += 1
    return x * (1 + self.stats["calls"] // 50)


def delays(self, x):
    self.history.append(x)
    return self.history[-4] if len(self.history) > 3 else x + 0


def smooths(self, x):
    self.last = x if self.last is None else (self.last + x) / 2
    return self.last + 1


def counts_in_a_tensor(self, x):
    self.total = self.total + 1
    return x.clone().add_((self.total > 5).float())


@pytest.mark.filterwarnings("ignore:The tensor attribute")
@pytest.mark.parametrize(
    ("step", "name"),
    [
        (warms_up, "calls"),
        (scales_late, "stats"),
        (delays, "history"),
        (smooths, "last"),
        (counts_in_a_tensor, "total"),
    ],
)
def test_state_that_shows_late_is_refused_by_name(step, name):
    model = nn.Sequential(Keeps(step)).eval()
    with pytest.raises(cupola.AccuracyError, match=rf"changes .0\.{name}.*registered buffer"):
        cupola.compile(model, inputs=[torch.ones(3)])
    assert (model[0].calls, model[0].history, model[0].last) == (0, [], None)


def only_watches(self, x):
    self.calls += 1
    self.stats["calls"] += 1
    self.total = self.total + x.sum()
    self.last = x * self.stats["scale"]
    self.history.append(self.last.detach())
    return self.last + 1


def fills_a_cache(self, x):
    if self.last is None:
        self.last = torch.arange(3.0)
    self.last = self.last.to(x.dtype).detach()
    return x + self.last


@pytest.mark.filterwarnings("ignore:The tensor attribute")
@pytest.mark.parametrize("step", [only_watches, fills_a_cache])
def test_counts_records_and_caches_compile(step):
    model = Keeps(step).eval()
    fast = cupola.compile(model, inputs=[torch.ones(3)])
    for x in torch.randn(4, 3):
        torch.testing.assert_close(fast(x), model(x))


def test_a_count_that_another_method_reads_is_refused():
    class Two(nn.Module):
        calls = 0

        def count(self, x):
            self.calls += 1
            return x + 1

        def read(self, x):
            return x * (2 if self.calls > 9 else 3)

    with pytest.raises(cupola.AccuracyError, match="changes 'calls'"):
        cupola.compile_methods(Two().eval(), dict.fromkeys(("count", "read"), (torch.ones(4),)))
