"""The posterior over the last step at which resampling still rescues the run.

The rescue curve is a hidden Markov chain over a grid of levels, read backward from the recorded
failure. It sometimes drops, and more rarely rises. Between those jumps it is level in one regime,
and in the other it is a slope, as for an agent that can correct its mistake on any turn.

Outcomes are the evidence. The actions that rollouts took only weight the prior on where the curve
changes, because a decision can be expressed in the wording alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np

from car_core.attribution.arrays import (
    BoolArray,
    FloatArray,
    compute_binary_entropy,
    normalize_weights,
)

DROPS_PER_RUN = 1.3
"""The prior weight of drops in rescue rate, divided among the steps."""
RISES_PER_RUN = 0.3
"""The prior weight of rises, which are rarer than drops."""
RISE_AFTER_RARE_ACTION = 0.3
"""The extra prior weight of a rise after a recorded action that the agent seldom repeats."""
WORDING_SHARE = 0.2
"""The prior share of rate changes caused by a step's text while its tool calls stay the same."""
SLOPE_PROBABILITY = 0.15
"""The prior probability of the slope regime."""
RECOVERIES_PER_RUN = 0.6
"""On a slope, the probability per step of recovering, summed over the run."""
MAX_BAYES_FACTOR = 30.0
"""Once a rescue is seen, caps how much actions can raise the prior of a drop at one step."""
MAX_HYPOTHESIS_GROUPS = 48
"""Hypotheses are merged into about this many groups, so information gain takes linear time."""

# Levels of rescue: clearly under the threshold, within half of it either side, clearly over it.
_LEVELS_BELOW, _PRIOR_BELOW = np.array([0.0, 0.3, 0.8]), np.array([0.1, 0.1, 0.05])
_LEVELS_NEAR, _PRIOR_NEAR = np.array([-0.5, 0.01, 0.55]), np.array([0.04, 0.04, 0.04])
_LEVELS_ABOVE = np.array([0.012, 0.07, 0.15, 0.27, 0.41, 0.56, 0.71, 0.84, 0.94, 1.0])
_PRIOR_ABOVE = np.array([0.12, 0.12, 0.1, 0.09, 0.09, 0.09, 0.09, 0.07, 0.04, 0.03])
# A state is a level and a regime, at index `level * _REGIME_COUNT + regime`.
_LEVEL_REGIME, _SLOPE_REGIME, _REGIME_COUNT = 0, 1, 2
_NEAR_START = _REGIME_COUNT * len(_LEVELS_BELOW)
_HIGH_START = _NEAR_START + _REGIME_COUNT
"""The first state whose level reaches the threshold."""
_NEAR_END = _NEAR_START + _REGIME_COUNT * len(_LEVELS_NEAR)
_REPEAT_SHARES = np.array([0.1, 0.3, 0.5, 0.7, 0.85, 0.95, 0.999])
_MATCH_PROBABILITIES = np.array([0.005, 0.03, 0.08, 0.2, 0.35, 0.5, 0.65, 0.8, 0.92, 0.995])
_LOG_MATCH_TERMS = np.log([1 - _MATCH_PROBABILITIES, _MATCH_PROBABILITIES])
_RATE_EPSILON = 1e-4
"""Keeps rates away from 0 and 1, so that their logarithms are finite."""

