import base64
from urllib.parse import quote

import numpy as np
import pytest

from despina.errors import RequestError
from despina.media.payloads import read_data_url, read_embeds
from despina.protocol.messages import Image
from tests.support.pictures import as_embeds

DATA = bytes(range(256))
TEXT = base64.b64encode(DATA).decode()


@pytest.mark.parametrize(
    "url",
    [
        f"data:image/png;base64,{TEXT}",
        f" DATA:application/octet-stream;name=a.png;BASE64,{TEXT}\n",
        f"data:;base64,{TEXT.rstrip('=')}",
        f"data:;base64,{base64.encodebytes(DATA).decode()}",
        f"data:;base64,{base64.urlsafe_b64encode(DATA).decode()}",
        f"data:;base64,{quote(TEXT, safe='')}",
        f"data:image/png,{quote(DATA)}",
    ],
)
def test_a_data_url_is_read_however_a_client_writes_it(url):
    assert read_data_url(url) == DATA


@pytest.mark.parametrize("payload", [repr(TEXT.encode()), "é", "A", "AA==AA=="])
def test_what_is_not_base64_is_refused_and_not_skipped(payload):
    with pytest.raises(RequestError, match="not valid base64"):
        read_data_url(f"data:;base64,{payload}")


@pytest.mark.parametrize("url", ["cat.png", TEXT, "data:image/png;base64"])
def test_anything_else_is_no_data_url(url):
    with pytest.raises(RequestError, match="must be a data URL"):
        read_data_url(url)


@pytest.mark.parametrize("dtype", ["<f4", ">f4", "<f2", "<f8"])
@pytest.mark.parametrize("order", "CF")
def test_embeds_may_be_floats_of_any_layout(dtype, order):
    values = np.arange(24).reshape(2, 3, 4)
    read = read_embeds(Image(image_embeds=as_embeds(values.astype(dtype, order=order))), (3, 4))
    np.testing.assert_array_equal(read, values.astype(np.float32), strict=True)


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (TEXT, "numpy.save"),
        (as_embeds(np.ones((2, 3, 4)))[:-32], "numpy.save"),
        (as_embeds(np.array([{"pickled": True}])), "numpy.save"),
        (as_embeds(np.ones((3, 4))), r"\[tiles, 3, 4\]"),
        (as_embeds(np.ones((0, 3, 4))), r"\[tiles, 3, 4\]"),
        (as_embeds(np.ones((1, 3, 4), int)), "must be floats"),
        (as_embeds(np.full((1, 3, 4), np.nan)), "finite"),
        (as_embeds(np.full((1, 3, 4), 1e30)), "finite"),
    ],
    ids=lambda value: value[:16],
)
def test_bad_embeds_are_refused(text, says):
    with pytest.raises(RequestError, match=says):
        read_embeds(Image(image_embeds=text), (3, 4))
