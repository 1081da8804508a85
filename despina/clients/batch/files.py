"""A batch's two files. The output is the only record of progress, so a kill can lose nothing."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import BinaryIO

from despina.clients.batch.lines import Line, is_failure
from despina.errors import RequestError, SetupError
from despina.protocol.limits import MAX_REQUEST_BYTES


def read_lines(path: Path) -> Iterator[Line]:
    """Blank lines are skipped. One that is too long is cut, and left long enough to be refused."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number in count(1):
            if not (text := file.readline(MAX_REQUEST_BYTES + 2)):
                return
            rest, is_cut = text, len(text) == MAX_REQUEST_BYTES + 2
            while is_cut and rest and not rest.endswith("\n"):
                rest = file.readline(MAX_REQUEST_BYTES)
            if text := text if is_cut else text.strip():
                yield Line(number, text.encode(errors="surrogateescape"))


def count_lines(path: Path) -> int | None:
    """None for a pipe. A file without one good line is refused, before a model is loaded for it."""
    if path.is_fifo():
        return None
    lines, problem = read_lines(path), None
    for num_read, line in enumerate(lines, start=1):
        try:
            line.request()
        except RequestError as error:
            problem = problem or error.message
        else:
            return num_read + sum(1 for _ in lines)
    raise SetupError(
        f"{path} has no request in OpenAI's batch format, which is UTF-8 with one JSON object on "
        f"each line. {problem or 'It is empty.'}"
    )


@dataclass
class Output:
    """Answers are appended in the order of their lines."""

    path: Path
    file: BinaryIO
    num_answers: int = 0
    num_failures: int = 0
    first_failure: str = ""

    def resume(self, lines: Iterator[Line]) -> Iterator[Line] | None:
        """The lines that have no answer yet, if there are any. Half an answer is removed."""
        if self.path.is_file():
            self._lock()
            with self.path.open("rb") as earlier:
                lines = self._skip_answered(lines, earlier)
        first = next(lines, None)
        return chain([first], lines) if first else None

    def write(self, answer: bytes) -> None:
        self.file.write(answer)
        self.file.flush()
        self._count(answer)

    def _skip_answered(self, lines: Iterator[Line], earlier: BinaryIO) -> Iterator[Line]:
        for answer in earlier:
            line = next(lines, None)
            # The shorter of the two, since a kill may have cut the answer anywhere.
            if line is None or not answer.startswith(line.answer_start[: len(answer)]):
                raise SetupError(
                    f"Line {self.num_answers + 1} of {self.path} is not the answer to that request "
                    "of this input. Delete the file to start afresh, or name another."
                )
            if not answer.endswith(b"\n"):
                os.truncate(self.path, earlier.tell() - len(answer))
                return chain([line], lines)
            self._count(answer)
        return lines

    def _count(self, answer: bytes) -> None:
        self.num_answers += 1
        if is_failure(answer):
            self.num_failures += 1
            self.first_failure = self.first_failure or json.loads(answer)["error"]["message"]

    def _lock(self) -> None:
        with suppress(OSError):  # Some file systems have no locks.
            try:
                fcntl.flock(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise SetupError(f"Another batch is writing {self.path}.") from None
