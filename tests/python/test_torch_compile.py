"""The backend for torch.compile."""

import copy
import functools
import importlib.metadata

import pytest
import torch
from torch import nn

import cupola
from bench.weights import randomise
from cupola import _fallback
from cupola.accuracy import assert_matches
from small_models import convnet, mlp, module_of
from test_fallback import block, foreign, sandwich


@pytest.fixture(autouse=True)
def built(monkeypatch):
    """What the backend has built so far."""
    torch._dynamo.reset()
    results, build = [], _fallback.build

    def record(*args, **kwargs):
        results.append(build(*args, **kwargs))
        return results[-1]

    monkeypatch.setattr(_fallback, "build", record)
    with torch.no_grad():
        yield results


def with_backend(model, dynamic=None, **options):
    return torch.compile(model, backend=cupola.dynamo.backend, dynamic=dynamic, options={"min_block_size": 1} | options)


def test_graph_breaks_and_changing_sizes(device, built):
    first, second = block().to(device), block().to(device)

    def model(x, scale):
        y = first(x)
        torch._dynamo.graph_break()
        return second(y).reshape(x.shape[0] * 2, -1) * scale

    fast = with_backend(model)
    for batch in (2, 3, 9, 4, 30):
        assert_matches(fast, model, torch.randn(batch, 16, device=device), batch + 1)
    # Dynamo's first two graphs are static. The next two serve every other size and scale.
    assert [steps.has_engines for steps in built] == [True] * 4
    assert_matches(fast, model, torch.randn(5, 16, device=device), -3)


@pytest.mark.parametrize(("make", "norm", "shape"), [(mlp, 2, (16,)), (convnet, 1, (3, 8, 8))])
@pytest.mark.parametrize("can_restart", [True, False])
def test_floats_of_a_dynamic_model_are_followed(device, built, capfd, monkeypatch, make, norm, shape, can_restart):
    if not can_restart:
        monkeypatch.setattr(cupola._floats, "fix_settings", lambda *_: None)
    model = make(device)
    fast = with_backend(model, dynamic=True, require_full_compilation=True)
    for batch, eps, count in ((6, 1e-5, 1), (5, 1e-5, 1), (5, 0.5, 2), (4, 1e-5, 2), (7, 0.5, 2)):
        model[norm].eps = eps
        assert_matches(fast, model, torch.randn(batch, *shape, device=device))
        assert len(built) == count
    assert "def forward" not in capfd.readouterr().err


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_one_engine_serves_arithmetic_on_a_float_that_changes(device, built, dtype):
    def model(x, counts, scale):
        y = scale * x + (1 - scale) / 2e5 * x
        y /= scale
        return y, x.sum() * scale, counts - scale

    fast = with_backend(model, require_full_compilation=True)
    x, counts = torch.rand(8, device=device, dtype=dtype) / 100, torch.arange(3, device=device)
    for scale in (*(0.3 * n for n in range(1, 12)), -2.0, 1e3):
        torch.testing.assert_close(fast(x, counts, scale), model(x, counts, scale), rtol=3e-3, atol=1e-6)
    assert fast(x, counts, 1e5)[0].isfinite().all()
    assert len(built) == 3


def test_other_uses_of_a_changing_float_are_honoured(device):
    def model(x, limit):
        y = x.sin().clamp(max=limit) * (1 / limit)
        twice = limit * 2
        torch._dynamo.graph_break()
        return (y.cos() * twice).exp(), twice

    fast, x = with_backend(model), torch.randn(8, device=device)
    for limit in (0.1 * n for n in range(1, 12)):
        torch.testing.assert_close(fast(x, limit), model(x, limit))


def test_a_float_is_not_written_in_place():
    def model(x, scale):
        y = scale
        y *= x
        return y + x * scale

    fast, x = with_backend(model, min_block_size=99), torch.randn(8)
    for scale in (0.5, 1.5, 2.5):
        torch.testing.assert_close(fast(x, scale), model(x, scale))


def test_every_change_to_a_weight_is_honoured(device, built):
    model, x = block().eval().to(device), torch.randn(4, 16, device=device)
    fast = with_backend(model)
    for change in (lambda w: w.mul_(1.5), lambda w: w.data.add_(0.1), lambda w: setattr(w, "data", w.flip(0))):
        assert_matches(fast, model, x)
        change(model[0].weight)
    assert_matches(fast, model, x)
    assert len(built) == 1


def test_immutable_weights_are_folded_and_still_followed(device, built):
    model, x = block().eval().to(device), torch.randn(4, 16, device=device)
    fast = with_backend(model, immutable_weights=True)
    for _ in range(2):
        assert_matches(fast, model, x)
    assert [len(steps.inputs) for steps in built] == [1]
    model.load_state_dict(block().state_dict())
    assert_matches(fast, model, x)
    assert len(built) == 1


CHANGES = [
    lambda w: w.mul_(1.5),
    lambda w: w.data.add_(0.1),
    lambda w: w.data.copy_(w.flip(0)),
    lambda w: setattr(w, "data", w.flip(1)),
    lambda w: torch.from_dlpack(w.detach())[0, 0, 0, 0].fill_(9),
]


