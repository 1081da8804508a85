"""Reaches the model manager, or stands in for it where Triton is a user's own."""

import asyncio
import logging
from contextlib import suppress
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from despina.errors import ErrorCode, RequestError, quoted
from despina.protocol import catalogue as calls
from despina.protocol.calls import PROTOCOL_VERSION, Describe, GetStatus
from despina.protocol.catalogue import MANAGER, Abilities, EngineReport, ModelCard, ModelCards
from despina.protocol.events import Failed
from despina.protocol.replies import Description, EmbedderDescription, Status
from despina_gateway.triton import wire
from despina_gateway.triton.client import (
    ANSWER_SECONDS,
    Metadata,
    TritonClient,
    mismatched_versions,
    read_result,
)

logger = logging.getLogger(__name__)

AnswerT = TypeVar("AnswerT", bound=BaseModel)

#: Long enough for a large model's conversion and load.
_LONGEST_SECONDS = 3600.0


class ManagerClient:
    def __init__(self, client: TritonClient) -> None:
        self._client = client
        self.reset()

    def reset(self) -> None:
        """For a new connection, which may be to another Triton."""
        #: Once one has answered, its absence means that Triton is stopping.
        self._has_manager = False
        self._own_triton = _OwnTriton(self._client)

    async def ask(
        self,
        call: calls.ManagerCall,
        kind: type[AnswerT],
        timeout: float = _LONGEST_SECONDS,
        metadata: Metadata = None,
    ) -> AnswerT:
        request = wire.pack_bytes(MANAGER, call.model_dump_json().encode())
        try:
            answer = calls.MANAGER_ANSWERS.validate_json(
                await self._client.send(request, timeout, metadata)
            )
            self._has_manager = True
        except ValidationError:
            raise mismatched_versions(MANAGER) from None
        except wire.NotLoaded:
            if self._has_manager:
                raise wire.unavailable("Triton is stopping") from None
            answer = await self._own_triton.answer(call)
        if isinstance(answer, Failed):
            raise answer.as_error()
        version = getattr(answer, "protocol_version", PROTOCOL_VERSION)
        if version != PROTOCOL_VERSION or not isinstance(answer, kind):
            raise mismatched_versions(MANAGER)
        return answer


class _OwnTriton:
    """The models are the decoders that it is found to have loaded, now or earlier."""

    def __init__(self, client: TritonClient) -> None:
        self._client = client
        self._cards: dict[str, ModelCard] = {}
        #: The ready versions of each Triton model, when it was last looked at.
        self._seen: dict[str, list[str]] = {}

    async def answer(self, call: calls.ManagerCall) -> calls.ManagerAnswer:
        if isinstance(call, calls.GetReports):
            return await self._reports()
        await self._survey()
        if isinstance(call, calls.ListModels):
            return ModelCards(cards=[self._cards[name] for name in sorted(self._cards)])
        if isinstance(call, calls.Pull | calls.Remove):
            message = "Only despina serve stores models, and this Triton was started without it."
            raise RequestError(ErrorCode.FORBIDDEN, message)
        if not (card := self._cards.get(call.model)):
            raise wire.unavailable(f"Triton no longer has the model {quoted(call.model)}")
        if isinstance(call, calls.Unload):
            await self._unload(card, call)
        elif call.is_operator or not card.description:
            await self._load(card, call)
        await self._survey()
        if isinstance(call, calls.Ensure) and not card.description:
            raise wire.unavailable(f"Triton has loaded {quoted(card.id)}, but it does not answer")
        return card

    async def _reports(self) -> calls.EngineReports:
        """Asks each version that the last survey found. One that gives no answer is left out."""

        async def ask(model_id: str, rank: int, name: str, version: str) -> EngineReport | None:
            request = wire.pack(name, GetStatus())
            request.model_version = version
            with suppress(RequestError):
                status = read_result(await self._client.send(request, ANSWER_SECONDS), name)
                assert isinstance(status, Status)
                return EngineReport(
                    name=name, is_loaded=True, status=status, model_id=model_id, rank=rank
                )
            return None

        asked = [
            ask(card.id, rank, name, version)
            for card in self._cards.values()
            for rank, name in enumerate(card.ranks)
            for version in sorted(self._seen.get(name, []), key=int)
        ]
        return calls.EngineReports(reports=list(filter(None, await asyncio.gather(*asked))))

    async def _load(self, card: ModelCard, call: calls.Ensure) -> None:
        others = [each for each in self._cards.values() if each.description and each is not card]
        if call.max_loaded and len(others) >= call.max_loaded:
            raise wire.unavailable("Triton has --max-loaded-models loaded. Unload one of them")
        for name in card.ranks:
            await self._client.load(name)
            self._seen.pop(name, None)

    async def _unload(self, card: ModelCard, call: calls.Unload) -> None:
        if not call.is_operator:
            message = "Unloading a model needs a gateway with --enable-admin-endpoints."
            raise RequestError(ErrorCode.FORBIDDEN, message)
        for name in card.ranks if card.description else []:
            status = await self._client.ask(name, GetStatus(), Status, ANSWER_SECONDS)
            if status.num_running + status.num_waiting:
                raise calls.in_flight(card.id)
            await self._client.unload(name)

    async def _survey(self) -> None:
        ready = await self._client.ready_versions()
        for card in list(self._cards.values()):
            card.ranks[1:] = filter(ready.get, card.ranks[1:])  # It may have come back with fewer.
            if card.ranks[0] not in ready:
                del self._cards[card.id]
            elif not ready[card.ranks[0]]:
                card.description = None
        for name, versions in sorted(ready.items()):
            try:
                if versions and versions != self._seen.get(name):
                    await self._describe(name)
                self._seen[name] = versions
            except RequestError as error:
                logger.warning("Cannot serve %s. %s", quoted(name), error.message)
        self._seen = {name: versions for name, versions in self._seen.items() if name in ready}

    async def _describe(self, name: str) -> None:
        if not await self._client.is_decoder(name):
            return
        found = await self._client.ask(name, Describe(), BaseModel, ANSWER_SECONDS)
        is_ours = getattr(found, "protocol_version", None) == PROTOCOL_VERSION
        if not (is_ours and isinstance(found, Description | EmbedderDescription)):
            raise mismatched_versions(name)
        card = self._cards.setdefault(
            found.model_id, ModelCard(id=found.model_id, ranks=[], abilities=Abilities())
        )
        card.ranks = sorted({*card.ranks, name})
        card.description, card.abilities = found, Abilities.of(found)
