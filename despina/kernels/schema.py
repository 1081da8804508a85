"""The packed graph: a stored format, which every later release must keep opening.

One run computes the new tokens of many sequences, laid end to end:

    input_ids        int64 [tokens]
    positions        int64 [tokens]               consecutive within each sequence
    sequence_starts  int32 [sequences + 1]        sequence s is tokens starts[s]:starts[s + 1]
    block_tables     int32 [sequences, blocks]    each sequence's blocks of the pool, in order
    output_rows      int64 [rows]                 the tokens whose outputs are wanted; may be empty
    kv_pool          uint8 [pool_blocks, bytes]   every layer's keys and values, updated in place
    inset_tokens     int64 [insets, 1]            optional: tokens whose embeddings are replaced...
    inset_rows       float [insets, width]        ...by these, such as an image's
    rope_positions   int64 [tokens, 3]            optional: the time, row and column that rope uses
    last_visible     int64 [tokens]               optional: the last position that a token sees
    state_sources    int32 [sequences]            in hybrids: the slot with the state so far
    state_targets    int32 [tokens]               in hybrids: the slot for the state after a token

    logits           float [rows, vocabulary]
    hidden_states    float [rows, hidden]         optional: what the output head reads

A stored graph says nothing about the inside of the pool. Its dtype, block size and layout are
chosen at load, from the graph's `PagedAttention` nodes and from `state_shapes`.

A recurrent operator reads one slot and writes others, so a step can be run again. A sequence that
starts at position 0 starts from zeros, and its source is not read. A target of -1 keeps nothing.
Each sequence's last token has a target, no two targets are the same, and none is also a source.
"""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, OperatorSetIdProto, TensorProto, ValueInfoProto, helper

from despina.kernels.panels import WeightFormat

DOMAIN = "ai.despina"
PAGED_ATTENTION = "PagedAttention"
ROTARY_ANGLES = "RotaryAngles"
HADAMARD = "Hadamard"
HADAMARD_SIZE = 64
SHORT_CONV = "ShortConv"
GATED_DELTA_SCAN = "GatedDeltaScan"
MAMBA2_SCAN = "Mamba2Scan"
ROUTER = "Router"
EXPERTS = "Experts"
HEAD_MATMUL = "HeadMatMul"
PANEL_MATMUL = "PanelMatMul"
PANEL_GATHER = "PanelGather"
#: Stored by earlier releases: `MatMulNBits` with codes of 4, 5, 6 or 8 bits, as `pack_codes` gives
#: them, and perhaps a float zero point for each block.
BLOCK_MATMUL = "BlockMatMul"
QUANTIZED_MATMULS = ("MatMulNBits", PANEL_MATMUL, BLOCK_MATMUL)

#: In the order of the C enum.
ACTIVATIONS = (
    *("none", "relu_squared", "gelu", "gelu_tanh"),
    *("silu_gate", "gelu_gate", "gelu_tanh_gate", "clamped_silu_gate"),
)

INPUT_IDS = "input_ids"
POSITIONS = "positions"
SEQUENCE_STARTS = "sequence_starts"
BLOCK_TABLES = "block_tables"
OUTPUT_ROWS = "output_rows"
KV_POOL = "kv_pool"
EMBEDS_TOKENS = "inset_tokens"
EMBEDS_ROWS = "inset_rows"
ROPE_POSITIONS = "rope_positions"
LAST_VISIBLE = "last_visible"
STATE_SOURCES = "state_sources"
STATE_TARGETS = "state_targets"
LOGITS = "logits"
HIDDEN_STATES = "hidden_states"

_MODULES_KEY = "despina.modules"
_LONG_FREQUENCIES_KEY = "despina.long_frequencies"
_STATE_INPUTS = (KV_POOL, POSITIONS, SEQUENCE_STARTS, STATE_SOURCES, STATE_TARGETS)
#: A scan keeps a head's state in panels of this many value columns.
_STATE_PANEL = 32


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


def media_inputs(inset_width: int) -> list[ValueInfoProto]:
    return [
        helper.make_tensor_value_info(EMBEDS_TOKENS, TensorProto.INT64, ["insets", 1]),
        helper.make_tensor_value_info(EMBEDS_ROWS, TensorProto.FLOAT, ["insets", inset_width]),
        helper.make_tensor_value_info(ROPE_POSITIONS, TensorProto.INT64, ["tokens", 3]),
        helper.make_tensor_value_info(LAST_VISIBLE, TensorProto.INT64, ["tokens"]),
    ]


def state_inputs() -> list[ValueInfoProto]:
    return [
        helper.make_tensor_value_info(STATE_SOURCES, TensorProto.INT32, ["sequences"]),
        helper.make_tensor_value_info(STATE_TARGETS, TensorProto.INT32, ["tokens"]),
    ]


