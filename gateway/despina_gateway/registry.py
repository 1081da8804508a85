"""Which models there are, and what state Triton has them in."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple, TypeVar

from despina.errors import ErrorCode, RequestError, quoted
from despina.formats.tasks import Task
from despina.protocol.calls import GetStatus, Query
from despina.protocol.replies import Described, Status
from despina_gateway.loader import Loader
from despina_gateway.routing import proxy
from despina_gateway.routing.router import Destination
from despina_gateway.served_model import ANSWER_SECONDS, ServedModel, describe
from despina_gateway.settings import CatalogueEntry, GatewaySettings
from despina_gateway.triton import wire
from despina_gateway.triton.client import ResultT, TritonClient

logger = logging.getLogger(__name__)

DescribedT = TypeVar("DescribedT", bound=Described)

#: Ollama's clients add this to a name that has no tag.
LATEST_TAG = ":latest"

_MAX_NAMES_IN_ERROR = 10
_CLOSE_SECONDS = 1.0
_GENERATING = (Task.GENERATE,)


class Target(NamedTuple):
    """What the `model` of a request means."""

    model: ServedModel
    adapter: str | None = None


class Reading(NamedTuple):
    """The state of every loaded decoder. `problem` says why no request could be served now."""

    statuses: dict[Destination, Status]
    problem: str | None


class Registry:
    """Without a catalogue, the models are the decoders that Triton is found to have loaded."""

    def __init__(self, settings: GatewaySettings, catalogue: list[CatalogueEntry] | None) -> None:
        self._settings = settings
        self._client = TritonClient(settings.triton_url, settings.api_key)
        self._discovers = catalogue is None
        self._is_starting = True
        self._surveying: asyncio.Task[None] | None = None
        self._models: dict[str, ServedModel] = {}
        self.loader = Loader(self._client, self._models.values(), settings)
        for entry in catalogue or []:
            self._add(entry)
        self._client.spawn(self._follow_triton())

    def interrupt(self) -> None:
        """Ends every generation with an error, for a shutdown that can wait no longer."""
        for model in self.models:
            self._client.spawn(model.router.stop())

    async def close(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_SECONDS):
                await asyncio.gather(*(model.router.stop() for model in self.models))
        await self._client.close()

    @property
    def models(self) -> list[ServedModel]:
        """The default comes first, then those that generate: clients chat with the first listed."""
        return sorted(
            self._models.values(),
            key=lambda model: (not model.entry.default, not model.task.generates),
        )

    @property
    def loaded_models(self) -> list[ServedModel]:
        return [model for model in self.models if model.description]

    async def current_models(self) -> list[ServedModel]:
        """`models` after a survey, or as they were last seen if Triton is away."""
        with suppress(RequestError):
            await self.survey()
        return self.models

    async def find(self, name: str | None, tasks: Sequence[Task] = _GENERATING) -> Target:
        """Without a name, the first model with the earliest of these tasks, or else the default."""
        if target := self._match(name, tasks):
            return target
        if self._discovers:
            await self.survey()
        if target := self._match(name, tasks):
            return target
        if self._models and not name:
            return Target(self.models[0])
        if not self._models:
            raise wire.unavailable("Triton has no decoder loaded yet")
        served = ", ".join(quoted(model.id) for model in self.models[:_MAX_NAMES_IN_ERROR])
        raise RequestError(
            ErrorCode.MODEL_NOT_FOUND,
            f"The model {quoted(name or '')} does not exist. This server has {served}.",
            "model",
        )

    @asynccontextmanager
    async def use(
        self, model: ServedModel, expected: type[DescribedT], tasks: Sequence[Task] = _GENERATING
    ) -> AsyncIterator[DescribedT]:
        """Loads the model if need be, and keeps it from being unloaded."""
        # The task of a model that could not be converted is unknown.
        if not model.entry.problem:
            model.require_task(tasks)
        model.last_request_at = time.time()
        with model.in_flight():
            description = await self.loader.ensure_loaded(model)
            model.require_task(tasks)
            assert isinstance(description, expected)
            try:
                yield description
            except RequestError as error:
                # Someone may have unloaded it through Triton. If so, the next request loads it.
                if error.code is ErrorCode.UNAVAILABLE:
                    self._client.spawn(self.survey())
                raise

    async def ask_all(self, query: Query, kind: type[ResultT]) -> dict[Destination, ResultT]:
        """The answers of all ranks and replicas. One that gives none is left out."""
        asked = await self._places()

        async def ask(place: Destination) -> ResultT | None:
            with suppress(RequestError):
                return await asked[place].router.ask_at(place, query, kind, ANSWER_SECONDS)
            return None

        answers = await asyncio.gather(*map(ask, asked))
        return {place: answer for place, answer in zip(asked, answers, strict=True) if answer}

    async def tell_decoders(self, query: Query, timeout: float) -> None:
        """Raises unless every rank and replica of every loaded decoder has done as it was told."""
        calls = [
            model.router.ask_at(place, query, Status, timeout)
            for place, model in (await self._places()).items()
            if model.task.generates
        ]
        for outcome in await asyncio.gather(*calls, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome

    async def read(self) -> Reading:
        """Asks every loaded decoder how it is, since Triton calls even a dead one ready."""
        try:
            # Replicas' models are fixed, and a survey could reach the one replica that is stuck.
            if not (self._settings.behind_proxy and self.loaded_models):
                await self.survey()
        except RequestError:
            return Reading({}, "The gateway has no connection to Triton.")
        models = self.loaded_models
        try:
            statuses = await self.ask_all(GetStatus(), Status)
        except RequestError as error:
            return Reading({}, error.message)
        problem = self._problem(models, statuses)
        # The replicas may have been given another model, and no request comes to say so.
        if problem and self._settings.behind_proxy:
            self._client.spawn(self.survey())
        return Reading(statuses, problem)

    async def survey(self) -> None:
        """Catches up with loads and unloads that went to Triton directly."""
        if self._surveying is None or self._surveying.done():
            self._surveying = self._client.spawn(self._survey())
        await asyncio.shield(self._surveying)

    async def _places(self) -> dict[Destination, ServedModel]:
        is_proxy = self._settings.behind_proxy
        replicas = await proxy.list_replicas(self._settings.triton_url) if is_proxy else proxy.NONE
        return {p: model for model in self.loaded_models for p in model.router.places(replicas)}

    async def _survey(self) -> None:
        known = {model: model.description for model in self.models}
        states = await self._client.model_states()
        ready = {name for name, state in states.items() if state == "READY"}
        for model, description in known.items():
            name = model.entry.triton_name
            if self._discovers:  # Triton may have come back with fewer.
                model.entry.other_ranks = [r for r in model.entry.other_ranks if r in ready]
            if self._discovers and name not in states:
                del self._models[model.id]
            elif model.description is not description or self.loader.is_changing(model):
                continue  # The loader has had a hand in it since, and knows better.
            elif not ready.issuperset(model.entry.ranks):
                model.description = None
            elif not description:
                await self._adopt(model)
        if self._discovers:
            for name in sorted(ready - {rank for model in known for rank in model.entry.ranks}):
                await self._discover(name)

    async def _adopt(self, model: ServedModel) -> None:
        try:
            model.description = await describe(self._client, model.entry.triton_name)
            model.problem = None
        except RequestError as error:
            model.problem = error.message

    async def _discover(self, triton_name: str) -> None:
        try:
            if not await self._client.is_decoder(triton_name):
                return
            description = await describe(self._client, triton_name)
        except RequestError as error:
            logger.warning("Cannot serve %s. %s", quoted(triton_name), error.message)
            return
        if model := self._models.get(description.model_id):
            model.entry.other_ranks.append(triton_name)
            return
        entry = CatalogueEntry(
            id=description.model_id,
            triton_name=triton_name,
            task=description.task,
            eager=False,
            adapters=description.adapters,
        )
        self._add(entry).description = description

    def _add(self, entry: CatalogueEntry) -> ServedModel:
        self._models[entry.id] = ServedModel(entry, self._client, self._settings)
        return self._models[entry.id]

    def _match(self, name: str | None, tasks: Sequence[Task]) -> Target | None:
        if not name:
            usable = [model for model in self.models if not model.entry.problem]
            return next((Target(m) for task in tasks for m in usable if m.task is task), None)
        for meant in (name, name.removesuffix(LATEST_TAG)):
            if meant in self._models:
                return Target(self._models[meant])
            for model in self.models:
                if meant in model.entry.aliases:
                    return Target(model)
                if meant in model.adapters:
                    return Target(model, meant)
        return None

    def _problem(self, asked: list[ServedModel], statuses: dict[Destination, Status]) -> str | None:
        serving = {p.model_id for p, status in statuses.items() if status.healthy and p.is_serving}
        for model in asked:
            if model.description and model.id not in serving:
                if model.router.has_replicas:
                    return f"Every decoder of {quoted(model.id)} is dead, stuck or stopping."
                return f"The decoder of {quoted(model.id)} is dead or stuck."
        if self._is_starting:
            return "The models are loading."
        if not statuses and all(model.problem for model in self.models):
            return "No model could be loaded." if self._models else "Triton has no decoder loaded."
        return None

    async def _follow_triton(self) -> None:
        if self._discovers:
            logger.info("Connecting to Triton at %s.", self._settings.triton_url)
        while True:
            await self._client.wait_until_connected()
            await self._load_wanted_models()
            self._is_starting = False
            await self._client.wait_until_disconnected()
            logger.warning("Lost the connection to Triton at %s.", self._settings.triton_url)
            self._is_starting = True
            for model in self.models:
                model.description = None
                model.forget_failure()

    async def _load_wanted_models(self) -> None:
        limit = self._settings.max_loaded_models
        for model in await self.current_models():
            if model.is_wanted and (not limit or len(self.loaded_models) < limit):
                with suppress(RequestError):  # It has been logged, and the others go on.
                    await self.loader.ensure_loaded(model)
