"""Rates and differences over tasks, whose repeats are not independent."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, variance

from car_core.stats.exact import compute_fisher_p_value
from car_core.stats.paired import compare_differences
from car_core.stats.proportions import (
    CONFIDENCE_LEVEL,
    Interval,
    compute_newcombe_interval,
    compute_wilson_interval,
    format_proportion,
)

Repeats = Sequence[bool | None]
"""One task's runs. None stands for one that is inconclusive or has not finished."""

POWER = 0.8
MIN_EFFECT = 0.05
_PERMUTATION_COUNT = 9_999


@dataclass(frozen=True)
class ClusteredProportion:
    """The mean over tasks of a per-task proportion."""

    value: float | None = None
    interval: Interval = (0.0, 1.0)
    tasks: int = 0

    def __str__(self) -> str:
        return format_proportion(self.value, self.interval)


@dataclass(frozen=True)
class Difference:
    """B minus A. Runs without an outcome widen the interval but do not affect value or p-value."""

    value: float | None = None
    interval: Interval = (-1.0, 1.0)
    p_value: float = 1.0

    @property
    def sign(self) -> int:
        """1 or -1 if the interval is entirely above or below 0, otherwise 0."""
        return (self.interval[0] > 0) - (self.interval[1] < 0)

    def __str__(self) -> str:
        if self.value is None:
            return "n/a"
        low, high = math.floor(self.interval[0] * 100), math.ceil(self.interval[1] * 100)
        value, start, end = (f"{n:+}" if n else "0" for n in (round(self.value * 100), low, high))
        return f"{value} points ({start} to {end})"


def compute_known_mean(repeats: Repeats) -> float | None:
    known_count = len(repeats) - repeats.count(None)
    return repeats.count(True) / known_count if known_count else None


def compute_known_means(tasks: Iterable[Repeats]) -> list[float]:
    return [mean for mean in map(compute_known_mean, tasks) if mean is not None]


def compute_known_differences(tasks: Iterable[tuple[Repeats, Repeats]]) -> list[float]:
    means = ((compute_known_mean(a), compute_known_mean(b)) for a, b in tasks)
    return [b - a for a, b in means if a is not None and b is not None]


def impute_mean(repeats: Repeats, imputed_value: bool) -> float:
    return (repeats.count(True) + (repeats.count(None) if imputed_value else 0)) / len(repeats)


def estimate_proportion(
    tasks: Sequence[Repeats], level: float = CONFIDENCE_LEVEL
) -> ClusteredProportion:
    if not (means := compute_known_means(tasks)):
        return ClusteredProportion()
    runs = sum(map(len, tasks))
    low, high = (
        _compute_clustered_interval(
            [impute_mean(task, imputed_value) for task in tasks], runs, level
        )[imputed_value]
        for imputed_value in (False, True)
    )
    return ClusteredProportion(fmean(means), (low, high), len(means))


def _compute_clustered_interval(
    means: Sequence[float], run_count: int, level: float = CONFIDENCE_LEVEL
) -> Interval:
    """Return the Wilson interval at the effective size of a cluster sample (Kish, 1965).

    One pseudo-task at each extreme keeps a few agreeing tasks from inflating that size.
    """
    mean, task_count = fmean(means), len(means)
    effective_size = float(task_count)
    if run_count > task_count:
        padded = [*means, 0.0, 1.0]
        centre = fmean(padded)
        total_variance = fmean((value - centre) ** 2 for value in padded)
        effective_size = min(run_count, task_count * centre * (1 - centre) / total_variance)
    return compute_wilson_interval(mean * effective_size, effective_size, level)


