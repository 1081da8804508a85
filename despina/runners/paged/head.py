"""Runs a draft head beside its target. kernels/head_schema.py describes its graph.

The head follows each of the target's steps at once, and both its KV and the target's rows go in the
blocks of full attention. So whatever keeps, shares or moves a block does so for the head too.
"""

import mmap
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from ml_dtypes import bfloat16
from numpy.typing import NDArray

from despina.errors import SetupError
from despina.formats.manifest import HEAD_FILE
from despina.kernels import head_schema, library, schema
from despina.kv_cache.spec import FullAttention, Group
from despina.protocol.step import DraftPlan, DraftRow, Floats, Span
from despina.runners.paged.pool import kv_dtype_of, lay_out_pool
from despina.runners.paged.probe import keep_makers
from despina.runners.paged.session import PackedSession, Pools
from despina.runners.paged.shared_kv import skip_shared_layers
from despina.runners.paged.thread_groups import ThreadGroups
from despina.runners.paged.wiring import drop_unused_constants, narrowed_tensors
from despina.runners.stored import attributes, read_graph
from despina.settings import DecoderSettings

#: The target's further output.
ROWS = "rows_for_head"
#: The rare tokens' matrix is read for a sequence of whose latest tokens more than so many are rare.
_MOST_RARE_SHARE = 1 / 8
_IN_LAYER = re.compile(r"(?:^|\.)(?:layers|h)\.(\d+)\.")


def find_head(graph: Path, settings: DecoderSettings) -> Path | None:
    """The head that drafts for this graph: that of `--spec-model`, or else its own."""
    path = Path(settings.spec_model or graph.parent, HEAD_FILE)
    return path if settings.may_use_head and path.exists() else None


class HeadLayout:
    """Rewrites two stored graphs, so that the target gives `ROWS` and both share a pool."""

    def __init__(
        self,
        target: onnx.GraphProto,
        head: onnx.ModelProto,
        settings: DecoderSettings,
        integer_math: bool = False,
    ) -> None:
        inputs = _layer_inputs(target)
        self.embeddings = inputs[0]
        layers = head_schema.target_layers(head, len(inputs))
        widths = {each.name: _width(each) for each in (*head.graph.input, *target.output)}
        self.row_width = widths[head_schema.TARGET_ROWS]
        width = widths.get(schema.HIDDEN_STATES, 0)
        fits = self.row_width == width * max(1, len(layers)) and inputs.keys() >= set(layers)
        if not (fits and widths.get(head_schema.EMBEDDINGS, width) == width):
            raise _misfit("reads hidden states that this model does not have")
        if head_schema.vocab_size(head) != widths[schema.LOGITS]:
            raise _misfit("has another vocabulary than this model")
        self.writes_kv = _connect_attention(head.graph, target)
        if not self.writes_kv:  # Otherwise it needs a row for every token.
            skip_shared_layers(target)
        _expose(target, [inputs[layer] for layer in layers], of_every_token=self.writes_kv)

        groups = lay_out_pool(
            [*target.node, *head.graph.node],
            kv_dtype=kv_dtype_of(settings),
            block_size=settings.block_size,
            integer_math=integer_math,
            isa=library.chosen_isa(),
            threads=ThreadGroups(settings).threads,
        )
        self._dtype = np.dtype(np.float32 if kv_dtype_of(settings) == "float32" else bfloat16)
        self.group = [spec for spec, _ in groups].index(FullAttention())
        start = groups[self.group].block_bytes
        end = start + settings.block_size * self.row_width * self._dtype.itemsize
        self._bytes = slice(start, end)
        grown = Group(FullAttention(), end + -end % mmap.PAGESIZE)
        self.groups = (*groups[: self.group], grown, *groups[self.group + 1 :])

    def rows(self, pools: Pools) -> NDArray[Any]:
        """The target's row for each block and slot."""
        pool = pools[self.group]
        return pool[:, self._bytes].view(self._dtype).reshape(len(pool), -1, self.row_width)


