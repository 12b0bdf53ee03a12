"""Shapley values of any number of players, by weighted regression over random coalitions.

This is Charnes et al.'s (1988) least-squares form of the value, known from KernelSHAP. It assumes
nothing about the game, and serves where the value is spread over too many players for the tree.
"""

import numpy as np

from car_core.attribution.arrays import FloatArray
from car_core.attribution.games.sampler import SampleMatrix

_MIN_EXTRA_SAMPLES = 10
"""Samples required beyond two per player, so that the residual variance can be estimated."""
_MAX_BERNOULLI_VARIANCE = 0.25
"""One pseudo-sample of this variance keeps unanimous samples from implying certainty."""
_SIZE_POLYNOMIAL_TERMS = 4
"""The trend in coalition size is removed with at most a cubic."""
_MAX_LEVERAGE = 0.9
"""Bounds the leverage correction of a residual."""
_LEVERAGE_EXPONENT = 1.5
"""Between the HC2 (1) and HC3 (2) robust variance estimators."""
_RESIDUAL_VARIANCE_FLOOR = 0.5
"""Spread over the samples, so that a perfect fit still has a positive error."""


def fit_shapley_regression(samples: SampleMatrix) -> tuple[FloatArray, FloatArray] | None:
    """Return values and standard errors from the uniform samples, or None if they are too few."""
    held, values = ~samples.resampled[samples.is_uniform], samples.values[samples.is_uniform]
    player_count, sizes = held.shape[1], held.sum(1)
    empty_values, grand_values = values[sizes == 0], values[sizes == player_count]
    is_proper_subset = (sizes > 0) & (sizes < player_count)
    if (
        not len(empty_values)
        or not len(grand_values)
        or is_proper_subset.sum() < 2 * player_count + _MIN_EXTRA_SAMPLES
    ):
        return None
    held, values, sizes = held[is_proper_subset], values[is_proper_subset], sizes[is_proper_subset]
    total = grand_values.mean() - empty_values.mean()
    total_variance = sum(
        (endpoint_values.var() + _MAX_BERNOULLI_VARIANCE / len(endpoint_values))
        / len(endpoint_values)
        for endpoint_values in (empty_values, grand_values)
    )

    # A trend in coalition size affects all players equally, so subtracting it only removes noise.
    size_basis = np.vander(sizes / player_count, min(_SIZE_POLYNOMIAL_TERMS, player_count - 1))
    values = values - size_basis @ np.linalg.lstsq(size_basis, values)[0]
    design = held - sizes[:, None] / player_count
    weights = 1 / (sizes * (player_count - sizes))
    solver = np.linalg.pinv((design.T * weights) @ design, hermitian=True) @ (design.T * weights)
    differences = solver @ values
    leverage = np.minimum((design * solver.T).sum(1), _MAX_LEVERAGE)
    residual_variance = (values - design @ differences) ** 2 / (
        1 - leverage
    ) ** _LEVERAGE_EXPONENT + _RESIDUAL_VARIANCE_FLOOR / len(values)
    errors: FloatArray = np.sqrt(solver**2 @ residual_variance + total_variance / player_count**2)
    return differences + total / player_count, errors
