"""Runs an embedding model's graph."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from despina.runners.stock.local import LocalGraph

#: All that a graph may ask for.
INPUT_NAMES = ("input_ids", "attention_mask", "token_type_ids", "position_ids")


def pad(rows: Sequence[Sequence[int]], length: int) -> dict[str, NDArray[np.int32]]:
    """The rows as `input_ids` of one length, with their `attention_mask`."""
    input_ids, mask = np.zeros((2, len(rows), length), np.int32)
    for index, row in enumerate(rows):
        input_ids[index, : len(row)] = row
        mask[index, : len(row)] = 1
    return {"input_ids": input_ids, "attention_mask": mask}


class EncoderRunner:
    """`inputs` gives NumPy's name for the type of each input that the graph has."""

    def __init__(
        self, graph: Path, inputs: Mapping[str, str], output: str, threads: int | None
    ) -> None:
        self._graph = LocalGraph(graph, threads)
        self._dtypes = inputs
        self._output = output

    def run(self, rows: Sequence[Sequence[int]], length: int) -> list[NDArray[np.float32]]:
        """For each row, a vector for each of its tokens, or just one if the graph pools."""
        feeds = pad(rows, length)
        feeds["token_type_ids"] = np.zeros_like(feeds["input_ids"])
        feeds["position_ids"] = np.tile(np.arange(length, dtype=np.int32), (len(rows), 1))
        wanted = {name: feeds[name].astype(dtype) for name, dtype in self._dtypes.items()}
        results = self._graph.run(wanted, [self._output])[0].astype(np.float32, copy=False)
        if results.ndim == 2:
            return list(results)
        return [result[: len(row)] for result, row in zip(results, rows, strict=True)]
