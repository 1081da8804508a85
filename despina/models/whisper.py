"""Whisper: an encoder over 30 seconds of a spectrogram, and a decoder that attends to its rows."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import numpy as np
from onnx import TensorProto, helper
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

from despina.formats.speech import FEATURES, FRAMES_PER_ROW, WINDOW_FRAMES
from despina.kernels import encoder_schema, schema
from despina.kernels.cross_schema import SourceShape
from despina.models.config import InvalidConfig
from despina.models.decoder import Decoder
from despina.models.family import MAX_LAYERS
from despina.models.graph import Graph, Module, Values
from despina.models.layers.attention import Attention
from despina.models.layers.containers import Residual, Sequential, numbered
from despina.models.layers.cross_attention import CrossAttention
from despina.models.layers.embedding import LearnedPositions
from despina.models.layers.encoder_attention import EncoderAttention
from despina.models.layers.mlp import Activation, Mlp, activate
from despina.models.layers.norm import LayerNorm
from despina.models.readers.tensors import Computed, Tensor
from despina.models.readers.weights import HEAD, Naming, Weights
from despina.models.writer import GraphWriter

#: The first position after the encoder's rows at which blocks of all the usual sizes begin.
_TEXT_START = 1536
_EPSILON = 1e-5
_RENAMED = (
    (r"^(?=(en|de)coder\.)", "model."),
    (r"\.(?=fc[12]\.)", ".mlp."),
    (r"^proj_out\.", f"{HEAD}."),
)
_ENCODER = Naming("model.encoder.", (r"model\.decoder\.", HEAD), _RENAMED)
_DECODER = Naming("model.decoder.", (r"model\.encoder\.",), _RENAMED)


class Whisper(BaseModel):
    """Its fields are the keys that Transformers reads, with Transformers' defaults."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    vocab_size: PositiveInt = 51865
    num_mel_bins: int = Field(80, gt=0, le=256)
    d_model: PositiveInt = 384
    encoder_layers: int = Field(4, gt=0, le=MAX_LAYERS)
    encoder_attention_heads: PositiveInt = 6
    encoder_ffn_dim: PositiveInt = 1536
    decoder_layers: int = Field(4, gt=0, le=MAX_LAYERS)
    decoder_attention_heads: PositiveInt = 6
    decoder_ffn_dim: PositiveInt = 1536
    activation_function: Activation = "gelu"
    max_source_positions: Literal[1500] = 1500
    max_target_positions: int = Field(448, ge=16)
    scale_embedding: Literal[False] = False
    tie_word_embeddings: bool = True

    @model_validator(mode="after")
    def _has_whole_heads(self) -> Self:
        if self.d_model % self.encoder_attention_heads or (
            self.d_model % self.decoder_attention_heads
        ):
            raise InvalidConfig("the number of attention heads must divide d_model")
        return self

    def decoder(self) -> Decoder:
        heads = self.decoder_attention_heads
        attention = Attention(
            heads,
            heads,
            self.d_model // heads,
            output="out_proj",
            input_bias=True,
            output_bias=True,
        )
        source = SourceShape(self.max_source_positions, self.d_model, _TEXT_START)
        layer = Sequential(
            Residual(_norm("self_attn_layer_norm"), attention),
            Residual(_norm("encoder_attn_layer_norm"), CrossAttention(heads, source)),
            Residual(_norm("final_layer_norm"), self._mlp(self.decoder_ffn_dim)),
        )
        return Decoder(
            vocab_size=self.vocab_size,
            hidden_size=self.d_model,
            context_length=_TEXT_START + self.max_target_positions,
            after_embedding=LearnedPositions("embed_positions", self.max_target_positions),
            layers=(layer,) * self.decoder_layers,
            final_norm=_norm("layer_norm"),
            ties_embeddings=self.tie_word_embeddings,
            naming=_DECODER,
        )

    def encoder(self) -> Module:
        heads, projections = self.encoder_attention_heads, ("q_proj", "k_proj", "v_proj")
        inputs = tuple(f"self_attn.{name}" for name in projections)
        attention = EncoderAttention(heads, self.d_model // heads, inputs, "self_attn.out_proj")
        layer = Sequential(
            Residual(_norm("self_attn_layer_norm"), attention),
            Residual(_norm("final_layer_norm"), self._mlp(self.encoder_ffn_dim)),
        )
        return Sequential(
            _Stem(self.d_model),
            LearnedPositions("embed_positions", self.max_source_positions),
            numbered("layers", [layer] * self.encoder_layers),
            _norm("layer_norm"),
        )

    def write_encoder(
        self, stored: Mapping[str, Tensor], origin: str, quantize: bool, folder: Path
    ) -> None:
        """Writes model.onnx and its external data into `folder`. `origin` names the model."""
        with Weights(_ENCODER.text_model(stored), origin) as weights, GraphWriter(folder) as writer:
            graph, features = Graph(weights, writer, quantize), Values(FEATURES, self.num_mel_bins)
            num_rows = self.max_source_positions
            writer.constant(schema.POSITIONS, np.arange(num_rows))
            writer.constant(schema.SEQUENCE_STARTS, np.array([0, num_rows], np.int32))
            hidden = self.encoder().emit(graph, features, _ENCODER.prefix)
            weights.check_all_used()
            writer.op("Identity", [hidden.name], schema.HIDDEN_STATES)
            shape = [self.num_mel_bins, WINDOW_FRAMES]
            inputs = [helper.make_tensor_value_info(FEATURES, TensorProto.FLOAT, shape)]
            writer.save("encoder", inputs, [encoder_schema.graph_output(hidden.width)])

    def _mlp(self, size: int) -> Mlp:
        activation = self.activation_function
        return Mlp(size, activation, gated=False, bias=True, inputs=("fc1",), output="fc2")


def with_key_biases(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Keys alone have no bias. With one of zeros, they share a matmul with the values."""

    def zeros(weight: Tensor) -> Tensor:
        shape = weight.shape[:1]
        return Computed(weight.path, shape, None, lambda _: [np.zeros(shape, np.float32)])

    keys = (re.fullmatch(r"(.*\.k_proj)\.weight", name) for name in stored)
    return {f"{key[1]}.bias": zeros(stored[key[0]]) for key in keys if key} | dict(stored)


def _norm(name: str) -> LayerNorm:
    return LayerNorm(name, _EPSILON)


@dataclass(frozen=True)
class _Stem:
    """Two convolutions over time, from [mel bins, frames] to [rows, width]."""

    width: int

    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        batch_axis = graph.constant(np.array([0]))
        x = graph.op("Unsqueeze", x, batch_axis)
        for name, stride in ((f"{scope}conv1", 1), (f"{scope}conv2", FRAMES_PER_ROW)):
            shape = (self.width, x.width, 3)
            values = graph.writer.store(graph.weights.chunks(f"{name}.weight", shape))
            weight = graph.writer.view(f"{name}.weight", values, shape)
            bias = graph.parameter(f"{name}.bias", self.width)
            x = graph.op("Conv", x, weight, bias, pads=[1, 1], strides=[stride])
            x = activate(graph, x._replace(width=self.width), "gelu")
        return graph.op("Transpose", graph.op("Squeeze", x, batch_axis), perm=[1, 0])
