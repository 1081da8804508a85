"""The front door of a model that does not generate. Any thread may call it, and none waits."""

import base64
import threading
import time
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from despina.embedding.batcher import Batcher, Outcomes, RunResult
from despina.embedding.encoder import TextEncoder
from despina.embedding.runner import TokenizedInput
from despina.errors import ErrorCode, RequestError, as_request_error, cancelled, invalid
from despina.formats.manifest import ManifestHeader, companion_folder
from despina.protocol import calls
from despina.protocol.events import Embedded, EmbeddingEvent, EmbeddingSink, Failed, joined
from despina.protocol.limits import MAX_EMBEDDED_TOKENS
from despina.protocol.replies import (
    EmbedderDescription,
    Embeddings,
    Inspection,
    Result,
    Status,
    Totals,
)
from despina.protocol.tensors import encoder_name
from despina.settings import EMBEDDER_SETTINGS, DecoderSettings
from despina.telemetry.record import Record
from despina.telemetry.recorder import Recorder

#: Many more than the cores need, so that a short request is not read after the long ones.
_MAX_READERS = 64


@dataclass(eq=False)
class _Job:
    sink: EmbeddingSink
    call: calls.Embed
    record: Record
    has_ended: bool = False


class Embedder:
    """A request is read and checked whole, and then its inputs join the batcher's queue."""

    def __init__(self, folder: Path, settings: DecoderSettings) -> None:
        header = ManifestHeader.read(folder)
        encoder = TextEncoder(companion_folder(folder, encoder_name(header.model_id)), settings)
        self.description = EmbedderDescription(
            kind="embedder",
            protocol_version=calls.PROTOCOL_VERSION,
            model_id=header.model_id,
            task=header.task,
            max_model_len=encoder.form.context_length,
            dimensions=encoder.form.vector_length,
            pooling=encoder.form.pooling,
            normalize=encoder.form.normalize,
            labels=encoder.form.labels,
            quantization=encoder.form.quantization,
        )
        self.recorder = Recorder(header.model_id, folder.name, settings)
        self._encoder = encoder
        self._settings = settings
        self._readers = ThreadPoolExecutor(_MAX_READERS, "intake")
        self._batcher = Batcher(encoder.encode, encoder.tokens_per_run, self._deliver)
        self._jobs: dict[tuple[EmbeddingSink, str], _Job] = {}
        self._lock = threading.Lock()
        self._worked_at = time.monotonic()

    @property
    def is_healthy(self) -> bool:
        return self._batcher.seconds_in_run < self._settings.stall_timeout

    def status(self) -> Status:
        num_requests, num_running = len(self._jobs), self._batcher.num_running
        return Status(
            kind="status",
            version=self.recorder.version,
            healthy=self.is_healthy,
            num_running=num_running,
            num_waiting=max(0, num_requests - num_running),
            idle_seconds=0.0 if num_requests else time.monotonic() - self._worked_at,
            totals=Totals(prompt_tokens=self._batcher.num_tokens),
            requests=self.recorder.totals(),
        )

    def look_up(self, call: calls.Call) -> Result:
        match call:
            case calls.Describe():
                return self.description
            case calls.Inspect():
                settings = self._settings.model_dump(mode="json", include=set(EMBEDDER_SETTINGS))
                trace: dict[str, object] = {"traceEvents": []}
                return Inspection(kind="inspection", settings=settings, sessions=[], trace=trace)
            case calls.GetStatus() | calls.DropSession():
                return self.status()
        model = self.description
        raise invalid(f"{model.model_id} is {model.task.noun}, and writes no text.")

    def start(self, sink: EmbeddingSink, call: calls.Embed) -> None:
        """The sink gets the vectors as they are computed, or in the end a `Failed`."""
        job, depth = _Job(sink, call, Record(call.origin)), self._settings.max_queue_depth
        with self._lock:
            if (sink, call.id) in self._jobs:
                raise invalid("A request with this id is still running.")
            self._jobs[sink, call.id] = job
            has_room = len(self._jobs) <= depth
        if has_room:
            self._readers.submit(self._enqueue, job)
        else:
            message = (
                f"The model already has {depth} requests. Try again shortly, or raise "
                "--max-queue-depth."
            )
            self._fail(job, RequestError(ErrorCode.QUEUE_FULL, message))

    def embed(self, call: calls.Embed) -> Future[Embeddings]:
        """For a caller with no use for a part of the answer."""
        self.start(gatherer := _Gatherer(), call)
        return gatherer.answer

    def cancel(self, sink: EmbeddingSink, id: str) -> None:
        """An id that has ended is ignored."""
        if job := self._jobs.get((sink, id)):
            self._fail(job, cancelled())

    def cancel_all(self, sink: EmbeddingSink) -> None:
        for job in self._jobs.copy().values():
            if job.sink is sink:
                self._fail(job, cancelled())

    def close(self) -> None:
        for job in self._jobs.copy().values():
            self._fail(job, RequestError(ErrorCode.UNAVAILABLE, "The model was stopped."))
        self._readers.shutdown()
        self._batcher.close()
        self.recorder.close()

    def _enqueue(self, job: _Job) -> None:
        try:
            self._batcher.add(job, self._read(job))
        except Exception as error:
            self._fail(job, as_request_error(error))
        if job.has_ended:  # It was cancelled before the batcher had it.
            self._batcher.drop(job)

    def _read(self, job: _Job) -> list[TokenizedInput]:
        call, reader, longest = job.call, self._encoder.reader, self.description.dimensions
        if (call.dimensions or 0) > longest:
            raise invalid(f"This model's vectors have only {longest} dimensions.", "dimensions")
        rows, num_tokens = [], 0
        for index, given in enumerate(call.inputs):
            if job.has_ended:
                raise cancelled()
            if call.max_text_tokens and isinstance(given, str):
                given = reader.cut(given, call.max_text_tokens, f"Input {index}")
            if call.queries and isinstance(given, str):
                query = call.queries[index % len(call.queries)]
                rows.append(reader.read_pair(query, given, call.shaping, f"Pair {index}"))
            else:
                rows.append(reader.read(given, call.shaping, f"Input {index}"))
            num_tokens += len(rows[-1])
            if num_tokens > MAX_EMBEDDED_TOKENS:
                raise invalid(
                    f"The inputs come to more than {MAX_EMBEDDED_TOKENS:,} tokens. Send them in "
                    "several requests.",
                    "input",
                )
        return rows

    def _deliver(self, outcomes: Outcomes[_Job]) -> None:
        """A sink gets all of a run's events at once, since a response costs more than its bytes."""
        events: defaultdict[EmbeddingSink, list[EmbeddingEvent]] = defaultdict(list)
        for job, outcome in outcomes.items():
            if isinstance(outcome, RequestError):
                self._fail(job, outcome)
                continue
            job.record.note_run(outcome.began_at, outcome.num_tokens)
            if self._end(job) if outcome.is_last else not job.has_ended:
                events[job.sink].append(self._embedded(job.call, outcome))
        for sink, own_events in events.items():
            sink.send(own_events)

    def _embedded(self, call: calls.Embed, result: RunResult) -> Embedded:
        vectors = {}
        for index, vector in result.vectors.items():
            activated = self._encoder.activate(vector, call.use_activation, call.dimensions)
            vectors[index] = base64.b64encode(activated.tobytes()).decode()
        return Embedded(
            type="embedded",
            id=call.id,
            vectors=vectors,
            prompt_tokens=result.num_tokens,
            is_last=result.is_last,
        )

    def _fail(self, job: _Job, error: RequestError) -> None:
        if self._end(job, error.code):
            self._batcher.drop(job)
            job.sink.send([Failed.of(job.call.id, error)])

    def _end(self, job: _Job, error: ErrorCode | None = None) -> bool:
        """False if another thread has ended it."""
        with self._lock:
            if job.has_ended:
                return False
            job.has_ended, self._worked_at = True, time.monotonic()
            self.recorder.end(job.record, error)
            del self._jobs[job.sink, job.call.id]
            return True


class _Gatherer:
    def __init__(self) -> None:
        self.answer: Future[Embeddings] = Future()
        self._parts: list[Embedded] = []

    def send(self, events: list[EmbeddingEvent]) -> None:
        for event in events:
            if isinstance(event, Failed):
                self.answer.set_exception(event.as_error())
                return
            self._parts.append(event)
            if event.is_last:
                self.answer.set_result(joined(self._parts))
