"""A batch's input."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path

from despina.clients.batch.lines import Line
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
