"""Asks a server for one line's answer. It outwaits a server that is busy or away."""

import asyncio
import json
import logging
import random
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
from pydantic_core import to_json

from despina.clients.batch.lines import BatchRequest, Line, Models
from despina.clients.batch.settings import BatchSettings
from despina.clients.settings import authorization, root_of
from despina.clock import awake
from despina.errors import RequestError, SetupError, quoted

_CLIENT_LEFT = 499
_AWAY = (_CLIENT_LEFT, HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE)
_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 2.0
_CONNECT_SECONDS = 30
_MAX_ERROR_CHARS = 500

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Endpoint:
    url: str
    concurrency: int
    #: For the lines that name none.
    model: str | None = None
    uds: Path | None = None
    #: Called now and then, to keep the server alive.
    look_after: Callable[[], None] = lambda: None


class _Reply(NamedTuple):
    status: int
    request_id: str
    body: Any


class BatchServer:
    """A fault of the server's is a `SetupError`, and leaves its lines for the next run."""

    def __init__(self, target: Endpoint, settings: BatchSettings) -> None:
        self._target = target
        self._retry_timeout = settings.retry_timeout
        self._warned_at = awake()
        self.session = aiohttp.ClientSession(
            connector=aiohttp.UnixConnector(str(target.uds), limit=0)
            if target.uds
            else aiohttp.TCPConnector(limit=0),
            headers=authorization(settings.api_key),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
        )

    async def check(self) -> None:
        reply = await self._call("GET", "/v1/models")
        if reply.status != HTTPStatus.OK:
            raise SetupError(f"Cannot use {self._target.url}: {_message(reply)} Check --url.")

    async def model_names(self) -> list[str]:
        """The default comes first. Empty if the server does not say."""
        match (await self._call("GET", "/v1/models")).body:
            case {"data": list(cards)}:
                return [card["id"] for card in cards]
        return []

    async def answer(self, line: Line, models: Models) -> bytes:
        try:
            request = line.request()
        except RequestError as error:
            return line.refusal(error)
        return line.answer(request.custom_id, *await self._insist(request), models.choice)

    async def _insist(self, request: BatchRequest) -> _Reply:
        if self._target.model and not request.body.get("model"):
            request.body["model"] = self._target.model
        began_at, gives_up_at = awake(), None
        for num_tries in count():
            reply = await self._call("POST", request.url, request.body)
            if reply.status == HTTPStatus.TOO_MANY_REQUESTS:
                gives_up_at = None
                self._explain_wait(request, reply, began_at)
            elif reply.status not in _AWAY:
                break
            elif awake() >= (gives_up_at := gives_up_at or awake() + self._retry_timeout):
                await self._check_health(reply)
                break
            pause = min(_FIRST_PAUSE_SECONDS * 2 ** min(num_tries, 16), _LONGEST_PAUSE_SECONDS)
            await asyncio.sleep(pause * random.uniform(0.5, 1))
        return reply

    def _explain_wait(self, request: BatchRequest, refusal: _Reply, began_at: float) -> None:
        """It may never end: a line can have more prompts than the server's queue holds."""
        if awake() >= max(began_at, self._warned_at) + self._retry_timeout:
            self._warned_at = awake()
            name, reason = quoted(str(request.custom_id)), _message(refusal)
            log.warning("Request %s is still being turned away: %s", name, reason)

    async def _check_health(self, failure: _Reply) -> None:
        """If the server is well and awake, the fault was the line's."""
        health, sleep = await self._call("GET", "/health"), await self._call("GET", "/is_sleeping")
        if health.status != HTTPStatus.OK or sleep.body == {"is_sleeping": True}:
            raise SetupError(
                f"The server has been away for {self._retry_timeout:g} seconds: "
                f"{_message(failure)} Run the same command again to resume."
            )

    async def _call(self, method: str, route: str, body: Any = None) -> _Reply:
        try:
            async with self.session.request(
                method,
                root_of(self._target.url) + route,
                data=None if body is None else to_json(body),
                headers={"Content-Type": "application/json"},
                allow_redirects=False,
            ) as response:
                text = await response.text(errors="replace")
        except aiohttp.ClientError as error:
            return _Reply(HTTPStatus.BAD_GATEWAY, "", _as_error(f"{error}."))
        if response.status == HTTPStatus.UNAUTHORIZED:
            raise SetupError("The server wants a valid API key. Give it with --api-key.")
        request_id = response.headers.get("X-Request-Id", "")
        return _Reply(response.status, request_id, _read_body(response.status, text))


def models_at(target: Endpoint, settings: BatchSettings) -> Models:
    """Those of a server that is already running."""

    async def ask() -> list[str]:
        server = BatchServer(target, settings)
        async with server.session:
            return await server.model_names()

    names = asyncio.run(ask())
    name = target.model or next(iter(names), None)
    return Models(frozenset(names), {"name": name} if name else {})


def _read_body(status: int, text: str) -> Any:
    """A failure's always has an `error`, even if a proxy wrote it."""
    try:
        body = json.loads(text)
    except ValueError:
        body = text
    match body:
        case {"error": {"message": str()}}:
            return body
        case _ if status == HTTPStatus.OK:
            return body
    return _as_error(f"It answered {status}: {text[:_MAX_ERROR_CHARS]!r}.")


def _as_error(message: str) -> dict[str, Any]:
    return {"error": {"message": message, "param": None, "code": None}}


def _message(failure: _Reply) -> str:
    return str(failure.body["error"]["message"])
