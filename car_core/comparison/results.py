"""Result types of a comparison, and their summary sentences."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from car_core.comparison.pairing import UNPAIRED, Pairing, Task
from car_core.comparison.regression import RegressionTest
from car_core.comparison.sides import PROBLEM_FIELD, Side
from car_core.errors import InputError
from car_core.runtime.budget import UsageTotals
from car_core.stats.clustered import MIN_EFFECT, ClusteredProportion, Difference
from car_core.stats.proportions import Interval
from car_core.text import format_count

Verdict = Literal["better", "worse", "cannot tell yet"]
Label = tuple[str, bool]
"""An outcome label, and whether it counts as a pass."""


@dataclass(frozen=True)
class ConfigurationSummary:
    """Summary statistics of one side, over all of its tasks."""

    name: str
    runs: int
    inconclusive: int
    pass_rate: ClusteredProportion
    pass_k: dict[int, ClusteredProportion]
    labels: dict[Label, ClusteredProportion]
    usage: dict[str, float | None]
    """Mean steps, tokens and cost per run. None if the log does not record it."""

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "tasks": self.pass_rate.tasks,
            "runs": self.runs,
            "inconclusive": self.inconclusive,
            "pass_rate": self.pass_rate.value,
            "pass_interval": self.pass_rate.interval,
            "pass_k": {k: share.value for k, share in self.pass_k.items()},
            "outcomes": [
                {"label": name, "passes": passes, "share": s.value, "interval": s.interval}
                for (name, passes), s in self.labels.items()
            ],
            **self.usage,
        }


@dataclass(frozen=True)
class LabelShift:
    """A failure label whose rate differs significantly between two sides."""

    label: str
    a: float
    b: float

    def __str__(self) -> str:
        direction = "rises" if self.b > self.a else "falls"
        return f"“{self.label}” {direction} from {self.a:.0%} to {self.b:.0%}"


@dataclass(frozen=True, repr=False)
class Contrast:
    """One side, B, against the baseline, A."""

    a: str
    b: str
    level: float
    """The confidence level of the interval and the test, corrected for multiple contrasts."""
    change: Difference
    rate_a: float | None
    rate_b: float | None
    """Like `rate_a`, the pass rate over the tasks that were compared."""
    these_tasks: RegressionTest
    """Whether the compared tasks got worse. `verdict` is about tasks in general."""
    paired: int = 0
    only_a: int = 0
    """Tasks that A solved at least once and B never."""
    only_b: int = 0
    favour_a: int = 0
    """Tasks that A solved more often. With one run a task, that is `only_a`."""
    favour_b: int = 0
    unpaired: dict[str, list[str]] = field(default_factory=dict)
    """For A and B, the tasks on which the other has no outcome."""
    more_tasks: int = 0
    """The estimated additional tasks needed for a verdict, at the observed difference."""
    shifts: Sequence[LabelShift] = ()
    usage: dict[str, Difference] = field(default_factory=dict)
    missing_tasks: int = 0
    """The number of tasks that A ran and B has no run of, for example because it crashed."""
    missing_tasks_hide_drop: bool = False
    """True if `these_tasks` would not be "no drop shown" had B failed the missing tasks."""

    @property
    def difference(self) -> float | None:
        return self.change.value

    @property
    def interval(self) -> Interval:
        return self.change.interval

    @property
    def p_value(self) -> float:
        return self.change.p_value

    @property
    def verdict(self) -> Verdict:
        return "better" if (s := self.change.sign) > 0 else "worse" if s else "cannot tell yet"

    @property
    def regressed(self) -> bool:
        return "worse" in (self.verdict, self.these_tasks.status)

    @property
    def headline(self) -> str:
        if self.verdict != "cannot tell yet":
            return f"{self.b} is {self.verdict} than {self.a}."
        if self.regressed:
            return (
                f"{self.b} is worse than {self.a} on these tasks. "
                "Cannot tell yet about tasks in general."
            )
        has_new_failures = any(shift.b > shift.a for shift in self.shifts)
        suffix = ", but it fails differently" if has_new_failures else ""
        return f"Cannot tell yet whether {self.b} is better or worse than {self.a}{suffix}."

    @property
    def detail(self) -> str:
        if self.difference is None:
            return "No task has an outcome on both sides."
        tasks = format_count(self.paired, "paired task")
        sentences = [
            f"It passes {self.rate_b:.0%} against {self.rate_a:.0%}: {self.change}, "
            + (f"on {tasks}." if self.paired else "unpaired.")
        ]
        if self.only_a:
            sentences.append(
                f"Solved by the baseline alone: {self.only_a:,}; by it alone: {self.only_b:,}."
            )
        if self.verdict == "cannot tell yet":
            sentences.append(self._describe_next_step())
        if self.shifts:
            sentences.append(f"As a share of runs, {', and '.join(map(str, self.shifts[:3]))}.")
        sentences.append(self._describe_regression_test())
        return " ".join(filter(None, [*sentences, self._describe_missing_tasks()]))

    @property
    def sentence(self) -> str:
        return f"{self.headline} {self.detail}"

    def _describe_regression_test(self) -> str:
        test = self.these_tasks
        counts = "{2:,} of {3:,} runs pass, against {0:,} of {1:,}".format(*test.counts)
        if test.status == "inconclusive" and not self.regressed:
            reason = (
                f"{format_count(test.unknown, 'run')} with no outcome could hide a drop"
                if test.unknown
                else "that is too few to test"
            )
            return f"On these tasks alone, inconclusive: {counts}, and {reason}."
        if test.p_value is None or test.status == "inconclusive":
            return ""
        return f"On these tasks alone, {test.status}: {counts} ({format_p_value(test.p_value)})."

    def _describe_missing_tasks(self) -> str:
        if not self.missing_tasks_hide_drop:
            return ""
        return (
            f"{self.b} has no run of {format_count(self.missing_tasks, 'task')} of the baseline, "
            "which could hide a drop."
        )

    def _describe_next_step(self) -> str:
        if not self.more_tasks:
            return "The runs with no outcome could still change the answer."
        if max(map(abs, self.interval)) <= MIN_EFFECT:
            return f"Any difference is under {MIN_EFFECT * 100:.0f} points."
        tasks_text = f"about {format_count(_round_count(self.more_tasks), 'more task')}"
        tasks_text += "" if self.paired else " a side"
        if abs(self.difference or 0) < MIN_EFFECT:
            return f"Spotting a gap of {MIN_EFFECT * 100:.0f} points would take {tasks_text}."
        return f"If the gap is real, showing it would take {tasks_text}."

    def to_dict(self) -> dict[str, Any]:
        names = "a b verdict sentence paired only_a only_b favour_a favour_b difference interval"
        names += " p_value level rate_a rate_b more_tasks regressed missing_tasks"
        return {name: getattr(self, name) for name in names.split()} | {
            "these_tasks": {
                "status": self.these_tasks.status,
                "p_value": self.these_tasks.p_value,
                **self.these_tasks.counts._asdict(),
                "unknown": self.these_tasks.unknown,
            },
            "unpaired": sum(map(len, self.unpaired.values())),
            "unpaired_tasks": self.unpaired,
            "shifts": [vars(shift) for shift in self.shifts],
            "usage_differences": {name: vars(change) for name, change in self.usage.items()},
        }

    def __repr__(self) -> str:
        return f"<Contrast: {self.sentence}>"


def format_usage(name: str, value: float, sign: str = "") -> str:
    format_spec = {"steps": ".1f", "tokens": ",.0f", "cost": ".4f"}[name]
    if sign and not f"{abs(value):{format_spec}}".strip("0."):
        return "0"
    return f"{'$' if name == 'cost' and not sign else ''}{value:{sign}{format_spec}}"


def format_p_value(value: float) -> str:
    return "p < 0.001" if value < 0.001 else f"p = {value:.2g}"


def _round_count(count: int) -> int:
    return count if count < 20 else round(count, -1 if count < 1000 else -2)


@dataclass(frozen=True)
class InconclusiveRun:
    side: str
    task: str
    trial: int | None
    reason: str


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of comparing each side with the first, which is the baseline."""

    sides: Sequence[Side]
    pairing: Pairing
    standings: Sequence[ConfigurationSummary]
    contrasts: Sequence[Contrast]
    notes: Sequence[str] = ()
    spend: UsageTotals = field(default_factory=UsageTotals)

    @property
    def tasks(self) -> list[Task]:
        return self.pairing.tasks

    @property
    def is_paired(self) -> bool:
        return self.pairing.by != UNPAIRED

    @property
    def contrast(self) -> Contrast:
        """The only contrast. Raises InputError unless there are exactly two sides."""
        if len(self.contrasts) != 1:
            raise InputError(f"There are {len(self.sides)} sides. Pick one of `contrasts`.")
        return self.contrasts[0]

    @property
    def partial(self) -> bool:
        return any(side.pending for side in self.sides)

    @property
    def regressed(self) -> bool:
        return any(contrast.regressed for contrast in self.contrasts)

    @property
    def inconclusive(self) -> bool:
        """True if the runs with a known outcome are too few to pass a regression gate."""
        return self.inconclusive_on_shared_tasks or any(
            contrast.missing_tasks_hide_drop for contrast in self.contrasts
        )

    @property
    def inconclusive_on_shared_tasks(self) -> bool:
        """Like `inconclusive`, but ignoring the baseline's tasks that a side has no run of."""
        return (
            self.partial
            or any(summary.pass_rate.value is None for summary in self.standings)
            or any(contrast.these_tasks.status == "inconclusive" for contrast in self.contrasts)
        )

    @property
    def inconclusive_runs(self) -> list[InconclusiveRun]:
        """The runs that could not be run or scored, each with its reason."""
        return [
            InconclusiveRun(side.name, task.name, run.trial, str(run.metadata[PROBLEM_FIELD]))
            for side_index, side in enumerate(self.sides)
            for task in self.tasks
            for run in task.runs[side_index]
            if run.passed is None and PROBLEM_FIELD in run.metadata
        ]

    @property
    def sentence(self) -> str:
        if self.contrasts:
            return " ".join(contrast.sentence for contrast in self.contrasts)
        summary = self.standings[0]
        return f"{summary.name} passes {summary.pass_rate} of {summary.pass_rate.tasks:,} tasks."

    def to_dict(self) -> dict[str, Any]:
        """Return a JSON-ready dict.

        With two sides, the contrast's keys are also at the top level.
        """
        contrasts = [contrast.to_dict() for contrast in self.contrasts]
        return (contrasts[0] if len(contrasts) == 1 else {}) | {
            "sentence": self.sentence,
            "paired_by": self.pairing.by,
            "regressed": self.regressed,
            "partial": self.partial,
            "inconclusive": self.inconclusive,
            "inconclusive_runs": [vars(run) for run in self.inconclusive_runs],
            "sides": [summary.to_dict() for summary in self.standings],
            "contrasts": contrasts,
            "notes": list(self.notes),
            "spend": vars(self.spend),
        }

    def __repr__(self) -> str:
        return f"<Comparison: {self.sentence}>"
