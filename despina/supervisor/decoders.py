"""Triton with its decoders, as something that can be started, watched and drained."""

import logging
import threading
import time
from contextlib import suppress
from enum import Enum, auto

from despina.clock import awake
from despina.errors import SetupError
from despina.protocol.replies import Described, Description, Status
from despina.supervisor.deployment import report_broken
from despina.supervisor.greeting import summary
from despina.supervisor.preparation import ServedModel
from despina.supervisor.scratch import ScratchFolder
from despina.supervisor.settings import TritonSettings
from despina.supervisor.stages import Stages
from despina.supervisor.triton import Triton, TritonError

#: Where the models are, within the scratch folder.
REPOSITORY = "repository"

_SECONDS_BETWEEN_PROBES = 1.0
_LEAST_PATIENCE_SECONDS = 3.0
#: A probe may fail because its model is being unloaded, but not this often.
_FAILED_PROBES_ALLOWED = 3
#: A replica that is silent for this long gets no requests, long before it is restarted.
_SILENT_SECONDS = 5.0
#: The proxy checks a replica every second, and sends it requests until then.
_NOTICE_SECONDS = 2.5

log = logging.getLogger(__name__)


class State(Enum):
    DOWN = auto()
    SERVING = auto()
    DRAINING = auto()


class Decoders:
    name = "Triton"

    def __init__(
        self,
        scratch: ScratchFolder,
        settings: TritonSettings,
        models: list[ServedModel],
        is_replica: bool,
        stages: Stages | None = None,
    ) -> None:
        """`stages` are started and restarted with the decoder, which waits for them as it loads."""
        self._stages = stages
        self._scratch = scratch
        self._settings = settings
        self._models = models
        self._patience = {
            rank: max(model.spec.decoder.stall_timeout, _LEAST_PATIENCE_SECONDS)
            for model in models
            for rank in model.ranks
        }
        self._is_replica = is_replica
        self._state = State.DOWN
        self._triton: Triton | None = None
        self._probe: _Probe | None = None
        #: The eager models that answered.
        self.loaded: list[Described] = []
        #: Why the others did not, by model id.
        self.problems: dict[str, str] = {}

    @property
    def state(self) -> State:
        is_silent = self._state is State.SERVING and self._probe and not self._probe.is_answered
        return State.DOWN if is_silent else self._state

    @property
    def queue_depth(self) -> int:
        """Running and waiting requests, at the last probe."""
        statuses = (
            self._probe.statuses.values() if self._probe and self.state is not State.DOWN else []
        )
        return sum(status.num_running + status.num_waiting for status in statuses)

    def start(self) -> None:
        eager = [model for model in self._models if model.spec.eager]
        # Loaded before the ports open, so that a gateway never begins a second load of one.
        names = [name for model in eager for name in (*model.companions, *model.ranks)]
        self._scratch.check()
        if self._stages:
            self._stages.start()
        self._triton = triton = Triton(
            self._scratch.path / REPOSITORY, self._settings, preload=names
        )
        self.loaded, self.problems = [], {}
        for model in eager:
            try:
                for name in model.companions:
                    triton.load(name)
                descriptions = [triton.load_decoder(rank) for rank in model.ranks]
                self.loaded.append(descriptions[0])
                if isinstance(descriptions[0], Description):
                    log.info("%s", summary(model.spec, descriptions[0], len(model.ranks)))
            except SetupError as error:
                self.problems[model.spec.id] = str(error)
        report_broken(self.problems, len(self._models), needs_all=self._is_replica)
        self._probe = _Probe(triton, self._patience)
        self._state = State.SERVING

    def fault(self) -> str | None:
        assert self._triton and self._probe
        self._scratch.check()
        of_stages = self._stages.fault() if self._stages else None
        return of_stages or self._triton.fault() or self._probe.fault

    def drain(self, deadline: float) -> None:
        """Waits for those who call Triton directly, then stops it."""
        assert self._triton and self._probe
        self._probe.stop()
        if self._is_replica and self.state is State.SERVING:
            self._state = State.DRAINING
            time.sleep(max(0, min(_NOTICE_SECONDS, deadline - awake())))
        with suppress(TritonError):
            while awake() < deadline and self._is_busy(self._triton, deadline):
                time.sleep(0.1)
        self._state = State.DOWN
        with suppress(TritonError):
            self._save_caches(self._triton, deadline)
        self._triton.stop()

    def kill(self) -> None:
        self._state = State.DOWN
        if self._probe:
            self._probe.stop()
        if self._triton:
            self._triton.kill()
        if self._stages:
            self._stages.kill()

    def _save_caches(self, triton: Triton, deadline: float) -> None:
        """A decoder also saves as it ends, but Triton waits only a few seconds for that."""
        offloading = (model for model in self._models if model.spec.decoder.kv_offloading_size)
        for rank in (rank for model in offloading for rank in model.ranks):
            if not triton.fault() and rank in triton.loaded_models():
                triton.save_cache(rank, timeout=max(deadline - time.monotonic(), 0.1))

    def _is_busy(self, triton: Triton, deadline: float) -> bool:
        if triton.fault():
            return False
        statuses = (
            triton.status(name, timeout=max(deadline - awake(), 0.1))
            for name in self._patience.keys() & triton.loaded_models()
        )
        return any(each.healthy and each.num_running + each.num_waiting for each in statuses)


class _Probe:
    """Asks each loaded decoder for its status, since Triton calls a dead one ready."""

    def __init__(self, triton: Triton, patience: dict[str, float]) -> None:
        self.fault: str | None = None
        self.statuses: dict[str, Status] = {}
        self._answered_at = awake()
        self._triton = triton
        self._patience = patience
        self._stopped = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    @property
    def is_answered(self) -> bool:
        return awake() - self._answered_at < _SILENT_SECONDS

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
        self.statuses = {
            name: self._triton.status(name, timeout=self._patience[name])
            for name in self._patience.keys() & loaded
        }
        for name, status in self.statuses.items():
            if not status.healthy:
                return f"has a stuck or failed engine in {name}"
        # Lacking a model does not call for a restart, but a replica must serve them all.
        if self.statuses.keys() == self._patience.keys():
            self._answered_at = awake()
        return None
