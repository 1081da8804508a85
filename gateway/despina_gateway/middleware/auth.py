"""`--api-key`."""

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from despina.errors import ErrorCode, RequestError
from despina.protocol.keys import Keyring
from despina_gateway.state import SCOPE, route_path

_PUBLIC_PATHS = ("/", "/health")


def require_api_key(keys: list[str]) -> Middleware:
    keyring = Keyring(keys)

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if scope := keyring.admit(request.headers):
            request[SCOPE] = scope
        # A browser sends no key with its preflight, which is all that OPTIONS is used for.
        if scope or route_path(request) in _PUBLIC_PATHS or request.method == "OPTIONS":
            return await handler(request)
        raise RequestError(
            ErrorCode.INVALID_API_KEY,
            "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or as "
            "'x-api-key: KEY'.",
        )

    return check
