"""Decodes a file's sound into one channel at one rate, within limits."""

from collections.abc import Iterator
from itertools import chain, groupby

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from despina.errors import invalid
from despina.media.containers import open_container
from despina.protocol.step import Floats

MAX_HOURS = 4
SAMPLE_RATES = range(4_000, 384_001)

#: Players pass over a few, such as the tags in the middle of two MP3s that were joined.
_MAX_BAD_PACKETS = 16
_FULL_SCALE = 2**15


def read_samples(data: bytes, rate: int, block_size: int) -> Iterator[Floats]:
    """Samples from -1 to 1, in blocks of this size, of which the last may be shorter."""
    pieces: list[NDArray[np.int16]] = []
    num_held = num_read = 0
    with open_container(data, "audio") as container:
        for piece in _resampled(_frames(container), rate):
            pieces.append(piece)
            num_held, num_read = num_held + len(piece), num_read + len(piece)
            # A header's duration counts for nothing: browsers write none, and it may be false.
            if num_read > MAX_HOURS * 3600 * rate:
                raise invalid(f"The audio is longer than {MAX_HOURS} hours. Send it in parts.")
            while num_held >= block_size:
                block, rest = np.split(np.concatenate(pieces), [block_size])
                pieces, num_held = [rest], len(rest)
                yield block / np.float32(_FULL_SCALE)
    if not num_read:
        raise invalid("The audio is empty or damaged: it holds no samples.")
    if num_held:
        yield np.concatenate(pieces) / np.float32(_FULL_SCALE)


def _frames(container: InputContainer) -> Iterator[av.AudioFrame]:
    if not container.streams.audio:
        raise invalid("The file has no audio track.")
    num_bad = 0
    for packet in container.demux(container.streams.audio[0]):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            num_bad += 1
            if num_bad > _MAX_BAD_PACKETS:
                raise


def _resampled(frames: Iterator[av.AudioFrame], rate: int) -> Iterator[NDArray[np.int16]]:
    # The rate or the channels may change within a file, and a resampler takes only one kind.
    kinds = groupby(frames, lambda each: (each.sample_rate, each.layout.name, each.format.name))
    for (stored_rate, *_), alike in kinds:
        if stored_rate not in SAMPLE_RATES:
            raise invalid(
                f"The audio has a sample rate of {stored_rate:,} Hz. Convert it to one from "
                f"{SAMPLE_RATES[0]:,} to {SAMPLE_RATES[-1]:,}."
            )
        # To integers, FFmpeg averages the channels. To floats, it would make the sound louder.
        resampler = av.AudioResampler("s16", "mono", rate)
        for frame in chain(alike, [None]):
            for resampled in resampler.resample(frame):
                yield resampled.to_ndarray()[0]
