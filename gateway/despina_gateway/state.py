"""The keys under which the application and its requests hold their state."""

from aiohttp import web

from despina.telemetry.spans import Spans
from despina_gateway.observability.metrics import Metrics
from despina_gateway.registry import Registry
from despina_gateway.sessions import KnownSessions
from despina_gateway.settings import GatewaySettings

SETTINGS = web.AppKey("settings", GatewaySettings)
REGISTRY = web.AppKey("registry", Registry)
SESSIONS = web.AppKey("sessions", KnownSessions)
METRICS = web.AppKey("metrics", Metrics)
#: Only when traces are asked for.
SPANS = web.AppKey("spans", Spans)
#: Only in the first of several processes.
PRIMARY_SOCKET = web.AppKey("primary_socket", str)

REQUEST_ID = web.RequestKey("request_id", str)
SCOPE = web.RequestKey("scope", str)


def scope_of(request: web.Request) -> str:
    """That of the caller's key, or "" on a server without keys."""
    return str(request.get(SCOPE, ""))


def route_path(request: web.Request) -> str:
    """The request's path without `--root-path`."""
    prefix = request.app[SETTINGS].root_path
    if prefix and request.path.startswith(f"{prefix}/"):
        return request.path.removeprefix(prefix)
    return request.path
