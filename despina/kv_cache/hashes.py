"""Names a full block by everything that its KV depends on."""

import hashlib
from array import array

from despina.engine.request import Request
from despina.protocol.step import embeds_within


def extend_chain(
    hashes: list[bytes], request: Request, token_ids: list[int], num_blocks: int, block_size: int
) -> None:
    """Each hash covers its block and all before it, so equal hashes mean equal prefixes."""
    for start in range(len(hashes) * block_size, num_blocks * block_size, block_size):
        end = start + block_size
        before = (
            hashes[-1] if hashes else _digest(ascii((request.adapter, request.cache_salt)).encode())
        )
        prompt_embeds = [
            (each.start, each.digest) for each in embeds_within(request.prompt_embeds, start, end)
        ]
        tokens = array("i", token_ids[start:end]).tobytes()
        hashes.append(_digest(before + tokens + ascii(prompt_embeds).encode()))


def _digest(data: bytes) -> bytes:
    # A collision would show one user another's text, so the hash is a cryptographic one.
    return hashlib.sha256(data).digest()
