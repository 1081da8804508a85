"""A draft head's graph: a stored format, beside the packed graph of the model that it drafts for.

From a token and a row of the position before it, a head guesses the token that follows. The row is
the target's if that has computed the position, and else the head's own. It has the packed graph's
inputs, of which it may leave some out, and these:

    embeddings     float [tokens, width]         what the target's first layer would read
    target_rows    float [tokens or 0, width]    the target's hidden states, side by side
    own_rows       float [0 or tokens, width]    or else its own `hidden_states`
    rare_rows      int64 [some]                  optional: the outputs that want `rare_logits`

    logits         float [rows, tokens]
    hidden_states  float [rows, width]
    rare_logits    float [some, tokens]          optional: for the ids after those of `logits`
    token_ids      int64 [rows or 1, tokens]     optional: the id that each logit is for

Its keys and values go in the target's blocks. A slot depends on no token after its own, so a block
is cached and shared as ever. Position 0 has no row before it, and no other token sees it.
An attention node with a `kv_source` reads the target's last layer of its kind. Such a head is given
the last position that the target has computed, at every depth, and rope turns it by the next.
"""

from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from despina.kernels import schema

EMBEDDINGS = "embeddings"
TARGET_ROWS = "target_rows"
OWN_ROWS = "own_rows"
RARE_ROWS = "rare_rows"
RARE_LOGITS = "rare_logits"
TOKEN_IDS = "token_ids"

#: In the metadata: the layers whose inputs are `target_rows`. Empty: its `hidden_states`.
TARGET_LAYERS_KEY = "despina.target_layers"
#: The value of that key for the third layer, the middle one and the third from the end.
SPREAD = "spread"
VOCAB_SIZE_KEY = "despina.vocab_size"


def graph_inputs(embedding_width: int, target_width: int, own_width: int) -> list[ValueInfoProto]:
    declare = helper.make_tensor_value_info
    return [
        *schema.graph_inputs(),
        *schema.media_inputs(embedding_width),
        declare(EMBEDDINGS, TensorProto.FLOAT, ["tokens", embedding_width]),
        declare(TARGET_ROWS, TensorProto.FLOAT, [None, target_width]),
        declare(OWN_ROWS, TensorProto.FLOAT, [None, own_width]),
        declare(RARE_ROWS, TensorProto.INT64, [None]),
    ]


def target_layers(head: ModelProto, num_layers: int) -> list[int]:
    if (layers := _metadata(head, TARGET_LAYERS_KEY)) == SPREAD:
        return [2, num_layers // 2, num_layers - 3]
    return [*map(int, layers.split())]


def vocab_size(head: ModelProto) -> int:
    return int(_metadata(head, VOCAB_SIZE_KEY))


def _metadata(head: ModelProto, key: str) -> str:
    return next(str(each.value) for each in head.metadata_props if each.key == key)
