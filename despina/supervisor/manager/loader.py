"""Puts a model into Triton, and takes it out. Which one, and when, is the manager's choice."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from itertools import product

from despina.errors import ErrorCode, RequestError, SetupError, quoted
from despina.protocol.catalogue import MANAGER
from despina.protocol.replies import Description, Status
from despina.supervisor.greeting import summary
from despina.supervisor.manager.catalogue import Catalogue, ManagedModel, Residence, hold_files
from despina.supervisor.manager.preparation import LinkedModel
from despina.supervisor.triton import Triton, TritonError

_STATUS_SECONDS = 1.0
_SAVE_SECONDS = 120.0

log = logging.getLogger(__name__)


class Loader:
    """For one thread at a time. Without a running Triton, every change is refused."""

    def __init__(self, catalogue: Catalogue, unload_after: float) -> None:
        self.running: Triton | None = None
        #: The names that Triton is being told to load.
        self.loading: list[str] = []
        self._catalogue = catalogue
        self._unload_after = unload_after

    @property
    def loaded(self) -> list[ManagedModel]:
        return [model for model in self._catalogue if model.residence]

    @property
    def _triton(self) -> Triton:
        if triton := self.running:
            return triton
        raise RequestError(ErrorCode.UNAVAILABLE, "The models are loading. Try again shortly.")

    def load(self, model: ManagedModel, is_preloaded: bool = False) -> None:
        """A failure is noted, and leaves nothing of the model in Triton."""
        assert model.linked
        triton = self._triton
        try:
            with self._loading(model.linked), hold_files(model.linked) as holds:
                if is_preloaded:
                    for name in model.linked.triton_names:
                        triton.load(name)
                else:
                    triton.load_anew([*model.ranks, *model.linked.companions])  # The slowest first.
                description, *_ = map(triton.load_decoder, model.ranks)
                num_decoders = model.linked.footprint.num_processes
                kv_bytes = getattr(description, "kv_cache_bytes", 0) * num_decoders
                model.is_pinned |= model.spec.eager
                stays = model.is_pinned or self._unload_after < 0
                keep_alive = None if stays else self._unload_after
                model.residence = Residence(
                    model.linked, description, holds.pop_all(), kv_bytes, keep_alive
                )
        except SetupError as error:
            model.note_failure(error)
            with suppress(SetupError, RequestError):
                self._take_out(model.linked)
            raise
        model.problem, model.num_failures = None, 0

    def roll_out(self, model: ManagedModel) -> None:
        """Triton loads the new versions beside the old. If one fails, the old ones stay."""
        assert model.linked and model.residence
        residence, triton = model.residence, self._triton
        old, new = residence.linked, model.linked
        with self._loading(new), hold_files(new) as holds:
            triton.load_anew(new.companions)
            triton.load_anew(new.ranks)
            residence.description, *_ = map(triton.load_decoder, new.ranks)
            with residence.holds:
                residence.linked, residence.holds = new, holds.pop_all()
        residence.kv_bytes = 0  # A new version has its whole pool, until it is told its share.
        self.share_kv()
        self._unload_companions(old.companions)
        log.info("The model %s serves version %s.", quoted(model.id), ", ".join(new.versions))

    def roll_back(self, model: ManagedModel, failed: LinkedModel) -> None:
        """Some of a failed version's Triton models may have loaded, and replaced the old ones."""
        if model.residence:
            self.roll_out(model)
        self._unload_companions(failed.companions)

    def unload(self, model: ManagedModel) -> None:
        residence, model.residence = model.residence, None
        if not residence:  # Triton has ended.
            return
        with residence.holds:
            if model.offloads_kv:
                for rank in model.ranks:  # Triton would wait only a few seconds for this.
                    with suppress(TritonError):
                        self._triton.save_cache(rank, timeout=_SAVE_SECONDS)
            self._take_out(residence.linked)
        log.info("The model %s is unloaded.", quoted(model.id))

    def _take_out(self, linked: LinkedModel) -> None:
        self._triton.unload(linked.ranks)
        self._unload_companions(linked.companions)

    def _unload_companions(self, names: list[str]) -> None:
        """Those that no loaded model needs."""
        needed = {name for m in self.loaded if m.linked for name in m.linked.companions}
        self._triton.unload([name for name in names if name not in needed])

    def forget(self, model: ManagedModel) -> None:
        residence, model.residence = model.residence, None
        if residence:
            residence.holds.close()

    def follow_triton(self) -> None:
        """Catches up with loads and unloads that went to Triton and not through us."""
        try:
            ready = set(self._triton.loaded_models())
        except TritonError as error:
            raise RequestError(ErrorCode.UNAVAILABLE, f"Triton gave {error}.") from error
        if MANAGER not in ready:  # No gateway could ask for anything.
            self._triton.load(MANAGER)
        for model in self._catalogue:
            if not ready.issuperset(model.ranks):
                self.forget(model)
            elif model.linked and not model.residence:
                with suppress(SetupError):
                    self.load(model, is_preloaded=True)

    def look_at(self, model: ManagedModel) -> Residence | None:
        """Brings its use up to this moment. One that does not answer counts as busy."""
        if residence := model.residence:
            try:
                statuses = [self._triton.status(rank, _STATUS_SECONDS) for rank in model.ranks]
                note_use(model, statuses)
            except TritonError:
                residence.is_busy = True
        return residence

    def share_kv(self, *newcomers: ManagedModel) -> None:
        models = [model for model in self.loaded if model.footprint.most_kv_bytes]
        others = [model for model in (*self.loaded, *newcomers) if model not in models]
        shares = self._catalogue.budget.kv_shares([m.footprint for m in (*models, *others)])
        for model, share in zip(models, shares, strict=False):
            if (residence := model.residence) and residence.kv_bytes != share:
                decoders = list(product(model.ranks, residence.linked.versions))
                with suppress(TritonError):
                    for rank, version in decoders:
                        self._triton.set_kv_budget(rank, version, share // len(decoders))
                    residence.kv_bytes = share

    def announce(self, model: ManagedModel) -> None:
        if (residence := model.residence) and isinstance(residence.description, Description):
            kv_bytes = residence.kv_bytes // residence.linked.footprint.num_processes
            now = residence.description.model_copy(update={"kv_cache_bytes": kv_bytes})
            log.info("%s", summary(model.spec, now, len(model.ranks)))

    @contextmanager
    def _loading(self, linked: LinkedModel) -> Iterator[None]:
        self.loading = linked.triton_names
        try:
            yield
        finally:
            self.loading = []


def note_use(model: ManagedModel, statuses: list[Status]) -> None:
    if not (statuses and (residence := model.residence)):
        return
    idle_seconds = min(each.idle_seconds for each in statuses)
    residence.is_busy = any(each.num_running + each.num_waiting for each in statuses)
    residence.worked_at = max(residence.worked_at, time.monotonic() - idle_seconds)
    if residence.is_busy or any(each.totals.prompt_tokens for each in statuses):
        model.last_request_at = datetime.now(UTC) - timedelta(seconds=idle_seconds)
