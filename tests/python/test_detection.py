"""Non-maximum suppression."""

import pytest
import torch
from torchvision.ops import batched_nms, nms

import cupola
from small_models import compiled, module_of


def scene(count, device):
    """Whole coordinates and few scores, so that overlaps are exact and scores tie."""
    corners = torch.randint(0, 40, (count, 2)).float()
    boxes = torch.cat([corners, corners + torch.randint(0, 20, (count, 2))], 1)
    return (
        boxes.to(device),
        (torch.randperm(count) / max(count, 1)).to(device),
        torch.randint(3, (count,), device=device),
    )


def test_any_number_of_boxes(device, tmp_path):
    model = module_of(lambda boxes, scores: nms(boxes, scores, 0.25))
    specs = [cupola.Input(min_shape=(0, *rest), opt_shape=(100, *rest), max_shape=(900, *rest)) for rest in ([4], [])]
    fast = cupola.compile(model, inputs=specs, device=device, require_full_compilation=True)
    cupola.save(fast, tmp_path / "nms.cupola")
    fast = cupola.load(tmp_path / "nms.cupola", device)
    for count in (0, 1, 63, 64, 65, 128, 900):
        boxes, scores, _ = scene(count, device)
        scores = (scores * 50).round()  # ties keep their order
        assert torch.equal(fast(boxes, scores).cpu(), model(boxes.cpu(), scores.cpu()))


def test_a_chain_in_which_each_box_suppresses_the_next(device):
    left = torch.arange(200.0, device=device)
    boxes = torch.stack([left, 0 * left, left + 4, 0 * left + 1], 1)
    fast = compiled(lambda boxes, scores: nms(boxes, scores, 0.5), boxes, -left)
    assert fast(boxes, -left).tolist() == list(range(0, 200, 2))


@pytest.mark.parametrize("count", [150, 1100])
def test_each_class_by_itself(device, count):
    fast = compiled(lambda *tensors: batched_nms(*tensors, 0.5), *scene(count, device))
    tensors = scene(count, device)
    assert torch.equal(fast(*tensors), batched_nms(*tensors, 0.5))


def test_a_detectors_last_steps(device):
    def detect(boxes, scores, labels):
        likely = scores > 0.5
        kept = batched_nms(boxes[likely], scores[likely], labels[likely], 0.5)
        return boxes[likely][kept], labels[likely][kept]

    fast = compiled(detect, *scene(300, device))
    boxes, scores, labels = scene(300, device)
    for factor in (1, 0.1):
        torch.testing.assert_close(fast(boxes, scores * factor, labels), detect(boxes, scores * factor, labels))


def test_classes_stay_apart_when_a_range_reaches_many_boxes():
    model = module_of(lambda *tensors: batched_nms(*tensors, 0.5))
    specs = [
        cupola.Input(min_shape=(0, *x.shape[1:]), opt_shape=x.shape, max_shape=(1500, *x.shape[1:]), dtype=x.dtype)
        for x in scene(100, "cpu")
    ]
    fast = cupola.compile(model, inputs=specs, device="cpu", require_full_compilation=True)
    for count in (1000, 1001, 1500):
        boxes, scores, labels = scene(count, "cpu")
        assert torch.equal(fast(boxes - 50, scores, labels), model(boxes - 50, scores, labels))
