"""A pool of threads on which no one caller's work can keep the others' waiting."""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

Job = Callable[[], object]


class Lanes:
    """The jobs of one lane run in order and one at a time, and the lanes take turns."""

    def __init__(self, num_threads: int, name: str) -> None:
        self._pool = ThreadPoolExecutor(num_threads, thread_name_prefix=name)
        self._lock = threading.Lock()
        #: For each lane that has a job in the pool, the jobs behind that one.
        self._waiting: dict[Hashable, deque[Job]] = {}

    def submit(self, job: Job, lane: Hashable | None = None) -> None:
        lane = object() if lane is None else lane
        with self._lock:
            if lane in self._waiting:
                self._waiting[lane].append(job)
            else:
                self._waiting[lane] = deque()
                self._pool.submit(self._run, job, lane)

    def close(self) -> None:
        """Drops the jobs that have not begun, and waits for the rest."""
        self._pool.shutdown(cancel_futures=True)

    def _run(self, job: Job, lane: Hashable) -> None:
        try:
            job()
        finally:
            with self._lock, suppress(RuntimeError):  # The pool has been closed.
                if self._waiting[lane]:
                    self._pool.submit(self._run, self._waiting[lane].popleft(), lane)
                else:
                    del self._waiting[lane]
