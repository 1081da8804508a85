"""Proves the Dockerfile and docker-compose.yml on a machine that has no Docker engine.

Builds the image with buildah on a base made by debootstrap, and converts a model into a folder.
Then it runs both services' commands and health checks in a network of their own, up to a
completion: first for the model from the cache, and then for a list of models in that folder, with
config files and a key.
Run it as root. It needs buildah, debootstrap, iproute2 and docker-compose. Behind a proxy with its
own CA, add `--mount ca.crt:/ca.crt --env PIP_CERT=/ca.crt --env SSL_CERT_FILE=/ca.crt`, and
`--mount` any settings that apt needs.
"""

import argparse
import json
import os
import secrets
import shlex
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
USER_ID = 10001
ASK = """
import json, os, urllib.request as r
body = {"messages": [{"role": "user", "content": "What is the capital of France?"}],
        "temperature": 0, "max_tokens": 16, "model": os.environ["MODEL"]}
headers = {"Content-Type": "application/json", "x-api-key": os.environ["DESPINA_API_KEY"]}
request = r.Request("http://127.0.0.1:8080/v1/chat/completions", json.dumps(body).encode(), headers)
reply = json.load(r.build_opener(r.ProxyHandler({})).open(request))
print(reply["choices"][0]["message"]["content"])
"""
ASK_TRITON = """
import tritonclient.grpc
tritonclient.grpc.InferenceServerClient("triton:8001").get_model_repository_index()
"""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--compose", default="docker compose", help="The compose command.")
    parser.add_argument("--mirror", help="A Debian mirror for debootstrap.")
    parser.add_argument(
        "--mount",
        action="append",
        default=[],
        metavar="PATH[:INSIDE]",
        help="A file that downloads need, such as a CA bundle, or apt's or pip's settings.",
    )
    parser.add_argument(
        "--env",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="A variable that they need.",
    )
    return parser.parse_args()


def output(*command: str | Path, **environment: str) -> str:
    return subprocess.check_output(command, cwd=ROOT, env=os.environ | environment, text=True)


class Workshop:
    """A buildah store in a scratch folder."""

    def __init__(self, folder: Path, options: argparse.Namespace) -> None:
        self.folder = folder
        self.buildah = ["buildah", "--storage-driver=vfs", f"--root={folder}/store"]
        self.buildah.append(f"--runroot={folder}/run")
        places = (mount if ":" in mount else f"{mount}:{mount}" for mount in options.mount)
        self.mounts = [f"--volume={place}:ro" for place in places]
        self.variables = [f"--env={variable}" for variable in options.env]

    def build(self, mirror: str | None) -> None:
        base = self.folder / "base"
        output("debootstrap", "--variant=minbase", "bookworm", base, *filter(None, [mirror]))
        output("find", base / "var/cache/apt/archives", "-name", "*.deb", "-delete")
        container = output(*self.buildah, "from", "scratch").strip()
        output(*self.buildah, "copy", container, base, "/")
        output(*self.buildah, "config", *self.variables, container)
        output(*self.buildah, "commit", "--rm", container, "base")
        flags = ["--isolation=chroot", "--build-arg=BASE=localhost/base", "--tag=despina"]
        subprocess.run([*self.buildah, "build", *flags, *self.mounts, ROOT], check=True)
        print(output(*self.buildah, "images"))

    def container(self, environment: dict[str, str], *flags: str) -> list[str]:
        """The start of a command that runs a program in a new container."""
        name = output(*self.buildah, "from", "--add-host=triton:127.0.0.1", "despina").strip()
        variables = [f"--env={variable}={value}" for variable, value in environment.items()]
        return [*self.buildah, "run", "--isolation=chroot", *variables, *flags, name, "--"]


def wait_until_healthy(name: str, check: list[str], service: subprocess.Popen[bytes]) -> None:
    for _ in range(120):
        if service.poll() is not None:
            break
        if subprocess.run(check, capture_output=True).returncode == 0:
            print(f"{name} is healthy.")
            return
        time.sleep(1)
    raise SystemExit(f"{name} did not become healthy.")


def stop(service: subprocess.Popen[bytes]) -> None:
    service.send_signal(signal.SIGTERM)
    service.wait(60)


def run_services(workshop: Workshop, services: dict, cache: Path, model: str) -> None:
    with ExitStack() as cleanup:
        network = f"despina-check-{os.getpid()}"
        output("ip", "netns", "add", network)
        cleanup.callback(output, "ip", "netns", "delete", network)
        output("ip", "-netns", network, "link", "set", "lo", "up")
        for name in ("triton", "gateway"):
            service = services[name]
            binds = [each for each in service["volumes"] if each["type"] == "bind"]
            flags = [f"--volume={each['source']}:{each['target']}:ro" for each in binds]
            flags += [f"--volume={cache}:/cache", f"--workingdir={service['working_dir']}"]
            container = workshop.container(service["environment"] | {"MODEL": model}, *flags)
            run = ["nsenter", f"--net=/run/netns/{network}", *container]
            process = subprocess.Popen([*run, "despina", *service["command"]])
            cleanup.callback(stop, process)
            wait_until_healthy(name, [*run, *service["healthcheck"]["test"][1:]], process)
        answer = output(*run, "python3", "-c", ASK).strip()
        direct = subprocess.run([*run, "python3", "-c", ASK_TRITON], capture_output=True, text=True)
    if "Paris" not in answer:
        raise SystemExit(f"{model} said: {answer}")
    if ("UNAUTHENTICATED" in direct.stderr) != bool(service["environment"]["DESPINA_API_KEY"]):
        raise SystemExit(f"Triton must want a key exactly when the gateway does. {direct.stderr}")
    print(f"{model} said: {answer}")


def main() -> None:
    options = parse_arguments()
    compose = [*shlex.split(options.compose), "config", "--format=json"]
    with tempfile.TemporaryDirectory() as folder:
        workshop = Workshop(Path(folder), options)
        workshop.build(options.mirror)

        cache, files = Path(folder, "cache"), Path(folder, "files")
        for each in (cache, files):
            each.mkdir()
            os.chown(each, USER_ID, USER_ID)
        Path(folder).chmod(0o711)
        volumes = (f"--volume={cache}:/cache", f"--volume={files}:/files")
        online = workshop.container({}, *volumes, *workshop.mounts)
        output(*online, "despina", "convert", options.model, "--out=/files/repository")
        listed = [{"path": options.model}, {"path": "repository", "id": "local"}]
        (files / "models.json").write_text(json.dumps({"models": listed}))
        (files / "triton.toml").write_text("max-num-seqs = 4")
        (files / "gateway.toml").write_text('response-store = "/cache/responses.db"')

        own_files = {"FILES": str(files), "DESPINA_MODELS_CONFIG": "models.json"}
        own_files |= {"DESPINA_CONFIG": "triton.toml", "GATEWAY_CONFIG": "gateway.toml"}
        for model, variables in {
            options.model: {"DESPINA_MODEL": options.model},
            "local": own_files | {"DESPINA_API_KEY": secrets.token_hex(16)},
        }.items():
            services = json.loads(output(*compose, **variables))["services"]
            run_services(workshop, services, cache, model)
        if not (cache / "responses.db").exists():
            raise SystemExit("The gateway has not read its config file.")
    print("The image works.")


if __name__ == "__main__":
    main()
