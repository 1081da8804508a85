"""Checks the Helm chart and the replicas' compose file, with no cluster and no Docker engine.

    .venv/bin/python scripts/checks/chart.py

It needs helm, kubernetes-validate (from PyPI, with Kubernetes' schemas) and docker-compose on PATH.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import yaml

from despina.cli.deployment import deployment_of
from despina.cli.flags import parse
from despina.cli.layers import validate
from despina_gateway.settings import GatewaySettings

ROOT = Path(__file__).resolve().parents[2]
CHART = ROOT / "deploy/helm/despina"
TOOLS = ("helm", "kubernetes-validate", "docker-compose")

IMAGE = {"image": {"repository": "example.org/despina"}}
CALLER = {"podSelector": {"matchLabels": {"app": "caller"}}}
NUMBER = 20261225
VARIANTS = {
    "defaults": {},
    "everything on": {
        "imagePullSecrets": [{"name": "pull"}],
        "autoscaling": {"enabled": True},
        "triton": {
            "args": ["--data-parallel-size", 2, "--max-num-seqs=32"],
            "existingSecret": "hub",
            "exposeHttp": True,
            "cache": {"existingClaim": "models"},
            "nodeSelector": {"cpu": "one-kind"},
            "tolerations": [{"key": "models", "operator": "Exists"}],
        },
        "gateway": {
            "args": ["--max-failovers", 2],
            "existingSecret": "keys",
            "service": {"sessionAffinity": "ClientIP"},
        },
        "networkPolicy": {"grpcClients": [CALLER], "httpClients": [CALLER]},
    },
    "three stages": {"triton": {"pipelineNodes": 3, "args": ["--kv-cache-dtype", "int8"]}},
    "everything off": {
        "disruptionBudget": {"enabled": False},
        "networkPolicy": {"enabled": False},
        # Null removes a value, and `helm upgrade --reuse-values` lacks the newer ones too.
        "triton": {"exposeHttp": None, "pipelineNodes": None},
    },
    "numbers without quotes": {
        "image": IMAGE["image"] | {"tag": NUMBER},
        "model": NUMBER,
        "triton": {
            "args": ["--kv-cache-memory-bytes", 4_000_000_000, "--stall-timeout", 0.5],
            "existingSecret": NUMBER,
            "cache": {"existingClaim": NUMBER},
            "podAnnotations": {"built": NUMBER, "1": True},
            "nodeSelector": {"generation": 4, "fast": True},
        },
    },
}
#: One for each variant. Helm takes all of these as a release's name.
RELEASES = ("despina", "7b", "8" * 53, "llama-3.2", "7" * 53)
SERVICE_NAME = re.compile(r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?")


def run(*command: object) -> str:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{command[0]} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def check_arguments(arguments: list[str]) -> None:
    """Despina reads a container's command line as it would at the start."""
    command, values = parse(arguments, {})
    if command.name == "serve":
        deployment_of(values)
    else:
        validate(GatewaySettings, values)


def containers(objects: list[dict]) -> Iterator[dict]:
    for each in objects:
        if each["kind"] == "Deployment":
            yield from each["spec"]["template"]["spec"]["containers"]


def check_variant(name: str, values: dict, release: str, folder: Path) -> None:
    values_file, rendered = folder / "values.yaml", folder / "rendered.yaml"
    values_file.write_text(json.dumps(IMAGE | values))
    run("helm", "lint", "--strict", CHART, "--values", values_file)
    rendered.write_text(run("helm", "template", release, CHART, "--values", values_file))
    objects = list(filter(None, yaml.safe_load_all(rendered.read_text())))
    report = run("kubernetes-validate", "--strict", rendered)
    # It only warns of an object for which it has no schema.
    if report.count(" passed ") != len(objects):
        sys.exit(f"Not every object of '{name}' was validated:\n{report}")
    # The schemas say nothing of either.
    if mangled := re.search(r"\de\+\d", rendered.read_text()):
        sys.exit(f"A number of '{name}' was written with an exponent: {mangled[0]}")
    for each in objects:
        if not SERVICE_NAME.fullmatch(each["metadata"]["name"]):
            sys.exit(f"{each['metadata']['name']} cannot name a Service.")
    for container in containers(objects):
        if "args" in container:
            check_arguments(container["args"])
    print(f"{name}: {len(objects)} objects are valid for Kubernetes {report.split()[-1]}")


def check_compose() -> None:
    file = ROOT / "docker-compose.replicas.yml"
    services = json.loads(run("docker-compose", "-f", file, "config", "--format=json"))["services"]
    if services["triton"].get("ports"):
        sys.exit("Triton publishes a port, so --scale would fail.")
    for name in ("triton", "gateway"):
        check_arguments(services[name]["command"])
    print(f"{file.name} is valid")


if __name__ == "__main__":
    if missing := [tool for tool in TOOLS if not shutil.which(tool)]:
        sys.exit(f"Put {' and '.join(missing)} on PATH; see docs/scaling.md.")
    with tempfile.TemporaryDirectory() as scratch:
        for variant, release in zip(VARIANTS.items(), RELEASES, strict=True):
            check_variant(*variant, release, Path(scratch))
    check_compose()
