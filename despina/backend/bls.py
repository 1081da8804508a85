"""The logits model that a decoder calls through Business Logic Scripting, in its own version."""

import logging
import os
import re
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils

from despina.errors import ErrorCode, RequestError, SetupError, invalid
from despina.formats.manifest import Manifest, companion_folder
from despina.protocol.tensors import Tensors, vision_name
from despina.runners.stock.signature import Array, RunnableGraph

_GIVEN_UP = re.compile(r"Stub process .*is not healthy|Failed to obtain the health mutex")
_NOT_LOADED = re.compile(r"Model '.*' is not ready|Request for unknown model")

logger = logging.getLogger(__name__)

_Run = Callable[[Tensors, Sequence[str]], Tensors]


class _NotLoaded(RequestError):
    pass


@dataclass(frozen=True)
class BlsModel:
    """The model need not be loaded yet. Triton refuses calls until `initialize` has returned."""

    name: str
    #: None is the latest that is loaded.
    version: int | None

    def run(self, feeds: Mapping[str, Array], outputs: Sequence[str]) -> list[Array]:
        request = pb_utils.InferenceRequest(
            model_name=self.name,
            model_version=-1 if self.version is None else self.version,
            # Triton has no scalars.
            inputs=[pb_utils.Tensor(name, np.atleast_1d(feeds[name])) for name in feeds],
            requested_output_names=list(outputs),
            # A model on a GPU would otherwise answer there, out of NumPy's reach.
            preferred_memory=pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_CPU, 0),
        )
        try:
            response = request.exec()
        except pb_utils.TritonModelException as error:
            self._end_if_given_up(str(error))
            raise self._failure(str(error)) from error
        if response.has_error():
            self._end_if_given_up(response.error().message())
            raise self._failure(response.error().message())
        tensors = {tensor.name(): tensor for tensor in response.output_tensors()}
        if missing := [name for name in outputs if name not in tensors]:
            raise self._failure(f"its response has no {missing[0]!r}")
        return [tensors[name].as_numpy() for name in outputs]

    def _end_if_given_up(self, reason: str) -> None:
        """Triton gives up on a user's Python model that is paused for a second, and then hands its
        late answer to the next call. Our own models have stand_in.py."""
        if _GIVEN_UP.match(reason):
            # Triton's logger would not get it out in time.
            print(f"The caller of {self.name} ends: {reason}", file=sys.stderr, flush=True)
            os._exit(1)

    def _failure(self, reason: str) -> RequestError:
        # A model of ours says so when it is the input that is at fault.
        if reason.startswith(prefix := f"{ErrorCode.INVALID_REQUEST}: "):
            return invalid(reason.removeprefix(prefix).strip())
        subject = "it" if self.version is None else f"its version {self.version}"
        return (_NotLoaded if _NOT_LOADED.search(reason) else RequestError)(
            ErrorCode.UNAVAILABLE,
            f"The logits model {self.name!r} failed: {reason.strip().rstrip('.')}. Check that "
            f"{subject} is loaded in this Triton, and attach the decoder again if it has changed.",
        )


class Companion:
    """Runs a companion's graph in this process while Triton does not have that version loaded.

    A rollout replaces a decoder and its companions one after the other, and the old decoder
    finishes its requests after that. Their version policies may differ too.
    """

    def __init__(self, name: str, folder: Path, threads: int | None) -> None:
        self._remote = BlsModel(name, int(folder.name))
        self._folder = folder
        self._threads = threads
        self._local: _Run | None = None
        self._lock = threading.Lock()

    def run(self, feeds: Mapping[str, Array], outputs: Sequence[str]) -> list[Array]:
        try:
            arrays = self._remote.run(feeds, outputs)
        except _NotLoaded:
            return self._run_here(feeds, outputs)
        self._local = None
        return arrays

    def _run_here(self, feeds: Mapping[str, Array], outputs: Sequence[str]) -> list[Array]:
        from despina.backend.logits_hosts import open_host

        with self._lock:
            if (local := self._local) is None:
                name, version = self._remote.name, self._remote.version
                logger.info(
                    "Version %s of %s is not loaded, so its decoder runs it.", version, name
                )
                local = self._local = open_host(self._folder, self._threads).run
            results = local(feeds, outputs)
        return [results[name] for name in outputs]


def open_logits_model(folder: Path, threads: int | None) -> RunnableGraph:
    """That of the decoder in this version folder."""
    manifest = Manifest.read(folder)
    if manifest.is_attached:
        return BlsModel(manifest.logits_model, manifest.logits_version)
    if manifest.vision:
        _existing(folder, vision_name(manifest.model_id))
    return Companion(manifest.logits_model, _existing(folder, manifest.logits_model), threads)


def _existing(folder: Path, name: str) -> Path:
    if not (needed := companion_folder(folder, name)).is_dir():
        raise SetupError(
            f"Version {folder.name} of {folder.parent.name} needs version {folder.name} of {name}. "
            "Copy that folder too."
        )
    return needed
