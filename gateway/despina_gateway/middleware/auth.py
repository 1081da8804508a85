"""`--api-key`."""

import hashlib
import hmac

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from despina.errors import ErrorCode, RequestError
from despina_gateway.state import route_path

_PUBLIC_PATHS = ("/", "/health")


def require_api_key(keys: list[str]) -> Middleware:
    digests = [_digest(key) for key in keys]

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        # Digests are all of one length, and all are compared, so the time taken tells nothing.
        matches = [
            hmac.compare_digest(_digest(offer), digest)
            for offer in _offered_keys(request)
            for digest in digests
        ]
        # A browser sends no key with its preflight, which is all that OPTIONS is used for.
        if any(matches) or route_path(request) in _PUBLIC_PATHS or request.method == "OPTIONS":
            return await handler(request)
        raise RequestError(
            ErrorCode.INVALID_API_KEY,
            "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or as "
            "'x-api-key: KEY'.",
        )

    return check


def _offered_keys(request: web.Request) -> list[str]:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    bearer = token.strip() if scheme.lower() == "bearer" else ""
    return [bearer, request.headers.get("x-api-key", "")]


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()
