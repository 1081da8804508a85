"""One file for each family of vision towers, found by its multimodal checkpoint's `model_type`."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from despina.errors import SetupError
from despina.formats.vision import FORMAT_FILE, VisionFormat
from despina.models.architecture import read_text_family
from despina.models.config import Config, ConfigError, explained_config_errors
from despina.models.readers.gguf.projector import TOWER_CONFIG
from despina.models.readers.tensors import Tensor
from despina.models.tower import Surroundings, Tower
from despina.models.towers.gemma4 import Gemma4Vision, UnifiedVision
from despina.models.towers.pixtral import Mistral3Vision
from despina.models.towers.qwen3_vl import Qwen3Vision, Qwen35Vision
from despina.models.towers.siglip import Gemma3Vision, Idefics3Vision, Lfm2Vision
from despina.sources.files import read_json_object
from despina.sources.source import Source

_log = logging.getLogger(__name__)

_FAMILIES = (
    *(Gemma3Vision, Gemma4Vision, UnifiedVision, Idefics3Vision),
    *(Lfm2Vision, Mistral3Vision, Qwen3Vision, Qwen35Vision),
)
TOWER_FAMILIES = {name: family for family in _FAMILIES for name in family.model_types}


class Vision(NamedTuple):
    tower: Tower
    form: VisionFormat

    def check_tokenizer(self, tokenizer: Path) -> None:
        added = read_json_object(tokenizer).get("added_tokens") or []
        if not any(each["id"] == self.form.marker_id and each.get("special") for each in added):
            raise SetupError("Its image token is not a special token of its tokenizer.")

    def write(
        self, stored: Mapping[str, Tensor], origin: str, quantize: bool, folder: Path
    ) -> None:
        self.tower.write(stored, origin, quantize, folder)
        (folder / FORMAT_FILE).write_text(self.form.model_dump_json(indent=2) + "\n", "utf-8")


def read_vision(source: Source, overrides: Config | None = None) -> Vision | None:
    """None for a model that reads only text. So does one whose tower we would misread."""
    stored = source.read_json("config.json")
    config = source.read_json(TOWER_CONFIG) or stored
    family = TOWER_FAMILIES.get(str(config.get("model_type")))
    if not family or config.get("vision_config") is None:
        return None
    image, video = _processor_keys(source, "image", ""), _processor_keys(source, "video", "video_")
    try:
        with explained_config_errors(source.origin):
            if not image:
                raise ConfigError("has no preprocessor_config.json. Copy it from the original.")
            given = Surroundings(read_text_family(stored, overrides), image, video or image)
            keys = family.model_validate(config)
            return Vision(keys.tower(given), keys.form(given))
    except SetupError as error:
        _log.warning("It will read only text. %s", error)
        return None


def _processor_keys(source: Source, kind: str, prefix: str) -> dict[str, object]:
    """Transformers 5 keeps every processor's keys in one file. A null is the default."""
    nested = source.read_json("processor_config.json").get(f"{kind}_processor")
    keys = (
        nested
        if isinstance(nested, dict)
        else source.read_json(f"{prefix}preprocessor_config.json")
    )
    return {key: value for key, value in keys.items() if value is not None}
