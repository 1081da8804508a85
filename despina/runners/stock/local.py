"""A graph in this process's ONNX Runtime."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from despina.formats.imported import ORIGINAL_GRAPH_FILE
from despina.formats.manifest import GRAPH_FILE
from despina.runners.stock.signature import Array


class LocalGraph:
    def __init__(self, path: Path, threads: int | None) -> None:
        self._path = path
        self._threads = threads
        self.open()

    def open(self) -> None:
        # Not at the top: a logits model that is never called should not load ONNX Runtime.
        from despina.runners.session import open_session

        self._session = open_session(self._path, self._threads)

    def close(self) -> None:
        self._session = None

    def run(self, feeds: Mapping[str, Array], outputs: Sequence[str]) -> list[Array]:
        return list(self._session.run(outputs, feeds))


def imported_graph(graph_folder: Path) -> Path:
    """The graph that the folder's signature describes, whether or not it was also rewritten."""
    original = graph_folder / ORIGINAL_GRAPH_FILE
    return original if original.exists() else graph_folder / GRAPH_FILE
