"""The workloads on which the servers are compared. Each score is tokens a second."""

import random
from dataclasses import dataclass
from typing import Literal

from despina.clients.bench.prompts import random_prompt
from despina.clients.bench.report import BenchReport
from scripts.benchmark.limits import Limit


@dataclass(frozen=True)
class Workload:
    streams: int
    #: What each turn adds to the prompt so far, and how many tokens it asks for.
    turns: tuple[tuple[int, int], ...]
    #: Output over the whole run, output while all streams decode, or input until the first output.
    #: For "decode", the prompts are computed and cached beforehand.
    counts: Literal["output", "decode", "input"] = "output"
    #: Whether every stream has the same prompt, as the choices of one request do.
    is_shared: bool = False

    @property
    def input_tokens(self) -> int:
        return sum(added for added, _ in self.turns)

    @property
    def context_length(self) -> int:
        return self.input_tokens + max(asked for _, asked in self.turns) + 1

    def prompts(self, rng: random.Random) -> list[list[str]]:
        """By turn and stream."""
        turns = [[""] * self.streams]
        for added, _ in self.turns:
            turns.append([before + random_prompt(rng, added) for before in turns[-1]])
        return [turn[:1] * self.streams if self.is_shared else turn for turn in turns[1:]]

    def score(self, reports: list[BenchReport]) -> float:
        if self.counts == "input":
            return reports[0].input_tokens / reports[0].time_to_first_token.max * 1000
        if self.counts == "decode":
            return decode_rate(reports[0])
        return sum(each.output_tokens for each in reports) / sum(each.seconds for each in reports)

    def best_score(self, limit: Limit) -> float:
        streams, asked = self.streams, sum(asked for _, asked in self.turns)
        prefill = decode = context = 0
        for added, own in self.turns:
            prefill += limit.seconds(streams * added, streams, context)
            context += added
            decode += (own - 1) * limit.seconds(streams, streams, context + own / 2)
        return {
            "input": streams * self.input_tokens / prefill,
            "decode": streams / limit.seconds(streams, streams, context),
            "output": streams * asked / (prefill + decode),
        }[self.counts]


def decode_rate(report: BenchReport) -> float:
    if report.decode_tokens_per_second is None:
        raise SystemExit("The streams never all decoded at once.")
    return report.decode_tokens_per_second


WORKLOADS = {
    "solo": Workload(1, ((32, 128),)),
    "crowd": Workload(16, ((256, 128),)),
    "long crowd": Workload(16, ((1000, 32),), counts="decode"),
    "shared prompt": Workload(16, ((4000, 64),), counts="decode", is_shared=True),
    "first token": Workload(1, ((1000, 1),), counts="input"),
    "long prompt": Workload(1, ((8000, 1),), counts="input"),
    "agent": Workload(1, ((8000, 1), *[(300, 100)] * 5)),
}
