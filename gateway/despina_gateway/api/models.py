"""The model list, with both OpenAI's fields and Anthropic's. Listing loads nothing."""

from typing import Any

from aiohttp import web

from despina_gateway.served_model import ServedModel
from despina_gateway.state import REGISTRY


async def list_models(request: web.Request) -> web.Response:
    """The models and their adapters, loaded or not."""
    models = await request.app[REGISTRY].current_models()
    cards = [_card(model, name) for model in models for name in model.names]
    ends = {"first_id": cards[0]["id"], "last_id": cards[-1]["id"]} if cards else {}
    return web.json_response({"object": "list", "data": cards, "has_more": False, **ends})


async def get_model(request: web.Request) -> web.Response:
    """One model or adapter."""
    name = request.match_info["id"]
    await request.app[REGISTRY].current_models()
    model, _ = await request.app[REGISTRY].find(name)
    return web.json_response(_card(model, name))


def _card(model: ServedModel, name: str) -> dict[str, Any]:
    card = model.card
    return {
        "id": name,
        "object": "model",
        "created": int(card.modified_at.timestamp()),
        "type": "model",
        "display_name": name,
        "created_at": card.modified_at.replace(microsecond=0).isoformat(),
        "lifecycle": "active",
        "owned_by": "despina",
        "task": model.task,
        "parent": model.id if name in card.abilities.adapters else None,
        "max_model_len": card.abilities.max_model_len,
        "runner": getattr(model.description, "runner", None),
        "problem": card.problem,
    }


routes = [web.get("/v1/models", list_models), web.get("/v1/models/{id:.+}", get_model)]
