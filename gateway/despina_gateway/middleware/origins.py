"""Which web pages may call: our own, and those of `--allowed-origins`.

CORS only keeps a page from reading a reply. A form or a `text/plain` POST is sent without asking,
so a server that has no key must refuse those itself.
"""

import socket
from ipaddress import ip_address

import aiohttp_cors
from aiohttp import hdrs, web
from aiohttp.typedefs import Handler
from yarl import URL

from despina.errors import ErrorCode, RequestError, quoted
from despina_gateway.middleware.access import REQUEST_ID_HEADERS
from despina_gateway.settings import GatewaySettings
from despina_gateway.state import SETTINGS

_PREFLIGHT_CACHE_SECONDS = 600
_SAFELISTED_HEADERS = ["Accept", "Accept-Language", "Content-Language", "Content-Type"]
#: Our page sends it. Another site's page cannot without a preflight, whatever a proxy rewrites.
_PAGE_HEADER = "X-Despina-Page"
#: The origin of Tauri's desktop apps on Windows. Elsewhere they have a scheme of their own.
_APP_HOST = "tauri.localhost"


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
    if _is_rebound(request, page) or not _is_own(request, page):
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
    is_browser = request.headers.get(hdrs.USER_AGENT, "").startswith("Mozilla/")
    if not origin and is_browser and request.method in (hdrs.METH_GET, hdrs.METH_HEAD):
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


def _is_rebound(request: web.Request, page: str) -> bool:
    """Whether a site has pointed its name at loopback, so that the browser takes us for it.

    Such a page can send any `X-Forwarded-` header, so those prove no proxy. But it has no
    certificate, and it must name the very port that we listen on, while a proxy has its own.
    """
    match request.get_extra_info("sockname"):
        case (str(address), int(port), *_) if page.startswith("http:"):
            asked = _parsed(f"http://{request.host}")
            is_direct = ip_address(address).is_loopback and asked.port == port
            return is_direct and not _names_this_machine(asked.host or "", request.app[SETTINGS])
    return False


def _names_this_machine(host: str, settings: GatewaySettings) -> bool:
    try:
        ip_address(host)
    except ValueError:
        own_names = (settings.host.lower(), socket.gethostname().lower())
        return host in own_names or host.rstrip(".").rpartition(".")[2] == "localhost"
    return True


def _parsed(url: str) -> URL:
    try:
        return URL(url)
    except ValueError:
        return URL()
