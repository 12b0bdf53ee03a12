"""The expected information about the decisive step from one more rollout at each step."""

from collections.abc import Sequence

import numpy as np

from car_core.attribution.arrays import FloatArray, compute_binary_entropy, normalize_weights
from car_core.attribution.decisive.posterior import Posterior
from car_core.attribution.decisive.prior import LEVEL_SPACING, RATES

_SAMPLE_COUNT = 1000
"""The curves used. More would cost time without changing which step is selected."""
_ANSWER_GROUPS = 10
"""Improbable neighbouring answers are merged, so that each group has enough samples."""
_ACTION_WEIGHT = 0.5
"""Discounts the information in actions, which the likelihood trusts only in part."""
_BACKGROUND_DEVIATION_RATE = 0.15
"""The assumed share of passing rollouts that deviate at a step for no relevant reason."""
_MIN_GAIN = 1e-6
"""Keeps a gain positive, so that it can be a divisor."""


class InformationModel:
    def __init__(self, posterior: Posterior) -> None:
        self._rates = RATES[posterior.levels[:, :_SAMPLE_COUNT]]
        self._drops = np.maximum(posterior.drops[:, :_SAMPLE_COUNT], 0) * LEVEL_SPACING
        is_best = posterior.is_right[posterior.best_answer, :_SAMPLE_COUNT]
        answers = posterior.answers[:_SAMPLE_COUNT]
        other_counts = np.bincount(answers[~is_best], minlength=posterior.step_count + 1)
        groups = np.ceil(other_counts.cumsum() / max(int(other_counts.sum()), 1) * _ANSWER_GROUPS)
        groups[-1] = _ANSWER_GROUPS + 1  # "no step" is not a neighbour of the last step
        sample_groups = np.where(is_best, -1, groups[answers])
        self._membership = sample_groups[:, None] == np.unique(sample_groups)

    def compute_gains(self, pending: Sequence[int], rng: np.random.Generator) -> FloatArray:
        """Return the gain in nats by start step. The last entry is for rescoring the recording."""
        weights = self._compute_weights(pending, rng)
        group_weights = weights @ self._membership
        averaging = self._membership * weights[:, None] / group_weights
        rates = self._rates @ averaging
        mean_rates = rates @ group_weights
        gains = compute_binary_entropy(mean_rates) - compute_binary_entropy(rates) @ group_weights
        # A rollout also shows, for every later step, whether it passed after deviating there.
        deviations = self._drops @ averaging + _BACKGROUND_DEVIATION_RATE * mean_rates[:-1, None]
        ratios = deviations / (deviations @ group_weights)[:, None]
        action_gains = deviations * np.log(ratios) @ group_weights
        gains[:-1] += _ACTION_WEIGHT * action_gains[::-1].cumsum()[::-1]
        return np.asarray(np.maximum(gains, _MIN_GAIN))

    def _compute_weights(self, pending: Sequence[int], rng: np.random.Generator) -> FloatArray:
        """Weight the samples as if the `pending` rollouts had the outcomes that one random sample
        expects, so that concurrent rollouts are not redundant.
        """
        rates = self._rates[list(pending)]
        expected = rates[:, rng.integers(rates.shape[1])]
        logs = expected @ np.log(rates) + (1 - expected) @ np.log1p(-rates)
        return normalize_weights(np.exp(logs - logs.max()) + np.finfo(float).eps)
