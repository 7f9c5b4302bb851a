"""Engine files, from Python."""

import copy
import subprocess
import sys

import pytest
import torch

import cupola
from bench import zoo
from binaries import SOURCE
from cupola.accuracy import assert_matches
from small_models import Counter, Pair, compiled, mlp, module_of


def test_a_loaded_engine_gives_the_same_bits_and_signature(device, tmp_path):
    model, x = mlp(device), torch.randn(4, 16, device=device)
    wrapped = module_of(lambda x, flag=False: {"y": Pair(model(x), None)})
    fast = cupola.compile(wrapped, inputs=[x], kwarg_inputs={"flag": True})
    cupola.save(fast, tmp_path / "模型.cupola", inputs=[x])
    loaded = cupola.load(tmp_path / "模型.cupola", device).module()
    assert torch.equal(loaded(x, True)["y"].low, fast(x, flag=True)["y"].low)
    with pytest.raises(cupola.InvalidArgumentError, match="'flag'"):
        loaded(x)


@pytest.mark.gpu
@pytest.mark.parametrize(("source", "target"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_file_loads_on_the_other_backend(source, target, tmp_path):
    model, x = mlp(source), torch.randn(4, 16, device=source)
    cupola.save(cupola.compile(model, inputs=[x]), tmp_path / "a.cupola")
    assert_matches(cupola.load(tmp_path / "a.cupola", target), model.to(target), x.to(target))


def test_a_new_process_returns_the_hugging_face_class(tmp_path):
    model, ids = zoo.CASES["bert-small"].model("cpu", torch.float32), torch.arange(8)[None]
    fast = cupola.compile(model, kwarg_inputs={"input_ids": ids})
    cupola.save(fast, tmp_path / "bert.cupola")
    script = (
        "import sys, torch, cupola; y = cupola.load(sys.argv[1], 'cpu')(input_ids=torch.arange(8)[None]);"
        "print(type(y).__name__, y.last_hidden_state[0, 3, 5].item());"
        "assert 'transformers.modeling_utils' not in sys.modules"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "bert.cupola"], text=True)
    assert printed.split() == [type(model(ids)).__name__, str(fast(ids).last_hidden_state[0, 3, 5].item())]


def test_a_new_process_returns_a_cache(tmp_path):
    from transformers import DynamicCache

    cupola.save(compiled(lambda x: DynamicCache([(x + 1, x + 2)]), torch.ones(1, 1, 3, 2)), tmp_path / "a.cupola")
    script = (
        "import sys, torch, cupola; print(cupola.load(sys.argv[1], 'cpu')(torch.ones(1, 1, 3, 2)).get_seq_length())"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path / "a.cupola"], text=True) == "3\n"


def test_a_file_cannot_make_python_import_a_module(tmp_path, monkeypatch):
    kind = type("Trap", (Pair,), {"__module__": "this"})
    cupola.save(compiled(lambda x: kind(x + 1, x), torch.ones(2)), tmp_path / "a.cupola")
    monkeypatch.delitem(torch.utils._pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE, "this.Trap")
    with pytest.raises(cupola.UnavailableError, match=r"this\.Trap: import"):
        cupola.load(tmp_path / "a.cupola")
    assert "this" not in sys.modules


def test_bad_files_are_named(tmp_path):
    fast, path = compiled(lambda x: x + 1, torch.ones(2)), tmp_path / "a.cupola"
    with pytest.raises(cupola.BadFileError, match=r"a\.cupola"):
        cupola.load(path)
    with pytest.raises(cupola.BadFileError, match="missing"):
        cupola.save(fast, tmp_path / "missing" / "a.cupola")
    cupola.save(fast, path)
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(cupola.BadFileError, match="truncated"):
        cupola.load(path)


def test_a_deep_copy_has_its_own_state(device):
    x = torch.ones(4, device=device)
    fast = cupola.compile(Counter().to(device), inputs=[x])
    other = copy.deepcopy(fast)
    assert [module(x)[0].item() for module in (fast, fast, other)] == [2, 4, 2]


class Kept(torch.nn.Module):
    """What version2.cupola holds. That file must never be made again: it stands for those that users have."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.arange(4.0), requires_grad=False)
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        torch._assert_async((x > 0).all(), "x must be positive")
        return x * self.weight + self.total if x.shape[0] > 2 else x - self.weight

    def add(self, x):
        return self.total.add_(x).sum()


def test_version_2_still_loads_whole(device):
    fast, model = cupola.load(SOURCE / "tests" / "cpp" / "runtime" / "version2.cupola", device), Kept().to(device)
    for _ in range(2):
        for rows in (1, 2, 3, 8):
            x = torch.rand(rows, 4, device=device) + 1
            torch.testing.assert_close((fast.add(x[0]), fast(x)), (model.add(x[0]), model(x)))
        fast.refit({"weight": model.weight.add_(7)})
    with pytest.raises(cupola.CupolaError, match="x must be positive"):
        fast(-x)
        fast.synchronize()