class Head:
    def __init__(
        self,
        path: Path,
        target: onnx.ModelProto,
        target_path: Path,
        settings: DecoderSettings,
        integer_math: bool,
    ) -> None:
        """Rewrites `target`, whose session must then be opened with `self.layout.groups`."""
        model = read_graph(path)
        self.layout = layout = HeadLayout(target.graph, model, settings, integer_math)
        widths = {each.name: _width(each) for each in (*model.graph.input, *model.graph.output)}
        self._no_rows = {
            name: np.empty((0, widths[name]), np.float32)
            for name in (head_schema.TARGET_ROWS, head_schema.OWN_ROWS)
        }
        self._num_common = widths[schema.LOGITS] if head_schema.RARE_LOGITS in widths else None
        self._block_size = settings.block_size
        self._look_up = PackedSession(
            _only(target, layout.embeddings), target_path, DecoderSettings(threads=1)
        )
        self._session = PackedSession(model, path, settings, groups=layout.groups)
        self.weights_bytes = self._session.weights_bytes

    def follow(self, spans: Sequence[Span], rows: Floats, pools: Pools) -> None:
        """Takes in a step of the target's, and the `ROWS` that it gave."""
        kept, writes_kv = self.layout.rows(pools), self.layout.writes_kv
        ends = [span.start + len(span.token_ids) for span in spans]
        counts = [len(span.token_ids) if writes_kv else span.num_outputs for span in spans]
        kept[self._slots(spans, [*map(range, np.subtract(ends, counts), ends)])] = rows
        if writes_kv:
            before = [range(span.start - 1, end - 1) for span, end in zip(spans, ends, strict=True)]
            silent = [replace(span, num_outputs=0) for span in spans]
            self._run(silent, head_schema.TARGET_ROWS, kept[self._slots(spans, before)], [], pools)

    def draft(self, plan: DraftPlan, pools: Pools) -> list[DraftRow]:
        spans, name, rows = plan.spans, head_schema.OWN_ROWS, plan.own_rows
        if rows is None:
            before = [range(span.start - 1, span.start) for span in spans]
            name, rows = (
                head_schema.TARGET_ROWS,
                self.layout.rows(pools)[self._slots(spans, before)],
            )
        if not self.layout.writes_kv:  # At every depth it sees what the target has computed.
            spans = [replace(span, start=span.start - plan.depth - 1) for span in spans]
        rare = [index for index, ids in enumerate(plan.latest_ids) if self._has_many_rare(ids)]
        outputs = self._run(spans, name, rows, rare, pools)
        logits = list(outputs[schema.LOGITS])
        for index, more in zip(rare, outputs.get(head_schema.RARE_LOGITS, ()), strict=True):
            logits[index] = np.concatenate([logits[index], more])
        ids = outputs.get(head_schema.TOKEN_IDS, [None])
        hidden = outputs[schema.HIDDEN_STATES]
        return [DraftRow(logits[at], ids[at % len(ids)], hidden[at]) for at in range(len(spans))]

    def _has_many_rare(self, token_ids: Sequence[int]) -> bool:
        if (first_rare := self._num_common) is None:
            return False
        return sum(each >= first_rare for each in token_ids) > _MOST_RARE_SHARE * len(token_ids)

    def _slots(self, spans: Sequence[Span], ranges: Sequence[range]) -> tuple[list[int], list[int]]:
        """Position -1 gets the row of 0, which does for a token that no other sees."""
        tables = (span.block_tables[self.layout.group] for span in spans)
        places = [
            (table[max(0, position) // self._block_size], max(0, position) % self._block_size)
            for table, positions in zip(tables, ranges, strict=True)
            for position in positions
        ]
        return [block for block, _ in places], [slot for _, slot in places]

    def _run(
        self, spans: Sequence[Span], name: str, rows: NDArray[Any], rare: list[int], pools: Pools
    ) -> dict[str, Any]:
        feeds = self._session.feeds(spans, pools) | self._no_rows
        feeds[name] = rows.astype(np.float32, copy=False)
        feeds[head_schema.RARE_ROWS] = np.array(rare, np.int64)
        if head_schema.EMBEDDINGS in self._session.inputs:
            [feeds[head_schema.EMBEDDINGS]] = self._look_up.run(self._look_up.feeds(spans, []))
        return dict(zip(self._session.outputs, self._session.run(feeds), strict=True))


def _layer_inputs(graph: onnx.GraphProto) -> dict[int, str]:
    """By layer: what its first norm is taken of."""
    inputs: dict[int, str] = {}
    for node in graph.node:
        if node.op_type.endswith("LayerNormalization"):
            is_sum = node.op_type.startswith("Skip")
            if layer := _IN_LAYER.search(node.input[1 + is_sum]):
                inputs.setdefault(int(layer[1]), node.output[-1] if is_sum else node.input[0])
    if 0 not in inputs:
        raise SetupError("A draft head needs a model that was converted from its checkpoint.")
    return inputs


def _expose(graph: onnx.GraphProto, layer_inputs: list[str], of_every_token: bool) -> None:
    """Adds the output `ROWS`. Only the output matrix must go on skipping unwanted tokens."""
    tensors = layer_inputs or [schema.HIDDEN_STATES]
    if of_every_token and narrowed_tensors(graph).intersection(tensors):
        for node in graph.node:
            if node.op_type == "Gather" and node.input[1] == schema.OUTPUT_ROWS:
                node.op_type = "Identity"
                del node.input[1]
        [(index, norm)] = [
            each for each in enumerate(graph.node) if schema.HIDDEN_STATES in each[1].output
        ]
        norm.output[0] = whole = f"{schema.HIDDEN_STATES}.whole"
        inputs, tensors = [whole, schema.OUTPUT_ROWS], layer_inputs or [whole]
        graph.node.insert(
            index + 1, onnx.helper.make_node("Gather", inputs, [schema.HIDDEN_STATES])
        )
    graph.node.append(onnx.helper.make_node("Concat", tensors, [ROWS], axis=1))
    graph.output.append(onnx.helper.make_tensor_value_info(ROWS, onnx.TensorProto.FLOAT, None))


def _connect_attention(head: onnx.GraphProto, target: onnx.GraphProto) -> bool:
    """Returns whether the head has keys and values of its own."""
    own, theirs = (
        [(node, attributes(node)) for node in graph.node if node.op_type == schema.PAGED_ATTENTION]
        for graph in (head, target)
    )
    if "kv_source" not in own[0][1]:
        for node, _ in own:
            node.attribute.append(onnx.helper.make_attribute("first_seen", 1))
        return True

    def kind(keys: dict[str, Any]) -> tuple[int, ...]:
        return keys["window"], keys["num_kv_heads"], keys["head_size"]

    sources = {kind(keys): node.name for node, keys in theirs if "kv_source" not in keys}
    for node, keys in own:
        if kind(keys) not in sources:
            raise _misfit("reads keys and values of a kind that this model does not have")
        fields = {each.name: each for each in node.attribute}
        fields["kv_source"].s = sources[kind(keys)].encode()
        fields["window"].i -= keys["window"] > 1  # Its own token has no key.
    for node in head.node:
        if node.op_type == schema.ROTARY_ANGLES:
            node.input[0] = "next_positions"
    head.initializer.append(onnx.numpy_helper.from_array(np.array(1), "one"))
    head.node.insert(0, onnx.helper.make_node("Add", [schema.POSITIONS, "one"], ["next_positions"]))
    return False


def _only(model: onnx.ModelProto, output: str) -> onnx.ModelProto:
    """A copy with no more than it takes to make this tensor."""
    part = onnx.ModelProto.FromString(model.SerializeToString())
    graph = part.graph
    keep_makers(graph, [output], ())
    read = {name for node in graph.node for name in node.input}
    inputs = [each for each in graph.input if each.name in read]
    del graph.input[:], graph.output[:]
    graph.input.extend(inputs)
    graph.output.append(onnx.helper.make_empty_tensor_value_info(output))
    drop_unused_constants(graph)
    return part


def _width(tensor: onnx.ValueInfoProto) -> int:
    dims = tensor.type.tensor_type.shape.dim
    return dims[-1].dim_value if dims else 0


def _misfit(problem: str) -> SetupError:
    return SetupError(f"The draft head {problem}. Give --spec-model the one that was made for it.")
