"""The posterior of a few players' Shapley values, from a tree of their actions.

Players act in order. Each node holds the probability that the next player, if resampled, repeats
its recorded action, and each leaf holds the expected value. Every coalition's value follows from
these (Robins's g-formula, 1986), so one sample informs many coalitions. A repeat shares a branch
with the forced action unless the data show a wording effect. With no repeats, the leaves are the
coalitions.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from car_core.attribution.arrays import FloatArray, normalize_weights
from car_core.attribution.games.sampler import SampleMatrix

POSTERIOR_DRAW_COUNT = 400
_BATCH_COUNT = 20
_STRENGTHS = np.array([0.02, 0.2, 1.0, 3.0, 10.0, 40.0, 1000.0])
_STRENGTH_PRIOR = np.array([0.2, 0.1, 0.15, 0.1, 0.1, 0.1, 0.25])
_WEAK_STRENGTH = 1.0

_MEAN_PSEUDOCOUNT = 0.3
"""A U-shaped Beta prior on a level's common mean, which allows rates near 0 and 1."""
_REWORDED_SPLIT_ODDS = 0.25
"""The prior odds that a repeat differs from a forced action, if the player was seen reworded."""
_IDENTICAL_SPLIT_ODDS = 0.03
"""Much lower if every repeat was verbatim, since the wording cannot then differ."""
_MAX_LOG_ODDS = 200
"""Prevents overflow in exp()."""


@dataclass(frozen=True)
class _TreeLevel:
    """Rates at one tree depth, with hierarchical shrinkage toward their common mean."""

    successes: FloatArray
    failures: FloatArray
    max_strength: float = math.inf
    """The maximum weight of the common mean in each rate, in pseudo-samples."""

    @cached_property
    def _log_weights(self) -> FloatArray:
        from scipy.special import betaln

        has_samples = self.successes + self.failures > 0
        successes, failures = self.successes[has_samples], self.failures[has_samples]
        mean = (successes.sum() + 0.5) / (successes.sum() + failures.sum() + 1)
        a, b = _STRENGTHS[:, None] * mean, _STRENGTHS[:, None] * (1 - mean)
        logs: FloatArray = (betaln(a + successes, b + failures) - betaln(a, b)).sum(1)
        return np.where(self.max_strength >= _STRENGTHS, logs + np.log(_STRENGTH_PRIOR), -np.inf)

    @property
    def log_evidence(self) -> float:
        return float(np.logaddexp.reduce(self._log_weights))

    def sample_rates(self, count: int, rng: np.random.Generator) -> FloatArray:
        weights = normalize_weights(np.exp(self._log_weights - self._log_weights.max()))
        strength = rng.choice(_STRENGTHS, (count, 1), p=weights)
        mean = rng.beta(
            self.successes.sum() + _MEAN_PSEUDOCOUNT,
            self.failures.sum() + _MEAN_PSEUDOCOUNT,
            (count, 1),
        )
        a, b = strength * mean + self.successes, strength * (1 - mean) + self.failures
        rates: FloatArray = rng.beta(np.maximum(a, 1e-6), np.maximum(b, 1e-6))
        return rates


