"""The models that may be served: those that were named, and perhaps the stored ones."""

import logging
import shutil
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path

from despina.convert import store
from despina.errors import ErrorCode, RequestError, SetupError, quoted
from despina.formats.tasks import Task
from despina.protocol.catalogue import Abilities, AnyDescription, ModelCard
from despina.protocol.replies import Description
from despina.supervisor.apart import run_apart
from despina.supervisor.deployment import Deployment, ModelSpec
from despina.supervisor.manager.budget import Footprint, MemoryBudget
from despina.supervisor.manager.preparation import LinkedModel, examine, link
from despina.supervisor.manager.profile import Profile

# Each try of a broken model starts processes, and may evict a good model.
_FIRST_RETRY_SECONDS = 5
_LONGEST_RETRY_SECONDS = 300

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Residence:
    """One stay of a model in Triton. Times are `time.monotonic()`."""

    #: As it was loaded. The model's own `linked` is ahead of it if a rollout has failed.
    linked: LinkedModel
    description: AnyDescription
    #: Keeps its files from being removed.
    holds: ExitStack
    #: Of all its decoders.
    kv_bytes: int
    #: Idle seconds after which it is unloaded. None: it stays until its room is needed.
    keep_alive: float | None = None
    is_making_room: bool = False
    is_busy: bool = False
    #: A later pull waits for its place.
    is_replaced: bool = False
    #: When a gateway was last told that it is ready.
    granted_at: float = field(default_factory=time.monotonic)
    worked_at: float = 0.0

    @property
    def used_at(self) -> float:
        return max(self.granted_at, self.worked_at)

    @property
    def seconds_left(self) -> float | None:
        idle_seconds = 0 if self.is_busy else time.monotonic() - self.used_at
        keep_alive = 0 if self.is_replaced else self.keep_alive
        return None if keep_alive is None else keep_alive - idle_seconds


@dataclass(eq=False)
class ManagedModel:
    spec: ModelSpec
    stored: store.StoredModel | None = None
    #: None if it could not be converted.
    linked: LinkedModel | None = None
    residence: Residence | None = None
    #: It was asked for by the operator, so no idle time ends its stay.
    is_pinned: bool = False
    problem: str | None = None
    #: Loads that have failed in a row, and when the next may be tried.
    num_failures: int = 0
    retry_at: float = 0.0
    last_request_at: datetime | None = None

    @property
    def id(self) -> str:
        return self.spec.id

    @property
    def ranks(self) -> list[str]:
        return self.linked.ranks if self.linked else [self.spec.triton_name]

    @property
    def abilities(self) -> Abilities:
        known = self.linked.profile.abilities if self.linked else Abilities()
        if not (residence := self.residence):
            return known
        return known.model_copy(
            update=Abilities.of(residence.description).model_dump(exclude_unset=True)
        )

    @property
    def offloads_kv(self) -> bool:
        return bool(self.linked and self.linked.shares[0].kv_offloading_size)

    @property
    def footprint(self) -> Footprint:
        assert self.linked
        residence = self.residence
        footprint = (residence.linked if residence else self.linked).footprint
        if not (residence and isinstance(residence.description, Description)):
            return footprint
        # A small model's pool is no larger than its sequences could ever fill.
        most = residence.description.kv_cache_bytes * footprint.num_processes
        least = min(footprint.least_kv_bytes, most)
        return footprint._replace(least_kv_bytes=least, most_kv_bytes=most)

    @property
    def may_be_tried(self) -> bool:
        return time.monotonic() >= self.retry_at

    def note_failure(self, error: SetupError) -> None:
        rest = min(_FIRST_RETRY_SECONDS * 2**self.num_failures, _LONGEST_RETRY_SECONDS)
        self.problem, self.retry_at = str(error), time.monotonic() + rest
        self.num_failures += 1

    def forgive(self) -> None:
        self.num_failures, self.retry_at = 0, 0.0

    def card(self, aliases: list[str]) -> ModelCard:
        card = ModelCard(
            id=self.id,
            aliases=aliases,
            ranks=self.ranks,
            abilities=self.abilities,
            problem=self.problem,
            last_request_at=self.last_request_at,
        )
        if self.linked:
            profile = self.linked.profile
            card.disk_bytes = profile.disk_bytes
            origin = self.stored or profile
            card.digest, card.modified_at = origin.digest, origin.modified_at
        if residence := self.residence:
            card.description, card.is_making_room = residence.description, residence.is_making_room
            card.memory_bytes = self.footprint.weights_bytes + residence.kv_bytes
            if (seconds := residence.seconds_left) is not None:
                card.expires_at = datetime.now(UTC) + timedelta(seconds=seconds)
        return card


