"""Runs a vision encoder's graph, on our own matmul where its weights are quantised."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from despina.formats.vision import EMBEDS, PIXELS
from despina.kernels import library
from despina.machine import available_cpus
from despina.protocol.step import Floats
from despina.runners.paged.fusion import fuse_matmuls
from despina.runners.session import open_packed_session
from despina.runners.stored import read_graph


class VisionRunner:
    def __init__(self, graph: Path, threads: int | None = None) -> None:
        model = read_graph(graph)
        threads = threads or available_cpus()
        self._weights = fuse_matmuls(model.graph, graph, isa=library.chosen_isa(), threads=threads)
        self._session = open_packed_session(model, graph, threads)

    def encode(self, tile: NDArray[np.uint8]) -> Floats:
        """From [size, size, 3] to [tokens, width]."""
        embeds: Floats = self._session.run([EMBEDS], {PIXELS: tile, **self._weights})[0]
        return embeds
