"""Puts the aiohttp application together."""

import asyncio
from collections.abc import AsyncIterator

from aiohttp import web

from despina.protocol.limits import MAX_REQUEST_BYTES
from despina.telemetry.spans import Spans
from despina_gateway.api import (
    admin,
    audio,
    chat_completions,
    completions,
    debug,
    embeddings,
    infill,
    messages,
    models,
    ollama,
    openapi,
    page,
    responses,
    scores,
    sessions,
    sleep,
    status,
    tei,
    tokens,
)
from despina_gateway.errors import render_errors
from despina_gateway.middleware.access import add_request_id, record_access
from despina_gateway.middleware.auth import require_api_key
from despina_gateway.middleware.forwarding import Forwarder
from despina_gateway.middleware.origins import allow_origins, refuse_other_sites
from despina_gateway.observability.logs import log_load_summaries
from despina_gateway.observability.metrics import Metrics
from despina_gateway.registry import Registry
from despina_gateway.sessions import KnownSessions
from despina_gateway.settings import GatewaySettings, Plan
from despina_gateway.state import METRICS, PRIMARY_SOCKET, REGISTRY, SESSIONS, SETTINGS, SPANS


def create_app(plan: Plan, registry: Registry) -> web.Application:
    settings = plan.settings
    app = web.Application(client_max_size=MAX_REQUEST_BYTES)
    app[SETTINGS] = settings
    app[REGISTRY] = registry
    app[SESSIONS] = KnownSessions(settings.max_sessions)
    app[METRICS] = Metrics()
    app.cleanup_ctx.append(responses.open_store)
    if plan.is_primary and not settings.disable_log_stats:
        app.cleanup_ctx.append(_load_summaries)
    _add_middlewares(app, settings)
    if plan.worker and plan.is_primary:
        app[PRIMARY_SOCKET] = str(plan.worker.primary_socket)
    elif plan.worker:
        forwarder = Forwarder(plan.worker.primary_socket)
        app.middlewares.append(forwarder.forward)
        app.cleanup_ctx.append(forwarder.lifetime)
    if settings.otlp_traces_endpoint:  # Its last spans are sent when the process exits.
        app[SPANS] = Spans(settings.otlp_traces_endpoint)
    _add_routes(app, settings)
    if settings.allowed_origins:
        allow_origins(app, settings)
    return app


def _add_middlewares(app: web.Application, settings: GatewaySettings) -> None:
    """The outermost comes first."""
    app.middlewares.extend([record_access, render_errors])
    app.on_response_prepare.append(add_request_id)
    # A page that has no key can do nothing with a server that wants one.
    guard = require_api_key(settings.api_key) if settings.api_key else refuse_other_sites
    app.middlewares.append(guard)


def _add_routes(app: web.Application, settings: GatewaySettings) -> None:
    resources = [chat_completions, completions, infill, responses, messages, embeddings, tokens]
    resources += [audio, scores, tei, ollama, models, sessions, status, openapi, page]
    optional = {
        admin: settings.enable_admin_endpoints,
        debug: settings.enable_debug_endpoints,
        sleep: settings.enable_sleep_mode,
    }
    resources += [resource for resource, is_enabled in optional.items() if is_enabled]
    routes = [route for resource in resources for route in resource.routes]
    # Some proxies strip their prefix and some do not.
    for prefix in dict.fromkeys(["", settings.root_path]):
        app.add_routes(web.RouteDef(r.method, prefix + r.path, r.handler, r.kwargs) for r in routes)


async def _load_summaries(app: web.Application) -> AsyncIterator[None]:
    task = asyncio.create_task(log_load_summaries(app[REGISTRY], app[SETTINGS].log_stats_interval))
    yield
    task.cancel()
