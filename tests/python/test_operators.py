"""Each family of operators against eager. A family's cases share one engine, which keeps the suite quick."""

import pytest
import torch
import torch.nn.functional as F

import cupola
from cupola import _recurrent, accuracy
from operator_cases import BATCHED, FAMILIES, make_inputs, words


def evaluate(case, tensors):
    with torch.device(tensors["x"].device):
        result = eval(case, {"torch": torch, "F": F}, tensors)
    return list(result) if isinstance(result, tuple) else result


class Cases(torch.nn.Module):
    def __init__(self, cases):
        super().__init__()
        self.cases = cases

    def forward(self, tensors):
        return [evaluate(case, tensors) for case in self.cases]


def assert_all_match(fast, cases, tensors):
    problems = []
    for case, result in zip(cases, fast(tensors), strict=True):
        # Only the tensors that it uses, since the least precise of them sets the bound.
        used = {name: tensors[name] for name in ("x", *compile(case, "", "eval").co_names) if name in tensors}
        report = accuracy.compare(result, accuracy.baseline(evaluate, (case, used)))
        if not report.ok:
            problems.append(f"{case}: {report.problem}")
    assert not problems, "\n".join(problems)


@pytest.fixture(autouse=True)
def _without_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_as_exported(device, family, dtype):
    tensors = make_inputs(dtype, device)
    fast = cupola.compile(Cases(FAMILIES[family]).eval(), inputs=[tensors], check=False, require_full_compilation=True)
    assert_all_match(fast, FAMILIES[family], tensors)


@pytest.mark.parametrize("family", FAMILIES)
def test_as_core_aten(device, family):
    tensors = make_inputs(torch.float32, device)
    program = torch.export.export(Cases(FAMILIES[family]), (tensors,)).run_decompositions()
    assert_all_match(
        cupola.compile(program, inputs=[tensors], check=False, require_full_compilation=True), FAMILIES[family], tensors
    )


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "static"])
def test_with_a_dynamic_size(device, family):
    tensors = make_inputs(torch.float32, device, batch=5)
    batch = torch.export.Dim("batch", min=3, max=9)
    shapes = {name: {0: batch} if name in BATCHED else None for name in tensors}
    with _recurrent.whole_layers():  # PyTorch alone cannot export a GRU cell on a GPU at dynamic sizes
        program = torch.export.export(
            Cases(FAMILIES[family]),
            (tensors,),
            dynamic_shapes=[shapes],
            prefer_deferred_runtime_asserts_over_guards=True,
        )
    fast = cupola.compile(program, inputs=[tensors], check=False, require_full_compilation=True)
    for size in (3, 8):
        assert_all_match(fast, FAMILIES[family], make_inputs(torch.float32, device, size))


def test_windows_with_dynamic_image_sizes(device):
    cases = [
        *words("F.max_pool2d(x, @@)", "3,2,1 (3,2),2,1,ceil_mode=True 2,1,1,2 3,2,1,return_indices=True"),
        *words("F.avg_pool2d(x, @@)", "3,2,1,True 4,3,1,True,False"),
        *words("F.adaptive_avg_pool2d(x, @@)", "1 (3,4) (9,23)"),
        *words("F.interpolate(x, @@)", "scale_factor=2 scale_factor=1.5 (5,23)"),
        *words("F.interpolate(x, (x.shape[3], 9), mode='@@')", "bilinear bicubic"),
        *words("F.pad(x, (2, 3, 1, -1), '@@')", "constant reflect replicate"),
        "F.conv_transpose2d(x, kernel[..., 0], stride=(2, 3), padding=1, output_padding=1)",
        "F.conv2d(x, kernel[..., 0], stride=2, dilation=(1, 2), padding=1)",
        "F.group_norm(x, 2).roll((1, -2), (2, 3))[..., 1::2]",
    ]
    kernel = make_inputs(torch.float32, device)["kernel"]
    example = {"x": torch.randn(2, 4, 17, 20, device=device), "kernel": kernel}
    shapes = {"x": dict.fromkeys((2, 3), torch.export.Dim.DYNAMIC), "kernel": None}
    program = torch.export.export(Cases(cases), (example,), dynamic_shapes=[shapes])
    fast = cupola.compile(program, inputs=[example], check=False, require_full_compilation=True)
    for size in ((17, 20), (11, 26), (29, 14)):
        assert_all_match(fast, cases, {"x": torch.randn(2, 4, *size, device=device), "kernel": kernel})


@pytest.mark.parametrize("family", FAMILIES)
def test_with_half_of_the_operators_in_pytorch(device, family):
    tensors = make_inputs(torch.float32, device)
    program = cupola.dynamo.trace(Cases(FAMILIES[family]).eval(), inputs=[tensors])
    used = sorted({str(node.target) for node in program.graph.nodes if str(node.target).startswith("aten.")})
    fast = cupola.compile(program, inputs=[tensors], check=False, min_block_size=1, torch_executed_ops=used[::2])
    assert fast.inspect()["left"]
    assert_all_match(fast, FAMILIES[family], tensors)
