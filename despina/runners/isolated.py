"""Keeps the same-answer promise on a runner whose sums depend on the shape of its batch.

Each sequence runs alone, in pieces that only its own request decides: the prompt a block at a time,
and the reply a token at a time. So a token's numbers always come from the very same run, whether
it is computed now, is found in the cache, or is computed again after a preemption.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from despina.protocol.step import Span, StepPlan, StepResult, embeds_within, joint_across
from despina.runners.interface import Runner


class IsolatedRunner:
    """Its spans must have their `cuts`, and may divide a prompt only between two blocks."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)

    def run(self, plan: StepPlan) -> StepResult:
        kept = []
        for span in plan.spans:
            for piece, num_wanted in self._pieces(span):
                result = self._runner.run(replace(plan, spans=[piece]))
                tensors = (result.logits, result.hidden_states, result.routed_experts)
                kept.append([_last(each, num_wanted) for each in tensors])
        columns = zip(*kept, strict=True)
        logits, *others = (None if each[0] is None else np.concatenate(each) for each in columns)
        assert logits is not None
        return StepResult(logits, *others)

    def _pieces(self, span: Span) -> Iterator[tuple[Span, int]]:
        """Each with the number of its last rows that are wanted."""
        assert span.cuts
        (first_output, prompt_end), end = span.cuts, span.start + len(span.token_ids)
        first_wanted = end - span.num_outputs
        in_prompt = range(span.start, min(end, prompt_end), self._runner.kv.layout.block_size)
        edges = [*in_prompt, *range(max(span.start, prompt_end), end), end]
        for start, stop in pairwise(at for at in edges if not joint_across(span.prompt_embeds, at)):
            # Some graphs need a run for each row, so a prompt asks for the same rows every time.
            first_asked = first_output if start < prompt_end else first_wanted
            piece = replace(
                span,
                token_ids=span.token_ids[start - span.start : stop - span.start],
                start=start,
                num_outputs=max(0, stop - max(start, first_asked)),
                prompt_embeds=embeds_within(span.prompt_embeds, start, stop),
            )
            yield piece, max(0, stop - max(start, first_wanted))


def _last(rows: Any, count: int) -> Any:
    return None if rows is None else rows[len(rows) - count :]
