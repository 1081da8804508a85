"""A batch's output. It is the only record of progress, so a kill can lose nothing.

Answers are appended in the order of their lines. If some in the middle have to be asked for again,
new answers are appended to a second file, which is merged in as this run ends or the next begins.
"""

import fcntl
import heapq
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import chain, groupby
from pathlib import Path
from typing import IO, NoReturn, Self

from despina.clients.batch.lines import Answer, Line, Models, is_damaged_answer
from despina.errors import SetupError

_AFRESH = "Delete the file to start afresh, or name another."


class Output:
    def __init__(self, path: Path, models: Models) -> None:
        self.path = path
        self.num_answers = 0
        self.num_failures = 0
        self.first_failure = ""
        self._models = models
        self._real_path = path.resolve()
        self._retries = self._real_path.with_name(f"{self._real_path.name}.retries")
        self._open_files = ExitStack()
        self._file: IO[bytes] = self._open(path)
        #: Where the last whole answer ends, and whether anything before that is damaged.
        self._whole_bytes = 0
        self._has_damage = False
        self._is_retrying = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._open_files:
            if self._is_retrying:
                self._merge()

    def resume(self, lines: Iterator[Line]) -> Iterator[Line] | None:
        """The lines that are still to be asked, if any. Another batch's output is left as it is."""
        if self.path.is_file():
            self._lock(self._file)
            if not self.path.stat().st_size:
                self._retries.unlink(missing_ok=True)
            lines = self._unanswered(lines)
        first = next(lines, None)
        return chain([first], lines) if first else None

    def write(self, data: bytes) -> None:
        self._file.write(data)
        self._file.flush()
        self.num_answers += 1
        if not data.endswith(b'"error":null}\n') and (answer := Answer.read(data)):
            self._count_failure(answer)

    def _unanswered(self, lines: Iterator[Line]) -> Iterator[Line]:
        # The input may be a pipe, and the lines to ask again may be all of it.
        again = self._open_files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        for answer in self._answers():
            for line in lines:
                if line.number >= answer.number:
                    break
                _keep(line, again)
            else:
                self._refuse(answer.number)
            if line.id != answer.id:
                self._refuse(answer.number)
            if other := self._models.other_than(answer, line):
                raise SetupError(f"{self.path} has the answers of {other}. {_AFRESH}")
            if answer.can_be_retried:
                _keep(line, again)
                continue
            self.num_answers += 1
            self._count_failure(answer)
        if self._has_damage or self._retries.exists():
            self._merge()
        else:
            os.truncate(self.path, self._whole_bytes)
        if again.tell():
            self._file, self._is_retrying = self._open(self._retries), True
            shutil.copymode(self.path, self._retries)
        return chain(_kept(again), lines)

    def _answers(self) -> Iterator[Answer]:
        """One for each line that has any: the latest."""
        paths = [path for path in (self._retries, self.path) if path.exists()]
        merged = heapq.merge(*map(self._read, paths), key=_number)
        return (next(answers) for _, answers in groupby(merged, _number))

    def _read(self, path: Path) -> Iterator[Answer]:
        last_number, damaged_bytes = 0, 0
        with path.open("rb") as file:
            for position, data in enumerate(file, start=1):
                if (answer := Answer.read(data)) and answer.number > last_number:
                    last_number = answer.number
                    self._whole_bytes = file.tell()
                    self._has_damage |= damaged_bytes > 0
                    yield answer
                elif not answer and is_damaged_answer(data):
                    damaged_bytes += len(data)
                else:
                    raise SetupError(
                        f"Line {position} of {path} is not the answer to that request of this "
                        f"input. {_AFRESH}"
                    )

    def _merge(self) -> None:
        draft = self._retries.with_suffix(".merging")
        draft.unlink(missing_ok=True)
        self._file = self._open(draft)
        self._lock(self._file)
        shutil.copymode(self.path, draft)
        self._file.writelines(answer.data for answer in self._answers())
        self._file.flush()
        os.fsync(self._file.fileno())
        draft.replace(self._real_path)
        self._retries.unlink(missing_ok=True)

    def _refuse(self, number: int) -> NoReturn:
        raise SetupError(
            f"What {self.path} has for line {number} is not the answer to that request of this "
            f"input. {_AFRESH}"
        )

    def _count_failure(self, answer: Answer) -> None:
        if answer.error:
            self.num_failures += 1
            self.first_failure = self.first_failure or answer.error.message

    def _open(self, path: Path) -> IO[bytes]:
        return self._open_files.enter_context(path.open("ab"))

    def _lock(self, file: IO[bytes]) -> None:
        with suppress(OSError):  # Some file systems have no locks.
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise SetupError(f"Another batch is writing {self.path}.") from None


def _number(answer: Answer) -> int:
    return answer.number


def _keep(line: Line, file: IO[bytes]) -> None:
    file.write(b"%d %d\n%b" % (line.number, len(line.data), line.data))


def _kept(file: IO[bytes]) -> Iterator[Line]:
    file.seek(0)
    while header := file.readline():
        number, length = map(int, header.split())
        yield Line(number, file.read(length))
