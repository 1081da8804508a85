"""`despina serve` as a user meets it."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import closing

import pytest

from tests.support.server import DESPINA, Server, run_despina, wait_for
from tests.support.tiny import tiny_checkpoint


def run_printed_command(server, **variables):
    (command,) = (line for line in server.log.splitlines() if line.startswith("  curl "))
    shell = f"{command} --fail-with-body --silent --show-error --noproxy '*'"
    return json.loads(subprocess.check_output(shell, shell=True, env=os.environ | variables))


def failure_of(*arguments, **options):
    """The status and the last line of a start that fails."""
    with closing(Server(*arguments, **options).launch()) as server:
        status = server.process.wait(120)
    lines = [line for line in server.log.splitlines() if " INFO " not in line]
    assert len(lines) == 1, server.log
    return status, lines[0]


def test_the_printed_command_works(tiny_server):
    assert run_printed_command(tiny_server)["choices"][0]["message"]["content"]


def test_the_launcher_loads_no_heavy_library(tiny_server):
    libraries = " ".join(each.path for each in tiny_server.processes[0].memory_maps())
    assert not [name for name in ("numpy", "onnx", "grpc", "aiohttp") if f"/{name}" in libraries]


def test_awkward_and_relative_paths_reach_the_decoder(tmp_path):
    home = tmp_path / "José's $HOME"
    tiny_checkpoint(home / "modèle un", chat_template=None)
    (home / "gabarit é.jinja").write_text("é{{ messages[0].content }}", encoding="utf-8")
    flags = ["--chat-template", "gabarit é.jinja", "--spec-model", "modèle un", "--threads", 1]
    flags += ["--uds", tmp_path / "s", "--api-key", "secret"]
    variables = {"DESPINA_CACHE_DIR": "ca che", "TMPDIR": str(home), "LC_ALL": "C"}

    with Server("modèle un", *flags, cwd=home, env=variables) as server:
        reply = run_printed_command(server, DESPINA_API_KEY="secret")
        assert "secret" not in server.log
    assert reply["model"] == "modèle un"
    assert reply["choices"][0]["message"]["content"]


def test_nothing_in_the_working_folder_is_executed(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    for module in ("jinja2", "despina", "despina_gateway", "llguidance", "json", "sitecustomize"):
        (folder / f"{module}.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    # A grammar of this size is first tried in a process of its own.
    choices = {"choice": [f"word number {number}" for number in range(300)]}

    with Server(".", "--threads", 1, "--api-server-count", 2, cwd=folder, all_ports=True) as server:
        assert server.post("/v1/completions", prompt="Hi", structured_outputs=choices)[0] == 200
    assert not (tmp_path / "ran").exists()


def test_systemd_is_told_when_requests_can_be_served_and_when_that_ends(tiny_model, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{tmp_path}")
        systemd.settimeout(120)
        server = Server(tiny_model, "--threads", 1, env={"NOTIFY_SOCKET": f"@{tmp_path}"})
        with closing(server.launch()):
            assert systemd.recv(64) == b"READY=1"
            assert server.is_healthy()
            assert server.stop() == 0
            assert systemd.recv(64) == b"STOPPING=1"


def test_a_converted_repository_is_served_headless_to_a_separate_gateway(tiny_model, tmp_path):
    converted = run_despina(
        "convert", tiny_model, "--out", "out", "--model-id", "a/b", cwd=tmp_path
    )
    assert converted.stdout == f"Wrote {tmp_path}/out/a_b\n"

    options = ["--headless", "--threads", 1, "--enable-admin-endpoints"]
    with Server(tmp_path / "out", *options, all_ports=True) as server:
        assert not server.gateways
        assert run_printed_command(server)["text_output"].startswith("The capital of France is")
        flags = ["--port", str(server.port), "--triton-url", server.grpc_address]
        with subprocess.Popen([DESPINA, "gateway", "--enable-admin-endpoints", *flags]) as gateway:
            try:
                wait_for(server.is_healthy)
                assert server.request("DELETE", "/v1/admin/models/a/b")[0] == 200
                assert server.post("/v1/completions", prompt="Hi")[1]["model"] == "a/b"
            finally:
                gateway.terminate()
        assert gateway.returncode == 0


def test_broken_models_do_not_stop_the_others(tiny_model, tmp_path):
    models = [
        {"id": "absent", "path": "./absent"},
        {"id": "good", "path": str(tiny_model), "max-model-len": 64},
        {"id": "cramped", "path": str(tiny_model), "kv-cache-memory-bytes": 1},
        {"id": "lazy", "path": str(tiny_model), "eager": False, "runner": "bls"},
        {"id": "overlong", "path": str(tiny_model), "max-model-len": 10**8},
        {"id": "pooled", "path": str(tiny_model), "pooler-config": {"normalize": False}},
    ]
    listing = tmp_path / "models.json"
    listing.write_text(json.dumps({"models": models}))

    flags = ("--threads", 1, "--enable-admin-endpoints", "--kv-cache-memory-bytes", "2MB")
    with Server("--models-config", listing, *flags) as server:
        assert "The KV budget is 2.0 MB" in server.log  # Until "lazy" takes its share.
        loaded = [
            model["id"] for model in server.get("/v1/admin/models")[1]["data"] if model["loaded"]
        ]
        assert loaded == ["good"]
        assert server.post("/v1/completions", prompt="Hi")[1]["model"] == "good"
        assert server.post("/v1/completions", model="good", prompt=[5] * 65)[0] == 400
        assert server.post("/v1/completions", model="lazy", prompt=[5] * 65)[0] == 200
        listed = {card["id"]: card["problem"] for card in server.get("/v1/models")[1]["data"]}
        problems = server.get("/v1/status")[1]["model_problems"]
        assert listed == {"good": None, "lazy": None, **problems}
        causes = {"absent": "absent", "cramped": "--kv-cache-memory-bytes", "overlong": "context"}
        for model, cause in causes.items():
            assert cause in problems[model]
            status, reply = server.post("/v1/completions", model=model, prompt="Hi")
            assert status == 503 and cause in reply["error"]["message"]
            assert f"'{model}' is not served" in server.log


@pytest.mark.parametrize("flag", ["--port", "--triton-grpc-port"])
def test_a_busy_port_is_named_with_its_flag(flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        status, message = failure_of(flag, port)
    assert status == 1 and f"{port} is" in message and flag in message


def test_a_model_that_the_memory_cannot_hold_is_refused_at_once(tmp_path):
    os.truncate(tiny_checkpoint(tmp_path) / "model.safetensors", 10**13)
    status, message = failure_of(tmp_path)
    assert status == 1 and "needs about 2.5 TB of memory" in message


def test_an_unknown_model_is_one_message():
    status, message = failure_of("nobody/nothing", env={"HF_HUB_OFFLINE": "1"})
    assert status == 1 and "nobody/nothing" in message


def test_an_unsupported_architecture_is_one_message(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "config.json").write_text('{"model_type": "mamba"}')
    status, message = failure_of(model)
    assert status == 1 and "mamba" in message


def test_a_decoder_that_cannot_load_is_one_message(tiny_model):
    status, message = failure_of(tiny_model, "--kv-cache-memory-bytes", 1)
    assert status == 1
    assert message.startswith("despina: The shortest sequence takes")
    assert message.endswith("--kv-cache-memory-bytes.")


@pytest.mark.parametrize("kind, mebibytes", [("as", 400), ("data", 200)])
def test_too_little_memory_is_the_last_line(tiny_model, kind, mebibytes):
    limit = ["prlimit", f"--{kind}={mebibytes * 2**20}"]
    with closing(Server(tiny_model, "--threads", 1, wrapper=limit).launch()) as server:
        assert server.process.wait(120) == 1
    assert "memory" in server.log.splitlines()[-1]


def test_a_stored_model_takes_its_draft_model_only_from_outside_the_cache(tiny_model, tmp_path):
    def convert(*flags):
        return run_despina("convert", tiny_model, *flags, cwd=tmp_path)

    assert "--out DIR" in convert("--out", "main", "--spec-model", tiny_model).stderr
    convert("--out", "draft")
    convert("--out", "main", "--spec-model", "draft")
    assert f"{tmp_path}/draft/tiny/1" in (tmp_path / "main/tiny/config.pbtxt").read_text()


def test_wrong_usage_has_status_2():
    assert failure_of("--headless", "--port", 1)[0] == 2
