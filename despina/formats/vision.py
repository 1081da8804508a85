"""What a stored vision model takes and gives, which every later release must keep reading.

<name>_vision/1/model.onnx     pixels uint8 [size, size, 3] -> embeds float [tokens, width]
<name>_vision/1/vision.json    its `VisionFormat`, which the decoder's manifest repeats
"""

from typing import NamedTuple

from pydantic import BaseModel, Field

FORMAT_FILE = "vision.json"
PIXELS = "pixels"
EMBEDS = "embeds"


class VisionFormat(BaseModel):
    tile_size: int
    longest_edge: int = Field(description="What a picture is scaled to, unless options say else.")
    splits: bool = Field(description="Whether it is then cut into a grid of tiles.")
    resample: int = Field(description="Pillow's number for the filter that scales it.")
    tokens_per_tile: int
    hidden_size: int
    image_token_id: int


class Grid(NamedTuple):
    """Each frame has `rows * columns` tiles of detail, perhaps none, and then one of the whole."""

    frames: int
    rows: int = 0
    columns: int = 0

    @property
    def num_tiles(self) -> int:
        return self.frames * (self.rows * self.columns + 1)

    @property
    def is_possible(self) -> bool:
        return self.frames > 0 and (self.rows == self.columns == 0 or min(self) > 0)
