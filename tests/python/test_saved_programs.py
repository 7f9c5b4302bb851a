"""Compiled modules saved in PyTorch's own formats."""

import sys

import pytest
import torch
from torch import nn

import cupola
from binaries import execute
from cupola import _jit
from cupola.accuracy import assert_matches
from small_models import Counter, Pair, compiled, convnet, mlp, module_of

ROWS = cupola.Input(min_shape=(1, 16), opt_shape=(4, 16), max_shape=(9, 16))


@pytest.fixture(params=["exported_program", pytest.param("torchscript", marks=pytest.mark.bridge)])
def reloaded(request, tmp_path):
    """Saves a module, and gives it as Cupola loads it and as PyTorch does."""

    def reload(module, **options):
        path = tmp_path / "模型.pt2"
        cupola.save(module, path, output_format=request.param, **options)
        is_script = request.param == "torchscript"
        device = getattr(module, "device", None)
        return cupola.load(path, device).module(), _jit.load(path) if is_script else torch.export.load(path).module()

    with torch.no_grad():
        yield reload


class Parted(nn.Module):
    """PyTorch runs the middle, which has a weight, uses a size and writes to an input."""

    def __init__(self, device):
        super().__init__()
        self.first, self.last = mlp(device), mlp(device)
        self.scale = nn.Parameter(torch.randn(8, device=device))
        self.eval()

    def forward(self, pair, count):
        y = torch.special.i1((self.first(pair[0]) + pair[1][:, :8]).tanh()).t()
        y = torch.special.zeta(y.abs() + 2, self.scale.abs()[:, None] + 1)
        count.view(-1).lgamma_()
        return self.last(torch.cat([y.t(), y.t()], 1)), [y.reshape(y.shape[1] * 2, 4)]


def test_a_whole_engine_keeps_its_range_and_its_bits(reloaded, device):
    model = convnet(device)
    fast = cupola.compile(
        model, inputs=[cupola.Input(min_shape=(1, 3, 4, 5), opt_shape=(2, 3, 8, 8), max_shape=(4, 3, 16, 16))]
    )
    for module in reloaded(fast):
        for shape in [(1, 3, 4, 5), (3, 3, 9, 16)]:
            x = torch.randn(shape, device=device)
            assert torch.equal(module(x), fast(x))
        with pytest.raises((RuntimeError, AssertionError), match="4"):
            module(torch.randn(5, 3, 8, 8, device=device))


def test_parts_that_pytorch_runs_are_saved_too(reloaded, device):
    model = Parted(device)
    fast = cupola.compile(model, inputs=[(ROWS, ROWS), torch.ones(2, 3, device=device)], min_block_size=1)
    assert {"aten.special_i1.default", "aten.special_zeta.default"} <= {n["op"] for n in fast.inspect()["left"]}
    for module in reloaded(fast):
        for rows in (1, 9):
            pair = tuple(torch.randn(2, rows, 16, device=device))
            counts = [torch.full((3, 2), 4.0, device=device).t() for _ in range(2)]
            torch.testing.assert_close((module(pair, counts[0]), counts[0]), (fast(pair, counts[1]), counts[1]))
            assert counts[0][0, 0] != 4


def test_state_writes_flags_and_counted_sizes(reloaded, device):
    x = torch.ones(4, device=device)
    for module in reloaded(cupola.compile(Counter().to(device), inputs=[x]))[:1]:
        assert [module(x)[0].item() for _ in range(2)] == [2, 4]

    def function(x, named, flag):
        return {"kept": x.add_(named["step"])[x > 2], "other": x * flag}

    for module in reloaded(compiled(function, x, {"step": x}, 3)):
        given = torch.arange(4.0, device=device)
        result = module(given, {"step": x}, 3)
        assert (result["kept"].tolist(), result["other"].tolist(), given.tolist()) == (
            [3, 4],
            [3, 6, 9, 12],
            [1, 2, 3, 4],
        )
        with pytest.raises((RuntimeError, torch.jit.Error, AssertionError), match=r"3|'flag'"):
            module(given, {"step": x}, 4)


def test_a_module_of_compiled_ones_is_retraced(reloaded, tmp_path):
    fast = cupola.compile(mlp("cpu"), inputs=[ROWS])
    whole = nn.Sequential(fast, nn.Flatten(0), nn.Softmax(0)).eval()
    with pytest.raises(cupola.InvalidArgumentError, match="retrace=True"):
        cupola.save(whole, tmp_path / "a.pt2", inputs=[ROWS])
    by_dims = {"arg_inputs": [torch.ones(4, 16)], "dynamic_shapes": [{0: torch.export.Dim("rows", max=9)}]}
    for options in ({"inputs": [ROWS]}, by_dims):
        for module in reloaded(whole, retrace=True, **options):
            x = torch.randn(7, 16)
            assert torch.equal(module(x), whole(x))


def test_a_new_process_loads_a_partly_compiled_model(tmp_path):
    model, x = mlp("cpu"), torch.ones(4, 16)
    wrapped = module_of(lambda x, flag=False: {"y": torch.special.i1(model(x)), "flag": flag})
    fast = cupola.compile(wrapped, kwarg_inputs={"x": ROWS}, min_block_size=1)
    cupola.save(fast, tmp_path / "model.ep", extra_files={"note": "é"})
    script = (
        "import torch, cupola; extra = {'note': ''}; fast = cupola.load('model.ep', extra_files=extra);"
        "result = fast(torch.ones(4, 16), False); print(result['y'][0, 5].item(), result['flag'], ord(extra['note']))"
    )
    printed = execute(sys.executable, "-c", script, cwd=tmp_path).stdout.split()
    assert printed == [str(fast(x)["y"][0, 5].item()), "False", "233"]


def test_cross_compiling_is_compiling_and_saving(tmp_path):
    model, x = mlp("cpu"), torch.randn(4, 16)
    wrapped = module_of(lambda x: Pair(model(x), None))
    cupola.cross_compile_for_windows(wrapped, tmp_path / "windows.ep", inputs=[x], disable_tf32=True)
    loaded = cupola.load_cross_compiled_exported_program(tmp_path / "windows.ep").module()
    model.to(loaded.device)
    assert_matches(loaded, wrapped, x.to(loaded.device))


def test_wrong_files_and_formats_are_named(tmp_path):
    fast, path = compiled(lambda x: x + 1, torch.ones(2)), tmp_path / "a.pt2"
    cupola.save(fast, path)
    whole = path.read_bytes()
    for name, options, message in [
        ("a.pt2", {"output_format": "aot_inductor"}, "'exported_program' or 'torchscript'"),
        ("a.pt2", {"extra_files": {"a": b"\xff"}}, "UTF-8"),
        ("a.cupola", {"extra_files": {"a": ""}}, "engine file"),
        ("missing/a.pt2", {}, "cannot write"),
    ]:
        with pytest.raises(cupola.CupolaError, match=message):
            cupola.save(fast, tmp_path / name, **options)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == whole
    for name, content, message in [
        ("b.pt2", whole[:-30], "truncated"),
        ("b.pt2", whole.replace(b"float32", b"float64"), "damaged"),
        ("b.cupola", whole, "b.cupola"),
    ]:
        (tmp_path / name).write_bytes(content)
        with pytest.raises(cupola.BadFileError, match=message):
            cupola.load(tmp_path / name)
    torch.save({}, path)
    with pytest.raises(cupola.BadFileError, match="checkpoint"):
        cupola.load(path)
