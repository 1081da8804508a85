"""SigLIP's encoder, and the three families that put a projector behind it."""

import math
from dataclasses import replace

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt

from despina.formats.vision import Gemma3Format, Idefics3Format, Lfm2Format, VideoSampling
from despina.models.config import InvalidConfig, Positive
from despina.models.graph import Module
from despina.models.layers.containers import Linear, Residual, Scoped, Sequential, numbered
from despina.models.layers.encoder_attention import EncoderAttention
from despina.models.layers.mlp import Activate, Activation, Mlp
from despina.models.layers.norm import LayerNorm, RmsNorm
from despina.models.layers.patches import AveragePool, GridPositions, Merge, PatchEmbedding
from despina.models.readers.weights import Naming
from despina.models.tower import (
    LongestEdge,
    Preprocessor,
    Surroundings,
    Tower,
    TowerFamily,
    Transformer,
    Unquantized,
)

#: The head pools a picture into one vector, which no decoder reads.
_NAMING = Naming(
    renamed=((r"^(vision_tower\.)?vision_model\.", "vision_tower."),),
    ignored=(r"^vision_tower\.head\.",),
)


class Siglip(Transformer):
    image_size: PositiveInt = 224
    hidden_act: Activation = "gelu_pytorch_tanh"
    layer_norm_eps: Positive = 1e-6

    @property
    def side(self) -> int:
        """Of its table of positions."""
        return self.image_size // self.patch_size

    def encoder(self, pixels: Preprocessor) -> Module:
        """For a square tile."""
        patches = replace(pixels.patches(self.patch_size), edge=self.side * self.patch_size)
        return Sequential(patches, self._layers((3, self.patch_size, self.patch_size)))

    def _layers(self, kernel: tuple[int, ...]) -> Module:
        projections = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
        attention = EncoderAttention(
            self.num_attention_heads, self.head_size, projections, "self_attn.out_proj"
        )
        size, epsilon = self.intermediate_size, self.layer_norm_eps
        mlp = Mlp(size, self.hidden_act, gated=False, bias=True, inputs=("fc1",), output="fc2")
        layer = Sequential(
            Residual(LayerNorm("layer_norm1", epsilon), attention),
            Residual(LayerNorm("layer_norm2", epsilon), mlp),
        )
        body = Sequential(
            PatchEmbedding("embeddings.patch_embedding", self.hidden_size, kernel),
            GridPositions("embeddings.position_embedding", self.side),
            numbered("encoder.layers", [layer] * self.num_hidden_layers),
            LayerNorm("post_layernorm", epsilon),
        )
        return Scoped("vision_tower.", body)


class Siglip2(Siglip):
    num_patches: PositiveInt = 256

    @property
    def side(self) -> int:
        return math.isqrt(self.num_patches)

    def encoder(self, pixels: Preprocessor) -> Module:
        """For a tile of any shape."""
        return Sequential(pixels.patches(self.patch_size), self._layers((3 * self.patch_size**2,)))


class _Idefics3Encoder(Siglip):
    hidden_size: PositiveInt = 1152
    num_attention_heads: PositiveInt = 16
    patch_size: PositiveInt = 32


class _Idefics3Pixels(Preprocessor):
    resample: int = 1
    size: LongestEdge = LongestEdge(longest_edge=1456)
    max_image_size: LongestEdge = LongestEdge(longest_edge=364)
    do_image_splitting: bool = True
    video_sampling: VideoSampling | None = None


