"""The sessions that this gateway has seen. What a session keeps cached is in the decoders."""

import secrets
import time
from collections import OrderedDict

from despina.errors import invalid
from despina.protocol.limits import MAX_NAME_LENGTH
from despina.protocol.scopes import scoped

SESSION_HEADER = "X-Session-Id"


class KnownSessions:
    """Any id is good. A session that was dropped, or begun on another gateway, starts afresh."""

    def __init__(self, max_sessions: int) -> None:
        self._max_sessions = max_sessions
        #: By the id that the decoders know, which differs from key to key.
        self.last_used_at: OrderedDict[str, float] = OrderedDict()

    def __len__(self) -> int:
        return len(self.last_used_at)

    def create(self, scope: str) -> str:
        session_id = secrets.token_hex(16)
        self.touch(scope, session_id)
        return session_id

    def touch(self, scope: str, session_id: str) -> None:
        if len(session_id) > MAX_NAME_LENGTH or not session_id.isascii():
            raise invalid(
                f"A session id is at most {MAX_NAME_LENGTH} ASCII characters.", SESSION_HEADER
            )
        session_id = scoped(scope, session_id)
        self.last_used_at[session_id] = time.time()
        self.last_used_at.move_to_end(session_id)
        if len(self) > self._max_sessions:
            self.last_used_at.popitem(last=False)

    def remove(self, scope: str, session_id: str) -> bool:
        return self.last_used_at.pop(scoped(scope, session_id), None) is not None