_MAX_RECOVERY_RATE = 0.05
"""Caps a short run's recovery rate per step. A steeper slope is a sequence of drops."""
_SLOPE_SUBSTEPS = 16
"""A step of a slope is this many moves of at most one level, so that it can cross several."""
_MAX_SLOPE_MULTIPLIER = 3.0
"""Each step of a slope explains few rescues, so its actions are weak evidence for a move."""
_SLOPE_STEP_COUNTS = (10, 20)
"""Between these run lengths, a step that no rescue changed ceases to count against a slope, because
each step's share of the rescues becomes too small to observe."""
_MIN_RANGE_SLOPE_PROBABILITY = 0.2
"""From this probability of a slope on, one step would overstate the precision of the answer."""
_RANGE_TAIL_FACTOR = 0.3
"""Widens a range, because the grid cannot tell rates within a tenth of the threshold apart."""
_RISE_TOLERANCE = 0.005
"""Added to a step's rate, so that the lowest match probability permits a rise even from rate 0."""
_MAX_UNIFORM_MATCH_SHARE = 0.5
"""Caps the prior share of unpredictable steps in a short run."""
_UNPREDICTABLE_STEPS_PER_RUN = 3
"""The prior number of steps whose match probability is uniform over the grid."""
_MATCH_PRIOR_EXPONENT = 3
"""Skews the other steps' prior toward repeating the recorded action."""
_MAX_DROP_WEIGHT = 2.0
"""Caps the prior weight of a drop at one step, so that actions cannot outweigh outcomes."""
_MIN_LIKELIHOOD = 1e-200
"""Avoids log(0) when a likelihood underflows."""
_MAX_LOG_LIKELIHOOD_GAP = 200
"""Keeps every transition's likelihood positive, so that normalisation never divides by 0."""
_EXTREME_ASSOCIATION_WEIGHT = 4
"""Favours decisive steps: failed rollouts almost never change them, or rescues almost always do."""
_ASSOCIATION_PRIOR = np.triu(np.ones((len(_MATCH_PROBABILITIES),) * 2), 1)
"""The prior over a step's probability of changing in failed and in rescued rollouts."""
_ASSOCIATION_PRIOR[0] *= _EXTREME_ASSOCIATION_WEIGHT
_ASSOCIATION_PRIOR[:, -1] *= _EXTREME_ASSOCIATION_WEIGHT
_ASSOCIATION_PRIOR /= _ASSOCIATION_PRIOR.sum()
_EXPLANATION_DIVISOR = 3
"""A step explains half of a rescue once its Bayes factor is the maximum divided by this."""
_MAX_ODDS_AGAINST_ANSWER = 3
"""Threshold tolerance may not select an answer more than this many times less likely than the mode.
"""


@dataclass(frozen=True)
class Probe:
    """A rollout that replayed the recording before `start` and resampled the rest."""

    start: int
    passed: bool | None
    repeats_until: int
    """The first step that differs from the recording in any way."""
    matches: Sequence[bool | None] = ()
    """For each step from `start`, whether it made the recorded calls. None if uninformative."""


@dataclass
class RolloutCounts:
    """Counts over all probes, with one row per step."""

    step_count: int
    repeats: FloatArray = field(init=False)
    """Resampled turns identical to the recording, which also count for the next step."""
    outcomes: FloatArray = field(init=False)
    """Failures and passes of rollouts that first differ here. The last row never differs."""
    actions: FloatArray = field(init=False)
    """Counts indexed by step, outcome and whether the calls changed."""
    actions_after_match: FloatArray = field(init=False)
    """Counts of matching and changed calls, where the previous step matched the recording."""
    rescues: list[BoolArray] = field(default_factory=list)
    """For each rollout that passed, the steps whose calls changed."""

    def __post_init__(self) -> None:
        self.repeats, self.outcomes = np.zeros(self.step_count), np.zeros((self.step_count + 1, 2))
        self.actions, self.actions_after_match = (
            np.zeros((self.step_count, 2, 2)),
            np.zeros((self.step_count, 2)),
        )

    def add(self, probe: Probe) -> None:
        if probe.passed is None:
            return
        self.repeats[probe.start : probe.repeats_until] += 1
        self.outcomes[probe.repeats_until, int(probe.passed)] += 1
        previous_matched, changed = True, np.zeros(self.step_count, dtype=bool)
        for step, same in enumerate(probe.matches, probe.start):
            if same is not None:
                self.actions[step, int(probe.passed), int(not same)] += 1
                self.actions_after_match[step, int(not same)] += previous_matched
            previous_matched, changed[step] = same is not False, same is False
        self.rescues += [changed] * probe.passed


