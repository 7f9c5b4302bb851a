"""Converters and plugins that are written in Python."""

import concurrent.futures
import itertools

import pytest
import torch
from torch import Tensor, nn

import cupola
from binaries import export
from cupola.accuracy import assert_matches
from small_models import compiled, module_of

ROWS = cupola.Input(min_shape=(0, 8), opt_shape=(3, 8), max_shape=(9, 8))
NUMBERS = itertools.count()


def operator(function, mutates=()):
    """A new custom operator, whose fake kernel is the function itself."""
    made = torch.library.custom_op(f"extended::op{next(NUMBERS)}", function, mutates_args=mutates)
    made.register_fake(function)
    return made


def filling(function):
    """A kernel that computes this function."""

    def kernel(*args, out, **kwargs):
        results = function(*args, **kwargs)
        for place, result in zip(*(torch.utils._pytree.tree_leaves(x) for x in (out, results)), strict=True):
            place.copy_(result)

    return kernel


def plugin(function, **options):
    made = operator(function)
    cupola.register_plugin(made, **{"cpu": filling(function), "cuda": filling(function), **options})
    return made


def converter(function):
    made = operator(function)
    cupola.register_converter(made, function)
    return made


def gated(x: Tensor, scale: float = 2.0) -> Tensor:
    return x * torch.sigmoid(x * scale)


def whole(function, *inputs, device="cpu", **settings):
    model = module_of(function)
    return model, cupola.compile(model, inputs=list(inputs), device=device, require_full_compilation=True, **settings)


def test_a_converter_fuses_with_its_neighbours(device):
    op, linear = converter(gated), nn.Linear(8, 8).to(device)
    model, fast = whole(lambda x: op(linear(x)) + 1, ROWS, device=device)
    assert len(fast.inspect()["groups"]) == 1
    assert_matches(fast, model, torch.randn(5, 8, device=device))


@pytest.mark.parametrize("extend", [converter, plugin])
def test_every_kind_of_argument_and_result_survives_a_file(extend, device, tmp_path):
    def everything(
        xs: list[Tensor],
        bias: Tensor | None,
        rows: int,
        weights: list[float],
        mode: str = "sum",
        limit: float | None = 0.5,
        dtype: torch.dtype = torch.float64,
        *,
        flip: bool = False,
    ) -> tuple[Tensor, Tensor, Tensor]:
        y = torch.cat([x * weight for x, weight in zip(xs, weights, strict=True)])
        y = y if bias is None else y + bias
        y = y if limit is None else y.clamp(max=limit)
        total = y.sum(0) if mode == "sum" else y.square().sum()
        return (y.flip(0) if flip else y).to(dtype), total, torch.arange(rows, device=y.device)

    op, bias = extend(everything), torch.randn(8, device=device)

    def forward(x):
        first = op([x, x.flip(1)], bias, x.shape[0] * 2 + 1, [1.0, -2.0])
        return first, op([x[:, ::2]], None, 3, [0.1], "squares", None, torch.float32, flip=True)[:2]

    model, fast = whole(forward, ROWS, device=device)
    cupola.save(fast, tmp_path / "model.cupola")
    loaded = cupola.load(tmp_path / "model.cupola", device=device)
    for rows in (0, 1, 7, 7, 7):
        x = torch.randn(rows, 8, device=device)
        torch.testing.assert_close(loaded(x), model(x))


@pytest.mark.parametrize("extend", [converter, plugin])
@pytest.mark.parametrize("front_end", ["pt2", "torch.compile"])
def test_every_front_end_sees_an_extension(extend, front_end, tmp_path):
    calls = []

    def eager(x: Tensor) -> Tensor:
        calls.append(type(x))
        return gated(x)

    op = operator(eager)
    cupola.register_converter(op, gated) if extend is converter else cupola.register_plugin(op, cpu=filling(gated))
    model, x = module_of(lambda x: op(x + 1).cos()), torch.randn(3, 8)
    settings = {"require_full_compilation": True, "min_block_size": 1}
    if front_end == "pt2":
        fast = cupola.compile(torch.export.load(export(tmp_path / "model.pt2", model, x)), **settings)
    else:
        fast = torch.compile(model, backend=cupola.dynamo.backend, options=settings)
    assert_matches(fast, model, x)
    calls.clear()
    fast(x)
    assert not calls


