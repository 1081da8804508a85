"""One served model, as the gateway knows it. The manager owns its life; the gateway only asks."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TypeVar

from despina.clock import awake
from despina.errors import ErrorCode, RequestError, invalid, quoted
from despina.formats.tasks import Task
from despina.protocol.calls import Embed, Query
from despina.protocol.catalogue import TRUSTED_SECONDS, Ensure, ModelCard, Unload
from despina.protocol.replies import Described, Description, EmbedderDescription, Embeddings
from despina_gateway.routing.router import MAX_MOVES, RequestRouter
from despina_gateway.settings import GatewaySettings
from despina_gateway.triton import wire
from despina_gateway.triton.client import QUERY_SECONDS, ResultT, TritonClient
from despina_gateway.triton.manager import ManagerClient

DescribedT = TypeVar("DescribedT", bound=Described)

GENERATING = (Task.GENERATE,)

_ROOM_POLL_SECONDS = 0.05


class ServedModel:
    def __init__(
        self,
        card: ModelCard,
        client: TritonClient,
        manager: ManagerClient,
        settings: GatewaySettings,
        before_load: Callable[[], None],
    ) -> None:
        self.card = card
        #: The requests that wait for it to be loaded.
        self.num_waiting = 0
        self.router = RequestRouter(lambda: self.card, client, settings, self._renew_description)
        self._client = client
        self._manager = manager
        self._settings = settings
        self._before_load = before_load
        self._asking: asyncio.Task[None] | None = None
        self._trusted_until = -math.inf
        self._keep_alive: float | None = None
        self._told_keep_alive: float | None = None

    @property
    def id(self) -> str:
        return self.card.id

    @property
    def description(self) -> Described | None:
        """Set while the model is loaded."""
        return self.card.description

    @property
    def task(self) -> Task:
        return self.card.abilities.task

    @property
    def names(self) -> list[str]:
        return [self.id, *self.card.aliases, *self.card.abilities.adapters]

    def keep_alive(self, seconds: float | None) -> None:
        """For the request that follows: how long it is to stay once it is idle."""
        if seconds is not None:
            self._keep_alive = seconds
            if seconds != self._told_keep_alive:
                self._trusted_until = -math.inf

    def expect_eviction(self) -> None:
        """Its next request asks the manager first, and no idle stream holds up an unload."""
        self._trusted_until = -math.inf
        self.router.close_idle_streams()

    async def use(
        self, expected: type[DescribedT], tasks: Sequence[Task] = GENERATING
    ) -> DescribedT:
        """Has it loaded if need be, for a route that needs one of these tasks."""
        # The task of a model that could not be converted is unknown.
        if not self.card.problem:
            self.require_task(tasks)
        description = await self.ensure_loaded()
        self.require_task(tasks)
        assert isinstance(description, expected)
        return description

    def require_task(self, tasks: Sequence[Task]) -> None:
        if self.task not in tasks:
            raise invalid(
                f"{quoted(self.id)} is {self.task.noun}, but this route needs {tasks[0].noun}. "
                f"Name one in 'model', or call {self.task.route}.",
                "model",
            )

    async def ensure_loaded(self) -> Described:
        """However many wait, the manager has one question at a time. It ends if they all leave."""
        self.num_waiting += 1
        try:
            while not (description := self._trusted_description()):
                if self._asking is None or self._asking.done():
                    self._asking = self._client.spawn(self._ask_manager())
                asking = self._asking
                if (await asyncio.wait([asking], timeout=TRUSTED_SECONDS))[0]:
                    asking.result()
                else:  # A manager that is slow to answer must not hold up a model that is loaded.
                    self._trusted_until = math.inf
            return description
        finally:
            self.num_waiting -= 1

    async def load(self) -> None:
        """An operator's load, which takes in new versions, and waits out no earlier failure."""
        call = Ensure(model=self.id, is_operator=True, max_loaded=self._settings.max_loaded_models)
        self._note(await self._manager.ask(call, ModelCard))

    async def unload(self, is_operator: bool, when_idle: bool = False) -> None:
        self._keep_alive = None
        self.expect_eviction()
        call = Unload(model=self.id, is_operator=is_operator, when_idle=when_idle)
        self.card = await self._manager.ask(call, ModelCard)

    async def ask(
        self, query: Query, kind: type[ResultT], timeout: float = QUERY_SECONDS
    ) -> ResultT:
        ask = partial(self._client.ask, query=query, kind=kind, timeout=timeout)
        return await self._while_loaded(lambda: self.router.anywhere(ask))

    async def embed(self, call: Embed) -> Embeddings:
        return await self._while_loaded(lambda: self.router.embed(call))

    async def _while_loaded(self, call: Callable[[], Awaitable[ResultT]]) -> ResultT:
        """It may have been evicted since the manager said that it was ready."""
        for _ in range(0 if self._settings.behind_proxy else MAX_MOVES):
            try:
                return await call()
            except wire.NotLoaded:
                self.router.was_missing = True
                await self.ensure_loaded()
        return await call()

    def _trusted_description(self) -> Described | None:
        # Every replica serves the same fixed models.
        is_current = awake() < self._trusted_until and not self.router.was_missing
        is_trusted = self.card.is_ready and (is_current or self._settings.behind_proxy)
        return self.description if is_trusted else None

    async def _ask_manager(self) -> None:
        call = Ensure(
            model=self.id,
            keep_alive=self._keep_alive,
            was_missing=self.router.was_missing,
            max_loaded=self._settings.max_loaded_models,
        )
        self.router.was_missing = False
        if call.was_missing:
            self.card = self.card.model_copy(update={"description": None})
        if not self.description:
            self._before_load()
        try:
            card = await self._manager.ask(call, ModelCard)
        except RequestError as error:
            self._trusted_until = -math.inf
            if error.code is ErrorCode.MODEL_NOT_FOUND:
                self.card.description = None
            raise
        if not self._note(card):
            await asyncio.sleep(_ROOM_POLL_SECONDS)
        elif call.keep_alive == self._keep_alive:
            self._told_keep_alive, self._keep_alive = call.keep_alive, None
        else:  # Another request has given its own meanwhile.
            self._trusted_until = -math.inf

    def _note(self, card: ModelCard) -> bool:
        self.card, self._trusted_until = card, awake() + TRUSTED_SECONDS
        return card.is_ready

    def _renew_description(self, description: Described) -> None:
        if self.description and isinstance(description, Description | EmbedderDescription):
            self.card.description = description
