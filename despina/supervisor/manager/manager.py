"""Decides which of the catalogue's models are loaded, one change at a time."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

from despina.clock import awake
from despina.errors import ErrorCode, RequestError, SetupError, in_units, quoted
from despina.machine import PROGRAMS_BYTES, available_memory
from despina.protocol.catalogue import MANAGER, TRUSTED_SECONDS, EngineReport, Ensure, in_flight
from despina.protocol.replies import Status
from despina.protocol.tensors import encoder_name
from despina.supervisor.manager.budget import PROCESS_BYTES, Footprint, MemoryBudget
from despina.supervisor.manager.catalogue import Catalogue, ManagedModel
from despina.supervisor.manager.loader import Loader, note_use
from despina.supervisor.manager.rollback import saved_models
from despina.supervisor.triton import Triton, TritonError

#: A caller who has not asked again after this long has left the line.
_PLACE_SECONDS = 2.0
_ROOM_SECONDS = 120.0
#: Less than a gateway waits for the answer.
_REPORT_SECONDS = 3.0
#: How long a call waits for another's change, before its caller may think again.
_TURN_SECONDS = 1.0
_POLL_SECONDS = 0.05
#: A conversion is given room ahead of its growth.
_CONVERSION_HEADROOM = 1.25

log = logging.getLogger(__name__)


class _Wait(NamedTuple):
    since: float
    until: float


class ModelManager:
    """Threads may share it."""

    def __init__(self, catalogue: Catalogue, unload_after: float) -> None:
        self.catalogue = catalogue
        self.loader = Loader(catalogue, unload_after)
        self.is_starting = True
        self._turn = threading.RLock()
        #: The models that wait for their turn or for room.
        self._line: dict[ManagedModel, _Wait] = {}

    @property
    def loaded(self) -> list[ManagedModel]:
        return self.loader.loaded

    def reports(self) -> list[EngineReport]:
        """Of every model that this Triton has had loaded, unless it has left the catalogue."""
        owners: dict[str, tuple[str, int | None]] = {}
        for model in self.catalogue:
            owners[encoder_name(model.id)] = model.id, None
            owners |= {name: (model.id, rank) for rank, name in enumerate(model.ranks)}
        triton = self.loader.running
        return [
            EngineReport(**dict(report), model_id=owner[0], rank=owner[1])
            for report in (triton.reports(_REPORT_SECONDS) if triton else [])
            if (owner := owners.get(report.name))
        ]

    def first_models(self) -> list[ManagedModel]:
        """The pinned models that fit together. The first is tried even if it must be paged."""
        chosen: list[ManagedModel] = []
        for model in (*self.catalogue.named, *self.catalogue):
            if model.is_pinned and model.linked and model not in chosen:
                footprints = [each.footprint for each in (*chosen, model)]
                if not chosen or self.catalogue.budget.fits(footprints):
                    chosen.append(model)
        return chosen

    def attach(self, triton: Triton, models: list[ManagedModel]) -> None:
        """To a new Triton that has tried to load these models."""
        with self._turn:
            self.loader.running = triton
            for model in self.catalogue:
                model.forgive()
            for model in models:
                with suppress(SetupError):
                    self.loader.load(model, is_preloaded=True)
            self.loader.share_kv()
            for model in self.loaded:
                self.loader.announce(model)

    def detach(self) -> None:
        """From a Triton that is ending. A change that is under way then fails by itself."""
        self.loader.running, self.is_starting = None, True
        for model in self.loaded:
            self.loader.forget(model)

    def ensure(self, call: Ensure) -> ManagedModel:
        """Loads the model. Only an operator's call waits for its turn and for room."""
        model = self.catalogue.find(call.model)
        try:
            if call.is_operator:
                self._pin(model, call)
            elif call.was_missing or not model.residence:
                self._try_to_load(model, call)
        except SetupError as error:
            raise _broken(model, str(error)) from error
        if (residence := model.residence) and not residence.is_making_room:
            residence.granted_at = time.monotonic()
            if call.keep_alive is not None and not model.is_pinned:
                residence.keep_alive = None if call.keep_alive < 0 else call.keep_alive
        return model

    def unload(self, model: ManagedModel, when_idle: bool = False) -> None:
        with self._turn:
            self.loader.follow_triton()
            residence = self.loader.look_at(model)
            if residence and residence.is_busy:
                if not when_idle:
                    raise in_flight(model.id)
                residence.keep_alive = 0
            elif residence:
                self.loader.unload(model)
                self.loader.share_kv()
            model.is_pinned = False

    def tend(self, ready: set[str], statuses: Mapping[str, Status]) -> None:
        """Given what Triton had a moment ago: follows it, and unloads what has been idle."""
        if not self._turn.acquire(blocking=False):
            return
        try:
            for model in self.loaded:
                note_use(model, [statuses[rank] for rank in model.ranks if rank in statuses])
            differ = (ready.issuperset(m.ranks) != bool(m.residence) for m in self.catalogue)
            if MANAGER not in ready or any(differ):
                self.loader.follow_triton()
            if not self._arrivals():
                self._make_way([])
            for model in filter(_has_expired, self.loaded):
                if self.loader.look_at(model) and _has_expired(model) and _is_idle(model):
                    self.loader.unload(model)
            self.loader.share_kv()
        except (SetupError, RequestError, TritonError) as error:
            log.debug("The models could not be tended: %s", error)
        finally:
            self._turn.release()

    @contextmanager
    def converting(self) -> Iterator[Callable[[int], None]]:
        """Yields what makes room for a conversion, given the bytes that it has come to."""
        reserved = 0

        def reserve(num_bytes: int) -> None:
            nonlocal reserved
            budget = self.catalogue.budget
            total, reserved = budget.converting_bytes + num_bytes - reserved, num_bytes
            self.catalogue.budget = replace(budget, converting_bytes=total)

        def make_room(num_bytes: int) -> None:
            if num_bytes > reserved:
                with self._turn:
                    reserve(int(num_bytes * _CONVERSION_HEADROOM))
                    if not self._evict_idle([]):
                        raise SetupError(
                            f"The conversion needs {in_units(reserved)} of memory or more, which "
                            "--max-model-memory does not leave beside the busy models. Try again "
                            "when they are idle, or use despina pull."
                        )
                    self.loader.share_kv()

        try:
            yield make_room
        finally:
            with self._turn:
                reserve(0)

    def _pin(self, model: ManagedModel, call: Ensure) -> None:
        """Takes in the model's files as they are now, and keeps it loaded."""
        with ExitStack() as undoing:
            with self._turn:
                self.loader.follow_triton()
                model.forgive()
                if not model.stored:  # Any load renews a stored one.
                    undoing.enter_context(self._going_back_on_failure(model))
                    self.catalogue.link(model)
                if model.residence:
                    self._roll_out(model)
            while not (residence := model.residence):
                time.sleep(_POLL_SECONDS)
                self._try_to_load(model, call)
        model.is_pinned, residence.keep_alive = True, None

    @contextmanager
    def _going_back_on_failure(self, model: ManagedModel) -> Iterator[None]:
        """Or the next load, after an eviction or a restart of Triton, would meet the new files."""
        if (old := model.linked) is None or model.problem:
            yield
            return
        with saved_models(self.catalogue.repository, old.triton_names) as restore:
            try:
                yield
            except SetupError:
                with self._turn, suppress(SetupError):
                    if (failed := model.linked) and failed is not old:
                        restore()
                        model.linked, model.problem = old, None
                        model.forgive()
                        self.loader.roll_back(model, failed)
                raise

    def _try_to_load(self, model: ManagedModel, call: Ensure) -> None:
        if not self._turn.acquire(timeout=_TURN_SECONDS):
            self._keep_place(model)
            return
        try:
            self.loader.follow_triton()
            if not model.residence:
                with self.catalogue.renewed(model):
                    self._bring_in(model, call)
        finally:
            self._turn.release()

    def _bring_in(self, model: ManagedModel, call: Ensure) -> None:
        shortage = model.linked and self.catalogue.budget.shortage(model.footprint)
        if not model.linked or shortage or not model.may_be_tried:
            raise SetupError(shortage or model.problem)
        budget = self.catalogue.budget
        limits = filter(None, (budget.max_loaded, call.max_loaded))
        if not budget.fits([model.footprint]):
            message = f"A pull has the memory that {quoted(model.id)} needs. Try again shortly."
            raise RequestError(ErrorCode.UNAVAILABLE, message)
        if self._make_room(model, replace(budget, max_loaded=min(limits, default=None))):
            self.loader.share_kv(model)
            try:
                self.loader.load(model)
            except SetupError as error:
                log.error("%s", _broken(model, str(error)).message)
                raise
            finally:
                self.loader.share_kv()
            log.info("The model %s is loaded.", quoted(model.id))
            self.loader.announce(model)

    def _make_room(self, newcomer: ManagedModel, budget: MemoryBudget) -> bool:
        """Evicts idle models. Where that is not enough, busy ones get no more requests."""
        since = self._keep_place(newcomer)
        loaded = [model for model in self.loaded if self.loader.look_at(model)]
        self._keep_place(newcomer, since)  # A silent model takes long to look at.
        loaded.sort(key=lambda model: (not _is_idle(model), _used_at(model)))
        victims = _victims(newcomer, loaded, budget)
        # Other programs may leave less than the limit. That is worth an idle model, but no wait.
        held = PROGRAMS_BYTES + PROCESS_BYTES * sum(m.footprint.num_processes for m in loaded)
        more = _victims(newcomer, loaded, budget, available_memory() + held)
        if victims and any(arrival < since for arrival in self._arrivals()):
            return False
        if not all(map(_is_idle, victims)):
            self._make_way(victims)
            if awake() - since < _ROOM_SECONDS:
                return False
            del self._line[newcomer]
            raise RequestError(
                ErrorCode.UNAVAILABLE,
                "The loaded models' requests have not finished, so there is no room for "
                f"{quoted(newcomer.id)}. Try again shortly.",
            )
        if victims := more if all(map(_is_idle, more)) else victims:
            self._make_way(victims)  # Or one could get busy while another is unloaded.
        for victim in victims:
            self.loader.unload(victim)
        del self._line[newcomer]
        return True

    def _make_way(self, victims: list[ManagedModel]) -> None:
        for model in self.loaded:
            if residence := model.residence:
                residence.is_making_room = model in victims

    def _keep_place(self, model: ManagedModel, since: float | None = None) -> float:
        """Returns when it joined the line."""
        now, wait = awake(), self._line.get(model)
        if since is None:
            since = wait.since if wait and wait.until > now else now
        self._line[model] = _Wait(since, now + _PLACE_SECONDS)
        return since

    def _arrivals(self) -> list[float]:
        """Of the models that are still in line."""
        line = self._line.copy().items()
        return [wait.since for model, wait in line if wait.until > awake() and not model.residence]

    def _roll_out(self, model: ManagedModel) -> None:
        assert model.linked and model.residence
        old, new = model.residence.linked, model.linked
        if (old.versions, old.profile.digest) != (new.versions, new.profile.digest):
            keeps_old = set(old.versions) < set(new.versions)
            both = [new.footprint] if keeps_old else [old.footprint, new.footprint]
            if not self._evict_idle(both, spared=model):
                raise SetupError(
                    "Its new version does not fit in memory beside the old one, which serves on. "
                    "Unload the model, and load it again."
                )
        self.loader.roll_out(model)

    def _evict_idle(self, wanted: list[Footprint], spared: ManagedModel | None = None) -> bool:
        """False if that would not make the room. KV is left out, since pools fill only slowly."""
        budget = replace(self.catalogue.budget, max_loaded=None)
        others = [each for each in self.loaded if each is not spared and self.loader.look_at(each)]
        idle = sorted(filter(_is_idle, others), key=_used_at)
        for num_victims in range(len(idle) + 1):
            kept = [other.footprint for other in others if other not in idle[:num_victims]]
            if budget.fits([each.without_kv for each in (*wanted, *kept)]):
                for victim in idle[:num_victims]:
                    self.loader.unload(victim)
                return True
        return False


