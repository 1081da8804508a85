"""Puts each PDF's text in its place in a chat, with its pages as images for a model that sees."""

import base64
from collections.abc import Iterator
from typing import TYPE_CHECKING

from despina.errors import invalid, quoted
from despina.isolation import OverLimit, ProcessLimits, isolated
from despina.protocol.calls import GenerationRequest
from despina.protocol.messages import Image, Message, bytes_of_file

if TYPE_CHECKING:
    from despina.media.pdfs import Page

_LIMITS = ProcessLimits(cpu_seconds=60, memory_bytes=2 * 2**30)


def with_documents_read(request: GenerationRequest, max_images: int | None) -> GenerationRequest:
    """`max_images` is None for a model that reads only text."""
    messages = request.messages or []
    documents = [each for m in messages for each in _in_order(m) if each.kind == "document"]
    if not documents:
        return request
    num_images = len(request.all_images) - len(documents)
    room = max(0, max_images - num_images) if max_images else None
    try:
        read = list(isolated(_LIMITS, _read, [each.url or "" for each in documents], room))
    except OverLimit:
        raise invalid(
            f"A PDF is damaged, or takes more than {_LIMITS.cpu_seconds} seconds or "
            f"{_LIMITS.memory_bytes >> 30} GiB to read. Save it again, or send fewer pages."
        ) from None
    pages = iter(read)
    return request.model_copy(update={"messages": [_filled(each, pages) for each in messages]})


def _read(files: list[str], max_drawn: int | None) -> "Iterator[list[Page]]":
    from despina.media.pdfs import read_pdfs  # Only the process that reads needs PDFium.

    try:
        return read_pdfs([*map(bytes_of_file, files)], max_drawn)
    except ValueError:
        raise invalid("A PDF is not valid base64. Encode the whole file again.") from None


def _in_order(message: Message) -> list[Image]:
    return sorted(message.images, key=lambda each: each.offset)


def _filled(message: Message, pages: "Iterator[list[Page]]") -> Message:
    """Takes the next pages for each of its documents."""
    content, images, num_copied = "", [], 0
    for medium in _in_order(message):
        content += message.content[num_copied : medium.offset]
        num_copied = medium.offset
        for part in _parts(medium, next(pages)) if medium.kind == "document" else [medium]:
            if isinstance(part, Image):
                images.append(part.model_copy(update={"offset": len(content)}))
            else:
                content += "\n" * (content[-1:] not in ("", "\n")) + part + "\n"
    content += message.content[num_copied:]
    return message.model_copy(update={"content": content, "images": images})


def _parts(document: Image, pages: "list[Page]") -> Iterator[str | Image]:
    if any(page.is_scan for page in pages) and not any(page.text or page.jpeg for page in pages):
        raise invalid(
            f"{quoted(document.filename) if document.filename else 'A PDF'} is a scan with no "
            "text, and this model reads only text. Run it through OCR, or use a vision model."
        )
    if document.filename:
        yield document.filename
    for number, page in enumerate(pages, start=1):
        is_unread = page.is_scan and not page.jpeg
        yield f"[Page {number}{' is a picture, and is not shown' if is_unread else ''}]"
        if page.jpeg:
            url = f"data:image/jpeg;base64,{base64.b64encode(page.jpeg).decode()}"
            yield Image(url=url, detail=document.detail)
        if page.text:
            yield page.text
