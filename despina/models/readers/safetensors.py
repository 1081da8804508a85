"""Reads a safetensors checkpoint, in one file or in shards."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray
from safetensors import SafetensorError, safe_open

from despina.errors import SetupError
from despina.models.readers.holes import TensorExtent, refuse_holes
from despina.protocol.step import Floats
from despina.sources.files import unreadable_weights
from despina.sources.source import Source

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
FLOAT_TYPES = ("F32", "F16", "BF16")
_TYPES: dict[str, DTypeLike] = {
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "U8": np.uint8,
    "I8": np.int8,
    "I32": np.int32,
    "I64": np.int64,
}


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str
    offset: int
    form = None

    def chunks(self, rows: int) -> Iterator[Floats]:
        for start in range(0, self.shape[0] if self.shape else 1, rows):
            yield self.read(FLOAT_TYPES, slice(start, start + rows)).astype(np.float32)

    def read(self, dtypes: tuple[str, ...], rows: slice = slice(None)) -> NDArray[Any]:
        """Some rows, if they are stored in one of those types. The library cannot give FP8."""
        if self.dtype not in dtypes:
            raise SetupError(
                f"In {self.path}, the tensor {self.name} is stored as {self.dtype}, and not as "
                f"{' or '.join(dtypes)}. Check that the weights and config.json belong together."
            )
        dtype, (length, *row_shape) = np.dtype(_TYPES[self.dtype]), self.shape or (1,)
        start, stop, _ = rows.indices(length)
        row_bytes = math.prod(row_shape) * dtype.itemsize
        offset = self.offset + start * row_bytes
        data = np.fromfile(self.path, np.uint8, (stop - start) * row_bytes, offset=offset)
        return data.view(dtype).reshape(stop - start, *row_shape)


def read_tensors(source: Source) -> dict[str, StoredTensor]:
    """Downloads the files if need be, and checks that they are whole."""
    names = shard_names(source)
    # `fetch` takes only the source's own files, so an index cannot reach outside the folder.
    folder = source.fetch(names)
    return {tensor.name: tensor for name in names for tensor in _list_tensors(folder / name)}


def shard_names(source: Source) -> list[str]:
    if _SINGLE_FILE in source.files:
        return [_SINGLE_FILE]
    weight_map = source.read_json(_INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict):
        raise SetupError(
            f"The {_INDEX_FILE} of {source.origin} has no weight_map. Save the checkpoint again "
            "with Transformers' save_pretrained."
        )
    return sorted({str(name) for name in weight_map.values()})


def _list_tensors(path: Path) -> list[StoredTensor]:
    try:
        # This checks the header's size, and that its tensors fill the file exactly.
        with safe_open(path, framework="numpy") as checked:
            names = checked.keys()
    except SafetensorError as error:
        raise unreadable_weights(path, error) from error
    with path.open("rb") as file:
        header, start = json.loads(file.read(int.from_bytes(file.read(8), "little"))), file.tell()
    spans = []
    for name in names:
        first, end = header[name]["data_offsets"]
        spans.append(TensorExtent(start + first, start + end, name, header[name]["shape"]))
    refuse_holes(path, spans)
    return [
        StoredTensor(path, each.name, (*each.shape,), header[each.name]["dtype"], each.start)
        for each in spans
    ]
