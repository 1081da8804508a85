"""The two kinds of failure that users see: a request's, and a start-up's."""

import errno
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import StrEnum

from pydantic import ByteSize, ValidationError

logger = logging.getLogger(__name__)

_MAX_QUOTED_CHARS = 80

#: How Python, C++, Rust, ONNX Runtime and the dynamic loader say that an allocation was refused.
OUT_OF_MEMORY = re.compile(
    "MemoryError|bad_alloc|(cannot|failed to) allocate memory|memory allocation .*failed"
    "|failed to map segment",
    re.IGNORECASE,
)


class ErrorCode(StrEnum):
    """Stable names for why a request failed. Triton drops status codes, so we carry our own."""

    INVALID_REQUEST = "invalid_request"
    CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"
    REQUEST_TOO_LARGE = "request_too_large"
    INVALID_API_KEY = "invalid_api_key"
    FORBIDDEN = "forbidden"
    MODEL_NOT_FOUND = "model_not_found"
    NOT_FOUND = "not_found"
    CONFLICT = "conflict"
    QUEUE_FULL = "queue_full"
    TIMEOUT = "timeout"
    CANCELLED = "cancelled"
    UNAVAILABLE = "unavailable"
    INTERNAL = "internal_error"


class RequestError(Exception):
    """Ends one request. The message is for the caller: it names the cause and the cure."""

    def __init__(self, code: ErrorCode, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.param = param


class SetupError(Exception):
    """Stops a conversion or a start-up. Shown as one message, without a traceback."""


class UsageError(SetupError):
    """A command was written wrongly. Its exit status is 2."""


def describe_failure(error: Exception) -> str:
    logger.debug("The failure in full:", exc_info=error)
    match error:
        case SetupError():
            return str(error)
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            where = f" while writing {error.filename}" if error.filename else ""
            return (
                f"The disk filled up{where}. Free some space, or point DESPINA_CACHE_DIR and "
                "TMPDIR at another disk."
            )
        case OSError() if error.filename:
            return f"Cannot use {error.filename}: {error.strerror}."
        case _ if OUT_OF_MEMORY.search(f"{error!r} {error}"):
            return "The machine ran out of memory. Choose a smaller model."
        case _:
            return f"Unexpected {error!r}. --log-level debug shows where it came from."


def invalid(message: str, param: str | None = None) -> RequestError:
    return RequestError(ErrorCode.INVALID_REQUEST, message, param)


def context_length_error(num_tokens: int, limit: int, is_exact: bool = True) -> RequestError:
    return RequestError(
        ErrorCode.CONTEXT_LENGTH_EXCEEDED,
        f"The prompt has {'' if is_exact else 'at least '}{num_tokens} tokens but this model's "
        f"maximum context length is {limit} tokens.",
    )


def cancelled() -> RequestError:
    return RequestError(ErrorCode.CANCELLED, "The request was cancelled.")


def asleep() -> RequestError:
    return RequestError(ErrorCode.UNAVAILABLE, "The model is asleep. POST /wake_up, and try again.")


def is_outage(error: RequestError) -> bool:
    """Whether a decoder was lost, so that another may serve. A sleep is on purpose."""
    return error.code is ErrorCode.UNAVAILABLE and error.message != asleep().message


def timed_out(timeout_ms: int | None) -> RequestError:
    message = f"The request ran past its timeout_ms of {timeout_ms:,}."
    return RequestError(ErrorCode.TIMEOUT, message, "timeout_ms")


def as_request_error(error: Exception) -> RequestError:
    """Any other exception is a fault of ours, and is logged."""
    if isinstance(error, RequestError):
        return error
    logger.error("A request failed", exc_info=error)
    return RequestError(ErrorCode.INTERNAL, f"The model failed: {type(error).__name__}: {error}")


def check_token_ids(token_ids: Iterable[int], name: str, vocab_size: int) -> None:
    if (largest := max(token_ids, default=0)) >= vocab_size:
        raise invalid(
            f"{name} holds the token id {largest}, but this model's ids end at {vocab_size - 1}.",
            name,
        )


def quoted(text: str) -> str:
    """Users' text made safe for a message or a log line: escaped, and cut if it is long."""
    return repr(text if len(text) <= _MAX_QUOTED_CHARS else text[:_MAX_QUOTED_CHARS] + "...")


def in_units(num_bytes: float) -> str:
    """Such as 4.2 GB."""
    return ByteSize(num_bytes).human_readable(decimal=True, separator=" ")


def explain(error: ValidationError) -> RequestError:
    """The first problem that pydantic found, as an error that names the field."""
    problem = error.errors(include_url=False, include_input=False)[0]
    message = problem["msg"].removeprefix("Value error, ").rstrip(".")
    param = ".".join(str(part)[:_MAX_QUOTED_CHARS] for part in problem["loc"])
    if not param:
        return invalid(f"{message}.")
    if problem["type"] == "extra_forbidden":
        return invalid(f"Unknown field {quoted(param)}.", param)
    return invalid(f"Invalid {quoted(param)}: {message}.", param)


@contextmanager
def refusing_invalid(place: str = "") -> Iterator[None]:
    """Pydantic's errors become refusals. `place`, such as "Line 3: ", begins their message."""
    try:
        yield
    except ValidationError as error:
        refusal = explain(error)
        raise invalid(place + refusal.message, refusal.param) from None
