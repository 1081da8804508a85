"""One file for each family of vision towers, found by its multimodal checkpoint's `model_type`."""

import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from despina.errors import SetupError
from despina.formats.vision import AUDIO_FOLDER, FORMAT_FILE, VisionFormat
from despina.models.architecture import read_text_family
from despina.models.config import Config, ConfigError, explained_config_errors
from despina.models.readers.gguf.projector import TOWER_CONFIG
from despina.models.readers.tensors import Tensor
from despina.models.tower import Surroundings, Tower
from despina.models.towers.gemma4 import Gemma4Vision, UnifiedVision
from despina.models.towers.gemma4_audio import AUDIO_FAMILIES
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
    audio_tower: Tower | None = None

    def check_tokenizer(self, tokenizer: Path) -> None:
        added = read_json_object(tokenizer).get("added_tokens") or []
        if not any(each["id"] == self.form.marker_id and each.get("special") for each in added):
            raise SetupError("Its image token is not a special token of its tokenizer.")

    def write(
        self, stored: Mapping[str, Tensor], origin: str, quantize: bool, folder: Path
    ) -> VisionFormat:
        """Returns the format of what it could write."""
        self.tower.write(stored, origin, quantize, folder)
        form = self.form
        if self.audio_tower:
            (folder / AUDIO_FOLDER).mkdir(exist_ok=True)
            try:
                self.audio_tower.write(stored, origin, quantize, folder / AUDIO_FOLDER)
            except SetupError as error:
                _log.warning("It will not hear. %s", error)
                shutil.rmtree(folder / AUDIO_FOLDER)
                form = form.model_copy(update={"audio": None})
        (folder / FORMAT_FILE).write_text(form.model_dump_json(indent=2) + "\n", "utf-8")
        return form


def read_vision(source: Source, overrides: Config | None = None) -> Vision | None:
    """None for a model that reads only text. So does one whose tower we would misread."""
    stored = source.read_json("config.json")
    config = source.read_json(TOWER_CONFIG) or stored
    family = TOWER_FAMILIES.get(str(config.get("model_type")))
    if not family or config.get("vision_config") is None:
        return None
    image = _processor_keys(source, "image_processor")
    video = _processor_keys(source, "video_processor", "video_")
    try:
        with explained_config_errors(source.origin):
            if not image:
                raise ConfigError("has no preprocessor_config.json. Copy it from the original.")
            given = Surroundings(read_text_family(stored, overrides), image, video or image)
            keys = family.model_validate(config)
            return _with_audio(Vision(keys.tower(given), keys.form(given)), config, source)
    except SetupError as error:
        _log.warning("It will read only text. %s", error)
        return None


def _with_audio(vision: Vision, config: Config, source: Source) -> Vision:
    family = AUDIO_FAMILIES.get(config["model_type"])
    if not family or config.get("audio_config") is None:
        return vision
    try:
        with explained_config_errors(source.origin):
            keys = family.model_validate(config)
            audio = keys.form(_processor_keys(source, "feature_extractor"))
            form = vision.form.model_copy(update={"audio": audio})
            return Vision(vision.tower, form, keys.tower(form.hidden_size))
    except SetupError as error:
        _log.warning("It will not hear. %s", error)
        return vision


def _processor_keys(source: Source, name: str, prefix: str = "") -> dict[str, object]:
    """Transformers 5 keeps every processor's keys in one file. A null is the default."""
    nested = source.read_json("processor_config.json").get(name)
    keys = (
        nested
        if isinstance(nested, dict)
        else source.read_json(f"{prefix}preprocessor_config.json")
    )
    return {key: value for key, value in keys.items() if value is not None}
