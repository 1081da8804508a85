"""Finished responses, each with the conversation that led to it, in SQLite."""

import asyncio
import logging
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from despina.errors import ErrorCode, RequestError, SetupError
from despina.protocol.scopes import scoped

logger = logging.getLogger(__name__)

T = TypeVar("T")

#: SQLite's mark of whose file it is, and that of the layout below.
_APPLICATION_ID = int.from_bytes(b"Dspn")
_FORMAT = 1
#: The longest wait for another program that is writing. One that reads holds up nothing.
_LOCK_SECONDS = 10

_CREATE = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS bodies (id TEXT PRIMARY KEY, response BLOB, history BLOB);
-- Apart from the bodies, so that a use does not write one again.
CREATE TABLE IF NOT EXISTS uses (
    turn INTEGER PRIMARY KEY, id TEXT UNIQUE REFERENCES bodies ON DELETE CASCADE, size INTEGER
);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {_FORMAT};
COMMIT;
"""
#: With a write-ahead log, readers and a writer do not wait for each other.
_SETTINGS = """
PRAGMA journal_mode = WAL; PRAGMA journal_size_limit = 0;
PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON;
"""
_EMPTY_LOG = "PRAGMA wal_checkpoint(TRUNCATE)"
_EVICT = """
DELETE FROM bodies WHERE id IN (
    SELECT id FROM (
        SELECT id, count(*) OVER newer AS count, sum(size) OVER newer AS size
        FROM uses WINDOW newer AS (ORDER BY turn DESC)
    ) WHERE count > ? OR size > ?
)
"""


class Stored(NamedTuple):
    """As JSON."""

    response: bytes
    #: All the items before the response's own, so that it needs no older one that may be gone.
    history: bytes


class ResponseStore:
    """Bounded in count and in bytes; the least recently used go first.

    Without a path it is in memory. Several processes may share a file.
    """

    def __init__(self, path: Path | None, max_count: int, max_bytes: int) -> None:
        self._limits = (max_count, max_bytes)
        try:
            self._db = _connect(path)
            with self._db:
                self._db.execute(_EVICT, self._limits)
        except (OSError, sqlite3.Error) as error:
            raise SetupError(
                f"Cannot keep responses in {path}: {error}. Choose another --response-store."
            ) from error
        # The disk, or another process's lock, must hold up no stream.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="responses")

    def close(self) -> None:
        self._thread.shutdown()
        self._db.close()

    async def put(self, response_id: str, entry: Stored) -> bool:
        """False if it cannot be kept, in which case nothing is evicted for it."""
        (max_count, max_bytes), size = self._limits, sum(map(len, entry))

        def insert() -> bool:
            self._db.execute("INSERT INTO bodies VALUES (?, ?, ?)", (response_id, *entry))
            self._db.execute("INSERT INTO uses (id, size) VALUES (?, ?)", (response_id, size))
            self._db.execute(_EVICT, self._limits)
            return True

        try:
            return max_count > 0 and size <= max_bytes and await self._transact(insert)
        except RequestError:
            return False

    async def get(self, response_id: str) -> Stored | None:
        def select() -> Stored | None:
            query = "SELECT response, history FROM bodies WHERE id = ?"
            row = self._db.execute(query, (response_id,)).fetchone()
            return Stored(*row) if row else None

        def touch() -> None:
            query = "UPDATE uses SET turn = (SELECT max(turn) + 1 FROM uses) WHERE id = ?"
            self._db.execute(query, (response_id,))

        if entry := await self._transact(select):
            with suppress(RequestError):  # A file that is full or locked can still be read.
                await self._transact(touch, patience=0.1)
        return entry

    async def delete(self, response_id: str) -> bool:
        query = "DELETE FROM bodies WHERE id = ?"
        if not await self._transact(lambda: self._db.execute(query, (response_id,)).rowcount):
            return False
        # Until then its text is still in the file or the log. A reader only puts that off.
        await self._transact(lambda: self._db.execute(_EMPTY_LOG).fetchall(), patience=0)
        return True

    async def _transact(self, work: Callable[[], T], patience: float = _LOCK_SECONDS) -> T:
        deadline = time.monotonic() + patience  # From now, so that waits do not add up.

        def run() -> T:
            self._db.execute(f"PRAGMA busy_timeout = {1000 * (deadline - time.monotonic()):.0f}")
            with self._db:
                return work()

        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, run)
        except sqlite3.Error as error:
            message = f"The stored responses cannot be reached: {error}."
            logger.error("%s", message)
            raise RequestError(ErrorCode.UNAVAILABLE, message) from error


@dataclass(frozen=True)
class ScopedStore:
    """What one key sees: its own responses, and those that were stored under no key."""

    store: ResponseStore
    scope: str

    async def put(self, response_id: str, entry: Stored) -> bool:
        return await self.store.put(scoped(self.scope, response_id), entry)

    async def get(self, response_id: str) -> Stored | None:
        own = await self.store.get(scoped(self.scope, response_id))
        return own or await self.store.get(response_id)

    async def delete(self, response_id: str) -> bool:
        was_own = await self.store.delete(scoped(self.scope, response_id))
        return was_own or await self.store.delete(response_id)


def _connect(path: Path | None) -> sqlite3.Connection:
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():  # It holds what users wrote. SQLite gives its log the same mode.
            path.touch(0o600)
    db = sqlite3.connect(
        path or ":memory:", _LOCK_SECONDS, isolation_level="IMMEDIATE", check_same_thread=False
    )
    marks = db.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if marks[:2] != (_APPLICATION_ID, _FORMAT) and any(marks):
        db.close()
        raise sqlite3.DatabaseError("it is another program's database, or a later release's")
    db.executescript(_SETTINGS + _CREATE)
    return db