def sample_shapley_posterior(
    samples: SampleMatrix, players: Sequence[int], rng: np.random.Generator, *, screened: bool
) -> FloatArray:
    """Return posterior draws of the Shapley values of `players`, one draw per row.

    If `screened` is False, leaves are pooled only weakly. Noisy leaves look alike, and pooling them
    would shrink every value to zero with too narrow an interval.
    """
    if not players:
        return np.zeros((POSTERIOR_DRAW_COUNT, 0))

    @cache
    def build_tree(split_players: frozenset[int]) -> list[_TreeLevel]:
        *nodes, leaves = _build_levels(samples, players, split_players)
        return [*nodes, leaves if screened else replace(leaves, max_strength=_WEAK_STRENGTH)]

    def compute_split_probability(player: int, others: frozenset[int]) -> float:
        if not (samples.resampled & ~samples.changed)[:, player].any():
            return 0.0
        if samples.unreached[:, player].any():
            return 1.0  # a repeat implies that the player was reached, and holding it does not
        merged_log_evidence, split_log_evidence = (
            sum(level.log_evidence for level in build_tree(split_players))
            for split_players in (others - {player}, others | {player})
        )
        prior_odds = (
            _REWORDED_SPLIT_ODDS if samples.reworded[:, player].any() else _IDENTICAL_SPLIT_ODDS
        )
        return 1 / (
            1 + math.exp(min(merged_log_evidence - split_log_evidence, _MAX_LOG_ODDS)) / prior_odds
        )

    likely_split_players: frozenset[int] = frozenset()
    for player in players:
        if compute_split_probability(player, likely_split_players) > 0.5:
            likely_split_players |= {player}
    split_probabilities = np.array(
        [compute_split_probability(player, likely_split_players) for player in players]
    )
    shapes = Counter(
        frozenset(np.compress(rng.random(len(players)) < split_probabilities, players).tolist())
        for _ in range(_BATCH_COUNT)
    )
    value_draws = [
        _sample_coalition_values(build_tree(s), batches * POSTERIOR_DRAW_COUNT // _BATCH_COUNT, rng)
        for s, batches in shapes.items()
    ]
    values: FloatArray = np.vstack(value_draws) @ _compute_shapley_weights(len(players))
    return values


def _build_levels(
    samples: SampleMatrix, players: Sequence[int], split_players: frozenset[int]
) -> list[_TreeLevel]:
    """Build the levels. Branch 0 is held, 1 is changed and, for `split_players`, 2 is repeated."""
    levels = []
    node_indices, node_count = np.zeros(len(samples.values), dtype=np.int64), 1

    def build_level(successes: FloatArray, failures: FloatArray) -> _TreeLevel:
        success_sums, failure_sums = (
            np.bincount(node_indices, y, node_count).astype(float) for y in (successes, failures)
        )
        return _TreeLevel(success_sums, failure_sums)

    for player in players:
        changed = samples.changed[:, player]
        repeated = samples.resampled[:, player] & ~changed
        levels.append(level := build_level(repeated * 1.0, changed * 1.0))
        level.successes[0] += samples.action_counts[player, 0]  # node 0 holds all earlier players
        level.failures[0] += samples.action_counts[player, 1]
        branch_count = 3 if player in split_players else 2
        node_indices, node_count = node_indices * branch_count + changed, node_count * branch_count
        if player in split_players:
            node_indices += 2 * repeated
    return [*levels, build_level(samples.values, 1 - samples.values)]


def _sample_coalition_values(
    levels: list[_TreeLevel], count: int, rng: np.random.Generator
) -> FloatArray:
    """Draw every coalition's value.

    In a column index, the first player is the highest bit, set if held.
    """
    coalition_values = levels[-1].sample_rates(count, rng)[:, :, None]
    for level in reversed(levels[:-1]):
        repeats = level.sample_rates(count, rng)[:, :, None]
        branches = coalition_values.reshape(
            count, len(level.successes), -1, coalition_values.shape[2]
        )
        held, changed = branches[:, :, 0], branches[:, :, 1]
        repeated = branches[:, :, 2] if branches.shape[2] == 3 else held
        coalition_values = np.concatenate(
            [repeats * repeated + (1 - repeats) * changed, held], axis=2
        )
    return coalition_values[:, 0]


@cache
def _compute_shapley_weights(player_count: int) -> FloatArray:
    held = np.arange(2**player_count)[:, None] >> np.arange(player_count)[::-1] & 1
    others = held.sum(1, keepdims=True) - held
    weight = np.array(
        [1 / (player_count * math.comb(player_count - 1, size)) for size in range(player_count)]
    )
    weights: FloatArray = (2 * held - 1) * weight[others]
    return weights
