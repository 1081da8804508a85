"""Runs a vision encoder's graph, a tile at a time."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from despina.formats.manifest import GRAPH_FILE
from despina.formats.vision import EMBEDS, PIXELS
from despina.protocol.step import Floats
from despina.runners.paged.session import PackedSession
from despina.runners.stored import read_graph
from despina.settings import DecoderSettings

#: Where they compete for a core, a decoder's threads get three times the share of these.
_NICENESS = 5


class VisionTower:
    """Callers take turns. `folder` is the vision model's version folder."""

    def __init__(self, folder: Path, settings: DecoderSettings) -> None:
        self.num_tiles = 0
        graph = folder / GRAPH_FILE
        own = DecoderSettings(
            threads=settings.threads, packed_cache_size=settings.packed_cache_size
        )
        # On Linux a niceness is one thread's, and passes to the threads that its session starts.
        self._thread = ThreadPoolExecutor(1, "tower", os.nice, (_NICENESS,))
        self._session = self._thread.submit(PackedSession, read_graph(graph), graph, own).result()

    def encode(self, tile: NDArray[np.uint8]) -> Floats:
        """From [size, size, 3] to [tokens, width]."""
        return self._thread.submit(self._encode, tile).result()

    def _encode(self, tile: NDArray[np.uint8]) -> Floats:
        self.num_tiles += 1
        return self._session.run({PIXELS: tile}, [EMBEDS])[0]
