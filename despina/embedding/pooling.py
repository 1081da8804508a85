"""From a vector for each token to one for the text, and from that to the answer."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from despina.formats.embedding import FinalActivation, Pooling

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

ACTIVATIONS: dict[FinalActivation, Callable[[Vectors], Vectors]] = {
    "unit_length": lambda x: x / np.float32(max(float(np.linalg.norm(x)), _LEAST_NORM)),
    "sigmoid": lambda x: np.exp(-np.logaddexp(np.float32(0), -x)),
    "softmax": lambda x: np.exp(x - np.logaddexp.reduce(x)),
}


def pool(output: Vectors, modes: list[Pooling]) -> Vectors:
    """`output` is what the graph gave for one input. With no modes, it has pooled already."""
    return np.concatenate([_POOLERS[mode](output) for mode in modes] or [output], dtype=np.float32)
