"""`despina bench`: keeps a number of streamed requests in flight, and times them."""

import asyncio
import random
import time
from collections.abc import Iterable, Iterator
from typing import Any

import aiohttp

from despina.clients.bench.prompts import random_prompt
from despina.clients.bench.report import BenchReport
from despina.clients.bench.settings import BenchSettings
from despina.clients.bench.timing import ReplyError, Timing
from despina.clients.settings import authorization
from despina.errors import SetupError

_WARMUP_TOKENS = 8
_MAX_ERROR_BYTES = 500
_MAX_STREAM_BYTES = 2**28


def run(settings: BenchSettings) -> None:
    report = asyncio.run(measure(settings))
    print(report.model_dump_json(indent=2) if settings.as_json else report)
    if report.errors:
        raise SetupError(f"{len(report.errors)} requests failed. The first: {report.errors[0]}")


async def measure(settings: BenchSettings, prompts: Iterable[str] | None = None) -> BenchReport:
    """Runs the load, with random prompts unless some are given. Raises if no request succeeds."""
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers=authorization(settings.api_key),
        timeout=aiohttp.ClientTimeout(),
    )
    try:
        async with session, asyncio.timeout(settings.timeout):
            model = settings.model or await _first_model(session, settings)
            return await _Run(session, settings, model).measure(prompts)
    except TimeoutError:
        raise SetupError(
            f"The run took over {settings.timeout:g} seconds. Shorten it, or raise --timeout."
        ) from None
    except (aiohttp.ClientError, ReplyError) as error:
        raise SetupError(f"Cannot measure {settings.url}: {error}") from error


class _Run:
    def __init__(self, session: aiohttp.ClientSession, settings: BenchSettings, model: str) -> None:
        self._session = session
        self._settings = settings
        self._model = model
        self._rng = random.Random(settings.seed)
        self._timings: list[Timing] = []
        self._errors: list[str] = []

    async def measure(self, prompts: Iterable[str] | None) -> BenchReport:
        settings = self._settings
        if settings.warmup:
            await self._time(self._body(random_prompt(self._rng, _WARMUP_TOKENS), _WARMUP_TOKENS))
        if prompts is None:
            lengths = [settings.input_tokens] * settings.num_requests
            prompts = (random_prompt(self._rng, length) for length in lengths)
        bodies = (self._body(prompt, settings.output_tokens) for prompt in prompts)
        await asyncio.gather(*(self._keep_sending(bodies) for _ in range(settings.streams)))
        if not self._timings:
            raise ReplyError(self._errors[0] if self._errors else "There are no prompts.")
        streams = min(settings.streams, len(self._timings) + len(self._errors))
        return BenchReport.of(self._model, streams, self._timings, self._errors)

    async def _keep_sending(self, bodies: Iterator[dict[str, Any]]) -> None:
        for body in bodies:
            try:
                self._timings.append(await self._time(body))
            except (aiohttp.ClientError, ReplyError) as error:
                self._errors.append(str(error))

    def _body(self, prompt: str, num_tokens: int) -> dict[str, Any]:
        settings = self._settings
        chat = {"messages": [{"role": "user", "content": prompt}]}
        return {
            "model": self._model,
            **(chat if settings.endpoint == "chat" else {"prompt": prompt}),
            "max_tokens": num_tokens,
            "ignore_eos": True,
            "temperature": settings.temperature,
            "seed": self._rng.getrandbits(31),
            "stream": True,
            "stream_options": {"include_usage": True},
            **settings.extra_body,
        }

    async def _time(self, body: dict[str, Any]) -> Timing:
        route = "chat/completions" if self._settings.endpoint == "chat" else "completions"
        reads = []
        sent_at = time.perf_counter()
        async with self._session.post(f"{self._settings.api_url}/{route}", json=body) as response:
            await _check_status(response)
            async for data in response.content.iter_any():
                reads.append((time.perf_counter(), data))
                if response.content.total_bytes > _MAX_STREAM_BYTES:
                    raise ReplyError("The stream does not end.")
        return Timing.of_stream(sent_at, reads)


async def _first_model(session: aiohttp.ClientSession, settings: BenchSettings) -> str:
    async with session.get(f"{settings.api_url}/models") as response:
        await _check_status(response)
        try:
            return str((await response.json())["data"][0]["id"])
        except (ValueError, LookupError, TypeError):
            raise ReplyError("It lists no model. Name one with --model.") from None


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if not response.ok:
        text = (await response.content.read(_MAX_ERROR_BYTES)).decode(errors="replace")
        raise ReplyError(f"It answered {response.status}: {text!r}")
