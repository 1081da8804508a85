"""Keeps callers with different keys apart. The scope of a server without keys is ""."""

import hashlib

from despina.protocol.calls import GenerationRequest


def scoped(scope: str, name: str) -> str:
    """A caller's own name for something, as no caller with another key can spell it."""
    if not scope:
        return name
    return hashlib.sha256(f"{scope} {name}".encode(errors="surrogatepass")).hexdigest()


def within(scope: str, request: GenerationRequest) -> GenerationRequest:
    """The request then shares no session, and nothing that is cached, with another key's."""
    if not scope:
        return request
    session_id = request.session_id and scoped(scope, request.session_id)
    salted = request.with_options(cache_salt=scoped(scope, request.options.cache_salt or ""))
    return salted.model_copy(update={"session_id": session_id})
