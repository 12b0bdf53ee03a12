"""Aggregate audits into failure rates."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from car_core.evidence.results import FAILURE_DESCRIPTIONS, Audit, FailureKind
from car_core.stats.proportions import Interval, Rate, compute_wilson_interval, format_proportion
from car_core.text import format_count


@dataclass(frozen=True)
class RunRate(Rate):
    """A rate over runs, of which those on the same task are not independent."""

    effective_sample_size: float = 0
    """The equivalent number of independent runs, between the task count and the run count."""

    task_mean: float | None = None
    """If set, replaces `value` with a mean in which each task has equal weight."""

    @property
    def value(self) -> float | None:
        return super().value if self.task_mean is None else self.task_mean

    @property
    def interval(self) -> Interval:
        return compute_wilson_interval(
            (self.value or 0) * self.effective_sample_size, self.effective_sample_size
        )


@dataclass(frozen=True)
class MeanRate:
    """The unweighted mean of several rates."""

    rates: tuple[Rate, ...]

    @property
    def value(self) -> float | None:
        return fmean(rate.value or 0 for rate in self.rates) if self.rates else None

    @property
    def interval(self) -> Interval:
        """Combines the rates' own intervals (Zou and Donner, 2008)."""
        if self.value is None:
            return 0.0, 1.0
        lower_margin, upper_margin = (
            math.hypot(*(rate.interval[end] - (rate.value or 0) for rate in self.rates))
            for end in (0, 1)
        )
        return self.value - lower_margin / len(self.rates), self.value + upper_margin / len(
            self.rates
        )

    def __str__(self) -> str:
        return format_proportion(self.value, self.interval)


@dataclass(frozen=True)
class Metric:
    name: str
    description: str
    rate: RunRate | MeanRate

    @property
    def counts(self) -> str:
        rate = self.rate
        return f"{rate.hits} of {rate.trials}" if isinstance(rate, Rate) and rate.trials else ""


@dataclass(frozen=True, repr=False)
class Summary:
    audits: tuple[Audit, ...]
    metrics: dict[str, Metric]
    """Empty unless some run was scored against a case."""

    @property
    def scored_audits(self) -> list[Audit]:
        return [audit for audit in self.audits if audit.passed is not None]

    @property
    def supported_rate(self) -> RunRate:
        return compute_run_rate(self.scored_audits, lambda audit: bool(audit.passed))

    @property
    def breaks(self) -> dict[FailureKind, RunRate]:
        """The share of scored runs whose first failure is of each kind."""
        return {
            kind: compute_run_rate(self.scored_audits, _create_failure_predicate(kind))
            for kind in FAILURE_DESCRIPTIONS
        }

    @property
    def unsupported_passes(self) -> list[Audit]:
        """Audits of runs that passed their own outcome but failed the evidence check."""
        return [audit for audit in self.audits if audit.is_unsupported_pass]

    @property
    def sentence(self) -> str:
        scored_audits = self.scored_audits
        unscored_count = len(self.audits) - len(scored_audits)
        unscored_note = (
            f" Not scored, for want of a case: {format_count(unscored_count, 'run')}."
            if unscored_count
            else ""
        )
        if not scored_audits:
            return unscored_note.strip() or "There is no run to check."
        failure_counts = Counter(
            audit.failure_kind for audit in scored_audits if audit.failure_kind
        )
        if not failure_counts:
            return (
                "No evidence problem was found in "
                f"{format_count(len(scored_audits), 'run')}.{unscored_note}"
            )
        ((kind, max_count),) = failure_counts.most_common(1)
        sentence = (
            f"The evidence did not hold in {failure_counts.total():,} of "
            f"{format_count(len(scored_audits), 'run')}"
        )
        sentence += (
            f"; {max_count:,} {FAILURE_DESCRIPTIONS[kind]}."
            if len(failure_counts) > 1
            else f", which {FAILURE_DESCRIPTIONS[kind]}."
        )
        if self.unsupported_passes:
            sentence += (
                f" Of the {failure_counts.total():,}, "
                f"{len(self.unsupported_passes):,} passed anyway."
            )
        return sentence + unscored_note

    def to_dict(self) -> dict[str, Any]:
        return {
            "sentence": self.sentence,
            "scored": len(self.scored_audits),
            "unscored": len(self.audits) - len(self.scored_audits),
            "supported": serialize_rate(self.supported_rate),
            "breaks": {kind: serialize_rate(rate) for kind, rate in self.breaks.items()},
            "passed_unsupported": [
                i for i, audit in enumerate(self.audits) if audit.is_unsupported_pass
            ],
            "metrics": {name: serialize_rate(metric.rate) for name, metric in self.metrics.items()},
            "runs": [audit.to_dict() for audit in self.audits],
        }

    def __repr__(self) -> str:
        return f"<Summary: {self.sentence}>"


def serialize_rate(rate: Rate | MeanRate) -> dict[str, Any]:
    counts = {"hits": rate.hits, "of": rate.trials} if isinstance(rate, Rate) else {}
    interval = None if rate.value is None else list(rate.interval)
    return {"value": rate.value, "interval": interval, **counts, "text": str(rate)}


def compute_run_rate(audits: Sequence[Audit], predicate: Callable[[Audit], bool]) -> RunRate:
    tasks: dict[object, list[bool]] = defaultdict(list)
    for index, audit in enumerate(audits):
        task = audit.score.case.id if audit.score else audit.trace.task_id
        tasks[index if task is None else task].append(predicate(audit))
    return compute_clustered_rate(list(tasks.values()))


def compute_clustered_rate(tasks: Sequence[Sequence[bool]], *, by_task: bool = False) -> RunRate:
    """Return the success rate of `tasks`, weighting each task equally if `by_task`.

    The interval is Wilson's, at the effective size of a cluster sample (Kish, 1965). With a single
    task, the rate applies to that task only and every run counts as independent.
    """
    run_count, success_count = sum(map(len, tasks)), sum(map(sum, tasks))
    effective_sample_size = float(len(tasks) if len(tasks) > 1 else run_count)
    weights = [1 / len(tasks) if by_task else len(task) / run_count for task in tasks]
    weighted_mean = math.fsum(w * fmean(task) for w, task in zip(weights, tasks, strict=True))
    if 0 < success_count < run_count and len(tasks) > 1:
        sum_of_squares = sum(
            (w * (fmean(t) - weighted_mean)) ** 2 for w, t in zip(weights, tasks, strict=True)
        )
        variance = sum_of_squares * len(tasks) / (len(tasks) - 1)
        effective_sample_size = min(
            run_count, max(len(tasks), weighted_mean * (1 - weighted_mean) / max(variance, 1e-12))
        )
    return RunRate(
        success_count,
        run_count,
        effective_sample_size=effective_sample_size,
        task_mean=weighted_mean if by_task and run_count else None,
    )


def _create_failure_predicate(kind: FailureKind) -> Callable[[Audit], bool]:
    return lambda audit: audit.failure_kind == kind
