"""Models that Ollama has pulled on this machine. Its files are only read.

<models>/manifests/<registry>/<namespace>/<model>/<tag>   lists the model's layers
<models>/blobs/sha256-<digest>                            a layer: weights, parameters, a prompt
"""

import logging
import os
import re
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from despina.errors import SetupError, quoted
from despina.sources.files import read_json_object
from despina.sources.gguf import GgufSource

_log = logging.getLogger(__name__)

#: A namespace needs Ollama's address before it, since ORG/NAME alone is a hub id.
OLLAMA_NAME = re.compile(
    r"(?:(?:ollama\.com|registry\.ollama\.ai)/(?P<namespace>[\w-]+)/)?"
    r"(?P<model>\w[\w.-]*)(?::(?P<tag>\w[\w.-]*))?"
)
#: A user's own, and that of the service which Ollama's installer sets up.
_USUAL_FOLDERS = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")
#: A Modelfile's parameters, and their keys under `general.sampling` in a GGUF header.
_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "penalty_repeat",
}


class _Layer(BaseModel):
    media_type: str = Field(alias="mediaType")
    digest: str = Field(pattern=r"^sha256:[0-9a-f]{64}$")


class _Manifest(BaseModel):
    layers: list[_Layer] | None


def find_manifest(name: str) -> Path | None:
    """None if `name` may be a hub id. As in Ollama, case does not matter."""
    if not (parts := OLLAMA_NAME.fullmatch(name)):
        return None
    wanted = f"/{parts['namespace'] or 'library'}/{parts['model']}/{parts['tag'] or 'latest'}"
    chosen = os.environ.get("OLLAMA_MODELS")
    folders = [chosen] if chosen else _USUAL_FOLDERS
    for folder in folders:
        for path in Path(folder).expanduser().absolute().glob("manifests/registry.ollama.ai/*/*/*"):
            if str(path).lower().endswith(wanted.lower()):
                return path
    if parts["namespace"] or parts["tag"]:
        raise SetupError(
            f"{quoted(name)} is not among Ollama's models in {' or '.join(folders)}. Pull it with "
            "Ollama, set OLLAMA_MODELS to their folder, or give a hub id such as ORG/REPO:Q4_K_M."
        )
    return None


def open_pulled(name: str, manifest: Path) -> GgufSource:
    blobs = _blobs_by_kind(name, manifest)
    if "model" not in blobs:
        raise SetupError(
            f"Ollama has no GGUF file for {name}, as for its cloud and MLX models. Choose another."
        )
    if "adapter" in blobs:
        raise SetupError(
            f"{name} has an ADAPTER, which Despina cannot read from Ollama. Serve its base model, "
            "and add the adapter's PEFT folder with --lora-modules."
        )
    if blobs.keys() & {"system", "messages"}:
        _log.warning("%s is served without its Modelfile's messages. Send them in requests.", name)
    projector = blobs["projector"].name if "projector" in blobs else None
    source = GgufSource.of_file(blobs["model"], projector)
    source.name, source.origin = name, str(manifest)
    if "params" in blobs:
        stated = read_json_object(blobs["params"])
        source.key_overrides = {
            f"general.sampling.{key}": stated[parameter]
            for parameter, key in _SAMPLING_KEYS.items()
            if parameter in stated
        }
    return source


def _blobs_by_kind(name: str, manifest: Path) -> dict[str, Path]:
    cure = f"Run `ollama pull {name}` again."
    try:
        layers = _Manifest.model_validate_json(manifest.read_bytes()).layers or []
    except ValidationError as error:
        raise SetupError(f"{manifest} is damaged. {cure}") from error
    folder = manifest.parents[4] / "blobs"
    blobs = {
        layer.media_type.rpartition(".")[2]: folder / layer.digest.replace(":", "-")
        for layer in layers
    }
    if missing := [blob for blob in blobs.values() if not blob.is_file()]:
        raise SetupError(f"{missing[0]} is missing. {cure}")
    return blobs
