"""The decoder's side of the later stages: it waits for them, calls them, and notices their loss."""

import logging
import secrets
import select
import socket
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from queue import SimpleQueue

import grpc
from safetensors.numpy import load, save
from tritonclient.grpc import service_pb2, service_pb2_grpc

from despina.clock import awake
from despina.errors import ErrorCode, RequestError, SetupError
from despina.protocol import tensors
from despina.protocol.addresses import CHANNEL_OPTIONS, bracketed, is_connection_failure
from despina.protocol.step import Floats
from despina.runners.paged.fingerprint import first_difference
from despina.runners.pipeline.messages import (
    SILENT_SECONDS,
    Assign,
    Assigned,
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
from despina.runners.pipeline.placement import Placement

logger = logging.getLogger(__name__)

Rows = dict[str, Floats]

_DISCONNECTED = "its connection has ended"
_POLL_SECONDS = 0.25
_SECONDS_TO_CONNECT = 30


class RemoteStage:
    """Its calls run one at a time, in the order in which they were made.

    After any failure it is lost for good, since nobody knows what its blocks then hold.
    """

    def __init__(self, link: socket.socket, join: Join, placement: Placement) -> None:
        address = f"{bracketed(link.getpeername()[0])}:{join.grpc_port}"
        self._name = f"Stage {join.stage} at {address}"
        self.memory_bytes = join.memory_bytes
        #: Done once it is lost, with a sentence that says why.
        self.loss: Future[str] = Future()
        self._link = link
        self._join = join
        self._inputs: set[str] = set()
        self._key = signed(placement.secret, "calls", join.nonce)
        self._load_seconds = self._patience = placement.load_seconds
        self._heard_at = awake()
        self._channel = grpc.insecure_channel(address, options=CHANNEL_OPTIONS)
        self._requests: SimpleQueue[service_pb2.ModelInferRequest | None] = SimpleQueue()
        stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        # A stage joins as its Triton starts, a moment before that listens.
        self._responses = stub.ModelStreamInfer(iter(self._requests.get, None), wait_for_ready=True)
        self._calls = ThreadPoolExecutor(1, thread_name_prefix=f"stage{join.stage}")
        threading.Thread(target=self._watch, name=f"watch{join.stage}", daemon=True).start()

    def assign(self, layers: range) -> Future[Assigned]:
        def assign() -> Assigned:
            with self._or_lost(), self._loading():
                self._connect()
                answer = self._call(Assign(first_layer=layers.start, end_layer=layers.stop))
                assigned = Assigned.model_validate_json(answer)
            self._inputs = assigned.inputs
            return assigned

        return self._calls.submit(assign)

    def step(self, step: Step, earlier: Future[Rows]) -> Future[Rows]:
        """The result has what the earlier stages gave, and what this one adds."""

        def compute() -> Rows:
            rows = earlier.result()
            with self._or_lost():
                read = {name: values for name, values in rows.items() if name in self._inputs}
                return rows | load(self._call(step, save(read)))

        return self._calls.submit(compute)

    def hold_weights(self, call: HoldWeights) -> Future[None]:
        def hold() -> None:
            with self._or_lost(), self._loading():
                self._call(call)

        return self._calls.submit(hold)

    def check(self) -> None:
        if self.loss.done():
            raise RequestError(ErrorCode.UNAVAILABLE, self.loss.result())

    @contextmanager
    def _or_lost(self) -> Iterator[None]:
        """Whatever the cause, a step that it has missed leaves blocks that were never written."""
        self.check()
        try:
            yield
        except Exception as error:
            reason = error.details() if isinstance(error, grpc.Call) else repr(error)
            self._lose(_DISCONNECTED if is_connection_failure(reason) else reason)
            self.check()

    @contextmanager
    def _loading(self) -> Iterator[None]:
        """ONNX Runtime holds the GIL while it opens a graph, and so silences the stage."""
        self._patience = self._load_seconds
        yield
        self._heard_at, self._patience = awake(), SILENT_SECONDS

    def _call(self, call: Assign | Step | HoldWeights, rows: bytes = b"") -> bytes:
        payload = StageCall(key=self._key, call=call).model_dump_json().encode()
        request = service_pb2.ModelInferRequest(model_name=self._join.triton_name)
        for name, data in ((tensors.CALL, payload), (tensors.ROWS, rows)):
            request.inputs.add(name=name, datatype="UINT8", shape=[len(data)])
            request.raw_input_contents.append(data)
        self._requests.put(request)
        response = next(self._responses)
        if response.error_message:
            self._lose(response.error_message)
            self.check()
        return bytes(response.infer_response.raw_output_contents[0])

    def _connect(self) -> None:
        try:
            grpc.channel_ready_future(self._channel).result(_SECONDS_TO_CONNECT)
        except grpc.FutureTimeoutError:
            self._lose("its gRPC port cannot be reached. Let node 0 through any firewall")

    def _watch(self) -> None:
        with suppress(OSError), self._link:
            while not self.loss.done():
                if select.select([self._link], [], [], _POLL_SECONDS)[0]:
                    if not self._link.recv(64):
                        break
                    self._heard_at = awake()
                elif awake() - self._heard_at > self._patience:
                    self._lose(f"it has been silent for {self._patience:g} seconds")
        self._lose(_DISCONNECTED)

    def _lose(self, reason: str) -> None:
        with suppress(InvalidStateError):  # The first reason stands.
            self.loss.set_result(f"{self._name} was lost: {reason.strip().rstrip('.')}.")
            logger.error("%s", self.loss.result())
            self._requests.put(None)
            self._channel.close()  # This ends a call that waits for it.


def gather_stages(placement: Placement, fingerprint: Mapping[str, str]) -> list[RemoteStage]:
    """Opens the master port until a stage of each number has joined."""
    numbers, stages = range(1, placement.num_stages), dict[int, RemoteStage]()
    deadline = awake() + placement.load_seconds
    host, port = placement.master
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    with socket.create_server(address, family=family) as server:
        server.settimeout(_POLL_SECONDS)
        while missing := [n for n in numbers if n not in stages or stages[n].loss.done()]:
            if awake() > deadline:
                raise SetupError(
                    f"Stage {missing[0]} has not joined at {bracketed(host)}:{port}. "
                    "Start its node with this --master-addr, or raise --load-timeout."
                )
            with suppress(OSError, ValueError), server.accept()[0] as link:
                if join := _admit(link, placement.secret, missing, fingerprint):
                    stages[join.stage] = RemoteStage(link.dup(), join, placement)
    return [stages[number] for number in numbers]


def _admit(
    link: socket.socket, secret: str, missing: list[int], fingerprint: Mapping[str, str]
) -> Join | None:
    """One whose place is taken gets no verdict, and tries again: another decoder may want it."""
    link.settimeout(SILENT_SECONDS)
    send_line(link, challenge := Challenge(nonce=secrets.token_hex(16)))
    join = Join.model_validate_json(read_line(link))
    proof = signed(secret, "verdict", join.nonce)
    if not are_equal(join.proof, signed(secret, "join", challenge.nonce)):
        logger.warning("%s is refused: it has another --pipeline-secret.", link.getpeername()[0])
        send_line(link, Verdict(refusal="It has another secret."))
    elif difference := first_difference(fingerprint, join.fingerprint):
        refusal = (
            f"Stage {join.stage} at {link.getpeername()[0]} is refused, because it has another "
            f"{difference} than node 0. Make them the same on every node."
        )
        logger.warning("%s", refusal)
        send_line(link, Verdict(refusal=refusal, proof=proof))
    elif join.stage in missing:
        send_line(link, Verdict(refusal=None, proof=proof))
        return join
    return None
