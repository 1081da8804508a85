"""Lets a logits model answer with an imported graph, under that graph's own tensor names."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from tritonclient.utils import np_to_triton_dtype

from despina.runners.stock.local import LocalGraph, imported_graph
from despina.runners.stock.signature import SIGNATURE_FILE, Array, GraphTensor, Signature

Declaration = dict[str, Any]


def is_hosted(graph_folder: Path) -> bool:
    return (graph_folder / SIGNATURE_FILE).exists()


class GraphHost:
    """Opens the graph on first use, so it costs no memory while the decoder runs it itself."""

    def __init__(self, graph_folder: Path, threads: int | None = None) -> None:
        self._folder = graph_folder
        self._threads = threads

    def tensors(self) -> tuple[list[Declaration], list[Declaration]]:
        """The inputs and the outputs, as `auto_complete_config` takes them."""
        signature = Signature.read(self._folder)
        inputs, outputs = signature.input_tensors(), signature.output_tensors()
        return list(map(_declare, inputs)), list(map(_declare, outputs))

    def run(self, feeds: Mapping[str, Array], outputs: Sequence[str]) -> dict[str, Array]:
        shaped = {
            name: values.reshape(()) if name in self._scalars else values
            for name, values in feeds.items()
        }
        return dict(zip(outputs, self._graph.run(shaped, outputs), strict=True))

    @cached_property
    def _graph(self) -> LocalGraph:
        return LocalGraph(imported_graph(self._folder), self._threads)

    @cached_property
    def _scalars(self) -> set[str]:
        inputs = Signature.read(self._folder).inputs.values()
        return {tensor.name for tensor in inputs if not tensor.shape}


def _declare(tensor: GraphTensor) -> Declaration:
    return {
        "name": tensor.name,
        "data_type": f"TYPE_{np_to_triton_dtype(np.dtype(tensor.dtype))}",
        # Triton has no scalars.
        "dims": [size or -1 for size in tensor.shape] or [1],
    }
