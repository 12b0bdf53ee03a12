"""Compare two conditions on the same tasks. The task is the unit: repeats are averaged first."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from statistics import NormalDist, fmean

from car_core.stats.exact import MIN_P_VALUE, compute_mcnemar_p_value
from car_core.stats.proportions import CONFIDENCE_LEVEL, Interval, format_interval

_TIE_TOLERANCE = 1e-12


@dataclass(frozen=True)
class PairedComparison:
    """B minus A. The interval excludes 0 exactly when the test is significant."""

    differences: tuple[float, ...]
    """One difference for each task that both sides have."""
    interval: Interval
    p_value: float
    level: float = CONFIDENCE_LEVEL
    unpaired: int = 0
    """Tasks left out because one side has no result for them."""

    @property
    def tasks(self) -> int:
        return len(self.differences)

    @property
    def difference(self) -> float | None:
        return fmean(self.differences) if self.differences else None

    @property
    def favour_a(self) -> int:
        """The number of tasks on which A scores higher than B."""
        return sum(d < -_TIE_TOLERANCE for d in self.differences)

    @property
    def favour_b(self) -> int:
        return sum(d > _TIE_TOLERANCE for d in self.differences)

    @property
    def disagreement(self) -> float | None:
        return (self.favour_a + self.favour_b) / self.tasks if self.tasks else None

    @property
    def significant(self) -> bool:
        return self.p_value < 1 - self.level

    def __str__(self) -> str:
        if self.difference is None:
            return "n/a"
        formatted_interval, (low, high) = format_interval(self.interval), self.interval
        if self.significant and min(abs(low), abs(high)) < 0.01:  # it would be rounded out to 0
            formatted_interval = f"{low * 100:+.2g} to {high * 100:+.2g}"
        return f"{round(self.difference * 100):+} points ({formatted_interval})"


def compare_tasks[Task: Hashable](
    a: Mapping[Task, Sequence[float]],
    b: Mapping[Task, Sequence[float]],
    level: float = CONFIDENCE_LEVEL,
) -> PairedComparison:
    """Each side maps a task to the results of its repeats, as passes or scores in [0, 1]."""
    shared_tasks = [task for task in a if a[task] and b.get(task)]
    differences = [fmean(b[task]) - fmean(a[task]) for task in shared_tasks]
    return compare_differences(differences, level, unpaired=len({*a, *b}) - len(shared_tasks))


def compare_differences(
    differences: Sequence[float],
    level: float = CONFIDENCE_LEVEL,
    *,
    bound: float = 1.0,
    unpaired: int = 0,
) -> PairedComparison:
    """Test paired `differences`, each within ±`bound`, for a sample size fixed in advance.

    The interval is the mean plus or minus z standard errors, taken with one extra difference at
    each bound (after Bonett and Price, 2012) so that few or identical differences do not make it
    narrow. The end nearer 0 is derived from the p-value instead (Miettinen, 1976) where it would
    contradict the exact test, or understate a significant result.
    """
    if not differences:
        return PairedComparison((), (-bound, bound), 1.0, level, unpaired)
    p_value, mean = compute_sign_flip_p_value(differences), fmean(differences)
    padded = [*differences, -bound, bound]
    centre = fmean(padded)
    z = _compute_z_score(1 - level)
    margin = z * math.sqrt(math.fsum((d - centre) ** 2 for d in padded)) / len(padded)
    inner_bound, outer_bound = abs(mean) - margin, min(abs(mean) + margin, bound)
    test_based_bound = abs(mean) * (1 - z / max(_compute_z_score(p_value), 1e-9))
    if p_value < 1 - level:
        inner_bound = max(inner_bound, test_based_bound)
    elif inner_bound > 0:
        inner_bound = max(test_based_bound, -margin)
    inner_bound = max(inner_bound, -bound)
    interval = (inner_bound, outer_bound) if mean >= 0 else (-outer_bound, -inner_bound)
    return PairedComparison(tuple(differences), interval, p_value, level, unpaired)


def compute_sign_flip_p_value(differences: Sequence[float]) -> float:
    """Return the exact two-sided p-value of the sign-flip permutation test.

    Magnitudes are rounded to an integer grid, which keeps the test fast for any number of tasks. It
    stays exact, because the rounding ignores signs.
    """
    nonzero_differences = [d for d in differences if abs(d) > _TIE_TOLERANCE]
    if not nonzero_differences:
        return 1.0
    weights = _to_integer_weights([abs(d) for d in nonzero_differences])
    is_positive = math.fsum(nonzero_differences) > 0
    opposing_weights = [
        w for w, d in zip(weights, nonzero_differences, strict=True) if (d > 0) != is_positive
    ]
    if len(set(weights)) == 1:
        return compute_mcnemar_p_value(
            len(opposing_weights), len(nonzero_differences) - len(opposing_weights)
        )
    return min(
        1.0, max(2 * _compute_subset_sum_cdf(sum(opposing_weights), Counter(weights)), MIN_P_VALUE)
    )


def _compute_z_score(p_value: float) -> float:
    return -NormalDist().inv_cdf(max(p_value, 1e-300) / 2)


def _to_integer_weights(magnitudes: Sequence[float]) -> list[int]:
    max_magnitude, max_resolution = max(magnitudes), max(120, 50_000 // len(magnitudes))
    resolution = 1
    for magnitude in set(magnitudes):
        ratio = Fraction(magnitude / max_magnitude).limit_denominator(max_resolution)
        resolution = math.lcm(resolution, ratio.denominator)
        if resolution > max_resolution or abs(ratio - magnitude / max_magnitude) > 1e-9:
            resolution = max_resolution
            break
    return [max(1, round(magnitude / max_magnitude * resolution)) for magnitude in magnitudes]


def _compute_subset_sum_cdf(limit: int, weights: Counter[int]) -> float:
    """Return P(sum <= `limit`) for a uniformly random subset of `weights`, computed by FFT."""
    import numpy as np

    total = sum(w * count for w, count in weights.items())
    # By Hoeffding's inequality, less than 1e-17 of the mass lies further from the middle.
    radius = 4.5 * math.sqrt(sum(w * w * count for w, count in weights.items()))
    min_sum = max(0, math.floor(total / 2 - radius))
    size = 1 << (total - 2 * min_sum).bit_length()
    angles = np.arange(size // 2 + 1) * (np.pi / size)
    spectrum = np.exp(-1j * total * angles)
    for weight, count in weights.items():
        spectrum *= np.cos(weight * angles) ** count
    probabilities = np.roll(np.fft.irfft(spectrum, size), -min_sum)
    return float(probabilities[: max(0, limit - min_sum + 1)].sum())
