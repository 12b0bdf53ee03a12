"""Screen for the players that affect the value, using score tests.

A resample that repeats the recorded action is uninformative, so the main test compares outcomes by
whether the action changed. A second compares them by whether the player was resampled at all, which
detects wording effects. Both centre the indicator on its sampling probability, so they stay valid
while those probabilities adapt. Each runs twice: adjusted for all suspects' actions, which removes
most noise, and for earlier actions only, because a later step that executes a decision would mask
it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from car_core.attribution.arrays import BoolArray, FloatArray
from car_core.attribution.games.sampler import SampleMatrix

MAX_SUSPECTS = 7
WORDING_SHARE = 0.15
_EFFECTS = np.array([0.04, 0.08, 0.15, 0.25, 0.4, 0.7, -0.1, -0.3])
_EFFECT_PRIOR = np.array([0.14, 0.22, 0.24, 0.16, 0.1, 0.06, 0.04, 0.04])

_MAX_LOG_BAYES_FACTOR = 200
"""Prevents overflow in exp()."""
_EFFECT_TO_SPREAD_RATIO = 3
"""Each prior effect is a normal with a third of its size as deviation, which smooths the grid."""
_REMOVE_PROBABILITY = 0.2
"""A suspect is removed below this probability. The gap to the next constant prevents oscillation.
"""
_ADD_PROBABILITY = 0.5
"""A player becomes a suspect once it is more likely to matter than not."""
_MIN_PRIOR_ODDS_AGAINST = 2
"""Even in a small game, the prior odds are this much against a player mattering."""
_EXPECTED_RELEVANT_PLAYERS = 3
"""The prior expects about this many players to matter, however many there are."""
_NULL_VARIANCE_WEIGHT = 0.8
"""Evidence relies mostly on the score's variance under the hypothesis of no effect."""
_OBSERVED_VARIANCE_WEIGHT = 0.2
"""The remaining weight, on the empirical variance."""
_SCORE_VARIANCE_FLOOR = 0.15
"""Keeps a few samples with zero residuals from giving a huge Bayes factor."""
_MIN_EXPOSURE = 0.4
"""Caps the correction for hidden interactions at a factor of 2.5."""
_UNSEEN_WORDING_SHARE = 0.01
"""The prior share of wording effects for a player that was never seen reworded."""
_OVERFLOW_PROBABILITY = 0.9
"""Only players this likely to matter count toward exceeding the suspect limit."""
_SLOPE_VARIANCE_FLOOR = 0.1
"""Keeps the slope's standard error positive when every residual is 0."""
_RIDGE_PENALTY = 0.3
"""Keeps the regression solvable when its columns are constant or collinear."""


@dataclass(frozen=True)
class Effect:
    """How much holding a player raises the value, with its standard error."""

    size: FloatArray
    error: FloatArray

    @property
    def bayes_factor(self) -> FloatArray:
        size, error = self.size[..., None], self.error[..., None]
        spread = np.hypot(error, _EFFECTS / _EFFECT_TO_SPREAD_RATIO)
        logs = (size / error) ** 2 / 2 - ((size - _EFFECTS) / spread) ** 2 / 2
        factor: FloatArray = (
            np.exp(np.minimum(logs, _MAX_LOG_BAYES_FACTOR)) * error / spread
        ) @ _EFFECT_PRIOR
        return factor


@dataclass(frozen=True)
class ScreeningResult:
    suspects: tuple[int, ...]
    evidence: FloatArray
    """Each player's Bayes factor for having an effect."""
    by_action: Effect
    by_resample: Effect
    reworded: BoolArray
    missed_effect: float
    """The joint effect of the non-suspects."""
    missed_error: float
    missed_score: float
    """The largest z-score among the estimates of that joint effect."""
    has_too_many_suspects: bool

    @property
    def probabilities(self) -> FloatArray:
        return _compute_probabilities(self.evidence)


def screen_players(
    samples: SampleMatrix, suspects: Sequence[int], known_suspects: frozenset[int]
) -> ScreeningResult:
    """Add or remove one suspect at a time, because each changes the evidence on the others."""
    current_suspects = sorted({*suspects, *known_suspects})
    visited_sets = {tuple(current_suspects)}
    while True:
        result = _run_score_tests(samples, current_suspects)
        probabilities = result.probabilities
        weakest_suspect = min(
            set(current_suspects) - known_suspects,
            key=lambda player: probabilities[player],
            default=None,
        )
        other_evidence = np.where(
            np.isin(np.arange(len(probabilities)), current_suspects), 0, result.evidence
        )
        if weakest_suspect is not None and probabilities[weakest_suspect] < _REMOVE_PROBABILITY:
            current_suspects = [player for player in current_suspects if player != weakest_suspect]
        elif (
            len(current_suspects) < MAX_SUSPECTS
            and other_evidence.any()
            and probabilities[other_evidence.argmax()] > _ADD_PROBABILITY
        ):
            current_suspects = sorted([*current_suspects, int(other_evidence.argmax())])
        else:
            return result
        if tuple(current_suspects) in visited_sets:
            return result
        visited_sets.add(tuple(current_suspects))


def _compute_probabilities(evidence: FloatArray) -> FloatArray:
    probabilities: FloatArray = evidence / (
        evidence + max(_MIN_PRIOR_ODDS_AGAINST, len(evidence) / _EXPECTED_RELEVANT_PLAYERS)
    )
    return probabilities


