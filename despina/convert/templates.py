"""The Triton models in model_repository/, from which every served model is stamped."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, get_args

from google.protobuf import text_format

from despina.errors import SetupError

Kind = Literal["decoder", "logits", "vision", "embedder", "encoder", "stage"]

CONFIG_FILE = "config.pbtxt"
_SCRIPT = Path("1/model.py")

_PACKAGED = Path(__file__).with_name("model_repository")
_TEMPLATES = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[2] / "model_repository"


def write_model(model: Path, kind: Kind, parameters: Mapping[str, str]) -> Path:
    """Makes the Triton model `model` from a template, and returns its version folder."""
    config = read_config(_TEMPLATES / kind)
    config.name = model.name
    for key, value in parameters.items():
        config.parameters[key].string_value = value
    script = model / _SCRIPT
    script.parent.mkdir(parents=True)
    shutil.copyfile(_TEMPLATES / kind / _SCRIPT, script)
    (model / CONFIG_FILE).write_text(text_format.MessageToString(config, as_utf8=False))
    return script.parent


def read_config(model: Path) -> Any:
    """A Triton model's config.pbtxt, as Triton's own `ModelConfig` message."""
    # Importing it brings in all of gRPC, which `despina --help` should not wait for.
    from tritonclient.grpc.model_config_pb2 import ModelConfig

    path = model / CONFIG_FILE
    try:
        return text_format.Parse(path.read_text(encoding="utf-8-sig"), ModelConfig())
    except (OSError, UnicodeError, text_format.ParseError) as error:
        raise SetupError(f"Cannot read {path}: {error}. Mend or restore that file.") from error


def kind_of(model: Path) -> Kind | None:
    """Which template a Triton model was made from; None for anyone else's."""
    script = model / _SCRIPT
    text = script.read_bytes() if script.is_file() else b""
    kinds: tuple[Kind, ...] = get_args(Kind)
    return next((k for k in kinds if f"from despina.backend.{k} import ".encode() in text), None)
