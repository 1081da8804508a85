"""How a route reaches a model: `generate` for a generation, `ask` for anything else."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Self

from aiohttp import web

from despina.errors import ErrorCode, RequestError, invalid, quoted
from despina.protocol.calls import GenerationRequest, Query, Tokenize
from despina.protocol.events import Accepted, Delta, Done, PromptProgress, PromptScores
from despina.protocol.replies import Description, Tokens
from despina_gateway.media import fetch_images
from despina_gateway.observability.observer import Arrival, Observer
from despina_gateway.routing.failover import RoutedGeneration
from despina_gateway.sessions import SESSION_HEADER
from despina_gateway.state import METRICS, OBSERVERS, REGISTRY, REQUEST_ID, SESSIONS, SETTINGS
from despina_gateway.triton.client import ResultT


@dataclass
class AcceptedGeneration:
    """An accepted generation. Iterating gives its events up to `Done`, or raises its failure."""

    #: The name for replies: the adapter's if the request named one, else the model's.
    model_id: str
    description: Description
    accepted: Accepted
    _routed: RoutedGeneration
    _observers: list[Observer]
    outcome: Done | RequestError | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> PromptProgress | PromptScores | Delta | Done:
        if self.outcome:
            raise StopAsyncIteration
        try:
            event = await self._routed.get()
        except RequestError as error:
            self.outcome = error
            raise
        if type(event) is Delta:
            for observer in self._observers:
                observer.on_delta(event)
        elif isinstance(event, Done):
            self.outcome = event
        assert not isinstance(event, Accepted)
        return event


@asynccontextmanager
async def generate(
    http_request: web.Request, model_name: str | None, request: GenerationRequest
) -> AsyncIterator[AcceptedGeneration]:
    """Enters once the decoder has accepted the request. Leaving early cancels the generation."""
    app, registry = http_request.app, http_request.app[REGISTRY]
    model, adapter = await registry.find(model_name)
    request = _with_session(http_request, _with_adapter(request, adapter))
    arrival = Arrival(http_request[REQUEST_ID], http_request.headers, model.id, request)
    observers = [observe(arrival) for observe in app[OBSERVERS]]
    load = partial(registry.loader.ensure_loaded, model)
    count_failover = app[METRICS].failovers.labels(model.id).inc
    routed = RoutedGeneration(request, model.router, load, app[SETTINGS], count_failover)
    generation = None
    refusal = RequestError(ErrorCode.CANCELLED, "The client has left.")
    try:
        async with AsyncExitStack() as held:
            async with routed.in_time():
                description = await held.enter_async_context(registry.use(model, Description))
                await fetch_images(request, description, app[SETTINGS])
            held.callback(routed.cancel)
            accepted = await routed.get()
            assert isinstance(accepted, Accepted)
            generation = AcceptedGeneration(
                adapter or model.id, description, accepted, routed, observers
            )
            yield generation
    except RequestError as error:
        refusal = error
        raise
    finally:
        for observer in observers:
            observer.on_end((generation and generation.outcome) or refusal)


async def ask(
    http_request: web.Request, model_name: str | None, query: Query, kind: type[ResultT]
) -> ResultT:
    registry = http_request.app[REGISTRY]
    model, _ = await registry.find(model_name)
    async with registry.use(model, Description) as description:
        if isinstance(query, Tokenize):
            await fetch_images(query.request, description, http_request.app[SETTINGS])
        return await model.ask(query, kind)


async def count_tokens(
    http_request: web.Request, model_name: str | None, request: GenerationRequest
) -> int:
    return len((await ask(http_request, model_name, Tokenize(request=request), Tokens)).token_ids)


async def describe(http_request: web.Request, model_name: str | None) -> Description:
    registry = http_request.app[REGISTRY]
    model, _ = await registry.find(model_name)
    async with registry.use(model, Description) as description:
        return description


def _with_adapter(request: GenerationRequest, adapter: str | None) -> GenerationRequest:
    if adapter is None:
        return request
    if request.options.lora_name not in (None, adapter):
        raise invalid(f"The model {quoted(adapter)} is already an adapter.", "lora_name")
    return request.with_options(lora_name=adapter)


def _with_session(http_request: web.Request, request: GenerationRequest) -> GenerationRequest:
    session_id = http_request.headers.get(SESSION_HEADER)
    if not session_id:
        return request
    http_request.app[SESSIONS].touch(session_id)
    return request.model_copy(update={"session_id": session_id})
