"""Runs another model of the same Triton by name, through Business Logic Scripting."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import triton_python_backend_utils as pb_utils

from despina.errors import ErrorCode, RequestError, invalid
from despina.runners.stock.signature import Array

_GIVEN_UP = re.compile(r"Stub process .*is not healthy|Failed to obtain the health mutex")
_NOT_LOADED = re.compile(r"Model '.*' is not ready|Request for unknown model")


class NotLoaded(RequestError):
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
        return (NotLoaded if _NOT_LOADED.search(reason) else RequestError)(
            ErrorCode.UNAVAILABLE,
            f"The logits model {self.name!r} failed: {reason.strip().rstrip('.')}. Check that "
            f"{subject} is loaded in this Triton, and attach the decoder again if it has changed.",
        )
