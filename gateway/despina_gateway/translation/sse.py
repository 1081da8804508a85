"""A response made of server-sent events."""

import asyncio
import time

from aiohttp import web

from despina_gateway.state import SETTINGS

_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # Else nginx holds the events back.
}


class EventStream:
    def __init__(self, request: web.Request) -> None:
        self.response = web.StreamResponse(headers=_HEADERS)
        self._request = request
        self._written_at = time.monotonic()

    async def open(self) -> None:
        await self.response.prepare(self._request)

    async def write(self, frames: bytes) -> None:
        if frames:
            self._written_at = time.monotonic()
            await self.response.write(frames)

    async def keep_alive(self) -> None:
        """Fills the stream's silences with comments, until it is cancelled."""
        interval = self._request.app[SETTINGS].sse_keepalive_interval
        while interval:
            await asyncio.sleep(self._written_at + interval - time.monotonic())
            if time.monotonic() >= self._written_at + interval:
                await self.write(b": keep-alive\n\n")
