"""What a stored vision model takes and gives, which every later release must keep reading.

<name>_vision/1/model.onnx     pixels uint8 [height, width, 3] -> embeds float [tokens, width]
<name>_vision/1/vision.json    its `VisionFormat`, which the decoder's manifest repeats
<name>_vision/1/audio/model.onnx   if it hears: features float [frames, values] -> embeds

One run of the graph encodes one tile: a picture or a part of one. Where a tile holds several frames
of a video, their channels lie side by side. A format's fields are named as in Transformers'
processors where those have them, and have their defaults.
"""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, Field, NonNegativeInt, PositiveInt, TypeAdapter

FORMAT_FILE = "vision.json"
PIXELS = "pixels"
EMBEDS = "embeds"
AUDIO_FOLDER = "audio"

_Edge = Annotated[int, Field(gt=0, le=4096)]
_Count = Annotated[int, Field(gt=0, le=4096)]
_Ratio = Annotated[float, Field(gt=0, le=1000)]


class Grid(NamedTuple):
    """How an encoded picture is laid out: in tiles for Idefics3, and in tokens for the others."""

    frames: int
    rows: int = 0
    columns: int = 0

    @property
    def num_tiles(self) -> int:
        """Each frame has its tiles of detail, perhaps none, and then one of the whole."""
        return self.frames * (self.rows * self.columns + 1)

    @property
    def num_tokens(self) -> int:
        return self.frames * self.rows * self.columns

    @property
    def is_possible(self) -> bool:
        return self.frames > 0 and (self.rows == self.columns == 0 or min(self) > 0)


class AudioFormat(BaseModel):
    #: None for a tower that takes the samples themselves, in place of a spectrogram.
    num_mel_bins: int | None = Field(None, gt=0, le=256)
    samples_per_token: PositiveInt = 640
    audio_token_id: NonNegativeInt
    start_token_id: NonNegativeInt
    end_token_id: NonNegativeInt


class PictureFormat(BaseModel):
    #: Of a row of `embeds`.
    hidden_size: int
    image_token_id: NonNegativeInt
    #: Pillow's number for the filter that scales a picture.
    resample: int = Field(ge=0, le=5)
    #: Set for a model that also hears.
    audio: AudioFormat | None = None

    @property
    def marker_id(self) -> int:
        """The token that a chat template writes for a picture."""
        return self.image_token_id

    @property
    def max_joint_tokens(self) -> int:
        """The most tokens that see each other, and so must be computed in one step."""
        return 0


class VideoSampling(BaseModel):
    fps: _Ratio = 2
    min_frames: _Count = 1
    max_frames: _Count = 8


class Idefics3Format(PictureFormat):
    kind: Literal["idefics3"] = "idefics3"
    tile_size: _Edge
    longest_edge: _Edge = Field(description="What a picture is scaled to, unless options say else.")
    splits: bool = Field(description="Whether it is then cut into a grid of tiles.")
    tokens_per_tile: int
    #: Set for a model that was trained on videos.
    video_sampling: VideoSampling | None = None


class PatchFormat(PictureFormat):
    """One whose tiles may have any shape."""

    #: A token stands for a square of this many pixels a side.
    token_size: _Edge


class QwenVideo(VideoSampling):
    min_frames: _Count = 4
    max_frames: _Count = 768
    #: Of all the frames together.
    min_pixels: PositiveInt
    max_pixels: PositiveInt


class QwenFormat(PatchFormat):
    kind: Literal["qwen3_vl"] = "qwen3_vl"
    min_pixels: PositiveInt
    max_pixels: PositiveInt
    frames_per_tile: int
    video: QwenVideo
    video_token_id: NonNegativeInt
    start_token_id: NonNegativeInt
    end_token_id: NonNegativeInt


class PixtralFormat(PatchFormat):
    kind: Literal["pixtral"] = "pixtral"
    longest_edge: _Edge


class Lfm2Format(PatchFormat):
    kind: Literal["lfm2_vl"] = "lfm2_vl"
    do_image_splitting: bool = True
    tile_size: _Edge = 512
    min_tiles: int = Field(2, gt=0, le=100)
    max_tiles: int = Field(10, gt=0, le=100)
    use_thumbnail: bool = True
    use_image_special_tokens: Literal[True] = True
    min_image_tokens: _Count = 64
    max_image_tokens: _Count = 256
    max_pixels_tolerance: _Ratio = 2


class Gemma3Format(PictureFormat):
    kind: Literal["gemma3"] = "gemma3"
    tile_size: _Edge
    tokens_per_side: PositiveInt
    start_token_id: NonNegativeInt
    end_token_id: NonNegativeInt
    do_pan_and_scan: bool = False
    pan_and_scan_min_crop_size: _Edge = 256
    pan_and_scan_max_num_crops: int = Field(4, ge=2, le=100)
    pan_and_scan_min_ratio_to_activate: _Ratio = 1.2

    @property
    def marker_id(self) -> int:
        return self.start_token_id

    @property
    def max_joint_tokens(self) -> int:
        return self.tokens_per_side**2


#: The largest budget of tokens that Gemma 4 was trained with.
GEMMA4_MAX_TOKENS = 1120


class Gemma4Format(PatchFormat):
    kind: Literal["gemma4"] = "gemma4"
    max_soft_tokens: int = Field(280, gt=0, le=GEMMA4_MAX_TOKENS)
    video_soft_tokens: int = Field(gt=0, le=GEMMA4_MAX_TOKENS)
    video_frames: _Count
    is_bidirectional: bool
    video_token_id: NonNegativeInt
    start_token_id: NonNegativeInt
    end_token_id: NonNegativeInt

    @property
    def max_joint_tokens(self) -> int:
        return GEMMA4_MAX_TOKENS * self.is_bidirectional


def _with_kind(stored: Any) -> Any:
    """The first releases had one kind, and did not name it."""
    return {"kind": "idefics3"} | stored if isinstance(stored, dict) else stored


VisionFormat = Annotated[
    Idefics3Format | QwenFormat | PixtralFormat | Lfm2Format | Gemma3Format | Gemma4Format,
    Field(discriminator="kind"),
    BeforeValidator(_with_kind),
]


def read_format(text: bytes) -> VisionFormat:
    return TypeAdapter(VisionFormat).validate_json(text)
