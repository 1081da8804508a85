"""Runs the real `despina serve` on free ports.

with Server(model_folder, "--max-num-seqs", 4) as server:
    server.get("/v1/models")
"""

import http.client
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil
import tritonclient.grpc

from despina.protocol.catalogue import MANAGER
from tests.support.ports import free_ports

DESPINA = str(Path(sys.executable).with_name("despina"))
PATIENCE = 180


def wait_for(condition, timeout=PATIENCE):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Still false after {timeout} seconds: {condition}"
        time.sleep(0.05)
    return value


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def run_despina(*arguments, env=None, **options):
    """Runs a command to its end."""
    return subprocess.run(
        [DESPINA, *map(str, arguments)],
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        **options,
    )


class Server:
    """`arguments` follow `despina serve`, and may override the ports.

    With `all_ports`, Triton's HTTP and metrics ports are opened too, which costs a process.
    """

    def __init__(self, *arguments, env=None, cwd=None, wrapper=(), all_ports=False):
        self.port, grpc_port = free_ports(2)
        self.url = f"http://127.0.0.1:{self.port}"
        self.grpc_address = f"127.0.0.1:{grpc_port}"
        ports = {
            "DESPINA_PORT": "" if "--headless" in arguments else str(self.port),
            "DESPINA_TRITON_GRPC_PORT": str(grpc_port),
        }
        if all_ports:
            self.triton_http_port, metrics_port = free_ports(2)
            self.triton_http_url = f"http://127.0.0.1:{self.triton_http_port}"
            self.triton_metrics_url = f"http://127.0.0.1:{metrics_port}"
            ports["DESPINA_TRITON_HTTP_PORT"] = str(self.triton_http_port)
            ports["DESPINA_TRITON_METRICS_PORT"] = str(metrics_port)
        self._command = [*wrapper, DESPINA, "serve", *map(str, arguments)]
        self._options = {"env": os.environ | ports | (env or {}), "cwd": cwd}

    def __enter__(self):
        self.launch()
        try:
            wait_for(lambda: "Despina is ready" in self.log or self.process.poll() is not None)
            assert self.process.poll() is None, f"despina serve did not start:\n{self.log}"
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, error_type, *_):
        self.close()
        if error_type:
            print(self.log, file=sys.stderr)

    def launch(self):
        """Starts it without waiting for it to be ready."""
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (read after the server ends)
        self.process = subprocess.Popen(
            self._command,
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            **self._options,
        )
        return self

    def stop(self, how=signal.SIGTERM):
        """Shuts it down as an operator would, and returns its exit status."""
        self.process.send_signal(how)
        return self.process.wait(PATIENCE)

    def close(self):
        """Ends it at once. Its own watchdogs clear up."""
        processes = self.processes
        self.process.kill()
        self.process.wait()
        wait_for(lambda: not any(map(is_alive, processes)))

    @property
    def log(self):
        """All that it and its children have printed."""
        descriptor = self._output.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    @property
    def processes(self):
        """The launcher and all its living descendants, as `psutil.Process`."""
        if self.process.poll() is not None:
            return []
        launcher = psutil.Process(self.process.pid)
        return list(filter(is_alive, [launcher, *launcher.children(recursive=True)]))

    @property
    def pids(self):
        return [process.pid for process in self.processes]

    @property
    def triton(self):
        return self._find("bin/tritonserver")[0]

    @property
    def gateways(self):
        """The gateway, followed by its workers if it has any."""
        return self._find("despina_gateway")

    def stub(self, triton_name):
        """The Python process of one Triton model."""
        return self._find(f"/{triton_name}/1/model.py")[0]

    def loaded_in_triton(self):
        with tritonclient.grpc.InferenceServerClient(self.grpc_address) as client:
            index = client.get_model_repository_index()
        return {model.name for model in index.models if model.state == "READY"} - {MANAGER}

    def get(self, path):
        return self.request("GET", path)

    def post(self, path, **body):
        return self.request("POST", path, body)

    def request(self, method, path, body=None, port=None, headers=None):
        """The status and the body, parsed if it is JSON."""
        connection = http.client.HTTPConnection("127.0.0.1", port or self.port, timeout=PATIENCE)
        with closing(connection):
            payload = None if body is None else json.dumps(body)
            headers = {"Content-Type": "application/json"} | (headers or {})
            connection.request(method, path, payload, headers)
            response = connection.getresponse()
            text = response.read().decode()
        is_json = text and "json" in response.headers.get("Content-Type", "")
        return response.status, json.loads(text) if is_json else text

    def is_healthy(self):
        with suppress(OSError, http.client.HTTPException):
            return self.get("/health")[0] == 200
        return False

    def _find(self, ending):
        found = []
        for process in self.processes:
            with suppress(psutil.NoSuchProcess):
                if any(word.endswith(ending) for word in process.cmdline()):
                    found.append(process)
        return found
