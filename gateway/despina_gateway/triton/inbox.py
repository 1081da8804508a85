"""The events of one generation, between the line that reads them and the handler."""

import asyncio
from collections import deque

from despina.errors import RequestError
from despina.protocol.events import Failed, GenerationEvent


class Inbox:
    """Putting never waits, so one slow reader cannot hold up its line."""

    def __init__(self, generation_id: str) -> None:
        self.generation_id = generation_id
        self.num_unread_bytes = 0
        self._events: deque[tuple[GenerationEvent, int]] = deque()
        self._has_events = asyncio.Event()

    def put(self, event: GenerationEvent, num_bytes: int = 0) -> None:
        self._events.append((event, num_bytes))
        self.num_unread_bytes += num_bytes
        self._has_events.set()

    def fail(self, error: RequestError) -> None:
        self.put(Failed.of(self.generation_id, error))

    def discard_unread(self) -> None:
        self._events.clear()
        self.num_unread_bytes = 0

    async def get(self) -> GenerationEvent:
        """Cancelling this loses no event."""
        while not self._events:
            self._has_events.clear()
            await self._has_events.wait()
        event, num_bytes = self._events.popleft()
        self.num_unread_bytes -= num_bytes
        return event
