"""Compiles pretrained ResNet-18, classifies a photograph, and compares its error and speed with eager PyTorch's."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable

import PIL.Image
import skimage.data
import timm
import torch

import cupola


def milliseconds(model: Callable[[torch.Tensor], torch.Tensor], image: torch.Tensor) -> float:
    times = []
    for _ in range(60):
        start = time.perf_counter()
        model(image)
        if image.is_cuda:
            torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times[10:])


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photograph", nargs="?", help="an image file (default: scikit-image's cat)")
    parser.add_argument("--model", default="resnet18.a1_in1k", help="a timm ImageNet model, or local-dir:FOLDER")
    options = parser.parse_args()
    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)

    try:
        path = options.photograph
        photograph = (PIL.Image.open(path) if path else PIL.Image.fromarray(skimage.data.chelsea())).convert("RGB")
        model = timm.create_model(options.model, pretrained=True)
    except (OSError, RuntimeError) as error:
        sys.exit(f"Cannot load the photograph or the model: {error}")
    model = model.eval().to(device, dtype, memory_format=torch.channels_last)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    image = transform(photograph)[None].to(device, dtype, memory_format=torch.channels_last)

    start = time.perf_counter()
    fast = cupola.compile(model, inputs=[image])
    print(f"Compiled {options.model} for {dtype} on {fast.device} in {time.perf_counter() - start:.1f} s.\n")

    logits = fast(image)
    labels = timm.data.ImageNetInfo()
    for probability, index in zip(*logits[0].float().softmax(0).topk(3), strict=True):
        print(f"{probability.item():6.1%}  {labels.index_to_description(index.item())}")

    report = cupola.accuracy.compare(logits, cupola.accuracy.baseline(model, [image]))
    ours, eager = milliseconds(fast, image), milliseconds(model, image)
    print(f"\n{'':8}{'time':>12}{'error':>10}")
    print(f"{'eager':8}{eager:9.3f} ms{report.eager_error:10.1e}")
    print(f"{'Cupola':8}{ours:9.3f} ms{report.error:10.1e}   {eager / ours:.1f}x eager's speed")
    print("\nErrors are relative to the model run in higher precision.")
    return 0 if report.ok else 1


if __name__ == "__main__":
    sys.exit(main())
