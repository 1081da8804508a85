"""A later stage's side of a pipeline: it joins a decoder, and answers that decoder's calls."""

import ipaddress
import secrets
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from pydantic import ValidationError
from safetensors.numpy import load, save

from despina.clock import awake
from despina.errors import ErrorCode, RequestError, SetupError, as_request_error, explain, invalid
from despina.protocol.calls import HEARTBEAT_SECONDS
from despina.runners.pipeline.messages import (
    SILENT_SECONDS,
    Assign,
    Challenge,
    HoldWeights,
    Join,
    StageCall,
    Step,
    Verdict,
    are_equal,
    read_line,
    send_line,
    signed,
)
from despina.runners.pipeline.placement import Placement, StageReport
from despina.runners.pipeline.stage import Stage, WholeModel
from despina.settings import DecoderSettings

Respond = Callable[[bytes | RequestError], None]

_SECONDS_BETWEEN_TRIES = 0.25
_OTHER_SECRET = "The node at --master-addr has another --pipeline-secret. Give every node the same."


class StageHost:
    """It holds layers only while it belongs to a decoder, and then looks for the next one."""

    def __init__(self, settings: DecoderSettings, placement: Placement, triton_name: str) -> None:
        self._refusal: str | None = None
        #: Whether it is serving a call, and since when that has been so.
        self._activity = False, awake()
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="stage")
        self._model = WholeModel(settings, placement)
        self._placement = placement
        self._triton_name = triton_name
        self._nonce = secrets.token_hex(16)
        self._stage: Stage | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._keep_joining, name="join", daemon=True).start()

    def receive(self, payload: bytes, rows: bytes, respond: Respond) -> None:
        """Returns at once. Calls are served in order, and only the decoder's are kept waiting."""
        try:
            keyed = StageCall.model_validate_json(payload)
        except ValidationError as error:
            respond(explain(error))
            return
        if are_equal(keyed.key, signed(self._placement.secret, "calls", self._nonce)):
            self._worker.submit(self._answer, keyed.call, rows, respond)
        else:
            respond(
                RequestError(ErrorCode.FORBIDDEN, "A stage answers only the decoder it joined.")
            )

    def report(self) -> StageReport:
        is_busy, since = self._activity
        return StageReport(refusal=self._refusal, is_busy=is_busy, seconds=awake() - since)

    def close(self) -> None:
        self._closed.set()
        self._worker.shutdown(cancel_futures=True)

    def _answer(self, call: Assign | Step | HoldWeights, rows: bytes, respond: Respond) -> None:
        self._activity = True, awake()
        try:
            respond(self._serve(call, rows))
        except SetupError as error:
            respond(RequestError(ErrorCode.UNAVAILABLE, str(error)))
        except Exception as error:
            respond(as_request_error(error))
        self._activity = False, awake()

    def _serve(self, call: Assign | Step | HoldWeights, rows: bytes) -> bytes:
        match call, self._stage:
            case Assign(first_layer=first, end_layer=end), _:
                stage = self._stage = Stage(self._model, range(first, end))
                return stage.assigned.model_dump_json().encode()
            case Step() as step, Stage() as stage:
                stage.edit(step.edits)
                return save(stage.compute(step.plan, load(rows)))
            case HoldWeights(edits=edits, are_held=are_held), Stage() as stage:
                stage.edit(edits)
                (stage.runner.load if are_held else stage.runner.unload)()
                return b"{}"
        raise invalid("This stage has no layers yet.")

    def _keep_joining(self) -> None:
        host = self._placement.grpc[0]
        # The decoder calls back to the address that it sees, so that must be one where we listen.
        source = None if _is_wildcard(host) else (host, 0)
        for master in self._masters():
            with (
                suppress(OSError, ValueError),
                socket.create_connection(master, SILENT_SECONDS, source) as link,
            ):
                self._join(link)
            self._nonce, self._stage = secrets.token_hex(16), None
            if self._refusal:
                return

    def _masters(self) -> Iterator[tuple[str, int]]:
        """Each address of the master's name, again and again. Each may be another replica's."""
        host, port = self._placement.master
        while not self._closed.wait(_SECONDS_BETWEEN_TRIES):
            with suppress(OSError):
                found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
                yield from ((str(address[0]), port) for *_, address in found)

    def _join(self, link: socket.socket) -> None:
        """Returns or raises once the decoder has gone."""
        placement = self._placement
        challenge = Challenge.model_validate_json(read_line(link))
        join = Join(
            stage=placement.stage,
            triton_name=self._triton_name,
            grpc_port=placement.grpc[1],
            nonce=self._nonce,
            proof=signed(placement.secret, "join", challenge.nonce),
            memory_bytes=placement.memory_bytes,
            fingerprint=self._model.fingerprint,
        )
        send_line(link, join)
        verdict = Verdict.model_validate_json(read_line(link))
        is_ours = are_equal(verdict.proof, signed(placement.secret, "verdict", self._nonce))
        self._refusal = verdict.refusal if is_ours else _OTHER_SECRET
        # The system then ends the connection if the decoder's machine stops taking our bytes.
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * SILENT_SECONDS))
        link.settimeout(HEARTBEAT_SECONDS)
        while not (self._refusal or self._closed.is_set()):
            link.sendall(b".")
            with suppress(TimeoutError):
                if not link.recv(1):
                    return


def _is_wildcard(host: str) -> bool:
    found = socket.getaddrinfo(host or None, 0, flags=socket.AI_PASSIVE)
    return any(ipaddress.ip_address(address[0]).is_unspecified for *_, address in found)
