import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from despina.formats.vision import Idefics3Format
from despina.media.families.idefics3 import Idefics3Processor
from despina.protocol.messages import SizeOptions
from tests.support.pictures import as_animation, as_file, noise
from tests.support.vision import PHOTO_SIZES, TINY_CASES, fingerprint, recorded

SMOLVLM = Idefics3Format(
    tile_size=512,
    longest_edge=2048,
    splits=True,
    resample=Image.Resampling.LANCZOS,
    tokens_per_tile=64,
    hidden_size=576,
    image_token_id=49190,
)
TINY = SMOLVLM.model_copy(update={"tile_size": 32, "longest_edge": 96})


class Tiling:
    def __init__(self, data, options, form):
        self._data, self._layout = data, Idefics3Processor(form).lay_out(data, options)
        self.grid = self._layout.grid

    def tiles(self):
        runs = range(self._layout.num_runs)
        return (feeds["pixels"] for feeds in self._layout.read_feeds(self._data, runs))


def tiling(picture, form=SMOLVLM, **options):
    return Tiling(as_file(picture, "BMP"), SizeOptions(**options), form)


@pytest.mark.parametrize("name", TINY_CASES)
def test_tiles_are_those_of_transformers_to_the_last_bit(name):
    case = TINY_CASES[name]
    tilings = [tiling(picture, TINY, **case.options) for picture in case.pictures]
    assert [fingerprint([*each.tiles()]) for each in tilings] == recorded()[name]["tiles"]


def test_so_are_they_at_smolvlms_sizes():
    tilings = [tiling(noise(*size)) for size in PHOTO_SIZES]
    assert [fingerprint([*each.tiles()]) for each in tilings] == recorded()["photos"]


@pytest.mark.parametrize(
    ("options", "rows", "columns"),
    [
        ({}, 3, 4),
        ({"width": 1024}, 2, 2),
        ({"height": 384}, 0, 0),
        ({"width": 512, "height": 1536}, 3, 1),
        ({"max_pixels": 1}, 0, 0),
        ({"max_pixels": 4 * 512**2}, 2, 2),
        ({"max_pixels": 4 * 512**2 - 1}, 0, 0),
        ({"max_pixels": 10 * 512**2}, 3, 3),
        ({"min_pixels": 2560 * 1920}, 4, 5),
        ({"min_pixels": 2**62}, 6, 8),
        ({"width": 100, "min_pixels": 1024 * 768 - 10_000}, 2, 2),
        ({"do_image_splitting": False}, 0, 0),
        ({"width": -1, "height": -1, "max_pixels": 0, "fps": -1}, 3, 4),
    ],
)
def test_size_options_choose_the_grid_of_a_four_by_three_picture(options, rows, columns):
    assert tiling(noise(40, 30), **options).grid == (1, rows, columns)


def test_an_animation_has_one_tile_a_frame_unless_more_are_asked_for():
    data = as_animation([noise(40, 30, seed) for seed in range(3)], duration=500)
    plain, larger = (Tiling(data, each, TINY) for each in (SizeOptions(), SizeOptions(width=64)))
    assert (plain.grid, len([*plain.tiles()])) == ((3, 0, 0), 3)
    assert (larger.grid, len([*larger.tiles()])) == ((3, 2, 2), 15)


@settings(max_examples=60)
@given(
    size=st.tuples(st.integers(1, 3000), st.integers(1, 40)),
    is_tall=st.booleans(),
    width=st.none() | st.integers(1, 300),
    height=st.none() | st.integers(1, 300),
    max_pixels=st.integers(1, 200_000),
)
def test_any_shape_gives_whole_tiles_within_max_pixels(size, is_tall, width, height, max_pixels):
    picture = Image.new("L", size[::-1] if is_tall else size)
    cut = tiling(picture, TINY, width=width, height=height, max_pixels=max_pixels)
    assert np.array([*cut.tiles()]).shape == (cut.grid.num_tiles, 32, 32, 3)
    assert cut.grid.rows * cut.grid.columns * 32**2 <= max_pixels
