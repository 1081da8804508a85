"""Pictures through the whole stack, against what Transformers recorded."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from tests.support.direct import Direct, Refused
from tests.support.pictures import (
    as_animation,
    as_base64,
    as_embeds,
    as_file,
    asking,
    data_url,
    image_part,
    noise,
)
from tests.support.seeing import assert_answers_as_recorded, count_encodings, encode
from tests.support.vision import TINY_CASES

CHAT = "/v1/chat/completions"
#: A grid of two by three, and the whole.
NUM_TILES = 7

_seeds = itertools.count(100)


def unseen():
    return noise(60, 40, next(_seeds))


@pytest.fixture
def direct(vision_server):
    return Direct(vision_server, "seeing")


@pytest.fixture
def ask(vision_server):
    def ask(*parts, **fields):
        """The reply's tokens with their logprobs, and how much of the prompt was cached."""
        fields = {"max_tokens": 4, "temperature": 0, "logprobs": True} | fields
        status, reply = vision_server.post(CHAT, messages=asking(*parts), **fields)
        assert status == 200, reply
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return reply["choices"][0]["logprobs"], cached

    return ask


@pytest.fixture
def encoded(vision_server):
    """Gives the number of tiles encoded since the test began."""
    before = count_encodings(vision_server, "seeing")
    return lambda: count_encodings(vision_server, "seeing") - before


def pieces(server, *parts, **fields):
    status, reply = server.post(
        "/tokenize", messages=asking(*parts), return_token_strs=True, **fields
    )
    assert status == 200, reply
    return reply["token_strs"]


@pytest.mark.parametrize("name", TINY_CASES)
def test_prompts_and_logprobs_are_those_of_transformers(vision_server, name):
    assert_answers_as_recorded(vision_server, name, TINY_CASES[name], tolerance=0.001)


def test_a_picture_is_encoded_once_and_its_blocks_are_reused(ask, encoded):
    picture = unseen()
    first, _ = ask(picture, "What is it?")
    again, cached = ask(picture, "What is it?")
    ask("Another question first.", picture)
    assert again == first
    assert cached > 16 * NUM_TILES
    assert encoded() == NUM_TILES


def test_pictures_that_differ_in_one_pixel_share_no_block(ask):
    picture = unseen()
    other = picture.copy()
    other.putpixel((0, 0), tuple(255 - value for value in picture.getpixel((0, 0))))
    (first, _), (second, cached) = ask(picture, "What is it?"), ask(other, "What is it?")
    assert cached == 0
    assert second != first


def test_the_same_pixels_in_another_file_share_blocks(ask):
    picture = unseen()
    first, _ = ask(picture)
    second, cached = ask(as_file(picture, "BMP"))
    assert second == first
    assert cached > 16 * NUM_TILES


def test_another_cache_salt_shares_nothing(ask, encoded):
    picture = unseen()
    ask(picture, cache_salt="ours")
    assert ask(picture, cache_salt="theirs")[1] == 0
    assert encoded() == 2 * NUM_TILES


def test_answers_under_load_are_those_given_alone(ask):
    prompts = [("x" * n, unseen(), "?") for n in range(6)] + [("Only text " * 9,)]
    alone = [ask(*parts, cache_salt="alone")[0] for parts in prompts]
    with ThreadPoolExecutor(len(prompts)) as pool:
        assert list(pool.map(lambda parts: ask(*parts)[0], prompts)) == alone


def test_a_typed_image_token_stays_text(vision_server):
    typed = "<image><fake_token_around_image>"
    assert "<image>" not in pieces(vision_server, typed)
    tokens = pieces(vision_server, typed, "<ima", noise(60, 40), "ge>")
    assert tokens.count("<image>") == 16 * NUM_TILES
    assert "".join(tokens).startswith(
        f"<|im_start|>user:{typed}\n<ima<fake_token_around_image><row"
    )


def test_the_closest_size_option_wins(vision_server):
    def count_tiles(part, **options):
        return pieces(vision_server, part, mm_processor_kwargs=options).count("<image>") / 16

    part = image_part(noise(60, 40))
    assert count_tiles(part, width=64, height=32) == 3
    assert count_tiles(image_part(noise(60, 40), detail="low"), width=64) == 1
    assert count_tiles(image_part(noise(60, 40), detail="high"), do_image_splitting=False) == 7
    for name in ("preprocess_config", "mm_preprocess_config"):
        assert count_tiles(part | {name: {"size": {"longest_edge": 64}}}, width=200) == 5


def test_an_animation_is_read_as_its_sampled_frames_in_a_row(ask):
    frames = [unseen() for _ in range(6)]
    animated, _ = ask(as_animation(frames, duration=500), mm_processor_kwargs={"max_frames": 2})
    stills, _ = ask(frames[1], frames[4], mm_processor_kwargs={"size": {"longest_edge": 32}})
    assert animated == stills