@pytest.mark.parametrize("extend", [converter, plugin])
def test_the_partitioner_keeps_an_extension_in_an_engine(extend, capfd):
    known, unknown = extend(gated), operator(gated)
    model, x = module_of(lambda x: known(unknown(known(x) + 1)).cos()), torch.randn(5, 8)
    assert_matches(cupola.compile(model, inputs=[ROWS], min_block_size=1, device="cpu"), model, x)
    warning = capfd.readouterr().err
    assert f"{unknown._name}." in warning and f"{known._name}." not in warning


def test_autocast_leaves_a_plugin_its_types():
    seen = set()

    def kernel(x, scale, out):
        seen.update((x.dtype, out.dtype))
        out.copy_(gated(x, scale))

    op, linear, x = plugin(gated, cpu=kernel), nn.Linear(8, 8), torch.randn(3, 8)
    model = module_of(lambda x: linear(op(linear(x))))
    fast = cupola.compile(model, inputs=[x], enable_autocast=True, autocast_low_precision_type=torch.float16)
    torch.testing.assert_close(fast(x), model(x), atol=5e-3, rtol=5e-3)
    assert seen == {torch.float32}


def test_a_converter_may_write_to_a_view_and_call_a_plugin():
    def update(x: Tensor) -> None:
        x.copy_(gated(x))

    op, inner = operator(update, ["x"]), plugin(gated)

    @cupola.register_converter(op)
    def _(x):
        x.copy_(inner(x))

    def forward(x):
        op(x[:, 2:5])
        return x + 1

    x = torch.randn(3, 8)
    fast, ours, theirs = compiled(forward, x), x.clone(), x.clone()
    torch.testing.assert_close((fast(ours), ours), (forward(theirs), theirs))


def test_a_result_is_never_a_view_of_an_argument():
    def copy(x: Tensor) -> Tensor:
        return x.clone()

    op, x = operator(copy), torch.zeros(4)
    cupola.register_converter(op, lambda x: x)
    assert compiled(lambda x: op(x).add_(1) + x, x)(x).tolist() == [1] * 4


def test_a_converter_is_traced_again_for_each_compile():
    op, table, x = operator(gated), torch.ones(4), torch.ones(4)
    cupola.register_converter(op, lambda x, scale: x * table)
    for value in (2, 3):
        table.fill_(value)
        assert cupola.compile(module_of(lambda x: op(x)), inputs=[x], check=False)(x).tolist() == [value] * 4


def test_a_converter_s_branch_on_a_size_is_guarded():
    def by_size(x: Tensor) -> Tensor:
        return x + 1 if x.shape[0] % 2 else x - 1

    op = operator(by_size)
    op.register_fake(torch.empty_like)
    cupola.register_converter(op, by_size)
    model, odd = module_of(lambda x: op(x)), cupola.Input(min_shape=(1, 8), opt_shape=(3, 8), max_shape=(9, 8))
    fast = cupola.compile(model, inputs=[odd], device="cpu", check=False)
    assert fast(torch.zeros(5, 8)).unique().tolist() == [1]
    with pytest.raises(cupola.InvalidArgumentError, match="in a converter"):
        fast(torch.zeros(4, 8))


def test_a_wrong_extension_fails_the_accuracy_check():
    op = plugin(gated, cpu=filling(lambda x, scale: x))
    with pytest.raises(cupola.AccuracyError):
        compiled(lambda x: op(x), torch.randn(3, 8))


def test_a_converter_s_exception_is_an_error_unless_it_declines(capfd):
    op, x = operator(gated), torch.randn(3, 8)
    model = module_of(lambda x: op(x).cos())

    def raising(error):
        def convert(x, scale):
            raise error

        return convert

    cupola.register_converter(op, raising(KeyError("oops")))
    with pytest.raises(cupola.InvalidArgumentError, match=r"(?s)converter for extended::op\d+ .*oops.*in convert"):
        cupola.compile(model, inputs=[x])
    cupola.register_converter(op, raising(NotImplementedError("only on Tuesdays")))
    assert_matches(cupola.compile(model, inputs=[x], min_block_size=1), model, x)
    assert "only on Tuesdays" in capfd.readouterr().err


