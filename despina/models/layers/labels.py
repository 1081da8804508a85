"""Makes a classifier of a decoder, whose labels are a few of its tokens."""

from dataclasses import dataclass

import numpy as np

from despina.models.graph import Graph, Values


@dataclass(frozen=True)
class TokenLogits:
    #: The first of these that the checkpoint has is the output head.
    tables: tuple[str, ...]
    vocab_size: int
    token_ids: tuple[int, ...]

    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        names = [f"{scope}{table}.weight" for table in self.tables]
        name = next((name for name in names if name in graph.weights), names[0])
        table = (
            row for rows in graph.weights.chunks(name, (self.vocab_size, x.width)) for row in rows
        )
        rows = {token_id: row for token_id, row in enumerate(table) if token_id in self.token_ids}
        matrix = np.stack([rows[token_id] for token_id in self.token_ids], axis=1)
        return graph.op("MatMul", x, graph.constant(matrix))._replace(width=len(self.token_ids))


@dataclass(frozen=True)
class LogOdds:
    """The second of two logits, less the first."""

    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        against, in_favour = graph.split(x, [1, 1])
        return graph.op("Sub", in_favour, against)
