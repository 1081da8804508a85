"""Whisper writes a window as segments, each between two timestamps: <0.00> text <2.40><2.40> ..."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from despina.engine.processors import LogitsProcessor
from despina.formats.speech import FRAMES_PER_ROW, SpeechFormat
from despina.protocol.step import Floats


class TimedTokens(NamedTuple):
    """A segment's tokens, and its frames within its window."""

    token_ids: list[int]
    start: int
    end: int


def timestamp_rules(form: SpeechFormat) -> LogitsProcessor:
    """Holds a reply to that shape, with times that never go back."""
    zero = form.no_timestamps + 1

    def process(logits: Floats, output_ids: list[int]) -> None:
        words, times = logits[:zero], logits[zero:]
        words[form.no_timestamps] = -np.inf
        if not output_ids:
            words[:] = -np.inf
            if form.latest_first_timestamp is not None:
                times[form.latest_first_timestamp + 1 :] = -np.inf
            return
        latest = next(each for each in reversed(output_ids) if each >= zero) - zero
        if output_ids[-1] < zero:  # Within a segment, which must take some time.
            times[: latest + 1] = -np.inf
        elif len(output_ids) == 1 or output_ids[-2] >= zero:  # One has begun.
            times[:] = -np.inf
        else:  # One has ended.
            words[: form.end] = times[:latest] = -np.inf
        # A time's probability is spread over its neighbours, so they count together.
        best = times.max(initial=-np.inf)
        if best > -np.inf and best + np.log(np.exp(times - best).sum()) > words.max():
            words[:] = -np.inf

    return process


def cut(token_ids: list[int], form: SpeechFormat, num_frames: int) -> tuple[list[TimedTokens], int]:
    """A window's segments, and how many of its frames they account for.

    A segment that the window's end has cut short is left for the next window, which begins there.
    """
    zero = form.no_timestamps + 1
    is_time = [each >= zero for each in token_ids]
    starts = [at for at in range(1, len(token_ids)) if is_time[at - 1] and is_time[at]]

    def piece(own_ids: list[int]) -> TimedTokens:
        first, last = ((own_ids[at] - zero) * FRAMES_PER_ROW for at in (0, -1))
        start = min(max(first, 0), num_frames)
        return TimedTokens(own_ids, start, min(last, num_frames) if last > start else num_frames)

    if not token_ids:
        return [], num_frames
    is_finished = not starts or is_time[-2:] == [False, True]
    bounds = [0, *starts, *[len(token_ids)] * is_finished]
    pieces = [piece(token_ids[start:end]) for start, end in pairwise(bounds)]
    return pieces, num_frames if is_finished else pieces[-1].end
