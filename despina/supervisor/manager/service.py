"""Answers a gateway's calls and Triton's own load call, each on a private socket."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from socketserver import StreamRequestHandler, ThreadingUnixStreamServer

from pydantic import ValidationError

from despina.convert import cache, store
from despina.errors import ErrorCode, RequestError, SetupError, as_request_error, explain, quoted
from despina.protocol import catalogue as calls
from despina.protocol.catalogue import MANAGER_ANSWERS, MANAGER_CALLS, ModelCards
from despina.protocol.events import Failed
from despina.protocol.model_names import canonical_name
from despina.supervisor.apart import run_apart
from despina.supervisor.deployment import Deployment
from despina.supervisor.manager.manager import ModelManager
from despina.supervisor.manager.pulls import Pulls

CALL_SOCKET, LOAD_SOCKET = "manager.sock", "loads.sock"

_MAX_CALL_BYTES = 2**16


class ManagerService:
    def __init__(self, manager: ModelManager, deployment: Deployment) -> None:
        self._manager = manager
        self._catalogue = manager.catalogue
        self._has_admin = deployment.loading.enable_admin_endpoints
        access = deployment.models[0].source.access
        self._pulls = Pulls(access, manager) if deployment.serves_stored else None

    @contextmanager
    def listening(self, folder: Path) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(_serving(folder / CALL_SOCKET, self._answer_gateway))
            stack.enter_context(_serving(folder / LOAD_SOCKET, self._answer_triton))
            yield

    def _answer_gateway(self, message: bytes) -> bytes:
        answer: calls.ManagerAnswer
        try:
            answer = self._perform(MANAGER_CALLS.validate_json(message))
        except ValidationError as error:
            answer = Failed.of("", explain(error))
        except SetupError as error:
            answer = Failed.of("", RequestError(_code_of(error), str(error)))
        except Exception as error:
            answer = Failed.of("", as_request_error(error))
        return MANAGER_ANSWERS.dump_json(answer)

    def _answer_triton(self, message: bytes) -> bytes:
        """Our own loads come by here too, and pass."""
        name = message.decode(errors="replace")
        if name in self._manager.loader.loading:
            return b""
        try:
            self._catalogue.scan()
            for model in self._catalogue:
                if name in (model.linked.triton_names if model.linked else model.ranks):
                    self._manager.ensure(calls.Ensure(model=model.id, is_operator=True))
        except RequestError as error:
            return error.message.encode()
        return b""

    def _perform(self, call: calls.ManagerCall) -> calls.ManagerAnswer:
        match call:
            case calls.ListModels():
                if call.rescan:
                    self._catalogue.scan()
            case calls.GetReports():
                return calls.EngineReports(reports=self._manager.reports())
            case calls.Ensure(is_operator=True) if not self._has_admin:
                raise _forbidden("Loading a model to stay")
            case calls.Ensure():
                return self._catalogue.card(self._manager.ensure(call))
            case calls.Unload():
                model = self._catalogue.find(call.model)
                if model.is_pinned and not (call.is_operator and self._has_admin):
                    raise _forbidden("Unloading a model that did not load on demand")
                self._manager.unload(model, call.when_idle)
                return self._catalogue.card(model)
            case calls.Pull():
                return self._store("Pulling a model").follow(canonical_name(call.model))
            case calls.Remove():
                self._remove(canonical_name(call.model))
        is_starting = self._manager.is_starting
        cards = list(map(self._catalogue.card, self._catalogue))
        return ModelCards(is_starting=is_starting, cards=cards)

    def _remove(self, name: str) -> None:
        self._store("Deleting a model")
        self._catalogue.scan()
        model = self._catalogue.find(name)
        if not model.stored:
            message = f"{quoted(name)} is the server's default model, so it cannot be deleted."
            raise RequestError(ErrorCode.CONFLICT, message, "model")
        self._manager.unload(model)
        run_apart(lambda _: store.remove(name), f"The removal of {name}")
        self._catalogue.scan()

    def _store(self, deed: str) -> Pulls:
        if not self._has_admin:
            raise _forbidden(deed)
        if not self._pulls:
            raise RequestError(
                ErrorCode.FORBIDDEN,
                f"{deed} needs a server that serves the stored models. This one serves only those "
                "that it was given: start despina serve with no MODEL.",
            )
        return self._pulls


def _forbidden(deed: str) -> RequestError:
    message = f"{deed} needs a despina serve that was started with --enable-admin-endpoints."
    return RequestError(ErrorCode.FORBIDDEN, message)


def _code_of(error: SetupError) -> ErrorCode:
    codes = {store.NoSuchModel: ErrorCode.MODEL_NOT_FOUND, cache.ModelInUse: ErrorCode.CONFLICT}
    return codes.get(type(error), ErrorCode.UNAVAILABLE)


@contextmanager
def _serving(path: Path, answer: Callable[[bytes], bytes]) -> Iterator[None]:
    """A connection carries one message, and then its answer."""

    class Handler(StreamRequestHandler):
        def handle(self) -> None:
            with suppress(ConnectionError):
                self.wfile.write(answer(self.rfile.read(_MAX_CALL_BYTES)))

    class Server(ThreadingUnixStreamServer):
        daemon_threads, request_queue_size = True, 1024

    def accept() -> None:
        with suppress(OSError, ValueError):  # It has been closed.
            while True:
                server.handle_request()  # It outlives a lack of descriptors or threads.

    with Server(str(path), Handler) as server:
        threading.Thread(target=accept, daemon=True).start()
        yield
