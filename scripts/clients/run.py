"""Runs the heavier third-party clients against a running server.

    despina serve &
    python scripts/clients/run.py [--url URL] [CLIENT ...]

Each client is installed once, in an environment of its own. The checks are in scripts/clients/,
and expect a chat model at least as able as SmolLM2-360M-Instruct.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from despina.clients.chat_server import ChatServer
from despina.clients.settings import ClientSettings
from despina.errors import SetupError
from despina.machine import cache_dir

CHECKS = Path(__file__).resolve().parent
TIMEOUT_SECONDS = 900


class Client(NamedTuple):
    packages: str
    check: str

    @property
    def is_javascript(self) -> bool:
        return self.check.endswith(".mjs")


CLIENTS = {
    "openai-npm": Client("openai@7.79.0", "check_openai.mjs"),
    "langchain": Client("langchain-openai==1.8.11", "check_langchain.py"),
    "agents": Client("openai-agents==0.28.0", "check_agents.py"),
    "lm-eval": Client("lm-eval[api]==0.4.13 transformers==5.27.1", "check_lm_eval.py"),
    "aiperf": Client("aiperf==0.13.0", "check_aiperf.py"),
}

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "LANGCHAIN_TRACING_V2": "false",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "WANDB_MODE": "disabled",
}


def install_node(packages: str, home: Path) -> None:
    npm = ["npm", "install", "--prefix", home, "--no-audit", "--no-fund"]
    install_once(packages, home, [[*npm, *packages.split()]])


def install_python(packages: str, home: Path) -> None:
    venv, python = [sys.executable, "-m", "venv", home], home / "bin/python"
    if shutil.which("uv"):
        venv, pip = [*venv, "--without-pip"], ["uv", "pip", "install", "--python", python]
    else:
        pip = [python, "-m", "pip", "install"]
    install_once(packages, home, [venv, [*pip, "--quiet", *packages.split()]])


def install_once(packages: str, home: Path, commands: list[list[str | Path]]) -> None:
    receipt = home / "installed.txt"
    if receipt.exists() and receipt.read_text() == packages:
        return
    home.mkdir(parents=True, exist_ok=True)
    for command in commands:
        subprocess.run(command, check=True)
    receipt.write_text(packages)


def check(client: Client, home: Path, variables: dict[str, str]) -> None:
    if client.is_javascript:
        # Node looks for packages beside the script.
        command = ["node", shutil.copy(CHECKS / client.check, home)]
    else:
        command = [home / "bin/python", CHECKS / client.check]
    with tempfile.TemporaryDirectory() as scratch:
        environment = os.environ | NO_TELEMETRY | variables
        subprocess.run(command, check=True, cwd=scratch, env=environment, timeout=TIMEOUT_SECONDS)


def passes(name: str, variables: dict[str, str]) -> bool:
    print(f"== {name}", flush=True)
    home = cache_dir() / "clients" / name
    try:
        install = install_node if CLIENTS[name].is_javascript else install_python
        install(CLIENTS[name].packages, home)
        check(CLIENTS[name], home, variables)
    except (OSError, subprocess.SubprocessError) as error:
        print(error, file=sys.stderr)
        return False
    return True


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("clients", nargs="*", metavar="CLIENT", help=", ".join(CLIENTS))
    parser.add_argument("--url", default=ClientSettings().url)
    parser.add_argument("--api-key", default="unused")
    parser.add_argument("--tokenizer", help="a hub id or a folder, if the model's name is neither")
    arguments = parser.parse_args()
    if unknown := set(arguments.clients).difference(CLIENTS):
        parser.error(f"unknown client {min(unknown)}; choose from {', '.join(CLIENTS)}")

    settings = ClientSettings(url=arguments.url, api_key=arguments.api_key)
    try:
        model = next(iter(ChatServer(settings).tasks()))
    except SetupError as error:
        sys.exit(str(error))
    variables = {
        "OPENAI_BASE_URL": settings.api_url,
        "OPENAI_API_KEY": arguments.api_key,
        "MODEL": model,
        "TOKENIZER": arguments.tokenizer or model,
    }
    results = {name: passes(name, variables) for name in arguments.clients or CLIENTS}
    for name, passed in results.items():
        print(f"{name:12}{'passed' if passed else 'FAILED'}")
    return 0 if all(results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
