"""Temporary folders that go when we do."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Self

from despina.errors import SetupError
from despina.supervisor.installation import SHARED_MEMORY
from despina.supervisor.processes import Watchdog


class ScratchFolder:
    """A private folder for links, sockets and small files.

    It is beside Triton's shared memory, where no cleaner of old temporary files looks. That path
    is also plain and short: Triton hands paths to a shell unquoted, and a socket's has 107 bytes.
    """

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="despina-", dir=SHARED_MEMORY))
        self._watchdog = Watchdog('rm -rf -- "$1"', str(self.path))
        self._identity = self.path.stat()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._watchdog.finish()

    def check(self) -> None:
        """Once the folder is gone anyone may take its name, and Triton runs code from it."""
        with suppress(FileNotFoundError):
            if os.path.samestat(self.path.lstat(), self._identity):
                return
        raise SetupError(f"The folder {self.path} was removed while the server ran. Start again.")
