"""Every forward Core ATen operator has a lowering."""

import ctypes

import torch

from cupola import _native


def test_core_aten_is_covered():
    has_lowering = ctypes.CDLL(_native.library_path()).cupola_has_lowering
    core = set()
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::") and "backward" not in name:
            base, _, overload = name.removeprefix("aten::").partition(".")
            if torch.Tag.core in getattr(getattr(torch.ops.aten, base), overload or "default").tags:
                core.add(base)
    assert len(core) > 140
    # These two give or take complex numbers, which no engine holds.
    assert {name for name in core if not has_lowering(f"aten::{name}".encode())} <= {"_fft_r2c", "_fft_c2r"}
