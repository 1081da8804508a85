"""Keeps packed weights on disk, so that a start only maps them and all processes share one copy."""

import hashlib
import logging
import os
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from despina.kernels import panels
from despina.runners import packed_store
from despina.runners.memory import reserve
from despina.runners.packed_store import INDEX_FILE, WEIGHTS_FILE, Index, NoRoom
from despina.runners.paged import packing
from despina.runners.paged.packing import Matrix, Packed, PanelLayout, pack
from despina.runners.stored import data_files, map_file

_log = logging.getLogger(__name__)

_CHECKSUM_PARTS = 256
#: What other code has packed is stale. It is read now, since an upgrade may replace the file.
_PACKING_CODE = b"".join(Path(str(each.__file__)).read_bytes() for each in (packing, panels))


def load_packed(matrices: Sequence[Matrix], threads: int, limit_bytes: int) -> Packed:
    """Maps the packed `matrices`. Where they cannot be cached, they are in private memory."""
    if limit_bytes:
        try:
            return _Entry(matrices, threads).load(limit_bytes)
        except (OSError, NoRoom) as error:
            _log.warning(
                "The packed weights are not cached in %s (%s), so each start and each rank packs "
                "its own copy. DESPINA_CACHE_DIR chooses another place.",
                packed_store.root(),
                error,
            )
    return pack(matrices, threads, reserve)


class _Entry:
    def __init__(self, matrices: Sequence[Matrix], threads: int) -> None:
        self._matrices = matrices
        self._threads = threads
        graph, tensors = matrices[0].graph, [each for one in matrices for each in one.tensors]
        self._sources = packed_store.stamps([graph.resolve(), *data_files(graph, tensors)])
        # A pipeline stage packs only some of the matrices, and an adapter keeps a gate apart.
        contents = [(matrix.tensors[0].name, matrix.is_gated) for matrix in matrices]
        name = hashlib.sha256(ascii([list(self._sources), contents]).encode())
        self._folder = packed_store.root() / name.hexdigest()[:32]

    def load(self, limit_bytes: int) -> Packed:
        if packed := self._open():
            return packed
        self._folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self._folder.with_name("lock")):
            return self._open() or self._make(limit_bytes)

    def _open(self) -> Packed | None:
        """None if it is missing, stale or damaged."""
        index = Index.read(self._folder)
        if index is None or index.sources != self._sources:
            return None
        try:
            weights = map_file(self._folder / WEIGHTS_FILE)
        except (OSError, ValueError):
            return None
        if self._checksum(weights, index.layouts) != index.checksum:
            return None
        with suppress(OSError):  # A read-only cache is used all the same.
            os.utime(self._folder)
        return Packed(weights, [PanelLayout(*each) for each in index.layouts])

    def _make(self, limit_bytes: int) -> Packed:
        partial = self._folder.with_name("partial")

        def allocate(num_bytes: int) -> NDArray[np.uint8]:
            packed_store.make_room(num_bytes, limit_bytes)
            partial.mkdir()
            with (partial / WEIGHTS_FILE).open("wb") as file:
                # A write to a mapping that finds the disk full would kill the process.
                os.posix_fallocate(file.fileno(), 0, num_bytes)
            return map_file(partial / WEIGHTS_FILE, is_writable=True)

        for leftover in (self._folder, partial):
            shutil.rmtree(leftover, ignore_errors=True)
        try:
            weights, layouts = pack(self._matrices, self._threads, allocate)
            checksum = self._checksum(weights, layouts)
            index = Index(sources=self._sources, layouts=list(layouts), checksum=checksum)
            (partial / INDEX_FILE).write_text(index.model_dump_json(), encoding="utf-8")
            partial.rename(self._folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return Packed(map_file(self._folder / WEIGHTS_FILE), layouts)

    def _checksum(self, weights: NDArray[np.uint8], layouts: Sequence[tuple[int, ...]]) -> str:
        """Sums stand for the weights, because they are as fast as the memory and a hash is not."""
        words = weights[: len(weights) // 8 * 8].view(np.uint64)
        with ThreadPoolExecutor(self._threads) as pool:
            sums = [int(each) for each in pool.map(np.sum, np.array_split(words, _CHECKSUM_PARTS))]
        described = ascii([len(weights), sums, [list(each) for each in layouts]])
        return hashlib.sha256(described.encode() + _PACKING_CODE).hexdigest()
