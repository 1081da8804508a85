"""Which models there are, as the manager last told it, and how their decoders are."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from despina.errors import ErrorCode, RequestError, quoted
from despina.formats.tasks import Task
from despina.protocol.calls import Query
from despina.protocol.catalogue import (
    EngineReport,
    EngineReports,
    GetReports,
    ListModels,
    ModelCards,
)
from despina.protocol.model_names import canonical_name
from despina.protocol.replies import Status, combined
from despina_gateway.routing import proxy
from despina_gateway.routing.router import Destination
from despina_gateway.served_model import GENERATING, ServedModel
from despina_gateway.settings import GatewaySettings
from despina_gateway.triton import wire
from despina_gateway.triton.client import ANSWER_SECONDS, QUERY_SECONDS, ResultT, TritonClient
from despina_gateway.triton.manager import ManagerClient

logger = logging.getLogger(__name__)

_MAX_NAMES_IN_ERROR = 10
_CLOSE_SECONDS = 1.0


class Target(NamedTuple):
    """What the `model` of a request means."""

    model: ServedModel
    adapter: str | None = None


class Reading(NamedTuple):
    """The state of every loaded decoder. `problem` says why no request could be served now."""

    statuses: dict[Destination, Status]
    problem: str | None
    #: For the metrics: by replica, each version of each model, loaded now or earlier.
    reports: Mapping[str, Sequence[EngineReport]] = {}


class Registry:
    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = settings
        self._client = TritonClient(settings.triton_url, settings.api_key)
        self.manager = ManagerClient(self._client)
        self._is_starting = True
        self._models: dict[str, ServedModel] = {}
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
        """The default comes first, then those that write text: clients chat with the first."""
        return sorted(self._models.values(), key=lambda model: model.task is not Task.GENERATE)

    @property
    def loaded_models(self) -> list[ServedModel]:
        return [model for model in self.models if model.description]

    async def current_models(self) -> list[ServedModel]:
        """`models` after a survey, or as they were last seen if Triton is away."""
        with suppress(RequestError):
            await self.survey()
        return self.models

    async def find(self, name: str | None, tasks: Sequence[Task] = GENERATING) -> Target:
        """Without a name, the first model with the earliest of these tasks, or else the default."""
        if target := self._match(name, tasks):
            return target
        await (self.current_models() if self._models else self.survey())
        if target := self._match(name, tasks) or self._match_any_case(name):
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
                await self.survey(rescan=False)
            models = self.loaded_models
            places = await self._places()
            is_proxy = self._settings.behind_proxy
            reports = await self._reports({place.replica for place in places} if is_proxy else {""})
            statuses = {
                place: combined(versions)
                for place in places
                if (versions := _live_statuses(place, reports[place.replica]))
            }
            if self._problem(models, statuses) and not self._settings.behind_proxy:
                await self.survey(rescan=False)  # It may just have been unloaded.
        except RequestError as error:
            return Reading({}, error.message.removesuffix(wire.TRY_AGAIN))
        problem = self._problem(models, statuses)
        # The replicas may have been given another model, and no request comes to say so.
        if problem and self._settings.behind_proxy:
            self._client.spawn(self.survey())
        return Reading(statuses, problem, reports)

    async def survey(self, rescan: bool = True) -> None:
        seconds = QUERY_SECONDS if rescan else ANSWER_SECONDS
        self.take_in(await self.manager.ask(ListModels(rescan=rescan), ModelCards, seconds))

    def take_in(self, listing: ModelCards) -> None:
        known, self._models = self._models, {}
        for card in listing.cards:
            model = known.get(card.id) or ServedModel(
                card, self._client, self.manager, self._settings, self._expect_a_load
            )
            model.card, self._models[card.id] = card, model
        self._is_starting = listing.is_starting

    def _expect_a_load(self) -> None:
        for model in self.loaded_models:
            if model.card.is_ready:
                model.expect_eviction()

    async def _places(self) -> dict[Destination, ServedModel]:
        is_proxy = self._settings.behind_proxy
        replicas = await proxy.list_replicas(self._settings.triton_url) if is_proxy else proxy.NONE
        return {p: model for model in self.loaded_models for p in model.router.places(replicas)}

    async def _reports(self, replicas: set[str]) -> dict[str, list[EngineReport]]:
        async def ask(replica: str) -> list[EngineReport]:
            metadata = {proxy.REPLICA: replica} if replica else None
            with suppress(RequestError):
                answer = await self.manager.ask(
                    GetReports(), EngineReports, ANSWER_SECONDS, metadata
                )
                return answer.reports
            return []

        return dict(zip(replicas, await asyncio.gather(*map(ask, replicas)), strict=True))

    def _targets(self) -> dict[str, Target]:
        return {
            name: Target(model, name if name in model.card.abilities.adapters else None)
            for model in reversed(self.models)
            for name in model.names
        }

    def _match(self, name: str | None, tasks: Sequence[Task]) -> Target | None:
        if name:
            targets = self._targets()
            return targets.get(name) or targets.get(canonical_name(name))
        usable = [model for model in self.models if model.card.is_usable]
        return next((Target(m) for task in tasks for m in usable if m.task is task), None)

    def _match_any_case(self, name: str | None) -> Target | None:
        meant = canonical_name((name or "").casefold())
        found = {target for each, target in self._targets().items() if each.casefold() == meant}
        return found.pop() if len(found) == 1 else None

    def _problem(self, asked: list[ServedModel], statuses: dict[Destination, Status]) -> str | None:
        serving = {p.model_id for p, status in statuses.items() if status.healthy and p.is_serving}
        for model in asked:
            if model.description and model.id not in serving:
                if model.router.has_replicas:
                    return f"Every decoder of {quoted(model.id)} is dead, stuck or stopping."
                return f"The decoder of {quoted(model.id)} is dead or stuck."
        if self._is_starting:
            return "The models are loading."
        if not statuses and all(model.card.problem for model in self.models):
            return "No model could be loaded." if self._models else "Triton has no decoder loaded."
        return None

    async def _follow_triton(self) -> None:
        while True:
            await self._client.wait_until_connected()
            try:
                await self.survey(rescan=False)
            except RequestError as error:
                logger.warning("Cannot list Triton's models. %s", error.message)
            await self._client.wait_until_disconnected()
            logger.warning("Lost the connection to Triton at %s.", self._settings.triton_url)
            self._is_starting = True
            self.manager.reset()
            for model in self.models:
                model.card.description = None


def _live_statuses(place: Destination, reports: list[EngineReport]) -> list[Status]:
    own = (each for each in reports if (each.model_id, each.rank) == (place.model_id, place.rank))
    return [each.status for each in own if each.is_loaded]
