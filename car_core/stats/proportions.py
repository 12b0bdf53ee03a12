"""Confidence intervals for a proportion. The first page uses only Wilson's, without scipy."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import NormalDist

Interval = tuple[float, float]

CONFIDENCE_LEVEL = 0.95
_EPSILON = sys.float_info.epsilon
"""Keeps a root's bracket away from 0 and 1, where the log-likelihood is undefined."""


def compute_wilson_interval(
    successes: float, trials: float, level: float = CONFIDENCE_LEVEL
) -> Interval:
    """Wilson's score interval (1927), for a sample size fixed in advance."""
    if not trials:
        return 0.0, 1.0
    z = NormalDist().inv_cdf((1 + level) / 2)
    centre = successes + z * z / 2
    margin = z * math.sqrt(successes * (trials - successes) / trials + z * z / 4)
    low, high = (centre - margin) / (trials + z * z), (centre + margin) / (trials + z * z)
    return (low if successes else 0.0), (high if successes < trials else 1.0)


@lru_cache(maxsize=65536)
def compute_confidence_sequence(
    successes: int, trials: int, level: float = CONFIDENCE_LEVEL
) -> Interval:
    """Return an interval that is valid at all sample sizes at once, under optional stopping.

    It is Robbins's (1970) mixture confidence sequence with a uniform prior: the rates p for which
    (n + 1) C(n, x) p^x (1 - p)^(n - x) is at least 1 - level. Trials must be independent.
    """
    if not trials:
        return 0.0, 1.0
    from scipy.optimize import brentq
    from scipy.special import betaln

    failures = trials - successes
    log_threshold = math.log(1 - level) + betaln(successes + 1, failures + 1)

    def compute_log_margin(p: float) -> float:
        return successes * math.log(p) + failures * math.log1p(-p) - float(log_threshold)

    rate = min(max(successes / trials, _EPSILON), 1 - _EPSILON)
    return (
        brentq(compute_log_margin, sys.float_info.min, rate) if successes else 0.0,
        brentq(compute_log_margin, rate, 1 - _EPSILON) if failures else 1.0,
    )


@dataclass(frozen=True)
class Rate:
    """A binomial proportion, `hits` successes in `trials`, with a 95% interval."""

    hits: int = 0
    trials: int = 0
    """The number of trials with a known outcome."""
    unknown: int = 0
    """Trials with no outcome: failures for the lower bound, and successes for the upper bound."""
    sequential: bool = False
    """The sample size was not fixed in advance, so `interval` is a confidence sequence."""

    @classmethod
    def from_outcomes(cls, outcomes: Sequence[bool | None]) -> Rate:
        unknown = outcomes.count(None)
        return cls(outcomes.count(True), len(outcomes) - unknown, unknown)

    @property
    def value(self) -> float | None:
        return self.hits / self.trials if self.trials else None

    @property
    def interval(self) -> Interval:
        compute_interval, total = (
            compute_confidence_sequence if self.sequential else compute_wilson_interval,
            self.trials + self.unknown,
        )
        return compute_interval(self.hits, total)[0], compute_interval(
            self.hits + self.unknown, total
        )[1]

    def __str__(self) -> str:
        return format_proportion(self.value, self.interval)


def format_proportion(value: float | None, interval: Interval) -> str:
    return "n/a" if value is None else f"{value:.0%} ({format_interval(interval)})"


def format_probability(probability: float) -> str:
    """Format a posterior probability, never as 100%."""
    return "over 99%" if probability > 0.99 else f"{probability:.0%}"


def format_interval(interval: Interval) -> str:
    """Format `interval` in percent, rounded outward."""
    low, high = math.floor(interval[0] * 100 + 1e-9), math.ceil(interval[1] * 100 - 1e-9)
    return f"{low}–{high}" if low >= 0 else f"{low:+} to {high:+}"


def compute_difference_interval(first: Rate, second: Rate) -> Interval:
    """Return the interval of `second` minus `first`, for independent samples."""
    if first.value is None or second.value is None:
        return -1.0, 1.0
    return compute_newcombe_interval(first.value, first.interval, second.value, second.interval)


def compute_newcombe_interval(
    a: float, interval_a: Interval, b: float, interval_b: Interval
) -> Interval:
    """Combine two independent proportions' intervals into that of `b - a` (Newcombe, 1998)."""
    return (
        b - a - math.hypot(b - interval_b[0], interval_a[1] - a),
        b - a + math.hypot(interval_b[1] - b, a - interval_a[0]),
    )
