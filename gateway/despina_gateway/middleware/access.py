"""Gives each request an id, counts it, and logs it."""

import logging
import re
import time
import uuid

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from despina.errors import quoted
from despina_gateway.errors import CLIENT_LEFT
from despina_gateway.state import METRICS, PRIMARY_SOCKET, REQUEST_ID, SETTINGS, route_path

logger = logging.getLogger(__name__)

#: As OpenAI's and Anthropic's SDKs read it. A caller may choose the id with the first.
REQUEST_ID_HEADERS = ("X-Request-Id", "Request-Id")

_USABLE_ID = re.compile(r"[!-~]{1,128}")


@web.middleware
async def record_access(request: web.Request, handler: Handler) -> web.StreamResponse:
    given_id = request.headers.get(REQUEST_ID_HEADERS[0], "")
    request[REQUEST_ID] = given_id if _USABLE_ID.fullmatch(given_id) else uuid.uuid4().hex
    started_at = time.monotonic()
    status = CLIENT_LEFT
    try:
        response = await handler(request)
        status = response.status
        return response
    finally:
        # The process that passed a request on has recorded it.
        if request.get_extra_info("sockname") != request.app.get(PRIMARY_SOCKET, False):
            _record(request, status, time.monotonic() - started_at)


async def add_request_id(request: web.Request, response: web.StreamResponse) -> None:
    if REQUEST_ID in request:
        response.headers.update(dict.fromkeys(REQUEST_ID_HEADERS, request[REQUEST_ID]))


def _record(request: web.Request, status: int, seconds: float) -> None:
    settings = request.app[SETTINGS]
    # The route's pattern stands for the path, which may hold a session's or a response's id.
    resource = request.match_info.route.resource
    method = request.method if request.method in hdrs.METH_ALL else "other"
    route = resource.canonical if resource else None
    request.app[METRICS].http_requests.labels(method, route or "none", f"{status // 100}xx").inc()
    if not (
        settings.disable_access_log
        or route_path(request) in settings.disable_access_log_for_endpoints
    ):
        logger.info(
            "%s %s %s %d %.0f ms, request %s",
            request.remote or "local",
            method,
            route or quoted(request.path),
            status,
            seconds * 1000,
            request[REQUEST_ID],
        )
