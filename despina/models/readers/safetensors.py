"""Reads a checkpoint's tensors as float32, a few rows at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

import ml_dtypes  # noqa: F401 - Importing it teaches NumPy bfloat16.
import numpy as np
from safetensors import SafetensorError, safe_open
from tqdm import tqdm

from despina.errors import SetupError, quoted
from despina.models.families import Layout
from despina.protocol.step import Floats
from despina.sources.files import damaged
from despina.sources.source import Source

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_FLOAT_TYPES = ("F32", "F16", "BF16")


class _Stored(NamedTuple):
    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str


class Weights:
    """Every read names the shape that config.json implies, and moves the progress bar."""

    def __init__(self, source: Source, layout: Layout) -> None:
        self._origin = source.origin
        self._tensors: dict[str, _Stored] = {}
        for path in _shards(source):
            for tensor in _list_tensors(path):
                is_whole_name = tensor.name.startswith((layout.prefix, layout.head))
                is_foreign = tensor.name.startswith(layout.foreign)
                if not (is_foreign or tensor.name.endswith(layout.buffers)):
                    self._tensors[("" if is_whole_name else layout.prefix) + tensor.name] = tensor
        self._unused = set(self._tensors)

    def __enter__(self) -> Self:
        total = sum(int(np.prod(tensor.shape)) for tensor in self._tensors.values())
        self._progress = tqdm(
            desc="Converting", total=total, unit=" weights", unit_scale=True, disable=None, delay=1
        )
        return self

    def __exit__(self, *exception: object) -> None:
        self._progress.close()

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def whole(self, name: str, shape: tuple[int, ...]) -> Floats:
        return next(self.chunks(name, shape, rows=shape[0]))

    def chunks(self, name: str, shape: tuple[int, ...], rows: int = 128) -> Iterator[Floats]:
        """The tensor, cut along its first axis."""
        tensor = self._checked(name, shape)
        is_first_read = name in self._unused
        self._unused.discard(name)
        # Opened for each tensor, so that the pages of those before it leave our memory.
        with _opened(tensor.path) as file:
            stored = file.get_slice(tensor.name)
            for start in range(0, shape[0], rows):
                chunk = stored[start : min(start + rows, shape[0])].astype(np.float32)
                if not np.isfinite(chunk).all():
                    raise damaged(tensor.path, f"{name} holds NaN or infinity")
                self._progress.update(chunk.size * is_first_read)
                yield chunk

    def check_all_used(self) -> None:
        """A weight that the graph leaves out would silently give wrong answers."""
        if self._unused:
            raise SetupError(
                f"{self._origin} has the tensor {quoted(min(self._unused))}, for which its "
                "config.json has no place. Check that the two belong together; if so, export "
                "the model to ONNX with Optimum and serve that."
            )

    def _checked(self, name: str, shape: tuple[int, ...]) -> _Stored:
        tensor = self._tensors.get(name)
        if tensor is None or tensor.shape != shape:
            found = "is missing" if tensor is None else f"has the shape {list(tensor.shape)}"
            raise SetupError(
                f"In {self._origin}, the tensor {name} {found}, but config.json calls for "
                f"{list(shape)}. Check that the weights and config.json belong together."
            )
        if tensor.dtype not in _FLOAT_TYPES:
            raise SetupError(
                f"In {self._origin}, the tensor {name} is stored as {tensor.dtype}. Give a "
                "checkpoint in bfloat16, float16 or float32."
            )
        return tensor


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
