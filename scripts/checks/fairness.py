"""Sends costly requests to a real server, and times the pauses of a bystander's stream.

    python -m scripts.checks.fairness [WORD ...]

It passes if no pause, and no wait of a new request, reaches a second. Run it on a quiet machine.
Words choose the cases whose names hold them.
"""

import asyncio
import base64
import io
import json
import sys
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import aiohttp
from PIL import Image

from despina.protocol import limits
from tests.conftest import SMOLLM
from tests.support.server import Server
from tests.support.vision import tiny_vision_checkpoint

MAX_PAUSE_SECONDS = 1.0
#: Each costly request's client leaves after this long.
STAY_SECONDS = 3.5
#: For what goes on after it has left.
AFTERMATH_SECONDS = 0.5
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def branches(count: int) -> dict[str, Any]:
    def branch(number: int) -> dict[str, Any]:
        names = (f"key{number}_{index}" for index in range(4))
        return {"type": "object", "properties": {name: {"type": "string"} for name in names}}

    return {"json": {"anyOf": [branch(number) for number in range(count)]}}


def seeing(size: tuple[int, int], mode: str, format: str, **options: Any) -> dict[str, Any]:
    Image.new(mode, size).save(file := io.BytesIO(), format, **options)
    url = f"data:;base64,{base64.b64encode(file.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}]
    return {"model": "seeing", "messages": [{"role": "user", "content": content}], "max_tokens": 2}


def cases() -> dict[str, tuple[str, dict[str, Any]]]:
    longest = limits.MAX_STOP_LENGTH
    many = {"prompt": "Once", "n": 48, "temperature": 1, "max_tokens": 200}
    batch = {"prompt": [f"Tale {number}" for number in range(16)], "max_tokens": 2}
    runs = [[1000 + number] * longest for number in range(limits.MAX_STOPS)]
    words = [f"{number} {'a b ' * longest}"[:longest] for number in range(limits.MAX_BAD_WORDS)]
    repeats = {"prompt": [260] * 400, "logit_bias": {"260": 100}, "no_repeat_ngram_size": 256}
    dry = {"dry_multiplier": 0.001, "dry_base": 1, "dry_allowed_length": 256}
    dry |= {"dry_penalty_last_n": -1, "dry_sequence_breakers": words[: limits.MAX_DRY_BREAKERS]}
    turns = [{"role": "user", "content": "<|im_end|>"}] * limits.MAX_MESSAGES
    tool = {"properties": {f"key{number}": {"type": "string"} for number in range(30)}}
    tools = [{"function": {"name": f"f{n}", "parameters": tool}} for n in range(limits.MAX_TOOLS)]
    regex = {"regex": "(.*a.{20}){20}"}
    return {
        "500 branches, 48 choices": (COMPLETIONS, many | {"structured_outputs": branches(500)}),
        "2,000 branches, 16 prompts": (COMPLETIONS, batch | {"structured_outputs": branches(2000)}),
        "costly regex, 48 choices": (COMPLETIONS, many | {"structured_outputs": regex}),
        "stop_words_list, 16 prompts": (COMPLETIONS, batch | {"stop_words_list": runs}),
        "bad_words, 16 prompts": (COMPLETIONS, batch | {"bad_words": words}),
        "token lists, 16 prompts": (COMPLETIONS, batch | {"allowed_token_ids": [9] * 2**20}),
        "DRY and n-grams, 48 choices": (COMPLETIONS, many | repeats | dry),
        "logprobs and stops, 48 choices": (
            COMPLETIONS,
            many | {"logprobs": 20, "stop": words[:256]},
        ),
        "10,000 messages": (CHAT, {"messages": turns}),
        "512 tools": (CHAT, {"messages": turns[:1], "tools": tools}),
        "tokenizing 30 MB": ("/tokenize", {"prompt": "a b c " * 5_000_000}),
        "tokenizing a million tokens": ("/tokenize", {"prompt": " a" * 10**6}),
        "PNG of 1 x 20,000,000": (CHAT, seeing((1, 20_000_000), "1", "PNG")),
        "WebP of 64 megapixels": (
            CHAT,
            seeing((8000, 8000), "RGB", "WEBP", lossless=True, method=0),
        ),
    }


async def stream(session: aiohttp.ClientSession, model: str, times: list[float]) -> None:
    """Notes when each token comes."""
    body = {"model": model, "prompt": "Once", "stream": True, "ignore_eos": True, "max_tokens": 400}
    while True:
        async with session.post(COMPLETIONS, json=body, raise_for_status=True) as response:
            async for line in response.content:
                assert b'"error"' not in line, line
                times.append(time.monotonic())


async def newcomers(session: aiohttp.ClientSession, model: str, times: list[float]) -> None:
    """Notes when each new request has been accepted."""
    body = {"model": model, "prompt": "Hello", "stream": True, "max_tokens": 1}
    while True:
        async with session.post(COMPLETIONS, json=body, raise_for_status=True):
            times.append(time.monotonic())
        await asyncio.sleep(0.1)


def longest_gap(times: list[float], began_at: float) -> float:
    moments = [began_at, *(each for each in times if each > began_at), time.monotonic()]
    return max(later - earlier for earlier, later in pairwise(moments))


async def run_case(
    session: aiohttp.ClientSession, path: str, body: dict[str, Any]
) -> tuple[str, float, float]:
    data, model = json.dumps(body).encode(), body.get("model", "smollm")
    tokens: list[float] = []
    acceptances: list[float] = []
    async with asyncio.TaskGroup() as tasks:
        watchers = [
            tasks.create_task(stream(session, model, tokens)),
            tasks.create_task(newcomers(session, model, acceptances)),
        ]
        while not (tokens and acceptances):
            await asyncio.sleep(0.05)
        began_at, outcome = time.monotonic(), "left"
        with suppress(TimeoutError):
            async with asyncio.timeout(STAY_SECONDS):
                headers = {"Content-Type": "application/json"}
                async with session.post(path, data=io.BytesIO(data), headers=headers) as response:
                    await response.read()
                    outcome = str(response.status)
        await asyncio.sleep(AFTERMATH_SECONDS)
        for watcher in watchers:
            watcher.cancel()
    return outcome, longest_gap(tokens, began_at), longest_gap(acceptances, began_at)


async def check(url: str, chosen: dict[str, tuple[str, dict[str, Any]]]) -> bool:
    worst = 0.0
    print(f"{'request':34}{'outcome':>8}{'pause':>8}{'wait':>8}")
    async with aiohttp.ClientSession(url) as session:
        for name, (path, body) in chosen.items():
            outcome, pause, wait = await run_case(session, path, body)
            print(f"{name:34}{outcome:>8}{pause:8.2f}{wait:8.2f}", flush=True)
            worst = max(worst, pause, wait)
    return worst < MAX_PAUSE_SECONDS


def main() -> None:
    words = sys.argv[1:] or [""]
    chosen = {name: case for name, case in cases().items() if any(w in name for w in words)}
    with TemporaryDirectory() as folder:
        paths = {"smollm": SMOLLM, "seeing": tiny_vision_checkpoint(Path(folder) / "seeing")}
        models = [{"id": name, "path": str(path)} for name, path in paths.items()]
        (listing := Path(folder) / "models.json").write_text(json.dumps({"models": models}))
        with Server("--models-config", listing, "--disable-access-log") as server:
            has_passed = asyncio.run(check(server.url, chosen))
    sys.exit(None if has_passed else f"A bystander waited {MAX_PAUSE_SECONDS:g} s or more.")


if __name__ == "__main__":
    main()
