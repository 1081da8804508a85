"""Temporary folders that go when we do, and that survive a cleaner of temporary files."""

import fcntl
import logging
import os
import re
import stat
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

from despina.errors import SetupError
from despina.supervisor.processes import Watchdog

#: Triton hands paths to a shell unquoted, and a Unix socket's path has at most 107 bytes.
_PLAIN_AND_SHORT = re.compile(r"[\w./-]{1,48}", re.ASCII)
#: `rm -r` fails if files come back while it works.
_SECONDS_FOR_CLEANER = 0.1

log = logging.getLogger(__name__)


class ScratchFolder:
    """A private folder with a plain, short path. It holds only links and small files."""

    def __init__(self) -> None:
        parent = tempfile.gettempdir()
        plain_parent = parent if _PLAIN_AND_SHORT.fullmatch(parent) else "/tmp"
        self.path = Path(tempfile.mkdtemp(prefix="despina-", dir=plain_parent))
        self._watchdog = Watchdog('rm -rf -- "$1"', str(self.path))
        self._lock = _lock(self.path)
        #: A link's target, a file's bytes, or None for a folder. Parents come first.
        self._contents: dict[Path, Path | bytes | None] = {self.path: None}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._contents.clear()
        os.close(self._lock)
        self._watchdog.finish()

    def remember(self) -> None:
        """Notes what is in it now, for `repair`."""
        for parent, folders, files in os.walk(self.path):
            for path in (Path(parent, name) for name in (*folders, *files)):
                if path.is_symlink():
                    self._contents[path] = path.readlink()
                else:
                    self._contents[path] = None if path.is_dir() else path.read_bytes()

    def repair(self) -> None:
        """Puts back whatever has been removed. After the `with` block it does nothing."""
        if not self._contents:
            return
        if not all(map(os.path.lexists, self._contents)):
            log.warning("Files were removed from %s. Putting them back.", self.path)
            time.sleep(_SECONDS_FOR_CLEANER)
        missing = [path for path in self._contents if not os.path.lexists(path)]
        # If the cleaner is still at work, the next repair finishes this one.
        with suppress(FileNotFoundError):
            self._claim()
            for path in missing:
                match self._contents[path]:
                    case Path() as target:
                        path.symlink_to(target)
                    case bytes() as data:
                        path.write_bytes(data)
                    case None:
                        path.mkdir(exist_ok=True)

    def _claim(self) -> None:
        """Once the folder is gone anyone may take its name, and Triton runs code from it."""
        with suppress(FileExistsError):
            self.path.mkdir(mode=0o700, parents=True)
        found = self.path.lstat()
        if os.path.samestat(found, os.fstat(self._lock)):
            return
        if found.st_uid != os.geteuid() or not stat.S_ISDIR(found.st_mode):
            raise SetupError(
                f"Someone has replaced the folder {self.path}. Start again, with TMPDIR set to a "
                "folder that only this user can write to."
            )
        earlier, self._lock = self._lock, _lock(self.path)
        os.close(earlier)


def _lock(folder: Path) -> int:
    """systemd's cleaner passes over a folder that is locked."""
    descriptor = os.open(folder, os.O_RDONLY)
    with suppress(OSError):  # NFS cannot lock a folder.
        fcntl.flock(descriptor, fcntl.LOCK_SH)
    return descriptor
