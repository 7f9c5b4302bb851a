"""One engine for a range of sizes."""

import pytest
import torch

import cupola
from bench import zoo
from cupola.accuracy import assert_matches
from small_models import convnet, mlp, module_of


def ranged(low, best, high, **options):
    return cupola.Input(min_shape=low, opt_shape=best, max_shape=high, **options)


def test_a_range_includes_0_and_1_and_survives_a_file(device, tmp_path):
    model = mlp(device)
    fast = cupola.compile(model, inputs=[ranged((0, 16), (1, 16), (40, 16))])
    cupola.save(fast, tmp_path / "mlp.cupola")
    for module in (fast, cupola.load(tmp_path / "mlp.cupola", device)):
        for batch in (0, 1, 2, 17, 40, 1):
            assert_matches(module, model, torch.randn(batch, 16, device=device))
        with pytest.raises(cupola.InvalidArgumentError, match="0 to 40, not 41"):
            module(torch.randn(41, 16, device=device))


def test_image_sizes(device):
    model = convnet(device)
    fast = cupola.compile(model, inputs=[ranged((1, 3, 8, 8), (2, 3, 16, 16), (4, 3, 40, 40))])
    for shape in ((1, 3, 8, 40), (3, 3, 21, 9), (4, 3, 16, 16)):
        assert_matches(fast, model, torch.randn(shape, device=device))


@pytest.mark.parametrize("shared", [None, {0: "rows"}])
def test_inputs_share_a_size(device, shared):
    model = module_of(lambda x, y: torch.cat([x, y], 1).sum(0))
    specs = [ranged((1, width), (4, width), (9, width), shared_dims=shared) for width in (2, 3)]
    fast = cupola.compile(model, inputs=specs, device=device)
    x, y = torch.randn(7, 2, device=device), torch.randn(7, 3, device=device)
    assert_matches(fast, model, x, y)
    with pytest.raises(cupola.InvalidArgumentError, match="'y'"):
        fast(x, y[:6])


class TakesLengths(torch.nn.Module):
    def forward(self, x):
        return x.view(len(x), -1) / len(x) + len(x.shape)

    def other(self, x):
        return torch.arange(len(x), device=x.device) + x.sum((1, 2))


def test_len_leaves_a_size_dynamic(device):
    model, specs = TakesLengths(), [ranged((1, 2, 3), (4, 2, 3), (9, 2, 3))]
    fast = cupola.compile(model, inputs=specs, device=device)
    methods = cupola.compile_methods(model, {"other": specs}, device=device)
    assert "len" not in globals()
    for batch in (1, 7):
        assert_matches(fast, model, torch.randn(batch, 2, 3, device=device))
        assert_matches(methods.other, model.other, torch.randn(batch, 2, 3, device=device))


def test_a_size_can_be_returned(device):
    model = module_of(lambda x: (x + 1, 2 * x.shape[0]))
    fast = cupola.compile(model, inputs=[ranged((1,), (4,), (9,))], device=device)
    assert_matches(fast, model, torch.randn(7, device=device))


def test_an_exports_own_range_is_kept_or_narrowed(device):
    model, x = mlp(device), torch.randn(4, 16, device=device)
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    large = torch.randn(100, 16, device=device)
    assert_matches(cupola.compile(program, inputs=[x]), model, large)
    narrow = cupola.compile(program, inputs=[ranged((2, 16), (4, 16), (8, 16))])
    assert_matches(narrow, model, large[:8])
    with pytest.raises(cupola.InvalidArgumentError, match="2 to 8"):
        narrow(large)


def test_profiles_give_one_range_and_are_kept_in_the_file(device, tmp_path):
    model = mlp(device)
    profiles = [{"min_shape": (1, 16), "opt_shape": (1, 16), "max_shape": (4, 16)}, ((8, 16), (77, 16), (90, 16))]
    cupola.save(cupola.compile(model, inputs=[cupola.Input(profiles=profiles)]), tmp_path / "mlp.cupola")
    fast = cupola.load(tmp_path / "mlp.cupola", device)
    (size,) = fast.inspect()["sizes"]
    assert (size["min"], size["opt"], size["max"], size["profiles"]) == (1, 1, 90, [1, 77])
    for batch in (1, 6, 77, 90):
        assert_matches(fast, model, torch.randn(batch, 16, device=device))
    with pytest.raises(cupola.InvalidArgumentError, match="needs a min_shape"):
        cupola.Input(profiles=[{"min_shape": (1, 16)}])


