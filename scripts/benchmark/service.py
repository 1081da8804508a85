"""What a user of the running server feels, beyond its throughput. Each figure is a median."""

import json
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from despina.clients.bench.prompts import random_prompt
from despina.clients.bench.report import BenchReport
from despina.clients.bench.settings import BenchSettings
from despina.convert import SourceSettings, prepare
from despina.machine import cache_dir
from despina.runners import open_runner
from despina.runners.direct import DirectBatch
from despina.runners.interface import Runner
from despina.settings import DecoderSettings
from scripts.benchmark.contenders import (
    NO_DRAFTS,
    SETTLING_SECONDS,
    Contender,
    despina,
    over_http,
    run_load,
)
from scripts.benchmark.limits import Limit, Machine
from scripts.benchmark.workloads import WORKLOADS, decode_rate
from tests.support.server import Server

PROSE = Path("tests/data/reference/prose.txt")
CODE = Path("despina/engine/rate.py")
IDLE_SECONDS = 20
# It cannot be completed within the reply, so both sides of the comparison run equally long.
LONG_LIST = {
    "type": "array",
    "minItems": 100,
    "items": {
        "type": "object",
        "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
        "required": ["name", "age"],
    },
}
FREE_QUESTIONS = (
    "Write a story about a lighthouse keeper.",
    "Explain how a sailing boat can move against the wind.",
    "What should I think about before getting a dog?",
)