def graph_outputs(num_logits: int, hidden_size: int | None) -> list[ValueInfoProto]:
    widths = {LOGITS: num_logits, HIDDEN_STATES: hidden_size}
    return [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", width])
        for name, width in widths.items()
        if width is not None
    ]


def rotary_angles(
    inverse_frequencies: str, cos: str, sin: str, factor: float = 1.0, positions: str = POSITIONS
) -> NodeProto:
    """`factor * cos(position * frequency)` and its sine, each float [tokens, frequencies].

    One node serves every layer. A graph that has tables can `Gather` them by position instead.
    `positions` has one for each token, or one for each token and frequency.
    """
    return helper.make_node(
        ROTARY_ANGLES,
        [positions, inverse_frequencies],
        [cos, sin],
        name=cos,
        domain=DOMAIN,
        factor=float(factor),
    )


def tag_long_frequencies(node: NodeProto, above: int, frequencies: Sequence[float]) -> None:
    """Gives a `RotaryAngles` node other frequencies, for a context of more than `above` tokens."""
    node.metadata_props.add(key=_LONG_FREQUENCIES_KEY, value=json.dumps([above, frequencies]))


def choose_frequencies(graph: GraphProto, context_length: int) -> None:
    """Applies `tag_long_frequencies` at load, since a later change would spoil the cached keys."""
    for node in graph.node:
        above, frequencies = _read_tag(node, _LONG_FREQUENCIES_KEY) or (context_length, [])
        if context_length > above:
            [tensor] = (each for each in graph.initializer if each.name == node.input[1])
            tensor.raw_data = np.array(frequencies, np.float32).tobytes()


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
    head_norms: tuple[str, str, str] = ("", "", ""),
    qk_norm_epsilon: float = 1e-6,
    sinks: str = "",
    kv_source: str | None = None,
    last_visible: str = "",
    latent_queries: str = "",
    latent_size: int | None = None,
) -> NodeProto:
    """Causal attention that first writes the new keys and values into the pool.

    `qkv` is one float tensor whose rows are [queries | keys | values], or those three apart. Any
    leading axes that multiply to `tokens` will do, and `output` has the same ones. If the
    queries are apart and have no rows, it only writes.
    With `kv_source`, the name of an earlier such node, `qkv` holds only queries. Nothing is
    written, and they attend to that node's keys and values.
    `head_norms` names [head_size] weights, for an RMS norm of each query, key and value head.
    `rotary` names each token's cosines and sines, [tokens, n]. After the norm they turn the first
    2n values of a head: value i with i + n, or with its neighbour if `rotary_interleaved`.
    `window` counts the tokens that a token sees, itself included.
    Scores are `scale * q . k` (by default 1 / sqrt(head_size)), then `softcap * tanh(s / softcap)`.
    `sinks` names a score for each head, which joins its softmax and has no value.
    `last_visible` lets tokens see ahead, within the run. It never falls from a token to the next.
    With a `latent_size`, that is the size of a head of values, of output and of `latent_queries`,
    whose products with the values are added to `q . k`. So a latent is stored once, and is both.
    """
    query, key, value = (qkv, "", "") if isinstance(qkv, str) else qkv
    optional = [key, value, *(rotary or ("", "")), *head_norms, sinks, last_visible]
    optional += [latent_queries] if latent_size else []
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
        kv_source=kv_source,
        latent_size=latent_size,
    )


def short_conv(
    rows: str,
    output: str,
    *,
    weight: str,
    bias: str = "",
    channels: int,
    taps: int,
    first_column: int = 0,
    gated: bool = False,
) -> NodeProto:
    """A causal convolution of each channel with itself. `output` is [tokens, channels].

    `weight` is [taps, channels], and its last tap is the token's own. The channels are the columns
    of `rows` from `first_column` on, and the result is `silu(conv(x))`. If `gated`, those columns
    are [b | c | x], each `channels` wide, and the result is `c * conv(b * x)`.
    """
    return helper.make_node(
        SHORT_CONV,
        [*_STATE_INPUTS, rows, weight, bias],
        [output],
        name=output,
        domain=DOMAIN,
        channels=channels,
        taps=taps,
        first_column=first_column,
        gated=int(gated),
    )


@dataclass(frozen=True)
class ScanShape:
    """Each head has a [key_size, value_size] state. Neighbours share their queries and keys.

    Mamba-2 says C, B and x for queries, keys and values, and groups for key heads.
    """

    num_heads: int
    num_key_heads: int
    key_size: int
    value_size: int

    @property
    def key_width(self) -> int:
        return self.num_key_heads * self.key_size

    @property
    def value_width(self) -> int:
        return self.num_heads * self.value_size

    @property
    def conv_channels(self) -> int:
        return 2 * self.key_width + self.value_width


