"""Sessions, which keep a conversation's KV blocks cached ahead of others."""

from aiohttp import web

from despina.errors import ErrorCode, RequestError
from despina.protocol.calls import DropSession
from despina.protocol.replies import Status
from despina.protocol.scopes import scoped
from despina_gateway.state import REGISTRY, SESSIONS, scope_of


async def create_session(request: web.Request) -> web.Response:
    """A new id to send as `X-Session-Id`."""
    session_id = request.app[SESSIONS].create(scope_of(request))
    return web.json_response({"id": session_id, "object": "session"})


async def delete_session(request: web.Request) -> web.Response:
    """Lets the session's blocks age like any others."""
    scope, session_id = scope_of(request), request.match_info["id"]
    if not request.app[SESSIONS].remove(scope, session_id):
        raise RequestError(
            ErrorCode.NOT_FOUND,
            "There is no such session. It may have been dropped for newer ones.",
        )
    await request.app[REGISTRY].ask_all(DropSession(session_id=scoped(scope, session_id)), Status)
    return web.json_response({"id": session_id, "object": "session", "deleted": True})


routes = [web.post("/v1/sessions", create_session), web.delete("/v1/sessions/{id}", delete_session)]
