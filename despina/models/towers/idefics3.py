"""What an Idefics3 checkpoint's configs mean. The defaults here are Transformers'."""

from dataclasses import dataclass
from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from despina.errors import SetupError, explain
from despina.formats.vision import VisionFormat
from despina.models.config import InvalidConfig, Positive, explained_config_errors
from despina.protocol.messages import Edge
from despina.sources.source import Source

MODEL_TYPE = "idefics3"
ENCODER = "model.vision_model."
CONNECTOR = "model.connector."
_PREPROCESSOR_FILE = "preprocessor_config.json"

_Parsed = TypeVar("_Parsed", bound=BaseModel)


class VisionConfig(BaseModel):
    hidden_size: PositiveInt = 1152
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: int = Field(12, gt=0, le=1024)
    num_attention_heads: PositiveInt = 16
    num_channels: Literal[3] = 3
    image_size: Edge = 224
    patch_size: PositiveInt = 32
    hidden_act: Literal["gelu", "gelu_new", "gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    layer_norm_eps: Positive = 1e-6

    @property
    def patches_per_side(self) -> int:
        return self.image_size // self.patch_size


class _Config(BaseModel):
    vision_config: VisionConfig
    scale_factor: PositiveInt = 2
    image_token_id: int = Field(128257, ge=0)


class _LongestEdge(BaseModel):
    longest_edge: Edge


class Preprocessor(BaseModel):
    size: _LongestEdge = _LongestEdge(longest_edge=1456)
    max_image_size: _LongestEdge = _LongestEdge(longest_edge=364)
    do_image_splitting: bool = True
    resample: Annotated[int, Field(ge=0, le=5)] = 1
    rescale_factor: Positive = 1 / 255
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[Positive, Positive, Positive] = (0.5, 0.5, 0.5)
    do_resize: Literal[True] = True
    do_rescale: Literal[True] = True
    do_normalize: Literal[True] = True


@dataclass(frozen=True)
class VisionArchitecture:
    encoder: VisionConfig
    preprocessor: Preprocessor
    #: A square of this many patches a side becomes one token.
    scale_factor: int
    form: VisionFormat


def read_vision_architecture(source: Source, hidden_size: int) -> VisionArchitecture | None:
    """None for any other kind of checkpoint. `hidden_size` is the text model's."""
    if source.read_json("config.json").get("model_type") != MODEL_TYPE:
        return None
    config = _read(source, "config.json", _Config)
    preprocessor = _read(source, _PREPROCESSOR_FILE, Preprocessor)
    encoder = config.vision_config
    tokens_per_side, left_over = divmod(encoder.patches_per_side, config.scale_factor)
    with explained_config_errors(source.origin):
        if left_over or not tokens_per_side:
            raise InvalidConfig("scale_factor must divide the patches of a side")
        if encoder.hidden_size % encoder.num_attention_heads:
            raise InvalidConfig("num_attention_heads must divide hidden_size")
        if encoder.image_size != preprocessor.max_image_size.longest_edge:
            raise InvalidConfig(f"image_size must equal max_image_size in {_PREPROCESSOR_FILE}")
    form = VisionFormat(
        tile_size=encoder.image_size,
        longest_edge=preprocessor.size.longest_edge,
        splits=preprocessor.do_image_splitting,
        resample=preprocessor.resample,
        tokens_per_tile=tokens_per_side**2,
        hidden_size=hidden_size,
        image_token_id=config.image_token_id,
    )
    return VisionArchitecture(encoder, preprocessor, config.scale_factor, form)


def _read(source: Source, name: str, kind: type[_Parsed]) -> _Parsed:
    source.fetch([name])  # Refuses a missing file, which `read_json` would take for an empty one.
    try:
        return kind.model_validate(source.read_json(name))
    except ValidationError as error:
        raise SetupError(
            f"Despina cannot use the {name} of {source.origin}. {explain(error).message} Restore "
            "the original, or choose another model."
        ) from error