class RescueCurveModel:
    """The prior and likelihood of one run's rescue curve."""

    def __init__(self, step_count: int, threshold: float, baseline: float = 0.0) -> None:
        margin, max_gain = min(threshold, 1 - threshold) / 2, 1 - baseline
        min_high_gain = min(threshold + margin, max_gain)
        gains_below, gains_near = (
            _LEVELS_BELOW * (threshold - margin),
            threshold + _LEVELS_NEAR * margin,
        )
        gains = np.concatenate(
            [gains_below, gains_near, min_high_gain + _LEVELS_ABOVE * (max_gain - min_high_gain)]
        )
        self.step_count = step_count
        self.rates: FloatArray = np.clip(baseline + gains, _RATE_EPSILON, 1 - _RATE_EPSILON)
        self.state_rates: FloatArray = np.repeat(self.rates, _REGIME_COUNT)
        slope = _build_slope_transitions(self.rates, step_count)
        self._min_slope_multiplier = float(np.interp(step_count, _SLOPE_STEP_COUNTS, (0, 1)))
        self._slope_stays, self._slope_moves = np.triu(slope), np.tril(slope, -1)
        current_rates, next_rates = self.rates[:, None], self.rates[None, :]
        weights = np.concatenate([_PRIOR_BELOW, _PRIOR_NEAR, _PRIOR_ABOVE])[:, None]
        self._drops = np.where(current_rates > next_rates, weights, 0)
        is_rise_allowed = (
            _MATCH_PROBABILITIES[:, None, None] <= (current_rates + _RISE_TOLERANCE) / next_rates
        )
        self._rises_by_match = (
            np.where(current_rates < next_rates, weights, 0)
            * (
                np.where(is_rise_allowed, RISE_AFTER_RARE_ACTION, 0)
                + RISES_PER_RUN * WORDING_SHARE / step_count
            )
        ).reshape(len(_MATCH_PROBABILITIES), -1)
        # If a step repeats with probability p, rescue(k) >= p * rescue(k + 1), and so for failure.
        repeat = _REPEAT_SHARES[:, None, None] * np.minimum(
            current_rates / next_rates, (1 - current_rates) / (1 - next_rates)
        )
        self._log_terms = np.log(
            [
                repeat,
                1 - current_rates - repeat * (1 - next_rates),
                current_rates - repeat * next_rates,
            ]
        )
        self._log_rates = np.log([1 - self.rates, self.rates])
        uniform_share = min(_MAX_UNIFORM_MATCH_SHARE, _UNPREDICTABLE_STEPS_PER_RUN / step_count)
        self._match_prior = (1 - uniform_share) * normalize_weights(
            _MATCH_PROBABILITIES**_MATCH_PRIOR_EXPONENT
        ) + uniform_share / len(_MATCH_PROBABILITIES)

    def fit(self, rollout_counts: RolloutCounts) -> RescuePosterior:
        likelihood = self._compute_likelihood(rollout_counts)
        transitions = np.zeros((self.step_count, len(self.state_rates), len(self.state_rates)))
        for regime, prior in enumerate(self._compute_transition_priors(rollout_counts)):
            transitions[:, regime::_REGIME_COUNT, regime::_REGIME_COUNT] = prior * likelihood
        return RescuePosterior(self, transitions)

    def _compute_transition_priors(self, rollout_counts: RolloutCounts) -> list[FloatArray]:
        """Return each regime's weights, indexed by step, level at that step and level after it."""
        log_match = rollout_counts.actions_after_match @ _LOG_MATCH_TERMS[::-1]
        match = normalize_weights(
            self._match_prior * np.exp(log_match - log_match.max(1, keepdims=True))
        )
        # The curve can only rise past a step whose recorded action the agent seldom repeats.
        rises = (match @ self._rises_by_match).reshape(-1, *self._drops.shape)
        prior_multiplier = WORDING_SHARE + (1 - WORDING_SHARE) * _compute_discounted_factors(
            _compute_association_factors(rollout_counts.actions), rollout_counts
        )
        drop = np.minimum(DROPS_PER_RUN / self.step_count * prior_multiplier, _MAX_DROP_WEIGHT)
        jumps = drop[:, None, None] * self._drops + rises
        slope_multiplier = np.clip(
            prior_multiplier, self._min_slope_multiplier, _MAX_SLOPE_MULTIPLIER
        )
        slope = self._slope_stays + slope_multiplier[:, None, None] * self._slope_moves
        return [jumps + np.eye(len(self.rates)), jumps + slope]

    def _compute_likelihood(self, rollout_counts: RolloutCounts) -> FloatArray:
        outcomes = rollout_counts.outcomes[:-1]
        logs = (outcomes @ self._log_rates)[:, :, None]
        if (repeated := rollout_counts.repeats > 0).any():
            counts = np.column_stack([rollout_counts.repeats, outcomes])[repeated]
            terms = np.tensordot(counts, self._log_terms, 1)
            peak = terms.max(axis=(1, 2, 3), keepdims=True)
            logs = np.repeat(logs, len(self.rates), axis=2)
            logs[repeated] = np.log(np.exp(terms - peak).sum(1) + _MIN_LIKELIHOOD)
        scaled: FloatArray = np.exp(
            np.maximum(logs - logs.max(axis=(1, 2), keepdims=True), -_MAX_LOG_LIKELIHOOD_GAP)
        )
        return scaled


