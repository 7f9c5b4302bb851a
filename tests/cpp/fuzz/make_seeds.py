"""Writes seeds/ again: small, valid inputs for each reader. Run it when a format gains something."""

import io
import json
import struct
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import cupola

SEEDS = Path(__file__).parent / "seeds"


class Image(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 3, padding=1)
        self.register_buffer("turned", torch.ones(2, 2).T)
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        y = F.max_pool2d(self.conv(x), 2).mean((2, 3)) @ self.turned
        self.total.add_(y.sum(0))
        return {"y": y if x.shape[0] % 2 == 0 else -y}


class Text(nn.Module):
    def forward(self, ids, x):
        y = torch.cat([x[ids], x[1:]]).view(1, 1, -1, 4)
        return F.scaled_dot_product_attention(y, y, y).cumsum(2).sort().values


class Steps(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.RNN(2, 2, bias=False)

    def forward(self, x):
        y = self.rnn(x)[0]
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (y,)), x.nonzero()


def write(reader, name, content):
    (SEEDS / reader).mkdir(parents=True, exist_ok=True)
    text = content if isinstance(content, str | bytes) else json.dumps(content, separators=(",", ":"))
    (SEEDS / reader / name).write_bytes(text.encode() if isinstance(text, str) else text)


def members_of(program):
    """As tests/cpp/fuzz/readers.cpp takes them, and without the notes that name files."""

    def trimmed(entry):
        stack = entry.get("nn_module_stack")
        return {"nn_module_stack": stack} if stack else {k: v for k, v in entry.items() if k != "stack_trace"}

    torch.export.save(program, saved := io.BytesIO())
    members = {}
    with zipfile.ZipFile(saved) as archive:
        for name in archive.namelist():
            data = archive.read(name)
            if name.endswith(".json"):
                members[name] = json.loads(data, object_hook=trimmed)
            elif name.endswith(("archive_format", "byteorder")):
                members[name] = data.decode()
            elif "/weights/" in name or "/constants/" in name:
                members[name] = len(data)
    return members


def write_models():
    automatic = ({0: torch.export.Dim.DYNAMIC},)
    cases = {
        "image": (Image(), (torch.ones(4, 2, 4, 4),), automatic),
        "text": (Text(), (torch.tensor([0, 2]), torch.ones(3, 4)), None),
        "steps": (Steps(), (torch.ones(3, 1, 2),), None),
    }
    for name, (model, inputs, sizes) in cases.items():
        program = torch.export.export(model.eval(), inputs, dynamic_shapes=sizes)
        write("pt2", name, members_of(program))
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "a.cupola")
            cupola.save(cupola.compile(program, inputs=inputs, check=False, require_full_compilation=True), path)
            engine = path.read_bytes()
        (length,) = struct.unpack_from("<Q", engine, 24)
        write("manifest", name, engine[64 : 64 + length])
    write("engine", name, engine)


def write_calibration():
    model, batches = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)).eval(), [torch.randn(8, 32) for _ in range(4)]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "calibration")
        calibrator = cupola.ptq.DataLoaderCalibrator(batches, cache_file=path)
        cupola.compile(model, inputs=batches[:1], enabled_precisions={torch.int8}, calibrator=calibrator)
        write("calibration", "int8", path.read_text().strip())


def write_others():
    for name, method in (("stored", zipfile.ZIP_STORED), ("deflated", zipfile.ZIP_DEFLATED), ("wide", 0)):
        limit = mock.patch.object(zipfile, "ZIP64_LIMIT", 1 if name == "wide" else zipfile.ZIP64_LIMIT)
        with limit, zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
            for path in ("a/first", "a/second"):
                info = zipfile.ZipInfo(path)
                info.compress_type = method
                with archive.open(info, "w", force_zip64=path == "a/second" or name == "wide") as member:
                    member.write(b"some text, some text")
        write("zip", name, data.getvalue())
        write("zip", f"{name}-unchecked", data.getvalue().replace(struct.pack("<I", info.CRC), bytes(4)))
    arrays = {"plain": np.ones((2, 3), "<f4"), "turned": np.ones((2, 3), ">i2", order="F"), "scalar": np.array(True)}
    for version, (name, array) in enumerate(arrays.items(), 1):
        np.lib.format.write_array(data := io.BytesIO(), array, (version, 0))
        write("npy", name, data.getvalue())
    tensors = {"a": torch.ones(2, 2).bfloat16(), "b": torch.arange(2), "none": torch.ones(0, 3)}
    write("safetensors", "three", safetensors.torch.save(tensors, {"note": "text"}))
    write("spec", "fixed", "(1,3,224,224)@f16%nhwc")
    write("spec", "ranged", "ids = [(1, 8); (4, 8); (16, 8)] @INT64")
    write("cache", "static", "1000 small")
    write("cache", "ranged", "1000 4 4 small\n2000 64 32 large\n")


if __name__ == "__main__":
    write_models()
    write_calibration()
    write_others()
