"""One GGUF model among a folder's or a hub repository's files. It may be split into parts."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath

from despina.errors import SetupError, quoted
from despina.sources.files import digest
from despina.sources.remote import RemoteFile
from despina.sources.source import FolderSource, Source

MAGIC = b"GGUF"

_SUFFIX = re.compile(r"(-(?P<part>\d{5})-of-(?P<count>\d{5}))?\.gguf$", re.IGNORECASE)
_DRAFTS = "mtp|dflash|dspark|eagle3"
#: Vision towers, importance matrices and draft heads are kept in GGUF files too.
_NOT_A_MODEL = re.compile(
    rf"mmproj|(^|[-.])imatrix\.gguf$|^(imatrix|{_DRAFTS})[-_.]", re.IGNORECASE
)
#: A whole model may be named so too, if it has such a head inside.
_PERHAPS_A_DRAFT = re.compile(rf"-({_DRAFTS})-[^/]*$")
#: What to take when no quantisation is named. The first two are llama.cpp's choice.
_PREFERRED = (
    *("Q4_K_M", "Q8_0", "MXFP4", "Q4", "Q5", "Q6", "Q8", "IQ4", "Q3"),
    *("BF16", "F16", "F32", "IQ3", "Q2", "IQ2", "TQ2", "TQ1", "IQ1"),
)
_NOT_THE_NAME = re.compile(r"mmproj|ud|i1|b?fp?(16|32)|mxfp4\w*|[it]?q\d\w*")
_MAX_LISTED = 40


class GgufSource(Source):
    """Its `files` are the model's `parts`, in order, and then any `projector`, for images."""

    def __init__(
        self, home: Source, first_part: str, name: str, origin: str, projector: str | None
    ) -> None:
        self._home = home
        #: Laid over the header's keys.
        self.key_overrides: dict[str, object] = {}
        self.name, self.origin, self.parts = name, origin, _parts(first_part)
        self.projector = projector
        self.files = (*self.parts, projector) if projector else self.parts
        if missing := [part for part in self.files if part not in home.files]:
            raise SetupError(
                f"{origin} is split into {len(self.parts)} files, and {quoted(missing[0])} is "
                "missing. Download or copy all of them into one folder."
            )

    @classmethod
    def of_file(cls, path: Path, projector: str | None = None) -> "GgufSource":
        """Only its own projector is taken from its folder, so it may lie among any others."""
        neighbours = [each.name for each in path.parent.glob("*.gguf") if each.is_file()]
        projector = projector or _projector(neighbours, path.name)
        names = [name for name in _parts(path.name) if path.with_name(name).is_file()]
        first_part = _parts(path.name)[0]
        home = FolderSource(path.parent, [*names, projector] if projector else names)
        return cls(home, first_part, model_name(path), str(path.with_name(first_part)), projector)

    @classmethod
    def chosen_from(cls, home: Source, tag: str | None) -> "GgufSource":
        """`tag` is a quantisation, such as Q4_K_M, or a file's name."""
        models = _models(home.files)
        if not models:
            raise SetupError(f"{home.origin} has no GGUF model. Leave out {quoted(f':{tag}')}.")
        chosen = (
            sorted({_parts(name)[0] for name in tagged(home.files, tag)}) if tag else _usual(models)
        )
        if len(chosen) != 1:
            choices = chosen or models
            problem = f"no {quoted(tag)}, but these" if tag and not chosen else "several"
            is_folder = isinstance(home, FolderSource)
            raise SetupError(
                f"{home.origin} has {problem} GGUF files: "
                f"{', '.join(map(quoted, choices[:_MAX_LISTED]))}. Name one, as in "
                f"{home.origin + ('/' if is_folder else ':') + choices[0]!r}."
            )
        suffix = f":{tag}" if tag else ""
        projector = _projector(home.files, chosen[0], not isinstance(home, FolderSource))
        return cls(home, chosen[0], home.name + suffix, home.origin + suffix, projector)

    @property
    def version(self) -> str:
        return digest([self._home.version, self.files, self.key_overrides])

    def peek(self, name: str) -> Path | RemoteFile:
        return self._home.peek(name)

    def remember(self) -> None:
        self._home.remember()

    def _fetch(self, names: list[str]) -> Path:
        return self._home.fetch(names)


def is_gguf(path: Path) -> bool:
    """Ollama's files have no suffix, so the first bytes count too."""
    if _SUFFIX.search(path.name):
        return True
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def has_only_gguf(source: Source) -> bool:
    has_others = any(name.endswith((".safetensors", ".onnx")) for name in source.files)
    return bool(_models(source.files)) and not has_others


def model_name(path: Path) -> str:
    return _SUFFIX.sub("", path.name) or path.name


def tagged(names: Collection[str], tag: str) -> list[str]:
    """Every part of the models that `tag` names."""
    stem = _SUFFIX.sub("", tag)
    word = re.compile(rf"(^|[-._/]){re.escape(stem)}([-./]|$)", re.IGNORECASE)
    exact = [name for name in names if _SUFFIX.search(name) and _SUFFIX.sub("", name) == stem]
    return exact or [name for name in _model_files(names) if word.search(_SUFFIX.sub("", name))]


def _projector(names: Collection[str], model: str, is_one_model: bool = False) -> str | None:
    """The `mmproj` file that is named after the model, or any where there is no other model."""
    own = _base_name(model)
    is_one_model = is_one_model or {*map(_base_name, _models(names))} == {own}
    found = [name for name in names if _SUFFIX.search(name) and "mmproj" in name.lower()]
    found = [name for name in found if _base_name(name) == own] or [
        name for name in found if is_one_model
    ]
    # We round a tower ourselves, to a form that is faster than Q8_0.
    return min(found, key=lambda name: ("f16" not in name.lower(), name), default=None)


def _base_name(name: str) -> str:
    words = re.split(r"[-.]", _SUFFIX.sub("", PurePosixPath(name).name).lower())
    return "-".join(word for word in words if not _NOT_THE_NAME.fullmatch(word))


def _usual(models: list[str]) -> list[str]:
    """Several, if they differ in more than their quantisation."""
    for kind in _PREFERRED:
        word = re.compile(rf"(?:^|[-._/])({kind}(?:_[A-Z0-9]+)*)[-./]", re.IGNORECASE)
        tags = {name: found[1].upper() for name in models if (found := word.search(name))}
        if tags:
            return [name for name, tag in tags.items() if tag == min(tags.values())]
    return models


def _models(names: Iterable[str]) -> list[str]:
    """The first part of each."""
    return sorted({_parts(name)[0] for name in _model_files(names)})


def _model_files(names: Iterable[str]) -> list[str]:
    files = [
        name
        for name in names
        if _SUFFIX.search(name) and not _NOT_A_MODEL.search(PurePosixPath(name).name)
    ]
    return [name for name in files if not _PERHAPS_A_DRAFT.search(name)] or files


def _parts(name: str) -> tuple[str, ...]:
    found = _SUFFIX.search(name)
    if not (found and int(found["count"] or 0)):
        return (name,)
    before, after = name[: found.start("part")], name[found.end("part") :]
    return tuple(f"{before}{part:05}{after}" for part in range(1, int(found["count"]) + 1))
