"""One GGUF model among a folder's or a hub repository's files. It may be split into parts."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from despina.errors import SetupError, quoted
from despina.sources.files import digest
from despina.sources.source import FolderSource, Source

MAGIC = b"GGUF"

_SUFFIX = re.compile(r"(-(?P<part>\d{5})-of-(?P<count>\d{5}))?\.gguf$", re.IGNORECASE)
#: Vision towers, importance matrices and draft heads are kept in GGUF files too.
_NOT_A_MODEL = re.compile(r"mmproj|(^|[-.])imatrix\.gguf$|^(imatrix|mtp)[-_.]", re.IGNORECASE)
#: What llama.cpp and Ollama take from a repository when no quantisation is named.
_USUAL = "Q4_K_M"
_MAX_LISTED = 40


class GgufSource(Source):
    """Its `files` are the model's parts, in order."""

    def __init__(self, home: Source, first_part: str, name: str, origin: str) -> None:
        self._home = home
        self.name, self.origin, self.files = name, origin, _parts(first_part)
        if missing := [part for part in self.files if part not in home.files]:
            raise SetupError(
                f"{origin} is split into {len(self.files)} files, and {quoted(missing[0])} is "
                "missing. Download or copy all of them into one folder."
            )

    @classmethod
    def of_file(cls, path: Path) -> "GgufSource":
        """The rest of its folder plays no part, so it may lie among any number of others."""
        names = [name for name in _parts(path.name) if path.with_name(name).is_file()]
        first_part = _parts(path.name)[0]
        home = FolderSource(path.parent, names)
        return cls(home, first_part, model_name(path), str(path.with_name(first_part)))

    @classmethod
    def chosen_from(cls, home: Source, tag: str | None) -> "GgufSource":
        """`tag` is a quantisation, such as Q4_K_M, or a file's name."""
        models = _models(home.files)
        if not models:
            raise SetupError(f"{home.origin} has no GGUF model. Leave out {quoted(f':{tag}')}.")
        chosen = models if len(models) == 1 and not tag else tagged(models, tag or _USUAL)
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
        return cls(home, chosen[0], home.name + suffix, home.origin + suffix)

    @property
    def version(self) -> str:
        return digest([self._home.version, self.files])

    def size(self, name: str) -> int:
        return self._home.size(name)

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


def tagged(names: Iterable[str], tag: str) -> list[str]:
    """Every part of the models that `tag` names."""
    word = re.compile(rf"(^|[-._/]){re.escape(_SUFFIX.sub('', tag))}([-./]|$)", re.IGNORECASE)
    stems = {name: _SUFFIX.sub("", name) for name in names if _is_model(name)}
    exact = [name for name, stem in stems.items() if stem == _SUFFIX.sub("", tag)]
    return exact or [name for name, stem in stems.items() if word.search(stem)]


def _models(names: Iterable[str]) -> list[str]:
    """The first part of each."""
    return sorted({_parts(name)[0] for name in names if _is_model(name)})


def _is_model(name: str) -> bool:
    return bool(_SUFFIX.search(name)) and not _NOT_A_MODEL.search(PurePosixPath(name).name)


def _parts(name: str) -> tuple[str, ...]:
    found = _SUFFIX.search(name)
    if not (found and int(found["count"] or 0)):
        return (name,)
    before, after = name[: found.start("part")], name[found.end("part") :]
    return tuple(f"{before}{part:05}{after}" for part in range(1, int(found["count"]) + 1))
