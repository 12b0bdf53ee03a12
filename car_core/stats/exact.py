"""Exact tests on counts. scipy is imported lazily, because its import is slow."""

from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

MIN_P_VALUE = 1e-12
"""Rounding error in a Fourier transform hides tail probabilities below this."""


class PassCounts(NamedTuple):
    """A 2x2 table: the passes and runs of sides A and B."""

    passes_a: int
    runs_a: int
    passes_b: int
    runs_b: int


def compute_mcnemar_p_value(only_a: int, only_b: int) -> float:
    """Return McNemar's exact two-sided p-value for the discordant counts `only_a` and `only_b`."""
    from scipy.special import bdtr

    return min(1.0, 2 * float(bdtr(min(only_a, only_b), only_a + only_b, 0.5)))


def compute_fisher_p_value(passes_a: int, runs_a: int, passes_b: int, runs_b: int) -> float:
    """Return Fisher's one-sided p-value for B having a lower pass rate than A."""
    if not (runs_a and runs_b):
        return 1.0
    probabilities = _compute_null_distribution(PassCounts(passes_a, runs_a, passes_b, runs_b))
    return min(1.0, sum(probabilities[: passes_b + 1]))


def compute_stratified_p_value(strata: Iterable[PassCounts]) -> float:
    """Return the exact one-sided p-value for B passing less often than A within `strata`.

    This is the exact Cochran-Mantel-Haenszel test (Birch, 1964). Given each stratum's total passes,
    B's passes are a sum of independent hypergeometric variables.
    """
    informative_strata = Counter(
        s for s in strata if 0 < s.passes_a + s.passes_b < s.runs_a + s.runs_b
    )
    if not informative_strata:
        return 1.0
    import numpy as np

    observed_passes = sum(s.passes_b * count for s, count in informative_strata.items())
    size = 1 << sum(s.runs_b * count for s, count in informative_strata.items()).bit_length()
    spectrum = np.ones(size // 2 + 1, complex)
    for stratum, count in informative_strata.items():
        spectrum *= np.fft.rfft(_compute_null_distribution(stratum), size) ** count
    tail = np.fft.irfft(spectrum, size)[: observed_passes + 1].sum()
    return float(np.clip(tail, MIN_P_VALUE, 1))


@lru_cache(maxsize=4096)
def _compute_null_distribution(counts: PassCounts) -> tuple[float, ...]:
    """Return the probability of each pass count of B, given the total passes and equal sides."""
    from scipy.stats import hypergeom

    passes, runs = counts.passes_a + counts.passes_b, counts.runs_a + counts.runs_b
    return tuple(hypergeom.pmf(range(counts.runs_b + 1), runs, passes, counts.runs_b).tolist())
