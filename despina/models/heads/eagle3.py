"""EAGLE-3: one Llama layer, over three of the target's hidden states and some of its tokens."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from despina.kernels import head_schema, schema
from despina.models.config import Config, InvalidConfig
from despina.models.families.llama import Llama
from despina.models.graph import Graph, Module, Values
from despina.models.heads.head import Beside, DraftHead, TokenEmbedding, rough_logits, token_table
from despina.models.layers.containers import Linear, Residual, Scoped, Sequential
from despina.models.readers.safetensors import StoredTensor
from despina.models.readers.weights import HEAD

_TABLE = "embed_tokens"


class Eagle3(Llama):
    num_hidden_layers: Literal[1]
    draft_vocab_size: PositiveInt | None = None
    target_hidden_size: PositiveInt | None = None
    eagle_aux_hidden_state_layer_ids: list[NonNegativeInt] | None = Field(None, min_length=1)
    use_aux_hidden_state: Literal[True] = True
    norm_before_residual: bool = False
    norm_before_fc: bool = False

    def head(self, embedding: Module, token_ids: tuple[int, ...]) -> DraftHead:
        norm, width, layers = self.norm, self.hidden_size, self.eagle_aux_hidden_state_layer_ids
        token = Sequential(embedding, norm("input_layernorm"))
        attention = replace(self.attention(0), output_width=width)
        mixer: Module = Residual(Beside(token, norm("hidden_norm")), attention)
        if self.norm_before_residual:
            mixer = Sequential(
                norm("hidden_norm"), Residual(Beside(token, Sequential()), attention)
            )
        mlp = Residual(norm("post_attention_layernorm"), self.mlp(0))
        return DraftHead(
            width,
            self.target_hidden_size or width,
            self.vocab_size,
            Scoped("layers.0.", Sequential(mixer, mlp)),
            _Listed(token_ids),
            from_target=Sequential(
                *[norm("input_norm")] * self.norm_before_fc, Linear("fc", width)
            ),
            to_logits=norm("norm"),
            target_layers=" ".join(map(str, layers)) if layers else head_schema.SPREAD,
        )


@dataclass(frozen=True)
class _OwnEmbedding:
    vocab_size: int

    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        shape = (self.vocab_size, x.width)
        table = graph.table(partial(graph.weights.rows, f"{_TABLE}.weight", shape), shape)
        return Values(table.look_up(schema.INPUT_IDS, _TABLE), x.width)


@dataclass(frozen=True)
class _Listed:
    token_ids: tuple[int, ...]

    def emit(self, graph: Graph, x: Values) -> dict[str, Values]:
        count = len(self.token_ids)
        rows = graph.weights.chunks(f"{HEAD}.weight", (count, x.width))
        return {
            schema.LOGITS: rough_logits(graph, x, rows, count),
            head_schema.TOKEN_IDS: Values(graph.constant(np.array([self.token_ids])), count),
        }


def read_eagle3(
    config: Config, stored: Mapping[str, StoredTensor]
) -> tuple[DraftHead, dict[str, StoredTensor]]:
    """As SpecForge, NVIDIA and the `speculators` library each save one."""
    for key in ("transformer_layer_config", "eagle_config"):
        if not isinstance(inner := config.get(key) or {}, dict):
            raise InvalidConfig(f"{key} must be an object")
        config = {**config, **inner}
    family = Eagle3.model_validate(config)
    tensors = {
        re.sub(r"^midlayer\.", "layers.0.", name.removeprefix("model.")): tensor
        for name, tensor in stored.items()
    }
    tensors.pop("t2d", None)
    token_ids = np.arange(family.draft_vocab_size or family.vocab_size)
    if offsets := tensors.pop("d2t", None):
        token_ids = token_table(offsets, len(token_ids), family.vocab_size, first_ids=token_ids)
    is_own = f"{_TABLE}.weight" in tensors
    embedding = _OwnEmbedding(family.vocab_size) if is_own else TokenEmbedding()
    return family.head(embedding, tuple(token_ids.tolist())), tensors
