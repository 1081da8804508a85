"""One streamed reply, as the times at which its text arrived."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any


class ReplyError(Exception):
    """A request did not end in a whole reply."""


@dataclass(frozen=True)
class Timing:
    """Times are in seconds. An event is a chunk with text, and may hold several tokens."""

    sent_at: float
    event_times: list[float]
    ended_at: float
    num_input_tokens: int
    num_cached_tokens: int
    num_output_tokens: int

    @classmethod
    def of_stream(cls, sent_at: float, reads: list[tuple[float, bytes]]) -> "Timing":
        """Parses what was read, and when. That waits until the end, to keep the timing light."""
        event_times, usage, is_finished = [], None, False
        try:
            for read_at, chunk in _chunks(reads):
                if "error" in chunk:
                    raise ReplyError(f"The stream ended with {json.dumps(chunk['error'])}.")
                choices = chunk.get("choices") or []
                if any(map(_has_text, choices)):
                    event_times.append(read_at)
                is_finished |= any(choice.get("finish_reason") for choice in choices)
                usage = chunk.get("usage") or usage
            if not is_finished:
                raise ReplyError("The reply is not a stream that ends with a finish reason.")
            if not usage:
                raise ReplyError("The stream has no usage, so its tokens cannot be counted.")
            return cls(
                sent_at=sent_at,
                event_times=event_times or [reads[-1][0]],
                ended_at=reads[-1][0],
                num_input_tokens=usage["prompt_tokens"],
                num_cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens")
                or 0,
                num_output_tokens=usage["completion_tokens"],
            )
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ReplyError(f"The stream is not in OpenAI's format: {error!r}.") from error


def _chunks(reads: Iterable[tuple[float, bytes]]) -> Iterator[tuple[float, dict[str, Any]]]:
    unfinished = b""
    for read_at, data in reads:
        *lines, unfinished = (unfinished + data).split(b"\n")
        for line in lines:
            field, _, value = line.partition(b":")
            if field == b"data" and value.strip() != b"[DONE]":
                yield read_at, json.loads(value)


def _has_text(choice: dict[str, Any]) -> bool:
    delta = choice.get("delta") or {}
    fields = ("content", "reasoning", "reasoning_content", "tool_calls")
    return bool(choice.get("text")) or any(delta.get(field) for field in fields)
