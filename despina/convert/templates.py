"""The Triton models in model_repository/, from which every served model is made."""

import shutil
from pathlib import Path
from typing import Any, Literal, get_args

from google.protobuf import text_format

from despina.errors import SetupError
from despina.formats.imported import is_imported
from despina.formats.version_settings import Parameters, VersionSettings
from despina.protocol import tensors

Kind = Literal["decoder", "logits", "vision", "embedder", "encoder", "stage"]

CONFIG_FILE = "config.pbtxt"
_SCRIPT = "model.py"
#: supervisor/whole_configs.c looks for it.
_IS_WHOLE = 'parameters { key: "DESPINA_IS_WHOLE" value { string_value: "yes" } }\n'
#: What each kind adds to its template's config as it loads.
_TENSORS = {
    "decoder": (tensors.INPUTS, tensors.OUTPUTS),
    "embedder": (tensors.EMBEDDER_INPUTS, tensors.EMBEDDER_OUTPUTS),
    "logits": (tensors.LOGITS_INPUTS, tensors.LOGITS_OUTPUTS),
    "vision": (tensors.VISION_INPUTS, tensors.VISION_OUTPUTS),
}

_PACKAGED = Path(__file__).with_name("model_repository")
_TEMPLATES = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[2] / "model_repository"


def write_model(
    model: Path, kind: Kind, parameters: Parameters, version: str = "1", policy: Any = None
) -> Path:
    """Makes a version of the Triton model `model` from a template, and returns its folder."""
    config = read_config(_TEMPLATES / kind)
    config.name = model.name
    for key, value in parameters.items():
        config.parameters[key].string_value = value
    if policy is not None:
        config.version_policy.CopyFrom(policy)
    script = model / version / _SCRIPT
    script.parent.mkdir(parents=True)
    shutil.copyfile(_TEMPLATES / kind / "1" / _SCRIPT, script)
    (model / CONFIG_FILE).write_text(text_format.MessageToString(config, as_utf8=False))
    return script.parent


def complete_config(model: Path) -> None:
    """Adds what the model would as it loads. Not for a stored one, which must follow upgrades."""
    if any(map(is_imported, model.iterdir())):  # Only its graph knows its tensors.
        return
    config = read_config(model)
    inputs, outputs = _TENSORS.get(kind_of(model) or "", ((), ()))
    for spec in inputs:
        config.input.add(**spec.input_declaration)
    for spec in outputs:
        config.output.add(**spec.declaration)
    (model / CONFIG_FILE).write_text(text_format.MessageToString(config, as_utf8=False) + _IS_WHOLE)


def write_manager(model: Path, socket: Path) -> None:
    """Like `write_model`, but as text, so that the supervisor does without gRPC's libraries."""
    shutil.copytree(_TEMPLATES / "manager", model, copy_function=shutil.copyfile)
    with (model / CONFIG_FILE).open("a") as config:
        config.write(f'parameters {{ key: "socket" value {{ string_value: "{socket}" }} }}\n')
        config.write(_IS_WHOLE)


def read_config(model: Path) -> Any:
    """A Triton model's config.pbtxt, as Triton's own `ModelConfig` message."""
    # Importing it brings in all of gRPC, which `despina --help` should not wait for.
    from tritonclient.grpc.model_config_pb2 import ModelConfig

    path = model / CONFIG_FILE
    try:
        return text_format.Parse(path.read_text(encoding="utf-8-sig"), ModelConfig())
    except (OSError, UnicodeError, text_format.ParseError) as error:
        raise SetupError(f"Cannot read {path}: {error}. Mend or restore that file.") from error


def shared_parameters(model: Path) -> dict[str, str]:
    """The settings in its config.pbtxt. Names in capitals are for the Python backend."""
    parameters = read_config(model).parameters.items()
    return {name: value.string_value for name, value in parameters if not name.isupper()}


def stored_parameters(folder: Path) -> dict[str, str]:
    """The settings that hold for the version in this folder."""
    return VersionSettings.read(folder).merged_with(shared_parameters(folder.parent))


def kind_of(model: Path) -> Kind | None:
    """Which template a Triton model was made from; None for anyone else's."""
    text = b"".join(script.read_bytes() for script in model.glob(f"[0-9]*/{_SCRIPT}"))
    kinds: tuple[Kind, ...] = get_args(Kind)
    return next((k for k in kinds if f"from despina.backend.{k} import ".encode() in text), None)
