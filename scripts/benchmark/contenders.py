"""The servers under comparison. Each is started afresh for a workload, and set up for it."""

import asyncio
import json
import subprocess
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from despina.clients.bench.load import measure
from despina.clients.bench.report import BenchReport
from despina.clients.bench.settings import BenchSettings
from despina.clients.bench.timing import Timing
from despina.machine import available_cpus
from despina.supervisor.processes import ending_of
from scripts.benchmark.workloads import Workload
from tests.support.ports import free_ports
from tests.support.server import Server, wait_for

NO_DRAFTS = {"force_disable_sp_run": True}
#: What a server does once it is idle must not slow the next one down.
SETTLING_SECONDS = 1.0


@dataclass(frozen=True)
class Contender:
    #: Sends the prompts all at once, and asks for this many tokens from each.
    run: Callable[[list[str], int], BenchReport]
    pids: list[int]
    #: Computes a prompt once, and gives every slot a copy of its KV.
    fill_slots: Callable[[str], None] | None = None
    #: Of a server.
    url: str | None = None
    #: Of a contender that has no server: a prompt's greedy continuation, of so many tokens.
    complete: Callable[[str, int], str] | None = None

    def check_text(self, name: str) -> None:
        """A contender that writes nonsense is no fair peer, however fast it is."""
        prompt, length = "The capital of France is", 16
        if self.complete:
            text = self.complete(prompt, length)
        else:
            fields = {"prompt": prompt, "max_tokens": length, "temperature": 0}
            text = post(f"{self.url}/v1/completions", **fields)["choices"][0]["text"]
        if "Paris" not in text:
            raise SystemExit(f"For the capital of France, {name} wrote {text!r}.")

    def prime(self, prompts: list[str]) -> list[str]:
        """Fills the cache, and returns the prompts that it now holds."""
        if self.fill_slots is None:
            self.run(list(dict.fromkeys(prompts)), 1)
            return prompts
        # That saves many minutes, and costs the same to decode.
        self.fill_slots(prompts[0])
        return prompts[:1] * len(prompts)

    def memory_bytes(self) -> int:
        uses = [psutil.Process(pid).memory_full_info() for pid in self.pids]
        # PSS would halve the weights that a peer shares with its twin in another setting.
        return uses[0].rss if len(uses) == 1 else sum(use.pss for use in uses)


def run_load(settings: BenchSettings, prompts: list[str] | None = None) -> BenchReport:
    report = asyncio.run(measure(settings, prompts))
    if report.errors:
        raise SystemExit(f"A request failed: {report.errors[0]}")
    return report


def over_http(url: str, **fields: object) -> Callable[[list[str], int], BenchReport]:
    def run(prompts: list[str], num_tokens: int) -> BenchReport:
        settings = BenchSettings(
            url=url, streams=len(prompts), output_tokens=num_tokens, warmup=False, **fields
        )
        return run_load(settings, prompts)

    return run


@contextmanager
def despina(model: str, quantization: str) -> Iterator[Contender]:
    """With its defaults, but no drafts, as the peers have none. It samples at temperature 1."""
    with Server(model, "--quantization", quantization) as server:
        yield Contender(over_http(server.url, extra_body=NO_DRAFTS), server.pids, url=server.url)


@contextmanager
def llama_server(
    program: Path, gguf: Path, workload: Workload, flash_attention: str, *more_flags: str
) -> Iterator[Contender]:
    """llama.cpp's server, or ik_llama.cpp's. Greedy, which is their cheapest sampling."""
    # Some tokenizers split a few of the prompts' words in two.
    slot_tokens = -(-workload.context_length * 9 // 8 // 256) * 256
    flags = {
        "--model": gguf.absolute(),
        "--threads": available_cpus(),
        "--parallel": workload.streams,
        "--ctx-size": workload.streams * slot_tokens,
        "--flash-attn": flash_attention,
        "--cache-ram": 0,
    }
    words = [*chain(*flags.items()), *more_flags]

    def fill_slots(prompt: str) -> None:
        post(f"{url}/completion", prompt=prompt, n_predict=1, id_slot=0)
        for slot in range(workload.streams):
            post(f"{url}/slots/{slot}?action={'restore' if slot else 'save'}", filename="kv")

    with (
        TemporaryDirectory() as folder,
        # ik_llama.cpp leaves a log in its working folder.
        ggml_server(program, *words, "--slot-save-path", folder, cwd=folder) as (url, pid),
    ):
        yield Contender(over_http(url, temperature=0), [pid], fill_slots, url)


@contextmanager
def ggml_server(program: Path, *flags: object, cwd: str | None = None) -> Iterator[tuple[str, int]]:
    """The URL and the process id of llama.cpp's server, or one of its kin, once it is ready."""
    [port] = free_ports(1)
    url = f"http://127.0.0.1:{port}"
    command = [*map(str, (program.absolute(), "--host", "127.0.0.1", "--port", port, *flags))]
    with running(command, cwd=cwd, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        wait_for(lambda: process.poll() is not None or is_healthy(url))
        if (status := process.poll()) is not None:
            raise SystemExit(f"`{' '.join(command)}` {ending_of(status)}.")
        yield url, process.pid


@contextmanager
def openvino(
    python: Path, gguf: Path, workload: Workload, batched_tokens: int
) -> Iterator[Contender]:
    """Greedy, and timed inside its own process, with no server and no detokenizing."""
    worker = Path(__file__).with_name("openvino_worker.py")
    caches_prefixes = workload.counts == "decode" or len(workload.turns) > 1
    arguments = (worker, gguf, available_cpus(), batched_tokens, caches_prefixes)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with running([python, *map(str, arguments)], **pipes) as process:

        def ask(prompts: list[str], num_tokens: int) -> tuple[list[dict], str]:
            print(json.dumps([prompts, num_tokens]), file=process.stdin, flush=True)
            line = next(line for line in process.stdout if line.startswith("timings "))
            return json.loads(line.removeprefix("timings "))

        def run(prompts: list[str], num_tokens: int) -> BenchReport:
            timings = [Timing(**each) for each in ask(prompts, num_tokens)[0]]
            return BenchReport.of(gguf.name, len(prompts), timings, [])

        yield Contender(run, [process.pid], complete=lambda text, count: ask([text], count)[1])


@contextmanager
def running(command: list[object], **options: object) -> Iterator[subprocess.Popen]:
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def post(url: str, **body: object) -> dict:
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as response:
        return json.load(response)


def is_healthy(url: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
        return True
    return False
