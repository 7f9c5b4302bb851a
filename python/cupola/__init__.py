"""Compiles a PyTorch model into a fast inference engine.

fast = cupola.compile(model, inputs=[x])
y = fast(x)
cupola.save(fast, "model.cupola")
fast = cupola.load("model.cupola")
"""

from cupola import _bridge, _native, accuracy, dynamo, generation, logging, ptq, runtime, ts
from cupola._compile import compile
from cupola._errors import (
    AccuracyError,
    BadFileError,
    CupolaError,
    IndexOutOfRangeError,
    InvalidArgumentError,
    OutOfMemoryError,
    UnavailableError,
    UnsupportedError,
)
from cupola._extensions import load_extensions, register_converter, register_plugin, unregister
from cupola._files import (
    convert_method_to_trt_engine,
    cross_compile_for_windows,
    load,
    load_cross_compiled_exported_program,
    save,
)
from cupola._methods import compile_methods
from cupola._module import CompiledModule
from cupola._mutable import MutableTorchTensorRTModule
from cupola._onnx import export_onnx
from cupola._reports import Profile
from cupola._specs import Device, Input, dtype, memory_format

__version__ = _native.version()
_bridge.load_if_ready()

__all__ = [
    "AccuracyError",
    "BadFileError",
    "CompiledModule",
    "CupolaError",
    "Device",
    "IndexOutOfRangeError",
    "Input",
    "InvalidArgumentError",
    "MutableTorchTensorRTModule",
    "OutOfMemoryError",
    "Profile",
    "UnavailableError",
    "UnsupportedError",
    "accuracy",
    "compile",
    "compile_methods",
    "convert_method_to_trt_engine",
    "cross_compile_for_windows",
    "dtype",
    "dynamo",
    "export_onnx",
    "generation",
    "load",
    "load_cross_compiled_exported_program",
    "load_extensions",
    "logging",
    "memory_format",
    "ptq",
    "register_converter",
    "register_plugin",
    "runtime",
    "save",
    "ts",
    "unregister",
]