class Idefics3Vision(TowerFamily):
    model_types = ("idefics3", "smolvlm")

    vision_config: _Idefics3Encoder
    #: A square of this many patches a side becomes one token.
    scale_factor: PositiveInt = 2
    image_token_id: NonNegativeInt = 128257

    def tower(self, given: Surroundings) -> Tower:
        encoder = self.vision_config.encoder(_Idefics3Pixels.model_validate(given.image))
        projector = Linear("connector.modality_projection.proj", given.text.hidden_size)
        return Tower(Sequential(encoder, Merge(self.scale_factor), Unquantized(projector)), _NAMING)

    def form(self, given: Surroundings) -> Idefics3Format:
        encoder, pixels = self.vision_config, _Idefics3Pixels.model_validate(given.image)
        if encoder.side % self.scale_factor or not encoder.side:
            raise InvalidConfig("scale_factor must divide the patches of a side")
        if encoder.image_size != pixels.max_image_size.longest_edge:
            raise InvalidConfig("image_size must equal the processor's max_image_size")
        sampling = pixels.video_sampling
        if not sampling and "num_frames" in given.video:  # As Transformers 5 saves it.
            sampling = VideoSampling(
                fps=given.video.get("fps", 1), max_frames=given.video["num_frames"]
            )
        return Idefics3Format(
            hidden_size=given.text.hidden_size,
            image_token_id=self.image_token_id,
            resample=pixels.resample,
            tile_size=encoder.image_size,
            longest_edge=pixels.size.longest_edge,
            splits=pixels.do_image_splitting,
            tokens_per_tile=(encoder.side // self.scale_factor) ** 2,
            video_sampling=sampling,
        )


class _Gemma3Pixels(Preprocessor):
    resample: int = 2
    size: dict[str, int] = {"height": 224, "width": 224}  # noqa: RUF012


class Gemma3Vision(TowerFamily):
    model_types = ("gemma3",)

    vision_config: Siglip
    mm_tokens_per_image: PositiveInt = 256
    boi_token_index: NonNegativeInt = 255_999
    eoi_token_index: NonNegativeInt = 256_000
    image_token_index: NonNegativeInt = 262_144

    def tower(self, given: Surroundings) -> Tower:
        encoder = self.vision_config
        projector = Sequential(
            RmsNorm("mm_soft_emb_norm", encoder.layer_norm_eps, offset=1),
            Unquantized(Linear("mm_input_projection", given.text.hidden_size)),
        )
        body = Sequential(
            encoder.encoder(_Gemma3Pixels.model_validate(given.image)),
            AveragePool(encoder.side // math.isqrt(self.mm_tokens_per_image)),
            Scoped("multi_modal_projector.", projector),
        )
        renamed = (*_NAMING.renamed, ("projection_weight$", "projection.weight"))
        return Tower(body, replace(_NAMING, renamed=renamed, transposed=("mm_input_projection",)))

    def form(self, given: Surroundings) -> Gemma3Format:
        encoder, pixels = self.vision_config, _Gemma3Pixels.model_validate(given.image)
        side = math.isqrt(self.mm_tokens_per_image)
        if side**2 != self.mm_tokens_per_image or encoder.side % side or not encoder.side:
            raise InvalidConfig("mm_tokens_per_image must be a square that divides the patches")
        if {pixels.size.get("height"), pixels.size.get("width")} != {encoder.image_size}:
            raise InvalidConfig("image_size must equal the processor's size")
        own = {
            "hidden_size": given.text.hidden_size,
            "image_token_id": self.image_token_index,
            "resample": pixels.resample,
            "tile_size": encoder.image_size,
            "tokens_per_side": side,
            "start_token_id": self.boi_token_index,
            "end_token_id": self.eoi_token_index,
        }
        return Gemma3Format.model_validate(given.image | own)


class Lfm2Vision(TowerFamily):
    model_types = ("lfm2_vl",)

    vision_config: Siglip2
    image_token_id: NonNegativeInt = Field(
        396, validation_alias=AliasChoices("image_token_id", "image_token_index")
    )
    downsample_factor: PositiveInt = 2
    projector_hidden_act: Activation = "gelu"
    projector_hidden_size: PositiveInt = 2560
    projector_bias: bool = True
    projector_use_layernorm: bool = True

    def tower(self, given: Surroundings) -> Tower:
        projector = Sequential(
            *[LayerNorm("layer_norm", 1e-5)] * self.projector_use_layernorm,
            Linear("linear_1", self.projector_hidden_size, self.projector_bias),
            Activate(self.projector_hidden_act),
            Linear("linear_2", given.text.hidden_size, self.projector_bias),
        )
        body = Sequential(
            self.vision_config.encoder(Preprocessor.model_validate(given.image)),
            Merge(self.downsample_factor),
            Scoped("multi_modal_projector.", projector),
        )
        return Tower(body, _NAMING)

    def form(self, given: Surroundings) -> Lfm2Format:
        own = {
            "hidden_size": given.text.hidden_size,
            "image_token_id": self.image_token_id,
            "token_size": self.vision_config.patch_size * self.downsample_factor,
        }
        form = Lfm2Format.model_validate({"resample": 2} | given.image | own)
        if form.tile_size % form.token_size:
            raise InvalidConfig("the processor's tile_size must be a whole number of tokens")
        return form
