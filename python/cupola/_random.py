"""Makes an engine's random numbers follow PyTorch's generator for its device."""

import torch

from cupola import _native


def seed_from_pytorch(engine: _native.Engine) -> None:
    """Advances the generator, as an operator would. A captured call goes on from the engine's own count."""
    if engine.device.type == "cpu":
        engine.seed(int(torch.randint(1 << 62, (), device="cpu")))
    elif not torch.cuda.is_current_stream_capturing():
        generator = torch.cuda.default_generators[engine.device.index]
        offset = generator.get_offset()
        generator.set_offset(offset + 4)  # the smallest step that it takes
        engine.seed(hash((generator.initial_seed(), offset)) % (1 << 62))
