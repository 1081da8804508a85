"""The one thread that drives the engine. Other threads reach it through `post`."""

import contextlib
import logging
import queue
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable

from despina.engine.engine import Engine
from despina.engine.events import Ended, EngineEvent, PromptScored, TokenChosen
from despina.errors import ErrorCode, RequestError, as_request_error, timed_out
from despina.protocol.events import Failed, GenerationEvent
from despina.serving.job import Job, Sink
from despina.serving.output_processor import Generation

logger = logging.getLogger(__name__)

Command = Callable[[], object]

# A deadline may be further off than a lock can be told to wait.
_LONGEST_WAIT = 3600.0


class EngineLoop:
    """Only `enter`, `has`, `post`, `close` and the properties may be used from other threads."""

    def __init__(self, engine: Engine, max_jobs: int) -> None:
        self._engine = engine
        self._max_jobs = max_jobs
        self._inbox: queue.SimpleQueue[Command] = queue.SimpleQueue()
        self._outbox: defaultdict[Sink, list[GenerationEvent]] = defaultdict(list)
        self._lock = threading.Lock()
        # A job is here from its arrival, and has a generation once its prompt is prepared.
        self._jobs: dict[str, Job] = {}
        self._generations: dict[str, Generation] = {}
        self._alarms: dict[str, tuple[float, Command]] = {}
        self.after_step: Command = lambda: None
        self._is_open = True
        self._step_began_at: float | None = None
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    @property
    def num_jobs(self) -> int:
        return len(self._jobs)

    @property
    def is_open(self) -> bool:
        return self._is_open

    @property
    def seconds_in_step(self) -> float:
        began_at = self._step_began_at
        return 0.0 if began_at is None else time.monotonic() - began_at

    def enter(self, job: Job) -> None:
        """Gives a job its place in the bounded queue. From here on it is sure of a last event."""
        with self._lock:
            if not self._is_open:
                raise _stopped_error()
            if len(self._jobs) >= self._max_jobs:
                raise RequestError(
                    ErrorCode.QUEUE_FULL,
                    f"The server already has {self._max_jobs} requests running or waiting. Try "
                    "again shortly, or raise --max-queue-depth.",
                )
            self._jobs[job.key] = job
        if (deadline := job.deadline) is not None:
            self.post(lambda: self.set_alarm(job.key, deadline, lambda: self._time_out(job)))

    def has(self, job: Job) -> bool:
        return job.key in self._jobs

    def post(self, command: Command) -> None:
        """Runs a command on the engine's thread, between two steps."""
        self._inbox.put(command)

    def close(self) -> None:
        self._is_open = False
        self.post(lambda: None)
        self._thread.join()

    def set_alarm(self, key: str, due: float, command: Command) -> None:
        self._alarms[key] = (due, command)

    def clear_alarm(self, key: str) -> None:
        self._alarms.pop(key, None)

    def start(self, generation: Generation) -> None:
        job = generation.job
        if not self.has(job):
            return
        try:
            self._engine.submit(generation.request)
        except RequestError as error:
            self.fail(job, error)
        else:
            self._generations[job.key] = generation
            self._outbox[job.sink].append(generation.accepted)

    def fail(self, job: Job, error: RequestError) -> None:
        """Ends a job in whatever state it is. One that has already ended is left alone."""
        self._engine.cancel(job.key)
        self._end(job, [Failed.of(job.id, error)])

    def _run(self) -> None:
        try:
            while self._is_open:
                self._read_inbox()
                self._ring_alarms()
                self._flush()
                if self._engine.num_requests:
                    self._step_began_at = time.monotonic()
                    self._deliver(self._engine.step())
                    self._flush()
                    self.after_step()
                    self._step_began_at = None
        except Exception:
            logger.exception("The engine has failed")
        with self._lock:
            self._is_open = False
        for job in list(self._jobs.values()):
            self._end(job, [Failed.of(job.id, _stopped_error())])
        self._flush()

    def _read_inbox(self) -> None:
        if not self._engine.num_requests or self._engine.is_blocked:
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

    def _time_out(self, job: Job) -> None:
        self.fail(job, timed_out(job.request.options.timeout_ms))

    def _deliver(self, events: list[EngineEvent]) -> None:
        by_request: defaultdict[str, deque[EngineEvent]] = defaultdict(deque)
        for event in events:
            by_request[event.request_id].append(event)
        for key, own_events in by_request.items():
            if (generation := self._generations.get(key)) is None:
                continue
            try:
                self._deliver_to(generation, own_events)
            except Exception as error:
                self.fail(generation.job, as_request_error(error))

    def _deliver_to(self, generation: Generation, events: deque[EngineEvent]) -> None:
        job = generation.job
        while events:
            match events.popleft():
                case TokenChosen() as token:
                    if generation.add_token(token):
                        events += self._engine.stop_choice(job.key, token.choice)
                case PromptScored() as scores:
                    generation.add_scores(scores)
                case Ended(error=RequestError() as error):
                    raise error
                case Ended():
                    self._end(job, generation.conclude())
                    return
        if news := generation.take_news():
            self._outbox[job.sink] += news

    def _end(self, job: Job, last_events: list[GenerationEvent]) -> None:
        self.clear_alarm(job.key)
        self._generations.pop(job.key, None)
        if self._jobs.pop(job.key, None) is not None:
            self._outbox[job.sink] += last_events

    def _flush(self) -> None:
        while self._outbox:
            sink, events = self._outbox.popitem()
            try:
                sink.send(events)
            except Exception:
                logger.exception("A caller could not be answered")


def _stopped_error() -> RequestError:
    return RequestError(ErrorCode.UNAVAILABLE, "The model's engine has stopped. Try again.")
