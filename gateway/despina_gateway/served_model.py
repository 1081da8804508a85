"""One served model, as the gateway knows it."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from despina.errors import invalid, quoted
from despina.formats.tasks import Task
from despina.protocol.calls import PROTOCOL_VERSION, Describe, Embed, Query
from despina.protocol.replies import Described, Embeddings
from despina_gateway.routing.router import RequestRouter
from despina_gateway.settings import CatalogueEntry, GatewaySettings
from despina_gateway.triton.client import QUERY_SECONDS, ResultT, TritonClient, mismatched_versions

#: A living decoder answers a question about itself far sooner, however busy it is.
ANSWER_SECONDS = 4.0
# Each try of a broken model starts processes in Triton, and may evict a good model.
_FIRST_RETRY_SECONDS = 5
_LONGEST_RETRY_SECONDS = 300


class ServedModel:
    def __init__(
        self, entry: CatalogueEntry, client: TritonClient, settings: GatewaySettings
    ) -> None:
        self.entry = entry
        self.created_at = int(time.time())
        #: Set exactly while the model is loaded.
        self.description: Described | None = None
        #: Whether to load it, unasked, on connecting to Triton.
        self.is_wanted = entry.eager and not entry.problem
        self.loading: asyncio.Task[Described] | None = None
        self.problem = entry.problem
        #: Loads that have failed in a row, and when the next may be tried.
        self.num_failures = 0
        self.retry_at = 0.0
        self.last_request_at: float | None = None
        self.last_used = 0.0
        self.num_in_flight = 0
        #: Of those, the ones that wait for `loading`.
        self.num_held_back = 0
        self.router = RequestRouter(entry, client, settings, self._renew_description)
        self._client = client

    @property
    def id(self) -> str:
        return self.entry.id

    @property
    def triton_names(self) -> list[str]:
        """Its models in Triton, in the order of loading."""
        return [*self.entry.companions, *self.entry.ranks]

    @property
    def task(self) -> Task:
        return self.description.task if self.description else self.entry.task

    @property
    def adapters(self) -> list[str]:
        return self.description.adapters if self.description else self.entry.adapters

    @property
    def is_idle(self) -> bool:
        return self.num_in_flight <= (self.num_held_back if self.loading else 0)

    def require_task(self, tasks: Sequence[Task]) -> None:
        if self.task not in tasks:
            raise invalid(
                f"{quoted(self.id)} is {self.task.noun}, but this route needs {tasks[0].noun}. "
                f"Name one in 'model', or call {self.task.route}.",
                "model",
            )

    def _renew_description(self, description: Described) -> None:
        self.description = self.description and description

    def forget_failure(self) -> None:
        self.problem, self.num_failures, self.retry_at = self.entry.problem, 0, 0.0

    def note_failure(self, problem: str) -> None:
        rest = min(_FIRST_RETRY_SECONDS * 2**self.num_failures, _LONGEST_RETRY_SECONDS)
        self.problem, self.retry_at = problem, time.monotonic() + rest
        self.num_failures += 1

    @contextmanager
    def in_flight(self) -> Iterator[None]:
        self.num_in_flight += 1
        try:
            yield
        finally:
            self.num_in_flight -= 1
            self.last_used = time.monotonic()

    async def ask(
        self, query: Query, kind: type[ResultT], timeout: float = QUERY_SECONDS
    ) -> ResultT:
        return await self.router.anywhere(lambda rank: self._client.ask(rank, query, kind, timeout))

    async def embed(self, call: Embed) -> Embeddings:
        return await self.router.embed(call)


async def describe(client: TritonClient, triton_name: str) -> Described:
    description = await client.ask(triton_name, Describe(), Described, ANSWER_SECONDS)
    if description.protocol_version != PROTOCOL_VERSION:
        raise mismatched_versions(triton_name)
    return description