def _build_slope_transitions(rates: FloatArray, step_count: int) -> FloatArray:
    """Return P(level before a step | level after it) for a constant recovery rate per step."""
    recovery_rate = min(RECOVERIES_PER_RUN / step_count, _MAX_RECOVERY_RATE)
    mean_gains = recovery_rate * (1 - rates[:-1]) / _SLOPE_SUBSTEPS
    move_probabilities = mean_gains / np.maximum(np.diff(rates), mean_gains)
    substep = np.diag(np.append(1 - move_probabilities, 1)) + np.diag(move_probabilities, -1)
    transitions: FloatArray = np.linalg.matrix_power(substep, _SLOPE_SUBSTEPS)
    return transitions


def _compute_association_factors(actions: FloatArray) -> FloatArray:
    """Return each step's Bayes factor for "rescued rollouts change its calls more often"."""
    logs = actions @ _LOG_MATCH_TERMS
    failed, passed = np.exp(logs - logs.max(2, keepdims=True)).transpose(1, 0, 2)
    null_likelihood = np.vecdot(failed, passed) / len(_MATCH_PROBABILITIES) + 1e-12
    factor: FloatArray = np.vecdot(failed @ _ASSOCIATION_PRIOR, passed) / null_likelihood
    return np.where(actions[:, 1].any(1), factor, 1.0)


def _compute_discounted_factors(factors: FloatArray, rollout_counts: RolloutCounts) -> FloatArray:
    """Discount `factors` of steps that changed only after an earlier suspect had changed."""
    if not rollout_counts.rescues:
        return factors
    changed = np.array(rollout_counts.rescues)
    unexplained_share = 1 - changed * factors / (
        factors + MAX_BAYES_FACTOR / _EXPLANATION_DIVISOR
    ) * (factors > 1)
    credit = np.cumprod(unexplained_share, axis=1) / np.maximum(unexplained_share, 1e-300) * changed
    discounted_factors: FloatArray = np.minimum(
        factors, np.minimum(factors, MAX_BAYES_FACTOR) ** credit.max(0)
    )
    return discounted_factors