def test_a_plugin_runs_once_for_each_call_and_never_while_compiling(device):
    runs = []

    def pair(x: Tensor) -> tuple[Tensor, Tensor]:
        return x + 1, x - 1

    def kernel(x, out):
        runs.append(x.device.type)
        filling(pair)(x, out=out)

    op, linear = plugin(pair, cpu=kernel, cuda=kernel), nn.Linear(64, 64).to(device)
    model = module_of(lambda x: torch.mul(*op(linear(x))) + op(linear.bias)[1] + op(linear.bias)[0])
    fast = cupola.compile(model, inputs=[torch.randn(8, 64, device=device)], check=False)
    assert not runs
    for _ in range(4):
        x = torch.randn(8, 64, device=device)
        torch.testing.assert_close(fast(x), model(x), atol=1e-4, rtol=1e-4)
    assert runs == [device] * 12


def test_threads_get_workspaces_of_their_own(device):
    def kernel(x, scale, *, out, workspace):
        assert workspace.numel() == x.numel() * 4
        torch.mul(x, torch.sigmoid(x * scale, out=workspace.view(torch.float32).view_as(x)), out=out)

    op = plugin(gated, cpu=kernel, cuda=kernel, workspace=lambda x, scale: x.numel() * 4)
    model, fast = whole(lambda x: op(x) + x, ROWS, device=device)
    inputs = [torch.randn(1 + i % 3, 8, device=device) for i in range(24)]
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        torch.testing.assert_close(list(pool.map(fast, inputs)), list(map(model, inputs)))


def test_an_engine_file_needs_its_plugin_but_no_converter(tmp_path):
    plugged, converted, path = plugin(gated), converter(gated), tmp_path / "model.cupola"
    x = torch.randn(3, 8)
    model, fast = whole(lambda x: plugged(converted(x)), x)
    cupola.save(fast, path)
    cupola.unregister(converted)
    cupola.unregister(plugged)
    assert_matches(fast, model, x)
    with pytest.raises(cupola.UnavailableError, match=f"needs the plugin '{plugged._qualname}'.*Register it"):
        cupola.load(path, device="cpu")
    cupola.register_plugin(plugged, cpu=filling(gated), version=2)
    with pytest.raises(cupola.UnavailableError, match=r"needs version 0 .* but version 2"):
        cupola.load(path, device="cpu")
    cupola.register_plugin(plugged, cuda=filling(gated))
    with pytest.raises(cupola.UnsupportedError, match="has no CPU kernel"):
        cupola.load(path, device="cpu")
    cupola.register_plugin(plugged._qualname, cpu=filling(gated))
    assert_matches(cupola.load(path, device="cpu"), model, x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cpu": lambda x, scale, out: 1 / 0}, r"CPU kernel of extended::op\d+ failed: ZeroDivisionError"),
        ({"cpu": lambda x, scale, out: gated(x)}, "must write its results into `out`"),
        ({"cpu": lambda x, scale, out: out.copy_(x.neg_())}, "wrote to an argument"),
        ({"cpu": lambda x, scale, out: out.resize_(1)}, "resized `out`"),
        ({"workspace": lambda x, scale: -1}, "must return a count of bytes"),
        ({"outputs": lambda x, scale: None}, "describes no tensor"),
        ({"outputs": lambda x, scale: (x, x)}, "does not give the tensors"),
    ],
)
def test_a_broken_plugin_is_named(options, message):
    op = plugin(gated, **options)
    with pytest.raises(cupola.InvalidArgumentError, match=message):
        compiled(lambda x: op(x + 1), torch.randn(3, 8))


def test_a_kernel_that_fails_leaves_the_inputs_as_they_were():
    op = plugin(gated, cpu=lambda x, scale, out: 1 / 0)
    model = module_of(lambda total, index, x: op(total.index_add_(0, index, x)))
    inputs = [torch.zeros(8), torch.tensor([2]), torch.ones(1)]
    fast = cupola.compile(model, inputs=inputs, check=False)
    with pytest.raises(cupola.InvalidArgumentError, match="ZeroDivisionError"):
        fast(*inputs)
    assert not inputs[0].any()


