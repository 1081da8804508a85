"""One run of the real tritonserver, controlled over a private socket."""

import http.client
import json
import re
import secrets
import select
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Self, TypeVar, cast
from urllib.parse import quote

from despina.clock import awake
from despina.errors import SetupError
from despina.protocol import tensors
from despina.protocol.addresses import bracketed
from despina.protocol.calls import Describe, Query, SaveCache, SetKvBudget, encode_call
from despina.protocol.catalogue import AnyDescription
from despina.protocol.events import Reply, decode_events
from despina.protocol.keys import KEY_VARIABLE, SCOPE_PARAMETER, SUPERVISOR_KEY
from despina.protocol.replies import Described, Report, Status, combined
from despina.protocol.status_line import ADDRESS_VARIABLE, Switchboard
from despina.supervisor.guard import Guard, Orders, Sockets
from despina.supervisor.installation import SHARED_MEMORY, check_machine
from despina.supervisor.memory import MemoryWatch
from despina.supervisor.processes import Child
from despina.supervisor.scratch import ScratchFolder
from despina.supervisor.settings import TritonSettings
from despina.supervisor.triton_log import TritonLog

Answer = TypeVar("Answer")

_SECONDS_TO_EXIT = 5
_SECONDS_TO_ANSWER = 10
_SECONDS_TO_REAP = 5
_SECONDS_TO_UNLOAD = 60
_POLL_SECONDS = 0.02
_LOAD_SOCKET_VARIABLE = "_DESPINA_LOAD_SOCKET"
#: What no documented caller needs. Users roll out a version with a load over gRPC, so that group
#: stays open there, and load_by_name.c narrows it.
_RESTRICTED_OVER_GRPC = "shared-memory,trace,logging"
_RESTRICTED_OVER_HTTP = f"{_RESTRICTED_OVER_GRPC},model-repository"
_RESTRICTED_IF_SEALED = f"{_RESTRICTED_OVER_HTTP},metadata,model-config,statistics"
#: These reach a model as parameters of the request.
_FORWARDED_HEADERS = f"^({SCOPE_PARAMETER}|traceparent|tracestate)$"
#: Triton names the header when it refuses a call, so the name points to the cure.
_KEY_HEADER = "despina-needs-triton-unrestricted"
#: On a busy machine, Triton now and then aborts with this as it starts a model's process.
_LOST_RACE = "boost::interprocess::lock_exception"


class TritonError(Exception):
    """Triton refused a call, or did not answer it."""

    @property
    def timed_out(self) -> bool:
        return isinstance(self.__cause__, TimeoutError)


