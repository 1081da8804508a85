"""Writes a model, as the two or three Triton models that it is, into a model repository."""

import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from despina.convert.description import DecoderFiles
from despina.convert.templates import kind_of, read_config, write_model
from despina.errors import SetupError, quoted
from despina.formats.embedding import EncoderFormat
from despina.formats.manifest import FORMAT_VERSION, MANIFEST_FILE, Header, Manifest, ModelKind
from despina.protocol.tensors import (
    MAX_NAME_LENGTH,
    encoder_name,
    is_usable_name,
    logits_name,
    triton_name,
    vision_name,
)
from despina.settings import DecoderSettings
from despina.sources.files import CODE_SUFFIXES, explained_disk_errors, files_under

_KINDS = get_args(ModelKind)
_SCRATCH = ".despina-partial"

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
    def open(cls, decoder: Path) -> "PreparedModel":
        return cls(decoder.parent, decoder / "1", Manifest.read(decoder / "1"))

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
        return None if self.owns_logits_model else self.manifest.logits_model

    @property
    def owns_logits_model(self) -> bool:
        """False for a decoder that was added beside a logits model of the user's."""
        return kind_of(self.repository / self.manifest.logits_model) == "logits"


@dataclass(frozen=True)
class PreparedEmbedder:
    repository: Path
    #: The embedder's version folder.
    folder: Path
    manifest: Header
    foreign_model = None
    aliases = ()

    @classmethod
    def open(cls, embedder: Path) -> "PreparedEmbedder":
        return cls(embedder.parent, embedder / "1", Header.read(embedder / "1"))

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
        return self.repository / encoder_name(self.model_id) / "1"


Prepared = PreparedModel | PreparedEmbedder


def open_prepared(model: Path) -> Prepared:
    generates = Header.read(model / "1").task.generates
    return (PreparedModel if generates else PreparedEmbedder).open(model)


def link_model(
    prepared: Prepared, into: Path, model_id: str, settings: DecoderSettings
) -> Prepared:
    """Lays a model into a run-time repository: its own name and settings, and links to the rest."""
    with staged(into) as scratch:
        _lay(prepared, scratch, model_id, settings, _link)
    if (name := prepared.foreign_model) and not (into / name).exists():
        _link(prepared.repository / name, into / name)
    return open_prepared(into / triton_name(model_id))


def copy_model(prepared: Prepared, out: Path, model_id: str, settings: DecoderSettings) -> Prepared:
    """Like `link_model`, but `out` stands alone and can be moved to another machine."""
    with staged(out) as scratch:
        _lay(prepared, scratch, model_id, settings, shutil.copyfile)
        if name := prepared.foreign_model:
            shutil.copytree(prepared.repository / name, scratch / name)
    return open_prepared(out / triton_name(model_id))


def write_decoder(
    repository: Path, description: DecoderFiles, settings: DecoderSettings | None = None
) -> PreparedModel:
    parameters = settings.as_parameters() if settings else {}
    if settings:
        settings.check_read_by(description.manifest.task, description.manifest.model_id)
    folder = _new_model(repository, description.manifest, parameters)
    _place_all(description.files, folder, shutil.copyfile)
    return PreparedModel(repository, folder, description.manifest)


def write_logits(repository: Path, name: str, threads: str | None = None) -> Path:
    """Makes the logits model `name`, and returns the folder that its graph belongs in."""
    return write_model(repository / name, "logits", {"threads": threads} if threads else {})


def write_vision(repository: Path, model_id: str, threads: str | None = None) -> Path:
    """Makes a decoder's vision model, and returns the folder that its graph belongs in."""
    parameters = {"threads": threads} if threads else {}
    return write_model(repository / vision_name(model_id), "vision", parameters)