def gated_delta_scan(
    projected: str,
    convolved: str,
    output: str,
    shape: ScanShape,
    *,
    decay_rate: str,
    step_bias: str,
    norm: str,
    epsilon: float,
) -> NodeProto:
    """The gated delta rule. `convolved` rows are [q | k | v]; `projected` are [q|k|v | z | b | a].

    With q and k scaled to unit length, each token does this for each head:

        state *= exp(-decay_rate * softplus(a + step_bias))
        state += outer(k, sigmoid(b) * (v - k @ state))
        output = rms_norm(q @ state / sqrt(key_size)) * norm * silu(z)

    `decay_rate` and `step_bias` are [num_heads], and `norm` is [num_heads * value_size].
    """
    return helper.make_node(
        GATED_DELTA_SCAN,
        [*_STATE_INPUTS, projected, convolved, decay_rate, step_bias, norm],
        [output],
        name=output,
        domain=DOMAIN,
        epsilon=float(epsilon),
        **asdict(shape),
    )


def mamba2_scan(
    projected: str,
    convolved: str,
    output: str,
    shape: ScanShape,
    *,
    decay_rate: str,
    step_bias: str,
    norm: str,
    skip: str,
    epsilon: float,
    step_limits: tuple[float, float] = (0, math.inf),
) -> NodeProto:
    """Mamba-2's scan. `convolved` rows are [v | k | q]; `projected` rows are [z | v|k|q | a].

        step = clip(softplus(a + step_bias), *step_limits)
        state = exp(-decay_rate * step) * state + outer(k, step * v)
        output = rms_norm((q @ state + skip * v) * silu(z)) * norm

    The RMS is over all the heads that share a key. `skip` is [num_heads].
    """
    return helper.make_node(
        MAMBA2_SCAN,
        [*_STATE_INPUTS, projected, convolved, decay_rate, step_bias, norm, skip],
        [output],
        name=output,
        domain=DOMAIN,
        epsilon=float(epsilon),
        min_step=float(step_limits[0]),
        max_step=float(step_limits[1]),
        **asdict(shape),
    )


def state_shapes(node: NodeProto) -> tuple[tuple[int, ...], ...]:
    """The float32 arrays that a node keeps in a slot, end to end from its `pool_offset`."""
    size = {attribute.name: attribute.i for attribute in node.attribute}
    if node.op_type == SHORT_CONV:
        return ((size["taps"] - 1, size["channels"]),)
    if node.op_type in (GATED_DELTA_SCAN, MAMBA2_SCAN):
        num_panels = math.ceil(size["value_size"] / _STATE_PANEL)
        return ((size["num_heads"], num_panels, size["key_size"], _STATE_PANEL),)
    return ()


@dataclass(frozen=True)
class Routing:
    """How a token's scores become its `top_k` experts, and each one's share of the result."""

    num_experts: int
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    #: Divides the chosen scores by their sum plus `epsilon`.
    renormalize: bool = True
    epsilon: float = 0.0
    #: Only experts in the `top_groups` groups with the best two scores may be chosen.
    num_groups: int = 1
    top_groups: int = 1


def router(
    rows: str,
    shares: str,
    ids: str,
    routing: Routing,
    *,
    weight: str,
    bias: str = "",
    choice_bias: str = "",
    gains: str = "",
) -> NodeProto:
    """Gives float `shares` and int32 `ids`, each [tokens, top_k], with the best expert first.

    The scores come from `rows @ weight.T + bias`. `choice_bias` counts only for choosing, and
    `gains` multiply the final shares. All three are [num_experts].
    """
    return helper.make_node(
        ROUTER,
        [rows, weight, bias, choice_bias, gains],
        [shares, ids],
        name=shares,
        domain=DOMAIN,
        num_experts=routing.num_experts,
        top_k=routing.top_k,
        scoring=["softmax", "sigmoid"].index(routing.scoring),
        renormalize=int(routing.renormalize),
        epsilon=float(routing.epsilon),
        num_groups=routing.num_groups,
        top_groups=routing.top_groups,
    )


@dataclass(frozen=True)
class Activation:
    """A gate takes two values for each result: the first half of a row, and the second.

    The clamped gate is `g * sigmoid(alpha * g) * (u + 1)`, where g and |u| are at most `limit`.
    """

    kind: str = "none"
    alpha: float = 0.0
    limit: float = 0.0

    @property
    def has_gate(self) -> bool:
        return self.kind.endswith("_gate")


