"""The soak: overloads a real server with mixed requests, and abandons a third of them.

    python -m scripts.checks.soak [--requests 5000] [--model ID | --tiny FAMILY]

It passes if every answer equals that of the same request run alone, every KV block comes back,
no process is restarted, and memory is flat after the warm-up.
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import aiohttp

from despina.clients.bench.prompts import random_prompt
from tests.support.families import CASES, write_case
from tests.support.gateway import Client
from tests.support.server import Server

BATCH_SIZE = 16
NUM_CLIENTS = 10 * BATCH_SIZE
NUM_CASES = 96
MAX_MEMORY_GROWTH = 0.03
SERVER_FLAGS = (
    *("--max-num-seqs", BATCH_SIZE, "--max-model-len", 512, "--max-sessions", 8),
    *("--scheduling-policy", "priority", "--disable-access-log"),
)

#: Each case gets one of these, and so takes another path through the engine.
FLAVOURS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 1, "top_k": 20, "repetition_penalty": 1.2},
    {"temperature": 1, "n": 2},
    {"temperature": 0, "stop": [".", " the"]},
    {"temperature": 0.7, "return_token_ids": True, "logit_bias": {"100": 5}},
    {"temperature": 0.7, "structured_outputs": {"regex": "[a-z ]{5,40}\\."}},
    {"temperature": 0, "logprobs": 1},
]


class Case(NamedTuple):
    path: str
    body: dict[str, Any]


@dataclass
class Choice:
    text: str = ""
    logprobs: list[float] = field(default_factory=list)
    finish_reason: str | None = None


@dataclass
class Answer:
    """A reply of either route, streamed or plain, folded into one shape."""

    choices: dict[int, Choice] = field(default_factory=dict)

    def add(self, reply: dict[str, Any]) -> None:
        if "error" in reply:
            raise aiohttp.ClientError(reply["error"]["message"])
        for part in reply["choices"]:
            choice = self.choices.setdefault(part["index"], Choice())
            message = part.get("delta") or part.get("message") or {}
            scores = part.get("logprobs") or {}
            choice.text += part.get("text") or message.get("content") or ""
            choice.logprobs += scores.get("token_logprobs") or []
            choice.logprobs += [token["logprob"] for token in scores.get("content") or []]
            choice.finish_reason = part.get("finish_reason") or choice.finish_reason

    def begins(self, whole: "Answer") -> bool:
        return all(whole.choices[i].text.startswith(c.text) for i, c in self.choices.items())


def make_case(rng: random.Random, number: int, openings: list[str]) -> Case:
    prompt = rng.choice(openings) + random_prompt(rng, rng.randint(1, 24))
    body = {"max_tokens": rng.randint(1, 40), "seed": number, **FLAVOURS[number % len(FLAVOURS)]}
    if rng.random() < 0.7:
        return Case("/v1/completions", body | {"prompt": prompt})
    return Case("/v1/chat/completions", body | {"messages": [{"role": "user", "content": prompt}]})


class Soak:
    def __init__(self, server: Server, client: Client, seed: int) -> None:
        self._server = server
        self._client = client
        self._rng = random.Random(seed)
        self._latency = 1.0
        self.outcomes: Counter[str] = Counter()
        self.faults: list[str] = []
        self.resident_mib: list[float] = []

    async def run(self, num_requests: int) -> None:
        openings = ["", "", *(random_prompt(self._rng, 34) for _ in range(3))]
        cases = [make_case(self._rng, number, openings) for number in range(NUM_CASES)]
        solo = [(case, await self._alone(case)) for case in cases]
        work = iter(self._rng.choices(solo, k=num_requests))
        sampler = asyncio.create_task(self._sample_memory())
        await asyncio.gather(*(self._keep_sending(work) for _ in range(NUM_CLIENTS)))
        sampler.cancel()

    async def _alone(self, case: Case) -> Answer:
        answer = Answer()
        await self._send(case, {"cache_salt": str(case.body["seed"])}, answer)
        return answer

    async def _keep_sending(self, work: Iterator[tuple[Case, Answer]]) -> None:
        for case, expected in work:
            try:
                self.outcomes[await self._try(case, expected)] += 1
            except aiohttp.ClientError as error:
                self.faults.append(f"A request failed: {error}")

    async def _try(self, case: Case, expected: Answer) -> str:
        rng, answer, began_at = self._rng, Answer(), time.monotonic()
        extras = {"stream": rng.random() < 0.6, "priority": -(rng.random() < 0.05)}
        session = f"session-{rng.randrange(16)}" if rng.random() < 0.2 else ""
        if rng.random() >= 1 / 3:
            await self._send(case, extras, answer, session)
            self._latency = time.monotonic() - began_at
            self._check(answer == expected, case)
            return "completed"
        # A moment by the clock mostly falls in the queue, so half leave after a count of chunks.
        patience = rng.uniform(0, self._latency) if rng.random() < 0.5 else None
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                extras["stream"] |= patience is None
                await self._send(case, extras, answer, session, max_chunks=rng.randint(1, 8))
        self._check(answer.begins(expected), case)
        if answer == expected:
            return "ended before it could be abandoned"
        has_text = any(choice.text for choice in answer.choices.values())
        return "abandoned after some text" if has_text else "abandoned before any text"

    async def _send(
        self,
        case: Case,
        extras: dict[str, Any],
        answer: Answer,
        session: str = "",
        max_chunks: int = sys.maxsize,
    ) -> None:
        body, headers = case.body | extras, {"X-Session-Id": session}
        async with self._client.http.post(case.path, json=body, headers=headers) as response:
            if response.content_type != "text/event-stream":
                answer.add(await response.json())
                return
            async for line in response.content:
                if line.startswith(b"data: {"):
                    answer.add(json.loads(line.removeprefix(b"data: ")))
                    if not (max_chunks := max_chunks - 1):
                        response.close()
                        return

    def _check(self, is_right: bool, case: Case) -> None:
        if not is_right:
            self.faults.append(f"A wrong answer to {json.dumps(case.body)}")

    async def _sample_memory(self) -> None:
        while True:
            processes = self._server.processes
            self.resident_mib.append(sum(p.memory_info().rss for p in processes) / 2**20)
            await asyncio.sleep(1)


async def soak(server: Server, arguments: argparse.Namespace) -> list[str]:
    """Prints the figures, and returns the faults."""
    pids, began_at = set(server.pids), time.monotonic()
    options = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
    async with Client(server.url, **options) as client, asyncio.timeout(arguments.timeout):
        run = Soak(server, client, arguments.seed)
        await run.run(arguments.requests)
        await client.wait_for_status(queue_depth=0)
        status = await client.get("/v1/status")
        preemptions = await client.metric("vllm:num_preemptions_total")
    # The first quarter is the warm-up.
    quarter = max(1, len(run.resident_mib) // 4)
    warm = statistics.median(run.resident_mib[quarter : 2 * quarter] or run.resident_mib)
    last = statistics.median(run.resident_mib[-quarter:])
    print(f"{arguments.requests} requests from {NUM_CLIENTS} clients: {dict(run.outcomes)}")
    print(f"{time.monotonic() - began_at:.0f} s, {preemptions:.0f} preemptions")
    print(f"KV blocks still held: {status['kv_blocks_used']} of {status['kv_blocks_total']}")
    print(f"Resident memory: {warm:.0f} MiB in the second quarter, {last:.0f} MiB in the last")
    checks = {
        "KV blocks were not returned.": status["kv_blocks_used"] == 0,
        "A process was restarted.": set(server.pids) == pids and status["healthy"],
        "Memory grew after the warm-up.": last <= warm * (1 + MAX_MEMORY_GROWTH),
        "Nothing was preempted. Lower --kv-cache-memory-bytes.": preemptions > 0,
        "The server logged a traceback.": "Traceback" not in server.log,
    }
    return run.faults + [fault for fault, holds in checks.items() if not holds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tiny", choices=CASES, metavar="FAMILY", help="a random model instead")
    parser.add_argument("--kv-cache-memory-bytes", default="16MiB")
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--timeout", type=float, default=600, help="seconds that count as a hang")
    arguments = parser.parse_args()
    pool = ("--kv-cache-memory-bytes", arguments.kv_cache_memory_bytes)
    with ExitStack() as stack:
        if arguments.tiny:
            folder = Path(stack.enter_context(TemporaryDirectory())) / arguments.tiny
            arguments.model = write_case(folder, arguments.tiny)
        server = stack.enter_context(Server(arguments.model, *pool, *SERVER_FLAGS))
        try:
            faults = asyncio.run(soak(server, arguments))
        except TimeoutError:
            faults = [f"It had not ended after {arguments.timeout:g} seconds."]
        if faults:
            sys.exit("\n".join([f"FAILED, with {len(faults)} faults:", *faults[:10]]))
    print("Passed.")


if __name__ == "__main__":
    main()
