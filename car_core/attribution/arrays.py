"""Array types and helpers that the estimators share."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.floating[Any]]
BoolArray = NDArray[np.bool_]
IntArray = NDArray[np.int64]


def normalize_weights(weights: FloatArray) -> FloatArray:
    """Scale `weights` to sum to 1 along the last axis."""
    shares: FloatArray = weights / weights.sum(-1, keepdims=True)
    return shares


def create_rng(seed: int, *stream: int) -> np.random.Generator:
    """Return a generator for `seed` and `stream`. Streams are independent of the order of use."""
    return np.random.default_rng([seed % 2**64, *stream])


def compute_binary_entropy(probability: FloatArray) -> FloatArray:
    """Return the entropy in nats of a Bernoulli variable for each `probability`."""
    p = np.clip(probability, 1e-12, 1 - 1e-12)
    nats: FloatArray = -(p * np.log(p) + (1 - p) * np.log1p(-p))
    return nats