def test_a_plugin_never_runs_in_a_branch_that_is_not_taken():
    op = plugin(gated)
    with pytest.raises(cupola.UnsupportedError, match="branch that is not taken"):
        compiled(lambda x: torch.cond(x.sum() > 0, lambda x: op(x), torch.neg, (x,)), torch.randn(3, 8))


def test_a_wrong_registration_is_refused():
    def update(x: Tensor) -> None:
        x.neg_()

    for register, message in [
        (lambda: cupola.register_converter("absent::op", gated), "import what defines it"),
        (lambda: cupola.register_converter(gated), "expected an operator"),
        (lambda: cupola.register_converter(torch.ops.aten.gelu.default, gated), "already has aten::gelu"),
        (lambda: cupola.register_converter(torch.ops.aten.add, gated), "one of the overloads"),
        (lambda: cupola.register_converter(operator(gated), 3), "must be a function"),
        (lambda: cupola.register_plugin(operator(gated)), "needs a `cpu` or a `cuda` kernel"),
        (lambda: cupola.register_plugin(operator(update, ["x"]), cpu=update), "writes to an argument"),
        (lambda: cupola.unregister(operator(gated)), "nothing is registered"),
    ]:
        with pytest.raises(cupola.InvalidArgumentError, match=message):
            register()


def assert_serves_changing_pointers(op):
    """The plugin reads the caller's memory, and also lies between our kernels, which overlap their launches."""
    linear = nn.Linear(256, 256).cuda()
    sizes = cupola.Input(min_shape=(1, 256), opt_shape=(64, 256), max_shape=(512, 256))
    model, fast = whole(lambda x: op(linear(op(linear(op(x))))), sizes, device="cuda", optimization_level=0)
    inputs = [torch.randn(rows, 256, device="cuda") for rows in [64] * 6 + [500, 1] * 4]
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        on_side = list(map(fast, inputs))
    results = list(map(fast, inputs))
    graph, held = torch.cuda.CUDAGraph(), torch.zeros_like(inputs[0])
    with torch.cuda.graph(graph):
        replayed = fast(held)
    held.copy_(inputs[0])
    graph.replay()
    torch.cuda.synchronize()
    expected = list(map(model, inputs))
    torch.testing.assert_close([on_side, results, replayed], [expected, expected, expected[0]], atol=1e-4, rtol=1e-4)
    return fast, inputs[0]


@pytest.mark.gpu
def test_a_cuda_kernel_that_allocates_runs_between_graphs(capfd):
    assert_serves_changing_pointers(plugin(gated))
    assert "without a CUDA graph" not in capfd.readouterr().err


def test_an_allocation_is_caught_while_a_kernel_is_recorded():
    x, out = torch.ones(2, 2), torch.empty(4)
    with cupola._kernels.NoAllocations():
        torch.neg(x.view(4), out=out)
        with pytest.raises(ValueError, match=r"aten\.neg\.default allocates"):
            torch.neg(x)


@pytest.mark.gpu
def test_a_kernel_that_is_wrongly_called_capturable_runs_without_a_graph(capfd):
    op = plugin(gated, capturable=True)
    model, fast = whole(lambda x: op(x + 1) + 1, ROWS, device="cuda")
    for _ in range(4):
        assert_matches(fast, model, torch.randn(3, 8, device="cuda"))
    assert "allocates a tensor" in capfd.readouterr().err


@pytest.mark.gpu
def test_a_capturable_kernel_is_replayed_without_python(capfd):
    cupy = pytest.importorskip("cupy")
    source = """extern "C" __global__ void gated(const float* x, float* y, float scale, int count) {
      const int i = blockIdx.x * blockDim.x + threadIdx.x;
      if (i < count) y[i] = x[i] / (1 + expf(-x[i] * scale));
    }"""
    function, launches = cupy.RawKernel(source, "gated"), []

    def launch(x, scale, out):
        launches.append(x.shape)
        arguments = (cupy.uint64(x.data_ptr()), cupy.uint64(out.data_ptr()), cupy.float32(scale), cupy.int32(x.numel()))
        with cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream):
            function(((x.numel() + 127) // 128,), (128,), arguments)

    fast, x = assert_serves_changing_pointers(plugin(gated, cuda=launch, capturable=True))
    for _ in range(3):
        launches.clear()
        fast(x.clone())
    assert not launches
    assert "without a CUDA graph" not in capfd.readouterr().err
