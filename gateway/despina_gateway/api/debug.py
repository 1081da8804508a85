"""Introspection, with `--enable-debug-endpoints`. It shows no secret, prompt or session id."""

from aiohttp import web

from despina.protocol.calls import GetStatus, Inspect
from despina.protocol.replies import Inspection, Status, session_prefix
from despina_gateway.state import REGISTRY, SESSIONS, SETTINGS

#: An endpoint's URL may hold a password.
_SECRET_SETTINGS = {"api_key", "otlp_traces_endpoint"}


async def get_config(request: web.Request) -> web.Response:
    """The settings of the gateway and of each loaded model."""
    registry = request.app[REGISTRY]
    inspections = await registry.ask_all(Inspect(), Inspection)
    settings = {place.model_id: each.settings for place, each in reversed(inspections.items())}
    models = {
        model.id: {
            "description": model.description.model_dump(exclude={"kind"}),
            "settings": settings[model.id],
        }
        for model in registry.models
        if model.description and model.id in settings
    }
    gateway = request.app[SETTINGS].model_dump(mode="json", exclude=_SECRET_SETTINGS)
    return web.json_response({"gateway": gateway, "models": models})


async def get_sessions(request: web.Request) -> web.Response:
    """The sessions, least recently used first, and the blocks that each model keeps for them."""
    inspections = await request.app[REGISTRY].ask_all(Inspect(), Inspection)
    sessions = [
        {"id_prefix": session_prefix(session_id), "last_used_at": int(last_used_at)}
        for session_id, last_used_at in request.app[SESSIONS].last_used_at.items()
    ]
    models = {
        place.name: [use.model_dump() for use in inspection.sessions]
        for place, inspection in inspections.items()
    }
    return web.json_response(
        {"active_sessions": len(sessions), "sessions": sessions, "models": models}
    )


async def get_kv(request: web.Request) -> web.Response:
    """Each loaded model's KV pool and totals."""
    statuses = await request.app[REGISTRY].ask_all(GetStatus(), Status)
    models = {at.name: status.model_dump(exclude={"kind"}) for at, status in statuses.items()}
    return web.json_response({"models": models})


async def get_trace(request: web.Request) -> web.Response:
    """The latest steps of `?model=`, or of the default, as a file that Perfetto opens."""
    registry = request.app[REGISTRY]
    model, _ = await registry.find(request.query.get("model"))
    if not model.description:
        return web.json_response({"traceEvents": []})
    return web.json_response((await model.ask(Inspect(), Inspection)).trace)


routes = [
    web.get("/v1/debug/config", get_config),
    web.get("/v1/debug/sessions", get_sessions),
    web.get("/v1/debug/kv", get_kv),
    web.get("/v1/debug/trace", get_trace),
]
