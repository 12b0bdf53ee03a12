"""Find the feature, such as a word, that tells a player's recorded action from its alternatives.

Where a decision is made in text, every resample looks reworded. With the right word, resamples
split into repeats and changes, which screening and the tree use as they do for tool calls.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from car_core.attribution.arrays import BoolArray, FloatArray

_MIN_FEATURE_SHARE = 0.05


def find_recurring_features(differences: Sequence[frozenset[str]]) -> list[tuple[int, ...]]:
    """Return the distinct sets of rows that share a feature, except one-off and constant ones."""
    rows_by_feature: dict[str, list[int]] = defaultdict(list)
    for row, features in enumerate(differences):
        for feature in features:
            rows_by_feature[feature].append(row)
    min_count = max(2, _MIN_FEATURE_SHARE * len(differences))
    return sorted(
        {tuple(r) for r in rows_by_feature.values() if min_count <= len(r) < len(differences)}
    )


def refine_changes(
    changed: BoolArray, differences: Sequence[frozenset[str] | None], values: FloatArray
) -> BoolArray:
    """Return which of one player's resamples count as changed.

    `differences` is None where `changed` is certain, and `values` is NaN for a sample with no
    outcome. The feature most associated with `values` is used, if it beats `changed` after a
    penalty for the number of candidates.
    """
    rows = np.flatnonzero([features is not None for features in differences])
    candidates = find_recurring_features([f for f in differences if f is not None])
    has_value = ~np.isnan(values)
    if not (candidates and has_value.any()):
        return changed
    flags = np.tile(changed, (len(candidates) + 1, 1))
    for candidate_flags, candidate in zip(flags, candidates, strict=False):
        candidate_flags[rows] = False
        candidate_flags[rows[list(candidate)]] = True
    centred_flags = flags[:, has_value] - flags[:, has_value].mean(1, keepdims=True)
    centred_values = values[has_value] - values[has_value].mean()
    chi_squares = (centred_flags @ centred_values) ** 2 / (
        (centred_flags**2).sum(1) * centred_values.var() + 1e-12
    )
    chi_squares[:-1] -= 2 * math.log(len(candidates))
    best_flags: BoolArray = flags[chi_squares.argmax()]
    return best_flags
