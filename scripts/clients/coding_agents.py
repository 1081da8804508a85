"""Has real coding agents read a file, edit it and answer, and measures how much they find cached.

    python -m scripts.clients.coding_agents [AGENT ...]

It starts its own server on loopback, with a model whose replies are scripted: what is checked is
the protocol, not a model's skill. Each agent is installed once under Despina's cache folder, and
runs in a new home folder with its telemetry and update checks off.
"""

import argparse
import asyncio
import json
import os
import sys
import tempfile
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import aiohttp
from aiohttp import web
from aiohttp.test_utils import TestServer

from despina.machine import cache_dir
from scripts.clients.run import CHECKS, NO_TELEMETRY, install_node, install_python
from tests.support import gateway
from tests.support.scripted import scripted_checkpoint
from tests.support.scripts import tool_call
from tests.support.server import Server

MODEL = "scripted"
CONTEXT_LENGTH = 131072
LEAST_CACHED = 0.95
TIMEOUT_SECONDS = 300
ANSWER = "The note is mended."


class Task(NamedTuple):
    """Three cues of the scripted model: the request, the file's word, and the word after it."""

    request: str
    before: str
    after: str


class Run(NamedTuple):
    command: list[str | Path]
    variables: dict[str, str]
    typed: str = ""


def call(name: str, **arguments: str) -> list[str]:
    return tool_call(name, f' "arguments": {json.dumps(arguments)}}}\n')


def codex(installed: Path, home: Path, url: str, task: Task) -> Run:
    (home / "config.toml").write_text(f"""
model = "{MODEL}"
model_provider = "despina"
model_context_window = {CONTEXT_LENGTH}
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false
features.apps = false

[model_providers.despina]
name = "Despina"
base_url = "{url}/v1"
""")
    options = ["--skip-git-repo-check", "--sandbox", "workspace-write"]
    command = [installed / "node_modules/.bin/codex", "exec", *options, task.request]
    return Run(command, {"CODEX_HOME": str(home)})


