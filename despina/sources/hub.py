"""Models on the Hugging Face hub. A model that has converted before needs no network.

The hub client is imported where it is used, so that such a start does not wait for it either.
"""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from tempfile import NamedTemporaryFile
from typing import Any

from pydantic import BaseModel, ValidationError

from despina.errors import SetupError, quoted
from despina.machine import cache_folder
from despina.sources.files import digest, explained_disk_errors, files_under
from despina.sources.progress import Progress, progress_bar, report
from despina.sources.remote import RemoteFile
from despina.sources.settings import SourceSettings
from despina.sources.source import Source

_log = logging.getLogger(__name__)

_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_TIMEOUT_SECONDS = 10


class _Listing(BaseModel):
    commit: str
    files: list[str]


class HubSource(Source):
    def __init__(self, hub_id: str, settings: SourceSettings) -> None:
        if not _HUB_ID.fullmatch(hub_id):
            raise SetupError(
                f"{quoted(hub_id)} is neither a folder nor a hub id such as owner/name."
            )
        self.name = self.origin = hub_id
        self._revision = settings.revision or "main"
        if not _stays_inside(self._revision):
            raise SetupError(
                f"{quoted(self._revision)} is no branch, tag or commit. Check --revision."
            )
        self._token = settings.hf_token.get_secret_value() if settings.hf_token else None
        self._download_dir = settings.download_dir
        self._record = cache_folder("hub") / f"{digest([hub_id, self._revision])}.json"
        self._remembered = _read_listing(self._record)
        # Naming a branch or tag is how a user asks whether it has moved.
        if self._remembered and settings.revision in (None, self._remembered.commit):
            self._listing = self._remembered
        else:
            self._listing = self._list()
        self.files = tuple(name for name in self._listing.files if _stays_inside(name))

    @property
    def version(self) -> str:
        return self._listing.commit

    def peek(self, name: str) -> Path | RemoteFile:
        if name not in self.files or self._cached(name):
            return self.path(name)
        found = self._download(name, self.version, dry_run=True)
        return RemoteFile(Path(found.local_path), found.file_size, partial(self._read, name))

    def remember(self) -> None:
        if self._listing == self._remembered:
            return
        # A read-only cache still serves; the next start just asks the hub again.
        with suppress(OSError):
            self._record.parent.mkdir(parents=True, exist_ok=True)
            with NamedTemporaryFile("w", dir=self._record.parent, delete=False) as file:
                file.write(self._listing.model_dump_json())
            Path(file.name).chmod(0o644)
            Path(file.name).replace(self._record)

    def _list(self) -> _Listing:
        from huggingface_hub import HfApi

        try:
            info = HfApi().model_info(
                self.name,
                revision=self._revision,
                token=self._token,
                timeout=_TIMEOUT_SECONDS,
            )
        except Exception as error:  # Which kinds it raises depends on its HTTP library.
            if listing := self._remembered or self._list_downloaded():
                _log.info("The hub did not list %s; using the copy on disk.", self.name)
                return listing
            raise self._explain(error) from error
        files = [file.rfilename for file in info.siblings or []]
        return _Listing(commit=info.sha or self._revision, files=files)

    def _list_downloaded(self) -> _Listing | None:
        """What any program has already downloaded, if that includes weights."""
        from huggingface_hub import snapshot_download

        with suppress(FileNotFoundError, ValueError):
            offline: dict[str, Any] = {"local_files_only": True, "allow_patterns": []}
            offline |= self._access
            snapshot = Path(snapshot_download(self.name, revision=self._revision, **offline))
            files = [path.relative_to(snapshot).as_posix() for path in files_under(snapshot)]
            if any(name.endswith((".safetensors", ".onnx", ".gguf")) for name in files):
                return _Listing(commit=snapshot.name, files=files)
        return None

    def _fetch(self, names: list[str]) -> Path:
        # Only a download by a branch's name leaves a ref, by which `_list_downloaded` finds it.
        # The commit comes second, since the branch may have moved.
        root, branch = Path(), [] if self._listing is self._remembered else [self._revision]
        for name in names:
            for revision in (*branch, self.version):
                if not self._cached(name):
                    report(Progress(f"pulling {name}", name))
                    self._download(name, revision, tqdm_class=progress_bar(name))
            root = Path(self._cached(name)).parents[name.count("/")]
        return root

    def _cached(self, name: str) -> str:
        """The file's path, or nothing."""
        from huggingface_hub import try_to_load_from_cache

        path = try_to_load_from_cache(self.name, name, self._access["cache_dir"], self.version)
        return path if isinstance(path, str) else ""

    def _download(self, name: str, revision: str, **options: Any) -> Any:
        from huggingface_hub import hf_hub_download

        with self._explained_errors():
            return hf_hub_download(self.name, name, revision=revision, **self._access, **options)

    def _read(self, name: str, start: int, stop: int) -> bytes:
        from huggingface_hub import get_session, hf_hub_url, hf_raise_for_status
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        report(Progress(f"pulling {name}", name))
        with self._explained_errors():
            url = hf_hub_url(self.name, name, revision=self.version)
            headers = build_hf_headers(token=self._token)
            headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
            with get_session().stream("GET", url, headers=headers, timeout=_TIMEOUT_SECONDS) as got:
                hf_raise_for_status(got)
                if got.status_code == HTTPStatus.PARTIAL_CONTENT:
                    return got.read()
        with self.path(name).open("rb") as file:  # This mirror gives only whole files.
            return os.pread(file.fileno(), stop - start, start)

    @contextmanager
    def _explained_errors(self) -> Iterator[None]:
        with explained_disk_errors(self._access["cache_dir"], "choose another with --download-dir"):
            try:
                yield
            except Exception as error:  # Which kinds it raises depends on its HTTP library.
                if isinstance(error, OSError) and error.errno:
                    raise
                raise self._explain(error) from error

    @property
    def _access(self) -> dict[str, Any]:
        from huggingface_hub.constants import HF_HUB_CACHE

        folder = Path(self._download_dir or HF_HUB_CACHE).expanduser().resolve()
        return {"cache_dir": folder, "token": self._token}

    def _explain(self, error: BaseException) -> SetupError:
        from huggingface_hub import errors

        if (
            isinstance(error, errors.LocalEntryNotFoundError | errors.DryRunError)
            and error.__cause__
        ):
            error = error.__cause__
        token_cure = "give a token with --hf-token or HF_TOKEN"
        if isinstance(error, errors.GatedRepoError):
            return SetupError(
                f"{self.name} is gated. Accept its terms on its hub page, and {token_cure}."
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return SetupError(
                f"{self.name} has no revision {quoted(self._revision)}. Check --revision."
            )
        is_refusal = isinstance(error, errors.HfHubHTTPError) and (
            error.response.status_code in (401, 403, 404)
        )
        if is_refusal or isinstance(error, errors.HFValidationError):
            return SetupError(
                f"{self.name} is not a folder here, and the hub has no such model that you may "
                f"read. Check the spelling; for a private model, {token_cure}."
            )
        return SetupError(
            f"Could not download {self.name} ({_cause(error)}). Check the network, HF_ENDPOINT "
            "and HF_HUB_OFFLINE and try again, or give the model's folder."
        )


def _cause(error: BaseException) -> str:
    """Never the error's own text, which may quote the request's headers and so the token."""
    from huggingface_hub import errors

    if isinstance(error, errors.OfflineModeIsEnabled):
        return "offline mode is on"
    if isinstance(error, errors.HfHubHTTPError):
        return f"the hub answered {error.response.status_code}"
    if str(error).startswith("Consistency check failed"):
        return "a file arrived cut short"
    return type(error).__name__


def _read_listing(path: Path) -> _Listing | None:
    try:
        return _Listing.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        return None


def _stays_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return not path.is_absolute() and ".." not in path.parts
