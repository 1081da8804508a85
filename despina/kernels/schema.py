"""The packed graph: a stored format, which every later release must keep opening.

One run computes the new tokens of many sequences, laid end to end:

    input_ids        int64 [tokens]
    positions        int64 [tokens]               consecutive within each sequence
    sequence_starts  int32 [sequences + 1]        sequence s is tokens starts[s]:starts[s + 1]
    block_tables     int32 [sequences, blocks]    each sequence's blocks of the pool, in order
    output_rows      int64 [rows]                 the tokens whose outputs are wanted; may be empty
    kv_pool          uint8 [pool_blocks, bytes]   every layer's keys and values, updated in place
    inset_tokens     int64 [insets, 1]            optional: tokens whose embeddings are replaced...
    inset_rows       float [insets, hidden]       ...by these, such as an image's

    logits           float [rows, vocabulary]
    hidden_states    float [rows, hidden]         optional: what the output head reads

A stored graph says nothing about the inside of the pool. Its dtype, block size and layout are
chosen at load, from the graph's `PagedAttention` nodes.
"""

import json
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, OperatorSetIdProto, TensorProto, ValueInfoProto, helper

DOMAIN = "ai.despina"
PAGED_ATTENTION = "PagedAttention"
ROTARY_ANGLES = "RotaryAngles"
HADAMARD = "Hadamard"
HADAMARD_SIZE = 64

INPUT_IDS = "input_ids"
POSITIONS = "positions"
SEQUENCE_STARTS = "sequence_starts"
BLOCK_TABLES = "block_tables"
OUTPUT_ROWS = "output_rows"
KV_POOL = "kv_pool"
EMBEDS_TOKENS = "inset_tokens"
EMBEDS_ROWS = "inset_rows"
LOGITS = "logits"
HIDDEN_STATES = "hidden_states"

_MODULES_KEY = "despina.modules"


def opset() -> OperatorSetIdProto:
    return helper.make_opsetid(DOMAIN, 1)


def graph_inputs() -> list[ValueInfoProto]:
    declare = helper.make_tensor_value_info
    return [
        declare(INPUT_IDS, TensorProto.INT64, ["tokens"]),
        declare(POSITIONS, TensorProto.INT64, ["tokens"]),
        declare(SEQUENCE_STARTS, TensorProto.INT32, ["sequences_plus_one"]),
        declare(BLOCK_TABLES, TensorProto.INT32, ["sequences", "blocks"]),
        declare(OUTPUT_ROWS, TensorProto.INT64, ["rows"]),
        declare(KV_POOL, TensorProto.UINT8, ["pool_blocks", "block_bytes"]),
    ]


def prompt_embeds_inputs(hidden_size: int) -> list[ValueInfoProto]:
    return [
        helper.make_tensor_value_info(EMBEDS_TOKENS, TensorProto.INT64, ["insets", 1]),
        helper.make_tensor_value_info(EMBEDS_ROWS, TensorProto.FLOAT, ["insets", hidden_size]),
    ]


def graph_outputs(num_logits: int, hidden_size: int | None) -> list[ValueInfoProto]:
    widths = {LOGITS: num_logits, HIDDEN_STATES: hidden_size}
    return [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", width])
        for name, width in widths.items()
        if width is not None
    ]


def rotary_angles(inverse_frequencies: str, cos: str, sin: str, factor: float = 1.0) -> NodeProto:
    """`factor * cos(position * frequency)` and its sine, each float [tokens, frequencies].

    One node serves every layer. A graph that has tables can `Gather` them by position instead.
    """
    return helper.make_node(
        ROTARY_ANGLES,
        [POSITIONS, inverse_frequencies],
        [cos, sin],
        name=cos,
        domain=DOMAIN,
        factor=float(factor),
    )


def paged_attention(
    qkv: str | tuple[str, str, str],
    output: str,
    *,
    num_heads: int,
    num_kv_heads: int,
    head_size: int,
    scale: float | None = None,
    rotary: tuple[str, str] | None = None,
    rotary_interleaved: bool = False,
    window: int | None = None,
    softcap: float | None = None,
    qk_norm: tuple[str, str] | None = None,
    qk_norm_epsilon: float = 1e-6,
) -> NodeProto:
    """Causal attention that first writes the new keys and values into the pool.

    `qkv` is one float tensor whose rows are [queries | keys | values], or those three apart. Any
    leading axes that multiply to `tokens` will do, and `output` has the same ones.
    `qk_norm` names two [head_size] weights, for an RMS norm of each query head and each key head.
    `rotary` names each token's cosines and sines, [tokens, n]. After the norm they turn the first
    2n values of a head: value i with i + n, or with its neighbour if `rotary_interleaved`.
    `window` counts the tokens that a token sees, itself included.
    Scores are `scale * q . k` (by default 1 / sqrt(head_size)), then `softcap * tanh(s / softcap)`.
    """
    query, key, value = (qkv, "", "") if isinstance(qkv, str) else qkv
    optional = [key, value, *(rotary or ("", "")), *(qk_norm or ("", ""))]
    return helper.make_node(
        PAGED_ATTENTION,
        [KV_POOL, POSITIONS, SEQUENCE_STARTS, BLOCK_TABLES, query, *optional],
        [output],
        name=output,
        domain=DOMAIN,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_size=head_size,
        scale=float(head_size**-0.5 if scale is None else scale),
        rotary_interleaved=int(rotary_interleaved),
        window=window or 0,
        softcap=float(softcap or 0),
        qk_norm_epsilon=float(qk_norm_epsilon),
    )


def hadamard(source: str, output: str) -> NodeProto:
    """Computes `rotate(source)`. The last axis must be a multiple of `HADAMARD_SIZE`."""
    return helper.make_node(HADAMARD, [source], [output], name=output, domain=DOMAIN)


def rotate(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    """Multiplies each run of 64 values by Sylvester's Hadamard matrix, scaled to be orthonormal.

    This is its own inverse, and `rotate(x) @ rotate(w).T` equals `x @ w.T`. It spreads outliers
    over their run, so that both sides of a product quantise well with far fewer scales.
    """
    matrix = np.ones((1, 1), np.float32)
    while len(matrix) < HADAMARD_SIZE:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    runs: NDArray[np.float32] = rows.reshape(-1, HADAMARD_SIZE) @ (matrix / HADAMARD_SIZE**0.5)
    return runs.reshape(rows.shape)


def tag_projection(node: NodeProto, modules: Mapping[str, int]) -> None:
    """Records which of the checkpoint's linear modules a matmul computes, so adapters find it.

    `modules` maps each name, such as `model.layers.0.self_attn.q_proj`, to its number of output
    columns, in the order in which they are laid side by side.
    """
    node.metadata_props.add(key=_MODULES_KEY, value=json.dumps(dict(modules)))


def projection_modules(node: NodeProto) -> dict[str, int]:
    """What `tag_projection` recorded; empty for any other node."""
    tags = {entry.key: entry.value for entry in node.metadata_props}
    return dict(json.loads(tags.get(_MODULES_KEY, "{}")))
