"""The regression gate: whether the compared tasks themselves got worse.

A contrast's verdict treats the tasks as a sample of all tasks. This test treats them as fixed, so
every repeat counts, and a few tasks can be enough.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from car_core.stats.clustered import (
    Repeats,
    compute_permutation_p_value,
    impute_mean,
)
from car_core.stats.exact import PassCounts, compute_stratified_p_value
from car_core.stats.proportions import Rate

RegressionStatus = Literal["worse", "inconclusive", "no drop shown"]


@dataclass(frozen=True)
class RegressionTest:
    status: RegressionStatus
    p_value: float | None
    """One-sided, with unknown outcomes counted in B's favour. None if the sides are unpaired."""
    counts: PassCounts
    """The totals over runs with a known outcome."""
    unknown: int
    """The number of runs that are inconclusive or unfinished."""


def run_paired_regression_test(
    tasks: Sequence[tuple[Repeats, Repeats]], level: float
) -> RegressionTest:
    """Test for a drop from A to B, stratified by task.

    The test takes one tail of the error rate `1 - level`, and the verdict "worse" another, so that
    together they stay within it.
    """
    alpha = (1 - level) / 2
    best_p_value, worst_p_value = (
        compute_stratified_p_value(
            PassCounts(*_count_passes(a, not favours_b), *_count_passes(b, favours_b))
            for a, b in tasks
        )
        for favours_b in (True, False)
    )
    counts, unknown = _sum_counts([a for a, _ in tasks], [b for _, b in tasks])
    status: RegressionStatus = "no drop shown"
    if best_p_value < alpha:
        status = "worse"
    elif worst_p_value < alpha or _has_no_evidence_of_passing(counts):
        status = "inconclusive"
    return RegressionTest(status, best_p_value, counts, unknown)


def run_unpaired_regression_test(
    a: Sequence[Repeats], b: Sequence[Repeats], level: float
) -> RegressionTest:
    """Check only that unknown outcomes cannot hide the verdict "worse": there are no strata."""
    counts, unknown = _sum_counts(a, b)
    means_a, means_b = [impute_mean(t, True) for t in a], [impute_mean(t, False) for t in b]
    may_hide_drop = (
        unknown > 0
        and sum(means_b) / len(b) < sum(means_a) / len(a)
        and compute_permutation_p_value(means_a, means_b) < 1 - level
    )
    is_inconclusive = may_hide_drop or _has_no_evidence_of_passing(counts)
    return RegressionTest(
        "inconclusive" if is_inconclusive else "no drop shown", None, counts, unknown
    )


def _has_no_evidence_of_passing(counts: PassCounts) -> bool:
    """Return True if B never passes while A does. Too few runs must not make that a success."""
    return counts.passes_b == 0 < counts.passes_a


def _count_passes(repeats: Repeats, imputed_value: bool) -> tuple[int, int]:
    return repeats.count(True) + (repeats.count(None) if imputed_value else 0), len(repeats)


def _sum_counts(a: Sequence[Repeats], b: Sequence[Repeats]) -> tuple[PassCounts, int]:
    """Return the counts of known outcomes, and the number of unknown ones."""
    first, second = (
        Rate.from_outcomes([outcome for task in side for outcome in task]) for side in (a, b)
    )
    counts = PassCounts(first.hits, first.trials, second.hits, second.trials)
    return counts, first.unknown + second.unknown