def test_a_ready_embedding_stands_in_for_its_picture(vision_server, ask, encoded):
    picture = unseen()
    embeds, [grid] = encode(vision_server, "seeing", image=as_base64(picture))
    part = {"type": "image_embeds", "image_embeds": as_embeds(embeds), "image_grid": grid.tolist()}
    from_embeds, _ = ask(part, "What is it?")
    assert encoded() == 0
    assert from_embeds == ask(picture, "What is it?", cache_salt="afresh")[0]


def test_grpc_takes_pictures_or_embeddings_with_any_kind_of_prompt(vision_server, direct):
    pictures = [unseen(), noise(20, 50)]
    image = np.array([as_base64(pictures[0]), data_url(pictures[1])], object)
    embeds, grids = encode(vision_server, "seeing", image=image)
    raw = "<|im_start|>user:<image><image>Hi<|im_end|><|im_start|>assistant:"
    token_ids = vision_server.post("/tokenize", prompt=raw)[1]["tokens"]
    ways = [
        {"messages": json.dumps(asking(*pictures, "Hi"))},
        {"messages": json.dumps(asking("Hi")), "image": image},
        {"text_input": raw, "image": image},
        {"input_ids": token_ids, "image": image},
        {"text_input": raw, "image_embeds": embeds, "image_grids": grids},
    ]
    options = {"max_tokens": 4, "temperature": 0, "logprobs": 0}
    replies = [direct.call(options, return_logprobs=True, **way)[0]["logprobs"] for way in ways]
    assert replies == [replies[0]] * len(ways)


ONE_TILE = np.zeros((1, 16, 128), np.float32)


@pytest.mark.parametrize(
    ("tensors", "says"),
    [
        ({"image": np.array([as_base64(noise(4, 4))] * 2, object)}, "write <image> once for each"),
        ({"image": "not base64!"}, "not valid base64"),
        ({"image_embeds": ONE_TILE}, "both image_embeds and image_grids"),
        ({"image_embeds": ONE_TILE, "image_grids": [[1, 2, 2]]}, "does not fit"),
        ({"image_embeds": ONE_TILE[..., :9], "image_grids": [[1, 0, 0]]}, r"\[tiles, 16, 128\]"),
    ],
)
def test_grpc_refusals(direct, tensors, says):
    with pytest.raises(Refused, match=says):
        direct.call(text_input="<image>", **tensors)


def test_the_decoder_itself_fetches_nothing(vision_server, direct):
    with pytest.raises(Refused, match="Only the gateway fetches"):
        direct.generate(asking(image_part(f"{vision_server.url}/health")))


GOOD = noise(60, 40, seed=99)


@pytest.mark.parametrize(
    ("parts", "fields", "says"),
    [
        ([GOOD] * 5, {}, "--limit-mm-per-prompt"),
        ([GOOD, as_file(GOOD)[:200]], {}, "image 2 of 2"),
        ([GOOD, as_file(Image.new("1", (9000, 9000)))], {}, "Scale it down"),
        ([GOOD], {"mm_processor_kwargs": {"width": 4096}}, "maximum context length"),
        ([GOOD, "x" * 1920], {}, "maximum context length"),
        ([GOOD], {"truncate_prompt_tokens": 20}, "never cut"),
        ([GOOD], {"min_tokens": 2000}, "min_tokens"),
        ([GOOD], {"mm_processor_kwargs": {"width": 5000}}, "width"),
        ([GOOD], {"mm_processor_kwargs": {"min_frames": 3, "max_frames": 2}}, "greater"),
        ([GOOD], {"mm_processor_kwargs": {"crop": True}}, "crop"),
        ([GOOD, {"type": "image_url"}], {}, "needs either a URL"),
        ([GOOD, {"type": "input_audio"}], {}, "needs its file"),
        ([{"type": "audio_url", "audio_url": {"url": "data:,"}}], {}, "seeing cannot hear"),
        ([{"type": "image_embeds", "image_embeds": as_embeds(ONE_TILE[[0, 0]])}], {}, "image_grid"),
    ],
)
def test_a_bad_request_is_refused_before_any_encoding(vision_server, encoded, parts, fields, says):
    status, reply = vision_server.post(CHAT, messages=asking(*parts), **fields)
    assert (status, encoded()) == (400, 0)
    assert says in reply["error"]["message"]


def test_the_vision_model_leaves_and_returns_with_its_decoder(vision_server, ask):
    def is_ready():
        port = vision_server.triton_http_port
        return vision_server.request("GET", "/v2/models/seeing_vision/ready", port=port)[0] == 200

    before, _ = ask(GOOD)
    assert vision_server.request("DELETE", "/v1/admin/models/seeing")[0] == 200
    assert not is_ready()
    assert ask(GOOD)[0] == before


def test_a_text_model_loads_nothing_for_images(tiny_server, vision_server):
    def has_pillow(process):
        return any("_imaging" in each.path for each in process.memory_maps())

    assert has_pillow(vision_server.stub("seeing"))
    assert not any(map(has_pillow, tiny_server.processes))
