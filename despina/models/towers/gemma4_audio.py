"""How Gemma 4 hears: through a conformer, or in the unified form through one matrix."""

from onnx import TensorProto, helper
from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt

from despina.formats.speech import FEATURES
from despina.formats.vision import AudioFormat
from despina.models.config import Config, ConfigError, InvalidConfig, Positive
from despina.models.graph import Module
from despina.models.layers.conformer import GatedConvolution, NearbyAttention, Subsample
from despina.models.layers.containers import Linear, Residual, Scale, Scoped, Sequential, numbered
from despina.models.layers.mlp import Activate, Activation, Mlp
from despina.models.layers.norm import RmsNorm
from despina.models.readers.weights import Naming
from despina.models.tower import Keys, Tower

_NAMING = Naming(renamed=((r"\.linear\.(?=\w+$)", "."),), ignored=(r"^(?!(embed_)?audio)",))
#: The keys of Transformers' feature extractor, as `despina.media.recordings` takes them to be.
_EXTRACTOR = {
    "sampling_rate": 16_000,
    "frame_length_ms": 20,
    "hop_length_ms": 10,
    "fft_overdrive": False,
    "min_frequency": 0,
    "max_frequency": 8000,
    "mel_floor": 1e-3,
    "input_scale_factor": 1,
    "preemphasis": 0,
    "per_bin_mean": None,
    "per_bin_stddev": None,
}


class _Embedder(Keys):
    """The unified form's `audio_config`. Each token is a stretch of raw samples."""

    audio_embed_dim: int = Field(640, gt=0, le=16_000)
    rms_norm_eps: Positive = 1e-6

    @property
    def features(self) -> dict[str, int]:
        return {"samples_per_token": self.audio_embed_dim}

    def encoder(self) -> Module:
        return Sequential()


class _Conformer(Keys):
    hidden_size: int = Field(1024, gt=0, multiple_of=2)
    num_hidden_layers: int = Field(12, gt=0, le=1024)
    num_attention_heads: PositiveInt = 8
    hidden_act: Activation = "silu"
    subsampling_conv_channels: tuple[PositiveInt, PositiveInt] = (128, 32)
    conv_kernel_size: PositiveInt = 5
    residual_weight: float = 0.5
    attention_chunk_size: PositiveInt = 12
    attention_context_left: int = Field(13, gt=1, le=256)
    attention_context_right: int = Field(0, ge=0, le=256)
    attention_logit_cap: Positive = 50
    rms_norm_eps: Positive = 1e-6
    #: It clips values too, but none comes near the published bound.
    gradient_clipping: float = Field(1e10, ge=1e9)
    output_proj_dims: PositiveInt = 1536

    @property
    def features(self) -> dict[str, int]:
        """Transformers takes it for granted that there are as many bins as first channels."""
        return {"num_mel_bins": self.subsampling_conv_channels[0]}

    def encoder(self) -> Module:
        stem = Sequential(
            Subsample(self.subsampling_conv_channels, self.rms_norm_eps),
            Linear("input_proj_linear", self.hidden_size),
        )
        body = Sequential(
            Scoped("subsample_conv_projection.", stem),
            numbered("layers", [self._layer()] * self.num_hidden_layers),
            Linear("output_proj", self.output_proj_dims, bias=True),
        )
        return Scoped("audio_tower.", body)

    def _layer(self) -> Module:
        convolution = Residual(
            RmsNorm("pre_layer_norm", self.rms_norm_eps),
            GatedConvolution(self.conv_kernel_size),
            RmsNorm("conv_norm", self.rms_norm_eps),
            Activate(self.hidden_act),
            Linear("linear_end", self.hidden_size),
        )
        return Sequential(
            self._feed_forward("feed_forward1"),
            Residual(_norm("norm_pre_attn"), self._attention(), _norm("norm_post_attn")),
            Scoped("lconv1d.", convolution),
            self._feed_forward("feed_forward2"),
            _norm("norm_out"),
        )

    def _feed_forward(self, name: str) -> Module:
        size, activation = 4 * self.hidden_size, self.hidden_act
        return Residual(
            _norm(f"{name}.pre_layer_norm"),
            Mlp(size, activation, False, name=name, inputs=("ffw_layer_1",), output="ffw_layer_2"),
            _norm(f"{name}.post_layer_norm"),
            Scale(self.residual_weight),
        )

    def _attention(self) -> Module:
        if self.hidden_size % self.num_attention_heads:
            raise InvalidConfig("num_attention_heads must divide hidden_size")
        past, future = self.attention_context_left - 1, self.attention_context_right
        distances = range(min(0, 1 - future), past)
        # Transformers counts the codes down from the middle of a chunk's context.
        shift = (self.attention_chunk_size + past + future) // 2 - past
        coded_as = range(distances.start + shift, distances.stop + shift)
        heads, cap = self.num_attention_heads, self.attention_logit_cap
        return Scoped("self_attn.", NearbyAttention(heads, distances, coded_as, cap))


def _norm(name: str) -> RmsNorm:
    """Transformers does not give these the config's epsilon."""
    return RmsNorm(name, 1e-6)


class Gemma4Audio(Keys):
    """The keys of a multimodal config.json."""

    audio_config: _Conformer | _Embedder
    audio_token_id: NonNegativeInt = 258_881
    boa_token_id: NonNegativeInt = 256_000
    eoa_token_index: NonNegativeInt = Field(
        258_883, validation_alias=AliasChoices("eoa_token_id", "eoa_token_index")
    )

    def tower(self, hidden_size: int) -> Tower:
        keys = self.audio_config
        body = Sequential(
            keys.encoder(),
            RmsNorm(None, keys.rms_norm_eps),
            Linear("embed_audio.embedding_projection", hidden_size),
        )
        shape: list[str | int] = ["frames", *keys.features.values()]
        features = helper.make_tensor_value_info(FEATURES, TensorProto.FLOAT, shape)
        return Tower(body, _NAMING, features)

    def form(self, extractor: Config) -> AudioFormat:
        for key, value in _EXTRACTOR.items():
            if extractor.get(key, value) != value:
                raise ConfigError(f"has a feature extractor whose {key} is not {value}.")
        return AudioFormat(
            audio_token_id=self.audio_token_id,
            start_token_id=self.boa_token_id,
            end_token_id=self.eoa_token_index,
            **self.audio_config.features,
        )


class _ConformerAudio(Gemma4Audio):
    audio_config: _Conformer


class _UnifiedAudio(Gemma4Audio):
    audio_config: _Embedder


AUDIO_FAMILIES: dict[str, type[Gemma4Audio]] = {
    "gemma4": _ConformerAudio,
    "gemma4_unified": _UnifiedAudio,
}
