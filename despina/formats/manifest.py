"""The stored model repository's format, which every later release must keep opening.

<name>/config.pbtxt            the decoder
<name>/1/model.py
<name>/1/despina.json          the `Manifest`
<name>/1/tokenizer.json        with tokenizer_config.json and any chat template files
<name>_logits/config.pbtxt     the logits model, unless the decoder uses one of the user's
<name>_logits/1/model.py
<name>_logits/1/model.onnx     with its external data
<name>_logits/1/draft_head.onnx  likewise, if the model has a draft head
<name>_vision/...              a vision model's encoder, as `despina.formats.vision` describes

Version N of a model uses version N of its companions. Each version folder may also hold the
settings of `despina.formats.version_settings`.

An embedding model has the same first three files, and the rest as in `despina.formats.embedding`.
"""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError

from despina.errors import SetupError
from despina.formats.tasks import Task
from despina.formats.vision import VisionFormat

FORMAT_VERSION = 1
MANIFEST_FILE = "despina.json"
GRAPH_FILE = "model.onnx"
HEAD_FILE = "draft_head.onnx"
#: In the metadata of a graph built from a checkpoint, since the logits model has no manifest.
CONTEXT_LENGTH_KEY = "despina.context_length"

#: The Triton model that takes the requests. An embedder serves every task but generating.
ModelKind = Literal["decoder", "embedder"]


def companion_folder(folder: Path, name: str) -> Path:
    """The version of the Triton model `name` that goes with the version in `folder`."""
    return folder.parents[1] / name / folder.name


class _Versioned(BaseModel):
    format_version: int


class ManifestHeader(_Versioned):
    """The start of every manifest, and all of an embedder's."""

    kind: ModelKind = "decoder"
    # Early manifests name no task, since each kind had only one.
    task: Task = Field(
        default_factory=lambda read: Task.EMBED if read["kind"] == "embedder" else Task.GENERATE
    )
    model_id: str

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Reads the manifest in a model's version folder."""
        path = folder / MANIFEST_FILE
        try:
            text = path.read_bytes()
            # The version is read alone first, since a later format may change any other field.
            version = _Versioned.model_validate_json(text).format_version
            if version <= FORMAT_VERSION:
                return cls.model_validate_json(text)
        except (OSError, ValidationError) as error:
            raise SetupError(f"{path} is missing or damaged. Convert the model again.") from error
        raise SetupError(
            f"{path} has format version {version}, but this Despina reads only up to "
            f"{FORMAT_VERSION}. Upgrade Despina."
        )

    def write(self, folder: Path) -> None:
        (folder / MANIFEST_FILE).write_text(self.model_dump_json(indent=2) + "\n", "utf-8")


class Manifest(ManifestHeader):
    """A decoder's."""

    source_id: str = Field("", description="The hub id or folder name that it was made from.")
    model_type: str = Field("", description="From config.json. It decides how to tokenize.")
    runner: Literal["paged", "stock", "bls"] = Field(description="What `--runner auto` picks.")
    logits_model: str = Field(
        pattern=r"^[^/.\x00][^/\x00]*$", description="The Triton model that holds the graph."
    )
    logits_version: int | None = Field(
        None, description="Of a logits model of the user's, the one that this was attached to."
    )
    holds_graph: bool = Field(
        False, description="The packed graph is here, beside a logits model of the user's."
    )
    quantization: str
    context_length: int
    long_context_length: int | None = Field(
        None, description="The most that `--max-model-len` may ask for, if above `context_length`."
    )
    eos_token_ids: list[int]
    generation_config: dict[str, Any] = Field(
        {}, description="The model's generation_config.json, as it was."
    )
    vision: VisionFormat | None = Field(None, description="None for a model that reads only text.")
    skipped_towers: list[str] = Field([], description="The checkpoint's parts that were left out.")

    @property
    def is_attached(self) -> bool:
        """The logits model is the user's, and has its own name, files and versions."""
        return self.runner == "bls" or self.holds_graph

    def graph_path(self, folder: Path) -> Path:
        """Where the graph is, given the decoder's version folder."""
        if self.holds_graph:
            return folder / GRAPH_FILE
        return companion_folder(folder, self.logits_model) / GRAPH_FILE
