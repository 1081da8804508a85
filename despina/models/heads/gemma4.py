"""Gemma 4's assistant: a few narrow layers, whose queries read the target's keys and values."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, PositiveInt

from despina.kernels import head_schema, schema
from despina.models.config import Config, InvalidConfig
from despina.models.families.gemma4 import Gemma4, Gemma4Unified
from despina.models.graph import Graph, Values
from despina.models.heads.head import (
    Beside,
    CommonAndRare,
    DraftHead,
    TokenEmbedding,
    Vocabulary,
    token_table,
)
from despina.models.layers.attention import Attention
from despina.models.layers.containers import Linear, Sequential, numbered
from despina.models.readers.safetensors import StoredTensor
from despina.models.readers.weights import HEAD


class _Assistant(BaseModel):
    text_config: dict[str, Any]
    backbone_hidden_size: PositiveInt = 1536
    use_ordered_embeddings: bool = False
    num_centroids: PositiveInt = 2048
    centroid_intermediate_top_k: PositiveInt = 32


class _Layers(Gemma4):
    hidden_size_per_layer_input: Literal[0] | None = None
    vocab_size_per_layer_input: Literal[0] = 0

    def attention(self, index: int) -> Attention:
        attention = super().attention(index)
        return replace(attention, head_norms=attention.head_norms[:1], kv_source="target.")


@dataclass(frozen=True)
class _Clusters:
    """Logits only for the tokens of the clusters that score best."""

    #: Each cluster's tokens, end to end.
    ordering: tuple[int, ...]
    count: int
    num_chosen: int

    def emit(self, graph: Graph, x: Values) -> dict[str, Values]:
        scores = graph.linear(x, {"masked_embedding.centroids": self.count})
        inputs = [scores.name, graph.constant(np.array([self.num_chosen]))]
        graph.writer.op("TopK", inputs, "best_scores", "best_clusters")
        clusters = np.reshape(self.ordering, (self.count, -1))
        width, shape = self.num_chosen * clusters.shape[1], (len(self.ordering), x.width)
        ids = graph.op("Gather", Values(graph.constant(clusters), width), "best_clusters")
        table = graph.table(partial(graph.weights.rows, f"{HEAD}.weight", shape), shape)
        flat = graph.op("Reshape", ids, graph.constant(np.array([-1])))
        rows = graph.reshape(Values(table.look_up(flat.name, HEAD), x.width), width, x.width)
        logits = graph.op("MatMul", rows, graph.reshape(x, x.width, 1))
        return {
            schema.LOGITS: graph.reshape(logits, width),
            head_schema.TOKEN_IDS: graph.reshape(ids, width),
        }


def read_assistant(
    config: Config, stored: Mapping[str, StoredTensor]
) -> tuple[DraftHead, dict[str, StoredTensor]]:
    keys = _Assistant.model_validate(config)
    is_unified = "unified" in config["model_type"]
    window = (Gemma4Unified if is_unified else Gemma4).model_fields["sliding_window"].default
    text = _Layers.model_validate(
        {"sliding_window": window} | keys.text_config | {"num_kv_shared_layers": 0}
    )
    tensors = {name.removeprefix("model."): tensor for name, tensor in stored.items()}
    if table := tensors.pop("embed_tokens.weight", None):
        tensors.setdefault(f"{HEAD}.weight", table)
    vocabulary: Vocabulary = CommonAndRare(text.vocab_size)
    if keys.use_ordered_embeddings:
        count, num_chosen = keys.num_centroids, keys.centroid_intermediate_top_k
        ordering = tensors.pop("masked_embedding.token_ordering", None)
        if not ordering or text.vocab_size % count or num_chosen > count:
            raise InvalidConfig("num_centroids must fit the vocabulary and its token_ordering")
        token_ids = token_table(ordering, text.vocab_size, text.vocab_size)
        vocabulary = _Clusters(tuple(token_ids.tolist()), count, num_chosen)
    body = Sequential(
        Beside(TokenEmbedding(), Sequential()),
        Linear("pre_projection", text.hidden_size),
        numbered("layers", map(text.layer, range(text.num_hidden_layers))),
        text.norm("norm"),
    )
    width = keys.backbone_hidden_size
    to_row = Linear("post_projection", width)
    return DraftHead(width, width, text.vocab_size, body, vocabulary, to_row=to_row), tensors
