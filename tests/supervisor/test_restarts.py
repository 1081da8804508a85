"""Faults, on real processes."""

import json
import resource
import shutil
import signal
import time
import urllib.request
from contextlib import closing
from http.client import HTTPException
from pathlib import Path

import pytest
from filelock import FileLock

from despina import convert
from despina.sources.settings import SourceSettings
from tests.support.server import Server, is_alive, wait_for

GREEDY = {"prompt": "Once", "temperature": 0, "ignore_eos": True}


def open_stream(server, **body):
    """A reply that has begun. By default it would take far longer than any test."""
    body = GREEDY | {"stream": True, "max_tokens": 2000, "n": 64} | body
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(
        f"{server.url}/v1/completions", json.dumps(body).encode(), headers
    )
    stream = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60)
    assert stream.readline().startswith(b"data: {")
    return stream


def rest_of(stream):
    with stream:
        lines = [line[6:] for line in stream.read().splitlines() if line.startswith(b"data: {")]
    return [json.loads(line) for line in lines]


def answer(server):
    status, reply = server.post("/v1/completions", **GREEDY)
    assert status == 200, reply
    return reply["choices"][0]["text"]


def wait_for_restart(server, count):
    wait_for(lambda: server.log.count("has been restarted") > count and server.is_healthy())


class Footprint:
    """All that a running server has on the machine."""

    def __init__(self, server, temporary_folder):
        self._processes = server.processes
        self._shared_memory = [
            file
            for folder in scratch_folders(server)
            for file in Path("/dev/shm").glob(f"{folder.name}*")
        ]
        assert any(each.is_file() for each in self._shared_memory)
        # So a cleaner of temporary files can do it no harm.
        assert not list(temporary_folder.iterdir())

    def left(self):
        return [*filter(is_alive, self._processes), *filter(Path.exists, self._shared_memory)]


@pytest.fixture(scope="module")
def server(tiny_model):
    flags = ("--threads", 1, "--max-restarts", 9, "--heartbeat-timeout", 3, "--stall-timeout", 4)
    flags += ("--enable-admin-endpoints",)
    with Server(tiny_model, *flags, wrapper=["prlimit", "--nofile=256:"], all_ports=True) as server:
        yield server


def scratch_folders(server):
    return [
        Path(each.cmdline()[-1]) for each in server.processes if "rm -rf" in str(each.cmdline())
    ]


def test_every_process_may_open_more_files_than_the_shell_allowed(server):
    for process in (server.triton, server.stub("tiny"), *server.gateways):
        assert process.rlimit(resource.RLIMIT_NOFILE)[0] > 256


def test_streams_resume_after_every_process_was_frozen(server):
    triton, processes, earlier_log = server.triton, server.processes, server.log
    stream = open_stream(server, n=4, max_tokens=1500, stream_options={"include_usage": True})
    try:
        for process in processes:
            process.suspend()
        time.sleep(6)  # Past both time-outs.
    finally:
        for process in processes:
            process.resume()

    assert rest_of(stream)[-1]["usage"]["completion_tokens"] == 6000
    assert server.is_healthy() and server.triton == triton
    assert "ERROR" not in server.log.removeprefix(earlier_log)


@pytest.mark.parametrize(
    ("victim", "how", "cause"),
    [
        ("stub", signal.SIGKILL, "Triton lost a model's process."),
        ("triton", signal.SIGKILL, "Triton was ended by signal 9"),
        ("stub", signal.SIGSTOP, "Triton does not answer"),
    ],
)
def test_a_stream_fails_and_the_server_recovers(server, victim, how, cause):
    before, restarts = answer(server), server.log.count("has been restarted")
    old = [server.triton, server.stub("tiny"), server.stub("tiny_logits")]
    stream = open_stream(server)
    (server.stub("tiny") if victim == "stub" else server.triton).send_signal(how)

    assert rest_of(stream)[-1]["error"]["code"] == "unavailable"
    wait_for(lambda: not server.is_healthy())
    wait_for_restart(server, restarts)
    assert cause in server.log
    assert answer(server) == before
    assert not any(map(is_alive, old))


