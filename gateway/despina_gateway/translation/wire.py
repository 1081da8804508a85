"""Small parts from which replies are built."""

import secrets
import time
from typing import Annotated, TypeVar

from aiohttp import web
from pydantic import BaseModel, Field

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
