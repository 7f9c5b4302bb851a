"""A converter and a plugin in Python. Run it to compile, save and load a model that needs both."""

import tempfile
from pathlib import Path

import torch
from operators import Model

import cupola


@cupola.register_converter(torch.ops.example.swiglu)
def swiglu(x: torch.Tensor, scale: float) -> torch.Tensor:
    half = x.shape[-1] // 2
    return torch.nn.functional.silu(x[..., :half]) * x[..., half:] * scale


def moving_median(x: torch.Tensor, window: int, *, out: torch.Tensor) -> None:
    """Any code will do: NumPy, Triton or CuPy as well as PyTorch."""
    out.copy_(x.unfold(-1, window, 1).sort(-1).values[..., (window - 1) // 2])


cupola.register_plugin(torch.ops.example.moving_median, cpu=moving_median, cuda=moving_median)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Model().eval().to(device)
    sizes = cupola.Input(min_shape=(1, 8, 16), opt_shape=(4, 32, 16), max_shape=(8, 64, 16))
    fast = cupola.compile(model, inputs=[sizes], require_full_compilation=True)
    with tempfile.TemporaryDirectory() as folder:
        cupola.save(fast, Path(folder, "model.cupola"))
        fast = cupola.load(Path(folder, "model.cupola"))
        x = torch.randn(3, 20, 16, device=device)
        print(f"largest difference from eager: {(fast(x) - model(x)).abs().max():.1e}")


if __name__ == "__main__":
    main()
