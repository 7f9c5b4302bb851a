"""Compiles and runs a model through the C interface, from a Python that has neither PyTorch nor Cupola's package.

Usage: python with_ctypes.py LIBRARY MODEL.pt2

LIBRARY is cupola.dll or libcupola.so. The model takes one float32 tensor and gives one, both of static sizes.
"""

import ctypes
import math
import sys
from ctypes import POINTER, byref, c_char_p, c_float, c_int32, c_int64, c_size_t, c_uint8, c_uint16, c_uint64, c_void_p

CPU, FLOAT = 1, 2


class Dtype(ctypes.Structure):
    _fields_ = (("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16))


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", POINTER(c_float)),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("dtype", Dtype),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class Port(ctypes.Structure):
    """The first fields of cupola_port, and room for the rest."""

    _fields_ = (
        ("struct_size", c_size_t),
        ("name", c_char_p),
        ("dtype", Dtype),
        ("ndim", c_int32),
        ("shape", POINTER(c_int64)),
        ("rest", c_void_p * 6),
    )


class Options(ctypes.Structure):
    """The same for cupola_compile_options."""

    _fields_ = (("struct_size", c_size_t), ("settings", c_void_p), ("rest", c_void_p * 6))


def main(library_path: str, model_path: str) -> None:
    library = ctypes.CDLL(library_path)
    library.cupola_last_error.restype = c_char_p

    def call(function: str, *arguments: object) -> None:
        if getattr(library, f"cupola_{function}")(*arguments) != 0:
            sys.exit(library.cupola_last_error().decode())

    def tensor_for(role: str) -> tuple[Tensor, int]:
        port = Port(ctypes.sizeof(Port))
        call(f"engine_{role}", engine, c_size_t(0), byref(port))
        count = math.prod(port.shape[: port.ndim])
        return Tensor((c_float * count)(), (CPU, 0), port.ndim, Dtype(FLOAT, 32, 1), port.shape), count

    settings, program, engine = c_void_p(), c_void_p(), c_void_p()
    call("settings_create", byref(settings))
    call("settings_set", settings, b"backend", b"cpu")
    call("program_load", model_path.encode(), byref(program))
    call("compile", program, byref(Options(ctypes.sizeof(Options), settings)), byref(engine))
    library.cupola_program_destroy(program)
    library.cupola_settings_destroy(settings)

    (x, inputs), (y, outputs) = tensor_for("input"), tensor_for("output")
    for i in range(inputs):
        x.data[i] = i % 7 / 4
    call("engine_run", engine, byref(x), c_size_t(1), byref(y), c_size_t(1), None)
    print(*y.data[:outputs])
    library.cupola_engine_destroy(engine)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
