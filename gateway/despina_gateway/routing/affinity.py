"""Which decoder should serve a conversation, so that its later turns find their prefix cached."""

import hashlib
import math
from collections.abc import Mapping

from despina.protocol.calls import GenerationRequest

_PROMPT_CHARS = 1024
_PROMPT_IDS = 256
#: A rank takes at most this many times the mean load, as a replica does behind the proxy.
_LOAD_BOUND = 1.75


def affinity_key(request: GenerationRequest) -> str:
    """A hash, so that no session id or text reaches a proxy's log."""
    return _digest(request.session_id or _opening(request))


def by_preference(key: str, loads: Mapping[str, int]) -> list[str]:
    """The ranks in the key's own order (rendezvous hashing), with the overloaded ones last."""
    bound = math.ceil(_LOAD_BOUND * (sum(loads.values()) + 1) / len(loads))
    return sorted(loads, key=lambda rank: (loads[rank] >= bound, _digest((key, rank))))


def _opening(request: GenerationRequest) -> object:
    """What later turns repeat. A system prompt alone would send everyone to one decoder."""
    if request.audio:
        return len(request.audio.data), request.audio.data[:_PROMPT_CHARS]
    if request.history:
        return request.history[:_PROMPT_IDS]
    if request.prompt is not None:
        return request.prompt[: _PROMPT_CHARS if isinstance(request.prompt, str) else _PROMPT_IDS]
    opening = []
    for message in request.messages or []:
        images = [image.url or image.image_embeds for image in message.images]
        opening.append((message.role, message.content, images))
        if message.role == "user":
            break
    return opening


def _digest(value: object) -> str:
    return hashlib.blake2b(ascii(value).encode(), digest_size=8).hexdigest()
