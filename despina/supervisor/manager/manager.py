"""Loads and unloads the catalogue's models, one change at a time."""

import logging
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import product
from typing import NamedTuple

from despina.clock import awake
from despina.errors import ErrorCode, RequestError, SetupError, quoted
from despina.machine import PROGRAMS_BYTES, available_memory
from despina.protocol.catalogue import TRUSTED_SECONDS, EngineReport, Ensure, in_flight
from despina.protocol.replies import Description, Status
from despina.protocol.tensors import encoder_name
from despina.supervisor.greeting import summary
from despina.supervisor.manager.budget import PROCESS_BYTES, Footprint, MemoryBudget
from despina.supervisor.manager.catalogue import Catalogue, ManagedModel, Residence, hold_files
from despina.supervisor.triton import Triton, TritonError

#: A caller who has not asked again after this long has left the line.
_PLACE_SECONDS = 2.0
_ROOM_SECONDS = 120.0
#: Less than a gateway waits for the answer.
_REPORT_SECONDS = 3.0
#: How long a call waits for another's change, before its caller may think again.
_TURN_SECONDS = 1.0
# Each try of a broken model starts processes in Triton, and may evict a good model.
_FIRST_RETRY_SECONDS = 5
_LONGEST_RETRY_SECONDS = 300

log = logging.getLogger(__name__)


class _Wait(NamedTuple):
    since: float
    until: float


