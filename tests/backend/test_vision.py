"""The vision model, called as another service would call it."""

import json

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.pictures import as_animation, as_base64, noise
from tests.support.seeing import encode
from tests.support.server import wait_for
from tests.support.vision import SAMPLE, TINY_CASES, recorded

PICTURE = as_base64(noise(20, 10))
TILES = np.array([noise(32, 32, seed) for seed in range(2)])


@pytest.mark.parametrize("name", [name for name, case in TINY_CASES.items() if case.pictures])
def test_embeddings_are_those_of_transformers(vision_server, name):
    case = TINY_CASES[name]
    image = np.array([as_base64(picture) for picture in case.pictures], object)
    options = json.dumps(case.options)
    embeds, _ = encode(vision_server, "seeing", image=image, mm_processor_kwargs=options)
    np.testing.assert_allclose(embeds[SAMPLE], recorded()[name]["embeds"], atol=1e-4)


def test_grids_say_which_tiles_are_whose(vision_server):
    animation = as_animation([noise(8, 8, seed) for seed in range(3)], duration=500)
    image = np.array([PICTURE, as_base64(animation)], object)
    embeds, grids = encode(vision_server, "seeing", image=image)
    assert grids.tolist() == [[1, 2, 3], [3, 0, 0]]
    assert embeds.shape == (7 + 3, 16, 128)


def test_ready_tiles_give_what_their_pictures_do(vision_server):
    image = np.array([as_base64(noise(32, 32, seed)) for seed in range(2)], object)
    options = '{"width": 32}'
    from_pictures = encode(vision_server, "seeing", image=image, mm_processor_kwargs=options)
    np.testing.assert_equal(encode(vision_server, "seeing", tiles=TILES), from_pictures)


def test_a_call_leaves_a_line(vision_server):
    encode(vision_server, "seeing", tiles=TILES)
    line = "via=triton model=seeing_vision version=1 outcome=stop prompt_tokens=32 "
    wait_for(lambda: line in vision_server.log)


def test_it_answers_over_tritons_http_too(vision_server):
    image = {"name": "image", "datatype": "BYTES", "shape": [1], "data": [PICTURE]}
    body = {"inputs": [image], "outputs": [{"name": "image_grids"}]}
    path, port = "/v2/models/seeing_vision/infer", vision_server.triton_http_port
    _, reply = vision_server.request("POST", path, body, port)
    assert [output["data"] for output in reply["outputs"]] == [[1, 2, 3]]


@pytest.mark.parametrize(
    ("inputs", "says"),
    [
        ({"image": PICTURE[:80]}, "damaged"),
        ({"image": b"\xff"}, "base64"),
        ({"image": PICTURE, "mm_processor_kwargs": "{"}, "JSON"),
        ({"image": PICTURE, "mm_processor_kwargs": "[]"}, "dictionary"),
        ({"image": PICTURE, "mm_processor_kwargs": '{"width": -5}'}, "width"),
        ({"image": PICTURE, "mm_processor_kwargs": '{"width": 4096}'}, "8,192 tiles"),
        ({"image": PICTURE, "tiles": TILES}, "Give either"),
        ({"mm_processor_kwargs": "{}"}, "Give either"),
        ({"tiles": TILES[:, :16]}, r"\[n, 32, 32, 3\]"),
    ],
)
def test_refusals(vision_server, inputs, says):
    with pytest.raises(InferenceServerException, match=f"INVALID_ARGUMENT.*{says}"):
        encode(vision_server, "seeing", **inputs)
