"""The prior over rescue curves: a Markov chain over levels, read backward from the recorded end.

A curve has a few jumps, and between them a slope that is the same throughout the run.
"""

import numpy as np

from car_core.attribution.arrays import FloatArray, normalize_weights

LEVEL_SPACING = 0.05
LEVELS = np.linspace(0, 1, round(1 / LEVEL_SPACING) + 1)
RATES = np.clip(LEVELS, 0.005, 0.99)
"""The pass rate at each level. It is never 0 or 1, so that one fluke cannot exclude a level."""
_LEVEL_DROPS = np.subtract.outer(np.arange(len(LEVELS)), np.arange(len(LEVELS)))
IS_SLOPE = np.isin(_LEVEL_DROPS, (0, 1, 2))
"""By level before and after a step: it is level, or drops by less than a decisive step does."""

_SLOPES = np.array([0.7, 5.0, 14.0])
SLOPE_PRIOR = np.array([0.5, 0.35, 0.15])
"""The levels lost in small drops over a whole run: the agent recovers never, sometimes or often."""
_DROPS_PER_RUN = 1.3
"""The expected number of downward jumps, which leaves about a quarter of runs without one."""
_RISES_PER_RUN = 0.4
"""Upward jumps are rarer: the recorded run must have done something unusually good."""
_MIN_PRIOR_STEPS = 3
"""A shorter run gets the per-step probabilities of a run this long, so that they stay below 1."""
_NOISY_SCORER_PROBABILITY = 0.1
"""The prior probability that a scorer sometimes passes the unchanged recording."""
_NOISE_DECAY = 0.75
"""Each further level of such false passes is this much less probable."""


def build_transition_prior(step_count: int) -> FloatArray:
    """Return P(level before a step | level after it), indexed by slope, before and after."""
    step_count = max(step_count, _MIN_PRIOR_STEPS)
    drop, mean = _LEVEL_DROPS, _SLOPES[:, None, None] / step_count
    # A Poisson number of levels, truncated below the smallest decisive drop.
    slope = np.select([drop == 0, drop == 1, drop == 2], [np.ones_like(mean), mean, mean**2 / 2])
    slope /= slope.sum(1, keepdims=True)
    jumps = np.select([drop > 1, drop < 0], [_DROPS_PER_RUN, _RISES_PER_RUN])
    jumps /= step_count * (len(LEVELS) - 1)
    prior: FloatArray = jumps + slope * (1 - jumps.sum(0))
    return prior


def build_final_prior(is_scorer_exact: bool) -> FloatArray:
    """Return the prior over the level after the last step: the scorer's false pass rate."""
    noise_probability = 0.0 if is_scorer_exact else _NOISY_SCORER_PROBABILITY
    noise = normalize_weights(_NOISE_DECAY ** np.arange(len(LEVELS) - 1.0))
    return np.append(1 - noise_probability, noise_probability * noise)
