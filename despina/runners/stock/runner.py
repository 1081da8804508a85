"""Turns a step's spans into as few runs as a stock graph allows."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from despina.protocol.step import Span, StepPlan, StepResult
from despina.runners.interface import RunnerInfo
from despina.runners.stock.abilities import GraphAbilities, discover
from despina.runners.stock.driver import Driver, Padding, Rows
from despina.runners.stock.local import LocalGraph
from despina.runners.stock.past import PastPool, end_of, token_bytes
from despina.runners.stock.signature import Array, RunnableGraph, Signature


class StockRunner:
    """`max_run_bytes` bounds a batch's past and a run's logits, where the work can be divided."""

    def __init__(
        self,
        graph: RunnableGraph,
        signature: Signature,
        info: RunnerInfo,
        kv: PastPool,
        max_run_bytes: int,
    ) -> None:
        self.info = info
        self._graph = graph
        self._signature = signature
        self.kv = kv
        self._driver = Driver(graph, signature, self.kv)
        self._max_batch_tokens = max_run_bytes // token_bytes(signature.past)
        self._max_new_tokens = max(1, max_run_bytes // (4 * signature.num_logits))

    @cached_property
    def abilities(self) -> GraphAbilities:
        """Found on first use: Triton allows no call to another model while this one loads."""
        return discover(self._graph, self._signature)

    def run(self, plan: StepPlan) -> StepResult:
        spans, hidden = plan.spans, plan.wants_hidden_states
        for span in spans:
            self.kv.store_token_ids(span)
        decoding = [i for i, span in enumerate(spans) if self._is_decoding(span)]
        results: list[list[Rows]] = [[] for _ in spans]

        for i in sorted(set(range(len(spans))) - set(decoding)):
            for piece in self._pieces(spans[i]):
                results[i] += self._driver.run([piece], hidden_states=hidden)
        padding = self.abilities.padding or Padding.LEFT
        for batch in self._batches(spans, decoding):
            outputs = self._driver.run([spans[i] for i in batch], padding, hidden_states=hidden)
            for i, rows in zip(batch, outputs, strict=True):
                results[i].append(rows)
        return self._joined([rows for result in results for rows in result], hidden)

    def unload(self) -> None:
        if isinstance(self._graph, LocalGraph):
            self._graph.close()

    def load(self) -> None:
        if isinstance(self._graph, LocalGraph):
            self._graph.open()

    def portable_kv(self) -> None:
        return None

    def describe_setup(self) -> None:
        return None

    def _is_decoding(self, span: Span) -> bool:
        return bool(self._signature.past) and span.start > 0 and len(span.token_ids) == 1

    def _batches(self, spans: Sequence[Span], decoding: list[int]) -> Iterator[list[int]]:
        """Groups sequences of like length, since the longest sets the cost of all."""
        batch: list[int] = []
        for i in sorted(decoding, key=lambda i: -spans[i].start):
            if batch and not self._admits(len(batch), spans[batch[0]].start, spans[i].start):
                yield batch
                batch = []
            batch.append(i)
        if batch:
            yield batch

    def _admits(self, batch_size: int, longest: int, length: int) -> bool:
        return (
            self.abilities.batches
            and (self.abilities.padding is not None or length == longest)
            and batch_size != self._signature.max_batch_size
            and (batch_size + 1) * longest <= self._max_batch_tokens
        )

    def _pieces(self, span: Span) -> list[Span]:
        """Divides a span into runs that the graph can do."""
        if not self._signature.past:
            # Only the token ids are kept, so a run that gives no output would be wasted.
            pieces = self._split(span, end_of(span)) if span.num_outputs else []
            return [self.kv.from_the_start(piece) for piece in pieces]
        if self.abilities.extends_past:
            return self._split(span, self._max_new_tokens)
        reads_at_once = self._signature.is_merged and not span.start
        return self._split(span, end_of(span) if reads_at_once else 1)

    def _split(self, span: Span, longest: int) -> list[Span]:
        count = len(span.token_ids)
        first_wanted = count - span.num_outputs
        ends = {*range(longest, count, longest), count}
        if not self.abilities.scores_every_token:
            ends.update(range(first_wanted + 1, count))
        cuts = sorted(ends)
        return [
            Span(
                span.token_ids[begin:end],
                span.start + begin,
                span.block_tables,
                num_outputs=max(0, end - max(begin, first_wanted)),
            )
            for begin, end in zip([0, *cuts], cuts, strict=False)
        ]

    def _joined(self, results: list[Rows], wants_hidden_states: bool) -> StepResult:
        def stack(output: int, width: int) -> Array:
            nothing = np.empty((0, width), np.float32)
            return np.concatenate([nothing, *(rows[output] for rows in results)])

        logits = stack(0, self.info.num_logits)
        if wants_hidden_states and self.info.hidden_size:
            return StepResult(logits, stack(1, self.info.hidden_size))
        return StepResult(logits)