class Catalogue:
    def __init__(self, deployment: Deployment, repository: Path) -> None:
        """Converts the named models. Leave it by `close`."""
        self.repository = repository
        self.budget = MemoryBudget.of(deployment)
        self._deployment = deployment
        self._lock = threading.RLock()
        self._holds: dict[ManagedModel, ExitStack] = {}
        self._passed_over: set[str] = set()
        self._loading: ManagedModel | None = None
        self.named = [ManagedModel(spec, is_pinned=spec.eager) for spec in deployment.models]
        self._stored: list[ManagedModel] = []
        self._named_budget = self._divided() if len(self.named) > 1 else self.budget
        for model in self.named:
            if not model.problem:
                with suppress(SetupError):
                    self.link(model)

    def __iter__(self) -> Iterator[ManagedModel]:
        """The default comes first: the first that can be served and writes text, if any does."""
        default = min(self.named, key=lambda m: (not m.linked, m.abilities.task != Task.GENERATE))
        return iter(dict.fromkeys([default, *self.named, *self._stored]))

    def close(self) -> None:
        for holds in self._holds.values():
            holds.close()

    def find(self, model_id: str) -> ManagedModel:
        if model := next((model for model in self if model.id == model_id), None):
            return model
        message = f"The model {quoted(model_id)} does not exist."
        raise RequestError(ErrorCode.MODEL_NOT_FOUND, message, "model")

    def card(self, model: ManagedModel) -> ModelCard:
        """It also has the names that its user knows it by, unless another model claims them."""
        known_as = model.linked.aliases if model.linked else ()
        claims = Counter(name for each in self for name in _names(each)) if known_as else {}
        return model.card([*model.spec.aliases, *(name for name in known_as if claims[name] == 1)])

    def link(self, model: ManagedModel) -> None:
        """Brings Triton's repository in line with the model's files. A failure is also noted."""
        budget = self.budget if model.stored else self._named_budget
        arguments = model.spec, self.repository, self._deployment.scaling, budget
        try:
            if model.linked and self._deployment.scaling.pipeline_parallel_size > 1:
                self._require_unchanged(model, model.linked)
                return
            model.linked = run_apart(lambda _: link(*arguments), _title(model))
            if not model.stored:
                with self._holds.get(model, ExitStack()):
                    self._holds[model] = hold_files(model.linked)
        except SetupError as error:
            model.problem = model.problem if model.linked else str(error)
            raise
        model.problem = None if model.is_pinned else budget.shortage(model.linked.footprint)

    def scan(self) -> None:
        """Catches up with pulls and removals. A loaded model keeps its files, until it is idle."""
        if not self._deployment.serves_stored:
            return
        with self._lock:
            present = {each.name: each for each in store.stored_models()}
            for model in [model for model in self._stored if model.id not in present]:
                if not (model.residence or model is self._loading):
                    self._drop(model)
            known = {model.id: model for model in self._stored}
            for name, stored in present.items():
                spec = self.named[0].spec.for_stored(name, stored.path)
                model = known.get(name) or ManagedModel(spec)
                if model is self._loading or (
                    model.stored and model.stored.digest == stored.digest
                ):
                    continue
                if residence := model.residence:
                    residence.is_replaced = True
                elif name in known or not self._is_taken(model):
                    model.spec, model.stored, model.linked = spec, stored, None
                    model.forgive()
                    with suppress(SetupError):
                        self.link(model)
                    self._stored = sorted({*self._stored, model}, key=lambda each: each.id)

    @contextmanager
    def renewed(self, model: ManagedModel) -> Iterator[None]:
        """Around a load, which must meet no old pull or conversion, and no scan's changes."""
        if model.stored:
            self._renew(model)
            with self._lock:
                self._loading = self.find(model.id)
        try:
            yield
        finally:
            self._loading = None

    def _renew(self, model: ManagedModel) -> None:
        self.scan()
        stored = self.find(model.id).stored
        if stored and model.may_be_tried and (stored.origin.is_outdated or not model.linked):
            try:
                run_apart(lambda _: store.open_stored(stored), _title(model))
                self.scan()
                if not model.linked:
                    self.link(model)
            except SetupError as error:
                model.note_failure(error)
                raise

    def _require_unchanged(self, model: ManagedModel, linked: LinkedModel) -> None:
        if self._examine(model).digest != linked.profile.digest:
            raise SetupError("A pipeline takes in a new version only when its nodes are restarted.")

    def _divided(self) -> MemoryBudget:
        """Each named model's context depends on the others, so all are converted first."""
        weights, num_sharers = [], 0
        for model in self.named:
            try:
                profile = self._examine(model)
            except SetupError as error:
                model.problem = str(error)
            else:
                weights.append(profile.weights_bytes)
                has_own_pool = model.spec.decoder.kv_cache_memory_bytes
                num_sharers += bool(profile.kv_groups and not has_own_pool)
        return self.budget.among(weights, num_sharers)

    def _examine(self, model: ManagedModel) -> Profile:
        scaling = self._deployment.scaling
        return run_apart(lambda _: examine(model.spec, scaling, self.budget), _title(model))

    def _is_taken(self, model: ManagedModel) -> bool:
        if any(model.id in _names(other) for other in self):
            return True
        names = set(model.spec.all_triton_names)
        rival = next((other for other in self if names & {*other.spec.all_triton_names}), None)
        if rival and model.id not in self._passed_over:
            self._passed_over.add(model.id)
            log.error(
                "%s is not served, since it and %s would have one name in Triton. List it in "
                "--models-config with another id.",
                *map(quoted, (model.id, rival.id)),
            )
        return rival is not None

    def _drop(self, model: ManagedModel) -> None:
        self._stored = [each for each in self._stored if each is not model]
        for name in model.linked.triton_names if model.linked else []:
            shutil.rmtree(self.repository / name, ignore_errors=True)


def hold_files(linked: LinkedModel) -> ExitStack:
    """Keeps them from being removed, until it is closed."""
    with ExitStack() as holds:
        for folder in linked.folders:
            holds.enter_context(store.hold(folder))
        return holds.pop_all()


def _names(model: ManagedModel) -> list[str]:
    known_as = model.linked.aliases if model.linked else ()
    return [model.id, *model.spec.aliases, *model.abilities.adapters, *known_as]


def _title(model: ManagedModel) -> str:
    return f"The conversion of {model.spec.path}"
