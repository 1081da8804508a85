"""Reads JSON that a caller sent, refusing what later code could not handle or send on."""

import json
import math
from typing import Any

from pydantic_core import from_json

from despina.errors import ErrorCode, RequestError, invalid, quoted
from despina.protocol.limits import MAX_JSON_DEPTH, MAX_REQUEST_BYTES, MAX_TOKEN_LIST

#: Bytes alone do not bound the work: 32 MiB of `[],` would be ten million lists.
MAX_JSON_VALUES = 2 * MAX_TOKEN_LIST
#: These cost far more than a number does. There is room for a `logit_bias` on every token.
MAX_JSON_KEYS = 2**19
MAX_JSON_CONTAINERS = 2**17

_TOO_DEEP = f"it is nested more than {MAX_JSON_DEPTH} levels deep"


class _Flaw(Exception):
    """A value that parses but is unusable. Each enclosing level adds its key to `path`."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.path: list[str] = []


def parse_json(data: bytes | str, what: str) -> Any:
    """The value in `data`. `what` names it in errors, as in "the request body"."""
    text = _decode(data, what)
    if len(text) > MAX_JSON_CONTAINERS:
        _check_counts(text, what)
    try:
        value = json.loads(text)
        _check(value, depth=0)
    except json.JSONDecodeError as error:
        raise invalid(f"Invalid JSON in {what}: {error}.") from None
    except ValueError:
        raise invalid(f"Invalid JSON in {what}: a number has too many digits.") from None
    except RecursionError:
        raise invalid(f"Invalid JSON in {what}: {_TOO_DEEP}.") from None
    except _Flaw as flaw:
        raise _explain(flaw, what) from None
    return value


def _decode(data: bytes | str, what: str) -> str:
    if len(data) > MAX_REQUEST_BYTES:
        raise _too_large(f"There are more than {MAX_REQUEST_BYTES:,} bytes in {what}.")
    try:
        return data if isinstance(data, str) else data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise invalid(f"Invalid JSON in {what}: byte {error.start} is not UTF-8.") from None


def _too_large(problem: str) -> RequestError:
    return RequestError(ErrorCode.REQUEST_TOO_LARGE, f"{problem} Send less in one request.")


def _check_counts(text: str, what: str) -> None:
    """Counts the punctuation outside strings, without building any value."""
    unescaped = text.replace("\\\\", "").replace('\\"', "")
    outside_strings = "".join(unescaped.split('"', 4 * MAX_JSON_VALUES)[::2])
    for kind, marks, limit in (
        ("values", ",[{", MAX_JSON_VALUES),
        ("keys", ":", MAX_JSON_KEYS),
        ("objects and arrays", "[{", MAX_JSON_CONTAINERS),
    ):
        if sum(map(outside_strings.count, marks)) > limit:
            raise _too_large(f"There are more than {limit:,} JSON {kind} in {what}.")


def _check(value: Any, depth: int) -> None:
    if isinstance(value, str):
        _check_text(value)
    elif isinstance(value, float) and not math.isfinite(value):
        raise _Flaw("a number must be finite")
    elif isinstance(value, dict | list):
        _check_members(value, depth + 1)


def _check_members(container: dict[str, Any] | list[Any], depth: int) -> None:
    if depth > MAX_JSON_DEPTH:
        raise _Flaw(_TOO_DEEP)
    if isinstance(container, dict):
        _check_text("".join(container))
    for key, member in container.items() if isinstance(container, dict) else enumerate(container):
        if type(member) is int:  # Token lists are long, and every integer is fine.
            continue
        try:
            _check(member, depth)
        except _Flaw as flaw:
            flaw.path.insert(0, str(key))
            raise


def _check_text(text: str) -> None:
    if text.isascii():
        return
    try:
        text.encode()
    except UnicodeEncodeError:
        raise _Flaw("text holds half of a surrogate pair, which is not valid Unicode") from None


def _explain(flaw: _Flaw, what: str) -> RequestError:
    if not flaw.path:
        return invalid(f"Invalid JSON in {what}: {flaw.reason}.")
    param = ".".join(flaw.path[:1] if flaw.reason == _TOO_DEEP else flaw.path)
    return invalid(f"Invalid {quoted(param)} in {what}: {flaw.reason}.", param)


def partial_object(text: str, keeps_open_string: bool) -> dict[str, Any]:
    """What there is of a JSON object that may be cut short. Anything else is an empty one."""
    try:
        value = from_json(text, allow_partial="trailing-strings" if keeps_open_string else True)
    except (ValueError, TypeError):
        return {}
    return value if isinstance(value, dict) else {}
