"""Qwen3-VL's tower, whose middle layers also feed the decoder's first. Qwen3.5's lacks that."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt

from despina.formats.vision import QwenFormat, QwenVideo
from despina.models.config import InvalidConfig
from despina.models.graph import Graph, Module, Values
from despina.models.layers.containers import Linear, Residual, Scoped, Sequential
from despina.models.layers.encoder_attention import EncoderAttention
from despina.models.layers.mlp import Activate, Activation, Mlp
from despina.models.layers.norm import LayerNorm
from despina.models.layers.patches import (
    COLUMN,
    ROW,
    GridPositions,
    Merge,
    PatchEmbedding,
    grid_rope,
)
from despina.models.readers.weights import Naming
from despina.models.tower import ClipPreprocessor, Surroundings, Tower, TowerFamily, Transformer

_EPSILON = 1e-6


@dataclass(frozen=True)
class _DeepStack:
    """Gives the merged output of the last block, and beside it those of the tapped ones."""

    block: Module
    depth: int
    merger: Module
    tapped: dict[int, Module]

    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        taps = []
        for index in range(self.depth):
            x = self.block.emit(graph, x, f"{scope}blocks.{index}.")
            if index in self.tapped:
                taps.append(self.tapped[index].emit(graph, x, scope))
        x = self.merger.emit(graph, x, scope)
        return graph.op("Concat", x, *taps, axis=1)._replace(width=x.width * (1 + len(taps)))


class _Encoder(Transformer):
    hidden_size: PositiveInt = 1152
    intermediate_size: PositiveInt = 4304
    num_hidden_layers: int = Field(
        27, gt=0, le=1024, validation_alias=AliasChoices("depth", "num_hidden_layers")
    )
    num_attention_heads: PositiveInt = Field(
        16, validation_alias=AliasChoices("num_heads", "num_attention_heads")
    )
    in_channels: Literal[3] = 3
    hidden_act: Activation = "gelu_pytorch_tanh"
    spatial_merge_size: PositiveInt = 2
    temporal_patch_size: PositiveInt = 2
    out_hidden_size: PositiveInt = 3584
    num_position_embeddings: PositiveInt = 2304
    deepstack_visual_indexes: tuple[NonNegativeInt, ...] = (8, 16, 24)

    def block(self) -> Module:
        rope = grid_rope(self.theta, self.head_size, (ROW, COLUMN))
        attention = EncoderAttention(
            self.num_attention_heads, self.head_size, ("attn.qkv",), "attn.proj", rope=rope
        )
        mlp = Mlp(self.intermediate_size, self.hidden_act, gated=False, bias=True)
        return Sequential(
            Residual(LayerNorm("norm1", _EPSILON), attention),
            Residual(
                LayerNorm("norm2", _EPSILON),
                replace(mlp, inputs=("linear_fc1",), output="linear_fc2"),
            ),
        )

    def merger(self, name: str, is_tap: bool) -> Module:
        norm, merge = LayerNorm("norm", _EPSILON), Merge(self.spatial_merge_size)
        body = Sequential(
            Sequential(merge, norm) if is_tap else Sequential(norm, merge),
            Linear("linear_fc1", self.hidden_size * self.spatial_merge_size**2, bias=True),
            Activate("gelu"),
            Linear("linear_fc2", self.out_hidden_size, bias=True),
        )
        return Scoped(f"{name}.", body)


class Qwen3Vision(TowerFamily):
    model_types = ("qwen3_vl", "qwen3_vl_moe")

    vision_config: _Encoder
    image_token_id: NonNegativeInt = 151_655
    video_token_id: NonNegativeInt = 151_656
    vision_start_token_id: NonNegativeInt = 151_652
    vision_end_token_id: NonNegativeInt = 151_653

    def taps(self) -> dict[int, str]:
        """By block, the name of its merger."""
        encoder = self.vision_config
        return {
            index: f"deepstack_merger_list.{encoder.deepstack_visual_indexes.index(index)}"
            for index in encoder.deepstack_visual_indexes
            if index < encoder.num_hidden_layers
        }

    def tower(self, given: Surroundings) -> Tower:
        encoder, taps = self.vision_config, self.taps()
        size, frames = encoder.patch_size, encoder.temporal_patch_size
        tapped = {index: encoder.merger(name, is_tap=True) for index, name in taps.items()}
        merger = encoder.merger("merger", is_tap=False)
        body = Sequential(
            replace(ClipPreprocessor.model_validate(given.image).patches(size), frames=frames),
            PatchEmbedding("patch_embed.proj", encoder.hidden_size, (3, frames, size, size)),
            GridPositions(
                "pos_embed", math.isqrt(encoder.num_position_embeddings), aligns_corners=True
            ),
            _DeepStack(encoder.block(), encoder.num_hidden_layers, merger, tapped),
        )
        names = {f"deepstack_merger_list.{n}" for n in range(len(encoder.deepstack_visual_indexes))}
        unreached = tuple(f"{name}\\." for name in sorted(names - set(taps.values())))
        return Tower(Scoped("visual.", body), Naming(ignored=unreached))

    def form(self, given: Surroundings) -> QwenFormat:
        encoder = self.vision_config
        if encoder.out_hidden_size != given.text.hidden_size:
            raise InvalidConfig("out_hidden_size must equal the text model's hidden_size")
        return QwenFormat(
            hidden_size=encoder.out_hidden_size * (1 + len(self.taps())),
            image_token_id=self.image_token_id,
            resample=ClipPreprocessor.model_validate(given.image).resample,
            token_size=encoder.patch_size * encoder.spatial_merge_size,
            **_area(given.image, 56 * 56, 28 * 28 * 1280),
            frames_per_tile=encoder.temporal_patch_size,
            video=QwenVideo.model_validate(given.video | _area(given.video, 2**17, 3 * 2**18)),
            video_token_id=self.video_token_id,
            start_token_id=self.vision_start_token_id,
            end_token_id=self.vision_end_token_id,
        )


class Qwen35Vision(Qwen3Vision):
    model_types = ("qwen3_5", "qwen3_5_moe")

    image_token_id: NonNegativeInt = 248_056
    video_token_id: NonNegativeInt = 248_057
    vision_start_token_id: NonNegativeInt = 248_053
    vision_end_token_id: NonNegativeInt = 248_054

    def taps(self) -> dict[int, str]:
        return {}


def _area(keys: dict[str, Any], least: int, most: int) -> dict[str, Any]:
    """Its processors say `edge`, and mean a number of pixels."""
    size = keys["size"] if isinstance(keys.get("size"), dict) else {}
    return {
        "min_pixels": keys.get("min_pixels") or size.get("shortest_edge") or least,
        "max_pixels": keys.get("max_pixels") or size.get("longest_edge") or most,
    }
