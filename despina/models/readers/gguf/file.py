"""A GGUF model's keys and tensors, as they are stored.

The `gguf` package's own reader believes every length in a header, so a damaged file can take all
the memory there is. It also makes arrays for each token, which takes seconds. So we read headers.
"""

import math
import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import gguf
import numpy as np
from gguf import GGUFValueType

from despina.errors import SetupError, quoted
from despina.models.quantization.blocks import BlockFormat, Rows
from despina.models.readers.gguf import block_types
from despina.sources.files import damaged, unreadable_weights
from despina.sources.gguf import MAGIC
from despina.sources.remote import RemoteFile, path_of, size_of

#: Gemma 4, with the largest vocabulary, has a header of 16 MB and 1.3 million values.
_MAX_HEADER_BYTES, _MAX_VALUES = 64 * 2**20, 2**22
_MAX_ENTRIES = 2**16
_VERSIONS = (2, 3)


@dataclass(frozen=True)
class GgufTensor:
    part: Path | RemoteFile
    shape: tuple[int, ...]
    type: block_types.BlockType
    offset: int

    @property
    def path(self) -> Path:
        return path_of(self.part)

    @property
    def form(self) -> BlockFormat | None:
        return block_types.block_format(self.type)

    @property
    def num_bytes(self) -> int:
        return math.prod(block_types.byte_shape(self.shape, self.type))

    def chunks(self, rows: int) -> Iterator[Rows]:
        length, *row_shape = block_types.byte_shape(self.shape, self.type)
        rows = rows if row_shape else length  # A vector's blocks cannot be cut.
        with self.part.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, length, rows):
                data = np.empty((min(rows, length - start), *row_shape), np.uint8)
                if file.readinto(data.data) < data.size:
                    raise damaged(self.path, "it has shrunk since it was opened")
                yield block_types.unpack(data, self.type)


@dataclass(frozen=True)
class GgufFile:
    """Of a split model, `path` and `keys` are the first part's."""

    path: Path
    keys: dict[str, Any]
    tensors: dict[str, GgufTensor]

    @classmethod
    def read(cls, files: Sequence[Path | RemoteFile]) -> "GgufFile":
        first, *others = parts = [_read_part(file) for file in files]
        if (count := first.keys.get("split.count") or 1) != len(parts):
            raise SetupError(
                f"{first.path} is a part of a model in {count} files. Put them all in one folder, "
                "with names that end like -00001-of-00003.gguf, and give the first."
            )
        tensors = dict(first.tensors)
        for index, part in enumerate(others, 1):
            if part.keys.get("split.no") != index or tensors.keys() & part.tensors:
                raise damaged(part.path, f"it is not part {index + 1} of {first.path.name}")
            tensors |= part.tensors
        return cls(first.path, first.keys, tensors)

    @property
    def quantization(self) -> str | None:
        """Its name, such as Q4_K_M, if any of the weights are kept as they are."""
        bytes_by_type = Counter[str]()
        for tensor in self.tensors.values():
            bytes_by_type[tensor.type.name] += tensor.num_bytes if tensor.form else 0
        if not bytes_by_type.total():
            return None
        with suppress(ValueError):
            return gguf.LlamaFileType(self.keys.get("general.file_type", -1)).name.partition("_")[2]
        return bytes_by_type.most_common(1)[0][0]


def _read_part(part: Path | RemoteFile) -> GgufFile:
    path, size = path_of(part), size_of(part)
    try:
        with part.open("rb") as file:
            keys, entries = _Header(file, size).read()
            alignment = keys.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
            if type(alignment) is not int or alignment <= 0:
                raise ValueError("its alignment is not a positive number")
            start = end = file.tell() + -file.tell() % alignment
        tensors = {}
        for name, shape, type_id, offset in sorted(entries, key=lambda entry: entry.offset):
            tensor = GgufTensor(part, shape, _type(path, name, type_id), start + offset)
            if name in tensors or tensor.offset < end:
                raise ValueError(f"the tensor {quoted(name)} overlaps another")
            tensors[name], end = tensor, tensor.offset + tensor.num_bytes
        if tensors and end > size:
            raise ValueError(f"it has {size:,} bytes of {end:,}")
    except _OtherFormat as error:
        raise SetupError(f"{path} cannot be read: {error}. Choose another file.") from error
    except ValueError as error:
        raise unreadable_weights(path, error) from error
    return GgufFile(path, keys, tensors)


def _type(path: Path, name: str, type_id: int) -> block_types.BlockType:
    known = block_types.find_type(type_id)
    if known is None or not block_types.can_unpack(known):
        raise SetupError(
            f"In {path}, the tensor {quoted(name)} has the type {getattr(known, 'name', type_id)}, "
            "which Despina cannot unpack. Choose another quantisation, such as Q4_K_M."
        )
    return known


class _OtherFormat(Exception):
    """The file may well be whole."""


class _Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type_id: int
    #: From the end of the header.
    offset: int


class _Header:
    """Raises ValueError for whatever is wrong."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file = file
        self._bytes_left, self._values_left = min(size, _MAX_HEADER_BYTES), _MAX_VALUES

    def read(self) -> tuple[dict[str, Any], list[_Entry]]:
        """The keys, and the list of tensors."""
        if self._take(len(MAGIC)) != MAGIC:
            raise ValueError("it does not begin as a GGUF file does")
        version, num_tensors, num_keys = self._numbers("IQQ")
        if version not in _VERSIONS:
            raise _OtherFormat("only little-endian GGUF of version 2 or 3 is read")
        if max(num_tensors, num_keys) > _MAX_ENTRIES:
            raise ValueError(f"it lists more than {_MAX_ENTRIES:,} tensors or keys")
        keys = {self._string(): self._value(*self._numbers("I")) for _ in range(num_keys)}
        return keys, [self._entry() for _ in range(num_tensors)]

    def _entry(self) -> _Entry:
        name, [rank] = self._string(), self._numbers("I")
        if not (0 < rank <= 4 and all(shape := self._numbers(f"{rank}Q"))):
            raise ValueError(f"the tensor {quoted(name)} has an impossible shape")
        return _Entry(name, shape[::-1], *self._numbers("IQ"))

    def _value(self, kind: int) -> Any:
        if kind != GGUFValueType.ARRAY:
            return self._values(kind, 1)[0]
        return self._values(*self._numbers("IQ"))

    def _values(self, kind: int, count: int) -> list[Any]:
        self._values_left -= count
        if self._values_left < 0:
            raise ValueError(f"its header has more than {_MAX_VALUES:,} values")
        if kind == GGUFValueType.STRING:
            return [self._string() for _ in range(count)]
        if (scalar := gguf.GGUFReader.gguf_scalar_to_np.get(GGUFValueType(kind))) is None:
            raise _OtherFormat("its header has a list of lists")
        values = np.frombuffer(self._take(count * np.dtype(scalar).itemsize), scalar)
        if count == 1 and scalar is np.float32:
            return [float(str(values[0]))]  # As in config.json: 1e-05, and not 9.99999974e-06.
        return list(values.tolist())

    def _string(self) -> str:
        return self._take(*self._numbers("Q")).decode(errors="replace")

    def _numbers(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self._take(struct.calcsize(f"<{layout}")))

    def _take(self, count: int) -> bytes:
        self._bytes_left -= count
        if self._bytes_left < 0:
            raise ValueError(f"its header runs past its end, or past {_MAX_HEADER_BYTES >> 20} MiB")
        return self._file.read(count)
