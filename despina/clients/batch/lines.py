"""OpenAI's batch format: a line of the input, and the line that answers it."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from despina.errors import RequestError, explain, invalid
from despina.protocol.json_input import parse_json

_EXAMPLE = '{"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": {...}}'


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

    @property
    def answer_start(self) -> bytes:
        return _encode({"id": self.id}).removesuffix(b"}\n")

    def request(self) -> BatchRequest:
        fields = parse_json(self.data, f"line {self.number}")
        if not isinstance(fields, dict):
            raise invalid(f"Line {self.number} must be one object, such as {_EXAMPLE}.")
        try:
            request = BatchRequest.model_validate(fields)
        except ValidationError as error:
            cause = explain(error)
            raise invalid(f"Line {self.number}: {cause.message}", cause.param) from None
        if request.body.get("stream"):
            raise invalid(f"Line {self.number}: a batch cannot stream. Leave it out.", "stream")
        return request

    def answer(self, custom_id: str | int | None, status: int, request_id: str, body: Any) -> bytes:
        """As in vLLM a failure has an `error`, and as at OpenAI its `body` has one too."""
        response = {"status_code": status, "request_id": request_id, "body": body}
        error = None if status == HTTPStatus.OK else body["error"]
        return _encode(
            {"id": self.id, "custom_id": custom_id, "response": response, "error": error}
        )

    def refusal(self, error: RequestError) -> bytes:
        """The answer to a line that cannot be sent."""
        custom_id = None
        with suppress(ValueError, RecursionError):
            match json.loads(self.data):
                case {"custom_id": str() | int() as given}:
                    custom_id = given
        body = {"error": {"message": error.message, "param": error.param, "code": error.code}}
        return self.answer(custom_id, HTTPStatus.BAD_REQUEST, self.id, body)


def is_failure(answer: bytes) -> bool:
    return not answer.rstrip().endswith(b'"error":null}')


def _encode(fields: dict[str, Any]) -> bytes:
    """In ASCII, since some readers also break lines at U+2028."""
    return json.dumps(fields, separators=(",", ":")).encode() + b"\n"
