"""GET /page/models: the page's menu. Only the page calls this."""

from aiohttp import web

from despina_gateway.state import REGISTRY


async def list_models(request: web.Request) -> web.Response:
    """The models for the chat page. It is internal, and changes with the page."""
    menu = [
        {
            "id": name,
            "isLoaded": model.description is not None,
            "readsPictures": bool(model.card.abilities.max_images)
            if model.card.is_usable
            else None,
        }
        for model in await request.app[REGISTRY].current_models()
        if model.task.generates
        for name in model.names
    ]
    return web.json_response(menu)
