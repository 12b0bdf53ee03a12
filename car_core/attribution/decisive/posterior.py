"""The posterior over the decisive step, summarised from sampled rescue curves."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from car_core.attribution.arrays import BoolArray, FloatArray, IntArray
from car_core.attribution.decisive.prior import LEVEL_SPACING
from car_core.attribution.decisive.result import MIN_DECISIVE_DROP
from car_core.attribution.results import DEFAULT_RESCUE_THRESHOLD
from car_core.stats.proportions import CONFIDENCE_LEVEL, Interval

_MIN_DROP_LEVELS = round(MIN_DECISIVE_DROP / LEVEL_SPACING)
_MIN_RESCUE_LEVELS = round(DEFAULT_RESCUE_THRESHOLD / LEVEL_SPACING)
_TIE_LEVELS = 1
"""Drops this close to the largest are equally right. An exact tie could never be settled."""
_TAIL_QUANTILES = (1 - CONFIDENCE_LEVEL) / 2, (1 + CONFIDENCE_LEVEL) / 2


class Posterior:
    """Answers are indexed by step, and the index after the last step means "no step"."""

    def __init__(self, levels: NDArray[np.int8]) -> None:
        self.levels, self.step_count = levels, len(levels) - 1
        self.drops = levels[:-1] - levels[1:]
        largest = self.drops.max(0)
        self.answers: IntArray = np.where(
            largest >= _MIN_DROP_LEVELS, self.drops.argmax(0), self.step_count
        )
        """Each sample's answer."""
        # The level at the threshold stands for drops on both sides of it, so both answers fit it.
        self.is_right: BoolArray = np.vstack(
            [
                self.drops >= np.maximum(largest - _TIE_LEVELS, _MIN_DROP_LEVELS),
                largest <= _MIN_DROP_LEVELS,
            ]
        )
        """By answer and sample."""
        self._right_shares = self.is_right.mean(1)
        self.best_answer = int(self._right_shares.argmax())
        self.best_step = self._to_step(self.best_answer)
        self.confidence = self.get_confidence(self.best_step)

    def get_confidence(self, step: int | None) -> float:
        """Return the probability that `step` is a right answer."""
        return float(self._right_shares[self.step_count if step is None else step])

    @cached_property
    def probabilities(self) -> FloatArray:
        """Each answer's probability, with ties resolved in favour of the best answer."""
        answers = np.where(self.is_right[self.best_answer], self.best_answer, self.answers)
        return np.bincount(answers, minlength=self.step_count + 1) / len(answers)

    @cached_property
    def candidates(self) -> tuple[int | None, ...]:
        """The smallest set of answers with a total probability of 95%, best first."""
        order = np.argsort(-self.probabilities, kind="stable")
        count = int(self.probabilities[order].cumsum().searchsorted(CONFIDENCE_LEVEL)) + 1
        return tuple(map(self._to_step, order[:count].tolist()))

    @cached_property
    def mean_rates(self) -> FloatArray:
        means: FloatArray = self.levels.mean(1) * LEVEL_SPACING
        return means

    def compute_bands(self) -> list[Interval]:
        """Return the credible interval of the pass probability before each step, and at the end."""
        return [(max(low, 0.0), high) for low, high in _compute_intervals(self.levels)]

    def compute_drop_interval(self, step: int) -> Interval:
        return _compute_intervals(self.drops[step : step + 1])[0]

    def estimate_last_rescue_step(self) -> int | None:
        """Return the posterior median of the last step that rescues the run, or None."""
        rescues = self.levels[:-1] - self.levels[-1] >= _MIN_RESCUE_LEVELS
        last_steps = np.where(rescues.any(0), self.step_count - 1 - rescues[::-1].argmax(0), -1)
        median = int(np.quantile(last_steps, 0.5, method="lower"))
        return median if median >= 0 else None

    def compute_rescue_probability(self, first_step: int) -> float:
        """Return the probability that a step from `first_step` on clearly rescues the run."""
        gains = self.levels[first_step:].max(0) - self.levels[-1]
        return float((gains > _MIN_RESCUE_LEVELS).mean())

    def _to_step(self, answer: int) -> int | None:
        return answer if answer < self.step_count else None


def _compute_intervals(levels: NDArray[np.int8]) -> list[Interval]:
    """Return each row's credible interval. A level stands for half a spacing on either side."""
    lows, highs = np.quantile(levels, _TAIL_QUANTILES, axis=1, method="nearest")
    return [
        (round((low - 0.5) * LEVEL_SPACING, 4), min(round((high + 0.5) * LEVEL_SPACING, 4), 1.0))
        for low, high in zip(lows.tolist(), highs.tolist(), strict=True)
    ]
