"""The way out: from a decoder's events to one API's reply, and the parts that replies share."""

import secrets
import time
from abc import ABC, abstractmethod
from typing import Annotated, Any, ClassVar, TypeVar

from aiohttp import web
from pydantic import BaseModel, Field
from pydantic_core import to_json

from despina.errors import RequestError
from despina.protocol.events import Delta, Done, PromptProgress, PromptScores
from despina_gateway.generation import AcceptedGeneration

Progress = PromptProgress | PromptScores | Delta | Done


T = TypeVar("T")

#: A field that is left out of the JSON when it is None.
Omitted = Annotated[T | None, Field(exclude_if=lambda value: value is None)]


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(16)


def now() -> int:
    return int(time.time())


def json_reply(body: BaseModel | bytes) -> web.Response:
    data = body if isinstance(body, bytes) else body.model_dump_json().encode()
    return web.Response(body=data, content_type="application/json")


class Translation(ABC):
    """Is told of `accept` and `feed` for each prompt, and then of `finish` or `fail`.

    A stream is made of what it emits meanwhile. A plain reply is `whole`, after the same calls.
    """

    STREAM_TYPE: ClassVar = "text/event-stream"

    def __init__(self, stream: bool) -> None:
        self.stream = stream
        #: Once this is set, the generation is cancelled and the reply is finished as it stands.
        self.has_enough = False
        self._frames: list[bytes] = []

    @abstractmethod
    def accept(self, prompt_index: int, generation: AcceptedGeneration) -> None: ...

    @abstractmethod
    def feed(self, prompt_index: int, event: Progress) -> None: ...

    @abstractmethod
    async def finish(self) -> None: ...

    @abstractmethod
    def fail(self, error: RequestError) -> None: ...

    @abstractmethod
    def whole(self) -> BaseModel: ...

    def response(self) -> web.Response:
        return json_reply(self.whole())

    def emit(self, data: BaseModel | dict[str, Any] | bytes) -> None:
        if self.stream:
            self._frames += b"data: ", _on_one_line(data), b"\n\n"

    def emit_named(self, name: str, /, **fields: Any) -> None:
        if self.stream:
            self._frames.append(f"event: {name}\n".encode())
            self.emit({"type": name, **fields})

    def fill_silence(self) -> None:
        """Emits something that says nothing, so that a proxy or a client does not give up."""
        self._frames.append(b": keep-alive\n\n")

    def take_frames(self) -> bytes:
        frames = b"".join(self._frames)
        self._frames.clear()
        return frames


class JsonLinesTranslation(Translation):
    """Its stream is one JSON object a line, and has no comments to fill a silence with."""

    STREAM_TYPE: ClassVar = "application/x-ndjson"

    def emit(self, data: BaseModel | dict[str, Any] | bytes) -> None:
        if self.stream:
            self._frames += _on_one_line(data), b"\n"

    @abstractmethod
    def fill_silence(self) -> None: ...


def _on_one_line(data: BaseModel | dict[str, Any] | bytes) -> bytes:
    # Clients that use str.splitlines() would break a line at U+2028 and its kin.
    return data if isinstance(data, bytes) else to_json(data, ensure_ascii=True)
