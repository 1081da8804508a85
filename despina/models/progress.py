"""Notes how far a conversion has come, so that an interrupted one goes on from its last layer."""

import logging
import sys
import time

from onnx import ModelProto
from pydantic import BaseModel, ConfigDict, ValidationError

from despina.models.graph import Graph, Values
from despina.sources.files import flush_to_disk

_log = logging.getLogger(__name__)

_SECONDS_BETWEEN_NOTES = 15


class _Note(BaseModel):
    """All that a `Graph` holds between two layers."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    num_layers: int
    x: Values
    model: bytes
    data_bytes: int
    num_names: int
    shared: dict[str, str]
    unused_weights: set[str]
    layer_outputs: list[str]


class ResumableProgress:
    def __init__(self, graph: Graph, num_layers: int) -> None:
        self._graph = graph
        self._num_layers = num_layers
        self._file = graph.writer.folder / "progress.json"
        self._noted_at = time.monotonic()
        self._earlier = self._read()

    def resume(self, x: Values) -> tuple[int, Values]:
        """Given the first layer's input: how many layers are done, and the next one's input."""
        graph, note = self._graph, self._earlier
        if note is None:
            return 0, x
        _log.info("Resuming after layer %d of %d.", note.num_layers, self._num_layers)
        graph.writer.restore(ModelProto.FromString(note.model), note.data_bytes)
        graph.num_names, graph.shared = note.num_names, note.shared
        graph.weights.skip_all_but(note.unused_weights)
        if graph.calibration:
            graph.calibration.layer_outputs = note.layer_outputs
        return note.num_layers, note.x

    def end_layer(self, index: int, x: Values) -> None:
        graph, num_done = self._graph, index + 1
        if num_done == self._num_layers:
            return
        if graph.calibration:
            graph.calibration.end_layer(x.name)
        if time.monotonic() >= self._noted_at + _SECONDS_BETWEEN_NOTES:
            self._write(num_done, x)
            self._noted_at = time.monotonic()
            if not sys.stderr.isatty():  # A terminal has a progress bar.
                _log.info("Converted layer %d of %d.", num_done, self._num_layers)

    def _write(self, num_layers: int, x: Values) -> None:
        graph = self._graph
        note = _Note(
            num_layers=num_layers,
            x=x,
            model=graph.writer.model().SerializeToString(),
            data_bytes=graph.writer.data_bytes,
            num_names=graph.num_names,
            shared=graph.shared,
            unused_weights=graph.weights.unused,
            layer_outputs=graph.calibration.layer_outputs if graph.calibration else [],
        )
        new = self._file.with_suffix(".new")
        new.write_text(note.model_dump_json(), encoding="utf-8")
        flush_to_disk(graph.writer.flush().parent)
        new.replace(self._file)

    def _read(self) -> _Note | None:
        try:
            note = _Note.model_validate_json(self._file.read_bytes())
        except (FileNotFoundError, ValidationError):
            return None
        if note.data_bytes <= self._graph.writer.data_path.stat().st_size:
            return note
        self._file.unlink()
        return None
