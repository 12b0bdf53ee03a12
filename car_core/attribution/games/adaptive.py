"""Sample-efficient Shapley values: screen for suspects, then estimate the game among them.

Each round resamples the suspects with Shapley weights. Every other player is resampled with a
probability that follows its Bayes factor and decays with effort, because holding a player is cheap.
The draws do not depend on the budget, so a larger budget repeats the same samples and adds more.
"""

import itertools
import math
from dataclasses import replace

import numpy as np

from car_core.attribution.arrays import FloatArray, create_rng
from car_core.attribution.games.game import Game, ProgressCallback, ShapleyEstimate
from car_core.attribution.games.regression import fit_shapley_regression
from car_core.attribution.games.sampler import CoalitionDraw, CoalitionSampler, SampleMatrix
from car_core.attribution.games.screening import ScreeningResult, screen_players
from car_core.attribution.games.tree import sample_shapley_posterior

MAX_UNSCREENED_PLAYERS = 4
"""With at most this many players, all are suspects and screening is skipped."""

# One unit of effort is the cost of resampling every player once.
FIRST_ROUND_EFFORT = 16
"""The first round samples uniformly, to give screening its first evidence."""
MIN_ROUND_EFFORT = 12
"""A round of this effort nearly fills a pool of 16 concurrent samples."""
MIN_DIFFUSE_EFFORT = 35
"""Screening gets this much effort to find suspects before the value may count as diffuse."""
SCREENING_EFFORT = 62
"""Sampling never stops for precision before this effort, so that weak players can be detected."""
TYPICAL_EFFORT = 100
"""The typical total effort, used for progress and for the estimate of the remaining cost."""
MAX_SAMPLES_PER_EFFORT = 25
"""Bounds the samples in a round when a few suspects among many players cost almost nothing."""
MIN_SAMPLES = 8
"""Nothing is estimated from fewer conclusive samples."""
MAX_SAMPLES = 100_000
"""Ensures termination when the budget is unlimited."""
Z_95 = 1.96
"""The normal quantile of a two-sided 95% interval."""

_MAX_PROGRESS = 0.99
"""Progress stays below 1 until the estimator returns."""
_DIFFUSE_Z_SCORE = 3
"""The value counts as diffuse only if the non-suspects' joint effect has a z-score above this."""
_DIFFUSE_MIN_EFFECT = 0.22
"""That joint effect, less one standard error, must also exceed this."""
_ROUND_GROWTH_DIVISOR = 10
"""Late rounds grow to a tenth of the effort so far, so screening is repeated less often."""
_INITIAL_GRAND_COALITION_SAMPLES = 3
"""Samples that hold every player in the first round, to estimate v(all). Later rounds add one."""
_MIN_SAMPLE_COST = 0.5
"""The cost charged for a free coalition when planning, so that every round is finite."""
_DRAWS_PER_EMPTY_COALITION = 10
"""Regression needs v(none), so a diffuse round adds an empty coalition per this many draws."""
_RECENT_SAMPLE_COUNT = 60
"""How many of the latest samples determine the size exponent."""
_WIDE_SIZE_EXPONENT = 0.25
"""Resamples more players at once, to vary the outcome when the recent samples are saturated."""
_SATURATED_MEAN_VALUE = 0.75
"""Above this mean value the recent samples count as saturated: most of them are 1."""
_DEFAULT_SIZE_EXPONENT = 0.6
"""Below 1, so that screening resamples more players than uniform coalition sizes would."""
_INITIAL_EVIDENCE_MULTIPLIER = 3.0
"""At first a Bayes factor of 1/3 earns full resampling weight, so no player is dropped early."""
_MAX_DECAY_EFFORT = 80
"""The multiplier stops decaying at this effort, so strong evidence always earns weight."""
_EVIDENCE_HALF_LIFE = 20
"""The effort over which the multiplier halves, which moves samples toward the suspects."""
_MAX_MISSED_WEIGHT = 0.6
"""Caps the weight that every non-suspect gains from their joint effect."""
_MISSED_WEIGHT_SCALE = 0.12
"""That weight per squared z-score above 1, so it is small for a joint effect within noise."""
_MIN_RESAMPLE_WEIGHT = 0.03
"""Keeps every player's weight positive, so one that was screened out can return."""
_NO_SUSPECT_SHARE_ALL = 0.6
"""With no suspect yet, most of a round's cost resamples all players equally."""
_NO_SUSPECT_SHARE_LIKELY = 0.4
"""The remainder of that round, weighted by evidence."""
_RESUME_SCREENING_Z_SCORE = 2.5
"""Screening continues above this joint z-score, because a player was probably missed."""
_SCREENING_SHARE_ALL = 0.2
"""The cost share that resamples all players during screening, to expose interactions."""
_SCREENING_SHARE_LIKELY = 0.8
"""The remainder of a screening round, weighted by evidence."""
_FINAL_SHARE_ALL = 0.1
"""The cost share that still resamples all players after screening, to expose interactions."""
_FINAL_SHARE_LIKELY = 0.25
"""The cost share still weighted by evidence after screening, to catch a missed player."""
_FINAL_SHARE_SUSPECTS = 0.65
"""The cost share that resamples only the suspects, which narrows their intervals."""
_EFFECT_PRIOR_VARIANCE = 0.02
"""The prior variance of a screened-out player's effect. It shrinks noisy estimates toward 0."""
_WORDING_BOUND_ERRORS = 2.5
"""Standard errors added to the joint effect to make it an upper bound on a wording effect."""
_MISSED_RAMP_START = 1.5
"""Below this z-score the joint effect is treated as noise and does not widen the intervals."""
_MISSED_RAMP_WIDTH = 1.5
"""The z-score range over which its weight in the intervals rises from 0 to 1."""
_LOWER_QUANTILE = 0.02
"""Below 0.025, because the same samples selected the suspects."""
_UPPER_QUANTILE = 0.98
"""Symmetric with the lower quantile, for a 96% interval."""
_INTERVAL_PADDING = 0.002
"""Added to both ends, so that an interval has positive width even if all draws agree."""
_ACTION_SAMPLE_SHARE = 0.2
"""The cost of action samples relative to a round. Each is as informative about a repeat rate as a
whole sample."""
_MAX_ACTION_VARIANCE = 0.0005
"""A repeat rate with this variance, a standard error of 0.022, gets no more action samples."""