@dataclass(frozen=True)
class ExpertMatrices:
    """The names of every expert's [columns, depth] matrix, end to end, and of their biases.

    With `scales`, the values are codes, as `BLOCK_MATMUL` takes them. With a `form`, they are each
    expert's panels, which are gated if the activation is. Otherwise they are floats.
    """

    values: str
    bias: str = ""
    scales: str = ""
    bits: int = 32
    block_size: int = 0
    #: Whether the rows are stored as `rotate` gives them.
    rotated: bool = False
    zero_points: str = ""
    form: WeightFormat | None = None

    def attributes(self, name: str) -> dict[str, Any]:
        sizes = {"bits": self.bits, "block_size": self.block_size, "rotated": int(self.rotated)}
        described = sizes | {"format": self.form and self.form.to_json()}
        return {f"{name}_{key}": value for key, value in described.items()}


def experts(
    rows: str,
    shares: str,
    ids: str,
    output: str,
    *,
    up: ExpertMatrices,
    down: ExpertMatrices,
    num_experts: int,
    width: int,
    inner_width: int,
    activation: Activation,
) -> NodeProto:
    """The sum, over a token's experts, of `share * down(activation(up(row)))`."""
    weights = [up.values, down.values, up.scales, down.scales, up.zero_points, down.zero_points]
    return helper.make_node(
        EXPERTS,
        [rows, shares, ids, up.bias, down.bias, *weights],
        [output],
        name=output,
        domain=DOMAIN,
        num_experts=num_experts,
        width=width,
        inner_width=inner_width,
        activation=activation.kind,
        alpha=float(activation.alpha),
        limit=float(activation.limit),
        **up.attributes("up") | down.attributes("down"),
    )


def head_matmul(
    rows: str, matrices: ExpertMatrices, output: str, shape: tuple[int, int, int]
) -> NodeProto:
    """`head @ matrix.T` for each head of a row. The matrices are [heads, columns, depth]."""
    keys = matrices.attributes("matrix")
    keys.update(zip(("num_heads", "N", "K"), shape, strict=True))
    inputs = [rows, matrices.values, matrices.scales]
    return helper.make_node(HEAD_MATMUL, inputs, [output], output, domain=DOMAIN, **keys)


def panel_matmul(
    rows: str, panels: str, output: str, shape: tuple[int, int], form: WeightFormat, is_gated: bool
) -> NodeProto:
    """`rows @ matrix.T`, of weights that the kernel reads as they are stored."""
    keys: dict[str, Any] = _of_panels(shape, form) | {"is_gated": int(is_gated)}
    return helper.make_node(PANEL_MATMUL, [rows, panels], [output], output, domain=DOMAIN, **keys)


def panel_gather(
    ids: str, panels: str, output: str, shape: tuple[int, int], form: WeightFormat
) -> NodeProto:
    """`matrix[ids]`, as floats. The panels are not gated."""
    keys = _of_panels(shape, form)
    return helper.make_node(PANEL_GATHER, [ids, panels], [output], output, domain=DOMAIN, **keys)


def _of_panels(shape: tuple[int, int], form: WeightFormat) -> dict[str, Any]:
    return {"N": shape[0], "K": shape[1], "format": form.to_json()}


def hadamard(source: str, output: str, size: str = "") -> NodeProto:
    """Computes `rotate(source)`, where `size` may name an int64 [1]: a larger power of two."""
    inputs = [source, size] if size else [source]
    return helper.make_node(HADAMARD, inputs, [output], name=output, domain=DOMAIN)


def rotate(rows: NDArray[np.float32], size: int = HADAMARD_SIZE) -> NDArray[np.float32]:
    """Multiplies each run of values by Sylvester's Hadamard matrix, scaled to be orthonormal.

    This is its own inverse, and `rotate(x) @ rotate(w).T` equals `x @ w.T`. It spreads outliers
    over their run, so that both sides of a product quantise well with far fewer scales.
    """
    matrix = np.ones((1, 1), np.float32)
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    runs: NDArray[np.float32] = rows.reshape(-1, size) @ (matrix / size**0.5)
    return runs.reshape(rows.shape)


def tag_projection(node: NodeProto, modules: Mapping[str, int]) -> None:
    """Records which of the checkpoint's linear modules a matmul computes, so adapters find it.

    `modules` maps each name, such as `model.layers.0.self_attn.q_proj`, to its number of output
    columns, in the order in which they are laid side by side.
    """
    node.metadata_props.add(key=_MODULES_KEY, value=json.dumps(dict(modules)))


def projection_modules(node: NodeProto) -> dict[str, int]:
    """What `tag_projection` recorded; empty for any other node."""
    tagged = _read_tag(node, _MODULES_KEY) or {}
    return {unwrapped_name(module): width for module, width in tagged.items()}


def unwrapped_name(name: str) -> str:
    """A checkpoint's module or tensor, as a plain text model would call it."""
    inner = re.sub(r"^(model\.)?(language_model|text_model|backbone)\.(model\.)?", "model.", name)
    return re.sub(r"^model\.(?=lm_head)", "", inner)


def _read_tag(node: NodeProto, key: str) -> Any:
    return next((json.loads(tag.value) for tag in node.metadata_props if tag.key == key), None)
