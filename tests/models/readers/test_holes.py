"""A file of full length with a span of zeros is refused, and a model's own zeros are not."""

import random
from io import BytesIO
from itertools import accumulate
from pathlib import Path

import numpy as np
import onnx
import pytest
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import load_file, save_file

from despina.convert import SourceSettings, prepare
from despina.errors import SetupError
from despina.models.readers.holes import TensorExtent, refuse_holes
from tests.support.exports import export_folder
from tests.support.gguf_files import converted, rewrite
from tests.support.tiny import tiny_checkpoint

MIB = 2**20


def zero(path, start, stop):
    """Between these shares of the file."""
    data = bytearray(path.read_bytes())
    start, stop = int(start * len(data)), int(stop * len(data))
    data[start:stop] = bytes(stop - start)
    path.write_bytes(data)


def model_and_file(kind, folder):
    if kind == "safetensors":
        return tiny_checkpoint(folder), folder / "model.safetensors"
    if kind == "onnx":
        return export_folder("qwen3-genai", folder), folder / "model.onnx.data"
    path = rewrite(converted(folder), folder / "a.gguf", type_of=lambda _: Type[kind])
    return path, path


@pytest.mark.parametrize("kind", ["F16", "Q4_0", "Q8_0", "safetensors", "onnx"])
@pytest.mark.parametrize("span", [(0.5, 1), (0.31, 0.42), (0.93, 1)], ids=str)
def test_an_interrupted_download_is_refused_as_damaged(kind, span, tmp_path):
    model, file = model_and_file(kind, tmp_path / "model")
    zero(file, *span)
    with pytest.raises(SetupError, match=f"{file.name} is damaged .* are zeros"):
        prepare(str(model), SourceSettings())


def test_zeros_inside_an_onnx_graphs_own_tensor(tmp_path):
    graph = next(export_folder("llama-merged", tmp_path / "model").rglob("*.onnx"))
    model = onnx.load(graph)
    tensor = max(model.graph.initializer, key=lambda each: len(each.raw_data))
    tensor.raw_data = tensor.raw_data[:1100] + bytes(9000) + tensor.raw_data[10100:]
    onnx.save(model, graph)
    with pytest.raises(SetupError, match="are zeros"):
        prepare(str(tmp_path / "model"), SourceSettings())


def test_a_model_with_zeros_of_its_own_converts(tmp_path):
    weights = load_file(file := tiny_checkpoint(tmp_path) / "model.safetensors")
    weights["model.embed_tokens.weight"][100:] = 0
    for module in ("mlp.down_proj", "self_attn.o_proj"):  # As in a model with layers added.
        weights[f"model.layers.1.{module}.weight"][:] = 0
    save_file(weights, file)
    assert prepare(str(tmp_path), SourceSettings()).quantization == "int8"


def dense(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def is_refused(tensors, hole=(0, 0)):
    data = bytearray(b"".join(each.tobytes() for each in tensors))
    data[slice(*hole)] = bytes(hole[1] - hole[0])
    starts = accumulate((each.nbytes for each in tensors), initial=0)
    spans = [
        TensorExtent(at, at + t.nbytes, "a", t.shape)
        for at, t in zip(starts, tensors, strict=False)
    ]
    try:
        refuse_holes(Path("weights"), spans, BytesIO(data))
    except SetupError:
        return True
    return False


def padded(matrix, *widths):
    return np.pad(matrix, widths)


_OWN_ZEROS = {
    "biases": [dense(64, 512), np.zeros(4096, "f"), np.zeros(4096, "f")],
    "unused rows": [np.vstack([dense(9, 512), np.zeros((40, 512), "f"), dense(9, 512)])],
    "padding both ways": [padded(dense(64, 512), (0, 30), (0, 100)), dense(8, 512)],
    "padded experts": [padded(dense(3, 16, 512), (0, 1), (0, 8), (0, 0))],
    "a whole matrix": [dense(64, 512), np.zeros((64, 512), "f")],
    "no token types, and a row for padding": [
        *(dense(64, 768), np.zeros((2, 768), "f"), padded(dense(64, 768), (1, 0), (0, 0)))
    ],
    "masks": [np.tril(np.full((2100, 2100), -1.1, "f")), np.triu(np.full((2100, 2100), -1.1, "f"))],
    "an identity": [dense(8, 512), np.eye(2100, dtype="f")],
    "groups in order": [dense(8, 512), np.zeros(2048, "f"), np.arange(4096, dtype="i") // 128],
}


@pytest.mark.parametrize("name", _OWN_ZEROS)
def test_zeros_that_follow_the_tensors_shapes_are_not_a_hole(name):
    assert not is_refused(_OWN_ZEROS[name])


def test_holes_are_found_wherever_they_are():
    tensors, rng = [dense(96, 320), dense(320), dense(4, 32, 320), dense(320, 96)], random.Random(0)
    size = sum(each.nbytes for each in tensors)
    starts = [rng.randrange(size - 2 * 8192) for _ in range(200)]
    found = [is_refused(tensors, (at, rng.randrange(at + 8192, size))) for at in starts]
    # Both ends of a hole may lie on the edge of a row.
    assert sum(found) >= 198


@pytest.mark.parametrize("hole", [(MIB, 2 * MIB), (3 * MIB, 12 * MIB), (0, 12 * MIB)], ids=str)
def test_holes_that_lie_on_the_edges_of_rows(hole):
    assert is_refused([dense(1024, 1024)] * 3, hole)
