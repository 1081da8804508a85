"""Takes the gateway's calls. An `Embed` is checked whole, then sent to the encoder in pieces."""

import base64
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from despina.embedding.encoder import TextEncoder
from despina.embedding.feeder import Feeder, check_wanted
from despina.embedding.form import configured_form, tokens_per_run
from despina.embedding.inputs import InputReader
from despina.embedding.pooling import ACTIVATIONS, Vectors
from despina.embedding.runner import TokenizedInput
from despina.errors import ErrorCode, RequestError, as_request_error, invalid
from despina.formats.manifest import Header, companion_folder
from despina.protocol import calls
from despina.protocol.events import Event, Failed, Reply
from despina.protocol.limits import MAX_EMBEDDED_TOKENS
from despina.protocol.replies import EmbedderDescription, Embeddings, Inspection, Result, Status
from despina.protocol.tensors import encoder_name
from despina.runners.stock.signature import RunnableGraph
from despina.settings import EMBEDDER_SETTINGS, DecoderSettings

#: The encoder's `max_batch_size`.
MAX_ROWS = 128
#: Requests that take turns at the encoder. Further ones wait for one of those to end.
_MAX_WORKERS = 256

Respond = Callable[[Event], None]


class Embedder:
    """`answer` never waits, and is only ever called by one thread."""

    def __init__(self, folder: Path, settings: DecoderSettings, encoder: RunnableGraph) -> None:
        header, encoder_folder = Header.read(folder), _encoder_folder(folder)
        self._model_id, self._task = header.model_id, header.task
        self._settings = settings
        self._form = configured_form(encoder_folder, settings)
        self._reader = InputReader(encoder_folder, self._form)
        output = "logits" if self._form.labels else "embedding"
        self._feeder = Feeder(encoder, output, settings.stall_timeout)
        self._workers = ThreadPoolExecutor(_MAX_WORKERS, "embed")
        #: For each request in hand, the flag that stops it.
        self._stops: dict[str, threading.Event] = {}
        self._worked_at = time.monotonic()

    def answer(self, call: calls.Call, respond: Respond) -> None:
        try:
            if isinstance(call, calls.Embed):
                self._admit(call, respond)
            else:
                respond(Reply(type="reply", result=self._look_up(call)))
        except RequestError as error:
            respond(Failed.of("", error))

    def status(self) -> Status:
        status = self._feeder.status(num_requests := len(self._stops))
        status.idle_seconds = 0.0 if num_requests else time.monotonic() - self._worked_at
        return status

    def close(self) -> None:
        for stop in list(self._stops.values()):
            stop.set()
        self._workers.shutdown()

    def _look_up(self, call: calls.Call) -> Result:
        match call:
            case calls.Describe():
                return self._describe()
            case calls.Inspect():
                settings = self._settings.model_dump(mode="json", include=set(EMBEDDER_SETTINGS))
                trace: dict[str, object] = {"traceEvents": []}
                return Inspection(kind="inspection", settings=settings, sessions=[], trace=trace)
            case calls.Abandon():
                self._stops.get(call.id, threading.Event()).set()
            case calls.GetStatus() | calls.DropSession():
                pass
            case _:
                raise invalid(f"{self._model_id} is {self._task.noun}, and writes no text.")
        return self.status()

    def _describe(self) -> EmbedderDescription:
        return EmbedderDescription(
            kind="embedder",
            protocol_version=calls.PROTOCOL_VERSION,
            model_id=self._model_id,
            task=self._task,
            max_model_len=self._form.context_length,
            dimensions=self._form.vector_length,
            pooling=self._form.pooling,
            normalize=self._form.normalize,
            labels=self._form.labels,
            quantization=self._form.quantization,
        )

    def _admit(self, call: calls.Embed, respond: Respond) -> None:
        if call.id in self._stops:
            raise invalid("A request with this id is already in hand.")
        if len(self._stops) >= (depth := self._settings.max_queue_depth):
            raise RequestError(
                ErrorCode.QUEUE_FULL,
                f"The model already has {depth} requests. Try again shortly, or raise "
                "--max-queue-depth.",
            )
        self._stops[call.id] = threading.Event()
        self._workers.submit(self._serve, call, respond)

    def _serve(self, call: calls.Embed, respond: Respond) -> None:
        event: Event
        try:
            event = Reply(type="reply", result=self._embed(call, self._stops[call.id]))
        except Exception as error:
            event = Failed.of(call.id, as_request_error(error))
        self._worked_at = time.monotonic()
        del self._stops[call.id]
        respond(event)

    def _embed(self, call: calls.Embed, stop: threading.Event) -> Embeddings:
        longest = self._form.vector_length
        if (call.dimensions or 0) > longest:
            raise invalid(f"This model's vectors have only {longest} dimensions.", "dimensions")
        rows = self._read(call, stop)
        encoded = [""] * len(rows)
        for piece in _pieces(rows, tokens_per_run(self._settings)):
            vectors = self._feeder.encode([rows[index] for index in piece], stop)
            for index, vector in zip(piece, vectors, strict=True):
                encoded[index] = base64.b64encode(self._finish(vector, call).tobytes()).decode()
        return Embeddings(kind="embeddings", vectors=encoded, prompt_tokens=sum(map(len, rows)))

    def _finish(self, vector: Vectors, call: calls.Embed) -> Vectors:
        """`vector` is a classifier's logits, or an embedding that has had its activation."""
        if not self._form.labels and (call.dimensions or len(vector)) == len(vector):
            return vector
        vector = vector[: call.dimensions]
        is_activated = self._form.normalize if call.use_activation is None else call.use_activation
        return ACTIVATIONS[self._form.activation](vector) if is_activated else vector

    def _read(self, call: calls.Embed, stop: threading.Event) -> list[TokenizedInput]:
        rows, num_tokens = [], 0
        for index, given in enumerate(call.inputs):
            check_wanted(stop)
            if call.max_text_tokens and isinstance(given, str):
                given = self._reader.cut(given, call.max_text_tokens, f"Input {index}")
            if call.queries and isinstance(given, str):
                query = call.queries[index % len(call.queries)]
                rows.append(self._reader.read_pair(query, given, call.shaping, f"Pair {index}"))
            else:
                rows.append(self._reader.read(given, call.shaping, f"Input {index}"))
            num_tokens += len(rows[-1])
            if num_tokens > MAX_EMBEDDED_TOKENS:
                raise invalid(
                    f"The inputs come to more than {MAX_EMBEDDED_TOKENS:,} tokens. Send them in "
                    "several requests.",
                    "input",
                )
        return rows


def open_embedder(folder: Path, settings: DecoderSettings) -> Embedder:
    """An embedder whose encoder runs in this process, with no Triton."""
    return Embedder(folder, settings, TextEncoder(_encoder_folder(folder), settings))


def _encoder_folder(folder: Path) -> Path:
    return companion_folder(folder, encoder_name(Header.read(folder).model_id))


def _pieces(rows: list[TokenizedInput], max_tokens: int) -> Iterator[list[int]]:
    """Indices of rows of like length. Other requests get their turn between two pieces."""
    piece: list[int] = []
    for index in sorted(range(len(rows)), key=lambda index: len(rows[index])):
        if piece and (len(piece) == MAX_ROWS or (len(piece) + 1) * len(rows[index]) > max_tokens):
            yield piece
            piece = []
        piece.append(index)
    yield piece