class AdaptiveShapley:
    def __init__(self, game: Game, budget: float, precision: float, seed: int) -> None:
        self._game, self._precision, self._seed = game, precision, seed
        self._sampler = CoalitionSampler(game, budget)
        self._unit_cost = max(game.estimate_cost(frozenset()), 1.0)
        self._effort = 0.0
        self._screening: ScreeningResult | None = None
        self._is_diffuse = False

    async def run(self, on_progress: ProgressCallback) -> ShapleyEstimate:
        sampler = self._sampler

        def on_sample() -> None:
            on_progress(
                self.compute_estimate,
                min(
                    sampler.cost / max(min(sampler.budget, TYPICAL_EFFORT * self._unit_cost), 1),
                    _MAX_PROGRESS,
                ),
            )

        sampler.add_pilot_samples()
        self._effort = sampler.cost / self._unit_cost
        self._update_screening()
        for round_index in itertools.count():
            await self._sample_actions()
            previous_count = len(sampler.results)
            await sampler.sample_draws(self._build_round(round_index), on_sample)
            self._effort += (
                sum(max(sample.cost, 1) for sample in sampler.results[previous_count:])
                / self._unit_cost
            )
            self._update_screening()
            round_samples = zip(
                sampler.draws[previous_count:], sampler.results[previous_count:], strict=True
            )
            is_futile = all(
                sample.value is None for draw, sample in round_samples if draw.resampled.any()
            )
            if sampler.is_stopped or is_futile or len(sampler.results) >= MAX_SAMPLES:
                break
            if self._is_screened and not (estimate := self.compute_estimate()).cost_needed:
                return estimate
        return self.compute_estimate()

    @property
    def _is_screened(self) -> bool:
        return self._effort >= SCREENING_EFFORT

    async def _sample_actions(self) -> None:
        """Sharpen the suspects' repeat rates, which takes one turn instead of a whole sample."""
        player_count = self._game.player_count
        if self._is_diffuse or (self._screening is None and player_count > MAX_UNSCREENED_PLAYERS):
            return
        samples = self._sampler.build_matrix()
        changes, trials = samples.changed.sum(0), samples.resampled.sum(0)
        counts = samples.action_counts + 1
        variances = counts.prod(1) / counts.sum(1) ** 3
        players = [
            player
            for player in (self._screening.suspects if self._screening else range(player_count))
            if 0 < changes[player] < trials[player] and variances[player] > _MAX_ACTION_VARIANCE
        ]
        for player in players:
            cost = _ACTION_SAMPLE_SHARE * MIN_ROUND_EFFORT * self._unit_cost / len(players)
            await self._sampler.sample_actions(player, math.ceil(cost))

    def _update_screening(self) -> None:
        samples = self._sampler.build_matrix()
        if self._game.player_count <= MAX_UNSCREENED_PLAYERS or len(samples.values) < MIN_SAMPLES:
            return
        previous_suspects = self._screening.suspects if self._screening else ()
        self._screening = screening = screen_players(
            samples, previous_suspects, self._game.suspects
        )
        has_large_missed_effect = (
            screening.missed_score > _DIFFUSE_Z_SCORE
            and abs(screening.missed_effect) - screening.missed_error > _DIFFUSE_MIN_EFFECT
        )
        self._is_diffuse = self._effort >= MIN_DIFFUSE_EFFORT and (
            screening.has_too_many_suspects or has_large_missed_effect
        )

    def _build_round(self, round_index: int) -> list[CoalitionDraw]:
        rng, player_count = create_rng(self._seed, round_index), self._game.player_count
        effort = (
            max(MIN_ROUND_EFFORT, self._effort / _ROUND_GROWTH_DIVISOR)
            if round_index
            else FIRST_ROUND_EFFORT
        )
        screening = None if self._is_diffuse else self._screening
        unit_weights = np.ones(player_count)
        mixture = (
            [(1.0, unit_weights, 1.0)] if screening is None else self._build_mixture(screening)
        )
        draws = [CoalitionDraw(unit_weights < 0, 0 * unit_weights, is_uniform=True)] * (
            1 if round_index else _INITIAL_GRAND_COALITION_SAMPLES
        )
        for share, weights, size_exponent in mixture:
            remaining_cost = share * effort * self._unit_cost
            while remaining_cost > 0:
                probabilities = rng.random() ** size_exponent * weights
                draw = CoalitionDraw(
                    rng.random(player_count) < probabilities,
                    probabilities,
                    is_uniform=screening is None,
                )
                if draw.resampled.any():
                    draws.append(draw)
                remaining_cost -= max(
                    self._game.estimate_cost(draw.coalition),
                    _MIN_SAMPLE_COST,
                    self._unit_cost / MAX_SAMPLES_PER_EFFORT,
                )
        if self._is_diffuse:
            draws += [CoalitionDraw(unit_weights > 0, unit_weights, is_uniform=True)] * (
                1 + len(draws) // _DRAWS_PER_EMPTY_COALITION
            )
        return [draws[index] for index in rng.permutation(len(draws))]

    def _build_mixture(self, screening: ScreeningResult) -> list[tuple[float, FloatArray, float]]:
        """Return mixture components as (cost share, resampling weights, size exponent).

        An exponent of 1 makes coalition sizes uniform. A lower one resamples more players at once.
        """
        values = [
            sample.value
            for sample in self._sampler.results[-_RECENT_SAMPLE_COUNT:]
            if sample.value is not None
        ]
        size_exponent = (
            _WIDE_SIZE_EXPONENT
            if sum(values) > _SATURATED_MEAN_VALUE * len(values)
            else _DEFAULT_SIZE_EXPONENT
        )
        unit_weights = np.ones(self._game.player_count)
        suspects = np.isin(np.arange(self._game.player_count), screening.suspects) * 1.0
        # The weight of non-suspects decays with effort. Its minimum rises with `missed_score`.
        evidence_multiplier = _INITIAL_EVIDENCE_MULTIPLIER * 0.5 ** (
            min(self._effort, _MAX_DECAY_EFFORT) / _EVIDENCE_HALF_LIFE
        )
        min_weight = (
            min(_MAX_MISSED_WEIGHT, _MISSED_WEIGHT_SCALE * max(screening.missed_score - 1, 0) ** 2)
            + _MIN_RESAMPLE_WEIGHT
        )
        evidence_weights = np.maximum(
            np.clip(evidence_multiplier * screening.evidence, min_weight, 1), suspects
        )
        # Some samples always resample all players, to detect effects that need two of them.
        if not screening.suspects:
            return [
                (_NO_SUSPECT_SHARE_ALL, unit_weights, size_exponent),
                (_NO_SUSPECT_SHARE_LIKELY, evidence_weights, size_exponent),
            ]
        if not self._is_screened or screening.missed_score > _RESUME_SCREENING_Z_SCORE:
            return [
                (_SCREENING_SHARE_ALL, unit_weights, size_exponent),
                (_SCREENING_SHARE_LIKELY, evidence_weights, size_exponent),
            ]
        return [
            (_FINAL_SHARE_ALL, unit_weights, size_exponent),
            (_FINAL_SHARE_LIKELY, evidence_weights, size_exponent),
            (_FINAL_SHARE_SUSPECTS, suspects, 1.0),
        ]

    def compute_estimate(self) -> ShapleyEstimate:
        sampler, player_count = self._sampler, self._game.player_count
        samples = sampler.build_matrix()
        estimate = ShapleyEstimate(
            (0.0,) * player_count,
            ((-1.0, 1.0),) * player_count,
            "screening",
            len(sampler.results),
            sampler.inconclusive_count,
            sampler.cost,
            math.ceil(
                max(
                    TYPICAL_EFFORT * self._unit_cost - sampler.cost,
                    MIN_ROUND_EFFORT * self._unit_cost,
                )
            ),
        )
        if len(samples.values) < MIN_SAMPLES or (
            player_count > MAX_UNSCREENED_PLAYERS and self._screening is None
        ):
            return estimate
        values, low, high = self._estimate_from_screening(samples)
        measured_players = list(
            self._screening.suspects if self._screening else range(player_count)
        )
        if self._is_diffuse:
            measured_players, fit = list(range(player_count)), fit_shapley_regression(samples)
            if fit and 2 * Z_95 * fit[1].mean() < (high - low).mean():
                values, low, high = fit[0], fit[0] - Z_95 * fit[1], fit[0] + Z_95 * fit[1]
                estimate = replace(estimate, method="regression")
        margin = float((high - low)[measured_players].max(initial=0)) / 2
        cost_needed = sampler.cost * ((margin / self._precision) ** 2 - 1)
        if not self._is_screened:
            cost_needed = max(
                min(cost_needed, estimate.cost_needed),
                (SCREENING_EFFORT - self._effort) * self._unit_cost,
            )
        inconclusive_shift = sampler.compute_inconclusive_shift()
        low, high = (
            np.maximum(low - inconclusive_shift, -1),
            np.minimum(high + inconclusive_shift, 1),
        )
        return replace(
            estimate,
            values=tuple(np.clip(values, -1, 1).tolist()),
            intervals=tuple(zip(low.tolist(), high.tolist(), strict=True)),
            cost_needed=max(math.ceil(cost_needed), 0),
            margin=margin if self._is_screened else 1.0,
            screened_out=tuple(sorted(set(range(player_count)) - set(measured_players))),
        )

    def _estimate_from_screening(
        self, samples: SampleMatrix
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        player_count, screening = self._game.player_count, self._screening
        suspects = list(screening.suspects if screening else range(player_count))
        values: FloatArray
        values, low, high = np.zeros((3, player_count))
        rng = create_rng(self._seed, 0, len(samples.values))
        draws = sample_shapley_posterior(samples, suspects, rng, screened=screening is not None)
        if screening:
            action_effect, resample_effect = screening.by_action, screening.by_resample
            # A player that was screened out gets its effect, shrunk toward 0 by its uncertainty.
            values = (
                screening.probabilities
                * action_effect.size
                * _EFFECT_PRIOR_VARIANCE
                / (_EFFECT_PRIOR_VARIANCE + action_effect.error**2)
            )
            # Unless effects cancel, a wording effect is at most the non-suspects' joint effect.
            wording_bound = (
                abs(screening.missed_effect) + _WORDING_BOUND_ERRORS * screening.missed_error
            ) * screening.reworded
            for effect, bound in (
                (action_effect, np.ones(player_count)),
                (resample_effect, wording_bound),
            ):
                low = np.minimum(low, np.maximum(effect.size - Z_95 * effect.error, -bound))
                high = np.maximum(high, np.minimum(effect.size + Z_95 * effect.error, bound))
            # Players that screening missed would take some of the suspects' value, or add to it.
            missed_value = float(np.delete(np.abs(values), suspects).sum())
            missed_value += abs(screening.missed_effect) * min(
                max(screening.missed_score - _MISSED_RAMP_START, 0) / _MISSED_RAMP_WIDTH, 1
            )
            draws += rng.normal(0, missed_value / (len(suspects) + 1), draws.shape)
        values[suspects] = draws.mean(0)
        quantiles = np.quantile(draws, [_LOWER_QUANTILE, _UPPER_QUANTILE], axis=0)
        low[suspects], high[suspects] = (
            quantiles[0] - _INTERVAL_PADDING,
            quantiles[1] + _INTERVAL_PADDING,
        )
        return values, np.minimum(low, values), np.maximum(high, values)
