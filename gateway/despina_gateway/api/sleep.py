"""vLLM's sleep mode, with `--enable-sleep-mode`. Each route acts on every loaded decoder."""

from collections.abc import Mapping

from aiohttp import web
from pydantic import ValidationError

from despina.errors import explain
from despina.protocol.calls import GetStatus, Sleep, WakeUp
from despina.protocol.replies import Status
from despina_gateway.state import REGISTRY

#: Time for long replies to end, or for a large model to be read again.
_LONGEST_SECONDS = 3600


async def sleep(request: web.Request) -> web.Response:
    """Gives back the memory of the weights and the KV cache. Takes `level` and `mode`."""
    await request.app[REGISTRY].tell_decoders(_call(Sleep, dict(request.query)), _LONGEST_SECONDS)
    return await get_is_sleeping(request)


async def wake_up(request: web.Request) -> web.Response:
    """Loads the weights again, and answers when they can serve. Takes `tags`."""
    fields = {**request.query, "tags": request.query.getall("tags", [])}
    await request.app[REGISTRY].tell_decoders(_call(WakeUp, fields), _LONGEST_SECONDS)
    return await get_is_sleeping(request)


async def get_is_sleeping(request: web.Request) -> web.Response:
    """Whether any decoder is asleep."""
    statuses = await request.app[REGISTRY].ask_all(GetStatus(), Status)
    return web.json_response({"is_sleeping": any(each.is_sleeping for each in statuses.values())})


def _call(kind: type[Sleep | WakeUp], fields: Mapping[str, object]) -> Sleep | WakeUp:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise explain(error) from None


routes = [
    web.post("/sleep", sleep),
    web.post("/wake_up", wake_up),
    web.get("/is_sleeping", get_is_sleeping),
]
