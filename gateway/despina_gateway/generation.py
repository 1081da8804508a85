"""How a route reaches a model: `generate` for a generation, `ask` for anything else."""

from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Self

from aiohttp import web

from despina.errors import RequestError, invalid, quoted
from despina.formats.tasks import Task
from despina.protocol.calls import GenerationRequest, Query, Tokenize
from despina.protocol.events import Accepted, Delta, Done, PromptProgress, PromptScores
from despina.protocol.replies import Description, Tokens
from despina.protocol.scopes import within
from despina_gateway.media import fetch_images
from despina_gateway.observability.logs import TextLog
from despina_gateway.observability.visit import Visit
from despina_gateway.routing.failover import RoutedGeneration
from despina_gateway.sessions import SESSION_HEADER
from despina_gateway.state import METRICS, REGISTRY, SESSIONS, SETTINGS, scope_of
from despina_gateway.triton.client import ResultT


@dataclass
class AcceptedGeneration:
    """An accepted generation. Iterating gives its events up to `Done`, or raises its failure."""

    #: The name for replies: the adapter's if the request named one, else the model's.
    model_id: str
    description: Description
    accepted: Accepted
    _routed: RoutedGeneration
    _visit: Visit
    _text_log: TextLog

    @property
    def version(self) -> str:
        return self._routed.version

    @property
    def has_delta(self) -> bool:
        """Whether the next event is a delta that has already come."""
        return self._routed.has_delta

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> PromptProgress | PromptScores | Delta | Done:
        record = self._visit.record
        if record.statistics or self._visit.error:
            raise StopAsyncIteration
        try:
            event = await self._routed.get()
        except RequestError as error:
            self._visit.error = error
            raise
        if type(event) is Delta:
            self._text_log.on_delta(event)
            if event.finish_reason:
                record.finish_reasons.append(event.finish_reason)
        elif isinstance(event, Done):
            record.statistics = event.statistics
        assert not isinstance(event, Accepted)
        return event


@asynccontextmanager
async def generate(
    http_request: web.Request, model_name: str | None, request: GenerationRequest
) -> AsyncIterator[AcceptedGeneration]:
    """Enters once the decoder has accepted the request. Leaving early cancels the generation."""
    app, registry = http_request.app, http_request.app[REGISTRY]
    tasks = [Task.TRANSCRIBE if request.audio else Task.GENERATE]
    model, adapter = await registry.find(model_name, tasks)
    request = _as_callers_own(http_request, _with_adapter(request, adapter))
    visit = Visit(http_request, model.id, request.options)
    request = request.model_copy(update={"origin": visit.origin})
    text_log = TextLog(app[SETTINGS], model.id, request)

    async def load() -> None:
        with visit.loading():
            await model.ensure_loaded()

    count_failover = app[METRICS].failovers.labels(model.id).inc
    routed = RoutedGeneration(request, model.router, load, app[SETTINGS], count_failover)
    with ExitStack() as held:
        held.callback(lambda: text_log.on_end(visit.record.error))
        held.enter_context(visit)
        async with routed.in_time():
            with visit.loading():
                description = await model.use(Description, tasks)
            await fetch_images(request, description, app[SETTINGS])
        held.callback(routed.cancel)
        try:
            accepted = await routed.get()
        finally:
            visit.is_sent = routed.was_seated
        assert isinstance(accepted, Accepted)
        name = adapter or model.id
        yield AcceptedGeneration(name, description, accepted, routed, visit, text_log)


async def ask(
    http_request: web.Request, model_name: str | None, query: Query, kind: type[ResultT]
) -> ResultT:
    model, _ = await http_request.app[REGISTRY].find(model_name)
    description = await model.use(Description)
    if isinstance(query, Tokenize):
        own = within(scope_of(http_request), query.request)
        query = query.model_copy(update={"request": own})
        await fetch_images(query.request, description, http_request.app[SETTINGS])
    return await model.ask(query, kind)


async def count_tokens(
    http_request: web.Request, model_name: str | None, request: GenerationRequest
) -> int:
    return len((await ask(http_request, model_name, Tokenize(request=request), Tokens)).token_ids)


async def describe(http_request: web.Request, model_name: str | None) -> Description:
    model, _ = await http_request.app[REGISTRY].find(model_name)
    return await model.use(Description)


def _with_adapter(request: GenerationRequest, adapter: str | None) -> GenerationRequest:
    if adapter is None:
        return request
    if request.options.lora_name not in (None, adapter):
        raise invalid(f"The model {quoted(adapter)} is already an adapter.", "lora_name")
    return request.with_options(lora_name=adapter)


def _as_callers_own(http_request: web.Request, request: GenerationRequest) -> GenerationRequest:
    """In the caller's session, and apart from the requests of other keys."""
    scope = scope_of(http_request)
    if session_id := http_request.headers.get(SESSION_HEADER):
        http_request.app[SESSIONS].touch(scope, session_id)
        request = request.model_copy(update={"session_id": session_id})
    return within(scope, request)
