"""What a logits model answers with: a packed graph, or an imported one.

Each host opens its graph on first use, so it costs no memory while the decoder runs it itself.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tritonclient.utils import np_to_triton_dtype

from despina.errors import invalid
from despina.formats.imported import is_imported
from despina.formats.manifest import CONTEXT_LENGTH_KEY, GRAPH_FILE
from despina.protocol.step import Floats
from despina.runners.direct import longest_sequence, run_sequence
from despina.runners.interface import Runner
from despina.runners.stock.local import LocalGraph, imported_graph
from despina.runners.stock.signature import Array, GraphTensor, Signature
from despina.settings import DecoderSettings

MAX_TOKENS = 2**17
MAX_LOGITS_BYTES = 256 * 2**20


Declaration = dict[str, Any]


def open_host(folder: Path, threads: int | None) -> "GraphHost | PackedHost":
    return (GraphHost if is_imported(folder) else PackedHost)(folder, threads)


class PackedHost:
    """Under the tensor names of an Optimum export."""

    def __init__(self, graph_folder: Path, threads: int | None = None) -> None:
        self._graph = graph_folder / GRAPH_FILE
        self._threads = threads

    def run(self, feeds: Mapping[str, Array], outputs: Sequence[str]) -> dict[str, Floats]:
        """Padding may be anywhere in a row. It is left out, and its logits are zeros."""
        token_ids, is_token = feeds["input_ids"], _read_mask(feeds)
        batch, length = token_ids.shape
        kept = _read_kept(feeds, length)
        self._check_limits(token_ids[is_token], is_token, kept)
        logits = np.zeros((batch, kept, self._runner.info.num_logits), np.float32)
        for row, mask, row_logits in zip(token_ids, is_token, logits, strict=True):
            if wanted := np.count_nonzero(mask[-kept:]):
                row_logits[mask[-kept:]] = run_sequence(self._runner, row[mask].tolist(), wanted)
        return dict.fromkeys(outputs, logits)

    def _check_limits(self, token_ids: Array, is_token: Array, kept: int) -> None:
        info = self._runner.info
        if info.text_start:
            raise invalid("A speech model has no logits without audio. Send that to its decoder.")
        if ((token_ids < 0) | (token_ids >= info.num_logits)).any():
            raise invalid(f"input_ids must be from 0 to {info.num_logits - 1}.")
        longest = is_token.sum(axis=1).max()
        limit = min(self._context_length, longest_sequence(self._runner))
        if longest > limit:
            raise invalid(
                f"A row has {longest:,} tokens but this model's maximum context length is "
                f"{limit:,} tokens. Shorten it."
            )
        size = len(is_token) * kept * info.num_logits * np.dtype(np.float32).itemsize
        if size > MAX_LOGITS_BYTES:
            raise invalid(
                f"The logits would take {size >> 20:,} MiB, and the limit is "
                f"{MAX_LOGITS_BYTES >> 20} MiB. Send fewer rows, or set num_logits_to_keep."
            )

    @cached_property
    def _runner(self) -> Runner:
        from despina.runners.paged import PagedRunner

        settings = DecoderSettings(threads=self._threads)
        return PagedRunner(self._graph, settings, self._context_length)

    @cached_property
    def _context_length(self) -> int:
        from despina.runners.stored import read_graph

        metadata = {entry.key: entry.value for entry in read_graph(self._graph).metadata_props}
        return int(metadata[CONTEXT_LENGTH_KEY])


def _read_mask(feeds: Mapping[str, Array]) -> NDArray[np.bool_]:
    shape = feeds["input_ids"].shape
    if not 0 < feeds["input_ids"].size <= MAX_TOKENS:
        raise invalid(f"input_ids must hold from 1 to {MAX_TOKENS:,} ids, not {list(shape)}.")
    for name in ("attention_mask", "position_ids"):
        if name in feeds and feeds[name].shape != shape:
            raise invalid(f"{name} must have the shape of input_ids, {list(shape)}.")
    mask = feeds.get("attention_mask", np.ones(shape, np.int64))
    if ((mask != 0) & (mask != 1)).any():
        raise invalid("attention_mask must hold only 0 and 1.")
    is_token: NDArray[np.bool_] = mask == 1
    positions = mask.cumsum(axis=1) - 1
    if (feeds.get("position_ids", positions) != positions)[is_token].any():
        raise invalid(
            "position_ids must count each row's unmasked tokens from 0. Leave it out to get that."
        )
    return is_token


def _read_kept(feeds: Mapping[str, Array], length: int) -> int:
    """How many of the last positions get logits. As in Transformers, 0 means all of them."""
    kept = int(feeds["num_logits_to_keep"].item()) if "num_logits_to_keep" in feeds else 0
    if kept < 0:
        raise invalid("num_logits_to_keep must be 0, for all positions, or more.")
    return min(kept or length, length)


class GraphHost:
    """Under the imported graph's own tensor names."""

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
