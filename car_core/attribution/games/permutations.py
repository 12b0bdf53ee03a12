"""The paper's estimator (Shah, 2026): antithetic permutations, each prefix sampled afresh."""

import math
from collections.abc import Iterator

import numpy as np

from car_core.attribution.arrays import create_rng
from car_core.attribution.games.game import Game, ProgressCallback, ShapleyEstimate
from car_core.attribution.games.sampler import CoalitionDraw, CoalitionSampler

_SUM_OF_SQUARES_FLOOR = 0.5
"""Keeps a small, unanimous sample from implying certainty."""
_Z_95 = 1.96
"""The normal quantile of a two-sided 95% interval."""
_STUDENT_T_CORRECTION = 2.4
"""Divided by the degrees of freedom, it approximates Student's t quantile minus the normal one."""


class PermutationShapley:
    def __init__(self, game: Game, budget: float, pair_count: int, seed: int) -> None:
        self._sampler, self._player_count, self._pair_count = (
            CoalitionSampler(game, budget),
            game.player_count,
            pair_count,
        )
        rng = create_rng(seed)
        forward = np.array([rng.permutation(game.player_count) for _ in range(pair_count)])
        self._ranks = np.stack([forward, game.player_count - 1 - forward], axis=1)
        """By pair, direction and player: the number of players that join before it."""

    async def run(self, on_progress: ProgressCallback) -> ShapleyEstimate:
        sampler, total = self._sampler, 2 * self._pair_count * (self._player_count + 1)
        await sampler.sample_draws(
            self._iter_draws(),
            lambda: on_progress(self.compute_estimate, len(sampler.results) / total),
        )
        return self.compute_estimate()

    def _iter_draws(self) -> Iterator[CoalitionDraw]:
        for ranks in self._ranks.reshape(-1, self._player_count):
            for size in range(self._player_count + 1):
                yield CoalitionDraw(ranks >= size, (ranks >= size) * 1.0)

    def compute_estimate(self) -> ShapleyEstimate:
        sampler, player_count = self._sampler, self._player_count
        pair_count = len(sampler.results) // (2 * (player_count + 1))
        values, low, high = np.zeros(player_count), -np.ones(player_count), np.ones(player_count)
        if pair_count > 1:
            samples = sampler.results[: pair_count * 2 * (player_count + 1)]
            coalition_values = np.array([sample.value for sample in samples], dtype=float).reshape(
                pair_count, 2, -1
            )
            gains = np.take_along_axis(np.diff(coalition_values), self._ranks[:pair_count], axis=2)
            conclusive_share = (~np.isnan(gains)).mean((0, 1))
            means = np.nan_to_num(gains).mean(1)
            variance = (means.var(0) * pair_count + _SUM_OF_SQUARES_FLOOR) / (pair_count - 1)
            margin = (
                (_Z_95 + _STUDENT_T_CORRECTION / (pair_count - 1)) * np.sqrt(variance / pair_count)
                + 1
                - conclusive_share
            )
            values = means.mean(0) / np.maximum(conclusive_share, 1e-9)
            low = np.maximum(np.minimum(means.mean(0) - margin, values), -1)
            high = np.minimum(np.maximum(means.mean(0) + margin, values), 1)
        pair_cost = (player_count + 1) * sampler.game.estimate_cost(frozenset())
        return ShapleyEstimate(
            tuple(values.tolist()),
            tuple(zip(low.tolist(), high.tolist(), strict=True)),
            "permutations",
            len(sampler.results),
            sampler.inconclusive_count,
            sampler.cost,
            math.ceil((self._pair_count - pair_count) * pair_cost),
        )
