"""Triton with its decoders, as something that can be started, watched and drained."""

import logging
import threading
import time
from contextlib import suppress
from enum import Enum, auto

from despina.clock import awake
from despina.convert.templates import write_manager
from despina.errors import quoted
from despina.protocol.catalogue import MANAGER
from despina.protocol.replies import Status
from despina.supervisor.deployment import Deployment, report_broken
from despina.supervisor.manager.manager import ModelManager
from despina.supervisor.manager.neighbours import load_neighbours
from despina.supervisor.manager.service import CALL_SOCKET, LOAD_SOCKET
from despina.supervisor.scratch import ScratchFolder
from despina.supervisor.stages import Stages
from despina.supervisor.triton import Triton, TritonError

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
        deployment: Deployment,
        manager: ModelManager,
        stages: Stages | None = None,
    ) -> None:
        """`stages` are started and restarted with the decoder, which waits for them as it loads."""
        self._stages = stages
        self._scratch = scratch
        #: The same after a restart, so that a gateway finds it again.
        self.grpc_socket = scratch.path / "grpc"
        self._deployment = deployment
        self._manager = manager
        self._is_replica = bool(deployment.scaling.health_port)
        self._state = State.DOWN
        self._triton: Triton | None = None
        self._probe: _Probe | None = None
        write_manager(manager.catalogue.repository / MANAGER, scratch.path / CALL_SOCKET)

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
        manager, catalogue = self._manager, self._manager.catalogue
        first = manager.first_models()
        # Loaded side by side, and before the ports open, so that no caller finds them missing.
        names = [name for model in first if model.linked for name in model.linked.triton_names]
        self._scratch.check()
        if self._stages:
            self._stages.start()
        self._triton = triton = Triton(
            catalogue.repository,
            self._deployment.triton,
            preload=[MANAGER, *names],
            load_socket=self._scratch.path / LOAD_SOCKET,
            grpc_socket=self.grpc_socket,
        )
        triton.load(MANAGER)
        manager.attach(triton, first)
        problems = {m.id: m.problem for m in first if m.problem and m in catalogue.named}
        for model in catalogue.named:
            if model.is_pinned and model.linked and model not in first:
                log.warning("%s does not fit in memory beside the others.", quoted(model.id))
                problems |= {model.id: "It does not fit."} if self._is_replica else {}
        num_usable = sum(bool(model.linked) for model in catalogue.named)
        report_broken(problems, num_usable, needs_all=self._is_replica)
        load_neighbours(triton, self._deployment.neighbours, catalogue)
        manager.is_starting = False
        self._probe = _Probe(triton, manager)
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
        self._manager.detach()
        self._triton.stop()

    def kill(self) -> None:
        self._state = State.DOWN
        self._manager.detach()
        if self._probe:
            self._probe.stop()
        if self._triton:
            self._triton.kill()
        if self._stages:
            self._stages.kill()

    def _save_caches(self, triton: Triton, deadline: float) -> None:
        """A decoder also saves as it ends, but Triton waits only a few seconds for that."""
        for rank in (rank for m in self._manager.loaded if m.offloads_kv for rank in m.ranks):
            if not triton.fault():
                triton.save_cache(rank, timeout=max(deadline - time.monotonic(), 0.1))

    def _is_busy(self, triton: Triton, deadline: float) -> bool:
        if triton.fault():
            return False
        statuses = (
            triton.status(name, timeout=max(deadline - awake(), 0.1))
            for model in self._manager.loaded
            for name in model.ranks
        )
        return any(each.healthy and each.num_running + each.num_waiting for each in statuses)


class _Probe:
    """Asks each loaded decoder for its status, since Triton calls a dead one ready."""

    def __init__(self, triton: Triton, manager: ModelManager) -> None:
        self.fault: str | None = None
        self.statuses: dict[str, Status] = {}
        self._answered_at = awake()
        self._triton = triton
        self._manager = manager
        self._ready: set[str] | None = None
        self._stopped = threading.Event()
        for work in (self._watch, self._tend):
            threading.Thread(target=work, daemon=True).start()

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

    def _tend(self) -> None:
        """On a thread of its own, since an unload takes time."""
        self._manager.catalogue.scan()
        while not self.fault and not self._stopped.wait(_SECONDS_BETWEEN_PROBES):
            if self._ready is not None:
                self._manager.tend(self._ready, self.statuses)

    def _find_stuck(self) -> str | None:
        patience = {
            rank: max(model.spec.decoder.stall_timeout, _LEAST_PATIENCE_SECONDS)
            for model in self._manager.catalogue
            for rank in model.ranks
        }
        if not self._manager.loader.loading:  # A load may hold the thread that would answer.
            self._ready = set(self._triton.loaded_models(timeout=max(patience.values())))
        ranks = {rank for model in self._manager.loaded for rank in model.ranks}
        self.statuses = {
            name: self._triton.status(name, timeout=patience[name])
            for name in patience.keys() & ranks & (self._ready or set())
        }
        for name, status in self.statuses.items():
            if not status.healthy:
                return f"has a stuck or failed engine in {name}"
        # Lacking a model does not call for a restart, but a replica must serve them all.
        if self.statuses.keys() == patience.keys():
            self._answered_at = awake()
        return None