def _run_score_tests(samples: SampleMatrix, suspects: list[int]) -> ScreeningResult:
    sample_count, player_count = samples.resampled.shape
    resample_counts = samples.resampled.sum(0)
    change_rate = (samples.changed.sum(0) + 0.5) / (resample_counts + 1)
    expected = samples.probabilities * change_rate
    features = np.stack([samples.changed - expected, samples.resampled - samples.probabilities])
    variances = np.stack(
        [expected * (1 - expected), samples.probabilities * (1 - samples.probabilities)]
    )
    non_suspects = np.setdiff1d(np.arange(player_count), suspects)
    mean_resample_probability = (
        samples.probabilities[:, non_suspects].mean(1)
        if len(non_suspects)
        else np.zeros(sample_count)
    )

    residuals: dict[tuple[tuple[int, ...], ...], FloatArray] = {}
    player_residuals = np.empty((2, sample_count, player_count))
    for player in range(player_count):
        others = tuple(other for other in suspects if other != player)
        earlier = tuple(other for other in others if other < player)
        for kind, action_covariates in enumerate((earlier, others)):
            if (action_covariates, others) not in residuals:
                residuals[action_covariates, others] = _compute_residuals(
                    samples, samples.values, action_covariates, others, mean_resample_probability
                )
            player_residuals[kind, :, player] = residuals[action_covariates, others]

    # Axes from here on: adjustment set, feature, player.
    information = np.maximum((variances + features**2).sum(1) / 2, 1e-9)
    score = np.einsum("kip,fip->kfp", player_residuals, features)
    # Evidence mostly uses the null variance. Intervals use the observed variance if it is larger.
    null_variance, observed_variance = (
        np.einsum("kip,fip->kfp", player_residuals**2, v) for v in (variances, features**2)
    )
    scale = np.stack([change_rate, np.ones(player_count)]) / information
    total, direct = Effect(
        -score * scale,
        np.sqrt(
            _NULL_VARIANCE_WEIGHT * null_variance
            + _OBSERVED_VARIANCE_WEIGHT * observed_variance
            + _SCORE_VARIANCE_FLOOR
        )
        * scale,
    ).bayes_factor
    # An effect that needs two players is attenuated by how often the other one was held.
    exposure = (mean_resample_probability @ variances[0] + 1e-9) / (variances[0].sum(0) + 1e-9)
    scale = scale / np.clip(2 * exposure, _MIN_EXPOSURE, 1)
    sizes, errors = (
        -score[0] * scale,
        np.sqrt(np.maximum(null_variance, observed_variance)[0] + 1) * scale,
    )
    by_action, by_resample = 0.5 * total + 0.5 * direct
    reworded = np.asarray(samples.reworded.any(0))
    wording = np.where(reworded, WORDING_SHARE, _UNSEEN_WORDING_SHARE)
    evidence = (1 - wording) * by_action + wording * by_resample

    share = (
        samples.resampled[:, non_suspects].mean(1)
        if len(non_suspects)
        else mean_resample_probability
    )
    joint_effects = [
        _estimate_joint_effect(samples, share, action_covariates, tuple(suspects))
        for action_covariates in ((), tuple(suspects))
    ]
    return ScreeningResult(
        tuple(suspects),
        evidence,
        Effect(sizes[0], errors[0]),
        Effect(sizes[1], errors[1]),
        reworded,
        *joint_effects[0],
        max(abs(size) / error for size, error in joint_effects),
        int((_compute_probabilities(evidence) > _OVERFLOW_PROBABILITY).sum()) > MAX_SUSPECTS,
    )


def _estimate_joint_effect(
    samples: SampleMatrix,
    share: FloatArray,
    action_covariates: Sequence[int],
    suspects: Sequence[int],
) -> tuple[float, float]:
    """Return the decrease in value from holding all non-suspects to resampling them all, and its
    standard error.
    """
    zeros = np.zeros(len(share))
    values, share_residuals = (
        _compute_residuals(samples, y, action_covariates, suspects, zeros)
        for y in (samples.values, share)
    )
    information = float(share_residuals @ share_residuals) + 1e-9
    score_variance = (
        min(float(values**2 @ share_residuals**2), float(values.var()) * information)
        + _SLOPE_VARIANCE_FLOOR
    )
    return -float(values @ share_residuals) / information, score_variance**0.5 / information


def _compute_residuals(
    samples: SampleMatrix,
    target: FloatArray,
    action_covariates: Sequence[int],
    suspects: Sequence[int],
    mean_resample_probability: FloatArray,
) -> FloatArray:
    """Return the residuals of `target`, given the actions of `action_covariates` and whether the
    other `suspects` were resampled.
    """
    resample_covariates = [player for player in suspects if player not in action_covariates]
    flags = np.hstack(
        [samples.changed[:, list(action_covariates)], samples.resampled[:, resample_covariates]]
    )
    design = np.column_stack([np.ones(len(target)), mean_resample_probability, flags])
    inverse = np.linalg.inv(design.T @ design + _RIDGE_PENALTY * np.eye(design.shape[1]))
    leverage = ((design @ inverse) * design).sum(1)
    linear_residuals = (target - design @ (inverse @ (design.T @ target))) / (1 - leverage)
    # Interactions: subtract the shrunk mean residual of the other samples with the same flags.
    cells = flags @ 2 ** np.arange(flags.shape[1])
    sums, counts = np.bincount(cells, linear_residuals)[cells], np.bincount(cells)[cells]
    residuals: FloatArray = linear_residuals - (sums - linear_residuals) / (counts + 1)
    return residuals
