"""A prompt with its media in place: their tokens, their positions, and their rows on demand."""

import hashlib
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from despina.isolation import stop_unless_wanted
from despina.media.cache import Encoding, MediaCache
from despina.media.layout import Layout, Part, Slots
from despina.media.tower import TowerRunner
from despina.protocol.step import Floats, PromptEmbeds
from despina.text.tokenizer import Tokenizer

_WAIT_SECONDS = 0.05


@dataclass(frozen=True, eq=False)
class Medium:
    layout: Layout
    encoding: Encoding
    #: Its file. Empty if the caller has brought the embeddings.
    data: bytes = b""
    tower: TowerRunner | None = field(default=None, repr=False)


class _Source(NamedTuple):
    """Where the rows of some slots come from."""

    medium: Medium
    run: int
    rows: slice

    def find(self) -> Floats | None:
        found = self.medium.encoding.rows.get(self.run)
        return None if found is None else found[self.rows]


class MediaPrompt:
    def __init__(
        self, pieces: Sequence[int | Medium], tokenizer: Tokenizer, cache: MediaCache
    ) -> None:
        """`pieces` are the prompt's tokens, with each medium in the place of its marker."""
        self._cache = cache
        parts: list[Part] = []
        self._sources: list[_Source] = []
        for piece in pieces:
            parts += [piece] if isinstance(piece, int) else piece.layout.parts
            self._sources += [] if isinstance(piece, int) else _sources_of(piece)
        self.token_ids, placed = _tokenized(parts, tokenizer)
        #: Those without rows get them from `embed_from`.
        self.embeds = [
            PromptEmbeds(
                start,
                slots.length,
                hashlib.sha256(source.medium.layout.digest + ascii(source[1:]).encode()).digest(),
                source.find(),
                joint_end=start + slots.length if slots.is_joint else 0,
            )
            for (start, slots), source in zip(placed, self._sources, strict=True)
        ]
        self.rope_positions = _rope_positions(placed, len(self.token_ids))

    def embed_from(self, position: int) -> None:
        """Gives rows to all that reach past `position`. It is slow.

        The tower makes one run at a time, so that requests take turns and a cancelled one stops.
        """
        wanted = [at for at, embeds in enumerate(self.embeds) if embeds.end > position]
        for medium, group in groupby(wanted, lambda at: self._sources[at].medium):
            places = [at for at in group if self.embeds[at].rows is None]
            if places:
                self._encode(medium, {self._sources[at].run for at in places})
            for at in places:
                self.embeds[at] = replace(self.embeds[at], rows=self._sources[at].find())

    def _encode(self, medium: Medium, runs: set[int]) -> None:
        encoding, tower = medium.encoding, medium.tower
        assert tower
        while not encoding.lock.acquire(timeout=_WAIT_SECONDS):
            stop_unless_wanted()
        try:
            if missing := sorted(runs - encoding.rows.keys()):
                with closing(medium.layout.read_feeds(medium.data, missing)) as feeds:
                    for run, each in zip(missing, feeds, strict=True):
                        stop_unless_wanted()
                        encoding.rows[run] = tower.encode(each)
        finally:
            encoding.lock.release()
            self._cache.keep(encoding)


def _sources_of(medium: Medium) -> list[_Source]:
    sources, run, first = [], -1, 0
    for slots in medium.layout.slots:
        if not slots.continues:
            run, first = run + 1, 0
        sources.append(_Source(medium, run, slice(first, first + slots.length)))
        first += slots.length
    return sources


def _tokenized(
    parts: Sequence[Part], tokenizer: Tokenizer
) -> tuple[list[int], list[tuple[int, Slots]]]:
    """The tokens, and where each of the slots starts."""
    flat: list[Part] = []
    for part in parts:
        if isinstance(part, str):
            for at, word in enumerate(tokenizer.markup_pattern.split(part)):
                flat += tokenizer.ids_of([word]) if at % 2 else filter(None, [word])
        else:
            flat.append(part)

    def is_text(part: Part) -> bool:
        return not isinstance(part, Slots) and part not in tokenizer.markup

    token_ids: list[int] = []
    placed = []
    for are_text, group in groupby(flat, is_text):
        run = list(group)
        if are_text and any(isinstance(part, str) for part in run):
            # A medium's words and the prompt's beside them are one text, as in training.
            texts = (
                tokenizer.token_bytes(p) if isinstance(p, int) else str(p).encode() for p in run
            )
            text = b"".join(texts).decode(errors="replace")
            if tokenizer.markup_pattern.search(text):  # A user or a tool wrote it.
                token_ids += tokenizer.encode_parts([text])
            else:
                token_ids += tokenizer.encode_inner(text, as_text=True)
            continue
        for part in run:
            if isinstance(part, Slots):
                placed.append((len(token_ids), part))
                token_ids += [part.token_id] * part.length
            else:
                token_ids.append(int(part))
    return token_ids, placed


def _rope_positions(placed: list[tuple[int, Slots]], length: int) -> NDArray[np.int64] | None:
    """Time, row and column, for one token more than the prompt has. Text goes on after a grid."""
    if not any(slots.rope_columns for _, slots in placed):
        return None
    positions = np.repeat(np.arange(length + 1)[:, None], 3, axis=1)
    for start, slots in placed:
        if slots.rope_columns:
            end, first = start + slots.length, positions[start, 0]
            rows, columns = np.divmod(np.arange(slots.length), slots.rope_columns)
            positions[start:end] = first + np.stack([0 * rows, rows, columns], axis=1)
            positions[end:] += positions[start:end].max() + 1 - positions[end, 0]
    return positions
