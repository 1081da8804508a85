"""Reads a safetensors checkpoint, in one file or in shards."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 - Importing it teaches NumPy bfloat16.
import numpy as np
from safetensors import SafetensorError, safe_open

from despina.errors import SetupError
from despina.models.readers import mxfp4
from despina.models.readers.weights import Tensor
from despina.protocol.step import Floats
from despina.sources.files import damaged
from despina.sources.source import Source

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_FLOAT_TYPES = ("F32", "F16", "BF16")


@dataclass(frozen=True)
class _Stored:
    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    def chunks(self, rows: int) -> Iterator[Floats]:
        if self.dtype not in (("U8",) if mxfp4.is_part(self.name) else _FLOAT_TYPES):
            raise SetupError(
                f"In {self.path}, the tensor {self.name} is stored as {self.dtype}. Give a "
                "checkpoint in bfloat16, float16 or float32."
            )
        # Opened for each tensor, so that the pages of those before it leave our memory.
        with _opened(self.path) as file:
            stored, length = file.get_slice(self.name), self.shape[0]
            for start in range(0, length, rows):
                yield stored[start : min(start + rows, length)].astype(np.float32)


def read_tensors(source: Source) -> dict[str, Tensor]:
    """Downloads the files if need be, and reads only their headers."""
    stored = {tensor.name: tensor for path in _shards(source) for tensor in _list_tensors(path)}
    return mxfp4.unpack(stored)


def _shards(source: Source) -> list[Path]:
    if _SINGLE_FILE in source.files:
        return [source.path(_SINGLE_FILE)]
    weight_map = source.read_json(_INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict):
        raise damaged(source.path(_INDEX_FILE), "it has no weight_map")
    # `fetch` takes only the source's own files, so an index cannot reach outside the folder.
    names = sorted({str(name) for name in weight_map.values()})
    folder = source.fetch(names)
    return [folder / name for name in names]


def _list_tensors(path: Path) -> list[_Stored]:
    with _opened(path) as file:
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 - No dict.
        return [_Stored(path, n, tuple(s.get_shape()), s.get_dtype()) for n, s in slices.items()]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except SafetensorError as error:
        with path.open("rb") as start:
            if start.read(24) == b"version https://git-lfs.":
                raise SetupError(
                    f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` there."
                ) from error
        raise damaged(path, error) from error