def test_a_killed_gateway_is_replaced_and_its_work_is_dropped(server):
    triton, restarts = server.triton, server.log.count("has been restarted")
    stream = open_stream(server)
    server.gateways[0].kill()

    with pytest.raises((HTTPException, OSError)):
        rest_of(stream)
    wait_for_restart(server, restarts)
    wait_for(lambda: server.get("/v1/status")[1]["queue_depth"] == 0)
    assert server.triton == triton


def test_a_stuck_engine_is_noticed_and_a_crash_loop_is_given_up(tiny_model, tmp_path):
    flags = ("--threads", 1, "--stall-timeout", 1e-6, "--max-restarts", 1)
    with Server(tiny_model, *flags, env={"TMPDIR": str(tmp_path)}) as server:
        with open_stream(server):
            wait_for_restart(server, 0)
        assert "stuck or failed engine in tiny. Restarting it in 0.5 seconds" in server.log

        footprint = Footprint(server, tmp_path)
        server.triton.kill()
        assert server.process.wait(60) == 1
        assert "Giving up" in server.log.splitlines()[-1]
        wait_for(lambda: not footprint.left(), timeout=30)


def test_a_killed_launcher_leaves_nothing_behind(tiny_model, tmp_path):
    with Server(
        tiny_model, "--threads", 1, env={"TMPDIR": str(tmp_path)}, all_ports=True
    ) as server:
        footprint = Footprint(server, tmp_path)
        with open_stream(server):
            server.process.kill()
            wait_for(lambda: not footprint.left(), timeout=30)


@pytest.mark.parametrize(("how", "gateways"), [(signal.SIGTERM, 1), (signal.SIGINT, 2)])
def test_a_signal_lets_streams_finish_and_exits_cleanly(tiny_model, tmp_path, how, gateways):
    flags = ("--threads", 1, "--api-server-count", gateways, "--shutdown-timeout", 120)
    with Server(tiny_model, *flags, env={"TMPDIR": str(tmp_path)}, all_ports=True) as server:
        footprint = Footprint(server, tmp_path)
        stream = open_stream(server, n=2, max_tokens=1000, stream_options={"include_usage": True})
        server.process.send_signal(how)

        assert rest_of(stream)[-1]["usage"]["completion_tokens"] == 2000
        assert server.process.wait(60) == 0
        assert footprint.left() == []
        assert "Traceback" not in server.log and "ERROR" not in server.log


def test_a_dead_gateway_worker_is_replaced_and_a_second_signal_does_not_wait(tiny_model):
    flags = ("--threads", 1, "--api-server-count", 2, "--shutdown-timeout", 600)
    with Server(tiny_model, *flags) as server:
        _, *workers = server.gateways
        assert len(workers) == 2
        workers[-1].kill()
        wait_for_restart(server, 0)
        assert len(server.gateways) == 3

        wait_for(server.is_healthy)
        for folder in scratch_folders(server):
            for shared in folder.glob("despina-gateway-*"):
                shutil.rmtree(shared)
        wait_for_restart(server, 1)
        assert "its files were removed" in server.log and server.get("/metrics")[0] == 200

        with open_stream(server) as stream:
            server.process.send_signal(signal.SIGINT)
            wait_for(lambda: "Stopping" in server.log)
            assert server.stop(signal.SIGINT) == 0
            with pytest.raises((HTTPException, OSError)):
                rest_of(stream)


@pytest.mark.parametrize(("how", "status"), [(signal.SIGINT, 0), (signal.SIGKILL, -9)])
def test_a_conversion_ends_with_the_launcher(tiny_model, tmp_path, monkeypatch, how, status):
    monkeypatch.setenv("DESPINA_CACHE_DIR", str(tmp_path))
    converted = convert.prepare(str(tiny_model), SourceSettings()).repository
    shutil.rmtree(converted)
    with FileLock(converted.with_name("lock")), closing(Server(tiny_model).launch()) as server:
        wait_for(lambda: "Waiting for another process" in server.log)
        processes = server.processes
        assert server.stop(how) == status
        wait_for(lambda: not any(map(is_alive, processes)), timeout=30)
        assert len(server.log.splitlines()) == 1
