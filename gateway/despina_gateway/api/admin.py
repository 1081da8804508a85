"""Loading and unloading models, with `--enable-admin-endpoints`."""

from typing import Any

from aiohttp import web

from despina.errors import invalid, quoted
from despina_gateway.served_model import ServedModel
from despina_gateway.state import REGISTRY


async def list_models(request: web.Request) -> web.Response:
    """Every model and its state."""
    models = await request.app[REGISTRY].current_models()
    return web.json_response({"object": "list", "data": [_row(request, model) for model in models]})


async def load_model(request: web.Request) -> web.Response:
    """Loads a model, and answers when it can serve."""
    registry = request.app[REGISTRY]
    model, _ = await registry.find(request.match_info["id"])
    await registry.survey()
    await registry.loader.load(model)
    return web.json_response(_row(request, model))


async def unload_model(request: web.Request) -> web.Response:
    """Unloads an idle model. The next request for it loads it again."""
    registry = request.app[REGISTRY]
    model, adapter = await registry.find(request.match_info["id"])
    if adapter:
        raise invalid(f"{quoted(adapter)} is an adapter. It goes with {quoted(model.id)}.", "id")
    await registry.loader.unload(model)
    return web.json_response(_row(request, model))


def _row(request: web.Request, model: ServedModel) -> dict[str, Any]:
    return {
        "id": model.id,
        "loaded": model.description is not None,
        "is_default": model is request.app[REGISTRY].models[0],
        "last_request_at": model.last_request_at and int(model.last_request_at),
        "requests_in_flight": model.num_in_flight,
        "problem": model.problem,
    }


routes = [
    web.get("/v1/admin/models", list_models),
    web.post("/v1/admin/models/{id:.+}/load", load_model),
    web.delete("/v1/admin/models/{id:.+}", unload_model),
]
