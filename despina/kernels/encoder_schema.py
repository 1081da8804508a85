"""The packed graph of a model that reads whole texts: a stored format, like that of `schema`.

    input_ids        int64 [tokens]           whole sequences, end to end, with no padding
    positions        int64 [tokens]           from 0 in each sequence
    sequence_starts  int32 [sequences + 1]
    token_types      int64 [tokens]           1 in the second text of a pair, if the model cares

    hidden_states    float [tokens, hidden]

A graph has only the inputs that it reads. One that was made from a decoder has that schema's
operators, and so its inputs for the pool as well.
"""

from onnx import NodeProto, TensorProto, ValueInfoProto, helper

from despina.kernels import schema

ATTENTION = "EncoderAttention"
TOKEN_TYPES = "token_types"


def graph_inputs() -> list[ValueInfoProto]:
    token_types = helper.make_tensor_value_info(TOKEN_TYPES, TensorProto.INT64, ["tokens"])
    return [*schema.graph_inputs(), *schema.state_inputs(), token_types]


def graph_output(width: int) -> ValueInfoProto:
    return helper.make_tensor_value_info(schema.HIDDEN_STATES, TensorProto.FLOAT, ["tokens", width])


def attention(
    qkv: str,
    output: str,
    *,
    num_heads: int,
    head_size: int,
    rotary: tuple[str, str] | None = None,
    window: int | None = None,
    distance_bias: str = "",
) -> NodeProto:
    """Attention in both directions, within each sequence. `qkv` rows are [queries | keys | values].

    `rotary` is as for `schema.paged_attention`. `window` counts the tokens seen on each side.
    `distance_bias` names [num_heads, 2n + 1] values to add to the scores, by the key's position
    less the query's, from -n to n. Keys that are further away take the first value or the last.
    """
    return helper.make_node(
        ATTENTION,
        [qkv, schema.SEQUENCE_STARTS, *(rotary or ("", "")), distance_bias],
        [output],
        name=output,
        domain=schema.DOMAIN,
        num_heads=num_heads,
        head_size=head_size,
        scale=float(head_size**-0.5),
        window=window or 0,
    )
