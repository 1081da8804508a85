"""Has real coding agents read a file, edit it and answer, and measures how much they find cached.

    python -m scripts.clients.coding_agents [--prefill SECONDS] [AGENT ...]

It starts its own server on loopback, with a model whose replies are scripted: what is checked is
the protocol, not a model's skill. Each agent is installed once under Despina's cache folder, and
runs in a new home folder with its telemetry and update checks off. With --prefill, its first
prompt takes that long, and it must wait without sending the prompt again.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from despina.machine import cache_dir
from despina.telemetry.record import LINE_PREFIX
from scripts.clients.run import NO_TELEMETRY, install_node, install_python
from scripts.clients.slow_prompts import slow_python
from tests.support.scripted import scripted_checkpoint
from tests.support.scripts import tool_call
from tests.support.server import Server

MODEL = "scripted"
CONTEXT_LENGTH = 131072
#: A slow step must stay under --stall-timeout.
STEP_TOKENS = 128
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


def claude(installed: Path, home: Path, url: str, task: Task) -> Run:
    variables = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": "unused",
        "ANTHROPIC_MODEL": MODEL,
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": MODEL,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT_LENGTH),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_AUTOUPDATER": "1",
        "DISABLE_TELEMETRY": "1",
    }
    program = min(installed.glob("node_modules/@anthropic-ai/claude-code-linux-*/claude"))
    return Run([program, "--permission-mode", "acceptEdits", "--print", task.request], variables)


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
        lambda home: install_node("@openai/codex@0.177.4", home),
        codex,
        Task("qcodex", "qapple", "qpear"),
        call("exec_command", cmd="cat note.txt"),
        # The scripted model cannot tell which of two neighbouring cues is the later.
        call("exec_command", cmd="sed -i s/qapple/qpear/ note.txt; cat note.txt"),
    ),
    "claude": Agent(
        lambda home: install_node("@anthropic-ai/claude-code@2.1.358", home),
        claude,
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
    outcome: str
    num_tokens: int
    num_cached: int
    seconds: float

    @classmethod
    def of(cls, line: str) -> "Turn":
        fields = dict(word.split("=", 1) for word in line.split() if "=" in word)
        counts = int(fields["prompt_tokens"]), int(fields["cached_tokens"])
        return cls(fields["outcome"], *counts, int(fields["prefill_ms"]) / 1000)


def output_of(run: Run, folder: Path, home: Path, timeout: float) -> str:
    variables = {"PATH": os.environ["PATH"], "HOME": str(home), "OPENAI_API_KEY": "unused"}
    return subprocess.run(
        ["timeout", str(timeout), *run.command],
        cwd=folder,
        env=variables | NO_TELEMETRY | run.variables,
        input=run.typed,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    ).stdout


def passes(name: str, scratch: Path, prefill_seconds: float) -> bool:
    agent, installed = AGENTS[name], cache_dir() / "clients" / name
    agent.install(installed)
    folder, home = scratch / "project", scratch / "home"
    folder.mkdir(parents=True)
    home.mkdir()
    (note := folder / "note.txt").write_text(f"{agent.task.before}\n")

    scripts = dict(zip(agent.task, (agent.reading, agent.editing, ANSWER), strict=True))
    with Server(
        scripted_checkpoint(scratch / MODEL, scripts, context_length=CONTEXT_LENGTH, theta=1e5),
        *("--max-model-len", CONTEXT_LENGTH, "--kv-cache-memory-bytes", "256MiB"),
        *("--max-num-batched-tokens", STEP_TOKENS),
        env={"DESPINA_CACHE_DIR": str(scratch / "cache")},
        wrapper=[slow_python(scratch / "python", prefill_seconds)] if prefill_seconds else [],
    ) as server:
        run = agent.run(installed, home, server.url, agent.task)
        output = output_of(run, folder, home, TIMEOUT_SECONDS + 2 * prefill_seconds)
        server.stop()

    turns = [Turn.of(line) for line in server.log.splitlines() if LINE_PREFIX in line]
    shares = [turn.num_cached / max(1, earlier.num_tokens) for earlier, turn in pairwise(turns)]
    least = min([*shares, 1]) if shares else 0
    longest = max((turn.seconds for turn in turns), default=0)
    is_done = note.read_text() == f"{agent.task.after}\n" and ANSWER in output
    is_smooth = all(turn.outcome in ("stop", "tool_calls") for turn in turns)
    passed = is_done and is_smooth and least >= LEAST_CACHED and longest >= prefill_seconds
    if not passed:
        print(output, server.log, sep="\n", file=sys.stderr)
    sizes = ", ".join(f"{turn.num_tokens:,}" for turn in turns)
    print(
        f"{name:12}{'passed' if passed else 'FAILED'}: prompts of {sizes} tokens, {least:.1%} or "
        f"more cached, the longest in {longest:.0f} s",
        flush=True,
    )
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("agents", nargs="*", metavar="AGENT", help=", ".join(AGENTS))
    parser.add_argument("--prefill", type=float, default=0, metavar="SECONDS")
    arguments = parser.parse_args()
    names = arguments.agents or list(AGENTS)
    if unknown := set(names).difference(AGENTS):
        parser.error(f"unknown agent {min(unknown)}; choose from {', '.join(AGENTS)}")

    with tempfile.TemporaryDirectory() as scratch:
        results = [passes(name, Path(scratch, name), arguments.prefill) for name in names]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
