"""Sends rows to the encoder, and knows from its answers how it is."""

import threading
from concurrent.futures import ThreadPoolExecutor

from despina.clock import awake
from despina.embedding.pooling import Vectors
from despina.embedding.runner import TokenizedInput, pad
from despina.errors import cancelled
from despina.protocol.replies import Status, Totals
from despina.runners.stock.signature import RunnableGraph

#: Each call holds one of the 32 threads with which Triton also sends this model's responses.
_MAX_CALLS = 16


class Feeder:
    """Safe to share between threads."""

    def __init__(self, encoder: RunnableGraph, output: str, stall_timeout: float) -> None:
        self._encoder = encoder
        self._output = output
        self._stall_timeout = stall_timeout
        # Not a semaphore, which lets the thread that has just left jump the queue.
        self._calls = ThreadPoolExecutor(_MAX_CALLS, "feed")
        self._lock = threading.Lock()
        self._num_running = 0
        self._moved_at = awake()
        self._totals = Totals()

    def encode(self, rows: list[TokenizedInput], stop: threading.Event) -> Vectors:
        return self._calls.submit(self._call, rows, stop).result()

    def status(self, num_requests: int) -> Status:
        with self._lock:
            quiet_seconds = awake() - self._moved_at
            return Status(
                kind="status",
                healthy=not self._num_running or quiet_seconds < self._stall_timeout,
                num_running=self._num_running,
                num_waiting=max(0, num_requests - self._num_running),
                totals=self._totals.model_copy(),
            )

    def _call(self, rows: list[TokenizedInput], stop: threading.Event) -> Vectors:
        check_wanted(stop)
        with self._lock:
            if not self._num_running:
                self._moved_at = awake()
            self._num_running += 1
            self._totals.prompt_tokens += sum(map(len, rows))
        feeds = pad(rows, max(map(len, rows)))
        if not feeds["token_type_ids"].any():
            del feeds["token_type_ids"]  # Early encoders' configs do not declare it.
        try:
            return self._encoder.run(feeds, [self._output])[0]
        finally:
            with self._lock:
                self._num_running -= 1
                self._moved_at = awake()


def check_wanted(stop: threading.Event) -> None:
    if stop.is_set():
        raise cancelled()
