"""Which web pages may call: our own, and those of `--allowed-origins`.

CORS only keeps a page from reading a reply. A form or a `text/plain` POST is sent without asking,
so a server that has no key must refuse those itself.
"""

import socket
from contextlib import suppress
from ipaddress import ip_address

import aiohttp_cors
from aiohttp import hdrs, web
from aiohttp.typedefs import Handler
from yarl import URL

from despina.errors import ErrorCode, RequestError, quoted
from despina.protocol.keys import is_plain_browser
from despina_gateway.middleware.access import REQUEST_ID_HEADERS
from despina_gateway.settings import GatewaySettings
from despina_gateway.state import SETTINGS

_PREFLIGHT_CACHE_SECONDS = 600
_SAFELISTED_HEADERS = ["Accept", "Accept-Language", "Content-Language", "Content-Type"]
#: Our page sends it. Another site's page cannot without a preflight, whatever a proxy rewrites.
_PAGE_HEADER = "X-Despina-Page"
#: The origin of Tauri's desktop apps on Windows. Elsewhere they have a scheme of their own.
_APP_HOST = "tauri.localhost"
#: Nobody can register a name that ends in one of these.
_PRIVATE_DOMAINS = (".localhost", ".local", ".internal", ".lan", ".home.arpa")


def allow_origins(app: web.Application, settings: GatewaySettings) -> None:
    """CORS for every route that `app` has."""
    methods, headers = settings.allowed_methods, settings.allowed_headers + _SAFELISTED_HEADERS
    options = aiohttp_cors.ResourceOptions(  # type: ignore[no-untyped-call]
        allow_credentials=settings.allow_credentials,
        allow_methods="*" if "*" in methods else methods,
        allow_headers="*" if "*" in headers else headers,
        expose_headers=[*REQUEST_ID_HEADERS, hdrs.RETRY_AFTER],
        max_age=_PREFLIGHT_CACHE_SECONDS,
    )
    cors = aiohttp_cors.setup(app, defaults=dict.fromkeys(settings.allowed_origins, options))
    for resource in app.router.resources():
        cors.add(resource)


@web.middleware
async def refuse_other_sites(request: web.Request, handler: Handler) -> web.StreamResponse:
    page = _calling_page(request)
    allowed = request.app[SETTINGS].allowed_origins
    if page is None or "*" in allowed or page in allowed:
        return await handler(request)
    if _may_be_rebound(page, request.app[SETTINGS]) or not _is_own(request, page):
        raise RequestError(
            ErrorCode.FORBIDDEN,
            f"A web page at {quoted(page)} may not call this server. Add that origin to "
            "--allowed-origins, or set an --api-key.",
        )
    return await handler(request)


def _calling_page(request: web.Request) -> str | None:
    """The origin of the web page that calls. Editors and extensions have schemes of their own."""
    origin = request.headers.get(hdrs.ORIGIN, "").lower()
    if origin == "null" or origin.startswith(("http:", "https:")):
        return None if _parsed(origin).host == _APP_HOST else origin
    # A browser names no origin when a page reads from its own.
    if not origin and is_plain_browser(request.headers) and request.method in ("GET", "HEAD"):
        return f"{request.scheme}://{request.host.lower()}"
    return None


def _is_own(request: web.Request, page: str) -> bool:
    headers = request.headers
    if hdrs.ORIGIN not in headers or _PAGE_HEADER in headers:
        return True
    if site := headers.get("Sec-Fetch-Site"):  # Browsers send it over TLS, and to loopback.
        return site == "same-origin"
    hosts = [request.host, headers.get(hdrs.X_FORWARDED_HOST, "").partition(",")[0]]
    named = [_parsed(f"//{host.strip()}") for host in hosts if host]
    url = _parsed(page)
    # Proxies often leave the port out.
    return any(url.host and n.host == url.host and n.port in (None, url.port) for n in named)


def _may_be_rebound(page: str, settings: GatewaySettings) -> bool:
    """Whether a site may have pointed its name at us, so that the browser takes us for it.

    Behind a container's port or a tunnel, neither our address nor our port tells, and such a page
    can send any `X-Forwarded-` header. But it has no certificate, and it needs a public name.
    """
    host = (_parsed(page).host or "").rstrip(".")
    with suppress(ValueError):
        ip_address(host)
        return False
    own_names = (settings.host.lower(), socket.gethostname().lower())
    is_private = "." not in host or host.endswith(_PRIVATE_DOMAINS) or host in own_names
    return page.startswith("http:") and not is_private


def _parsed(url: str) -> URL:
    try:
        return URL(url)
    except ValueError:
        return URL()
