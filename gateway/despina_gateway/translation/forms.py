"""Reads a body that is a form with a file, in `multipart/form-data`."""

import asyncio
from typing import Any, get_origin

from aiohttp import BodyPartReader, web
from aiohttp.http_exceptions import HttpProcessingError

from despina.errors import ErrorCode, RequestError, invalid, quoted, refusing_invalid
from despina_gateway.state import SETTINGS
from despina_gateway.translation.bodies import ModelT

FORM_TYPE = "multipart/form-data"

_MAX_FIELDS = 256
#: Of all the fields that are text, together.
_MAX_TEXT_BYTES = 2**20
_PIECE_BYTES = 2**18
_CURE = "Send it as multipart/form-data, as curl does with -F file=@talk.mp3."


async def read_form(request: web.Request, kind: type[ModelT], max_file_bytes: int) -> ModelT:
    """The field named `file` is given as bytes. A field with no value counts as absent."""
    if request.content_type != FORM_TYPE:
        raise invalid(f"This route takes a form with a file. {_CURE}")
    if (request.content_length or 0) > max_file_bytes + _MAX_TEXT_BYTES:
        raise _too_large(max_file_bytes)
    patience = request.app[SETTINGS].stalled_reader_timeout
    try:
        parts = await _receive(request, max_file_bytes, patience)
    except TimeoutError:
        raise invalid(f"The request body stopped arriving for {patience:g} seconds.") from None
    except (ValueError, AssertionError, RuntimeError, HttpProcessingError):
        raise invalid(f"The form is malformed. {_CURE}") from None

    lists = {name for name, f in kind.model_fields.items() if get_origin(f.annotation) is list}
    fields: dict[str, Any] = {}
    for name, data in parts:
        value = data if name == "file" else _text(name, data)
        if name.endswith("[]") or name in lists:
            fields.setdefault(name.removesuffix("[]"), []).append(value)
        elif value != "":
            fields[name] = value
    with refusing_invalid():
        return kind.model_validate(fields)


async def _receive(
    request: web.Request, max_file_bytes: int, patience: float
) -> list[tuple[str, bytes]]:
    parts: list[tuple[str, bytes]] = []
    text_room = _MAX_TEXT_BYTES
    async with asyncio.timeout(patience) as timeout:
        async for part in await request.multipart():
            if not (isinstance(part, BodyPartReader) and part.name):
                raise ValueError
            if len(parts) == _MAX_FIELDS:
                raise invalid(f"The form has more than {_MAX_FIELDS} fields.")
            name, data = part.name, bytearray()
            for other, _ in parts:
                if other.removesuffix("[]") == name.removesuffix("[]") and (
                    other != name or name == "file"
                ):
                    raise invalid(f"The form has {quoted(name)} twice. Send one.", name)
            while not part.at_eof():
                data += await part.read_chunk(_PIECE_BYTES)
                timeout.reschedule(asyncio.get_running_loop().time() + patience)
                if name == "file" and len(data) > max_file_bytes:
                    raise _too_large(max_file_bytes)
                if name != "file" and len(data) > text_room:
                    message = f"The form's text fields hold more than {_MAX_TEXT_BYTES:,} bytes."
                    raise RequestError(ErrorCode.REQUEST_TOO_LARGE, message)
            text_room -= len(data) * (name != "file")
            parts.append((name, bytes(data)))
    return parts


def _text(name: str, data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise invalid(f"{quoted(name)} is not UTF-8 text. A file goes in 'file'.", name) from None


def _too_large(max_file_bytes: int) -> RequestError:
    return RequestError(
        ErrorCode.REQUEST_TOO_LARGE,
        f"The file is larger than {max_file_bytes >> 20} MiB. Compress it, or send it in parts.",
        "file",
    )
