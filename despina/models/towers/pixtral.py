"""Pixtral's encoder, as Mistral 3 has it: Llama's layers, with a rope for rows and columns."""

from typing import Literal

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt

from despina.formats.vision import PixtralFormat
from despina.models.graph import Module
from despina.models.layers.containers import Linear, Residual, Scoped, Sequential, numbered
from despina.models.layers.encoder_attention import EncoderAttention
from despina.models.layers.mlp import Activate, Activation, Mlp
from despina.models.layers.norm import RmsNorm
from despina.models.layers.patches import COLUMN, ROW, Merge, PatchEmbedding, grid_rope
from despina.models.readers.weights import Naming
from despina.models.tower import (
    ClipPreprocessor,
    LongestEdge,
    Surroundings,
    Tower,
    TowerFamily,
    Transformer,
)

_EPSILON = 1e-5


class Pixtral(Transformer):
    hidden_size: PositiveInt = 1024
    intermediate_size: PositiveInt = 4096
    num_hidden_layers: int = Field(24, gt=0, le=1024)
    num_attention_heads: PositiveInt = 16
    hidden_act: Activation = "gelu"

    def encoder(self) -> Module:
        attention = EncoderAttention(
            self.num_attention_heads,
            self.head_size,
            ("attention.q_proj", "attention.k_proj", "attention.v_proj"),
            "attention.o_proj",
            bias=False,
            rope=grid_rope(self.theta, self.head_size, (ROW, COLUMN), alternates=True),
        )
        mlp = Mlp(self.intermediate_size, self.hidden_act, name="feed_forward")
        layer = Sequential(
            Residual(RmsNorm("attention_norm", _EPSILON), attention),
            Residual(RmsNorm("ffn_norm", _EPSILON), mlp),
        )
        kernel = (3, self.patch_size, self.patch_size)
        return Sequential(
            PatchEmbedding("patch_conv", self.hidden_size, kernel, bias=False),
            RmsNorm("ln_pre", _EPSILON),
            numbered("transformer.layers", [layer] * self.num_hidden_layers),
        )


class _Pixels(ClipPreprocessor):
    size: LongestEdge = LongestEdge(longest_edge=1024)


class Mistral3Vision(TowerFamily):
    model_types = ("mistral3",)

    vision_config: Pixtral
    image_token_id: NonNegativeInt = Field(
        10, validation_alias=AliasChoices("image_token_id", "image_token_index")
    )
    spatial_merge_size: PositiveInt = 2
    projector_hidden_act: Activation = "gelu"
    multimodal_projector_bias: bool = False
    vision_feature_layer: Literal[-1] = -1

    def tower(self, given: Surroundings) -> Tower:
        encoder, text, bias = self.vision_config, given.text, self.multimodal_projector_bias
        projector = Sequential(
            RmsNorm("norm", text.rms_norm_eps),
            Merge(self.spatial_merge_size, is_by_channel=True),
            Linear("patch_merger.merging_layer", encoder.hidden_size),
            Linear("linear_1", text.hidden_size, bias),
            Activate(self.projector_hidden_act),
            Linear("linear_2", text.hidden_size, bias),
        )
        body = Sequential(
            _Pixels.model_validate(given.image).patches(encoder.patch_size),
            Scoped("vision_tower.", encoder.encoder()),
            Scoped("multi_modal_projector.", projector),
        )
        return Tower(body, Naming())

    def form(self, given: Surroundings) -> PixtralFormat:
        pixels = _Pixels.model_validate(given.image)
        return PixtralFormat(
            hidden_size=given.text.hidden_size,
            image_token_id=self.image_token_id,
            resample=pixels.resample,
            token_size=self.vision_config.patch_size * self.spatial_merge_size,
            longest_edge=pixels.size.longest_edge,
        )
