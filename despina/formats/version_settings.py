"""A version's own settings, since all versions of a Triton model share one config.pbtxt.

The first conversion puts its options in config.pbtxt, and later ones leave that file alone. Each
records its options here. What an operator then changes in config.pbtxt holds for every version.
"""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from despina.errors import SetupError

SETTINGS_FILE = "despina_settings.json"

Parameters = Mapping[str, str]


class VersionSettings(BaseModel):
    #: The options of this version's conversion.
    given: dict[str, str] = {}
    #: The parameters of config.pbtxt that `given` takes the place of, while they have these values.
    replaces: dict[str, str] = {}

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            return cls.model_validate_json((folder / SETTINGS_FILE).read_bytes())
        except FileNotFoundError:
            return cls()
        except ValidationError as error:
            message = f"{folder / SETTINGS_FILE} is damaged. Convert the model again."
            raise SetupError(message) from error

    def write(self, folder: Path) -> None:
        (folder / SETTINGS_FILE).write_text(self.model_dump_json(indent=2) + "\n", "utf-8")

    def merged_with(self, config: Parameters) -> dict[str, str]:
        """The parameters that hold for this version, given those in config.pbtxt."""
        deleted = {name for name, _ in self.given.items() & self.replaces.items()} - set(config)
        kept = {name: value for name, value in self.given.items() if name not in deleted}
        return kept | dict(config.items() - self.replaces.items())

    def only(self, names: Collection[str]) -> Self:
        return type(self)(
            given={name: value for name, value in self.given.items() if name in names},
            replaces={name: value for name, value in self.replaces.items() if name in names},
        )
