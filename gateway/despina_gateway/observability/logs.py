"""The gateway's log. It holds users' text only when a flag asks for that."""

import asyncio
import logging
import time
from collections import defaultdict

from despina.errors import ErrorCode
from despina.protocol.calls import GenerationRequest
from despina.protocol.events import Delta
from despina.protocol.replies import Status, Totals
from despina.telemetry.metrics import kv_usage
from despina_gateway.registry import Registry
from despina_gateway.routing.router import Destination
from despina_gateway.settings import GatewaySettings

logger = logging.getLogger(__name__)


class TextLog:
    """Logs as much of a generation's text as the flags ask, escaped to stay on one line."""

    def __init__(
        self, settings: GatewaySettings, model_id: str, request: GenerationRequest
    ) -> None:
        self._settings = settings
        self._request_id = request.origin.request_id
        self._outputs: defaultdict[int, list[str]] = defaultdict(list)
        if settings.enable_log_requests:
            prompt = request.prompt
            if prompt is None:
                prompt = "\n".join(f"{m.role}: {m.content}" for m in request.messages or [])
            options = request.options.model_dump_json(exclude_unset=True, exclude={"cache_salt"})
            self._log(f"to {model_id!r}, prompt", prompt)
            self._log("options", options)

    def on_delta(self, delta: Delta) -> None:
        if not (self._settings.enable_log_deltas or self._settings.enable_log_outputs):
            return
        calls = "".join(f"{call.name or ''}{call.arguments}" for call in delta.tool_calls or [])
        text = delta.reasoning + delta.text + calls
        if self._settings.enable_log_deltas:
            self._log(f"delta of choice {delta.choice}", text)
        if self._settings.enable_log_outputs:
            self._outputs[delta.choice].append(text)

    def on_end(self, error: ErrorCode | None) -> None:
        ending = error or "done"
        for choice, pieces in sorted(self._outputs.items()):
            self._log(f"output of choice {choice} ({ending})", "".join(pieces))

    def _log(self, label: str, content: str | list[int]) -> None:
        shown = content[: self._settings.max_log_len]
        logger.info("Request %s %s: %r", self._request_id, label, shown)


async def log_load_summaries(registry: Registry, interval_seconds: float) -> None:
    """Logs a line for each decoder that has worked since the last one, for ever."""
    earlier: dict[Destination, tuple[Totals, float]] = {}
    looked_at = time.monotonic()
    while True:
        await asyncio.sleep(interval_seconds)
        statuses, now = (await registry.read()).statuses, time.monotonic()
        for place, status in statuses.items():
            before, since = earlier.get(place, (Totals(), looked_at))
            if status.totals.steps < before.steps:  # The decoder was loaded anew.
                before = Totals()
            if status.num_running and status.totals.steps == before.steps:
                # One step of a long prompt can outlast the interval. The next line covers it.
                earlier[place] = before, since
                continue
            if status.totals != before:
                logger.info("%s: %s", place.name, _summary(status, before, now - since))
            earlier[place] = status.totals, now
        looked_at = now


def _summary(status: Status, before: Totals, seconds: float) -> str:
    gain = {name: count - getattr(before, name) for name, count in status.totals}
    hit_rate = gain["prefix_cache_hits"] / max(1, gain["prefix_cache_queries"])
    num_computed = gain["prompt_tokens"] - gain["prefix_cache_hits"]
    return (
        f"prompt {num_computed / seconds:.1f} tokens/s, "
        f"generation {gain['generation_tokens'] / seconds:.1f} tokens/s, "
        f"{status.num_running} running, {status.num_waiting} waiting, "
        f"KV pool {kv_usage([status]):.1%} used, prefix cache {hit_rate:.1%} hits"
    )