def _victims(
    newcomer: ManagedModel,
    loaded: list[ManagedModel],
    budget: MemoryBudget,
    room: int | None = None,
) -> list[ManagedModel]:
    """Those that do not fit beside the newcomer and the ones after them in the list."""
    kept = [newcomer.footprint]
    victims = []
    for model in reversed(loaded):
        if budget.fits([*kept, model.footprint], room):
            kept.append(model.footprint)
        else:
            victims.append(model)
    return victims


def _is_idle(model: ManagedModel) -> bool:
    """A gateway that was just told that it is ready may have a request on the way."""
    if not (residence := model.residence):
        return True
    is_awaited = residence.worked_at < residence.granted_at > time.monotonic() - TRUSTED_SECONDS
    return not (residence.is_busy or is_awaited)


def _has_expired(model: ManagedModel) -> bool:
    seconds = model.residence.seconds_left if model.residence else None
    return seconds is not None and seconds <= 0


def _used_at(model: ManagedModel) -> float:
    """All busy models are in use now, so they go by their latest request."""
    if not (residence := model.residence):
        return 0.0
    return residence.granted_at if residence.is_busy else residence.used_at


def _broken(model: ManagedModel, problem: str) -> RequestError:
    return RequestError(
        ErrorCode.UNAVAILABLE, f"The model {quoted(model.id)} cannot be loaded. {problem}"
    )
