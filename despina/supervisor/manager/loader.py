"""Puts a model into Triton, and takes it out. Which one, and when, is the manager's choice."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from itertools import product

from despina.errors import ErrorCode, RequestError, SetupError, quoted
from despina.protocol.replies import Description, Status
from despina.supervisor.greeting import summary
from despina.supervisor.manager.catalogue import Catalogue, ManagedModel, Residence, hold_files
from despina.supervisor.triton import Triton, TritonError

_STATUS_SECONDS = 1.0
_SAVE_SECONDS = 120.0
# Each try of a broken model starts processes in Triton, and may evict a good model.
_FIRST_RETRY_SECONDS = 5
_LONGEST_RETRY_SECONDS = 300

log = logging.getLogger(__name__)


class Loader:
    """For one thread at a time. Without a running Triton, every change is refused."""

    def __init__(self, catalogue: Catalogue, unload_after: float) -> None:
        self.running: Triton | None = None
        #: The model that Triton is being told to load or unload.
        self.changing: ManagedModel | None = None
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

    def roll_out(self, model: ManagedModel) -> None:
        """Triton loads the new versions beside the old. If one fails, the old ones stay."""
        assert model.linked and model.residence
        residence, triton = model.residence, self._triton
        old, new = residence.linked, model.linked
        with self._change(model), hold_files(new) as holds:
            triton.load_anew(new.companions)
            triton.load_anew(new.ranks)
            residence.description, *_ = map(triton.load_decoder, new.ranks)
            with residence.holds:
                residence.linked, residence.holds = new, holds.pop_all()
        residence.kv_bytes = 0  # A new version has its whole pool, until it is told its share.
        self.share_kv()
        self._unload_companions(old.companions)
        log.info("The model %s serves version %s.", quoted(model.id), ", ".join(new.versions))

    def unload(self, model: ManagedModel) -> None:
        if model.offloads_kv:
            for rank in model.ranks:  # Triton would wait only a few seconds for this.
                with suppress(TritonError):
                    self._triton.save_cache(rank, timeout=_SAVE_SECONDS)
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
                note_use(
                    model, [self._triton.status(rank, _STATUS_SECONDS) for rank in model.ranks]
                )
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
    def _change(self, model: ManagedModel) -> Iterator[None]:
        self.changing = model
        try:
            yield
        finally:
            self.changing = None


def note_use(model: ManagedModel, statuses: list[Status]) -> None:
    if not (statuses and (residence := model.residence)):
        return
    idle_seconds = min(each.idle_seconds for each in statuses)
    residence.is_busy = any(each.num_running + each.num_waiting for each in statuses)
    residence.worked_at = max(residence.worked_at, time.monotonic() - idle_seconds)
    blocks = ((s.num_used_blocks + s.num_cached_blocks) * s.block_bytes for s in statuses)
    residence.cached_bytes = sum(blocks)
    if residence.is_busy or any(each.totals.prompt_tokens for each in statuses):
        model.last_request_at = datetime.now(UTC) - timedelta(seconds=idle_seconds)
