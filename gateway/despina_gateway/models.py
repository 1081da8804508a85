"""One served model, as the gateway knows it."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from despina.contract.calls import PROTOCOL_VERSION, Describe, Query
from despina.contract.errors import RequestError
from despina.contract.replies import Description
from despina_gateway.settings import CatalogueEntry
from despina_gateway.triton.client import QUERY_SECONDS, ResultT, TritonClient, mismatched_versions
from despina_gateway.triton.line import Line

#: A living decoder answers a question about itself far sooner, however busy it is.
ANSWER_SECONDS = 4.0


class Model:
    def __init__(
        self, entry: CatalogueEntry, client: TritonClient, heartbeat_timeout: float
    ) -> None:
        self.entry = entry
        self.created_at = int(time.time())
        #: Set exactly while the model is loaded.
        self.description: Description | None = None
        #: Whether to load it, unasked, on connecting to Triton.
        self.is_wanted = entry.eager and not entry.problem
        self.loading: asyncio.Task[Description] | None = None
        self.problem = entry.problem
        self.failed_at = float("-inf")
        self.last_request_at: float | None = None
        self.last_used = 0.0
        self.num_in_flight = 0
        self._client = client
        self._heartbeat_timeout = heartbeat_timeout
        self._lines: dict[str, Line] = {}

    @property
    def id(self) -> str:
        return self.entry.id

    @property
    def triton_names(self) -> list[str]:
        """Its models in Triton, in the order of loading."""
        entry = self.entry
        return list(filter(None, [entry.logits_model, entry.vision_model, entry.triton_name]))

    @property
    def adapters(self) -> list[str]:
        return self.description.adapters if self.description else self.entry.adapters

    def forget_failure(self) -> None:
        self.problem, self.failed_at = self.entry.problem, float("-inf")

    @contextmanager
    def in_flight(self) -> Iterator[None]:
        self.num_in_flight += 1
        try:
            yield
        finally:
            self.num_in_flight -= 1
            self.last_used = time.monotonic()

    def line(self, affinity_key: str = "") -> Line:
        """Generations with one key share a line, and so reach the same decoder through a proxy."""
        line = self._lines.get(affinity_key)
        if line is None or not line.is_open:
            self._lines = {key: line for key, line in self._lines.items() if line.is_open}
            line = Line(self._client, self.entry.triton_name, self._heartbeat_timeout)
            self._lines[affinity_key] = line
        return line

    async def close_lines(self, reason: RequestError | None = None) -> None:
        lines = list(self._lines.values())
        for line in lines:
            line.close(reason)
        for line in lines:
            await line.wait_closed()

    async def ask(
        self, query: Query, kind: type[ResultT], timeout: float = QUERY_SECONDS
    ) -> ResultT:
        return await self._client.ask(self.entry.triton_name, query, kind, timeout)


async def describe(client: TritonClient, triton_name: str) -> Description:
    description = await client.ask(triton_name, Describe(), Description, ANSWER_SECONDS)
    if description.protocol_version != PROTOCOL_VERSION:
        raise mismatched_versions(triton_name)
    return description
