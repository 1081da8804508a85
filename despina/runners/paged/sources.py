"""Parts a step's spans into their sources and their text, as `kernels.cross_schema` lays out."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from despina.errors import SetupError
from despina.kernels.cross_schema import READING, SOURCE_ROWS, WRITING, SequenceInputs, SourceShape
from despina.protocol.step import NO_BLOCK, Floats, Span, embeds_within
from despina.runners.paged.session import Feeds

#: Some consecutive positions of a sequence, and its block table.
_Run = tuple[range, Sequence[int]]


class Sources:
    def __init__(self, shape: SourceShape, block_size: int) -> None:
        if shape.text_start % block_size:
            raise SetupError(
                f"For this model, --block-size must divide {shape.text_start:,}. Leave it out."
            )
        self._shape = shape
        self._num_blocks = shape.text_start // block_size

    def split(self, spans: Sequence[Span]) -> tuple[list[Span], Feeds]:
        """The spans of text alone, and the feeds of cross-attention."""
        length, width, text_start = self._shape
        texts: list[Span] = []
        writes: list[_Run] = []
        reads: list[_Run] = []
        rows = [np.empty((0, width), np.float32)]
        for span in spans:
            [table], end = span.block_tables, span.start + len(span.token_ids)
            if positions := range(span.start, min(end, length)):
                writes.append((positions, table))
                rows.append(self._rows(span, positions))
            if end > text_start:
                texts.append(text := self._text(span))
                reads += [(range(length - 1, length), table)] * len(text.token_ids)
        feeds = self._feeds(WRITING, writes) | self._feeds(READING, reads)
        return texts, feeds | {SOURCE_ROWS: np.concatenate(rows)}

    def _rows(self, span: Span, positions: range) -> Floats:
        """A sequence that was given no source, as in the self-test, has one of zeros."""
        rows = np.zeros((len(positions), self._shape.width), np.float32)
        for embeds in embeds_within(span.prompt_embeds, positions.start, positions.stop):
            rows[embeds.start - positions.start :][: embeds.length] = embeds.rows
        return rows

    def _text(self, span: Span) -> Span:
        start = span.start - self._shape.text_start
        return replace(
            span,
            token_ids=span.token_ids[max(0, -start) :],
            start=max(0, start),
            block_tables=[span.block_tables[0][self._num_blocks :]],
            prompt_embeds=(),
        )

    def _feeds(self, names: SequenceInputs, runs: list[_Run]) -> Feeds:
        tables = np.full((len(runs), self._num_blocks), NO_BLOCK, np.int32)
        for row, (_, table) in zip(tables, runs, strict=True):
            row[: len(table)] = table[: len(row)]
        return {
            names.positions: np.array([at for each, _ in runs for at in each], np.int64),
            names.starts: np.cumsum([0, *(len(each) for each, _ in runs)], dtype=np.int32),
            names.tables: tables,
        }
