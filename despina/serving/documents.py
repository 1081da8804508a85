"""Puts each PDF's text in its place in a chat, with its pages as images for a model that sees."""

import base64
from collections.abc import Iterator
from enum import Enum, auto
from itertools import groupby
from typing import TYPE_CHECKING

from despina.errors import invalid, quoted
from despina.isolation import OverLimit, ProcessLimits, isolated
from despina.protocol.calls import GenerationRequest
from despina.protocol.messages import Image, Message, bytes_of_file

if TYPE_CHECKING:
    from despina.media.pdfs import Page

_LIMITS = ProcessLimits(cpu_seconds=60, memory_bytes=2 * 2**30)
#: In a longer document, a page that is only text is not worth its image's time, unless asked for.
_MAX_PLAIN_PAGES = 8


class _Shown(Enum):
    """The pages that a model sees as images. Scans are always among them."""

    ALL = auto()
    GRAPHICS = auto()
    SMALL_GRAPHICS = auto()
    SCANS = auto()


def readings(request: GenerationRequest, max_images: int | None) -> list[GenerationRequest]:
    """The request with its PDFs read, in ever fewer tokens. Each has all their text.

    `max_images` is None for a model that reads only text.
    """
    messages = request.messages or []
    documents = [each for m in messages for each in _in_order(m) if each.kind == "document"]
    if not documents:
        return [request]
    num_images = len(request.all_images) - len(documents)
    room = max(0, max_images - num_images) if max_images else None
    try:
        read = list(isolated(_LIMITS, _read, [each.url or "" for each in documents], room))
    except OverLimit:
        raise invalid(
            f"A PDF is damaged, or takes more than {_LIMITS.cpu_seconds} seconds or "
            f"{_LIMITS.memory_bytes >> 30} GiB to read. Save it again, or send fewer pages."
        ) from None

    def chat(shown: _Shown | None) -> list[Message]:
        pages = iter(read)
        return [_filled(each, pages, shown) for each in messages]

    chats = map(chat, _Shown) if max_images else [chat(None)]
    return [request.model_copy(update={"messages": each}) for each, _ in groupby(chats)]


def _read(files: list[str], max_drawn: int | None) -> "Iterator[list[Page]]":
    from despina.media.pdfs import read_pdfs  # Only the process that reads needs PDFium.

    try:
        return read_pdfs([*map(bytes_of_file, files)], max_drawn)
    except ValueError:
        raise invalid("A PDF is not valid base64. Encode the whole file again.") from None


def _in_order(message: Message) -> list[Image]:
    return sorted(message.images, key=lambda each: each.offset)


def _filled(message: Message, pages: "Iterator[list[Page]]", shown: _Shown | None) -> Message:
    """Takes the next pages for each of its documents."""
    content, images, num_copied = "", [], 0
    for medium in _in_order(message):
        content += message.content[num_copied : medium.offset]
        num_copied = medium.offset
        for part in _parts(medium, next(pages), shown) if medium.kind == "document" else [medium]:
            if isinstance(part, Image):
                images.append(part.model_copy(update={"offset": len(content)}))
            else:
                content += "\n" * (content[-1:] not in ("", "\n")) + part + "\n"
    content += message.content[num_copied:]
    return message.model_copy(update={"content": content, "images": images})


def _parts(document: Image, pages: "list[Page]", shown: _Shown | None) -> Iterator[str | Image]:
    is_read = (page.jpeg or (page.text and not page.is_scan) for page in pages)
    if any(page.is_scan for page in pages) and not any(is_read):
        raise invalid(
            f"{quoted(document.filename) if document.filename else 'A PDF'} is a scan with no "
            "text, or has only a few words on each picture, and this model reads only text. Run "
            "it through OCR, or use a vision model."
        )
    if document.filename:
        yield document.filename
    is_auto = document.detail == "auto"
    shows_plain = shown is _Shown.ALL and (len(pages) <= _MAX_PLAIN_PAGES or not is_auto)
    for number, page in enumerate(pages, start=1):
        is_wanted = shown is not _Shown.SCANS if page.has_graphics else shows_plain
        if page.jpeg and (page.is_scan or is_wanted):
            yield f"[Page {number}]"
            is_small = shown is _Shown.SMALL_GRAPHICS and is_auto and not page.is_scan
            url = f"data:image/jpeg;base64,{base64.b64encode(page.jpeg).decode()}"
            yield Image(url=url, detail="low" if is_small else document.detail)
        elif page.is_scan:
            yield f"[Page {number} is a picture, and is not shown]"
        elif page.is_picture or (page.has_graphics and shown is not None):
            yield f"[Page {number}, whose graphics are not shown]"
        else:
            yield f"[Page {number}]"
        if page.text:
            yield page.text
