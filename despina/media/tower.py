"""Runs a tower's graph, which is opened when it is first needed."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cached_property
from pathlib import Path

from onnxruntime import RunOptions

from despina.formats.manifest import GRAPH_FILE
from despina.formats.vision import EMBEDS
from despina.isolation import stop_unless_wanted
from despina.protocol.step import Floats
from despina.protocol.tensors import Tensors
from despina.runners.paged.session import PackedSession
from despina.runners.stored import data_files, read_graph
from despina.settings import DecoderSettings

#: Where they compete for a core, a decoder's threads get three times the share of these.
_NICENESS = 5
#: A large picture takes minutes, and is cut off if its caller leaves. A small one is finished.
_POLL_SECONDS = 2


class TowerRunner:
    """Callers take turns. `folder` is the version folder that has the graph."""

    def __init__(self, folder: Path, settings: DecoderSettings) -> None:
        self.num_runs = 0
        self._graph = folder / GRAPH_FILE
        self._settings = DecoderSettings(
            threads=settings.threads, packed_cache_size=settings.packed_cache_size
        )
        # On Linux a niceness is one thread's, and passes to the threads that its session starts.
        self._thread = ThreadPoolExecutor(1, "tower", os.nice, (_NICENESS,))

    def encode(self, feeds: Tensors) -> Floats:
        """Gives [tokens, width]. Nothing shares the run, so no other medium can change its bits."""
        options = RunOptions()
        future = self._thread.submit(self._encode, feeds, options)
        try:
            while not wait([future], _POLL_SECONDS).done:
                stop_unless_wanted()
        finally:
            options.terminate = True
        return future.result()

    def digest(self) -> bytes:
        """Of every byte that decides a medium's embeddings."""
        weights = data_files(self._graph, read_graph(self._graph).graph.initializer)
        digest = hashlib.sha256()
        for path in (*sorted(self._graph.parent.glob("*.json")), self._graph, *weights):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.digest()

    def _encode(self, feeds: Tensors, options: RunOptions) -> Floats:
        self.num_runs += 1
        return self._session.run(feeds, [EMBEDS], options)[0]

    @cached_property
    def _session(self) -> PackedSession:
        return PackedSession(read_graph(self._graph), self._graph, self._settings)
