"""Loading and unloading models, with `--enable-admin-endpoints`."""

from collections import Counter
from typing import Any

from aiohttp import web

from despina.errors import invalid, quoted
from despina_gateway.served_model import ServedModel
from despina_gateway.state import REGISTRY


async def list_models(request: web.Request) -> web.Response:
    """Every model and its state."""
    rows = await _rows(request, await request.app[REGISTRY].current_models())
    return web.json_response({"object": "list", "data": rows})


async def load_model(request: web.Request) -> web.Response:
    """Loads a model or its new version, and answers when it can serve."""
    model, _ = await request.app[REGISTRY].find(request.match_info["id"])
    await model.load()
    return web.json_response(*await _rows(request, [model]))


async def unload_model(request: web.Request) -> web.Response:
    """Unloads an idle model. The next request for it loads it again."""
    model, adapter = await request.app[REGISTRY].find(request.match_info["id"])
    if adapter:
        raise invalid(f"{quoted(adapter)} is an adapter. It goes with {quoted(model.id)}.", "id")
    await model.unload(is_operator=True)
    return web.json_response(*await _rows(request, [model]))


async def _rows(request: web.Request, models: list[ServedModel]) -> list[dict[str, Any]]:
    registry = request.app[REGISTRY]
    in_flight: Counter[str] = Counter()
    for place, status in (await registry.read()).statuses.items():
        in_flight[place.model_id] += status.num_running + status.num_waiting
    return [
        {
            "id": model.id,
            "loaded": model.description is not None,
            "is_default": model is registry.models[0],
            "last_request_at": (at := model.card.last_request_at) and int(at.timestamp()),
            "requests_in_flight": in_flight[model.id] + model.num_waiting,
            "problem": model.card.problem,
        }
        for model in models
    ]


routes = [
    web.get("/v1/admin/models", list_models),
    web.post("/v1/admin/models/{id:.+}/load", load_model),
    web.delete("/v1/admin/models/{id:.+}", unload_model),
]
