"""What cross-attention adds to the packed graph of `schema`. It too is a stored format.

A sequence begins with its source, the rows that an encoder gave, and its text follows:

    position  0 ............ length ... text_start ...........
    pool      cross-attention's K, V  | unused | self-attention's K, V

So the source is scheduled, cached and preempted like any other start of a prompt. The usual inputs
describe only the text, as if it began at position 0. These are added:

    source_rows       float [rows, hidden]    the source's rows that this run writes
    source_positions, source_starts, source_tables     for those rows, like the usual three
    cross_positions, cross_starts, cross_tables        the same three again, with each token of
                                              text as a sequence at the source's last position
"""

import json
from typing import NamedTuple

from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper

from despina.kernels import schema

SOURCE_ROWS = "source_rows"

_SOURCE_KEY = "despina.source"
_USUAL_INPUTS = (schema.POSITIONS, schema.SEQUENCE_STARTS, schema.BLOCK_TABLES)


class SequenceInputs(NamedTuple):
    positions: str
    starts: str
    tables: str


WRITING = SequenceInputs("source_positions", "source_starts", "source_tables")
READING = SequenceInputs("cross_positions", "cross_starts", "cross_tables")


class SourceShape(NamedTuple):
    length: int
    width: int
    #: Must be the start of a block.
    text_start: int


def graph_inputs(hidden_size: int) -> list[ValueInfoProto]:
    declare = helper.make_tensor_value_info
    inputs = [declare(SOURCE_ROWS, TensorProto.FLOAT, [None, hidden_size])]
    for positions, starts, tables in (WRITING, READING):
        inputs += [
            declare(positions, TensorProto.INT64, [None]),
            declare(starts, TensorProto.INT32, [None]),
            declare(tables, TensorProto.INT32, [None, None]),
        ]
    return inputs


def write_source(
    qkv: tuple[str, str, str], output: str, shape: SourceShape, *, num_heads: int, beside: str
) -> NodeProto:
    """Writes into the pages of the self-attention node `beside`. Queries and output are empty."""
    node = schema.paged_attention(
        qkv,
        output,
        num_heads=num_heads,
        num_kv_heads=num_heads,
        head_size=shape.width // num_heads,
        kv_source=beside,
    )
    node.metadata_props.add(key=_SOURCE_KEY, value=json.dumps(shape))
    return _over(WRITING, node)


def read_source(
    queries: str, output: str, shape: SourceShape, *, num_heads: int, beside: str
) -> NodeProto:
    """Each query attends to the whole source. It must run after `write_source`."""
    node = schema.paged_attention(
        queries,
        output,
        num_heads=num_heads,
        num_kv_heads=num_heads,
        head_size=shape.width // num_heads,
        kv_source=beside,
    )
    return _over(READING, node)


def source_shape(graph: GraphProto) -> SourceShape | None:
    """None for a graph with no cross-attention."""
    tags = (tag for node in graph.node for tag in node.metadata_props if tag.key == _SOURCE_KEY)
    return next((SourceShape(*json.loads(tag.value)) for tag in tags), None)


def _over(sequences: SequenceInputs, node: NodeProto) -> NodeProto:
    names = dict(zip(_USUAL_INPUTS, sequences, strict=True))
    node.input[:] = [names.get(name, name) for name in node.input]
    return node
