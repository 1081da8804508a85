"""Takes in a request's media: checks each, and gives it its tokens. Nothing is encoded yet."""

import hashlib
from itertools import accumulate
from pathlib import Path

import numpy as np

from despina.errors import RequestError, context_length_error, invalid
from despina.formats.vision import AUDIO_FOLDER, Grid, VisionFormat
from despina.media.cache import Encoding, MediaCache
from despina.media.families import processor_for
from despina.media.layout import Layout
from despina.media.payloads import read_data_url, read_embeds
from despina.media.prompt import MediaPrompt, Medium
from despina.media.recordings import lay_out_recording
from despina.media.tower import TowerRunner
from despina.protocol.calls import GenerationRequest
from despina.protocol.messages import NOUNS, Image, SizeOptions
from despina.settings import DecoderSettings
from despina.text.tokenizer import Tokenizer


class MediaIntake:
    """Safe to share between threads. `folder` is the vision model's version folder."""

    def __init__(
        self,
        form: VisionFormat,
        tokenizer: Tokenizer,
        settings: DecoderSettings,
        folder: Path,
    ) -> None:
        self._form = form
        self._processor = processor_for(form)
        self._tokenizer = tokenizer
        self._defaults = settings.mm_processor_kwargs or SizeOptions()
        self._refused = settings.refused_media
        #: By the kind of medium. Videos go to that of images.
        self.towers = {"image": TowerRunner(folder, settings)}
        if form.audio:
            self.towers["audio"] = TowerRunner(folder / AUDIO_FOLDER, settings)
        self._cache = MediaCache(int(settings.mm_processor_cache_gb * 2**30))

    def place(
        self, request: GenerationRequest, token_ids: list[int], max_tokens: int
    ) -> MediaPrompt:
        """`token_ids` has one marker for each medium."""
        images, marker = request.all_images, self._form.marker_id
        field = "prompt" if request.messages is None else "messages"
        if (num_places := token_ids.count(marker)) != len(images):
            raise invalid(
                f"The prompt has a place for {num_places} images, but {len(images)} came with it. "
                f"A raw prompt, or a chat template, must write "
                f"{self._tokenizer.special_tokens[marker]} once for each.",
                field,
            )
        media, num_tokens = [], len(token_ids) - len(images)
        for number, image in enumerate(images, 1):
            try:
                media.append(self._read(image, request))
            except RequestError as error:
                noun = "image" if all(each.kind == "image" for each in images) else "attachment"
                which = f" (It is {noun} {number} of {len(images)}.)" if len(images) > 1 else ""
                raise invalid(error.message + which, field) from error
            num_tokens += media[-1].layout.num_slots
            if num_tokens > max_tokens:
                raise context_length_error(num_tokens, max_tokens, is_exact=False)
        in_turn = iter(media)
        pieces: list[int | Medium] = [next(in_turn) if t == marker else t for t in token_ids]
        return MediaPrompt(pieces, self._tokenizer, self._cache)

    def _read(self, image: Image, request: GenerationRequest) -> Medium:
        if image.url is None:
            return self._read_embeds(image)
        if image.kind in self._refused:
            raise invalid(
                f"The request has {NOUNS[image.kind]}, and this server takes none. Leave it out, "
                "or change --limit-mm-per-prompt."
            )
        data, options = read_data_url(image.url), self._size_options(image, request)
        # With the salt in the keys, a quick answer cannot betray another caller's picture.
        salt = request.options.cache_salt
        key = hashlib.sha256(data).digest() + ascii((options, image.kind, salt)).encode()
        layout = self._cache.find_layout(key) or self._lay_out(image.kind, data, options)
        self._cache.keep_layout(key, layout)
        encoding = self._cache.share(layout.digest + ascii(salt).encode())
        return Medium(layout, encoding, data, self.towers.get(image.kind, self.towers["image"]))

    def _lay_out(self, kind: str, data: bytes, options: SizeOptions) -> Layout:
        if kind != "audio":
            return self._processor.lay_out(data, options, is_video=kind == "video")
        assert self._form.audio
        return lay_out_recording(self._form.audio, data)

    def _size_options(self, image: Image, request: GenerationRequest) -> SizeOptions:
        options = self._defaults
        splits = None if image.detail == "auto" else image.detail != "low"
        by_detail = SizeOptions(do_image_splitting=splits)
        for closer in (request.options.mm_processor_kwargs, by_detail, image.preprocess_config):
            options = closer.over(options) if closer else options
        return options

    def _read_embeds(self, image: Image) -> Medium:
        processor, width = self._processor, self._form.hidden_size
        entries = read_embeds(image, (processor.tokens_per_entry, width))
        grid, most = Grid(*image.image_grid or (1, 0, 0)), self._form.max_joint_tokens
        is_too_large = most and grid.rows * grid.columns > most
        if is_too_large or not grid.is_possible or processor.num_entries(grid) != len(entries):
            raise invalid(
                f"image_embeds has {len(entries)} tiles, which is not what its image_grid of "
                f"{list(grid)} calls for. Send the grid that the vision model gave."
            )
        layout = processor.lay_out_embeds(grid, hashlib.sha256(entries.data).digest())
        starts = accumulate((slots.length for slots in layout.slots), initial=0)
        cuts = [at for at, slots in zip(starts, layout.slots, strict=False) if not slots.continues]
        runs = np.split(entries.reshape(-1, width), cuts[1:])
        return Medium(layout, Encoding(dict(enumerate(runs))))
