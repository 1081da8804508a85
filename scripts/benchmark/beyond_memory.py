"""Converts and serves a random mixture of Qwen3-30B-A3B's shape in less memory than it takes.

    python -m scripts.benchmark.beyond_memory [--llama-server PATH]
    python -m scripts.benchmark.beyond_memory --layers 48 --memory-gb 8

By default it has half its file's size, and its answer is compared with the one in ample memory.
Every expert is as likely to be chosen as any other, which is the worst case. It must run as root,
with version 1 of the cgroup memory controller.
"""

import argparse
import os
import random
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path

import psutil

from despina.clients.bench.prompts import random_prompt
from despina.convert import SourceSettings, prepare
from despina.errors import in_units
from scripts.benchmark.contenders import NO_DRAFTS, llama_server, over_http
from scripts.benchmark.large_model import measure_conversion
from scripts.benchmark.random_gguf import random_gguf
from scripts.benchmark.workloads import WORKLOADS, decode_rate
from tests.support.server import Server, wait_for

_PROMPT_TOKENS, _REPLY_TOKENS = 400, 32
#: A reply that looped would need few experts.
_ANY_TOKEN = {"top_k": 0, "top_p": 1, "min_p": 0, **NO_DRAFTS}
_FIRST_TOKEN = WORKLOADS["first token"]
#: Processes that are started within it stay in its memory group.
Limit = Callable[[], AbstractContextManager[None]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=7)
    parser.add_argument("--memory-gb", type=float)
    parser.add_argument("--llama-server", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    file = random_gguf("qwen3-30b-a3b", args.layers)
    size = file.stat().st_size
    memory = int(args.memory_gb * 1e9) if args.memory_gb else size // 2
    print(f"{file.name}: {in_units(size)}, in {in_units(memory)} of memory", flush=True)
    with ExitStack() as stack:
        ours, theirs = (stack.enter_context(_memory_group(name, memory)) for name in "ab")
        _uncache(file)
        with ours():
            measure_conversion([str(file)])
        model = prepare(str(file), SourceSettings())
        data = model.manifest.graph_path(model.folder).with_suffix(".onnx.data")
        print(f"converted: {in_units(data.stat().st_size)} of disk", flush=True)
        expected = None
        if not args.memory_gb:
            with _despina(file, nullcontext) as server:
                expected = _answer(server)
        _uncache(data)
        server = stack.enter_context(_despina(file, ours))
        answer = _answer(server)
        print(f"It answers {answer['text']!r}.", flush=True)
        if expected:
            assert answer == expected, f"In ample memory it answers {expected}, not {answer}."
            print("Its tokens and logprobs are those that it gives in ample memory.")
        field = {"Despina": (server.url, server.pids)}
        if args.llama_server:
            _uncache(file)
            with theirs():  # Repacking would copy every weight into memory.
                peer = llama_server(args.llama_server, file, _FIRST_TOKEN, "on", "-nr")
                llama = stack.enter_context(peer)
            field["llama.cpp"] = llama.url, llama.pids
        _compare(field, args.rounds)


@contextmanager
def _memory_group(name: str, num_bytes: int) -> Iterator[Limit]:
    """It lies inside this process's own group, whose limits hold too."""
    own = re.search(r":memory:/(.*)", Path("/proc/self/cgroup").read_text())
    if not own:
        raise SystemExit("This machine has no cgroup memory controller of version 1.")
    group = Path("/sys/fs/cgroup/memory", own[1], f"despina-{os.getpid()}-{name}")

    @contextmanager
    def limit() -> Iterator[None]:
        (group / "cgroup.procs").write_text(str(os.getpid()))
        try:
            yield
        finally:
            (group.parent / "cgroup.procs").write_text(str(os.getpid()))

    group.mkdir()
    try:
        (group / "memory.limit_in_bytes").write_text(str(num_bytes))
        yield limit
    finally:
        wait_for(lambda: not (group / "cgroup.procs").read_text())
        group.rmdir()


def _uncache(path: Path) -> None:
    """Pages that are cached already would not count against the limit."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def _despina(file: Path, limit: Limit) -> Iterator[Server]:
    began = time.monotonic()
    with ExitStack() as stack:
        with limit():
            server = stack.enter_context(Server(file))
        said = re.findall(r"The (?:weights take|experts) .*", server.log)
        print(f"ready in {time.monotonic() - began:.0f} s", *said, sep="\n  ", flush=True)
        yield server


def _answer(server: Server) -> dict:
    _, reply = server.post("/v1/completions", prompt="Once", max_tokens=12, seed=1, logprobs=5)
    return reply["choices"][0]


def _compare(field: dict[str, tuple[str, list[int]]], rounds: int) -> None:
    """The contenders take turns, so that all meet the same noise."""
    rng, figures = random.Random(0), defaultdict(list)
    for prompt in (random_prompt(rng, _PROMPT_TOKENS) for _ in range(rounds)):
        for name, (url, pids) in field.items():
            before = _bytes_read(pids)
            report = over_http(url, temperature=1, extra_body=_ANY_TOKEN)([prompt], _REPLY_TOKENS)
            figures["first token, tokens a second", name].append(_FIRST_TOKEN.score([report]))
            figures["reply, tokens a second", name].append(decode_rate(report))
            figures["read from disk, GB", name].append((_bytes_read(pids) - before) / 1e9)
    for (figure, name), values in sorted(figures.items()):
        listed = ", ".join(f"{value:.3g}" for value in values)
        print(f"{figure}, {name}: {statistics.median(values):.3g} ({listed})")


def _bytes_read(pids: list[int]) -> int:
    return sum(psutil.Process(pid).io_counters().read_bytes for pid in pids)


if __name__ == "__main__":
    main()
