"""What a folder holds that could be served: converted models, and other Triton models."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from despina.convert.templates import CONFIG_FILE, kind_of
from despina.errors import SetupError
from despina.formats.manifest import GRAPH_FILE, MANIFEST_FILE, Manifest, ManifestHeader

_MANIFESTS = f"[0-9]*/{MANIFEST_FILE}"


class Contents(NamedTuple):
    #: Decoders and embedders, without their companions.
    converted: list[Path]
    #: The user's own, less the logits models that a decoder is attached to.
    triton_models: list[Path]
    others: list[Path]


def contents_of(folder: Path) -> Contents:
    found = Contents([], [], [])
    attached_to = set()
    for path in sorted(folder.glob("[!.]*/")):
        if manifests := list(path.glob(_MANIFESTS)):
            found.converted.append(path)
            attached_to |= _logits_models(manifests)
        elif is_triton_model(path):
            found.triton_models.extend([] if kind_of(path) else [path])
        elif path.name != "lost+found":
            found.others.append(path)
    found.triton_models[:] = (path for path in found.triton_models if path.name not in attached_to)
    return found


def is_triton_model(folder: Path) -> bool:
    """It may have no config.pbtxt."""
    signs = (CONFIG_FILE, f"[0-9]*/{GRAPH_FILE}", "[0-9]*/model.py")
    return any(any(folder.glob(sign)) for sign in signs)


def _logits_models(manifests: list[Path]) -> set[str]:
    names = set()
    for folder in (manifest.parent for manifest in manifests):
        with suppress(SetupError):  # The model's own preparation says so.
            if ManifestHeader.read(folder).task.generates:
                names.add(Manifest.read(folder).logits_model)
    return names


def is_converted(model: Path) -> bool:
    return any(model.glob(_MANIFESTS))


def triton_models_at(path: Path) -> list[Path]:
    """`path` may be one Triton model, or a repository of them."""
    return [path] if is_triton_model(path) else sorted(filter(is_triton_model, path.glob("[!.]*/")))