class Service:
    def __init__(self, server: Server, model: str, rounds: int) -> None:
        self._server = server
        self._model = model
        self._rounds = rounds
        self._rng = random.Random(0)
        self._send = over_http(server.url)

    def idle(self) -> dict:
        def cpu_seconds() -> float:
            return sum(sum(process.cpu_times()[:2]) for process in self._server.processes)

        time.sleep(1)  # Lets the start-up's own work end.
        before = cpu_seconds()
        time.sleep(IDLE_SECONDS)
        return {"percent of a core": 100 * (cpu_seconds() - before) / IDLE_SECONDS}

    def memory(self) -> dict:
        self._send(self._prompts(16, 256), 128)
        time.sleep(SETTLING_SECONDS)
        total = Contender(self._send, self._server.pids).memory_bytes()
        maps = [each for one in self._server.processes for each in one.memory_maps(grouped=False)]
        pool = max(maps, key=lambda each: each.size).pss  # It has addresses for its whole budget.
        weights = sum(each.pss for each in maps if Path(each.path).is_relative_to(cache_dir()))
        return {"all processes, MB": total / 1e6, "overhead, MB": (total - pool - weights) / 1e6}

    def next_turn(self) -> dict:
        def once() -> dict:
            messages = [{"role": "user", "content": self._prompts(1, 1970)[0]}]
            cold = self._chat(messages, 1)
            _, reply = self._server.post("/v1/chat/completions", messages=messages, max_tokens=24)
            messages += [
                reply["choices"][0]["message"],
                {"role": "user", "content": "Tell me more."},
            ]
            cold_ms, warm_ms = (r.time_to_first_token.max for r in (cold, self._chat(messages, 1)))
            return {"cold, ms": cold_ms, "next turn, ms": warm_ms, "ratio": cold_ms / warm_ms}

        return self._medians(once)

    def gaps(self) -> dict:
        def once(streams: int) -> dict:
            return gaps_beside_a_long_prompt(self._server.url, self._rng, streams, 160, {})

        return {n: self._medians(lambda n=n: once(n)) for n in (1, 4, 16)}

    def overhead(self) -> dict:
        model = prepare(self._model, SourceSettings())
        runner = open_runner(model.folder, model.manifest, DecoderSettings())
        crowd = WORKLOADS["crowd"]
        [(num_inputs, num_outputs)] = crowd.turns

        def once() -> dict:
            bare = _bare_throughput(runner, crowd.streams, num_inputs, num_outputs)
            served = crowd.score(
                [self._send(self._prompts(crowd.streams, num_inputs), num_outputs)]
            )
            return {"bare runner": bare, "served": served, "percent": 100 * (1 - served / bare)}

        return self._medians(once)

    def drafts(self) -> dict:
        text = " ".join(PROSE.read_text(encoding="utf-8").split()[:150])
        code = CODE.read_text(encoding="utf-8")
        edit = f"Rename the class Rate to Meter. Give the whole file.\n```python\n{code}```"
        tasks = {
            "copy": [_asking(f"Repeat this text exactly, and write nothing else:\n\n{text}", 200)],
            # Left to open its reply, this small model describes the file instead of editing it.
            "edit": [_asking(edit, 200, opening=f"```python\n{code.splitlines()[0]}")],
            "free text": [_asking(question, 96) for question in FREE_QUESTIONS],
        }
        return {
            name: self._medians(lambda chats=chats: self._time_drafts(chats))
            for name, chats in tasks.items()
        }

    def grammar(self) -> dict:
        schema = {"structured_outputs": {"json": LONG_LIST}, "ignore_eos": False}
        held = over_http(self._server.url, extra_body=NO_DRAFTS | schema)
        free = over_http(self._server.url, extra_body=NO_DRAFTS)

        def once(streams: int) -> dict:
            rates = [decode_rate(send(self._prompts(streams, 16), 64)) for send in (free, held)]
            return {"free": rates[0], "schema": rates[1], "percent": 100 * rates[1] / rates[0]}

        return {n: self._medians(lambda n=n: once(n)) for n in (1, 16)}

    def streams(self) -> dict:
        def once(streams: int) -> dict:
            report = self._send(self._prompts(streams, 32), 24 + streams // 2)
            return {"decode": decode_rate(report), "gap, ms": report.inter_token.p50}

        return {n: self._medians(lambda n=n: once(n)) for n in (1, 2, 4, 8, 16, 32, 64)}

    def lengths(self) -> dict:
        def once(length: int) -> dict:
            report = self._send(self._prompts(1, length), 24)
            return {
                "first token, ms": report.time_to_first_token.max,
                "decode": decode_rate(report),
            }

        return {n: self._medians(lambda n=n: once(n)) for n in (256, 1000, 2000, 4000, 8000)}

    def _time_drafts(self, chats: list[dict]) -> dict:
        seconds, texts = {True: 0.0, False: 0.0}, {True: [], False: []}
        for chat in chats:
            for is_off in (True, False):
                began_at = time.perf_counter()
                _, reply = self._server.post(
                    "/v1/chat/completions",
                    **chat,
                    temperature=0,
                    cache_salt=str(self._rng.random()),
                    force_disable_sp_run=is_off,
                )
                seconds[is_off] += time.perf_counter() - began_at
                texts[is_off].append(reply["choices"][0]["message"]["content"])
        if texts[True] != texts[False]:
            raise SystemExit(f"Drafts changed an answer: {json.dumps(texts)}")
        return {
            "without, s": seconds[True],
            "with, s": seconds[False],
            "ratio": seconds[True] / seconds[False],
        }

    def _chat(self, messages: list[dict], num_tokens: int) -> BenchReport:
        settings = BenchSettings(
            url=self._server.url,
            model=self._model,
            endpoint="chat",
            output_tokens=num_tokens,
            warmup=False,
            extra_body={"messages": messages},
        )
        return run_load(settings, [""])

    def _prompts(self, count: int, length: int) -> list[str]:
        return [random_prompt(self._rng, length) for _ in range(count)]

    def _medians(self, once: Callable[[], dict]) -> dict:
        return medians(once, self._rounds)


#: In order: memory is read before the others fill the pool.
FIGURES = (
    "idle",
    "memory",
    "overhead",
    "next_turn",
    "gaps",
    "drafts",
    "grammar",
    "streams",
    "lengths",
)


def medians(once: Callable[[], dict], rounds: int) -> dict:
    runs = [once() for _ in range(rounds)]
    return {name: round(statistics.median(run[name] for run in runs), 2) for name in runs[0]}


def gaps_beside_a_long_prompt(
    url: str, rng: random.Random, streams: int, num_tokens: int, fields: dict
) -> dict:
    # Greedy, since a sampled token is often half a character, which would count as a double gap.
    send = over_http(url, temperature=0, extra_body=NO_DRAFTS | fields)
    alone = send([random_prompt(rng, 32) for _ in range(streams)], 32)
    with ThreadPoolExecutor() as pool:
        streaming = pool.submit(send, [random_prompt(rng, 32) for _ in range(streams)], num_tokens)
        time.sleep(1.25 * alone.time_to_first_token.max / 1000)
        first_token = send([random_prompt(rng, 2000)], 1).time_to_first_token.max
        usual, longest = 1000 * streams / decode_rate(alone), streaming.result().inter_token.max
    return {
        "usual gap, ms": usual,
        "longest gap, ms": longest,
        "ratio": longest / usual,
        "the prompt's first token, ms": first_token,
    }


def warm_start(model: str, rounds: int) -> dict:
    def once() -> dict:
        began_at = time.perf_counter()
        with Server(model):
            return {"seconds": time.perf_counter() - began_at}

    return medians(once, rounds)


def swap(models: tuple[str, str], rounds: int) -> dict:
    """Until the first token of a model that must take the other's place."""
    with Server(*models, "--max-loaded-models", 1) as server:

        def seconds_for(model: str) -> float:
            began_at = time.perf_counter()
            status, reply = server.post("/v1/completions", model=model, prompt="Hi", max_tokens=1)
            if status != 200:
                raise SystemExit(f"{model} did not load: {reply}")
            return time.perf_counter() - began_at

        def once() -> dict:
            return {f"to {model}, s": seconds_for(model) for model in reversed(models)}

        once()  # A model's first load packs its weights.
        return medians(once, rounds)


def bandwidth(models: tuple[str, ...], rounds: int) -> dict:
    """One stream's decoding at 8 bits, as a share of what the memory could deliver just before."""
    rng, [(num_inputs, num_outputs)] = random.Random(0), WORKLOADS["solo"].turns

    def figures(model: str) -> dict:
        prepared = prepare(model, SourceSettings(quantization="int8"))
        graph = prepared.manifest.graph_path(prepared.folder)
        with despina(model, "int8") as server:

            def once() -> dict:
                least = Limit(graph, Machine.measure()).seconds(1, 1, num_inputs + num_outputs / 2)
                rate = decode_rate(server.run([random_prompt(rng, num_inputs)], num_outputs))
                return {"tokens a second": rate, "percent of the bandwidth": 100 * rate * least}

            server.run(["Hi"], num_outputs)
            return medians(once, rounds)

    return {model: figures(model) for model in models}


def _asking(question: str, max_tokens: int, opening: str = "") -> dict:
    messages = [{"role": "user", "content": question}]
    if not opening:
        return {"messages": messages, "max_tokens": max_tokens}
    messages.append({"role": "assistant", "content": opening})
    return {"messages": messages, "max_tokens": max_tokens, "continue_final_message": True}


def _bare_throughput(runner: Runner, streams: int, prompt_len: int, num_tokens: int) -> float:
    """The workload's runs and nothing else: each prompt whole, then all streams in step."""
    batch, prompt = DirectBatch(runner), range(100, 100 + prompt_len)
    began_at = time.perf_counter()
    for stream in range(streams):
        batch.run([*[[]] * stream, prompt])
    for token_id in range(num_tokens - 1):
        batch.run([[token_id]] * streams)
    return streams * num_tokens / (time.perf_counter() - began_at)
