"""Logits processors. Each changes a row in place, given the tokens generated so far.

Those here keep no state of their own, so choices and beams can share them.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from despina.protocol.step import Floats

LogitsProcessor = Callable[[Floats, list[int]], None]

#: A repeat is followed no further than this, and its penalty stays finite.
_MAX_DRY_EXPONENT = 128
_MAX_DRY_PENALTY = 1e30


def bias(biases: dict[int, float]) -> LogitsProcessor:
    ids, amounts = np.array(list(biases)), np.array(list(biases.values()), np.float32)

    def process(logits: Floats, output_ids: list[int]) -> None:
        logits[ids] += amounts

    return process


def allow_only(token_ids: Collection[int], vocab_size: int) -> LogitsProcessor:
    mask = np.full(vocab_size, -np.inf, np.float32)
    mask[list(token_ids)] = 0

    def process(logits: Floats, output_ids: list[int]) -> None:
        logits += mask

    return process


def repetition_penalty(
    penalty: float, prompt_ids: Sequence[int], window: int | None = None
) -> LogitsProcessor:
    """With a `window`, only that many of the latest tokens count."""
    in_prompt = np.unique(prompt_ids) if window is None else np.array(prompt_ids[-window:])

    def process(logits: Floats, output_ids: list[int]) -> None:
        # An id that is listed twice is assigned the same value twice, so it is penalised once.
        seen = np.concatenate([in_prompt, np.array(output_ids, in_prompt.dtype)])[-(window or 0) :]
        values = logits[seen]
        logits[seen] = np.where(values > 0, values / penalty, values * penalty)

    return process


def delayed(processor: LogitsProcessor, num_tokens: int) -> LogitsProcessor:
    def process(logits: Floats, output_ids: list[int]) -> None:
        if len(output_ids) >= num_tokens:
            processor(logits, output_ids)

    return process


def usage_penalties(
    frequency: float, presence: float, window: int | None = None
) -> LogitsProcessor:
    def process(logits: Floats, output_ids: list[int]) -> None:
        ids, counts = np.unique(np.array(output_ids[-(window or 0) :], np.intp), return_counts=True)
        logits[ids] -= frequency * counts + presence

    return process


def ban_until(min_tokens: int, token_ids: Collection[int]) -> LogitsProcessor:
    ids = np.array(list(token_ids), np.intp)

    def process(logits: Floats, output_ids: list[int]) -> None:
        if len(output_ids) < min_tokens:
            logits[ids] = -np.inf

    return process


def ban_phrases(phrases: Collection[list[int]]) -> LogitsProcessor:
    """Bans the token that would complete any of these runs of tokens."""
    single = np.array([phrase[0] for phrase in phrases if len(phrase) == 1], np.intp)
    by_next_to_last: dict[int, list[list[int]]] = {}
    for phrase in phrases:
        if len(phrase) > 1:
            by_next_to_last.setdefault(phrase[-2], []).append(phrase)

    def process(logits: Floats, output_ids: list[int]) -> None:
        logits[single] = -np.inf
        for phrase in by_next_to_last.get(output_ids[-1], []) if output_ids else []:
            if output_ids[1 - len(phrase) :] == phrase[:-1]:
                logits[phrase[-1]] = -np.inf

    return process


def no_repeat_ngram(size: int, prompt_ids: Sequence[int]) -> LogitsProcessor:
    """As in Transformers, the prompt's n-grams count too."""
    prompt = np.array(prompt_ids, np.intp)

    def process(logits: Floats, output_ids: list[int]) -> None:
        tokens = np.concatenate([prompt, np.array(output_ids, np.intp)])
        # Keep the ends of those n-grams whose other tokens equal the latest ones.
        ends = np.arange(size - 1, len(tokens))
        for back in range(1, size):
            if not len(ends):
                break
            ends = ends[tokens[ends - back] == tokens[-back]]
        logits[tokens[ends]] = -np.inf

    return process


@dataclass(frozen=True, slots=True)
class Dry:
    """Penalises a token that would extend a repeat, and the more so the longer the repeat is.

    A token that followed the latest n tokens before loses `multiplier * base ** (n - allowed)`.
    """

    multiplier: float
    base: float
    allowed_length: int
    #: How many of the latest tokens are searched.
    window: int
    #: Runs of tokens that no repeat crosses. One that is a single token is never penalised.
    breakers: Collection[list[int]]

    def after(self, prompt_ids: Sequence[int]) -> LogitsProcessor:
        prompt = np.array(prompt_ids[-self.window :], np.intp)
        singles = {run[0] for run in self.breakers if len(run) == 1}
        longer = tuple(np.array(run, np.intp).tobytes() for run in self.breakers if len(run) > 1)
        exempt = np.array(list(singles), np.intp)
        longest = self.allowed_length + _MAX_DRY_EXPONENT

        def process(logits: Floats, output_ids: list[int]) -> None:
            tokens = np.concatenate([prompt, np.array(output_ids, np.intp)])[-self.window :]
            as_bytes = tokens.tobytes()
            repeats = np.full(len(logits), -1)
            # The places whose tokens before them equal the latest `length` tokens.
            places = np.arange(1, len(tokens))
            for length in range(min(longest + 1, len(tokens))):
                if length >= self.allowed_length:
                    repeats[tokens[places]] = length
                end = len(tokens) - length
                if tokens[end - 1] in singles or as_bytes.endswith(
                    longer, 0, end * tokens.itemsize
                ):
                    break
                places = places[places > length]
                places = places[tokens[places - length - 1] == tokens[end - 1]]
                if not len(places):
                    break
            repeats[exempt[exempt < len(logits)]] = -1
            ids = np.flatnonzero(repeats >= 0)
            penalties = self.multiplier * self.base ** (repeats[ids] - self.allowed_length)
            logits[ids] -= np.minimum(penalties, _MAX_DRY_PENALTY)

        return process
