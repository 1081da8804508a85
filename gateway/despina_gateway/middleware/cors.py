"""CORS. Without `--allowed-origins` none of this is installed, and browsers refuse other sites."""

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from despina.errors import invalid
from despina_gateway.middleware.access import REQUEST_ID_HEADER
from despina_gateway.state import SETTINGS

_PREFLIGHT_CACHE_SECONDS = 600
_ALWAYS_ALLOWED_HEADERS = ["accept", "accept-language", "content-language", "content-type"]


@web.middleware
async def answer_preflight(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Comes before the key is checked, since a browser sends none with its preflight."""
    method = request.headers.get(hdrs.ACCESS_CONTROL_REQUEST_METHOD)
    if request.method != hdrs.METH_OPTIONS or method is None:
        return await handler(request)
    settings = request.app[SETTINGS]
    headers = request.headers.get(hdrs.ACCESS_CONTROL_REQUEST_HEADERS, "")
    if not _allowed_origin(request):
        raise invalid("This origin is not in --allowed-origins.")
    if not _allows(settings.allowed_methods, method):
        raise invalid("This method is not in --allowed-methods.")
    allowed_headers = settings.allowed_headers + _ALWAYS_ALLOWED_HEADERS
    if not all(_allows(allowed_headers, name) for name in headers.replace(",", " ").split()):
        raise invalid("One of these headers is not in --allowed-headers.")
    return web.Response(
        status=204,
        headers={
            hdrs.ACCESS_CONTROL_ALLOW_METHODS: method,
            hdrs.ACCESS_CONTROL_ALLOW_HEADERS: headers,
            hdrs.ACCESS_CONTROL_MAX_AGE: str(_PREFLIGHT_CACHE_SECONDS),
        },
    )


async def add_cors_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers[hdrs.VARY] = hdrs.ORIGIN
    if origin := _allowed_origin(request):
        response.headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = origin
        response.headers[hdrs.ACCESS_CONTROL_EXPOSE_HEADERS] = f"{REQUEST_ID_HEADER}, Retry-After"
        if request.app[SETTINGS].allow_credentials:
            response.headers[hdrs.ACCESS_CONTROL_ALLOW_CREDENTIALS] = "true"


def _allowed_origin(request: web.Request) -> str | None:
    origin = request.headers.get(hdrs.ORIGIN, "")
    return origin if _allows(request.app[SETTINGS].allowed_origins, origin) else None


def _allows(allowed: list[str], asked: str) -> bool:
    return asked.isascii() and any(name.lower() in ("*", asked.lower()) for name in allowed)
