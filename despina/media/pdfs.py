"""Reads PDFs' text and draws their pages. Call it only in a process of `despina.isolation`."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from io import BytesIO
from typing import NamedTuple

import pypdfium2 as pdfium
from pypdfium2.raw import (
    FLAT_NORMALDISPLAY,
    FLATTEN_SUCCESS,
    FPDF_ERR_PASSWORD,
    FPDF_PAGEOBJ_IMAGE,
    FPDF_PAGEOBJ_TEXT,
    FPDFPage_Flatten,
)

from despina.errors import invalid

#: Of all a request's PDFs together.
MAX_PAGES = 2_000
MAX_CHARS = 2**23
#: Of a page's longer edge. Ordinary print can be read at this size.
PAGE_PIXELS = 1280

#: A scanner may stamp its name, a date or a number on a page.
_MAX_STAMP_CHARS = 100
#: PDFium ends a line with CR LF, and marks a hyphen at which a word was broken.
_NOT_TEXT = dict.fromkeys(map(ord, "\r\x02\ufffe"))


class Page(NamedTuple):
    text: str
    #: It has no text but perhaps a stamp, and is not blank, so it can only be looked at.
    is_scan: bool
    #: It has a picture, a drawing or a form's field, which its text does not tell.
    has_graphics: bool
    #: One picture covers nearly all of it.
    is_picture: bool
    jpeg: bytes | None = None


def read_pdfs(files: Sequence[bytes], max_drawn: int | None) -> Iterator[list[Page]]:
    """Each file's pages. If not all can be drawn, those with graphics are, or else the scans."""
    try:
        with ExitStack() as stack:
            documents = [stack.enter_context(closing(pdfium.PdfDocument(each))) for each in files]
            if sum(map(len, documents)) > MAX_PAGES:
                raise invalid(f"The PDFs have more than {MAX_PAGES:,} pages. Send fewer.")
            pages = _read_texts(documents)
            flat = [page for own in pages for page in own]
            drawn = set() if max_drawn is None else _to_draw(flat, max_drawn)
            for document, own in zip(documents, pages, strict=True):
                yield [
                    page._replace(jpeg=_draw(document[index])) if page in drawn else page
                    for index, page in enumerate(own)
                ]
    except pdfium.PdfiumError as error:
        if error.err_code == FPDF_ERR_PASSWORD:
            raise invalid("A PDF needs a password. Save a copy that does not.") from None
        raise invalid("A PDF is damaged or cut short. Send the whole file.") from None


def _to_draw(pages: list[Page], most: int) -> set[Page]:
    scans = [page for page in pages if page.is_scan]
    for chosen in (pages, [page for page in pages if page.has_graphics], scans):
        if len(chosen) <= most:
            return set(chosen)
    raise invalid(
        f"The PDFs have {len(scans)} pages with no text, but the prompt has room for only {most} "
        "more images. Send fewer, or raise --limit-mm-per-prompt."
    )


def _read_texts(documents: list[pdfium.PdfDocument]) -> list[list[Page]]:
    pages: list[list[Page]] = []
    room = MAX_CHARS
    for document in documents:
        document.init_forms()
        pages.append([])
        for index in range(len(document)):
            pages[-1].append(page := _read_page(document, index))
            if (room := room - len(page.text)) < 0:
                raise invalid(
                    f"The PDFs have more than {MAX_CHARS:,} characters. Send fewer pages."
                )
    return [*map(_without_slides, pages)]


def _without_slides(pages: list[Page]) -> list[Page]:
    """A few words over a picture are a slide's own, if they do not recur and others have more."""
    if not any(page.is_picture and not page.is_scan for page in pages):
        return pages
    words = [re.sub(r"\d+", "", page.text) for page in pages]
    counts = Counter(each for each, page in zip(words, pages, strict=True) if each and page.is_scan)
    return [
        page._replace(is_scan=False) if each and 2 * counts[each] <= counts.total() else page
        for each, page in zip(words, pages, strict=True)
    ]


def _read_page(document: pdfium.PdfDocument, index: int) -> Page:
    has_fields = False
    if document.formenv:  # Flattened, what was typed into a form is a part of the page's text.
        with closing(document[index]) as page:
            has_fields = FPDFPage_Flatten(page, FLAT_NORMALDISPLAY) == FLATTEN_SUCCESS
    with closing(document[index]) as page:
        text = page.get_textpage().get_text_bounded().translate(_NOT_TEXT).strip()
        graphics = [each for each in page.get_objects() if each.type != FPDF_PAGEOBJ_TEXT]
        is_picture = any(_covers(each, page) for each in graphics)
        is_wordless = not text and any(True for _ in page.get_objects())
        is_scan = is_wordless or (is_picture and len(text) < _MAX_STAMP_CHARS)
        return Page(text, is_scan, is_scan or has_fields or bool(graphics), is_picture)


def _covers(graphic: pdfium.PdfObject, page: pdfium.PdfPage) -> bool:
    """Whether it is a picture of nearly the whole page."""
    if graphic.type != FPDF_PAGEOBJ_IMAGE:
        return False
    left, bottom, right, top = graphic.get_bounds()
    return bool((right - left) * (top - bottom) > 0.75 * math.prod(page.get_size()))


def _draw(page: pdfium.PdfPage) -> bytes:
    with closing(page):
        picture = page.render(scale=PAGE_PIXELS / max(page.get_size())).to_pil()
        picture.save(file := BytesIO(), "JPEG", quality=92)
    return file.getvalue()
