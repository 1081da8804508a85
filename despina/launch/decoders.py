"""Triton with its decoders, as something that can be started, watched and drained."""

import threading
import time
from contextlib import suppress
from pathlib import Path

from despina.contract.errors import SetupError
from despina.contract.replies import Described
from despina.launch.failures import report_broken
from despina.launch.preparation import ServedModel
from despina.launch.triton import Triton, TritonError, TritonSettings

_SECONDS_BETWEEN_PROBES = 1.0
_LEAST_PATIENCE_SECONDS = 3.0
#: A probe may fail because its model is being unloaded, but not this often.
_FAILED_PROBES_ALLOWED = 3


class Decoders:
    name = "Triton"

    def __init__(
        self, repository: Path, settings: TritonSettings, models: list[ServedModel]
    ) -> None:
        self._repository = repository
        self._settings = settings
        self._models = models
        self._patience = {
            model.spec.triton_name: max(model.spec.decoder.stall_timeout, _LEAST_PATIENCE_SECONDS)
            for model in models
        }
        self._triton: Triton | None = None
        self._probe: _Probe | None = None
        #: The eager models that answered.
        self.loaded: list[Described] = []

    def start(self) -> None:
        eager = [model for model in self._models if model.spec.eager]
        # Loaded before the ports open, so that a gateway never begins a second load of one.
        names = [name for model in eager for name in (*model.companions, model.spec.triton_name)]
        self._triton = triton = Triton(self._repository, self._settings, preload=names)
        self.loaded, problems = [], {}
        for model in eager:
            try:
                for name in model.companions:
                    triton.load(name)
                self.loaded.append(triton.load_decoder(model.spec.triton_name))
            except SetupError as error:
                problems[model.spec.id] = str(error)
        report_broken(problems, num_models=len(self._models))
        self._probe = _Probe(triton, self._patience)

    def fault(self) -> str | None:
        assert self._triton and self._probe
        return self._triton.fault() or self._probe.fault

    def drain(self, deadline: float) -> None:
        """Waits for those who call Triton directly, then stops it."""
        assert self._triton and self._probe
        self._probe.stop()
        with suppress(TritonError):
            while time.monotonic() < deadline and self._is_busy(self._triton, deadline):
                time.sleep(0.1)
        self._triton.stop()

    def kill(self) -> None:
        if self._probe:
            self._probe.stop()
        if self._triton:
            self._triton.kill()

    def _is_busy(self, triton: Triton, deadline: float) -> bool:
        if triton.fault():
            return False
        statuses = (
            triton.status(name, timeout=max(deadline - time.monotonic(), 0.1))
            for name in self._patience.keys() & triton.loaded_models()
        )
        return any(each.healthy and each.num_running + each.num_waiting for each in statuses)


class _Probe:
    """Asks each loaded decoder for its status, since Triton calls a dead one ready."""

    def __init__(self, triton: Triton, patience: dict[str, float]) -> None:
        self.fault: str | None = None
        self._triton = triton
        self._patience = patience
        self._stopped = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self) -> None:
        failures = 0
        while not self.fault and not self._stopped.wait(_SECONDS_BETWEEN_PROBES):
            try:
                self.fault = self._find_stuck()
                failures = 0
            except TritonError as error:
                failures += 1
                if error.timed_out or failures > _FAILED_PROBES_ALLOWED:
                    self.fault = f"does not answer ({error})"

    def _find_stuck(self) -> str | None:
        loaded = self._triton.loaded_models(timeout=max(self._patience.values()))
        for name in self._patience.keys() & loaded:
            if not self._triton.status(name, timeout=self._patience[name]).healthy:
                return f"has a stuck or failed engine in {name}"
        return None
