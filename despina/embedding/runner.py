"""Runs a graph that reads whole texts: one of ours, or an imported one."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from despina.kernels.encoder_schema import TOKEN_TYPES
from despina.kernels.schema import SEQUENCE_STARTS
from despina.kv_cache.spec import Recurrent
from despina.protocol.step import Floats
from despina.runners.paged.session import PackedSession
from despina.runners.stock.local import LocalGraph
from despina.runners.stored import read_graph
from despina.settings import DecoderSettings

#: All that an imported graph may ask for.
INPUT_NAMES = ("input_ids", "attention_mask", "token_type_ids", "position_ids")

#: A row is padded to a multiple of this, and never to suit its neighbours, which so cannot change
#: its arithmetic.
_LENGTH_STEP = 4
#: A row's recurrent state takes tens of megabytes, however short the row is.
_MAX_RECURRENT_ROWS = 8


@dataclass(frozen=True)
class TokenizedInput:
    """One input's tokens."""

    ids: list[int]
    #: Which text of a pair each belongs to. Empty: all are of type 0.
    types: Sequence[int] = ()

    def __len__(self) -> int:
        return len(self.ids)


class EncoderRunner(Protocol):
    def batches(self, rows: Sequence[TokenizedInput], max_tokens: int) -> Iterator[list[int]]:
        """The indices of the rows of each run. A row above `max_tokens` runs alone."""

    def run(self, rows: Sequence[TokenizedInput]) -> list[Floats]:
        """For each row, a vector for each of its tokens, or just one if the graph pools."""


class PackedRunner:
    """A graph that was a decoder's gets a KV pool that lasts for one run."""

    def __init__(self, graph: Path, settings: DecoderSettings, is_quantized: bool) -> None:
        kv_dtype = {"kv_cache_dtype": "float16" if is_quantized else "float32"}
        self._session = PackedSession(
            read_graph(graph), graph, settings.model_copy(update=kv_dtype)
        )

    def batches(self, rows: Sequence[TokenizedInput], max_tokens: int) -> Iterator[list[int]]:
        has_state = any(isinstance(group.spec, Recurrent) for group in self._session.groups)
        max_rows = _MAX_RECURRENT_ROWS if has_state else len(rows)
        batch: list[int] = []
        num_tokens = 0
        for index, row in enumerate(rows):
            if batch and (num_tokens + len(row) > max_tokens or len(batch) == max_rows):
                yield batch
                batch, num_tokens = [], 0
            batch.append(index)
            num_tokens += len(row)
        if batch:
            yield batch

    def run(self, rows: Sequence[TokenizedInput]) -> list[Floats]:
        feeds = self._session.feeds_of_whole([row.ids for row in rows])
        types = [each for row in rows for each in row.types or [0] * len(row)]
        [hidden] = self._session.run(feeds | {TOKEN_TYPES: np.array(types, np.int64)})
        return np.split(hidden, feeds[SEQUENCE_STARTS][1:-1])


def pad(rows: Sequence[TokenizedInput], length: int) -> dict[str, NDArray[np.int32]]:
    input_ids, mask, types = np.zeros((3, len(rows), length), np.int32)
    for index, row in enumerate(rows):
        input_ids[index, : len(row)] = row.ids
        mask[index, : len(row)] = 1
        types[index, : len(row.types)] = row.types
    return {"input_ids": input_ids, "attention_mask": mask, "token_type_ids": types}


@dataclass
class PaddedRunner:
    graph: LocalGraph
    #: NumPy's name for the type of each input that the graph has.
    inputs: Mapping[str, str]
    output: str
    context_length: int
    #: Whether a row's result ignores padding and the other rows.
    can_batch: bool

    def batches(self, rows: Sequence[TokenizedInput], max_tokens: int) -> Iterator[list[int]]:
        by_length = defaultdict(list)
        for index, row in enumerate(rows):
            by_length[self._padded_length(row)].append(index)
        for length, indices in by_length.items():
            size = max(1, max_tokens // length) if self.can_batch else 1
            for start in range(0, len(indices), size):
                yield indices[start : start + size]

    def run(self, rows: Sequence[TokenizedInput]) -> list[Floats]:
        length = max(map(self._padded_length, rows))
        feeds = pad(rows, length)
        feeds["position_ids"] = np.tile(np.arange(length, dtype=np.int32), (len(rows), 1))
        wanted = {name: feeds[name].astype(dtype) for name, dtype in self.inputs.items()}
        results = self.graph.run(wanted, [self.output])[0].astype(np.float32, copy=False)
        if results.ndim == 2:
            return list(results)
        return [result[: len(row)] for result, row in zip(results, rows, strict=True)]

    def _padded_length(self, row: TokenizedInput) -> int:
        padded = min(len(row) + -len(row) % _LENGTH_STEP, self.context_length)
        return max(padded, len(row)) if self.can_batch else len(row)
