"""Every failure as an HTTP reply: the one map from error codes to statuses and bodies."""

import logging
import re
from typing import Any, NamedTuple

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from despina.errors import ErrorCode, RequestError, invalid, quoted
from despina.protocol.limits import MAX_REQUEST_BYTES
from despina_gateway.state import REQUEST_ID, SETTINGS, route_path

logger = logging.getLogger(__name__)


class _Rendering(NamedTuple):
    status: int
    openai_type: str
    anthropic_type: str


#: As nginx has it.
CLIENT_LEFT = 499

_INVALID = "invalid_request_error"
_RENDERINGS = {
    ErrorCode.INVALID_REQUEST: _Rendering(400, _INVALID, _INVALID),
    ErrorCode.CONTEXT_LENGTH_EXCEEDED: _Rendering(400, _INVALID, _INVALID),
    ErrorCode.INVALID_API_KEY: _Rendering(401, _INVALID, "authentication_error"),
    ErrorCode.FORBIDDEN: _Rendering(403, _INVALID, "permission_error"),
    ErrorCode.MODEL_NOT_FOUND: _Rendering(404, _INVALID, "not_found_error"),
    ErrorCode.NOT_FOUND: _Rendering(404, _INVALID, "not_found_error"),
    ErrorCode.CONFLICT: _Rendering(409, _INVALID, _INVALID),
    ErrorCode.REQUEST_TOO_LARGE: _Rendering(413, _INVALID, "request_too_large"),
    ErrorCode.QUEUE_FULL: _Rendering(429, "rate_limit_error", "rate_limit_error"),
    ErrorCode.CANCELLED: _Rendering(CLIENT_LEFT, _INVALID, _INVALID),
    ErrorCode.INTERNAL: _Rendering(500, "server_error", "api_error"),
    ErrorCode.UNAVAILABLE: _Rendering(503, "server_error", "overloaded_error"),
    ErrorCode.TIMEOUT: _Rendering(504, "server_error", "timeout_error"),
}
_OVERFLOW = re.compile(r"(\d+) tokens but .*? (\d+) tokens")
_HEADERS = {
    ErrorCode.INVALID_API_KEY: {"WWW-Authenticate": "Bearer"},
    ErrorCode.QUEUE_FULL: {"Retry-After": "1"},
    ErrorCode.UNAVAILABLE: {"Retry-After": "2"},
}


def status_of(error: RequestError) -> int:
    return _RENDERINGS[error.code].status


def openai_error(error: RequestError) -> dict[str, Any]:
    kind = _RENDERINGS[error.code].openai_type
    fields = {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    return {"error": fields}


def anthropic_error(error: RequestError) -> dict[str, Any]:
    kind = _RENDERINGS[error.code].anthropic_type
    message = error.message
    if error.code is ErrorCode.CONTEXT_LENGTH_EXCEEDED and (sizes := _OVERFLOW.search(message)):
        # Agents compact their conversation on exactly these words. A reply needs a token too.
        num_tokens, limit = map(int, sizes.groups())
        most = min(limit, num_tokens - 1)
        message = f"prompt is too long: {num_tokens} tokens > {most} maximum. {message}"
    return {"type": "error", "error": {"type": kind, "message": message}}


def ollama_error(error: RequestError) -> dict[str, Any]:
    return {"error": error.message}


@web.middleware
async def render_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPMethodNotAllowed as refusal:
        allowed = ", ".join(sorted(refusal.allowed_methods))
        response = _reply(request, invalid(f"{quoted(request.path)} takes only {allowed}."))
        response.set_status(refusal.status)
        response.headers["Allow"] = allowed
        return response
    except ConnectionError:
        return hang_up(request)
    except Exception as exception:
        error = _as_request_error(request, exception)
        if error.code is ErrorCode.INTERNAL or request.app[SETTINGS].log_error_stack:
            logger.exception("Request %s failed.", request[REQUEST_ID])
        return hang_up(request) if request.writer.output_size else _reply(request, error)


def hang_up(request: web.Request) -> web.Response:
    """Ends a reply that cannot be finished. The response is for the log; nobody gets it."""
    if request.transport:
        request.transport.abort()
    return web.Response(status=CLIENT_LEFT)


def _as_request_error(request: web.Request, exception: Exception) -> RequestError:
    match exception:
        case RequestError():
            return exception
        case web.HTTPNotFound():
            return RequestError(ErrorCode.NOT_FOUND, f"There is no route {quoted(request.path)}.")
        case web.HTTPForbidden():
            return RequestError(
                ErrorCode.FORBIDDEN,
                "This origin, method or header is not in --allowed-origins, --allowed-methods or "
                "--allowed-headers.",
            )
        case web.HTTPRequestEntityTooLarge():
            return RequestError(
                ErrorCode.REQUEST_TOO_LARGE,
                f"The request's body is over the limit of {MAX_REQUEST_BYTES // 2**20} MiB.",
            )
        case web.HTTPClientError() | web.RequestPayloadError() | HttpProcessingError():
            return invalid("The request's body could not be read. Check its length and encoding.")
    return RequestError(
        ErrorCode.INTERNAL, f"The gateway failed. Its log has request {request[REQUEST_ID]}."
    )


def _reply(request: web.Request, error: RequestError) -> web.Response:
    path = route_path(request)
    is_shared = path.startswith("/v1/models") and "anthropic-version" in request.headers
    if is_shared or path.startswith("/v1/messages"):
        body = anthropic_error(error)
    else:
        body = ollama_error(error) if path.startswith("/api/") else openai_error(error)
    return web.json_response(body, status=status_of(error), headers=_HEADERS.get(error.code))
