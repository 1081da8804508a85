"""Downloads that a gateway has asked for. Each goes on for as long as someone asks how it is."""

import re
import threading

from despina.clock import awake
from despina.convert import store
from despina.errors import ErrorCode, RequestError, describe_failure, invalid, quoted
from despina.protocol.catalogue import PullProgress
from despina.sources.locate import local_path
from despina.sources.progress import Progress
from despina.sources.settings import SourceSettings
from despina.supervisor.apart import run_apart
from despina.supervisor.manager.manager import ModelManager

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?", re.ASCII)
_MAX_PULLS = 4
#: An answer waits this long for the end.
_ANSWER_SECONDS = 0.25
_PATIENCE_SECONDS = 10.0


class _Download:
    def __init__(self, name: str, settings: SourceSettings, manager: ModelManager) -> None:
        self.progress = PullProgress(status="pulling manifest")
        self.failure: str | None = None
        self.ended = threading.Event()
        self.asked_at = awake()
        threading.Thread(target=self._run, args=(name, settings, manager), daemon=True).start()

    def _run(self, name: str, settings: SourceSettings, manager: ModelManager) -> None:
        try:
            with manager.converting() as make_room:
                run_apart(
                    lambda tell: store.pull(name, settings, tell),
                    f"The pull of {name}",
                    self._note,
                    lambda: awake() - self.asked_at < _PATIENCE_SECONDS,
                    make_room,
                )
            manager.catalogue.scan()
        except Exception as error:
            self.failure = describe_failure(error)
        finally:
            self.ended.set()

    def _note(self, progress: Progress) -> None:
        self.progress = PullProgress(**progress._asdict())


class Pulls:
    def __init__(self, settings: SourceSettings, manager: ModelManager) -> None:
        self._settings = settings
        self._manager = manager
        self._downloads: dict[str, _Download] = {}
        self._lock = threading.Lock()

    def follow(self, name: str) -> PullProgress:
        """Begins the pull, unless it is under way."""
        # A caller must not reach the server's own files, nor learn which there are.
        if not _HUB_NAME.fullmatch(name) or local_path(name):
            raise invalid(f"{quoted(name)} is not a model on the hub. Write ORG/NAME.", "model")
        download = self._download(name)
        download.asked_at = awake()
        if not download.ended.wait(_ANSWER_SECONDS):
            return download.progress
        with self._lock:
            self._downloads.pop(name, None)
        if download.failure:
            raise invalid(download.failure, "model")
        return PullProgress(status="success", is_done=True)

    def _download(self, name: str) -> _Download:
        with self._lock:
            self._downloads = {
                each: download
                for each, download in self._downloads.items()
                if not download.ended.is_set() or awake() - download.asked_at < _PATIENCE_SECONDS
            }
            if name not in self._downloads:
                if len(self._downloads) >= _MAX_PULLS:
                    message = f"{_MAX_PULLS} pulls are under way. Try again when one has ended."
                    raise RequestError(ErrorCode.QUEUE_FULL, message)
                self._downloads[name] = _Download(name, self._settings, self._manager)
            return self._downloads[name]
