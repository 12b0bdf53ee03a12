"""Combine the prior with the outcomes and actions of rollouts, and sample rescue curves."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from car_core.attribution.arrays import FloatArray, IntArray, normalize_weights
from car_core.attribution.decisive import prior
from car_core.attribution.decisive.action_likelihood import compute_action_factor
from car_core.attribution.decisive.actions import DELAYED, OMITTED, REPEATED

_MIN_LOG_LIKELIHOOD = -200.0
"""Keeps every level's likelihood positive, so that normalisation never divides by 0."""
_LOG_RATES = np.log([1 - prior.RATES, prior.RATES])


class Probe(NamedTuple):
    """A rollout that kept the recording before `start` and resampled the rest."""

    start: int
    passed: bool | None
    actions: Sequence[str] = ()
    rollout_index: int = 0


class Evidence:
    """The counts over probes that the likelihood depends on."""

    def __init__(self, step_count: int) -> None:
        self.outcomes = np.zeros((step_count + 1, 2), dtype=int)
        """Failures and passes by start step. The last row is the unchanged recording."""
        self.actions = np.zeros((step_count, 2, 2, OMITTED + 1), dtype=int)
        """Counts by step, whether the probe started earlier, outcome and action code."""

    def add_probe(self, probe: Probe, codes: IntArray) -> None:
        """Count `probe`, which has an outcome. `codes` has its action code for each step."""
        steps, outcome = np.arange(probe.start, len(codes)), int(bool(probe.passed))
        self.outcomes[probe.start, outcome] += 1
        self.actions[steps, np.minimum(steps - probe.start, 1), outcome, codes[steps]] += 1


class CurveModel:
    def __init__(self, step_count: int, is_scorer_exact: bool) -> None:
        self._step_count = step_count
        self._transition_prior = prior.build_transition_prior(step_count)
        self._final_prior = prior.build_final_prior(is_scorer_exact)

    def sample_levels(
        self, evidence: Evidence, count: int, rng: np.random.Generator
    ) -> NDArray[np.int8]:
        """Draw `count` curves from the posterior, as indices of `LEVELS` by step and sample."""
        logs = evidence.outcomes @ _LOG_RATES
        likelihood = np.exp(np.maximum(logs - logs.max(1, keepdims=True), _MIN_LOG_LIKELIHOOD))
        factors = self._compute_action_factors(evidence.actions)
        factors *= likelihood[:-1, :, None]

        # Backward filtering: the weight of each slope and level, given the later steps' evidence.
        weights = np.outer(prior.SLOPE_PRIOR, self._final_prior * likelihood[-1])
        later_weights = []
        for factor in factors[::-1]:
            later_weights.append(weights[:, None, :])
            weights = (self._transition_prior * factor @ weights[:, :, None])[:, :, 0]
            weights /= weights.sum()

        # Forward sampling. A state is a (slope, level) pair, and indexes a row of `transitions`.
        level_count = len(prior.LEVELS)
        levels = np.empty((self._step_count + 1, count), dtype=np.int8)
        states = rng.choice(weights.size, count, p=weights.ravel())
        levels[0] = states % level_count
        slope_offsets = states - levels[0]
        for step, factor in enumerate(factors):
            transitions = self._transition_prior * factor * later_weights.pop()
            # Each row sums to 1, so row r covers (r, r + 1] of the cumulative sum.
            totals = normalize_weights(transitions + np.finfo(float).tiny).cumsum()
            levels[step + 1] = totals.searchsorted(states + rng.random(count)) % level_count
            states = slope_offsets + levels[step + 1]
        return levels

    def _compute_action_factors(self, actions: IntArray) -> FloatArray:
        """Average over two readings of an inserted action: a harmless detour, or a deviation."""
        repeated, delayed, omitted = (actions[..., code] for code in (REPEATED, DELAYED, OMITTED))
        readings = (repeated + delayed, omitted), (repeated, delayed + omitted)
        factors = np.zeros((self._step_count, *self._transition_prior.shape[1:]))
        for reading in readings:
            tables = np.stack(reading, -1).reshape(self._step_count, 2, -1).tolist()
            for factor, (direct, indirect) in zip(factors, tables, strict=True):
                factor += compute_action_factor(tuple(direct), tuple(indirect), self._step_count)
        return factors / len(readings)
