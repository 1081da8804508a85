"""How a route reaches a model: `generate` for a generation, `ask` for anything else."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Self

from aiohttp import web

from despina.errors import ErrorCode, RequestError, invalid, quoted, timed_out
from despina.protocol.calls import GenerationRequest, Query, Tokenize
from despina.protocol.events import Accepted, Delta, Done, Failed, PromptScores
from despina.protocol.replies import Description
from despina_gateway.media import fetch_images
from despina_gateway.observability.observer import Arrival, Observer
from despina_gateway.registry import Registry
from despina_gateway.routing.failover import Failover
from despina_gateway.served_model import ServedModel
from despina_gateway.sessions import SESSION_HEADER
from despina_gateway.state import METRICS, OBSERVERS, REGISTRY, REQUEST_ID, SESSIONS, SETTINGS
from despina_gateway.triton.client import ResultT
from despina_gateway.triton.multiplexed_stream import Inbox


@dataclass
class AcceptedGeneration:
    """An accepted generation. Iterating gives its events up to `Done`, or raises its failure."""

    #: The name for replies: the adapter's if the request named one, else the model's.
    model_id: str
    accepted: Accepted
    _inbox: Inbox | Failover
    _observers: list[Observer]
    outcome: Done | RequestError | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> PromptScores | Delta | Done:
        if self.outcome:
            raise StopAsyncIteration
        event = await self._inbox.get()
        if type(event) is Delta:
            for observer in self._observers:
                observer.on_delta(event)
        elif isinstance(event, Done):
            self.outcome = event
        elif isinstance(event, Failed):
            self.outcome = event.as_error()
            raise self.outcome
        assert not isinstance(event, Accepted | Failed)
        return event


@asynccontextmanager
async def generate(
    http_request: web.Request, model_name: str | None, request: GenerationRequest
) -> AsyncIterator[AcceptedGeneration]:
    """Enters once the decoder has accepted the request. Leaving early cancels the generation."""
    registry = http_request.app[REGISTRY]
    model, adapter = await registry.find(model_name)
    request = _with_session(http_request, _with_adapter(request, adapter))
    arrival = Arrival(http_request[REQUEST_ID], http_request.headers, model.id, request)
    observers = [observe(arrival) for observe in http_request.app[OBSERVERS]]
    generation = None
    refusal = RequestError(ErrorCode.CANCELLED, "The client has left.")
    try:
        request = await _load_in_time(registry, model, request)
        async with registry.use(model, Description) as description:
            await fetch_images(request, description, http_request.app[SETTINGS])
            with _started(http_request.app, model, request) as inbox:
                accepted = await _acceptance(inbox)
                generation = AcceptedGeneration(adapter or model.id, accepted, inbox, observers)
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


async def describe(http_request: web.Request, model_name: str | None) -> Description:
    registry = http_request.app[REGISTRY]
    model, _ = await registry.find(model_name)
    async with registry.use(model, Description) as description:
        return description


async def _load_in_time(
    registry: Registry, model: ServedModel, request: GenerationRequest
) -> GenerationRequest:
    """`timeout_ms` counts the wait for a lazy model. Returns the request with the time left."""
    timeout_ms, began_at = request.options.timeout_ms, time.monotonic()
    if model.description or not timeout_ms:
        return request
    try:
        async with asyncio.timeout(timeout_ms / 1000), registry.use(model, Description):
            left_ms = max(1, timeout_ms - round((time.monotonic() - began_at) * 1000))
    except TimeoutError:
        raise timed_out(timeout_ms) from None
    return request.with_options(timeout_ms=left_ms)


@contextmanager
def _started(
    app: web.Application, model: ServedModel, request: GenerationRequest
) -> Iterator[Inbox | Failover]:
    if model.router.has_replicas:
        load = partial(app[REGISTRY].loader.ensure_loaded, model)
        count = app[METRICS].failovers.labels(model.id).inc
        failover = Failover(request, model.router, load, app[SETTINGS], count)
        try:
            yield failover
        finally:
            failover.cancel()
    else:
        stream = model.router.stream(model.entry.triton_name)
        inbox = stream.start(request)
        try:
            yield inbox
        finally:
            stream.cancel(inbox)


async def _acceptance(inbox: Inbox | Failover) -> Accepted:
    event = await inbox.get()
    if isinstance(event, Failed):
        raise event.as_error()
    assert isinstance(event, Accepted)
    return event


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
