"""GET /page/models: the page's menu. Only the page calls this."""

from aiohttp import web

from despina.formats.tasks import Task
from despina.protocol.catalogue import Abilities
from despina_gateway.state import REGISTRY


async def list_models(request: web.Request) -> web.Response:
    """The models for the chat page. It is internal, and changes with the page."""
    models = await request.app[REGISTRY].current_models()
    menu = [
        {
            "id": name,
            "isLoaded": model.description is not None,
            "transcribes": task is Task.TRANSCRIBE,
            "reads": _kinds_read(model.card.abilities) if model.card.is_usable else None,
        }
        for task in (Task.GENERATE, Task.TRANSCRIBE)
        for model in models
        if model.task is task
        for name in model.names
    ]
    return web.json_response(menu)


def _kinds_read(abilities: Abilities) -> list[str]:
    if abilities.task is Task.TRANSCRIBE:
        return ["recording"]
    seen = ["picture", "video"] if abilities.max_images else []
    return ["document", *seen, *["recording"] * abilities.can_hear]