class RescuePosterior:
    """The posterior over hypotheses, indexed 0 for "no step" and k + 1 for step k."""

    def __init__(self, model: RescueCurveModel, transitions: FloatArray) -> None:
        self.model, step_count, state_count = model, model.step_count, len(model.state_rates)
        # Three backward recursions in one: over all curves, over those that stay under the
        # threshold, and over those that are never clearly above it.
        messages = np.zeros((step_count + 1, state_count, 3))
        messages[-1, _LEVEL_REGIME] = 1 - SLOPE_PROBABILITY
        messages[-1, _SLOPE_REGIME] = SLOPE_PROBABILITY
        mask = (np.arange(state_count)[:, None] < [state_count, _HIGH_START, _NEAR_END]).astype(
            float
        )
        totals, ones = [], np.ones(state_count)
        for transition, (following, current) in zip(
            transitions[::-1], pairwise(messages[::-1]), strict=True
        ):
            transition.dot(following, out=current)
            totals.append(ones.dot(current).item(0))  # several times faster than `sum`
            current *= mask
            current /= totals[-1]
        transitions *= 1 / np.array(totals)[::-1, None, None]
        forward: FloatArray = np.ones((step_count + 1, state_count))
        self._forward = forward
        for transition, (current, following) in zip(transitions, pairwise(forward), strict=True):
            current.dot(transition, out=following)
        self._transitions = transitions
        self._backward, self._low_backward = messages[:, :, 0], messages[:, :, 1]
        _, self._last_high, last_near = (transitions @ messages[1:]).transpose(2, 0, 1)
        self._last_high[:, :_HIGH_START] = last_near[:, :_NEAR_START] = 0
        self.probabilities: FloatArray = normalize_weights(
            np.append(messages[0, :, 1].sum(), np.vecdot(forward[:-1], self._last_high))
        )
        # Each hypothesis's probability if a rate near the threshold may count as either side.
        self._tolerant_probabilities: FloatArray = np.append(
            messages[0, :, 2].sum(), np.vecdot(forward[:-1], last_near)
        )

    @cached_property
    def _best_hypothesis(self) -> int:
        is_plausible = self.probabilities >= self.probabilities.max() / _MAX_ODDS_AGAINST_ANSWER
        return int((self._tolerant_probabilities * is_plausible).argmax())

    @property
    def best_step(self) -> int | None:
        return self._best_hypothesis - 1 if self._best_hypothesis else None

    @property
    def confidence(self) -> float:
        return min(float(self._tolerant_probabilities[self._best_hypothesis]), 1.0)

    def get_candidates(self, level: float) -> tuple[int | None, ...]:
        """Return the smallest set of answers with total probability `level`, best first."""
        if self.confidence >= level:
            return (self.best_step,)
        ranks = -self.probabilities
        ranks[self._best_hypothesis] = -2
        order = np.argsort(ranks, kind="stable")
        count = int(np.searchsorted(self.probabilities[order].cumsum(), level)) + 1
        return tuple(int(answer) - 1 if answer else None for answer in order[:count])

    @property
    def slope_probability(self) -> float:
        return float(self._backward[0, _SLOPE_REGIME::_REGIME_COUNT].sum())

    def get_slope_range(self, level: float) -> tuple[int, int] | None:
        """Return the credible interval of the answer at the exact threshold, widened to include
        `best_step`. Return None unless the curve is probably a slope and there are several steps.
        """
        if self.best_step is None or self.slope_probability < _MIN_RANGE_SLOPE_PROBABILITY:
            return None
        tail = (1 - level) / 2 * _RANGE_TAIL_FACTOR
        hypotheses = np.searchsorted(self.probabilities.cumsum(), [tail, 1 - tail])
        first, *_, last = sorted([*(hypotheses - 1).tolist(), self.best_step])
        # Step -1 is "no step", which a range of steps cannot express.
        return (first, last) if 0 <= first < last else None

    @cached_property
    def mean_rates(self) -> FloatArray:
        """The expected rescue rate at each step, and after the last."""
        means: FloatArray = (
            normalize_weights(self._forward * self._backward) @ self.model.state_rates
        )
        return means

    @cached_property
    def information_gain(self) -> FloatArray:
        """The expected information gain in nats of one more rollout from each step."""
        rates, transitions = self.model.state_rates, self._transitions
        steps, low = np.arange(self.model.step_count), slice(_HIGH_START)
        # Unlikely neighbours share a group, which keeps long runs linear in time.
        cumulative = np.sqrt(self.probabilities).cumsum()
        bucket_ids = np.ceil(cumulative / cumulative[-1] * MAX_HYPOTHESIS_GROUPS)
        groups = np.searchsorted(np.unique(bucket_ids), bucket_ids)
        group_count = int(groups[-1]) + 1
        # By step, state and group: the backward weight of answers at or after the step...
        later_mass = np.zeros((len(steps), len(rates), group_count))
        later_mass[steps, :, groups[1:]] = self._last_high
        for transition, (following, current) in zip(
            transitions[-2::-1], pairwise(later_mass[::-1]), strict=True
        ):
            current += transition.dot(following)
        # ...and the forward weight of answers before it, whose curves are low from there on.
        earlier_mass = np.zeros((len(steps) + 1, group_count, _HIGH_START))
        earlier_mass[0, groups[0]] = 1.0
        earlier_mass[steps + 1, groups[1:]] = np.vecmat(
            self._forward[:-1, _HIGH_START:], transitions[:, _HIGH_START:, low]
        )
        for transition, (current, following) in zip(
            transitions[:, low, low].copy(), pairwise(earlier_mass), strict=True
        ):
            following += current.dot(transition)
        rescue_mass = np.vecmat(self._forward[:-1] * rates, later_mass) + np.matvec(
            earlier_mass[:-1], self._low_backward[:-1, low] * rates[low]
        )
        group_probabilities = np.bincount(groups, self.probabilities) + 1e-300
        gain: FloatArray = (
            compute_binary_entropy(rescue_mass.sum(1))
            - compute_binary_entropy(rescue_mass / group_probabilities) @ group_probabilities
        )
        return np.maximum(gain, 1e-12)

    def sample_curves(self, count: int, rng: np.random.Generator) -> FloatArray:
        """Sample `count` rescue curves, one per row. The last column is the rate after the run."""
        weights: FloatArray = self._backward[:1]
        levels = np.zeros((self.model.step_count + 1, count), dtype=int)
        for step, uniform_draws in enumerate(rng.random((self.model.step_count, count, 1))):
            totals = weights.cumsum(1)
            levels[step] = (totals < uniform_draws * totals[:, -1:]).sum(1)
            weights = self._transitions[step, levels[step]] * self._backward[step + 1]
        return self.model.state_rates[levels.T]
