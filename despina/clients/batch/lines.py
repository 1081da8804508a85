"""OpenAI's batch format: the lines of the input, and the lines that answer them."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from itertools import count
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from despina.errors import ErrorCode, RequestError, SetupError, invalid, quoted, refusing_invalid
from despina.protocol.json_input import parse_json
from despina.protocol.limits import MAX_REQUEST_BYTES

_EXAMPLE = '{"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": {...}}'
_REFUSALS = (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
_ANSWER_START = b'{"id":"batch_req_'
#: A power cut leaves zeros in the place of what had not reached the disk.
_ANSWER_BYTES = re.compile(rb"[\0 -~]*\n?")


class BatchRequest(BaseModel):
    custom_id: str | int
    method: Literal["POST", "post"] = "POST"
    #: A file can reach these routes and no others.
    url: Literal[
        "/v1/chat/completions",
        "/v1/completions",
        "/v1/responses",
        "/v1/messages",
        "/v1/embeddings",
        "/rerank",
        "/v1/rerank",
        "/v2/rerank",
        "/score",
        "/v1/score",
        "/classify",
    ]
    body: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Line:
    #: In the input, from 1.
    number: int
    data: bytes

    @property
    def id(self) -> str:
        """The same in every run, so that an answer shows which line it belongs to."""
        return f"batch_req_{self.number}_{hashlib.blake2b(self.data, digest_size=8).hexdigest()}"

    def request(self) -> BatchRequest:
        fields = parse_json(self.data, f"line {self.number}")
        if not isinstance(fields, dict):
            raise invalid(f"Line {self.number} must be one object, such as {_EXAMPLE}.")
        with refusing_invalid(f"Line {self.number}: "):
            request = BatchRequest.model_validate(fields)
        if request.body.get("stream"):
            raise invalid(f"Line {self.number}: a batch cannot stream. Leave it out.", "stream")
        return request

    def answer(
        self,
        custom_id: str | int | None,
        status: int,
        request_id: str,
        body: Any,
        choice: Mapping[str, str] | None = None,
    ) -> bytes:
        """As in vLLM a failure has an `error`, and as at OpenAI its `body` has one too."""
        fields: dict[str, Any] = {"id": self.id, "custom_id": custom_id}
        if choice:
            fields["model_choice"] = choice
        fields["response"] = {"status_code": status, "request_id": request_id, "body": body}
        fields["error"] = None if status == HTTPStatus.OK else body["error"]
        return _encode(fields)

    def refusal(self, error: RequestError) -> bytes:
        """The answer to a line that cannot be sent."""
        custom_id = None
        with suppress(ValueError, RecursionError):
            match json.loads(self.data):
                case {"custom_id": str() | int() as given}:
                    custom_id = given
        body = {"error": {"message": error.message, "param": error.param, "code": error.code}}
        return self.answer(custom_id, HTTPStatus.BAD_REQUEST, self.id, body)


class _Response(BaseModel):
    status_code: int
    body: Any


class _Error(BaseModel):
    message: str
    code: Any = None


class Answer(BaseModel):
    """A line of the output."""

    id: str = Field(pattern=r"^batch_req_[0-9]{1,18}_[0-9a-f]+$")
    model_choice: dict[str, str] = {}
    response: _Response
    error: _Error | None
    data: bytes

    @classmethod
    def read(cls, data: bytes) -> Self | None:
        """None unless it is a whole answer."""
        with suppress(ValueError, TypeError, RecursionError):
            return cls(**json.loads(data), data=data) if data.endswith(b"\n") else None
        return None

    @property
    def number(self) -> int:
        return int(self.id.split("_")[2])

    @property
    def can_be_retried(self) -> bool:
        """Whether the fault was the server's, or may lie in the server's options."""
        if not self.error:
            return False
        is_refusal = self.response.status_code in _REFUSALS
        return not is_refusal or self.error.code == ErrorCode.CONTEXT_LENGTH_EXCEEDED


def is_damaged_answer(data: bytes) -> bool:
    """Whether a kill or a power cut could have made this of one answer, or of several."""
    start = data.partition(b"\0")[0][: len(_ANSWER_START)]
    return _ANSWER_START.startswith(start) and bool(_ANSWER_BYTES.fullmatch(data))


@dataclass(frozen=True)
class Models:
    """Who answers in this run. Earlier answers are kept only if they came from the same."""

    #: All the names that the server has, if they are known.
    names: frozenset[str] = frozenset()
    #: Goes into each answer: the `name` for lines that have none, and a hash of each own model.
    choice: Mapping[str, str] = field(default_factory=dict)

    def other_than(self, answer: Answer, line: Line) -> str | None:
        """Who gave the answer, if that was someone else."""
        if answer.error:
            return None
        earlier = answer.model_choice
        changes = {key for key, ours in self.choice.items() if earlier.get(key, ours) != ours}
        other = earlier["name"] if "name" in changes else None
        match answer.response.body:
            case {"model": str(name)} if self.names and name not in self.names:
                other = name
        if other and not line.request().body.get("model"):
            return f"another model, {quoted(other)}"
        if changes - {"name"}:
            return "another model, or of one with other conversion options"
        return None


def _encode(fields: dict[str, Any]) -> bytes:
    """In ASCII, since some readers also break lines at U+2028."""
    return json.dumps(fields, separators=(",", ":")).encode() + b"\n"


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
