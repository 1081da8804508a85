"""What is known of one request. It holds none of the caller's text."""

import json
import re
import time
from dataclasses import dataclass, field

from despina.errors import ErrorCode
from despina.protocol.calls import Origin
from despina.protocol.events import Statistics
from despina.protocol.options import GenerationOptions

#: Begins a record's line in the log.
LINE_PREFIX = "request="

_MAX_ID_LENGTH = 128
_PLAIN = re.compile(r"[\w./:@+-]+", re.ASCII)


@dataclass(eq=False, slots=True)
class Record:
    origin: Origin
    #: None unless it is a generation.
    options: GenerationOptions | None = None
    #: Before its model was loaded, if it had to wait for that.
    arrived_at: float = field(init=False)
    #: Of the choices that have ended.
    finish_reasons: list[str] = field(default_factory=list)
    #: By choice.
    last_delta_at: dict[int, float] = field(default_factory=dict)
    #: None if the model never took it on.
    statistics: Statistics | None = None
    error: ErrorCode | None = None

    def __post_init__(self) -> None:
        self.arrived_at = time.monotonic() - self.origin.loading_ms / 1000

    @property
    def request_id(self) -> str:
        return self.origin.request_id[:_MAX_ID_LENGTH]

    @property
    def outcome(self) -> str:
        return self.error or ",".join(dict.fromkeys(self.finish_reasons)) or "stop"

    def note_run(self, began_at: float, num_tokens: int) -> None:
        """A model that does not generate has just computed some of the request's inputs."""

        def ms_until(moment: float) -> float:
            return max(0, (moment - self.arrived_at) * 1000 - self.origin.loading_ms)

        self.statistics = self.statistics or Statistics(prompt_tokens=0, wait_ms=ms_until(began_at))
        self.statistics.prompt_tokens += num_tokens
        self.statistics.total_ms = self.statistics.first_token_ms = ms_until(time.monotonic())

    def phases_ms(self) -> dict[str, float]:
        """They follow each other. One that the request did not reach takes no time."""
        if statistics := self.statistics:
            queue, end = statistics.wait_ms, statistics.total_ms
            first_token = max(queue, statistics.first_token_ms)
        else:
            elapsed = (time.monotonic() - self.arrived_at) * 1000
            queue = first_token = end = max(0, elapsed - self.origin.loading_ms)
        return {
            "loading": self.origin.loading_ms,
            "queue": queue,
            "prefill": first_token - queue,
            "decode": end - first_token,
        }

    def line(self, model_id: str, version: str) -> str:
        """In logfmt. Whatever a caller's id holds, it stays one field of one line."""
        statistics = self.statistics or Statistics(prompt_tokens=0)
        fields = {
            "via": self.origin.via,
            "model": _word(model_id),
            "version": version,
            "outcome": self.outcome,
            "prompt_tokens": statistics.prompt_tokens,
            "cached_tokens": statistics.cached_tokens,
            "output_tokens": statistics.output_tokens,
            **{f"{phase}_ms": round(ms) for phase, ms in self.phases_ms().items()},
        }
        rest = " ".join(f"{name}={value}" for name, value in fields.items())
        return f"{LINE_PREFIX}{_word(self.request_id)} {rest}"


def _word(text: str) -> str:
    return text if _PLAIN.fullmatch(text) else json.dumps(text)