class Triton:
    """Leaving the `with` block leaves nothing behind.

    The models in `preload` are loaded before its ports open; `load` then tells how that went.
    If it `is_sealed`, its gRPC port serves only inference, by models that check their callers.
    Whoever listens at `load_socket` is asked before each load: see ask_manager.c.
    With a key, it serves gRPC behind the guard, at `grpc_socket` if that is given.
    """

    def __init__(
        self,
        repository: Path,
        settings: TritonSettings,
        preload: Sequence[str] = (),
        is_sealed: bool = False,
        load_socket: Path | None = None,
        grpc_socket: Path | None = None,
    ) -> None:
        self.settings = settings
        self._load_socket = load_socket
        self._grpc_socket = grpc_socket
        self._is_sealed = is_sealed
        self._relays_grpc = bool(settings.api_key) and not is_sealed
        self._key = secrets.token_hex(16)
        try:
            self._launch(repository, preload)
        except SetupError as error:
            if _LOST_RACE not in str(error):
                raise
            self._launch(repository, preload)

    def _launch(self, repository: Path, preload: Sequence[str]) -> None:
        settings = self.settings
        self._dead_stubs: set[int] = set()
        self._memory = MemoryWatch()
        installation = check_machine(settings)
        with ExitStack() as cleanup:
            self._scratch = cleanup.enter_context(ScratchFolder())
            folder = self._scratch.path
            environment = installation.link_into(
                folder / "backends", not settings.triton_unrestricted
            )
            self._switchboard = cleanup.enter_context(closing(Switchboard(folder)))
            environment[ADDRESS_VARIABLE] = self._switchboard.address
            environment[KEY_VARIABLE] = next(iter(settings.api_key), "")
            environment[SUPERVISOR_KEY] = self._key
            environment[_LOAD_SOCKET_VARIABLE] = str(self._load_socket or "")
            (folder / "models").symlink_to(repository.absolute())
            self.sockets = Sockets(folder, self._grpc_socket or folder / "grpc")
            hidden = {} if settings.triton_unrestricted else self._restrictions()
            arguments = _arguments(self.sockets, settings, preload, self._relays_grpc)
            arguments += [f"--from-environment={name}" for name in hidden]  # See privacy.c.
            self.child = Child(
                [str(installation.server), *arguments],
                leftovers=str(SHARED_MEMORY / folder.name),
                cwd=installation.working_folder,
                env=environment | hidden,
                umask=0o077,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
            cleanup.callback(self.child.stop)
            assert self.child.process.stdout is not None
            self._log = TritonLog(self.child.process.stdout, settings.triton_verbose, self._memory)
            self._guard = None
            if self._relays_grpc or settings.http_port or settings.triton_metrics_port:
                self._guard = Guard()
                cleanup.callback(self._guard.stop)
            self._wait_until_listening()
            if self._guard:
                self._guard.open(
                    Orders(settings=settings, sockets=self.sockets, relays_grpc=self._relays_grpc)
                )
            self._cleanup = cleanup.pop_all()

    def _restrictions(self) -> dict[str, str]:
        """The arguments that hold our key, by the name of the variable that carries each."""
        over_grpc = _RESTRICTED_IF_SEALED if self._is_sealed else _RESTRICTED_OVER_GRPC
        lock = f"{_KEY_HEADER}={self._key}"
        return {
            "TRITON_HTTP_LOCK": f"--http-restricted-api={_RESTRICTED_OVER_HTTP}:{lock}",
            "TRITON_GRPC_LOCK": f"--grpc-restricted-protocol={over_grpc}:{lock}",
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def load(self, name: str) -> None:
        """Loads a model unless it has been tried. Failure is a `SetupError` with its own reason."""
        with self._loading(name):
            known = self._index(_SECONDS_TO_ANSWER).get(name, {})
            if known.get("state") == "READY":
                return
            if known.get("reason", "unloaded") != "unloaded":
                raise TritonError(known["reason"])
        self._load_anew(name)

    def load_anew(self, names: Sequence[str]) -> None:
        """Side by side. Triton loads what has changed beside what it has, and then drops that."""
        with ExitStack() as spares, ThreadPoolExecutor() as loaders:
            loads = []
            for name in names:
                loads.append(loaders.submit(self._load_anew, name))
                # A connection goes to the first HTTP thread that has none waiting, even if a load
                # holds that thread. So a spare one is left to wait there.
                time.sleep(_POLL_SECONDS)
                with suppress(OSError):
                    spare = spares.enter_context(socket.socket(socket.AF_UNIX))
                    spare.connect(str(self.sockets.http))
            for load in loads:
                load.result()

    def unload(self, names: Sequence[str]) -> None:
        """Returns once they have no requests left.

        Triton ends their processes a second later, which is before a new one has read its weights.
        """
        deadline = awake() + _SECONDS_TO_UNLOAD
        try:
            for name in names:
                self._post(f"/v2/repository/models/{name}/unload", {}, _SECONDS_TO_ANSWER)
            while any(
                status.num_running + status.num_waiting
                for name in names
                for status in self._switchboard.statuses(name, _SECONDS_TO_UNLOAD)
            ):
                if awake() > deadline:
                    raise TritonError("it still has callers")
                time.sleep(_POLL_SECONDS)
        except (TritonError, TimeoutError) as error:
            raise SetupError(f"Triton could not unload {names[0]}: {error}.") from error

    def load_decoder(self, name: str) -> AnyDescription:
        """Returns only after a real inference, as Triton's own readiness proves too little."""
        self.load(name)
        try:
            found = self._ask(name, Describe(), Described, self.settings.load_timeout)
            return cast(AnyDescription, found)
        except TritonError as error:
            raise SetupError(f"{name} was loaded but does not answer: {error}") from error

    def loaded_models(self, timeout: float = _SECONDS_TO_ANSWER) -> list[str]:
        return [
            name for name, model in self._index(timeout).items() if model.get("state") == "READY"
        ]

    def status(self, name: str, timeout: float = _SECONDS_TO_ANSWER) -> Status:
        """Of a decoder or an embedder, over all its living versions. It is no inference."""
        try:
            versions = self._switchboard.statuses(name, timeout)
        except TimeoutError as error:
            raise TritonError(f"no answer ({error})") from error
        if not versions:
            raise TritonError(f"{name} has no process")
        return combined(versions)

    def reports(self, timeout: float) -> list[Report]:
        return self._switchboard.reports(timeout)

    def save_cache(self, decoder: str, timeout: float) -> None:
        self._ask(decoder, SaveCache(), Status, timeout)

    def set_kv_budget(self, decoder: str, version: str, num_bytes: int) -> None:
        call = SetKvBudget(num_bytes=num_bytes)
        self._ask(f"{decoder}/versions/{version}", call, Status, _SECONDS_TO_ANSWER)

    def call_stage(self, stage: str, timeout: float) -> bytes:
        """What a pipeline stage answers to a request without inputs."""
        return bytes(self._post(f"/v2/models/{stage}/generate", {}, timeout)[tensors.ANSWER])

    def fault(self) -> str | None:
        """Says how it died, or that a stub has."""
        self._scratch.check()
        if cause := self.child.cause_of_death() or self._lost_stub():
            return self._memory.explain(cause)
        if self._guard and (cause := self._guard.cause_of_death()):
            return f"lost the guard of its ports, which {cause}"
        self._memory.all_is_well()
        return None

    def stop(self) -> None:
        """Lets the models finalize if they are quick. Triton's own time-out bounds nothing."""
        with self._cleanup:
            self.child.ask_to_stop()
            self.child.stop(patience=_SECONDS_TO_EXIT)

    def kill(self) -> None:
        self._cleanup.close()

    def _load_anew(self, name: str) -> None:
        with self._loading(name):
            path = f"/v2/repository/models/{quote(name)}/load"
            self._post(path, {}, self.settings.load_timeout)

    @contextmanager
    def _loading(self, name: str) -> Iterator[None]:
        try:
            yield
        except TritonError as error:
            raise self._too_slow() if error.timed_out else self._not_loaded(name, error) from error

    def _lost_stub(self) -> str | None:
        """A stub that ends in good order is reaped before the next look."""
        earlier, self._dead_stubs = self._dead_stubs, self.child.dead_children()
        return "lost a model's process" if earlier & self._dead_stubs else None

    def _cause_of_hang(self) -> str | None:
        """Triton waits for ever for a thread that it could not start, or a stub that died young."""
        if not self.child.has_room_for_a_thread():
            return "cannot allocate memory for a thread"
        return self._lost_stub()

    def _wait_until_listening(self) -> None:
        deadline, next_look = awake() + self.settings.load_timeout, awake()
        while awake() < deadline:
            cause = self.child.cause_of_death()
            if not cause and awake() > next_look:
                cause, next_look = self._cause_of_hang(), awake() + _SECONDS_TO_REAP
            if cause:
                failure = f"Triton {cause} as it started. {self._log.last_words()}"
                raise SetupError(self._memory.explain(failure.strip()))
            with suppress(TritonError):
                self.loaded_models()
                return
            time.sleep(_POLL_SECONDS)
        raise self._too_slow()

    def _too_slow(self) -> SetupError:
        failure = (
            f"Triton was not ready in {self.settings.load_timeout:g} seconds. Raise "
            "--load-timeout, or see what holds it up with --triton-verbose."
        )
        return SetupError(self._memory.explain(failure))

    def _not_loaded(self, name: str, error: TritonError) -> SetupError:
        # Triton wraps the model's exception in its own words, and adds a traceback.
        reason = str(error).partition("\n\nAt:")[0].strip()
        if ours := re.search(r"\bSetupError: (.*)", reason, re.DOTALL):
            return SetupError(ours[1])
        return SetupError(self._memory.explain(f"Triton could not load {name}: {reason}"))

    def _index(self, timeout: float) -> dict[str, dict[str, str]]:
        """It has a row for each version. One that is ready speaks for its model."""
        rows = self._post("/v2/repository/index", {}, timeout)
        rows.sort(key=lambda row: (row.get("state") == "READY", row.get("reason") != "unloaded"))
        return {row["name"]: row for row in rows}

    def _ask(self, decoder: str, query: Query, expected: type[Answer], timeout: float) -> Answer:
        call = {tensors.CALL: encode_call(query).decode(), SUPERVISOR_KEY: self._key}
        outputs = self._post(f"/v2/models/{decoder}/generate", call, timeout)
        match decode_events(outputs.get(tensors.EVENTS) or b"[]"):
            case [Reply(result=answer)] if isinstance(answer, expected):
                return answer
            case events:
                raise TritonError(f"it sent {events} in place of a {expected.__name__}")

    def _post(self, path: str, body: dict[str, Any], timeout: float) -> Any:
        connection = http.client.HTTPConnection("triton")
        try:
            with closing(connection):
                connection.sock = socket.socket(socket.AF_UNIX)
                connection.sock.settimeout(timeout)
                connection.sock.connect(str(self.sockets.http))
                connection.request("POST", path, json.dumps(body), {_KEY_HEADER: self._key})
                _wait_for_answer(connection, timeout)
                response = connection.getresponse()
                answer = json.loads(response.read().decode(errors="replace") or "{}")
        except (OSError, http.client.HTTPException, ValueError) as error:
            raise TritonError(f"no answer ({error})") from error
        if response.status != http.HTTPStatus.OK:
            raise TritonError(answer.get("error", response.reason))
        return answer


def _wait_for_answer(connection: http.client.HTTPConnection, timeout: float) -> None:
    """The socket's own time-out would count the time for which we and Triton were both frozen."""
    deadline, poller = awake() + timeout, select.poll()
    poller.register(connection.sock, select.POLLIN)
    while (seconds_left := deadline - awake()) > 0:
        if poller.poll(1000 * min(seconds_left, _SECONDS_TO_ANSWER)):
            return
    raise TimeoutError("timed out")


def _arguments(
    sockets: Sockets, settings: TritonSettings, preload: Sequence[str], is_grpc_private: bool
) -> list[str]:
    folder = sockets.folder
    grpc_address = f"unix:{sockets.grpc}" if is_grpc_private else bracketed(settings.triton_host)
    return [
        f"--model-repository={folder / 'models'}",
        "--model-control-mode=explicit",
        *(f"--load-model={name}" for name in preload),
        "--exit-on-error=false",
        f"--backend-directory={folder / 'backends'}",
        f"--backend-config=python,shm-region-prefix-name={folder.name}",
        f"--backend-config=python,shm-default-byte-size={2**20}",
        "--pinned-memory-pool-byte-size=0",
        f"--http-address=unix:{sockets.http}",
        f"--metrics-address=unix:{sockets.metrics}",
        f"--grpc-address={grpc_address}",
        f"--grpc-port={settings.triton_grpc_port}",
        f"--http-header-forward-pattern={_FORWARDED_HEADERS}",
        f"--grpc-header-forward-pattern={_FORWARDED_HEADERS}",
        "--allow-gpu-metrics=false",
        "--allow-sagemaker=false",
        "--allow-vertex-ai=false",
        f"--exit-timeout-secs={_SECONDS_TO_EXIT}",
    ]