def claude_wire(installed: Path, home: Path, url: str, task: Task) -> Run:
    command = [sys.executable, CHECKS / "check_claude_wire.py", task.request]
    return Run(command, {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_MODEL": MODEL})


def opencode(installed: Path, home: Path, url: str, task: Task) -> Run:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1"},
        "models": {MODEL: {"limit": {"context": CONTEXT_LENGTH, "output": 4096}}},
    }
    config = {"provider": {"despina": provider}, "model": f"despina/{MODEL}", "share": "disabled"}
    switches = ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS")
    variables = {f"OPENCODE_DISABLE_{name}": "1" for name in switches}
    # The package that npm chose for this machine has the program.
    program = min(installed.glob("node_modules/opencode-linux-*/bin/opencode"))
    command = [program, "run", "--title", "check", task.request]
    return Run(command, variables | {"OPENCODE_CONFIG_CONTENT": json.dumps(config)})


def aider(installed: Path, home: Path, url: str, task: Task) -> Run:
    name = f"openai/{MODEL}"
    facts = {"litellm_provider": "openai", "mode": "chat", "max_input_tokens": CONTEXT_LENGTH}
    (home / ".aider.model.metadata.json").write_text(json.dumps({name: facts}))
    (home / ".aider.model.settings.yml").write_text(f"- name: {name}\n  reminder: none\n")
    command = [installed / "bin/aider", "--model", name, "--no-git", "--no-pretty", "--yes-always"]
    command += ["--no-analytics", "--no-check-update", "--no-show-release-notes"]
    command += ["--no-show-model-warnings", "note.txt"]
    variables = {"OPENAI_API_BASE": f"{url}/v1", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    # It has no tools: it shows the model the file, and finds the edit in the reply.
    return Run(command, variables, typed=f"{task.request}\n{task.before}\n")


class Agent(NamedTuple):
    install: Callable[[Path], None]
    run: Callable[[Path, Path, str, Task], Run]
    task: Task
    #: What the model says to the task's first two cues.
    reading: list[str]
    editing: list[str]


AGENTS = {
    "codex": Agent(
        lambda home: install_node("@openai/codex@0.177.3", home),
        codex,
        Task("qcodex", "qapple", "qpear"),
        call("exec_command", cmd="cat note.txt"),
        call("exec_command", cmd="sed -i s/qapple/qpear/ note.txt"),
    ),
    "claude-wire": Agent(
        lambda home: None,
        claude_wire,
        Task("qclaude", "qnorth", "qsouth"),
        call("Read", file_path="note.txt"),
        call("Edit", file_path="note.txt", old_string="qnorth", new_string="qsouth"),
    ),
    "opencode": Agent(
        lambda home: install_node("opencode-ai@1.19.5", home),
        opencode,
        Task("qopen", "qgreen", "qblue"),
        call("read", filePath="note.txt"),
        call("edit", filePath="note.txt", oldString="qgreen", newString="qblue"),
    ),
    "aider": Agent(
        lambda home: install_python("aider-chat==0.86.2", home),
        aider,
        Task("qaider", "qwinter", "qsummer"),
        ["I have ", "read it."],
        [ANSWER, "\n\nnote.txt\n```\n", "qsummer\n```\n"],
    ),
}


class Turn(NamedTuple):
    num_tokens: int
    num_cached: int


class Meter:
    """Passes an agent's requests on one at a time, and reads the server's counters after each."""

    def __init__(self, server: gateway.Client) -> None:
        self.turns: list[Turn] = []
        self.failures: list[str] = []
        self._server = server
        self._lock = asyncio.Lock()

    async def relay(self, request: web.Request) -> web.Response:
        headers = {k: v for k, v in request.headers.items() if k.lower() != "content-length"}
        async with self._lock:
            before = await self._counters()
            reply = await self._server.send(
                request.method, request.path_qs, headers=headers, data=await request.read()
            )
            turn = Turn(
                *(now - then for now, then in zip(await self._counters(), before, strict=True))
            )
        self.turns += [turn] * bool(turn.num_tokens)
        if not reply.ok:
            self.failures.append(f"{request.method} {request.path}: {await reply.text()}")
        return web.Response(
            status=reply.status, text=await reply.text(), content_type=reply.content_type
        )

    async def _counters(self) -> list[int]:
        names = ("vllm:prefix_cache_queries_total", "vllm:prefix_cache_hits_total")
        return [int(await self._server.metric(name)) for name in names]


async def output_of(run: Run, folder: Path, home: Path) -> str:
    variables = {"PATH": os.environ["PATH"], "HOME": str(home), "OPENAI_API_KEY": "unused"}
    process = await asyncio.create_subprocess_exec(
        *run.command,
        cwd=folder,
        env=variables | NO_TELEMETRY | run.variables,
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    timer = asyncio.get_running_loop().call_later(TIMEOUT_SECONDS, process.terminate)
    output, _ = await process.communicate(run.typed.encode())
    timer.cancel()
    return output.decode(errors="replace")


async def passes(name: str, server_url: str, scratch: Path) -> bool:
    agent, installed = AGENTS[name], cache_dir() / "clients" / name
    agent.install(installed)
    folder, home = scratch / name / "project", scratch / name / "home"
    folder.mkdir(parents=True)
    home.mkdir()
    (note := folder / "note.txt").write_text(f"{agent.task.before}\n")

    async with gateway.Client(server_url, timeout=aiohttp.ClientTimeout()) as server:
        meter, app = Meter(server), web.Application(client_max_size=2**25)
        app.router.add_route("*", "/{path:.*}", meter.relay)
        async with TestServer(app) as front:
            run = agent.run(installed, home, f"http://127.0.0.1:{front.port}", agent.task)
            output = await output_of(run, folder, home)

    shares = [turn.num_cached / earlier.num_tokens for earlier, turn in pairwise(meter.turns)]
    least = min([*shares, 1]) if shares else 0
    is_done = note.read_text() == f"{agent.task.after}\n" and ANSWER in output
    passed = is_done and not meter.failures and least >= LEAST_CACHED
    if not passed:
        print(output, *meter.failures, sep="\n", file=sys.stderr)
    sizes = ", ".join(f"{turn.num_tokens:,}" for turn in meter.turns)
    verdict = "passed" if passed else "FAILED"
    print(f"{name:12}{verdict}: prompts of {sizes} tokens, {least:.1%} or more cached", flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("agents", nargs="*", metavar="AGENT", help=", ".join(AGENTS))
    names = parser.parse_args().agents or list(AGENTS)
    if unknown := set(names).difference(AGENTS):
        parser.error(f"unknown agent {min(unknown)}; choose from {', '.join(AGENTS)}")

    scripts: dict[str, str | list[str]] = {}
    for agent in AGENTS.values():
        scripts |= zip(agent.task, (agent.reading, agent.editing, ANSWER), strict=True)
    with tempfile.TemporaryDirectory() as scratch:
        model = scripted_checkpoint(Path(scratch, MODEL), scripts, context_length=CONTEXT_LENGTH)
        flags = ("--max-model-len", CONTEXT_LENGTH, "--kv-cache-memory-bytes", "256MiB")
        with Server(model, *flags, env={"DESPINA_CACHE_DIR": f"{scratch}/cache"}) as server:
            results = [asyncio.run(passes(name, server.url, Path(scratch))) for name in names]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
