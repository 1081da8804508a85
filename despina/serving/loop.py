"""The one thread that drives the engine. Other threads reach it through `post`."""

import contextlib
import logging
import queue
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator

from despina.clock import awake
from despina.engine.engine import Engine
from despina.engine.events import Ended, EngineEvent, PromptAdvanced, PromptScored, TokenChosen
from despina.errors import ErrorCode, RequestError, as_request_error, timed_out
from despina.protocol.events import Delta, Done, Failed, GenerationEvent
from despina.serving.output_processor import OutputProcessor
from despina.serving.request_state import Pass, RequestState, Sink
from despina.settings import DecoderSettings
from despina.telemetry.recorder import Recorder

logger = logging.getLogger(__name__)

Command = Callable[[], object]

# A deadline may be further off than a lock can be told to wait.
_LONGEST_WAIT = 3600.0
#: A send takes 1 to 2 ms of CPU in Triton, the gateway and the client, so quick steps share one.
_SEND_SECONDS = 0.04
_SPARES = "spares"
#: The last answer gets the cores first.
_SPARES_SECONDS = 0.05


class EngineLoop:
    """Other threads may only read, and call `enter`, `post`, `holding_steps` and `close`."""

    def __init__(self, engine: Engine, settings: DecoderSettings, recorder: Recorder) -> None:
        #: By key, each from its arrival to its last event.
        self.requests: dict[str, RequestState] = {}
        self.after_step: Command = lambda: None
        #: While this is set, new requests are answered with it.
        self.refusal: RequestError | None = None
        self.is_paused = False
        #: When it was made, or last ended a step or a request.
        self.worked_at = time.monotonic()
        self._engine = engine
        self._max_requests = settings.max_queue_depth
        self._recorder = recorder
        self._inbox: queue.SimpleQueue[Command] = queue.SimpleQueue()
        self._outbox: defaultdict[Sink, list[GenerationEvent]] = defaultdict(list)
        self._send_seconds = 0 if settings.stream_interval else _SEND_SECONDS
        self._send_by = 0.0
        self._lock = threading.Lock()
        self._alarms: dict[str, tuple[float, Command]] = {}
        self._is_open = True
        self._num_holds = 0
        self._step_began_at: float | None = None
        engine.kv_cache.loads.on_arrival = engine.on_ready = self._wake
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    @property
    def is_open(self) -> bool:
        return self._is_open and not self._engine.is_broken

    @property
    def seconds_in_step(self) -> float:
        began_at = self._step_began_at
        return 0.0 if began_at is None else awake() - began_at

    def enter(self, state: RequestState) -> None:
        """Gives a request its place in the bounded queue. Then it is sure of a last event."""
        with self._lock:
            if not self._is_open:
                raise _stopped_error()
            if refusal := self.refusal:
                raise RequestError(refusal.code, refusal.message)
            if len(self.requests) >= self._max_requests:
                raise RequestError(
                    ErrorCode.QUEUE_FULL,
                    f"The server already has {self._max_requests} requests running or waiting. "
                    "Try again shortly, or raise --max-queue-depth.",
                )
            self.requests[state.key] = state
        if (deadline := state.deadline) is not None:
            self.post(lambda: self.set_alarm(state.key, deadline, lambda: self._time_out(state)))

    def has(self, state: RequestState) -> bool:
        return self.requests.get(state.key) is state

    def post(self, command: Command) -> None:
        """Runs a command on the engine's thread, between two steps."""
        self._inbox.put(command)

    @contextlib.contextmanager
    def holding_steps(self) -> Iterator[None]:
        """Leaves the cores to the calling thread. Commands and alarms are still served."""

        def count(change: int) -> None:
            self._num_holds += change

        self.post(lambda: count(1))
        try:
            yield
        finally:
            self.post(lambda: count(-1))

    def close(self) -> None:
        self._is_open = False
        self._wake()
        self._thread.join()

    def set_alarm(self, key: str, due: float, command: Command) -> None:
        self._alarms[key] = (due, command)

    def clear_alarm(self, key: str) -> None:
        self._alarms.pop(key, None)

    def start(self, state: RequestState, output: OutputProcessor) -> None:
        if not self.has(state):
            return
        try:
            self._engine.submit(output.request)
        except RequestError as error:
            self.fail(state, error)
        else:
            state.output = output
            self._tell(state, [output.accepted])

    def start_pass(self, state: RequestState, next_pass: Pass) -> None:
        if not self.has(state):
            return
        try:
            self._engine.submit(next_pass.request)
        except RequestError as error:
            self.fail(state, error)
        else:
            state.latest_pass = next_pass

    def say(self, state: RequestState, events: list[GenerationEvent]) -> None:
        """For a request that is served in passes. A `Done` ends it."""
        if isinstance(events[-1], Done):
            self._end(state, events)
        elif self.has(state):
            self._tell(state, events)

    def fail(self, state: RequestState, error: RequestError) -> None:
        """Ends a request in whatever state it is. One that has already ended is left alone."""
        if begun := state.output or state.latest_pass:
            self._engine.cancel(begun.request)
        self._end(state, [Failed.of(state.id, error)])

    @property
    def _has_work(self) -> bool:
        return self._engine.has_requests and not (self.is_paused or self._num_holds)

    def _wake(self) -> None:
        self.post(lambda: None)

    def _run(self) -> None:
        try:
            while self._is_open:
                self._read_inbox()
                self._ring_alarms()
                self._flush_if_due()
                if self._has_work:
                    self._step_began_at = awake()
                    self._deliver(self._engine.step())
                    self._flush_if_due()
                    self.after_step()
                    self._step_began_at, self.worked_at = None, time.monotonic()
                    if not self._has_work:
                        self.set_alarm(_SPARES, self.worked_at + _SPARES_SECONDS, self._add_spares)
        except Exception:
            logger.exception("The engine has failed")
        with self._lock:
            self._is_open = False
        for state in list(self.requests.values()):
            self._end(state, [Failed.of(state.id, _stopped_error())])
        self._flush()

    def _read_inbox(self) -> None:
        if not self._has_work or self._engine.is_blocked:
            now = time.monotonic()
            soonest = min((due for due, _ in self._alarms.values()), default=None)
            timeout = None if soonest is None else min(max(0.0, soonest - now), _LONGEST_WAIT)
            with contextlib.suppress(queue.Empty):
                self._inbox.get(timeout=timeout)()
        # Only those that are here now, so that a flood of commands cannot starve the steps.
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _ring_alarms(self) -> None:
        now = time.monotonic()
        for key in [key for key, (due, _) in self._alarms.items() if due <= now]:
            self._alarms.pop(key)[1]()

    def _add_spares(self) -> None:
        """A block at a time, so that a new request need not wait."""
        if not self.requests and self._engine.kv_cache.pool.add_spare():
            self.post(self._add_spares)

    def _time_out(self, state: RequestState) -> None:
        self.fail(state, timed_out(state.asked.options.timeout_ms))

    def _deliver(self, events: list[EngineEvent]) -> None:
        by_request: defaultdict[str, deque[EngineEvent]] = defaultdict(deque)
        for event in events:
            by_request[event.request_id].append(event)
        for key, own_events in by_request.items():
            if (state := self.requests.get(key)) and state.output:
                try:
                    self._deliver_to(state, state.output, own_events)
                except Exception as error:
                    self.fail(state, as_request_error(error))
            elif state and state.latest_pass:
                self._deliver_to_pass(state, state.latest_pass, own_events)

    def _deliver_to_pass(self, state: RequestState, to: Pass, events: deque[EngineEvent]) -> None:
        to.tokens += [event for event in events if isinstance(event, TokenChosen)]
        match events[-1]:
            case Ended(error=RequestError() as error):
                self.fail(state, error)
            case Ended():
                to.has_ended.set()

    def _deliver_to(
        self, state: RequestState, output: OutputProcessor, events: deque[EngineEvent]
    ) -> None:
        while events:
            match events.popleft():
                case TokenChosen() as token:
                    if output.add_token(token):
                        events += self._engine.stop_choice(output.request, token.choice)
                case PromptAdvanced():
                    self._tell(state, [output.progress()])
                case PromptScored() as scores:
                    output.add_scores(scores)
                case Ended(error=RequestError() as error):
                    raise error
                case Ended():
                    self._end(state, output.conclude())
                    return
        if news := output.take_news():
            self._tell(state, news)

    def _tell(self, state: RequestState, events: list[GenerationEvent]) -> None:
        self._outbox[state.sink] += events
        for event in events:
            if not _may_wait(event, state):
                self._send_by = 0.0
            if type(event) is Delta:
                self._recorder.note_delta(state.record, event)

    def _end(self, state: RequestState, last_events: list[GenerationEvent]) -> None:
        if self.has(state):
            self.clear_alarm(state.key)
            self._tell(state, last_events)
            last = last_events[-1]
            if isinstance(last, Done):
                state.record.statistics = last.statistics
            elif state.output:
                state.record.statistics = state.output.statistics()
            self._recorder.end(state.record, last.code if isinstance(last, Failed) else None)
            self.worked_at = time.monotonic()
            del self.requests[state.key]

    def _flush_if_due(self) -> None:
        """Unless another step, as long as the last, would still end in time."""
        steps = self._engine.recent_steps
        if steps and self._has_work and not self._engine.is_blocked:
            seconds = steps[-1].ended_at - steps[-1].started_at
            if time.monotonic() + seconds < self._send_by:
                return
        self._flush()

    def _flush(self) -> None:
        while self._outbox:
            self._send_by = time.monotonic() + self._send_seconds
            sink, events = self._outbox.popitem()
            try:
                sink.send(events)
            except Exception:
                logger.exception("A caller could not be answered")


def _may_wait(event: GenerationEvent, state: RequestState) -> bool:
    """Only a gateway takes several deltas in one response, so others would gain nothing."""
    if type(event) is not Delta or state.record.origin.via != "gateway":
        return False
    return event.choice in state.record.last_delta_at and not event.finish_reason


def _stopped_error() -> RequestError:
    return RequestError(ErrorCode.UNAVAILABLE, "The model's engine has stopped. Try again.")