@pytest.mark.gpu
def test_each_size_has_its_own_tactics_and_a_file_keeps_them(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(256, 768), torch.nn.GELU()).eval().half().cuda()
    fast = cupola.compile(model, inputs=[ranged((1, 256), (128, 256), (16384, 256))])
    cupola.save(fast, tmp_path / "wide.cupola")
    loaded = cupola.load(tmp_path / "wide.cupola")
    tactics = [[group.get("tactics_by_size") for group in module.inspect()["groups"]] for module in (fast, loaded)]
    assert tactics[0] == tactics[1]
    assert len({entry["tactic"] for entry in tactics[0][0]}) > 1
    for rows in (1, 5, 63, 129, 1000, 4097, 16384):
        assert_matches(loaded, model, torch.randn(rows, 256, device="cuda").half())


def test_bert_takes_any_batch_and_length(device):
    model = zoo.CASES["bert-small"].model(device, torch.float32)
    spec = ranged((1, 2), (2, 24), (4, 70), dtype=torch.int64, tensor_domain=(0, 500))
    fast = cupola.compile(model, inputs=[spec])
    for shape in ((1, 70), (3, 5), (4, 33)):
        assert_matches(fast, model, spec.example_tensor(shape, device))


@pytest.mark.parametrize(("name", "low", "high"), [("resnet-small", 32, 90), ("vit-small", 48, 48)])
def test_pytorchs_choice_of_kernels_does_not_narrow_a_range(device, name, low, high):
    model = zoo.CASES[name].model(device, torch.float32)
    fast = cupola.compile(
        model,
        inputs=[ranged((1, 3, low, low), (2, 3, 48, 48), (5, 3, high, high))],
        check=False,
        require_full_compilation=True,
    )
    for shape in ((1, 3, low, low), (1, 3, high, low), (5, 3, min(low + 2, high), high)):
        assert_matches(fast, model, torch.randn(shape, device=device))


@pytest.mark.parametrize(
    "function",
    [
        lambda rows, table: torch.cat([table[rows - 7], table]).relu(),
        lambda rows, table: torch.nn.functional.pad(table[rows - 7], (0, 0, 1, 2), value=3.0),
        lambda rows, table: torch.cat([table[(rows - 7)[rows > 100]], table]).relu(),
    ],
    ids=["cat", "pad", "cat of a mask"],
)
def test_an_empty_part_is_never_read(device, function):
    # Whatever lies in place of a missing index is out of range, so reading it would raise.
    model, table = module_of(function), torch.randn(3, 8, device=device)
    rows = torch.tensor([7, 9, 8], device=device)
    program = torch.export.export(model, (rows, table), dynamic_shapes=[{0: torch.export.Dim("n", max=9)}, None])
    fast = cupola.compile(program, inputs=[rows, table], require_full_compilation=True)
    for length in (3, 0, 1):
        assert_matches(fast, model, rows[:length], table)


def test_indexing_an_empty_axis_raises_without_reading_it():
    model, rows = module_of(lambda x, rows: x[rows]), torch.tensor([0, 1])
    x = torch.ones(2, 1 << 22)
    program = torch.export.export(model, (x, rows), dynamic_shapes=[{0: torch.export.Dim("n", max=3)}, None])
    fast = cupola.compile(program, inputs=[x, rows], check=False, require_full_compilation=True)
    with pytest.raises(cupola.IndexOutOfRangeError):
        fast(x[:0], rows)
    assert_matches(fast, model, x, rows)


def takes_anything(x, *rest, bias=0, **others):
    y = x + bias + rest[0] * rest[1] if rest else x + bias
    if others.get("flag") and others["extra"].shape[0] > 3:
        y = y + others["extra"].sum()
    return y * others.get("factor", 1)


@pytest.mark.parametrize(
    "call",
    [
        lambda a, b: ((a, a, 2), {}),
        lambda a, b: ((a,), {"factor": 3}),
        lambda a, b: ((), {"extra": b, "flag": True, "bias": a, "x": a, "unused": [b, None]}),
        lambda a, b: ((a, 2.5, a), {"flag": True, "extra": b, "others": 1}),
    ],
    ids=["args", "flag", "keywords", "both"],
)
def test_arguments_that_forward_does_not_name(device, call, tmp_path):
    model = module_of(takes_anything)
    args, kwargs = call(ranged((1, 4), (2, 4), (6, 4), shared_dims={0: "rows"}), ranged((1,), (5,), (9,)))
    fast = cupola.compile(model, arg_inputs=args, kwarg_inputs=kwargs, device=device, require_full_compilation=True)
    cupola.save(fast, tmp_path / "a.pt2")
    for module in (fast, cupola.load(tmp_path / "a.pt2", device)):
        for rows, count in ((1, 9), (6, 2)):
            args, kwargs = call(torch.randn(rows, 4, device=device), torch.randn(count, device=device))
            assert_matches(module, model, *args, **kwargs)