def write_embedder(repository: Path, model_id: str, write: Callable[[Path], EncoderFormat]) -> None:
    """Makes an embedder and its encoder, whose version folder `write` fills."""
    folder = write_model(repository / encoder_name(model_id), "encoder", {})
    form = write(folder)
    form.write(folder)
    header = Header(
        format_version=FORMAT_VERSION, kind="embedder", task=form.task, model_id=model_id
    )
    _new_model(repository, header, {})


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """Yields a scratch repository, whose models move into `out` if all goes well."""
    with explained_disk_errors(out, "choose another folder"), _locked(out):
        scratch = out / _SCRATCH
        shutil.rmtree(scratch, ignore_errors=True)
        (scratch / "new").mkdir(parents=True)
        try:
            yield scratch / "new"
            # Companions first, so that a Triton that polls never sees a model without them.
            models = sorted((scratch / "new").iterdir(), key=lambda m: kind_of(m) in _KINDS)
            for model in models:
                _check_replaceable(out / model.name, model)
            (scratch / "old").mkdir()
            for model in models:
                with suppress(FileNotFoundError):
                    (out / model.name).rename(scratch / "old" / model.name)
                model.rename(out / model.name)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Locks the folder itself, since a lock file would be litter in a user's repository."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # NFS cannot lock a folder.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _check_replaceable(old: Path, new: Path) -> None:
    if not os.path.lexists(old):
        return
    kind = kind_of(new)
    is_earlier_copy = kind is not None and kind_of(old) == kind
    if is_earlier_copy and kind in _KINDS and (old / "1" / MANIFEST_FILE).exists():
        is_earlier_copy = open_prepared(old).model_id == open_prepared(new).model_id
    if not is_earlier_copy:
        raise SetupError(
            f"{old} already holds another model. Choose another name with --served-model-name, "
            "or another folder."
        )


def _lay(
    prepared: Prepared, repository: Path, model_id: str, settings: DecoderSettings, place: _Place
) -> None:
    settings.check_read_by(prepared.manifest.task, model_id)
    parameters = _stored_parameters(prepared) | settings.as_parameters()
    if isinstance(prepared, PreparedEmbedder):
        header = prepared.manifest.model_copy(update={"model_id": model_id})
        _new_model(repository, header, parameters)
        encoder_folder = write_model(repository / encoder_name(model_id), "encoder", parameters)
        _place_all(_data_files(prepared.encoder_folder), encoder_folder, place)
        if settings.pooler_config:  # Refuses now what would fail the load.
            EncoderFormat.read(encoder_folder).overridden(settings.pooler_config)
    else:
        _lay_decoder(prepared, repository, model_id, parameters, place)


def _lay_decoder(
    prepared: PreparedModel,
    repository: Path,
    model_id: str,
    parameters: dict[str, str],
    place: _Place,
) -> None:
    manifest = prepared.manifest.model_copy(update={"model_id": model_id})
    if prepared.owns_logits_model:
        manifest.logits_model = logits_name(model_id)
    elif triton_name(model_id) == manifest.logits_model:
        raise SetupError(
            f"{manifest.logits_model} is the name of the logits model. Give the decoder another "
            "with --served-model-name."
        )
    _place_all(_data_files(prepared.folder), _new_model(repository, manifest, parameters), place)
    if prepared.owns_logits_model:
        graph_files = _data_files(prepared.manifest.graph_path(prepared.folder).parent)
        graph_folder = write_logits(repository, manifest.logits_model, parameters.get("threads"))
        _place_all(graph_files, graph_folder, place)
    if prepared.vision_model:
        vision_files = _data_files(prepared.repository / prepared.vision_model / "1")
        vision_folder = write_vision(repository, model_id, parameters.get("threads"))
        _place_all(vision_files, vision_folder, place)


def _new_model(repository: Path, manifest: Header, parameters: dict[str, str]) -> Path:
    name = triton_name(manifest.model_id)
    if not is_usable_name(name):
        raise SetupError(
            f"{quoted(manifest.model_id)} cannot name a model. Give --served-model-name 1 to "
            f"{MAX_NAME_LENGTH} characters that do not start with a dot."
        )
    folder = write_model(repository / name, manifest.kind, parameters)
    (folder / MANIFEST_FILE).write_text(manifest.model_dump_json(indent=2) + "\n", "utf-8")
    return folder


def _stored_parameters(prepared: Prepared) -> dict[str, str]:
    parameters = read_config(prepared.folder.parent).parameters
    known = DecoderSettings.model_fields
    return {name: value.string_value for name, value in parameters.items() if name in known}


def _data_files(folder: Path) -> dict[str, Path]:
    return {
        str(path.relative_to(folder)): path
        for path in files_under(folder)
        if path.name != MANIFEST_FILE and path.suffix not in CODE_SUFFIXES
    }


def _place_all(files: dict[str, Path], folder: Path, place: _Place) -> None:
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        place(path, folder / name)


def _link(original: Path, link: Path) -> None:
    link.symlink_to(original.absolute())
