"""The one path that every generation route takes, streamed or not."""

import asyncio
import time

from aiohttp import web

from despina.errors import RequestError
from despina.protocol.calls import GenerationRequest
from despina_gateway.generation import AcceptedGeneration, generate
from despina_gateway.routing.router import RETRY_SECONDS
from despina_gateway.state import SETTINGS
from despina_gateway.translation.bodies import GenerationBody
from despina_gateway.translation.replies import Translation
from despina_gateway.triton import wire

_HEADERS = {
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # Else nginx holds the events back.
}
#: Ranks and replicas change their version one by one, so the tries take about 40 seconds.
_TRIES_FOR_ONE_VERSION = 20


async def relay(
    request: web.Request,
    body: GenerationBody,
    calls: list[GenerationRequest],
    translation: Translation,
) -> web.StreamResponse:
    """Runs `calls` side by side. No header is sent until the decoder has accepted them all."""
    stream = _Stream(request, translation)
    try:
        for num_tries in range(_TRIES_FOR_ONE_VERSION):
            if await _Relay(request, body.model, calls, translation, stream).run():
                break
            await asyncio.sleep(num_tries * RETRY_SECONDS)
        else:
            raise wire.unavailable("The prompts keep reaching different versions of the model")
        await translation.finish()
    except RequestError as error:
        body.respell(error)
        if not stream.response.prepared:
            raise
        translation.fail(error)
    if not translation.stream:
        # With many logprobs this takes seconds, which every stream would feel.
        return await asyncio.to_thread(translation.response)
    await stream.response.write_eof(translation.take_frames())
    return stream.response


class _Stream:
    """A response made of what a translation emits."""

    def __init__(self, request: web.Request, translation: Translation) -> None:
        content_type = {"Content-Type": f"{translation.STREAM_TYPE}; charset=utf-8"}
        self.response = web.StreamResponse(headers=_HEADERS | content_type)
        self._request = request
        self._translation = translation
        self._written_at = time.monotonic()

    async def open(self) -> None:
        await self.response.prepare(self._request)

    async def flush(self) -> None:
        if frames := self._translation.take_frames():
            self._written_at = time.monotonic()
            await self.response.write(frames)

    async def keep_alive(self) -> None:
        """Fills the stream's silences, until it is cancelled."""
        interval = self._request.app[SETTINGS].sse_keepalive_interval
        while interval:
            await asyncio.sleep(self._written_at + interval - time.monotonic())
            if time.monotonic() >= self._written_at + interval:
                self._translation.fill_silence()
                await self.flush()


class _Relay:
    def __init__(
        self,
        request: web.Request,
        model: str | None,
        calls: list[GenerationRequest],
        translation: Translation,
        stream: _Stream,
    ) -> None:
        self._request = request
        self._model = model
        self._calls = calls
        self._translation = translation
        self._stream = stream
        self._accepted: dict[int, AcceptedGeneration] = {}
        self._all_accepted = asyncio.Event()
        self._has_begun = False

    async def run(self) -> bool:
        """False, with nothing said, if a rollout has divided the calls. A failure cancels all."""
        try:
            async with asyncio.TaskGroup() as tasks:
                followers = [tasks.create_task(self._follow(i)) for i in range(len(self._calls))]
                await self._all_accepted.wait()
                if self._has_begun and self._translation.stream:
                    keeper = tasks.create_task(self._stream.keep_alive())
                    await asyncio.wait(followers)
                    keeper.cancel()
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return self._has_begun

    async def _follow(self, index: int) -> None:
        translation = self._translation
        async with generate(self._request, self._model, self._calls[index]) as generation:
            self._accepted[index] = generation
            if len(self._accepted) == len(self._calls):
                if len({each.version for each in self._accepted.values()}) == 1:
                    await self._begin()
                self._all_accepted.set()
            await self._all_accepted.wait()
            if not self._has_begun:
                return
            async for event in generation:
                translation.feed(index, event)
                if not generation.has_delta:
                    await self._stream.flush()
                if translation.has_enough:
                    break

    async def _begin(self) -> None:
        for index, generation in self._accepted.items():
            self._translation.accept(index, generation)
        if self._translation.stream:
            await self._stream.open()
            await self._stream.flush()
        self._has_begun = True
