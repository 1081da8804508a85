"""Keeps a server full of a batch's lines, and writes their answers in order."""

import asyncio
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import NoReturn

from tqdm import tqdm

from despina.clients.batch.lines import Line, Models, count_lines, read_lines
from despina.clients.batch.output import Output
from despina.clients.batch.server import BatchServer, Endpoint
from despina.clients.batch.settings import BatchSettings
from despina.errors import SetupError

#: Later lines overtake a slow one until this much is held, in flight or waiting to be written.
MAX_HELD_BYTES = 64 * 2**20
_BYTES_FOR_EACH_TASK = 2048
_SECONDS_BETWEEN_LOOKS = 0.5
_SECONDS_BETWEEN_LOG_LINES = 10


def run(settings: BatchSettings, models: Models, server: AbstractContextManager[Endpoint]) -> None:
    """The server is entered only if there is something left to do."""
    total = count_lines(settings.input_file)
    with Output(settings.output_file, models) as output:
        lines = output.resume(read_lines(settings.input_file))
        num_kept = output.num_answers
        if lines:
            with server as target:
                asyncio.run(_Run(settings, target, models, output, total).answer(lines))
    summary = f"{output.path} has {output.num_answers:,} answers."
    if num_kept:
        summary += f" {num_kept:,} are from an earlier run: delete the file to start afresh."
    if output.num_failures:
        raise SetupError(
            f"{summary} {output.num_failures:,} are errors. The first: {output.first_failure!r}"
        )
    if not output.num_answers:
        raise SetupError(summary)
    print(summary, file=sys.stderr)


class _Run:
    def __init__(
        self,
        settings: BatchSettings,
        target: Endpoint,
        models: Models,
        output: Output,
        total: int | None,
    ) -> None:
        self._settings = settings
        self._target = target
        self._models = models
        self._output = output
        self._total = total
        self._seats = asyncio.Semaphore(target.concurrency)
        self._unwritten: deque[asyncio.Task[bytes]] = deque()
        self._held_bytes = 0
        self._num_answered = output.num_answers

    async def answer(self, lines: Iterator[Line]) -> None:
        server = BatchServer(self._target, self._settings)
        try:
            async with server.session, asyncio.TaskGroup() as tasks:
                await server.check()
                watch = tasks.create_task(self._watch(self._target.look_after))
                for line in lines:
                    await self._seats.acquire()
                    self._held_bytes += _BYTES_FOR_EACH_TASK + len(line.data)
                    self._unwritten.append(tasks.create_task(self._answer_line(server, line)))
                    await self._write(until_bytes=MAX_HELD_BYTES)
                await self._write(until_bytes=0)
                watch.cancel()
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _answer_line(self, server: BatchServer, line: Line) -> bytes:
        answer = await server.answer(line, self._models)
        self._held_bytes += len(answer) - len(line.data)
        self._num_answered += 1
        self._seats.release()
        return answer

    async def _write(self, until_bytes: int) -> None:
        """Writes what is ready, and waits for more while too much is held."""
        while self._unwritten and (self._unwritten[0].done() or self._held_bytes > until_bytes):
            answer = await self._unwritten.popleft()
            self._output.write(answer)
            self._held_bytes -= _BYTES_FOR_EACH_TASK + len(answer)

    async def _watch(self, look_after: Callable[[], None]) -> NoReturn:
        # A log gets a line now and then, where a terminal gets a bar.
        in_log = not sys.stderr.isatty()
        with tqdm(
            total=self._total,
            initial=self._num_answered,
            unit=" requests",
            smoothing=0,
            miniters=0,
            mininterval=_SECONDS_BETWEEN_LOG_LINES if in_log else 0,
            bar_format="{n}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}]\n" if in_log else None,
        ) as progress:
            try:
                while True:
                    await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
                    progress.update(self._num_answered - progress.n)
                    look_after()
            finally:
                progress.n = self._num_answered
