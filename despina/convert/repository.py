"""Writes a model, as the two or three Triton models that it is, into a model repository."""

import logging
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from despina.convert.description import DecoderFiles
from despina.convert.templates import (
    CONFIG_FILE,
    Kind,
    complete_config,
    read_config,
    shared_parameters,
    stored_parameters,
    write_model,
)
from despina.convert.versions import (
    add_version,
    default_version,
    mirror,
    served_versions,
    versions_of,
)
from despina.errors import SetupError, quoted
from despina.formats.embedding import EncoderFormat
from despina.formats.manifest import (
    FORMAT_VERSION,
    MANIFEST_FILE,
    Manifest,
    ManifestHeader,
    companion_folder,
)
from despina.formats.version_settings import SETTINGS_FILE, Parameters, VersionSettings
from despina.protocol.tensors import (
    MAX_NAME_LENGTH,
    encoder_name,
    is_usable_name,
    logits_name,
    triton_name,
    vision_name,
)
from despina.settings import DecoderSettings
from despina.sources.files import CODE_SUFFIXES, files_under

logger = logging.getLogger(__name__)

#: A file of this name keeps Python from writing bytecode, which Triton would take for a change.
_BYTECODE = "__pycache__"

#: Puts the first file at the second path.
_Place = Callable[[Path, Path], object]


@dataclass(frozen=True)
class PreparedModel:
    repository: Path
    #: The decoder's version folder.
    folder: Path
    manifest: Manifest
    #: Names that its user already knows it by.
    aliases: tuple[str, ...] = ()

    @classmethod
    def open(cls, folder: Path) -> "PreparedModel":
        return cls(folder.parents[1], folder, Manifest.read(folder))

    @property
    def model_id(self) -> str:
        return self.manifest.model_id

    @property
    def quantization(self) -> str:
        return self.manifest.quantization

    @property
    def vision_model(self) -> str | None:
        """The Triton model that encodes its images, if it reads any."""
        return vision_name(self.model_id) if self.manifest.vision else None

    @property
    def companions(self) -> list[str]:
        """The Triton models to load before it."""
        return list(filter(None, [self.manifest.logits_model, self.vision_model]))

    @property
    def foreign_model(self) -> str | None:
        """The companion that is the user's, and keeps its own name and files."""
        return self.manifest.logits_model if self.manifest.is_attached else None


@dataclass(frozen=True)
class PreparedEmbedder:
    repository: Path
    #: The embedder's version folder.
    folder: Path
    manifest: ManifestHeader
    foreign_model = None
    aliases = ()

    @property
    def model_id(self) -> str:
        return self.manifest.model_id

    @property
    def companions(self) -> list[str]:
        return [encoder_name(self.model_id)]

    @property
    def quantization(self) -> str:
        return EncoderFormat.read(self.encoder_folder).quantization

    @property
    def encoder_folder(self) -> Path:
        return companion_folder(self.folder, encoder_name(self.model_id))


Prepared = PreparedModel | PreparedEmbedder


def open_prepared(model: Path) -> Prepared:
    """The version that its version policy gives to a call that names none."""
    return open_version(default_version(model))


def open_version(folder: Path) -> Prepared:
    """Refuses a version whose companions are missing."""
    header = ManifestHeader.read(folder)
    prepared: Prepared = (
        PreparedModel.open(folder)
        if header.task.generates
        else PreparedEmbedder(folder.parents[1], folder, header)
    )
    for name in prepared.companions:
        is_foreign = name == prepared.foreign_model
        needed = prepared.repository / name if is_foreign else companion_folder(folder, name)
        if not needed.is_dir():
            raise SetupError(
                f"{folder} needs {needed}. Copy the whole repository, or add the version with "
                "despina convert --out."
            )
    return prepared


def served_companions(model: Path) -> list[str]:
    """The Triton models that any of its served versions needs."""
    versions = map(open_version, served_versions(model))
    return list(dict.fromkeys(name for version in versions for name in version.companions))


def link_model(
    prepared: Prepared,
    into: Path,
    model_id: str,
    settings: DecoderSettings,
    ranks: Mapping[str, DecoderSettings] = {},
) -> Prepared:
    """Lays a model into a run-time repository: its own name and settings, and links to the rest.

    All its versions go along, and its version policy. `ranks` are further decoders, by their Triton
    names. A second call changes only what has changed, so that Triton's next load is a rollout.
    """
    source = prepared.folder.parent
    shared = _known(shared_parameters(source))

    def write(scratch: Path) -> None:
        for version in _whole_versions(prepared):
            *companions, main = _parts(version, model_id, settings)
            parts = [(part, settings) for part in (*companions, main)]
            parts += [(replace(main, name=name), own) for name, own in ranks.items()]
            for part, own in parts:
                given = own.as_parameters()
                policy = _policy(part.source.parent) or _policy(source)
                folder = part.write(scratch, shared | given, _link, version.folder.name, policy)
                stored = VersionSettings.read(version.folder)
                stored.only(part.settings_names - given.keys()).write(folder)
                (folder / _BYTECODE).touch()
        for model in scratch.iterdir():
            complete_config(model)

    mirror(into, write)
    if (name := prepared.foreign_model) and not (into / name).exists():
        _link(prepared.repository / name, into / name)
    return open_prepared(into / triton_name(model_id))


def copy_model(prepared: Prepared, out: Path, model_id: str, settings: DecoderSettings) -> Prepared:
    """Adds a model to `out` as its next version. `out` can be moved to another machine."""
    parameters = _known(stored_parameters(prepared.folder)) | settings.as_parameters()

    def write(scratch: Path) -> None:
        for part in _parts(prepared, model_id, settings):
            part.write(scratch, parameters, shutil.copyfile)
        if name := prepared.foreign_model:
            shutil.copytree(prepared.repository / name, scratch / name)

    return open_version(out / triton_name(model_id) / add_version(out, write))


