"""Temporary folders that go when we do."""

import fcntl
import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Self

from despina.errors import SetupError
from despina.supervisor.processes import Watchdog

#: Triton hands paths to a shell unquoted, and a Unix socket's path has at most 107 bytes.
_PLAIN_AND_SHORT = re.compile(r"[\w./-]{1,48}", re.ASCII)


class ScratchFolder:
    """A private folder with a plain, short path. It holds only links and small files."""

    def __init__(self) -> None:
        parent = tempfile.gettempdir()
        plain_parent = parent if _PLAIN_AND_SHORT.fullmatch(parent) else "/tmp"
        self.path = Path(tempfile.mkdtemp(prefix="despina-", dir=plain_parent))
        self._watchdog = Watchdog('rm -rf -- "$1"', str(self.path))
        # systemd's cleaner of temporary files passes over a folder that is locked.
        self._lock = os.open(self.path, os.O_RDONLY)
        with suppress(OSError):  # NFS cannot lock a folder.
            fcntl.flock(self._lock, fcntl.LOCK_SH)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._lock)
        self._watchdog.finish()

    def check(self) -> None:
        """Once the folder is gone anyone may take its name, and Triton runs code from it."""
        with suppress(FileNotFoundError):
            if os.path.samestat(self.path.lstat(), os.fstat(self._lock)):
                return
        raise SetupError(
            f"The folder {self.path} was removed while the server ran. Start again, with TMPDIR "
            "set to a folder that nothing empties."
        )
