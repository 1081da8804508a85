"""The one queue before an encoder's graph. Requests share each run, and take turns row by row."""

import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

from despina.clock import awake
from despina.embedding.pooling import Vectors
from despina.embedding.runner import TokenizedInput
from despina.errors import RequestError, as_request_error

JobT = TypeVar("JobT", bound=Hashable)
Encode = Callable[[Sequence[TokenizedInput]], list[Vectors | RequestError]]


class RunResult(NamedTuple):
    """What one run did for one job."""

    #: By the index of the row.
    vectors: dict[int, Vectors]
    num_tokens: int
    is_last: bool
    #: By the monotonic clock.
    began_at: float


#: A failure ends its job.
Outcomes = dict[JobT, RunResult | RequestError]


class _Row(NamedTuple):
    number: int
    tokens: TokenizedInput


class Batcher(Generic[JobT]):
    """Safe to share between threads. Its own calls `deliver` after each run, which must not raise.

    A lone job runs at once, and those that arrive during a run share the next.
    """

    def __init__(
        self, encode: Encode, tokens_per_run: int, deliver: Callable[[Outcomes[JobT]], None]
    ) -> None:
        self.num_tokens = 0
        #: The jobs that have rows in the current run.
        self.num_running = 0
        self._encode = encode
        self._tokens_per_run = tokens_per_run
        self._deliver = deliver
        self._queue: OrderedDict[JobT, deque[_Row]] = OrderedDict()
        self._changed = threading.Condition()
        self._is_open = True
        self._run_began_at = awake()
        self._thread = threading.Thread(target=self._work, name="batcher", daemon=True)
        self._thread.start()

    @property
    def seconds_in_run(self) -> float:
        return awake() - self._run_began_at if self.num_running else 0.0

    def add(self, job: JobT, rows: Sequence[TokenizedInput]) -> None:
        # A padded graph can run only rows of like length together.
        in_order = sorted(map(_Row, range(len(rows)), rows), key=lambda row: len(row.tokens))
        with self._changed:
            self._queue[job] = deque(in_order)
            self._changed.notify()

    def drop(self, job: JobT) -> None:
        """The current run may still deliver something for it."""
        with self._changed:
            self._queue.pop(job, None)

    def close(self) -> None:
        with self._changed:
            self._is_open = False
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or not self._is_open)
                if not self._is_open:
                    return
                batch = self._take_rows()
                ending = {job for job in batch if job not in self._queue}
            self._run_began_at, self.num_running = awake(), len(batch)
            outcomes = self._run(batch, ending)
            self.num_running = 0
            self._deliver(outcomes)

    def _take_rows(self) -> dict[JobT, list[_Row]]:
        """A row that is longer than a run's budget runs alone."""
        batch: dict[JobT, list[_Row]] = {}
        room = self._tokens_per_run
        while self._queue:
            job, rows = next(iter(self._queue.items()))
            room -= len(rows[0].tokens)
            if batch and room < 0:
                break
            batch.setdefault(job, []).append(rows.popleft())
            self._queue.move_to_end(job)
            if not rows:
                del self._queue[job]
        return batch

    def _run(self, batch: dict[JobT, list[_Row]], ending: set[JobT]) -> Outcomes[JobT]:
        all_rows = [row.tokens for rows in batch.values() for row in rows]
        self.num_tokens += sum(map(len, all_rows))
        began_at = time.monotonic()
        try:
            results = iter(self._encode(all_rows))
        except Exception as error:
            results = iter([as_request_error(error)] * len(all_rows))
        outcomes: Outcomes[JobT] = {}
        for job, rows in batch.items():
            vectors = {}
            for row in rows:
                if isinstance(result := next(results), RequestError):
                    outcomes[job] = result
                    self.drop(job)
                else:
                    vectors[row.number] = result
            num_tokens = sum(len(row.tokens) for row in rows)
            outcomes.setdefault(job, RunResult(vectors, num_tokens, job in ending, began_at))
        return outcomes
