"""The likelihood of the actions that rollouts took at one step, given their outcomes.

If repeating the recorded action leads to the recorded state, then by Bayes' rule the odds ratio of
rescue(k + 1) to rescue(k) equals P(repeat | pass) / P(repeat | fail). So where the curve drops,
passing rollouts avoid the recorded action, and where it is level they do not.

That premise fails if the mistake is in the wording, or if the rollout had already diverged. Both
cases are mixture components, so actions have a bounded weight and outcomes can overrule them.
"""

from functools import lru_cache

import numpy as np

from car_core.attribution.arrays import FloatArray
from car_core.attribution.decisive.prior import IS_SLOPE, RATES

type ActionTable = tuple[int, ...]
"""Rollouts that: failed and repeated, failed and deviated, passed and repeated, passed and
deviated."""

_REPEAT_RATES = np.array([1e-5, 0.03, 0.15, 0.4, 0.65, 0.85, 0.95, 0.995])
_REPEAT_RATE_PRIOR = np.array([0.11, 0.04, 0.07, 0.08, 0.12, 0.2, 0.18, 0.2])
"""Most recorded actions are usually repeated. One that never is must fit a level curve at any
sample size, so the lowest rate is nearly 0."""
_VISIBILITIES = np.array([1.0, 0.75, 0.4, 0.0])
_VISIBILITY_PRIOR = np.array([0.5, 0.22, 0.13, 0.15])
"""The share of a change in rescue that shows in the action. It is 0 for a mistake in wording."""
_CONSEQUENCES_PER_RUN = 3.0
"""The prior number of steps whose action predicts the outcome only through an earlier decision."""
_MAX_CONSEQUENCE_SHARE = 0.25
"""Caps the prior share of such steps in a short run."""
_DIFFUSE_SHARE = 0.7
"""The share of small drops that stand for many tiny ones, which no single step's actions show."""
_MAX_LOG_FACTOR = 100.0
"""Keeps a product of factors within the floating-point range."""
_CACHE_SIZE = 2048
"""Neighbouring steps and successive fits share most tables. An entry takes 4 kB."""


def _build_log_probabilities() -> FloatArray:
    """Return log P(action | outcome) by table cell, component, level before and level after."""
    odds = RATES / (1 - RATES)
    odds_ratio = odds[None, :] / odds[:, None]
    visibility = _VISIBILITIES[:, None, None]
    cells = []
    for ratio in (1 / odds_ratio, odds_ratio):
        relative_rate = visibility * np.minimum(ratio, 1) + 1 - visibility
        repeat = np.multiply.outer(_REPEAT_RATES, relative_rate).reshape(-1, *ratio.shape)
        cells += [repeat, 1 - repeat]
    return np.asarray(np.log(cells))


_LOG_PROBABILITIES = _build_log_probabilities()
_LOG_PRIOR = np.log(np.outer(_REPEAT_RATE_PRIOR, _VISIBILITY_PRIOR)).reshape(-1, 1, 1)


@lru_cache(_CACHE_SIZE)
def compute_action_factor(
    direct: ActionTable, indirect: ActionTable, step_count: int
) -> FloatArray:
    """Return the Bayes factor against a level curve, by level before and after the step.

    `direct` counts the rollouts that started at the step, and `indirect` those from earlier steps.
    """
    consequence_share = min(_CONSEQUENCES_PER_RUN / step_count, _MAX_CONSEQUENCE_SHARE)
    pooled = tuple(map(sum, zip(direct, indirect, strict=True)))
    # For a consequence, failing and passing rollouts from earlier steps have unrelated rates.
    unrelated = sum(
        _compute_log_likelihood(table)[0, 0]
        for table in ((*indirect[:2], 0, 0), (0, 0, *indirect[2:]))
    )
    logs = np.logaddexp(
        np.log1p(-consequence_share) + _compute_log_likelihood(pooled),
        np.log(consequence_share) + _compute_log_likelihood(direct) + unrelated,
    )
    factor: FloatArray = np.exp(np.minimum(logs - logs[0, 0], _MAX_LOG_FACTOR))
    factor[IS_SLOPE] = _DIFFUSE_SHARE + (1 - _DIFFUSE_SHARE) * factor[IS_SLOPE]
    return factor


@lru_cache(_CACHE_SIZE)
def _compute_log_likelihood(table: ActionTable) -> FloatArray:
    logs = np.einsum("i,i...", np.array(table, dtype=float), _LOG_PROBABILITIES) + _LOG_PRIOR
    peak = logs.max(0)
    total: FloatArray = peak + np.log(np.exp(logs - peak).sum(0))
    return total
