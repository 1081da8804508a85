"""The decoder's front door. Every method returns at once, and may be called from any thread."""

import random
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from despina.errors import (
    ErrorCode,
    RequestError,
    as_request_error,
    cancelled,
    check_token_ids,
    invalid,
)
from despina.isolation import while_wanted
from despina.protocol import calls
from despina.protocol.events import Failed, Reply
from despina.protocol.replies import Result, Status, Text, Tokens
from despina.serving import reports
from despina.serving.input_processor import process_input, tokenize
from despina.serving.kv_budget import follow_kv_budget
from despina.serving.kv_transfer.leases import Answer, Leases
from despina.serving.lanes import Lanes
from despina.serving.loop import EngineLoop
from despina.serving.model import Model
from despina.serving.request_state import RequestState, Sink, request_key
from despina.serving.sleep import SleepMode
from despina.serving.transcription import Transcription
from despina.telemetry.recorder import Recorder

if TYPE_CHECKING:
    from despina.media.prompt import MediaPrompt

# More than the cores need, so that one slow request does not keep the others waiting.
_NUM_WORKERS = 4
# Few, since a decoded photo can take hundreds of megabytes.
_NUM_IMAGE_READERS = 2


class DecoderService:
    def __init__(self, model: Model, version: str = "1") -> None:
        self.recorder = Recorder(model.description.model_id, version, model.settings)
        self._model = model
        self._loop = EngineLoop(model.engine, model.settings, self.recorder)
        self._workers = Lanes(_NUM_WORKERS, "intake")
        # Plain text never waits for grammars or images. No thread starts unused.
        self._compilers = Lanes(_NUM_WORKERS, "grammars")
        self._image_readers = Lanes(_NUM_IMAGE_READERS, "images")
        self._encoders = ThreadPoolExecutor(_NUM_WORKERS, thread_name_prefix="encoding")
        self._listeners = Lanes(model.settings.max_num_seqs, "speech")
        self._query_places = threading.Semaphore(model.settings.max_queue_depth)
        self._leases = Leases(model, self._loop)
        self._sleep_mode = SleepMode(model, self._loop, self._leases)
        self._seeds = random.Random(model.settings.seed)

    @property
    def is_healthy(self) -> bool:
        loop = self._loop
        return loop.is_open and loop.seconds_in_step < self._model.settings.stall_timeout

    def status(self) -> Status:
        loop = self._loop
        num_requests = len(loop.requests) + len(self._leases)
        status = reports.status(self._model, num_requests, self.is_healthy, loop.is_paused)
        status.idle_seconds = 0.0 if num_requests else time.monotonic() - loop.worked_at
        status.version, status.requests = self.recorder.version, self.recorder.totals()
        return status

    def generate(self, sink: Sink, request_id: str, asked: calls.GenerationRequest) -> None:
        """The sink gets the request's events, of which the last is a `Done` or a `Failed`."""
        state = RequestState(sink, request_id, asked)
        if state.key in self._loop.requests:
            raise invalid("A generation with this id is still running.")
        try:
            self._loop.enter(state)
        except RequestError as error:
            self.recorder.end(state.record, error.code)
            sink.send([Failed.of(request_id, error)])
            return
        spare_seed = self._seeds.getrandbits(53)
        if asked.audio or self._model.speech:
            self._listeners.submit(partial(self._transcribe, state, spare_seed))
        else:
            prepare = partial(self._prepare, state, spare_seed)
            self._workers_for(asked).submit(prepare, lane=asked.batch_id)

    def cancel(self, sink: Sink, request_id: str) -> None:
        """An id that has ended is ignored."""
        if state := self._loop.requests.get(request_key(sink, request_id)):
            self._fail(state, cancelled())

    def cancel_all(self, sink: Sink) -> None:
        for state in self._loop.requests.copy().values():
            if state.sink is sink:
                self._fail(state, cancelled())

    def ask(self, query: calls.Query, answer: Callable[[Reply | Failed], None]) -> None:
        # These must be answered even when the queue is full or the engine is stuck.
        if isinstance(query, calls.Describe | calls.GetStatus | calls.SetKvBudget):
            answer(self._answer(query))
            return
        if not self._query_places.acquire(blocking=False):
            message = "Too many queries are waiting. Try again shortly."
            answer(Failed.of("", RequestError(ErrorCode.QUEUE_FULL, message)))
            return

        def respond(error: RequestError | None = None) -> None:
            event = Failed.of("", error) if error else self._answer(query)
            self._query_places.release()
            answer(event)

        if isinstance(query, calls.Inspect | calls.DropSession | calls.SaveCache):
            self._loop.post(respond)
        elif isinstance(query, calls.Sleep | calls.WakeUp):
            self._loop.post(lambda: self._sleep_mode.serve(query, respond))
        elif isinstance(query, calls.Tokenize):
            self._workers_for(query.request).submit(respond)
        else:
            self._workers.submit(respond)

    def lend(self, call: calls.LeaseCall, answer: Answer) -> None:
        """Serves a decoder for which this one is a prefill peer."""
        self._loop.post(lambda: self._leases.serve(call, answer))

    def close(self) -> None:
        for workers in (self._workers, self._compilers, self._image_readers):
            workers.close()
        self._loop.close()
        self._listeners.close()
        self._encoders.shutdown(cancel_futures=True)
        self._model.engine.kv_cache.close()
        self.recorder.close()

    def _workers_for(self, request: calls.GenerationRequest) -> Lanes:
        if request.all_images:
            return self._image_readers
        options = request.options
        return self._compilers if options.structured_outputs or options.tools else self._workers

    def _prepare(self, state: RequestState, spare_seed: int) -> None:
        if not self._loop.has(state):
            return
        with self._failing(state):
            output, media = process_input(state, self._model, spare_seed)
            if media:
                output.request.embed_from = partial(self._embed_soon, state, media)
            self._loop.post(lambda: self._loop.start(state, output))

    def _transcribe(self, state: RequestState, spare_seed: int) -> None:
        with self._failing(state):
            Transcription(state, self._model, self._loop).serve(spare_seed)

    def _embed_soon(self, state: RequestState, media: "MediaPrompt", position: int) -> Future[None]:
        def embed() -> None:
            with self._failing(state):
                media.embed_from(position)

        future = self._encoders.submit(embed)
        future.add_done_callback(lambda _: self._model.engine.on_ready())
        return future

    @contextmanager
    def _failing(self, state: RequestState) -> Iterator[None]:
        """An exception inside ends the request, and the request's end stops the work."""
        try:
            with while_wanted(lambda: self._loop.has(state)):
                yield
        except Exception as error:
            self._fail(state, as_request_error(error))

    def _fail(self, state: RequestState, error: RequestError) -> None:
        self._loop.post(lambda: self._loop.fail(state, error))

    def _answer(self, query: calls.Query) -> Reply | Failed:
        try:
            return Reply(type="reply", result=self._result_of(query))
        except Exception as error:
            return Failed.of("", as_request_error(error))

    def _result_of(self, query: calls.Query) -> Result:
        model, tokenizer = self._model, self._model.text.tokenizer
        match query:
            case calls.Describe():
                return model.description
            case calls.GetStatus() | calls.Sleep() | calls.WakeUp():
                return self.status()
            case calls.Inspect():
                return reports.inspection(model)
            case calls.SaveCache():
                model.engine.kv_cache.save()
                return self.status()
            case calls.SetKvBudget(num_bytes=num_bytes):
                self._loop.post(lambda: follow_kv_budget(model, self._loop, num_bytes))
                return self.status()
            case calls.DropSession(session_id=session_id):
                model.engine.kv_cache.sessions.drop(session_id)
                return self.status()
            case calls.Tokenize(request=calls.GenerationRequest(prompt="")):
                return Tokens(kind="tokens", token_ids=[], pieces=[] if query.with_pieces else None)
            case calls.Tokenize(request=request):
                tokens = Tokens(kind="tokens", token_ids=tokenize(request, model))
                if query.with_pieces:
                    pieces = map(tokenizer.token_bytes, tokens.token_ids)
                    tokens.pieces = [piece.decode(errors="replace") for piece in pieces]
                return tokens
            case calls.Detokenize(token_ids=token_ids):
                check_token_ids(token_ids, "tokens", tokenizer.vocab_size)
                return Text(
                    kind="text", text=tokenizer.decode(token_ids, skip_special_tokens=False)
                )
