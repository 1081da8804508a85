"""Passes on the HTTP requests that bring a key, if there is one, and that no web page sent.

Each is read whole and written anew, so Triton's old HTTP parser never sees a caller's framing.
"""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path

from aiohttp import ClientError, ClientSession, ClientTimeout, UnixConnector, hdrs, web
from yarl import URL

from despina.protocol.keys import SCOPE_PARAMETER, Keyring, is_plain_browser
from despina.supervisor.guard import REFUSAL

_PUBLIC_PATHS = ("/v2/health/live", "/v2/health/ready")
_PASSED_ON = (
    *(hdrs.CONTENT_TYPE, hdrs.ACCEPT_ENCODING, "Inference-Header-Content-Length"),
    *("traceparent", "tracestate"),
)
_MAX_BODY_BYTES = 2**31 - 1


@asynccontextmanager
async def relaying_http(
    host: str, port: int, socket: Path, keyring: Keyring
) -> AsyncIterator[None]:
    async with ClientSession(
        connector=UnixConnector(str(socket), limit=0, force_close=True),
        timeout=ClientTimeout(),
        auto_decompress=False,
        skip_auto_headers=_PASSED_ON,
    ) as triton:
        app = web.Application(client_max_size=_MAX_BODY_BYTES)
        app.router.add_route("*", "/{path:.*}", partial(_relay, triton, keyring))
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
        await runner.setup()
        try:
            await web.TCPSite(runner, host or "0.0.0.0", port).start()
            yield
        finally:
            await runner.cleanup()


async def _relay(
    triton: ClientSession, keyring: Keyring, request: web.Request
) -> web.StreamResponse:
    scope = keyring.admit(request.headers)
    if scope is None and (request.raw_path not in _PUBLIC_PATHS or request.body_exists):
        return _error(HTTPStatus.UNAUTHORIZED, REFUSAL)
    # A browser names the page in every POST, also in those that it sends without asking.
    if not scope and (hdrs.ORIGIN in request.headers or is_plain_browser(request.headers)):
        return _error(HTTPStatus.FORBIDDEN, "A web page may not call Triton. Call the gateway.")
    headers = {name: request.headers[name] for name in _PASSED_ON if name in request.headers}
    body = await request.read()
    if scope:
        headers[SCOPE_PARAMETER] = scope
        if request.path.endswith(("/generate", "/generate_stream")):
            body = _with_scope(body, scope)

    reply = web.StreamResponse()
    url = URL(f"http://triton{request.rel_url.raw_path}", encoded=True)
    try:
        async with triton.request(request.method, url, headers=headers, data=body) as answer:
            reply.set_status(answer.status)
            reply.headers.extend(answer.headers)
            for name in (hdrs.TRANSFER_ENCODING, hdrs.CONNECTION):
                reply.headers.popall(name, None)
            await reply.prepare(request)
            async for piece in answer.content.iter_any():
                await reply.write(piece)
    except ClientError:
        if not reply.prepared:
            return _error(HTTPStatus.SERVICE_UNAVAILABLE, "Triton does not answer. Try again.")
        if request.transport:
            request.transport.close()  # Or the reply would look whole.
    return reply


def _with_scope(body: bytes, scope: str) -> bytes:
    """These routes forward no header, but make a parameter of each field that is no input."""
    with suppress(ValueError, TypeError, RecursionError):  # Triton says what is wrong with it.
        return json.dumps(json.loads(body) | {SCOPE_PARAMETER: scope}).encode()
    return body


def _error(status: HTTPStatus, message: str) -> web.Response:
    return web.json_response({"error": message}, status=status)
