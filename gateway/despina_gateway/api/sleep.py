"""vLLM's sleep mode, with `--enable-sleep-mode`. Each route acts on every loaded decoder."""

from collections.abc import Mapping

from aiohttp import web

from despina.errors import refusing_invalid
from despina.protocol.calls import Sleep, WakeUp
from despina_gateway.state import REGISTRY

#: Time for long replies to end, or for a large model to be read again.
_LONGEST_SECONDS = 3600


async def sleep(request: web.Request) -> web.Response:
    """Gives back the memory of the weights and the KV cache. Takes `level` and `mode`."""
    return await _tell_decoders(request, Sleep, dict(request.query))


async def wake_up(request: web.Request) -> web.Response:
    """Loads the weights again, and answers when they can serve. Takes `tags`."""
    fields = {**request.query, "tags": request.query.getall("tags", [])}
    return await _tell_decoders(request, WakeUp, fields)


async def get_is_sleeping(request: web.Request) -> web.Response:
    """Whether any decoder is asleep."""
    statuses = (await request.app[REGISTRY].read()).statuses
    return web.json_response({"is_sleeping": any(each.is_sleeping for each in statuses.values())})


async def _tell_decoders(
    request: web.Request, kind: type[Sleep | WakeUp], fields: Mapping[str, object]
) -> web.Response:
    with refusing_invalid():
        call = kind.model_validate(fields)
    await request.app[REGISTRY].tell_decoders(call, _LONGEST_SECONDS)
    return await get_is_sleeping(request)


routes = [
    web.post("/sleep", sleep),
    web.post("/wake_up", wake_up),
    web.get("/is_sleeping", get_is_sleeping),
]