def with_stored_settings(prepared: Prepared, given: DecoderSettings) -> DecoderSettings:
    """A converted repository has settings of its own, which the given ones are laid over."""
    stored = _known(stored_parameters(prepared.folder))
    return DecoderSettings.model_validate(stored | given.as_parameters())


def write_decoder(
    repository: Path, description: DecoderFiles, settings: DecoderSettings | None = None
) -> PreparedModel:
    parameters = settings.as_parameters() if settings else {}
    if settings:
        settings.check_read_by(description.manifest.task, description.manifest.model_id)
    folder = _new_model(repository, description.manifest, parameters)
    _place_all(description.files, folder, shutil.copyfile)
    return PreparedModel(repository, folder, description.manifest)


def write_logits(repository: Path, name: str) -> Path:
    """Makes the logits model `name`, and returns the folder that its graph belongs in."""
    return write_model(repository / name, "logits", {})


def write_vision(repository: Path, model_id: str) -> Path:
    """Makes a decoder's vision model, and returns the folder that its graph belongs in."""
    return write_model(repository / vision_name(model_id), "vision", {})


def write_embedder(repository: Path, model_id: str, write: Callable[[Path], EncoderFormat]) -> None:
    """Makes an embedder and its encoder, whose version folder `write` fills."""
    folder = write_model(repository / encoder_name(model_id), "encoder", {})
    form = write(folder)
    form.write(folder)
    header = ManifestHeader(
        format_version=FORMAT_VERSION, kind="embedder", task=form.task, model_id=model_id
    )
    _new_model(repository, header, {})


@dataclass(frozen=True)
class _Part:
    """One of the Triton models that a prepared model is, under its new name."""

    name: str
    kind: Kind
    #: The version folder that has its files.
    source: Path
    manifest: ManifestHeader | None = None

    @property
    def settings_names(self) -> set[str]:
        if self.kind == "vision":
            return {"threads", "disable_access_log", "otlp_traces_endpoint"}
        return {"threads"} if self.kind == "logits" else set(DecoderSettings.model_fields)

    def write(
        self,
        repository: Path,
        parameters: Parameters,
        place: _Place,
        version: str = "1",
        policy: Any = None,
    ) -> Path:
        read = {name: value for name, value in parameters.items() if name in self.settings_names}
        folder = write_model(repository / self.name, self.kind, read, version, policy)
        _place_all(_data_files(self.source), folder, place)
        if self.manifest:
            self.manifest.write(folder)
        return folder


def _parts(prepared: Prepared, model_id: str, settings: DecoderSettings) -> Iterator[_Part]:
    """The companions, and then the model itself. Refuses now what would fail the load."""
    settings.check_read_by(prepared.manifest.task, model_id)
    name, manifest = _usable_name(model_id), prepared.manifest.model_copy()
    manifest.model_id = model_id
    if isinstance(prepared, PreparedEmbedder):
        if settings.pooler_config:
            EncoderFormat.read(prepared.encoder_folder).overridden(settings.pooler_config)
        yield _Part(encoder_name(model_id), "encoder", prepared.encoder_folder)
    else:
        assert isinstance(manifest, Manifest)
        if name == prepared.foreign_model:
            raise SetupError(
                f"{name} is the name of the logits model. Give the decoder another with "
                "--served-model-name."
            )
        if not prepared.foreign_model:
            graph_folder = manifest.graph_path(prepared.folder).parent
            manifest.logits_model = logits_name(model_id)
            yield _Part(manifest.logits_model, "logits", graph_folder)
        if tower := prepared.vision_model:
            yield _Part(vision_name(model_id), "vision", companion_folder(prepared.folder, tower))
    yield _Part(name, manifest.kind, prepared.folder, manifest)


def _whole_versions(prepared: Prepared) -> Iterator[Prepared]:
    """As in Triton, a broken version matters only if the version policy serves it."""
    model = prepared.folder.parent
    served = served_versions(model)
    for folder in versions_of(model):
        try:
            yield prepared if folder == prepared.folder else open_version(folder)
        except SetupError as error:
            if folder in served:
                raise
            logger.warning("Leaving out version %s. %s", folder.name, error)


def _policy(model: Path) -> Any:
    config = read_config(model) if (model / CONFIG_FILE).exists() else None
    return config.version_policy if config and config.HasField("version_policy") else None


def _usable_name(model_id: str) -> str:
    if not is_usable_name(name := triton_name(model_id)):
        raise SetupError(
            f"{quoted(model_id)} cannot name a model. Give --served-model-name 1 to "
            f"{MAX_NAME_LENGTH} characters that do not start with a dot."
        )
    return name


def _new_model(repository: Path, manifest: ManifestHeader, parameters: Parameters) -> Path:
    folder = write_model(repository / _usable_name(manifest.model_id), manifest.kind, parameters)
    manifest.write(folder)
    return folder


def _known(parameters: Parameters) -> dict[str, str]:
    known = DecoderSettings.model_fields
    return {name: value for name, value in parameters.items() if name in known}


def _data_files(folder: Path) -> dict[str, Path]:
    return {
        str(path.relative_to(folder)): path
        for path in files_under(folder)
        if path.name not in (MANIFEST_FILE, SETTINGS_FILE, _BYTECODE)
        and path.suffix not in CODE_SUFFIXES
    }


def _place_all(files: dict[str, Path], folder: Path, place: _Place) -> None:
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        place(path, folder / name)


def _link(original: Path, link: Path) -> None:
    link.symlink_to(original.absolute())
