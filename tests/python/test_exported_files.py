"""What the reader of .pt2 files must cope with."""

import copy
import gzip
import json
import os
import pickle
import zipfile

import pytest
import torch
from torch import nn

import cupola
from binaries import BUILD, execute, export
from cupola.accuracy import assert_matches

COMMAND = BUILD / "bin" / "cupola"


class SharedStorage(nn.Module):
    """Tied, transposed, offset, stepped, expanded and empty views of one storage."""

    def __init__(self):
        super().__init__()
        self.whole = self.tied = nn.Parameter(torch.randn(4, 4))
        data = self.whole.detach()
        views = {
            "turned": data.mT,
            "row": data[2],
            "column": data[:, 1],
            "wide": data[:1].expand(4, 4),
            "none": data[:0],
        }
        for name, view in views.items():
            self.register_buffer(name, view, persistent=name != "row")

    def forward(self, x):
        return torch.cat([x @ self.whole @ self.tied @ self.turned @ self.wide + self.row * self.column, self.none])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, path = SharedStorage().eval(), tmp_path_factory.mktemp("files") / "model.pt2"
    torch.export.save(torch.export.export(model, (torch.randn(3, 4),)), path)
    return model, path


def rewritten(path, target, change=lambda name, data: data, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(target, "w", compression) as result:
        for name in source.namelist():
            with result.open(name, "w", force_zip64=True) as member:
                member.write(change(name, source.read(name)))
    return target


def compile_file(path, status=0):
    return execute(COMMAND, "compile", path, path.with_suffix(".cupola"), "--backend", "cpu", status=status).stderr


@pytest.mark.parametrize("compression", [None, zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_weights_that_share_a_storage(saved, compression, tmp_path):
    model, path = saved
    if compression is not None:
        path = rewritten(path, tmp_path / "other.pt2", compression=compression)
    compile_file(path)
    assert_matches(cupola.load(path.with_suffix(".cupola"), "cpu"), model, torch.randn(3, 4))


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("limit", [1, 100])
def test_sizes_and_offsets_in_the_form_that_files_over_4_gb_have(saved, compression, limit, tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", limit)
    compile_file(rewritten(saved[1], tmp_path / "wide.pt2", compression=compression))
    assert_matches(cupola.load(tmp_path / "wide.cupola", "cpu"), saved[0], torch.randn(3, 4))


def test_a_damaged_weight_is_noticed(saved, tmp_path):
    model, path = saved
    weight = model.whole.detach().numpy().tobytes()
    (tmp_path / "bad.pt2").write_bytes(path.read_bytes().replace(weight, weight[::-1]))
    assert "damaged in 'model/data/" in compile_file(tmp_path / "bad.pt2", status=1)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("use_pickle", True, "never unpickles"),
        ("path_name", "elsewhere", "lacks 'data/weights/elsewhere'"),
        ("storage_offset", {"as_int": 1}, "does not fit"),
        ("strides", [{"as_int": 2**62}, {"as_int": 1}], "does not fit"),
        ("sizes", [{"as_int": -4}, {"as_int": 4}], "does not fit"),
        ("dtype", 10, "complex"),
        ("strides", None, "malformed"),
    ],
)
def test_a_wrong_index_of_weights_is_explained(saved, tmp_path, field, value, message):
    def change(name, data):
        if not name.endswith("weights_config.json"):
            return data
        index = json.loads(data)
        entry = index["config"]["whole"]
        (entry if field in entry else entry["tensor_meta"])[field] = value
        return json.dumps(index).encode()

    assert message in compile_file(rewritten(saved[1], tmp_path / "bad.pt2", change), status=1)


def test_conditions_on_nested_inputs_are_enforced():
    class Nested(nn.Module):
        def forward(self, first, *rest, extra):
            tensors = first["a"][1], rest[0], extra
            return [x + 1 if x.shape[0] % 3 == 0 else x - 1 for x in tensors]

    def inputs(a, b, c):
        return ({"a": [torch.ones(1), torch.ones(a)]}, torch.ones(b)), {"extra": torch.ones(c)}

    args, kwargs = inputs(6, 9, 12)
    shapes = torch.export.ShapesCollection()
    for tensor in (args[0]["a"][1], args[1], kwargs["extra"]):
        shapes[tensor] = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(Nested(), args, kwargs, dynamic_shapes=shapes)
    fast = cupola.compile(program, arg_inputs=args, kwarg_inputs=kwargs, require_full_compilation=True)
    args, kwargs = inputs(3, 3, 9)
    assert_matches(fast, Nested(), *args, **kwargs)
    for sizes in ((4, 3, 3), (3, 4, 3), (3, 3, 4)):
        args, kwargs = inputs(*sizes)
        with pytest.raises(cupola.InvalidArgumentError, match="% 3"):
            fast(*args, **kwargs)


def test_a_file_saved_from_a_gpu_compiles_for_the_cpu(saved, tmp_path):
    def on_gpu(name, data):
        text = data.replace(b'"type": "cpu", "index": null', b'"type": "cuda", "index": 1')
        assert text != data or not name.endswith("models/model.json")
        return text if name.endswith(".json") else data

    compile_file(rewritten(saved[1], tmp_path / "gpu.pt2", on_gpu))
    assert_matches(cupola.load(tmp_path / "gpu.cupola", "cpu"), saved[0], torch.randn(3, 4))


@pytest.mark.gpu
def test_a_file_that_a_gpu_really_saved_compiles_for_the_cpu(tmp_path):
    model, x = SharedStorage().eval(), torch.randn(3, 4)
    compile_file(export(tmp_path / "gpu.pt2", copy.deepcopy(model).cuda(), x.cuda()))
    assert_matches(cupola.load(tmp_path / "gpu.cupola", "cpu"), model, x)


@pytest.mark.skipif("CUPOLA_TEST_LARGE_FILES" not in os.environ, reason="writes 9 GB; set CUPOLA_TEST_LARGE_FILES")
def test_files_and_tensors_over_4_gb(tmp_path):
    model = nn.Sequential(nn.Embedding.from_pretrained(torch.zeros(2**24 + 9, 64)), nn.Linear(64, 2)).eval()
    ids = torch.tensor([0, 2**23, 2**24 + 8])
    model[0].weight[ids] = torch.randn(3, 64)
    try:
        compile_file(export(tmp_path / "large.pt2", model, ids))
        torch.testing.assert_close(cupola.load(tmp_path / "large.cupola", "cpu")(ids), model(ids))
    finally:
        for path in tmp_path.iterdir():
            path.unlink()


def in_graph(change):
    def apply(name, data):
        return change(data.decode()).encode() if name.endswith("models/model.json") else data

    return apply


def with_guard(text):
    return in_graph(lambda graph: json.dumps(json.loads(graph) | {"guards_code": [text]}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (in_graph(lambda graph: '{"deep":' + "[" * 10**5 + "]" * 10**5 + "," + graph[1:]), "1000 levels deep"),
        (with_guard("(" * 10**5), "cannot evaluate"),
        (lambda name, data: data.replace(b'"sizes": [', b'"sizes": [' + b'{"as_int": 1},' * 65), "more than 64 axes"),
    ],
)
def test_a_program_past_a_limit_is_refused(saved, tmp_path, change, message):
    assert message in compile_file(rewritten(saved[1], tmp_path / "bad.pt2", change), status=1)


def test_a_small_file_cannot_claim_much_memory(saved, tmp_path):
    def expand(name, data):
        if not name.endswith("weights_config.json"):
            return data
        index = json.loads(data)
        index["config"]["wide"]["tensor_meta"]["sizes"][0] = {"as_int": 2**40}
        return json.dumps(index).encode()

    assert "'wide' is a view that expands" in compile_file(rewritten(saved[1], tmp_path / "a.pt2", expand), status=1)
    with zipfile.ZipFile(tmp_path / "b.pt2", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model/zeros", bytes(1000))
        archive.filelist[0].file_size = 2**31 - 1
    assert "would inflate to more than the limit" in compile_file(tmp_path / "b.pt2", status=1)


def test_files_of_other_kinds_are_named(saved, tmp_path):
    path, whole = tmp_path / "other.pt2", saved[1].read_bytes()
    compile_file(saved[1])
    running = [COMMAND, "run", saved[1].with_suffix(".cupola"), "--backend", "cpu", "-o", tmp_path, "--input"]
    for content, message in [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"<!DOCTYPE html><title>Sign in</title>", "web page"),
        (gzip.compress(whole), "gzip"),
        (pickle.dumps([1, 2, 3], protocol=4), "never unpickles"),
    ]:
        path.write_bytes(content)
        assert message in compile_file(path, status=1)
        assert message in execute(COMMAND, "bench", path, status=1).stderr
        assert message in execute(*running, path, status=1).stderr
    assert "compression method 12" in compile_file(rewritten(saved[1], path, compression=zipfile.ZIP_BZIP2), status=1)
