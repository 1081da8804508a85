import base64
from io import BytesIO

import pytest
from PIL import Image

from despina.errors import RequestError
from despina.media import pdfs
from despina.protocol.calls import GenerationRequest
from despina.serving.documents import readings
from tests.support.pdfs import file_part, form_pdf, scanned_pdf, text_pdf

REPORT = text_pdf(["Café sales rose.", "Tea did not."], [], ["The end."])
SQUARE = "0 0 1 rg 100 100 200 200 re f"
CHART = f"{SQUARE} BT /F 18 Tf 72 700 Td (Sales) Tj ET"
STAMPED_SCAN = f"q 612 0 0 792 0 0 cm BI /W 1 /H 1 /CS /G /BPC 8 ID x EI Q {CHART}"
PHOTO = {"type": "image_url", "image_url": {"url": "data:,photo"}}
LOCK = f"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O ({'o' * 32}) /U ({'u' * 32}) >>"


def read_all_ways(*parts, max_images=None):
    request = GenerationRequest(messages=[{"role": "user", "content": list(parts)}])
    return [each.messages[0] for each in readings(request, max_images)]


def read(*parts, max_images=None):
    return read_all_ways(*parts, max_images=max_images)[0]


def shown(message):
    text = message.content
    for image in reversed(message.images):
        text = f"{text[: image.offset]}<>{text[image.offset :]}"
    return text


def picture(image):
    return Image.open(BytesIO(base64.b64decode(image.url.partition(",")[2])))


def test_a_text_model_gets_each_page_s_text_in_the_file_s_place():
    message = read("Read:", file_part(REPORT, filename="q3.pdf"), "Why?")
    assert shown(message) == (
        "Read:\nq3.pdf\n[Page 1]\nCafé sales rose.\nTea did not.\n"
        "[Page 2]\n[Page 3]\nThe end.\nWhy?"
    )


def test_a_model_that_sees_gets_the_pages_too_in_order_with_its_other_images():
    first, second = file_part(text_pdf(["A"]), detail="low"), file_part(scanned_pdf("red", "blue"))
    message = read(first, PHOTO, second, "Well?", max_images=4)
    assert shown(message) == "[Page 1]\n<>A\n<>[Page 1]\n<>[Page 2]\n<>Well?"
    page, photo, red, blue = message.images
    assert (page.detail, photo.url, picture(page).size) == ("low", "data:,photo", (990, 1280))
    assert picture(page).convert("L").getextrema()[0] < 50
    assert picture(red).getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=3)
    assert picture(blue).getpixel((9, 9)) == pytest.approx((0, 0, 255), abs=3)


def test_with_too_little_room_only_the_pages_with_no_text_are_shown():
    mixed = file_part(text_pdf(["A"], SQUARE, ["C"]))
    assert shown(read(mixed, max_images=2)) == "[Page 1]\nA\n[Page 2]\n<>[Page 3]\nC\n"
    assert "[Page 2 is a picture, and is not shown]" in read(mixed).content
    with pytest.raises(RequestError, match="room for only 0 more images"):
        read(PHOTO, mixed, max_images=1)


def test_each_shorter_reading_keeps_the_text_and_the_scans_and_says_what_it_leaves_out():
    mixed = file_part(text_pdf(["A"], CHART, SQUARE))
    ways = read_all_ways(mixed, max_images=3)
    assert [[image.detail for image in each.images] for each in ways] == [
        ["auto", "auto", "auto"],
        ["auto", "auto"],
        ["low", "auto"],
        ["auto"],
    ]
    assert shown(ways[1]) == "[Page 1]\nA\n[Page 2]\n<>Sales\n[Page 3]\n<>"
    assert (
        shown(ways[3]) == "[Page 1]\nA\n[Page 2, whose graphics are not shown]\nSales\n[Page 3]\n<>"
    )
    assert (read(mixed, max_images=2), read(mixed, max_images=1)) == (ways[1], ways[3])


def test_a_long_document_s_plain_pages_are_shown_only_if_that_is_asked_for():
    long = text_pdf(*[["A"]] * 8, CHART)
    assert len(read(file_part(long), max_images=9).images) == 1
    assert len(read(file_part(long, detail="high"), max_images=9).images) == 9


def test_slides_with_a_background_picture_are_no_scans():
    points = " ".join(["Costs fell."] * 10)
    wordy = STAMPED_SCAN.replace("18 Tf", "8 Tf").replace("Sales", points)
    deck = file_part(text_pdf(STAMPED_SCAN, STAMPED_SCAN.replace("Sales", "Costs"), wordy))
    assert shown(read(deck)) == "".join(
        f"[Page {number}, whose graphics are not shown]\n{words}\n"
        for number, words in enumerate(["Sales", "Costs", points], start=1)
    )
    assert not read(deck, max_images=1).images


def test_what_was_typed_into_a_form_is_in_its_text_and_its_image():
    message = read(file_part(form_pdf("Ada")), max_images=1)
    assert shown(message) == "[Page 1]\n<>Ada\n"
    assert picture(message.images[0]).convert("L").getextrema()[0] < 50


def test_a_page_of_any_size_is_drawn_at_the_usual_one():
    huge = file_part(text_pdf(SQUARE, media_box="0 0 9000000 3"))
    assert picture(read(huge, max_images=1).images[0]).size in ((1280, 1), (1281, 1))


@pytest.mark.parametrize(
    ("part", "problem"),
    [
        (file_part(scanned_pdf("red"), filename="a.pdf"), "'a.pdf' is a scan with no text"),
        (file_part(text_pdf(STAMPED_SCAN)), "is a scan with no text"),
        (file_part(text_pdf(STAMPED_SCAN, STAMPED_SCAN.replace("Sales", "Sales2"))), "is a scan"),
        (file_part(text_pdf(STAMPED_SCAN, STAMPED_SCAN.replace("Sales", "Paid"))), "a few words"),
        (file_part(text_pdf(STAMPED_SCAN, SQUARE, SQUARE)), "is a scan with no text"),
        (file_part(REPORT[:200]), "damaged or cut short"),
        (file_part(text_pdf(["A"], trailer=LOCK)), "needs a password"),
        (file_part(text_pdf(*[[]] * 2001)), "more than 2,000 pages"),
        ({"type": "file", "file": {"file_data": "JVBERi0x" + "A" * 41}}, "not valid base64"),
    ],
)
def test_what_cannot_be_read_is_refused(part, problem):
    with pytest.raises(RequestError, match=problem):
        read(part)


def test_the_text_is_limited(monkeypatch):
    monkeypatch.setattr(pdfs, "MAX_CHARS", 50)
    assert list(pdfs.read_pdfs([REPORT], None))
    with pytest.raises(RequestError, match="more than 50 characters"):
        list(pdfs.read_pdfs([REPORT, REPORT], None))
