"""With several gateway processes, the first holds the sessions, and responses kept in memory.

The others pass it the requests that need those, over a private Unix socket.
"""

from collections.abc import AsyncIterator, Mapping
from pathlib import Path

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler
from yarl import URL

from despina_gateway.errors import hang_up
from despina_gateway.middleware.access import REQUEST_ID_HEADERS
from despina_gateway.sessions import SESSION_HEADER
from despina_gateway.state import REQUEST_ID, SETTINGS, route_path

_STATEFUL_PATHS = ("/v1/sessions", "/v1/status", "/v1/debug")
#: Each process writes these for itself.
_HOP_HEADERS = (
    *("connection", "content-encoding", "content-length", "expect", "transfer-encoding"),
    *("access-control-", "x-request-id"),
)


class Forwarder:
    def __init__(self, primary_socket: Path) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.UnixConnector(str(primary_socket), limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def lifetime(self, _: web.Application) -> AsyncIterator[None]:
        async with self._session:
            yield

    @web.middleware
    async def forward(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        in_memory = () if request.app[SETTINGS].response_store else ("/v1/responses",)
        needs_state = route_path(request).startswith(_STATEFUL_PATHS + in_memory)
        if not needs_state and SESSION_HEADER not in request.headers:
            return await handler(request)
        try:
            async with self._session.request(
                request.method,
                URL(f"http://primary{request.rel_url}", encoded=True),
                headers=_end_to_end(request.headers) | {REQUEST_ID_HEADERS[0]: request[REQUEST_ID]},
                data=request.content if request.body_exists else None,
            ) as reply:
                return await _relay(reply, request)
        except (aiohttp.ClientError, ConnectionError):
            return hang_up(request)


async def _relay(reply: aiohttp.ClientResponse, request: web.Request) -> web.StreamResponse:
    response = web.StreamResponse(status=reply.status, headers=_end_to_end(reply.headers))
    await response.prepare(request)
    async for chunk in reply.content.iter_any():
        await response.write(chunk)
    return response


def _end_to_end(headers: Mapping[str, str]) -> dict[str, str]:
    return {k: value for k, value in headers.items() if not k.lower().startswith(_HOP_HEADERS)}
