"""Checks the Helm chart and the compose files, with no cluster and no Docker engine.

    .venv/bin/python scripts/checks/chart.py

It needs helm, kubernetes-validate (from PyPI, with Kubernetes' schemas) and docker-compose on PATH.
"""

import base64
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path

import yaml

from despina.cli.commands import DEFAULT_MODEL
from despina.cli.deployment import deployment_of
from despina.cli.flags import parse
from despina.cli.layers import validate
from despina.supervisor.deployment import Deployment
from despina_gateway.settings import GatewaySettings

ROOT = Path(__file__).resolve().parents[2]
CHART = ROOT / "deploy/helm/despina"
TOOLS = ("helm", "kubernetes-validate", "docker-compose")

IMAGE = {"image": {"repository": "example.org/despina"}}
CALLER = {"podSelector": {"matchLabels": {"app": "caller"}}}
NUMBER = 20261225
KEY = "the-key"
#: The Secrets that a user brings.
SECRETS = {"hub": {"HF_TOKEN": "token"}, "keys": {"DESPINA_API_KEY": KEY}, str(NUMBER): {}}
CLAIM = {"persistentVolumeClaim": {"claimName": "my-models"}}
LISTED = [{"path": "/files/my.gguf", "id": "chat"}, {"path": "org/embedder"}]
VARIANTS = {
    "defaults": {},
    "everything on": {
        "imagePullSecrets": [{"name": "pull"}],
        "autoscaling": {"enabled": True},
        "triton": {
            "args": ["--data-parallel-size", 2, "--max-num-seqs=32"],
            "existingSecret": "hub",
            "exposeHttp": True,
            "exposeMetrics": True,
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
        "triton": {"exposeHttp": None, "pipelineNodes": None, "config": None},
        "models": None,
        "files": None,
    },
    "a local file": {"model": "/files/my.gguf", "files": CLAIM},
    "a folder of models": {"modelsDir": "/files", "files": CLAIM},
    "several models and config files": {
        "models": LISTED,
        "files": {"nfs": {"server": "nas.example", "path": "/models"}},
        "triton": {"config": {"kv-cache-memory-bytes": 4_000_000_000, "max-num-seqs": 7}},
        "gateway": {"config": {"max-stored-responses": 7}},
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
#: The ids of the models that a variant must serve, if not the default.
SERVED = {
    "a local file": ["my"],
    "a folder of models": ["checkpoint", "repository"],
    "several models and config files": ["chat", "org/embedder"],
    "numbers without quotes": [str(NUMBER)],
}
#: Compose's variables besides FILES, and the ids that they must serve.
COMPOSE_VARIANTS = [
    ({"DESPINA_MODEL": ""}, [DEFAULT_MODEL]),
    ({"DESPINA_MODEL": "my.gguf"}, ["my"]),
    ({"DESPINA_MODEL": "checkpoint"}, ["checkpoint"]),
    ({"DESPINA_MODELS_DIR": "."}, ["checkpoint", "repository"]),
    ({"DESPINA_MODELS_CONFIG": "models.json"}, ["chat", "org/embedder"]),
]
#: Helm takes all of these as a release's name.
RELEASES = ("despina", "7b", "8" * 53, "llama-3.2", "7" * 53)
SERVICE_NAME = re.compile(r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?")


def run(*command: object, **variables: str) -> str:
    words, environment = list(map(str, command)), os.environ | variables
    result = subprocess.run(words, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{command[0]} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        sys.exit(f"{what}: expected {wanted!r}, but found {found!r}")


def write_users_files(folder: Path) -> None:
    """Empty ones, since no model is opened here."""
    for name in ("checkpoint", "repository"):
        (folder / name).mkdir(parents=True)
    (folder / "my.gguf").touch()
    (folder / "models.json").write_text(json.dumps({"models": LISTED}))
    (folder / "triton.toml").write_text("max-num-seqs = 7")
    (folder / "gateway.toml").write_text("max-stored-responses = 7")


def as_started(arguments: list[str], variables: dict[str, str]) -> Deployment | GatewaySettings:
    """Despina reads a container's command line and variables as it would at the start."""
    command, values = parse(arguments, variables)
    return deployment_of(values) if command.name == "serve" else validate(GatewaySettings, values)


def started_pods(objects: list[dict], folder: Path) -> Iterator[Deployment | GatewaySettings]:
    """Each of Despina's containers, with what Kubernetes would mount for it and set."""
    data = {each["metadata"]["name"]: each["data"] for each in objects if "data" in each}
    secrets = SECRETS | {
        name: {key: base64.b64decode(value).decode() for key, value in data[name].items()}
        for name in (each["metadata"]["name"] for each in objects if each["kind"] == "Secret")
    }
    for pod in (
        each["spec"]["template"]["spec"] for each in objects if "template" in each.get("spec", {})
    ):
        [container] = pod["containers"]
        if "args" not in container:
            continue
        variables = {}
        for source in container.get("envFrom", []):
            variables |= secrets[source["secretRef"]["name"]]
        for variable in container.get("env", []):
            source = variable["valueFrom"]["secretKeyRef"]
            variables[variable["name"]] = secrets[source["name"]][source["key"]]
        volumes = {each["name"]: each for each in pod["volumes"]}
        places = {each["mountPath"]: folder / each["name"] for each in container["volumeMounts"]}
        for place in places.values():
            if config := volumes[place.name].get("configMap"):
                place.mkdir(exist_ok=True)
                for name, text in data[config["name"]].items():
                    (place / name).write_text(relocated(text, places))
        yield as_started([relocated(each, places) for each in container["args"]], variables)


def relocated(text: str, places: dict[str, Path]) -> str:
    """With this machine's folders for the paths at which a container has them."""
    return re.sub("|".join(places), lambda found: str(places[found[0]]), text)


def check_reached(
    name: str, started: Deployment | GatewaySettings, has_key: bool, has_config: bool
) -> None:
    is_triton = isinstance(started, Deployment)
    keys = started.triton.api_key if is_triton else started.api_key
    expect(f"The keys of '{name}'", keys, [KEY] if has_key else [])
    if has_config:
        option = (
            started.models[0].decoder.max_num_seqs if is_triton else started.max_stored_responses
        )
        expect(f"The option in a config file of '{name}'", option, 7)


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
    gateway, triton = values.get("gateway", {}), values.get("triton", {})
    for started in started_pods(objects, folder):
        check_reached(name, started, "existingSecret" in gateway, "config" in gateway)
        if isinstance(started, Deployment):
            served = [model.id for model in started.models]
            expect(f"The models of '{name}'", served, SERVED.get(name, [DEFAULT_MODEL]))
            ports = sorted(started.triton.ports.values())
            expect(
                f"The ports of '{name}'",
                ports,
                [8000, 8001, 8002] if triton.get("exposeHttp") else [8001],
            )
    print(f"{name}: {len(objects)} objects are valid for Kubernetes {report.split()[-1]}")


def check_compose(file: Path, files: Path) -> None:
    shared = {"FILES": str(files), "DESPINA_API_KEY": KEY}
    shared |= {"DESPINA_CONFIG": "triton.toml", "GATEWAY_CONFIG": "gateway.toml"}
    for variables, ids in COMPOSE_VARIANTS:
        command = ("docker-compose", "-f", file, "config", "--format=json")
        services = json.loads(run(*command, **shared, **variables))["services"]
        if "proxy" in services and services["triton"].get("ports"):
            sys.exit("Triton publishes a port, so --scale would fail.")
        for service in (services["gateway"], services["triton"]):
            sources = {volume["target"]: volume["source"] for volume in service["volumes"]}
            with chdir(sources[service["working_dir"]]):
                started = as_started(service["command"], service["environment"])
            check_reached(f"{file.name} with {variables}", started, has_key=True, has_config=True)
        expect(f"The models of {variables}", [model.id for model in started.models], ids)
    print(f"{file.name} is valid")


if __name__ == "__main__":
    if missing := [tool for tool in TOOLS if not shutil.which(tool)]:
        sys.exit(f"Put {' and '.join(missing)} on PATH; see docs/scaling.md.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_users_files(folder / "files")
        for variant, release in zip(VARIANTS.items(), itertools.cycle(RELEASES)):
            check_variant(*variant, release, folder)
        for file in sorted(ROOT.glob("docker-compose*.yml")):
            check_compose(file, folder / "files")