class ModelManager:
    """Threads may share it. Without a running Triton, every change is refused."""

    def __init__(self, catalogue: Catalogue, unload_after: float) -> None:
        self.catalogue = catalogue
        #: The model that Triton is being told to load or unload.
        self.changing: ManagedModel | None = None
        self.is_starting = True
        self._unload_after = unload_after
        self._running: Triton | None = None
        self._turn = threading.RLock()
        #: The models that wait for room, in order of arrival.
        self._line: dict[ManagedModel, _Wait] = {}

    @property
    def loaded(self) -> list[ManagedModel]:
        return [model for model in self.catalogue if model.residence]

    def reports(self) -> list[EngineReport]:
        """Of every model that this Triton has had loaded, unless it has left the catalogue."""
        owners: dict[str, tuple[str, int | None]] = {}
        for model in self.catalogue:
            owners[encoder_name(model.id)] = model.id, None
            owners |= {name: (model.id, rank) for rank, name in enumerate(model.ranks)}
        triton = self._running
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
            self._running = triton
            for model in self.catalogue:
                model.num_failures, model.retry_at = 0, 0.0
            for model in models:
                with suppress(SetupError):
                    self._load(model, is_preloaded=True)
            self._share_kv()
            for model in self.loaded:
                self._announce(model)

    def detach(self) -> None:
        """From a Triton that is ending. A change that is under way then fails by itself."""
        self._running, self.is_starting = None, True
        for model in self.loaded:
            self._forget(model)

    def ensure(self, call: Ensure) -> ManagedModel:
        """Loads the model, unless it has to wait for its turn or for room."""
        model = self.catalogue.find(call.model)
        if call.was_missing or call.is_operator or not model.residence:
            if call.is_operator:
                self._turn.acquire()
            elif not self._turn.acquire(timeout=_TURN_SECONDS):
                self._keep_place(model)
                return model
            try:
                self._bring_in(model, call)
            except SetupError as error:
                raise _broken(model, str(error)) from error
            finally:
                self._turn.release()
        if (residence := model.residence) and not residence.is_making_room:
            residence.granted_at = time.monotonic()
            model.is_pinned |= call.is_operator
            if model.is_pinned:
                residence.keep_alive = None
            elif call.keep_alive is not None:
                residence.keep_alive = None if call.keep_alive < 0 else call.keep_alive
        return model

    def unload(self, model: ManagedModel, when_idle: bool = False) -> None:
        with self._turn:
            self._follow_triton()
            residence = self._look_at(model)
            if residence and residence.is_busy:
                if not when_idle:
                    raise in_flight(model.id)
                residence.keep_alive = 0
            elif residence:
                self._unload(model)
                self._share_kv()
            model.is_pinned = False

    def tend(self, ready: set[str], statuses: Mapping[str, Status]) -> None:
        """Given what Triton had a moment ago: follows it, and unloads what has been idle."""
        if not self._turn.acquire(blocking=False):
            return
        try:
            for model in self.loaded:
                _note(model, [statuses[rank] for rank in model.ranks if rank in statuses])
            if any(ready.issuperset(m.ranks) != bool(m.residence) for m in self.catalogue):
                self._follow_triton()
            if not self._waiting():
                self._make_way([])
            for model in filter(_has_expired, self.loaded):
                if self._look_at(model) and _has_expired(model) and _is_idle(model):
                    self._unload(model)
            self._share_kv()
        except (SetupError, RequestError, TritonError) as error:
            log.debug("The models could not be tended: %s", error)
        finally:
            self._turn.release()

    @property
    def _triton(self) -> Triton:
        if triton := self._running:
            return triton
        raise RequestError(ErrorCode.UNAVAILABLE, "The models are loading. Try again shortly.")

    def _bring_in(self, model: ManagedModel, call: Ensure) -> None:
        self._follow_triton()
        if call.is_operator:
            model.num_failures, model.retry_at = 0, 0.0
            self.catalogue.link(model)
        if model.residence:
            if call.is_operator:
                self._roll_out(model)
            return
        if model.stored:
            self.catalogue.renew(model)
        shortage = model.linked and self.catalogue.budget.shortage(model.footprint)
        if not model.linked or shortage or time.monotonic() < model.retry_at:
            raise SetupError(shortage or model.problem)
        budget = self.catalogue.budget
        limits = filter(None, (budget.max_loaded, call.max_loaded))
        if self._make_room(model, replace(budget, max_loaded=min(limits, default=None))):
            self._share_kv(model)
            try:
                self._load(model)
            except SetupError as error:
                log.error("%s", _broken(model, str(error)).message)
                raise
            finally:
                self._share_kv()
            log.info("The model %s is loaded.", quoted(model.id))
            self._announce(model)

    def _make_room(self, newcomer: ManagedModel, budget: MemoryBudget) -> bool:
        """Evicts idle models. Where that is not enough, busy ones get no more requests."""
        self._keep_place(newcomer)
        loaded = [model for model in self.loaded if self._look_at(model)]
        loaded.sort(key=lambda model: (not _is_idle(model), _used_at(model)))
        victims = _victims(newcomer, loaded, budget)
        # Other programs may leave less than the limit. That is worth an idle model, but no wait.
        held = sum(PROCESS_BYTES + m.residence.cached_bytes for m in loaded if m.residence)
        more = _victims(newcomer, loaded, budget, available_memory() + PROGRAMS_BYTES + held)
        if victims and self._waiting()[0] is not newcomer:
            return False
        if not all(map(_is_idle, victims)):
            self._make_way(victims)
            if awake() - self._line[newcomer].since < _ROOM_SECONDS:
                return False
            del self._line[newcomer]
            raise RequestError(
                ErrorCode.UNAVAILABLE,
                "The loaded models' requests have not finished, so there is no room for "
                f"{quoted(newcomer.id)}. Try again shortly.",
            )
        for victim in more if all(map(_is_idle, more)) else victims:
            self._unload(victim)
        del self._line[newcomer]
        if victims:
            self._make_way([])
        return True

    def _make_way(self, victims: list[ManagedModel]) -> None:
        for model in self.loaded:
            if residence := model.residence:
                residence.is_making_room = model in victims

    def _keep_place(self, model: ManagedModel) -> None:
        now = awake()
        since = self._line[model].since if model in self._waiting() else now
        self._line[model] = _Wait(since, now + _PLACE_SECONDS)

    def _waiting(self) -> list[ManagedModel]:
        line = {m: wait for m, wait in self._line.copy().items() if wait.until > awake()}
        return sorted((m for m in line if not m.residence), key=lambda model: line[model].since)

    def _load(self, model: ManagedModel, is_preloaded: bool = False) -> None:
        """A failure is noted, and leaves nothing of the model in Triton."""
        assert model.linked
        triton = self._triton
        try:
            with self._change(model), hold_files(model.linked) as holds:
                if is_preloaded:
                    for name in model.linked.triton_names:
                        triton.load(name)
                else:
                    triton.load_anew(model.linked.triton_names)
                description, *_ = map(triton.load_decoder, model.ranks)
                num_decoders = model.linked.footprint.num_processes
                kv_bytes = getattr(description, "kv_cache_bytes", 0) * num_decoders
                stays = model.is_pinned or self._unload_after < 0
                keep_alive = None if stays else self._unload_after
                model.residence = Residence(
                    model.linked, description, holds.pop_all(), kv_bytes, keep_alive
                )
        except SetupError as error:
            rest = min(_FIRST_RETRY_SECONDS * 2**model.num_failures, _LONGEST_RETRY_SECONDS)
            model.problem, model.retry_at = str(error), time.monotonic() + rest
            model.num_failures += 1
            with suppress(SetupError, RequestError):
                self._take_out(model)
            raise
        model.problem, model.num_failures = None, 0

    def _roll_out(self, model: ManagedModel) -> None:
        """Triton loads the new versions beside the old. If one fails, the old ones stay."""
        assert model.linked and model.residence
        residence, triton = model.residence, self._triton
        old, new = residence.linked, model.linked
        if (old.versions, old.profile.digest) != (new.versions, new.profile.digest):
            keeps_old = set(old.versions) < set(new.versions)
            both = [new.footprint] if keeps_old else [old.footprint, new.footprint]
            self._make_room_for_rollout(model, both)
        with self._change(model), hold_files(new) as holds:
            triton.load_anew(new.companions)
            triton.load_anew(new.ranks)
            residence.description, *_ = map(triton.load_decoder, new.ranks)
            with residence.holds:
                residence.linked, residence.holds = new, holds.pop_all()
        residence.kv_bytes = 0  # A new version has its whole pool, until it is told its share.
        self._share_kv()
        self._unload_companions(old.companions)
        log.info("The model %s serves version %s.", quoted(model.id), ", ".join(new.versions))

    def _make_room_for_rollout(self, model: ManagedModel, versions: list[Footprint]) -> None:
        """Evicts idle models. The KV is left out, since the old pool ends as the new one fills."""
        budget = replace(self.catalogue.budget, max_loaded=None)
        others = [other for other in self.loaded if other is not model and self._look_at(other)]
        idle = sorted(filter(_is_idle, others), key=_used_at)
        for num_victims in range(len(idle) + 1):
            kept = [other.footprint for other in others if other not in idle[:num_victims]]
            if budget.fits([each.without_kv for each in (*versions, *kept)]):
                for victim in idle[:num_victims]:
                    self._unload(victim)
                return
        raise SetupError(
            "Its new version does not fit in memory beside the old one, which serves on. Unload "
            "the model, and load it again."
        )

    def _unload(self, model: ManagedModel) -> None:
        if model.offloads_kv:
            for rank in model.ranks:  # Triton would wait only a few seconds for this.
                with suppress(TritonError):
                    self._triton.save_cache(rank, timeout=_ROOM_SECONDS)
        residence, model.residence = model.residence, None
        with residence.holds if residence else ExitStack():
            self._take_out(model)
        log.info("The model %s is unloaded.", quoted(model.id))

    def _take_out(self, model: ManagedModel) -> None:
        assert model.linked
        with self._change(model):
            self._triton.unload(model.ranks)
            self._unload_companions(model.linked.companions)

    def _unload_companions(self, names: list[str]) -> None:
        """Those that no loaded model needs."""
        needed = {name for m in self.loaded if m.linked for name in m.linked.companions}
        self._triton.unload([name for name in names if name not in needed])

    def _forget(self, model: ManagedModel) -> None:
        residence, model.residence = model.residence, None
        if residence:
            residence.holds.close()

    def _follow_triton(self) -> None:
        """Catches up with loads and unloads that went to Triton and not through us."""
        try:
            ready = set(self._triton.loaded_models())
        except TritonError as error:
            raise RequestError(ErrorCode.UNAVAILABLE, f"Triton gave {error}.") from error
        for model in self.catalogue:
            if not ready.issuperset(model.ranks):
                self._forget(model)
            elif model.linked and not model.residence:
                with suppress(SetupError):
                    self._load(model, is_preloaded=True)

    def _look_at(self, model: ManagedModel) -> Residence | None:
        """Brings its use up to this moment. One that does not answer counts as busy."""
        if residence := model.residence:
            try:
                _note(model, [self._triton.status(rank, _TURN_SECONDS) for rank in model.ranks])
            except TritonError:
                residence.is_busy = True
        return residence

    def _share_kv(self, *newcomers: ManagedModel) -> None:
        models = [model for model in self.loaded if model.footprint.most_kv_bytes]
        others = [model for model in (*self.loaded, *newcomers) if model not in models]
        shares = self.catalogue.budget.kv_shares([m.footprint for m in (*models, *others)])
        for model, share in zip(models, shares, strict=False):
            if (residence := model.residence) and residence.kv_bytes != share:
                decoders = list(product(model.ranks, residence.linked.versions))
                with suppress(TritonError):
                    for rank, version in decoders:
                        self._triton.set_kv_budget(rank, version, share // len(decoders))
                    residence.kv_bytes = share

    def _announce(self, model: ManagedModel) -> None:
        if (residence := model.residence) and isinstance(residence.description, Description):
            kv_bytes = residence.kv_bytes // residence.linked.footprint.num_processes
            now = residence.description.model_copy(update={"kv_cache_bytes": kv_bytes})
            log.info("%s", summary(model.spec, now, len(model.ranks)))

    @contextmanager
    def _change(self, model: ManagedModel) -> Iterator[None]:
        self.changing = model
        try:
            yield
        finally:
            self.changing = None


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


def _note(model: ManagedModel, statuses: list[Status]) -> None:
    if not (statuses and (residence := model.residence)):
        return
    idle_seconds = min(each.idle_seconds for each in statuses)
    residence.is_busy = any(each.num_running + each.num_waiting for each in statuses)
    residence.worked_at = max(residence.worked_at, time.monotonic() - idle_seconds)
    blocks = ((s.num_used_blocks + s.num_cached_blocks) * s.block_bytes for s in statuses)
    residence.cached_bytes = sum(blocks)
    if residence.is_busy or any(each.totals.prompt_tokens for each in statuses):
        model.last_request_at = datetime.now(UTC) - timedelta(seconds=idle_seconds)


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
    return model.residence.used_at if model.residence else 0.0


def _broken(model: ManagedModel, problem: str) -> RequestError:
    return RequestError(
        ErrorCode.UNAVAILABLE, f"The model {quoted(model.id)} cannot be loaded. {problem}"
    )
