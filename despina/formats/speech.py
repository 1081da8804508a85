"""What a speech model keeps in its decoder's version folder, besides a decoder's usual files.

speech/speech.json   the `SpeechFormat`
speech/model.onnx    the encoder, with its external data: from `features`, float [mel bins, 3000],
                     to `hidden_states`, float [1500, hidden]
"""

from pathlib import Path
from typing import Self

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from despina.errors import SetupError

SPEECH_FOLDER = "speech"
FEATURES = "features"

SAMPLE_RATE = 16_000
#: Of the spectrogram. The encoder gives a row, and the vocabulary has a timestamp, for every two.
FRAMES_PER_SECOND = 100
FRAMES_PER_ROW = 2
WINDOW_FRAMES = 30 * FRAMES_PER_SECOND

_FILE = "speech.json"


class SpeechFormat(BaseModel):
    """All but the first and the last are token ids."""

    num_mel_bins: int
    end: int
    start: int
    start_of_prompt: int
    no_speech: int
    no_timestamps: int = Field(description="The timestamps follow it, from 0 seconds up.")
    languages: dict[str, int] = Field(description="By code. Empty if it knows only English.")
    tasks: dict[str, int]
    suppressed: list[NonNegativeInt]
    suppressed_at_first: list[NonNegativeInt]
    latest_first_timestamp: NonNegativeInt | None = Field(description="In rows.")

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            return cls.model_validate_json((folder / _FILE).read_bytes())
        except (OSError, ValidationError) as error:
            message = f"{folder / _FILE} is missing or damaged. Convert the model again."
            raise SetupError(message) from error

    def write(self, folder: Path) -> None:
        (folder / _FILE).write_text(self.model_dump_json() + "\n", "utf-8")
