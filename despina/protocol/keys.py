"""API keys: how a caller shows one, and the scope that keeps its data apart from other keys'."""

import hashlib
import hmac
from collections.abc import Iterable, Mapping, Sequence

#: The request parameter in which the guard of Triton's ports tells a model its caller's scope.
SCOPE_PARAMETER = "despina-scope"
#: Where a decoder finds the key that it shows to its prefill peers.
KEY_VARIABLE = "DESPINA_API_KEY"
#: In Triton's environment, a secret that the supervisor shows in a parameter of the same name.
SUPERVISOR_KEY = "_DESPINA_SUPERVISOR_KEY"


def _scope_of(key: str) -> str:
    """Only who has the key can name its scope, and the scope does not give the key away."""
    return hashlib.sha256(b"despina scope " + key.encode(errors="surrogateescape")).hexdigest()


def as_metadata(keys: Sequence[str]) -> tuple[tuple[str, bytes], ...]:
    """How one part of a server shows its first key to another. Text metadata must be ASCII."""
    return (("authorization-bin", keys[0].encode(errors="surrogateescape")),) if any(keys) else ()


def is_plain_browser(headers: Mapping[str, str]) -> bool:
    """Whether a browser calls with neither TLS nor a loopback name, as a rebound page makes it.

    No page can remove the first of these headers, nor add the second.
    """
    return "Accept-Language" in headers and "Sec-Fetch-Mode" not in headers


class Keyring:
    def __init__(self, keys: Iterable[str]) -> None:
        self._scopes = [_scope_of(key) for key in keys]

    def admit(self, headers: Mapping[str, str | bytes]) -> str | None:
        """The scope of the key that a caller shows, or None to refuse it. With no keys, ""."""
        if not self._scopes:
            return ""
        # Scopes are all of one length, and all are compared, so the time taken tells nothing.
        matches = [
            scope
            for offer in map(_scope_of, _offered_keys(headers))
            for scope in self._scopes
            if hmac.compare_digest(offer, scope)
        ]
        return matches[0] if matches else None


def _offered_keys(headers: Mapping[str, str | bytes]) -> list[str]:
    authorization, *bare_keys = (
        value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
        for name in ("authorization", "x-api-key", "authorization-bin")
        for value in [headers.get(name, "")]
    )
    scheme, _, token = authorization.partition(" ")
    return [token.strip() if scheme.lower() == "bearer" else "", *bare_keys]
