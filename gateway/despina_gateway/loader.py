"""Loads and unloads models through Triton's model control, within `--max-loaded-models`."""

import asyncio
import logging
import time
from collections.abc import Collection
from contextlib import suppress

from despina.clock import awake
from despina.errors import ErrorCode, RequestError, cancelled, quoted
from despina.protocol.replies import Described, Description
from despina_gateway.served_model import ServedModel, describe
from despina_gateway.settings import GatewaySettings
from despina_gateway.triton import wire
from despina_gateway.triton.client import TritonClient

logger = logging.getLogger(__name__)

_ROOM_SECONDS = 120.0
_ROOM_POLL_SECONDS = 0.05


class Loader:
    """Changes happen one at a time, in order of arrival, and outlive whoever asked for them."""

    def __init__(
        self, client: TritonClient, models: Collection[ServedModel], settings: GatewaySettings
    ) -> None:
        self._client = client
        self._models = models
        self._max_loaded = settings.max_loaded_models
        self._can_load = not settings.behind_proxy
        self._lock = asyncio.Lock()
        self._unloading: ServedModel | None = None
        #: It must make room, so its new requests wait their turn behind the newcomer.
        self._draining: ServedModel | None = None

    def is_changing(self, model: ServedModel) -> bool:
        return model.loading is not None or model is self._unloading

    async def ensure_loaded(self, model: ServedModel) -> Described:
        """However many wait for a model, it is loaded once."""
        if model.description and model is not self._draining:
            return model.description
        if model.entry.problem or time.monotonic() < model.retry_at:
            raise _broken(model)
        model.loading = model.loading or self._client.spawn(self._load_in_turn(model))
        model.num_held_back += 1
        try:
            return await asyncio.shield(model.loading)
        finally:
            model.num_held_back -= 1

    async def load(self, model: ServedModel) -> None:
        """An operator's load, which does not wait out an earlier failure."""
        model.forget_failure()
        with model.in_flight():
            await self.ensure_loaded(model)
        model.is_wanted = True

    async def unload(self, model: ServedModel) -> None:
        await asyncio.shield(self._client.spawn(self._unload_in_turn(model)))

    async def _load_in_turn(self, model: ServedModel) -> Described:
        try:
            async with self._lock:
                return model.description or await self._load(model)
        finally:
            model.loading = None

    async def _load(self, model: ServedModel) -> Described:
        states = await self._client.model_states()
        if not self._can_load:
            return await self._find_loaded(model, states)
        if states.get(model.entry.triton_name) != "READY":
            try:
                await self._make_room(model)
            finally:
                self._draining = None
            states = await self._client.model_states()
        try:
            for name in model.triton_names:
                if states.get(name) != "READY":
                    await self._client.load(name)
            model.description = await describe(self._client, model.entry.triton_name)
        except RequestError as error:
            model.note_failure(error.message)
            # Otherwise the launcher has just tried the same, and says so itself.
            if model.num_in_flight or not model.entry.eager:
                logger.error("%s", _broken(model).message)
            if self._max_loaded:  # Its companions would take room that is not counted.
                with suppress(RequestError):
                    await self._take_out_of_triton(model)
            raise _broken(model) from error
        model.forget_failure()
        model.last_used = time.monotonic()
        logger.info("The model %s is loaded.", quoted(model.id))
        # The supervisor says this of the models that it loads at start-up.
        if isinstance(model.description, Description) and not model.entry.eager:
            logger.info("%s: %s.", model.id, model.description.chat_formats)
        return model.description

    async def _find_loaded(self, model: ServedModel, states: dict[str, str]) -> Described:
        """A load through a proxy would reach only one replica."""
        if states.get(model.entry.triton_name) != "READY":
            raise wire.unavailable(f"A replica does not have the model {quoted(model.id)} loaded")
        model.description = await describe(self._client, model.entry.triton_name)
        return model.description

    async def _make_room(self, newcomer: ServedModel) -> None:
        deadline = awake() + _ROOM_SECONDS
        while self._max_loaded:
            loaded = [model for model in self._models if model.description]
            if len(loaded) < self._max_loaded:
                return
            if not newcomer.num_in_flight:
                raise cancelled()
            if idle := [model for model in loaded if model.is_idle]:
                await self._unload(min(idle, key=lambda model: model.last_used))
            elif awake() < deadline:
                if self._draining not in loaded:
                    self._draining = min(loaded, key=lambda model: model.last_request_at or 0)
                await asyncio.sleep(_ROOM_POLL_SECONDS)
            else:
                raise RequestError(
                    ErrorCode.UNAVAILABLE,
                    "The loaded models' requests have not finished, so there is no room for this "
                    "one. Try again shortly, or raise --max-loaded-models.",
                )

    async def _unload_in_turn(self, model: ServedModel) -> None:
        async with self._lock:
            if model.num_in_flight:
                raise RequestError(
                    ErrorCode.CONFLICT,
                    f"The model {quoted(model.id)} has requests in flight. Unload it when they "
                    "have finished.",
                )
            await self._unload(model)

    async def _unload(self, model: ServedModel) -> None:
        # From here on a new request waits for its turn to load the model again.
        model.description, model.is_wanted = None, False
        self._unloading = model
        try:
            await model.router.close_streams()
            await self._take_out_of_triton(model)
        finally:
            self._unloading = None
        logger.info("The model %s is unloaded.", quoted(model.id))

    async def _take_out_of_triton(self, model: ServedModel) -> None:
        states = await self._client.model_states()
        shared = {name for m in self._models if m.description for name in m.triton_names}
        for name in reversed(model.triton_names):
            if states.get(name) == "READY" and name not in shared:
                await self._client.unload(name)


def _broken(model: ServedModel) -> RequestError:
    return RequestError(
        ErrorCode.UNAVAILABLE, f"The model {quoted(model.id)} cannot be loaded. {model.problem}"
    )
