"""The model list, with both OpenAI's fields and Anthropic's. Listing loads nothing."""

from datetime import UTC, datetime
from typing import Any

from aiohttp import web

from despina_gateway.served_model import ServedModel
from despina_gateway.state import REGISTRY


async def list_models(request: web.Request) -> web.Response:
    """The models and their adapters, loaded or not."""
    models = await request.app[REGISTRY].current_models()
    cards = [
        _card(model, name)
        for model in models
        for name in (model.id, *model.entry.aliases, *model.adapters)
    ]
    ends = {"first_id": cards[0]["id"], "last_id": cards[-1]["id"]} if cards else {}
    return web.json_response({"object": "list", "data": cards, "has_more": False, **ends})


async def get_model(request: web.Request) -> web.Response:
    """One model or adapter."""
    name = request.match_info["id"]
    model, _ = await request.app[REGISTRY].find(name)
    return web.json_response(_card(model, name))


def _card(model: ServedModel, name: str) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": model.created_at,
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(model.created_at, UTC).isoformat(),
        "lifecycle": "active",
        "owned_by": "despina",
        "task": model.task,
        "parent": model.id if name in model.adapters else None,
        "max_model_len": model.description.max_model_len if model.description else None,
        "runner": getattr(model.description, "runner", None),
        "problem": model.problem,
    }


routes = [web.get("/v1/models", list_models), web.get("/v1/models/{id:.+}", get_model)]