def estimate_pass_k(tasks: Sequence[Repeats], k: int) -> ClusteredProportion:
    """Estimate the probability that `k` runs of a task all pass (Yao et al., 2024), over tasks with
    at least `k` outcomes.
    """
    counts = ((task.count(True), len(task) - task.count(None)) for task in tasks)
    probabilities = [
        math.comb(passes, k) / math.comb(runs, k) for passes, runs in counts if runs >= k
    ]
    if not probabilities:
        return ClusteredProportion()
    groups = sum((len(task) - task.count(None)) // k for task in tasks)
    return ClusteredProportion(
        fmean(probabilities), _compute_clustered_interval(probabilities, groups), len(probabilities)
    )


def estimate_paired_difference(
    tasks: Sequence[tuple[Repeats, Repeats]], level: float = CONFIDENCE_LEVEL
) -> Difference:
    """Estimate B minus A by the exact sign-flip test.

    The interval covers every possible outcome of the unknown runs.
    """
    known_difference = compare_differences(compute_known_differences(tasks), level)
    low, high = known_difference.interval
    if any(None in a or None in b for a, b in tasks):
        worst, best = (
            compare_differences(
                [impute_mean(b, favours_b) - impute_mean(a, not favours_b) for a, b in tasks],
                level,
            )
            for favours_b in (False, True)
        )
        low, high = min(low, worst.interval[0]), max(high, best.interval[1])
    return Difference(known_difference.difference, (low, high), known_difference.p_value)


def estimate_unpaired_difference(
    a: Sequence[Repeats], b: Sequence[Repeats], level: float = CONFIDENCE_LEVEL
) -> Difference:
    """Estimate B minus A with Newcombe's (1998) interval, extended to 0 unless the permutation test
    is significant.
    """
    first, second = estimate_proportion(a, level), estimate_proportion(b, level)
    if first.value is None or second.value is None:
        return Difference()
    change = second.value - first.value
    low, high = compute_newcombe_interval(
        first.value, first.interval, second.value, second.interval
    )
    p_value = compute_permutation_p_value(compute_known_means(a), compute_known_means(b))
    if p_value >= 1 - level:
        low, high = min(low, 0.0), max(high, 0.0)
    return Difference(change, (max(low, -1.0), min(high, 1.0)), p_value)


def compute_permutation_p_value(a: Sequence[float], b: Sequence[float]) -> float:
    """Return a two-sided p-value: Fisher's for binary values, else by seeded permutations."""
    if fmean(a) < fmean(b):
        a, b = b, a
    if {*a, *b} <= {0, 1}:
        return min(1.0, 2 * compute_fisher_p_value(int(sum(a)), len(a), int(sum(b)), len(b)))
    import numpy as np

    values, counts = np.unique([*a, *b], return_counts=True)
    permuted_counts = np.random.default_rng(0).multivariate_hypergeometric(
        counts, len(b), _PERMUTATION_COUNT
    )
    extreme_count = int((permuted_counts @ values <= math.fsum(b) + 1e-9).sum())
    return min(1.0, 2 * (extreme_count + 1) / (_PERMUTATION_COUNT + 1))


def estimate_required_tasks(
    effect: float, samples: Sequence[Sequence[float]], level: float = CONFIDENCE_LEVEL
) -> int:
    """Return the total number of tasks that detects `effect` with 80% power.

    `samples` holds the paired differences, or each side's task means. The last term is the
    continuity correction for an exact test (Fleiss, Tytun and Ury, 1980).
    """
    effect = max(abs(effect), MIN_EFFECT)
    total_variance = sum(variance(sample) if len(sample) > 1 else 0.25 for sample in samples)
    z = NormalDist().inv_cdf((1 + level) / 2) + NormalDist().inv_cdf(POWER)
    task_count = z * z * max(total_variance, effect / 2) / effect**2 + 2 / effect
    return max(math.ceil(task_count), compute_min_tasks(level))


def compute_min_tasks(level: float) -> int:
    """Return the minimum number of tasks for a sign test to be significant at `level`."""
    return math.ceil(math.log2(2 / (1 - level)))


def compute_bonferroni_level(contrast_count: int) -> float:
    """Return the Bonferroni-corrected confidence level for `contrast_count` contrasts."""
    return 1 - (1 - CONFIDENCE_LEVEL) / max(contrast_count, 1)
