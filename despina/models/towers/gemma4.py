"""Gemma 4's tower, with layers like its decoder's, and the unified form's, which has no layers."""

from dataclasses import dataclass, replace

from pydantic import Field, NonNegativeInt, PositiveInt

from despina.formats.vision import Gemma4Format
from despina.models.config import InvalidConfig, Positive
from despina.models.families.gemma4 import Gemma4
from despina.models.graph import Graph, Module, Values
from despina.models.layers.containers import Linear, Residual, Scale, Scoped, Sequential, numbered
from despina.models.layers.encoder_attention import EncoderAttention
from despina.models.layers.mlp import Activation, Mlp
from despina.models.layers.norm import LayerNorm, RmsNorm
from despina.models.layers.patches import (
    COLUMN,
    ROW,
    AveragePool,
    AxisPositions,
    PatchEmbedding,
    Patches,
    grid_rope,
)
from despina.models.readers.weights import Naming
from despina.models.tower import Keys, Preprocessor, Surroundings, Tower, TowerFamily, Transformer

_NAMING = Naming(
    renamed=(
        (r"\.linear\.(?=\w+$)", "."),
        (r"^embed_vision\.multimodal_embedder\.", "embed_vision."),
        (r"^vision_embedder\.", "embed_vision."),
    ),
    ignored=(r"^(embed_)?audio",),
)


@dataclass(frozen=True)
class _Standardize:
    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        centred = graph.op("Sub", x, graph.parameter(f"{scope}std_bias", x.width))
        return Scale("std_scale", x.width).emit(graph, centred, scope)


class _Pixels(Preprocessor):
    do_normalize: bool = False
    image_mean: tuple[float, float, float] = (0, 0, 0)
    image_std: tuple[Positive, Positive, Positive] = (1, 1, 1)


class _Embedder(Keys):
    """The unified form's `vision_config`. Each token is one large patch."""

    patch_size: PositiveInt = 16
    pooling_kernel_size: PositiveInt = 3
    rms_norm_eps: Positive = 1e-6
    mm_embed_dim: PositiveInt = 3840
    mm_posemb_size: PositiveInt = 1120

    def encoder(self, pixels: _Pixels) -> Module:
        body = Sequential(
            pixels.patches(self.patch_size * self.pooling_kernel_size),
            LayerNorm("patch_ln1", 1e-5),
            Linear("patch_dense", self.mm_embed_dim, bias=True),
            LayerNorm("patch_ln2", 1e-5),
            AxisPositions("pos_embedding", self.mm_posemb_size, is_by_axis=False),
            LayerNorm("pos_norm", 1e-5),
        )
        return Scoped("embed_vision.", body)


class _Encoder(Transformer):
    num_hidden_layers: int = Field(16, gt=0, le=1024)
    num_key_value_heads: PositiveInt = 12
    head_dim: PositiveInt = Field(64, multiple_of=4, le=4096)
    hidden_activation: Activation = "gelu_pytorch_tanh"
    rms_norm_eps: Positive = 1e-6
    rope_theta: Positive = 100
    pooling_kernel_size: PositiveInt = 3
    position_embedding_size: PositiveInt = 10240
    standardize: bool = False

    def encoder(self, pixels: _Pixels) -> Module:
        kernel, positions = (3 * self.patch_size**2,), self.position_embedding_size
        body = Sequential(
            _around_zero(pixels.patches(self.patch_size)),
            PatchEmbedding("patch_embedder.input_proj", self.hidden_size, kernel, bias=False),
            AxisPositions("patch_embedder.position_embedding_table", positions, is_by_axis=True),
            numbered("encoder.layers", [self._layer()] * self.num_hidden_layers),
            AveragePool(self.pooling_kernel_size),
            Scale(self.hidden_size**0.5),
            *[_Standardize()] * self.standardize,
        )
        return Scoped("vision_tower.", body)

    def _layer(self) -> Module:
        def norm(name: str | None) -> RmsNorm:
            return RmsNorm(name, self.rms_norm_eps)

        if self.num_attention_heads % self.num_key_value_heads:
            raise InvalidConfig("num_key_value_heads must divide num_attention_heads")
        attention = EncoderAttention(
            self.num_attention_heads,
            self.head_dim,
            ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            "self_attn.o_proj",
            bias=False,
            rope=grid_rope(self.theta, self.head_dim, (COLUMN, ROW)),
            num_kv_heads=self.num_key_value_heads,
            head_norms=(norm("self_attn.q_norm"), norm("self_attn.k_norm"), norm(None)),
            scale=1,
            turns_halves_apart=True,
        )
        mlp = Mlp(self.intermediate_size, self.hidden_activation)
        return Sequential(
            Residual(norm("input_layernorm"), attention, norm("post_attention_layernorm")),
            Residual(norm("pre_feedforward_layernorm"), mlp, norm("post_feedforward_layernorm")),
        )


class _Wrapper(TowerFamily):
    vision_config: _Encoder | _Embedder
    boi_token_id: NonNegativeInt = 255_999
    eoi_token_id: NonNegativeInt = 258_882
    image_token_id: NonNegativeInt = 258_880
    video_token_id: NonNegativeInt = 258_884

    def tower(self, given: Surroundings) -> Tower:
        body = Sequential(
            self.vision_config.encoder(_Pixels.model_validate(given.image)),
            RmsNorm(None, self.vision_config.rms_norm_eps),
            Linear("embed_vision.embedding_projection", given.text.hidden_size),
        )
        return Tower(body, _NAMING)

    def form(self, given: Surroundings) -> Gemma4Format:
        text, video = given.text, {} if given.video is given.image else given.video
        return Gemma4Format(
            hidden_size=text.hidden_size,
            image_token_id=self.image_token_id,
            resample=_Pixels.model_validate(given.image).resample,
            token_size=self.vision_config.patch_size * self.vision_config.pooling_kernel_size,
            max_soft_tokens=given.image.get("max_soft_tokens", 280),
            video_soft_tokens=video.get("max_soft_tokens", 70),
            video_frames=video.get("num_frames", 32),
            is_bidirectional=isinstance(text, Gemma4) and bool(text.use_bidirectional_attention),
            video_token_id=self.video_token_id,
            start_token_id=self.boi_token_id,
            end_token_id=self.eoi_token_id,
        )


class Gemma4Vision(_Wrapper):
    model_types = ("gemma4",)

    vision_config: _Encoder


class UnifiedVision(_Wrapper):
    model_types = ("gemma4_unified",)

    vision_config: _Embedder


def _around_zero(patches: Patches) -> Patches:
    """The tower takes values from 0 to 1, and first moves them to the range from -1 to 1."""
    (r, g, b), (x, y, z) = patches.mean, patches.std
    return replace(patches, mean=(r + x / 2, g + y / 2, b + z / 2), std=(x / 2, y / 2, z / 2))