def test_convolutions_are_folded_and_follow_every_change(device, built):
    model, other, x = convnet(device), convnet(device), torch.randn(2, 3, 8, 8, device=device)
    fast = with_backend(lambda module, x: module(x))
    for change in CHANGES:
        change(model[0].weight)
        assert_matches(lambda x: fast(model, x), model, x)
    model[1].running_var.data.mul_(2)
    for module in (model, other, model):
        assert_matches(functools.partial(fast, module), module, x)
    assert [len(steps.inputs) for steps in built] == [1]
    # Weights that change at each call become arguments.
    for _ in range(6):
        model[0].bias.data.add_(1)
        assert_matches(lambda x: fast(model, x), model, x)
    assert [len(steps.inputs) for steps in built] == [1, 9]


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "inputs"), [(128, 1), (4, 7)])
def test_a_gpu_folds_matrices_that_meet_many_rows(built, rows, inputs):
    model, x = mlp("cuda"), torch.randn(rows, 16, device="cuda")
    fast = with_backend(model)
    for _ in range(3):
        # The write is still queued when the call begins.
        torch.cuda._sleep(10_000_000)
        model[0].weight.data.neg_()
        torch.testing.assert_close(fast(x), model(x), rtol=0, atol=1e-2)
    assert [len(steps.inputs) for steps in built] == [inputs]


def test_stale_weights_never_write_an_input(device):
    class Accumulator(nn.Conv2d):
        def forward(self, x, total):
            return total.add_(super().forward(x))

    model, x = Accumulator(8, 8, 1).eval().to(device), torch.randn(2, 8, 8, 8, device=device)
    fast, totals = with_backend(model), torch.zeros(2, *x.shape, device=device)
    for _ in range(3):
        torch.testing.assert_close(fast(x, totals[0]), model(x, totals[1]), rtol=0, atol=1e-2)
        model.bias.data.add_(1)


@pytest.mark.gpu
@pytest.mark.parametrize("on_a_side_stream", [False, True])
def test_a_captured_call_reads_the_weights_at_each_replay(capfd, on_a_side_stream):
    model, x = convnet("cuda"), torch.randn(2, 3, 8, 8, device="cuda")
    fast, graph = with_backend(model, check=not on_a_side_stream), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if on_a_side_stream else None):
        for _ in range(3):
            fast(x)
    with torch.cuda.graph(graph):
        result = fast(x)
    model[3].bias.add_(1)
    graph.replay()
    torch.testing.assert_close(result, model(x), rtol=0, atol=1e-2)
    assert ("captures PyTorch's kernels" in capfd.readouterr().err) != on_a_side_stream


def test_each_warm_up_builds_what_its_capture_needs(monkeypatch, built, capfd):
    """On the CPU, with PyTorch's answers about the stream replaced."""
    following, capturing = cupola._torch_compile._Following, [False]
    construct = following.__init__
    monkeypatch.setattr(following, "__init__", lambda self, *args: construct(self, *args[:2], torch.device("cuda:0")))
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 1, raising=False)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capturing[0])
    conv, x = nn.Conv2d(3, 8, 3), torch.randn(2, 3, 8, 8)

    def model(x, factor):
        return (conv(x).relu() * factor).sigmoid() + 1

    fast = with_backend(model)
    for factor in (0.5, 0.6, 0.7):
        capturing[0] = False
        for _ in range(3):
            fast(x, factor)
        capturing[0], before = True, len(built)
        torch.testing.assert_close(fast(x, factor), model(x, factor))
        assert len(built) == before
    assert "captures PyTorch's kernels" not in capfd.readouterr().err


def test_a_graph_that_pytorch_runs_takes_no_room_for_folded_weights(monkeypatch):
    monkeypatch.setattr(cupola._folded, "_ENTRIES", type(cupola._folded._ENTRIES)())
    fast = with_backend(convnet("cpu"), min_block_size=100)
    fast(torch.randn(2, 3, 8, 8))
    assert [entry.copies for entry in cupola._folded._ENTRIES.values()] == [0]


@pytest.mark.gpu
def test_all_graphs_share_the_room_for_folded_weights(monkeypatch, built):
    first, second = (nn.Linear(2048, size, device="cuda") for size in (2048, 2040))
    monkeypatch.setattr(cupola._folded, "_ENTRIES", type(cupola._folded._ENTRIES)())
    monkeypatch.setattr(cupola._folded, "_MOST_BYTES", 24 << 20)

    def model(x):
        y = first(x)
        torch._dynamo.graph_break()
        return second(y)

    assert_matches(with_backend(model), model, torch.randn(64, 2048, device="cuda"))
    assert [len(steps.inputs) for steps in built] == [1, 3]


def test_a_graph_that_pytorch_runs_is_hashed_only_once(device, monkeypatch):
    model, x = convnet(device), torch.randn(2, 3, 8, 8, device=device)
    fast = with_backend(model, min_block_size=100)
    fast(x)
    monkeypatch.delattr(cupola._native, "digest")
    model[3].bias.data.add_(1)
    torch.testing.assert_close(fast(x), model(x))


