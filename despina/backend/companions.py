"""The logits model that a decoder calls: always the version that goes with its own."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from despina.backend.bls import BlsModel, NotLoaded
from despina.errors import SetupError
from despina.formats.manifest import Manifest, companion_folder
from despina.protocol.tensors import Tensors, vision_name
from despina.runners.stock.signature import Array, RunnableGraph

logger = logging.getLogger(__name__)

_Run = Callable[[Tensors, Sequence[str]], Tensors]


class Companion:
    """Runs a companion's graph in this process while Triton does not have that version loaded.

    A rollout replaces a decoder and its companions one after the other, and the old decoder
    finishes its requests after that. Their version policies may differ too.
    """

    def __init__(self, remote: BlsModel, open_local: Callable[[], _Run]) -> None:
        self._remote = remote
        self._open_local = open_local
        self._local: _Run | None = None
        self._lock = threading.Lock()

    def run(self, feeds: Mapping[str, Array], outputs: Sequence[str]) -> list[Array]:
        try:
            arrays = self._remote.run(feeds, outputs)
        except NotLoaded:
            return self._run_here(feeds, outputs)
        self._local = None
        return arrays

    def _run_here(self, feeds: Mapping[str, Array], outputs: Sequence[str]) -> list[Array]:
        with self._lock:
            if (local := self._local) is None:
                name, version = self._remote.name, self._remote.version
                logger.info(
                    "Version %s of %s is not loaded, so its decoder runs it.", version, name
                )
                local = self._local = self._open_local()
            results = local(feeds, outputs)
        return [results[name] for name in outputs]


def open_logits_model(folder: Path, threads: int | None) -> RunnableGraph:
    """That of the decoder in this version folder."""
    manifest = Manifest.read(folder)
    if manifest.is_attached:
        return BlsModel(manifest.logits_model, manifest.logits_version)
    if manifest.vision:
        _existing(folder, vision_name(manifest.model_id))
    open_logits = partial(_open_logits, _existing(folder, manifest.logits_model), threads)
    return Companion(BlsModel(manifest.logits_model, int(folder.name)), open_logits)


def _existing(folder: Path, name: str) -> Path:
    if not (needed := companion_folder(folder, name)).is_dir():
        raise SetupError(
            f"Version {folder.name} of {folder.parent.name} needs version {folder.name} of {name}. "
            "Copy that folder too."
        )
    return needed


def _open_logits(folder: Path, threads: int | None) -> _Run:
    from despina.backend.logits import open_host

    return open_host(folder, threads).run
