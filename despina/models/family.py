"""What every family has in common, with Llama's keys and layers as the defaults.

A family is a subclass. Its fields are the config keys that Transformers reads for its `model_type`,
with Transformers' defaults, and it overrides the methods for the parts in which it differs.
The `With...` classes are keys that several families read alike. They go last among the bases, since
the first base gives every field that it has its default.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, field_validator

from despina.models.config import ConfigError, InvalidConfig, Positive, Unsupported
from despina.models.decoder import Decoder
from despina.models.encoder import Encoder
from despina.models.graph import Module
from despina.models.heads.head import DraftHead
from despina.models.heads.mtp import mtp_head
from despina.models.layers.attention import MAX_HEAD_SIZE, Attention
from despina.models.layers.containers import Residual, Sequential
from despina.models.layers.mlp import Activation, Mlp
from despina.models.layers.norm import RmsNorm
from despina.models.layers.rope import Rope, RopeParameters
from despina.models.readers.gguf.form import GgufForm
from despina.models.readers.weights import Naming

MAX_LAYERS = 1024

FULL, SLIDING = "full_attention", "sliding_attention"
AttentionType = Literal["full_attention", "sliding_attention"]

LINEAR = "linear_attention"
_OLDER_TYPES = {"attention": FULL, "mamba": LINEAR}
HybridType = Annotated[
    Literal["full_attention", "linear_attention"],
    BeforeValidator(lambda name: _OLDER_TYPES.get(str(name), name)),
]


class Family(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    model_type: ClassVar[str]
    #: The `model_type`s of multimodal checkpoints whose `text_config` is of this family.
    wrappers: ClassVar[tuple[str, ...]] = ()
    naming: ClassVar[Naming] = Naming()
    gguf: ClassVar[GgufForm] = GgufForm(())
    #: Keys of checkpoints that come with remote code, and that are known to change no result.
    inert_keys: ClassVar[tuple[str, ...]] = ()
    #: Whether it was published as remote code, and reads the keys of that code too.
    replaces_remote_code: ClassVar[bool] = False
    #: Whether its checkpoints may have a layer for multi-token prediction.
    has_mtp: ClassVar[bool] = False

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt = 11008
    num_hidden_layers: int = Field(gt=0, le=MAX_LAYERS)
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    hidden_act: Activation = "silu"
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False

    max_position_embeddings: int = Field(2048, ge=2)
    original_max_position_embeddings: PositiveInt | None = None
    rope_theta: Positive = 10_000
    #: Transformers 4 writes `rope_scaling`. Version 5 writes `rope_parameters`, with theta inside.
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None

    @field_validator("rope_parameters")
    @classmethod
    def _null_is_the_default(cls, given: dict[str, Any] | None) -> Any:
        return cls.model_fields["rope_parameters"].default if given is None else given

    def decoder(self) -> Decoder:
        ropes = [rope for index in range(self.num_hidden_layers) if (rope := self.rope(index))]
        # YaRN lengthens the context, and LongRoPE's short factors shorten it.
        lengths = {rope.context_length for rope in ropes} - {self.max_position_embeddings}
        context_length = min(lengths, default=self.max_position_embeddings)
        is_short = context_length < self.max_position_embeddings
        return Decoder(
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            context_length=context_length,
            long_context_length=self.max_position_embeddings if is_short else None,
            layers=tuple(map(self.layer, range(self.num_hidden_layers))),
            final_norm=self.norm("norm"),
            ties_embeddings=self.tie_word_embeddings,
            draft_head=self.draft_head() if self.has_mtp else None,
            naming=self.naming,
        )

    def draft_head(self) -> DraftHead:
        """It is built as a further layer would be."""
        count, types = self.num_hidden_layers, [*self.get_layer_types(), FULL]
        deeper = self.model_copy(update={"num_hidden_layers": count + 1, "layer_types": types})
        return mtp_head(deeper.layer(count), self.norm, self.hidden_size, self.vocab_size)

    def encoder(self) -> Encoder:
        """The model as one that gives a vector for each token of a text."""
        return Encoder.of_decoder(self.decoder())

    def layer(self, index: int) -> Module:
        return Sequential(
            Residual(self.norm("input_layernorm"), self.mixer(index)),
            Residual(self.norm("post_attention_layernorm"), self.mlp(index)),
        )

    def mixer(self, index: int) -> Module:
        """The part of a layer that looks at earlier tokens."""
        return self.attention(index)

    def attention(self, index: int) -> Attention:
        return Attention(
            self.num_attention_heads,
            self.num_key_value_heads or self.num_attention_heads,
            self.head_size(index),
            self.rope(index),
            self.window() if self.get_layer_types()[index] == SLIDING else None,
            input_bias=self.has_attention_bias(),
            output_bias=self.has_attention_bias(),
        )

    def mlp(self, index: int) -> Module:
        return Mlp(self.intermediate_size, self.hidden_act)

    def norm(self, name: str | None) -> RmsNorm:
        return RmsNorm(name, self.rms_norm_eps)

    def head_size(self, index: int) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def has_attention_bias(self) -> bool:
        return False

    def window(self) -> int | None:
        return None

    def get_layer_types(self) -> list[str]:
        return list(map(self.default_layer_type, range(self.num_hidden_layers)))

    def default_layer_type(self, index: int) -> str:
        return SLIDING if self.window() else FULL

    def rope(self, index: int) -> Rope | None:
        given = {key: value for key, value in self.rope_keys(index).items() if value is not None}
        share = self.rotated_share()
        defaults = {
            "rope_type": given.pop("type", "default"),
            "partial_rotary_factor": 1 if share is None else share,
            "original_max_position_embeddings": self.max_position_embeddings,
        }
        given["max_position_embeddings"] = self.max_position_embeddings
        parameters = RopeParameters.model_validate(defaults | given)
        may_be_partial = share is not None or parameters.rope_type == "proportional"
        if parameters.partial_rotary_factor != 1 and not may_be_partial:
            raise Unsupported("partial_rotary_factor", parameters.partial_rotary_factor)
        if (head_size := self.head_size(index)) > MAX_HEAD_SIZE:
            raise Unsupported("head_dim", head_size)  # Before that many frequencies are made.
        return parameters.rope(head_size)

    def rotated_share(self) -> float | None:
        """Of each head's dimensions. None for a family that always rotates them all."""
        return None

    def rope_keys(self, index: int) -> dict[str, Any]:
        """A layer's `rope_parameters`, from either spelling."""
        keys = {"rope_theta": self.rope_theta} | (self.rope_scaling or self.rope_parameters or {})
        if self.original_max_position_embeddings:
            keys["original_max_position_embeddings"] = self.original_max_position_embeddings
        return keys

    def rope_keys_by_layer_type(self, index: int, thetas: Mapping[str, float]) -> dict[str, Any]:
        """For families whose windows rotate in a way of their own. Scaling is for the rest."""
        layer_type, by_type = self.get_layer_types()[index], self.rope_parameters or {}
        if not all(
            key in thetas and isinstance(keys, dict | None) for key, keys in by_type.items()
        ):
            raise InvalidConfig(f"rope_parameters must have an object for {FULL} and {SLIDING}")
        keys = by_type.get(layer_type) or {"rope_type": "default"}
        if layer_type == FULL and self.rope_scaling:
            keys = keys | self.rope_scaling
            # Transformers 4 would follow `type` here, and version 5 would not.
            if keys.get("rope_type") not in (
                None,
                self.rope_scaling.get("type", keys.get("rope_type")),
            ):
                raise InvalidConfig("rope_scaling must say rope_type, and not type")
        if keys.get("truncate") is False:  # Transformers does not look for it here.
            raise Unsupported("truncate", False)
        return {"rope_theta": thetas[layer_type]} | keys


class WithAttentionBias(Family):
    attention_bias: bool = False

    def has_attention_bias(self) -> bool:
        return self.attention_bias


class WithWindow(Family):
    sliding_window: PositiveInt | None = None

    def window(self) -> int | None:
        return self.sliding_window


class WithLayerTypes(Family):
    #: A family narrows this to the types that it has.
    layer_types: Sequence[str] | None = None

    def get_layer_types(self) -> list[str]:
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise InvalidConfig("layer_types must have an entry for each layer")
        return list(self.layer_types or super().get_layer_types())


class EncoderFamily(Family):
    """One whose tokens see the whole text. It overrides `encoder`."""

    is_causal: Literal[False] | None = None

    def decoder(self) -> Decoder:
        raise ConfigError("does not generate text. Give a causal language model.")

    def head_size(self, index: int) -> int:
        if self.hidden_size % self.num_attention_heads:
            raise InvalidConfig("num_attention_heads must divide hidden_size")
        return self.hidden_size // self.num_attention_heads