@pytest.mark.parametrize("length", [1, 15, 40, 8200, 600_001])
def test_a_digest_sees_every_byte_of_a_tensor_and_no_other(device, length):
    memory = torch.randint(256, (length + 64,), dtype=torch.uint8, device=device)
    for start in (16, 21):
        tensors = [memory[:0], memory[start : start + length]]
        before = cupola._native.digest(tensors)
        for at in {-1, length, *(n % length for n in (0, 10, 11, length // 2, -17, -1))}:
            memory[start + at] ^= 128
            assert (cupola._native.digest(tensors) != before) == (0 <= at < length)
            memory[start + at] ^= 128


def test_weights_that_a_graph_writes_or_returns_are_not_folded():
    class Writer(nn.Conv1d):
        def forward(self, x):
            self.bias.add_(1)
            return super().forward(x), self.weight[0]

    class Returner(nn.Conv1d):
        def forward(self, x):
            return super().forward(x), self.bias[:1]

    for kind in (Writer, Returner):
        ours, x = kind(2, 2, 1).eval(), torch.randn(1, 2, 4)
        theirs, fast = copy.deepcopy(ours), with_backend(ours)
        for _ in range(2):
            results = fast(x), theirs(x)
            torch.testing.assert_close(*results)
            for _, view in results:
                view.mul_(2)
    layer = nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2))
    theirs = copy.deepcopy(layer)
    torch.testing.assert_close((with_backend(layer)(x), layer.state_dict()), (theirs(x), theirs.state_dict()))


@pytest.mark.parametrize("name", ["cupola", "tensorrt", "torch_tensorrt"])
def test_the_backend_is_found_by_name(name, built):
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name=name):
        pytest.skip("the package is not installed")
    model, x = block().eval(), torch.randn(4, 16)
    fast = cupola.compile(model, "torch_compile") if name == "cupola" else torch.compile(model, backend=name)
    assert_matches(fast, model, x)
    assert built[0].has_engines


def test_fallback_and_options_inside_a_graph(device, capfd):
    model, x = sandwich(device), torch.randn(4, 16, device=device)
    assert_matches(with_backend(model, torch_executed_modules=["2.1"]), model, x)
    warnings = capfd.readouterr().err
    assert "foreign.default in module '1.0'" in warnings
    assert "aten.gelu.default in module '2.1': torch_executed_modules" in warnings
    with pytest.raises(cupola.UnsupportedError, match="foreign"):
        with_backend(model, require_full_compilation=True)(x)
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="did you mean 'min_block_size'"):
        with_backend(model, min_blok_size=2)(x)


def test_views_and_layouts_survive_a_graph_break(device):
    def model(x):
        y = x.t() * 2
        row, own_row = y[1], x[0]
        torch._dynamo.graph_break()
        row.add_(y[0])
        own_row.mul_(y[:, 1])
        return foreign(y.t().view(-1)) + 1

    ours = torch.randn(4, 6, device=device)
    theirs = ours.clone()
    torch.testing.assert_close((with_backend(model)(ours), ours), (model(theirs), theirs))


def test_arguments_that_share_memory(device):
    def model(a, b):
        a.add_(1)
        return a * b

    fast = with_backend(model)
    fast(torch.ones(4, device=device), torch.ones(4, device=device))
    ours, theirs = (torch.arange(5.0, device=device) for _ in range(2))
    assert torch.equal(fast(ours[:4], ours[1:]), model(theirs[:4], theirs[1:]))


def test_backward_is_refused():
    with torch.enable_grad():
        x = torch.randn(3, requires_grad=True)
        loss = (with_backend(module_of(lambda x: x.sin() * 2))(x) + x).sum()
        with pytest.raises(cupola.UnsupportedError, match="inference only"):
            loss.backward()


@pytest.mark.slow
def test_a_detector_matches_eager(device, built, monkeypatch):
    from torchvision.models import detection

    backbone = nn.Sequential(
        *(layer for n in (3, 16, 16) for layer in (nn.Conv2d(n, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU()))
    )
    backbone.out_channels = 16
    model = detection.FasterRCNN(
        backbone,
        min_size=64,
        max_size=96,
        rpn_anchor_generator=detection.anchor_utils.AnchorGenerator(((16, 32),), ((0.5, 1.0),)),
        rpn_post_nms_top_n_test=20,
        box_head=detection.faster_rcnn.TwoMLPHead(16 * 49, 32),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(32, 4),
    )
    model = randomise(model, [torch.rand(2, 3, 64, 80)]).to(device)
    # Which boxes survive turns on small differences.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    fast = torch.compile(model, backend=cupola.dynamo.backend)
    for _ in range(2):
        images = [torch.rand(3, 64, 80, device=device)]
        expected = model(images)
        assert len(expected[0]["boxes"]) > 5
        torch.testing.assert_close(fast(images), expected, atol=1e-3, rtol=1e-4)
    assert any(steps.has_engines for steps in built)
