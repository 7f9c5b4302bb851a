"""TorchScript's functions, from the modules that define them: PyTorch 2.16 no longer offers them in torch.jit."""

from torch.jit._freeze import freeze
from torch.jit._script import script
from torch.jit._serialization import load, save
from torch.jit._trace import trace

__all__ = ["freeze", "load", "save", "script", "trace"]
