"""Calling a compiled module: wrong inputs, layouts, ownership, threads, streams and CUDA graphs."""

import concurrent.futures
import gc

import pytest
import torch
from torch import nn

import cupola
from cupola.accuracy import assert_matches
from small_models import compiled, convnet, mlp


def test_a_wrong_input_is_named_and_the_next_call_works(device):
    def function(image, scale):
        return image * scale

    x = torch.randn(2, 3, device=device)
    fast = compiled(function, x, x)
    wrong = [
        (x[:1], r"\[2, 3\], got \[1, 3\]"),
        (x[0], r"\[2, 3\], got \[3\]"),
        (x.double(), "float32, got float64"),
        (x.to(torch.complex64), "float32"),
        (x.to("meta"), "expected"),
        (x.to_sparse(), "dense"),
        (x.tolist(), "a tensor, got list"),
        (None, "a tensor, got NoneType"),
    ]
    if device == "cuda":
        wrong.append((x.cpu(), "cuda:0, got cpu"))
    for value, message in wrong:
        with pytest.raises(cupola.InvalidArgumentError, match=f"'scale'.*{message}"):
            fast(x, value)
        assert torch.equal(fast(x, x), x * x)


@pytest.mark.parametrize("example_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_every_layout_gives_the_same_values(device, example_format, dtype):
    model = convnet(device).to(dtype)
    x = torch.randn(1, 3, 12, 12, device=device, dtype=dtype).repeat(2, 1, 1, 1)
    fast = cupola.compile(model, inputs=[x.contiguous(memory_format=example_format)])
    assert_matches(fast, model, x)
    layouts = {
        "channels last": x.contiguous(memory_format=torch.channels_last),
        "permuted": x.permute(3, 1, 0, 2).contiguous().permute(2, 1, 3, 0),
        "stepped": x.repeat_interleave(2, 3)[..., ::2],
        "expanded": x[:1].expand_as(x),
        "offset": torch.cat([x + 1, x])[2:],
        "misaligned": torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x),
        "lazily negated": torch._neg_view(-x),
        "parameter": torch.nn.Parameter(x),
    }
    for name, value in layouts.items():
        assert torch.equal(value, x), name
        assert torch.equal(fast(value), fast(x)), name


@pytest.mark.parametrize("offset", [2, 4])
def test_weights_may_lie_where_a_file_has_them(offset):
    model, x = nn.Linear(70, 9).eval(), torch.randn(2, 70)
    for weight in model.parameters():
        mapped = torch.frombuffer(bytearray(offset) + weight.detach().numpy().tobytes(), dtype=x.dtype, offset=offset)
        weight.data = mapped.view_as(weight)
    assert_matches(cupola.compile(model, inputs=[x]), model, x)
    assert_matches(compiled(lambda w: w.exp(), model.weight.data), torch.exp, model.weight.data)
    fast = torch.compile(model, backend="cupola", options={"require_full_compilation": True})
    for _ in range(2):
        with torch.no_grad():
            assert_matches(fast, model, x)
        model.weight.data.mul_(2)


def test_outputs_belong_to_the_caller(device):
    x = torch.zeros(4, device=device)
    fast = compiled(lambda x: x + 1, x)
    results = [x]
    for _ in range(10):
        results.append(fast(results[-1]))
    del fast
    gc.collect()
    assert [y[0].item() for y in results] == list(range(11))
    assert results[-1].resize_(1000)[:4].eq(10).all()


def test_outputs_are_inference_tensors_only_in_inference_mode(device):
    x = torch.zeros(4, device=device)
    fast = compiled(lambda x: x + 1, x)
    for mode in (True, True, False, False, True):
        with torch.inference_mode(mode):
            assert fast(x).is_inference() == mode


def test_a_write_reaches_the_callers_tensor(device):
    fast = compiled(lambda x: x.mul_(2).sum(), torch.ones(3, device=device))
    whole = torch.ones(6, device=device)
    assert fast(whole[::2]).item() == 6
    assert whole.tolist() == [2, 1] * 3
    assert whole._version == 1


def test_a_bad_index_is_an_error_and_the_next_call_works(device):
    model, ids = torch.nn.Embedding(5, 4).to(device).eval(), torch.tensor([1, 4], device=device)
    fast = cupola.compile(model, inputs=[ids])
    with pytest.raises(cupola.IndexOutOfRangeError):
        fast(ids + 1)
        fast.synchronize()
    assert_matches(fast, model, ids)


def test_threads_share_one_module(device):
    inputs = torch.randn(4, 64, 16, device=device)
    fast = cupola.compile(mlp(device), inputs=[inputs[0]])
    expected = [fast(x) for x in inputs]
    fast.synchronize()

    def work(index):
        # Two threads share the default stream, and two have their own.
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" and index % 2 else None):
            results = [fast(inputs[index]) for _ in range(200)]
            return all(torch.equal(result, expected[index]) for result in results)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


@pytest.mark.gpu
def test_work_is_ordered_on_the_callers_stream():
    x = torch.randn(64, 16, device="cuda")
    fast = cupola.compile(mlp("cuda"), inputs=[x])
    expected, late = fast(x), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        result = fast(late.copy_(x)).clone()
    meanwhile = fast(x)
    torch.cuda.synchronize()
    assert torch.equal(result, expected)
    assert torch.equal(meanwhile, expected)


@pytest.mark.gpu
def test_a_call_can_be_captured_in_the_callers_graph():
    x = torch.randn(2, 3, 12, 12, device="cuda").half()
    fast = cupola.compile(convnet("cuda").half(), inputs=[x])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = fast(x) * 2
    for _ in range(3):
        expected = fast(x.normal_()) * 2
        graph.replay()
        assert torch.equal(captured, expected)


@pytest.mark.gpu
def test_compiling_does_not_disturb_another_thread():
    model, x = mlp("cuda"), torch.randn(64, 16, device="cuda")
    program = cupola.dynamo.trace(model, [x])
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        future = pool.submit(lambda: cupola.compile(program, check=False)(x))
        while not future.done():
            assert torch.ones(1 << 20, device="cuda").sum().item() == 1 << 20
            torch.cuda.empty_cache()
    assert_matches(lambda _: future.result(), model, x)
