"""Aggregate step values over many runs: statistics per step type, and an interval for the mean."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from car_core.beliefs.values import CHANGE_TOLERANCE, Beliefs, StepValue
from car_core.errors import InputError
from car_core.stats.proportions import CONFIDENCE_LEVEL, Interval, Rate
from car_core.text import format_count
from car_core.trace import truncate_text

BOOTSTRAP_RESAMPLES = 5000
BOOTSTRAP_SEED = 7

_MAX_DRAWS_PER_BATCH = 1_000_000


@dataclass(frozen=True)
class StepTypeSummary:
    """Gold-margin gain statistics for one step type. Steps with an undefined gain are excluded."""

    name: str
    steps: int
    mean: float
    sd: float | None
    median: float
    positive: int
    negative: int
    zero: int
    damage: Rate
    repair: Rate
    floored: int
    setbacks: list[tuple[str, int]]
    """(run id, step index) for each step marked as damage or as a sharp drop."""


@dataclass(frozen=True)
class BeliefSummary:
    channel: str
    runs: int
    steps: int
    """The number of scored steps."""
    entropy_movement: float | None
    surprise: float | None
    gold_margin_gain: float | None
    """The mean over steps, as are `entropy_movement` and `surprise`."""
    trajectory_mean: float | None
    """The mean of the per-run mean gains. `interval` and `leave_one_out` describe this value."""
    interval: Interval | None
    leave_one_out: Interval | None
    types: list[StepTypeSummary]
    """Sorted by setback count (descending), then by mean gain (ascending)."""

    @property
    def sign_is_stable(self) -> bool | None:
        return None if self.leave_one_out is None else math.prod(self.leave_one_out) > 0

    @property
    def sentence(self) -> str:
        if not self.types:
            return "No scored run has a gold answer, so damage cannot be told from progress."
        runs_text = format_count(self.runs, "run")
        worst = self.types[0]
        if not worst.setbacks:
            return f"No step in {runs_text} clearly sets the right answer back."
        total = sum(len(step_type.setbacks) for step_type in self.types)
        return (
            f"“{truncate_text(worst.name, 40)}” steps do the most damage: "
            f"{len(worst.setbacks):,} of "
            f"{format_count(total, 'setback')} for the right answer, in {runs_text}."
        )

    @property
    def mean_sentence(self) -> str:
        if self.trajectory_mean is None:
            return "There is no mean gain without a gold answer."
        prefix = f"A run's steps gain {self.trajectory_mean:+.2f} in gold margin on average"
        if self.interval is None or self.leave_one_out is None:
            return f"{prefix}. One run gives no interval."
        (low, high), (min_mean, max_mean) = self.interval, self.leave_one_out
        return (
            f"{prefix} (95% interval {low:+.2f} to {high:+.2f}, resampling runs). Leaving one run "
            f"out gives {min_mean:+.2f} to {max_mean:+.2f}, so the sign is "
            f"{'' if self.sign_is_stable else 'not '}stable."
        )


def summarise_beliefs(results: Sequence[Beliefs]) -> BeliefSummary:
    """Aggregate `results`. They must share one channel, because each channel has its own scale."""
    channel_names = sorted({result.channel for result in results})
    if len(channel_names) != 1:
        raise InputError(f"results must come from exactly one channel, got {channel_names}.")
    steps = [step for result in results for step in result.steps]
    by_type: dict[str, list[tuple[str, StepValue, float]]] = defaultdict(list)
    gains: list[list[float]] = []
    for result in results:
        gains.append([])
        for step in result.steps:
            if (gain := step.gold_margin_gain) is not None:
                gains[-1].append(gain)
                by_type[step.type].append((result.run_id, step, gain))
    means = [mean for run in gains if (mean := compute_mean(run)) is not None]
    evaluators = {result.label for result in results}
    return BeliefSummary(
        evaluators.pop() if len(evaluators) == 1 else f"{results[0].channel} channel",
        sum(result.scored > 0 for result in results),
        sum(step.scored for step in steps),
        compute_mean(step.entropy_movement for step in steps),
        compute_mean(step.surprise for step in steps),
        compute_mean(gain for run in gains for gain in run),
        compute_mean(means),
        compute_bootstrap_interval(means),
        compute_leave_one_out_range(means),
        sorted(
            (_summarise_step_type(*entry) for entry in by_type.items()),
            key=lambda step_type: (-len(step_type.setbacks), step_type.mean),
        ),
    )


def compute_mean(values: Iterable[float | None]) -> float | None:
    defined_values = [value for value in values if value is not None]
    return math.fsum(defined_values) / len(defined_values) if defined_values else None


def compute_bootstrap_interval(means: Sequence[float]) -> Interval | None:
    """Return the percentile bootstrap interval for the mean of the per-run `means`.

    Whole runs are resampled because their steps are correlated. Return None for fewer than 2 runs.
    """
    if len(means) < 2:
        return None
    import numpy as np

    values, rng = np.array(means), np.random.default_rng(BOOTSTRAP_SEED)
    batch_size = max(1, _MAX_DRAWS_PER_BATCH // len(means))
    batch_sizes = (
        min(batch_size, BOOTSTRAP_RESAMPLES - offset)
        for offset in range(0, BOOTSTRAP_RESAMPLES, batch_size)
    )
    resampled_means = np.concatenate(
        [rng.choice(values, (n, len(means))).mean(axis=1) for n in batch_sizes]
    )
    low, high = np.quantile(
        resampled_means, [(1 - CONFIDENCE_LEVEL) / 2, (1 + CONFIDENCE_LEVEL) / 2]
    )
    return float(low), float(high)


def compute_leave_one_out_range(means: Sequence[float]) -> Interval | None:
    if len(means) < 2:
        return None
    total, remaining_count = math.fsum(means), len(means) - 1
    return (total - max(means)) / remaining_count, (total - min(means)) / remaining_count


def _summarise_step_type(name: str, entries: list[tuple[str, StepValue, float]]) -> StepTypeSummary:
    gains, count = sorted(gain for _, _, gain in entries), len(entries)
    mean = math.fsum(gains) / count
    sum_of_squares = math.fsum((gain - mean) ** 2 for gain in gains)
    positive = sum(gain > CHANGE_TOLERANCE for gain in gains)
    negative = sum(gain < -CHANGE_TOLERANCE for gain in gains)
    return StepTypeSummary(
        name,
        count,
        mean,
        math.sqrt(sum_of_squares / (count - 1)) if count > 1 else None,
        (gains[count // 2] + gains[(count - 1) // 2]) / 2,
        positive,
        negative,
        count - positive - negative,
        Rate(sum(step.damage for _, step, _ in entries), count),
        Rate(sum(step.repair for _, step, _ in entries), count),
        sum("floored" in step.flags for _, step, _ in entries),
        [(run_id, step.step) for run_id, step, _ in entries if step.damage or step.drop],
    )
