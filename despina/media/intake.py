"""Takes in a request's images, in two stages so that a refusal never waits for an encoding.

`place` is quick: it checks each image and gives it its tokens. `embed` is slow: it has the vision
tower encode them, a tile at a time, so that requests take turns and a cancelled one stops.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice

from despina.errors import RequestError, cancelled, context_length_error, invalid
from despina.formats.vision import Grid, VisionFormat
from despina.protocol.calls import GenerationRequest
from despina.protocol.messages import Image, SizeOptions
from despina.protocol.step import PromptEmbeds
from despina.settings import DecoderSettings
from despina.text.images import picture_text
from despina.text.tokenizer import Tokenizer
from despina.media.cache import Encoding, EncodingCache
from despina.media.payloads import read_data_url, read_embeds
from despina.media.families.idefics3 import Tiling
from despina.media.tower import VisionTower

_WAIT_SECONDS = 0.05


@dataclass(frozen=True)
class _Picture:
    encoding: Encoding
    #: None if there was nothing left to encode.
    tiling: Tiling | None = None
    is_callers_own: bool = False


@dataclass(frozen=True)
class PlacedImages:
    #: The prompt, with room for every tile.
    token_ids: list[int]
    _tile_starts: list[int]
    _pictures: list[_Picture]
    _tower: VisionTower
    _cache: EncodingCache

    @property
    def are_encoded(self) -> bool:
        return all(picture.encoding.is_complete for picture in self._pictures)

    def embed(self, is_wanted: Callable[[], bool]) -> list[PromptEmbeds]:
        for picture in self._pictures:
            try:
                self._encode(picture, is_wanted)
            finally:
                if not picture.is_callers_own:
                    self._cache.keep(picture.encoding)
        tiles = [tile for picture in self._pictures for tile in picture.encoding.tiles]
        return [replace(tile, start=at) for tile, at in zip(tiles, self._tile_starts, strict=True)]

    def _encode(self, picture: _Picture, is_wanted: Callable[[], bool]) -> None:
        encoding = picture.encoding
        if picture.tiling is None or encoding.is_complete:
            return
        while not encoding.lock.acquire(timeout=_WAIT_SECONDS):
            _stop_unless(is_wanted)
        try:
            if encoding.is_complete:
                return
            _stop_unless(is_wanted)
            for tile in islice(picture.tiling.tiles(), len(encoding.tiles), None):
                _stop_unless(is_wanted)
                encoding.add(self._tower.encode(tile))
        finally:
            encoding.lock.release()


class ImageProcessor:
    """Safe to share between threads."""

    def __init__(
        self,
        form: VisionFormat,
        tokenizer: Tokenizer,
        settings: DecoderSettings,
        tower: VisionTower,
    ) -> None:
        self._form = form
        self._tokenizer = tokenizer
        self._token = tokenizer.special_tokens[form.image_token_id]
        self._defaults = settings.mm_processor_kwargs or SizeOptions()
        self.tower = tower
        self._cache = EncodingCache(int(settings.mm_processor_cache_gb * 2**30))

    def place(
        self, request: GenerationRequest, token_ids: list[int], max_tokens: int
    ) -> PlacedImages:
        """`token_ids` has one image token for each image."""
        images, image_id = request.all_images, self._form.image_token_id
        field = "prompt" if request.messages is None else "messages"
        if (num_places := token_ids.count(image_id)) != len(images):
            raise invalid(
                f"The prompt has a place for {num_places} images, but {len(images)} came with it. "
                f"A raw prompt, or a chat template, must write {self._token} once for each.",
                field,
            )
        pictures, num_tokens = [], len(token_ids)
        for number, image in enumerate(images, 1):
            try:
                pictures.append(self._read(image, request))
            except RequestError as error:
                which = f" (It is image {number} of {len(images)}.)" if len(images) > 1 else ""
                raise invalid(error.message + which, field) from error
            num_tokens += pictures[-1].encoding.grid.num_tiles * self._form.tokens_per_tile
            if num_tokens > max_tokens:
                raise context_length_error(num_tokens, max_tokens, is_exact=False)
        token_ids = self._widen(token_ids, pictures)
        places = [position for position, each in enumerate(token_ids) if each == image_id]
        starts = places[:: self._form.tokens_per_tile]
        return PlacedImages(token_ids, starts, pictures, self.tower, self._cache)

    def _read(self, image: Image, request: GenerationRequest) -> _Picture:
        if image.url is None:
            return _Picture(self._read_embeds(image), is_callers_own=True)
        data, options = read_data_url(image.url), self._size_options(image, request)
        # With the salt in the key, a quick answer cannot betray another caller's picture.
        terms = ascii((options, request.options.cache_salt)).encode()
        key = hashlib.sha256(data).digest() + terms
        if (known := self._cache.find(key)) and known.is_complete:
            return _Picture(known)
        tiling = Tiling(data, options, self._form)
        return _Picture(self._cache.share(key, tiling.grid), tiling)

    def _size_options(self, image: Image, request: GenerationRequest) -> SizeOptions:
        options = self._defaults
        splits = None if image.detail == "auto" else image.detail != "low"
        by_detail = SizeOptions(do_image_splitting=splits)
        for closer in (request.options.mm_processor_kwargs, by_detail, image.preprocess_config):
            options = closer.over(options) if closer else options
        return options

    def _read_embeds(self, image: Image) -> Encoding:
        tile_shape = (self._form.tokens_per_tile, self._form.hidden_size)
        tiles = read_embeds(image, tile_shape)
        encoding = Encoding(Grid(*image.image_grid or (1, 0, 0)))
        if not encoding.grid.is_possible or encoding.grid.num_tiles != len(tiles):
            raise invalid(
                f"image_embeds has {len(tiles)} tiles, which is not what its image_grid of "
                f"{list(encoding.grid)} calls for. Send the grid that the vision model gave."
            )
        for rows in tiles:
            encoding.add(rows)
        return encoding

    def _widen(self, token_ids: list[int], pictures: list[_Picture]) -> list[int]:
        tile = self._token * self._form.tokens_per_tile
        texts = (picture_text(picture.encoding.grid, tile) for picture in pictures)
        widened = []
        for token_id in token_ids:
            if token_id == self._form.image_token_id:
                widened += self._tokenizer.encode(next(texts), add_special_tokens=False)
            else:
                widened.append(token_id)
        return widened


def _stop_unless(is_wanted: Callable[[], bool]) -> None:
    if not is_wanted():
        raise cancelled()
