"""From a vector for each token to one for the text."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from despina.formats.embedding import EncoderFormat, Pooling

Vectors = NDArray[np.float32]

_LEAST_NORM = 1e-12

_POOLERS: dict[Pooling, Callable[[Vectors], Vectors]] = {
    "CLS": lambda tokens: tokens[0],
    "MAX": lambda tokens: tokens.max(axis=0),
    "MEAN": lambda tokens: tokens.mean(axis=0),
    "MEAN_SQRT_LEN": lambda tokens: tokens.sum(axis=0) / len(tokens) ** 0.5,
    "WEIGHTED_MEAN": lambda tokens: np.average(tokens, 0, np.arange(1, len(tokens) + 1)),
    "LAST": lambda tokens: tokens[-1],
}


def pool(output: Vectors, form: EncoderFormat) -> Vectors:
    """`output` is what the graph gave for one input."""
    parts = [_POOLERS[kind](output) for kind in form.pooling] or [output]
    return shorten(np.concatenate(parts, dtype=np.float32), form.vector_length, form.normalize)


def shorten(vector: Vectors, length: int, normalize: bool) -> Vectors:
    vector = vector[:length]
    if not normalize:
        return vector
    return vector / np.float32(max(float(np.linalg.norm(vector)), _LEAST_NORM))
