"""The gateway's part in a request's record.

A model logs and counts each request that it ends, so the gateway does that only for the others.
It makes the span of every one.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Self

from aiohttp import web

from despina.errors import ErrorCode, RequestError
from despina.protocol.calls import TRACE_HEADERS, Origin
from despina.protocol.events import ModelError
from despina.protocol.options import GenerationOptions
from despina.telemetry.record import Record
from despina_gateway.state import METRICS, REQUEST_ID, SETTINGS, SPANS

logger = logging.getLogger(__name__)


class Visit:
    """A `with` block around one request to a model, which must carry `origin`."""

    def __init__(
        self, request: web.Request, model_id: str, options: GenerationOptions | None = None
    ) -> None:
        self._app = request.app
        self._model_id = model_id
        headers = {name: request.headers[name] for name in TRACE_HEADERS if name in request.headers}
        self.origin = Origin(via="gateway", request_id=request[REQUEST_ID])
        if SPANS in self._app:
            self.origin.trace_headers = headers
        self.record = Record(self.origin, options)
        #: Set once a model has been sent the request.
        self.is_sent = False
        #: For a failure that a route has turned into a stream's last event.
        self.error: RequestError | None = None

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Around each wait for the model."""
        started_at = time.monotonic()
        try:
            yield
        finally:
            self.origin.loading_ms += (time.monotonic() - started_at) * 1000

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, raised: BaseException | None, __: TracebackType | None) -> None:
        if not self.record.statistics:
            error = self.error or raised
            self.record.error = code = _code_of(error)
            is_lost = code is ErrorCode.UNAVAILABLE and not isinstance(error, ModelError)
            if is_lost or not self.is_sent:
                self._app[METRICS].count_failure(self._model_id, code)
                if not self._app[SETTINGS].disable_access_log:
                    logger.info("%s", self.record.line(self._model_id, version="none"))
        if spans := self._app.get(SPANS):
            spans.add(self.record, self._model_id)


def _code_of(error: BaseException | None) -> ErrorCode:
    if isinstance(error, RequestError):
        return error.code
    is_fault = isinstance(error, Exception) and not isinstance(error, ConnectionError)
    return ErrorCode.INTERNAL if is_fault else ErrorCode.CANCELLED
