"""Result types of fix testing, and the rules for its verdict."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from car_core.comparison.variants import Variant
from car_core.models import Model
from car_core.rollout import Plan, Provenance
from car_core.runtime.budget import UsageTotals
from car_core.stats.clustered import (
    Difference,
    estimate_paired_difference,
)
from car_core.stats.exact import compute_fisher_p_value
from car_core.stats.proportions import CONFIDENCE_LEVEL, Rate
from car_core.text import format_count
from car_core.trace import Message

FixVerdict = Literal["works", "unguarded", "unclear", "breaks"]

TOLERATED_HARM = 0.2
"""A fix works only once a drop this large on the runs that passed is ruled out."""
_MAX_RUN_DROP = 0.5
_VERDICT_ORDER: tuple[FixVerdict, ...] = ("breaks", "unclear", "unguarded", "works")

Results = tuple[bool | None, ...]


@dataclass(frozen=True)
class Start:
    """A serializable form of `Plan`."""

    step: int = 0
    action: Message | None = None
    observation: tuple[int | None, str] | None = None
    context: list[Message] | None = None
    model: Model | None = None

    @classmethod
    def from_plan(cls, plan: Plan) -> Start:
        context = None if plan.context is None else list(plan.context)
        model = plan.policy if isinstance(plan.policy, Model) else None
        return cls(plan.start_step, plan.action, plan.observation, context, model)

    def to_plan(self, with_fix: bool) -> Plan:
        forced_steps = frozenset({self.step} if self.observation else ())
        if not with_fix:
            return Plan(self.step, forced_steps)
        return Plan(
            self.step, forced_steps, self.action, self.observation, False, self.context, self.model
        )


@dataclass(frozen=True)
class Example:
    """A pair of rollouts that ended differently, as whole conversations."""

    control: list[Message]
    fixed: list[Message]
    is_fixed: bool
    opening: tuple[int, int] = (0, 0)


@dataclass(frozen=True)
class RunTrial:
    """Rollout outcomes for one recorded run. None marks an inconclusive or unfinished rollout."""

    run_id: str
    title: str
    had_passed: bool
    control: Results
    again: Results
    """A second control arm, which measures sampling noise."""
    fixed: Results
    start: Start = field(default_factory=Start)
    example: Example | None = None

    @property
    def unchanged_rate(self) -> Rate:
        return Rate.from_outcomes(self.control + self.again)

    @property
    def fixed_rate(self) -> Rate:
        return Rate.from_outcomes(self.fixed)

    @property
    def drop(self) -> float:
        before, after = self.unchanged_rate.value, self.fixed_rate.value
        return 0.0 if before is None or after is None else before - after

    @property
    def drop_p_value(self) -> float:
        """The p-value for a lower pass rate with the fix. Unknown outcomes count in its favour."""
        unchanged, fixed = self.control + self.again, self.fixed
        passes = len(fixed) - fixed.count(False)
        return compute_fisher_p_value(unchanged.count(True), len(unchanged), passes, len(fixed))


@dataclass(frozen=True)
class OutcomeFlips:
    """Counts of rollout pairs by how the outcome changed from the control."""

    fixed: int = 0
    broken: int = 0
    unchanged: int = 0
    unknown: int = 0

    @classmethod
    def from_pairs(cls, pairs: Sequence[tuple[bool | None, bool | None]]) -> OutcomeFlips:
        counts = Counter(pairs)
        flip_counts = counts[False, True], counts[True, False]
        unchanged_count = counts[True, True] + counts[False, False]
        return cls(*flip_counts, unchanged_count, len(pairs) - sum(flip_counts) - unchanged_count)

    def __str__(self) -> str:
        return f"{self.fixed} fixed, {self.broken} broken, {self.unchanged} unchanged"


@dataclass(frozen=True)
class RunGroupSummary:
    """Pooled results over the runs that had failed, or over those that had passed."""

    runs: int
    control: Rate
    fixed: Rate
    change: Difference
    flips: OutcomeFlips
    control_flips: OutcomeFlips
    """Flips between the two control arms."""

    @classmethod
    def from_runs(cls, runs: Sequence[RunTrial]) -> RunGroupSummary:
        control, again, fixed = (
            [result for run in runs for result in getattr(run, arm)]
            for arm in ("control", "again", "fixed")
        )
        pairs = list(zip(control, fixed, strict=True))
        return cls(
            len(runs),
            Rate.from_outcomes(control),
            Rate.from_outcomes(fixed),
            estimate_paired_difference([([a], [b]) for a, b in pairs]),
            OutcomeFlips.from_pairs(pairs),
            OutcomeFlips.from_pairs(list(zip(control, again, strict=True))),
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "runs": self.runs,
            "control_pass_rate": self.control.value,
            "fixed_pass_rate": self.fixed.value,
            "difference": self.change.value,
            "interval": self.change.interval,
            **vars(self.flips),
            "control_against_control": vars(self.control_flips),
        }


@dataclass(frozen=True, repr=False)
class Trial:
    """One fix compared with the unchanged agent. The results apply only to `runs`."""

    fix: str
    runs: tuple[RunTrial, ...]
    untouched: tuple[str, ...] = ()
    """The titles of runs in which the fix changes nothing."""
    variant: Variant | None = None
    is_code: bool = False
    """True if the fix is a function or a whole harness, and so cannot be serialized."""
    only_refuses: bool = False
    """True if the control makes write calls and the fixed agent makes none except handovers."""
    unfinished: int = 0
    provenance: Provenance = field(default_factory=Provenance)
    untouched_ids: tuple[str, ...] = ()
    regrouped: int = 0
    """The number of `runs` that the harness's rule scores differently from their log."""

    @cached_property
    def on_failed(self) -> RunGroupSummary:
        return RunGroupSummary.from_runs([run for run in self.runs if not run.had_passed])

    @cached_property
    def on_passed(self) -> RunGroupSummary:
        return RunGroupSummary.from_runs([run for run in self.runs if run.had_passed])

    @cached_property
    def broken_runs(self) -> list[RunTrial]:
        """Runs with a significant drop.

        Each is tested alone, since gains elsewhere could mask it.
        """
        alpha = (1 - CONFIDENCE_LEVEL) / 2 / max(len(self.runs), 1)
        return [run for run in self.runs if run.drop_p_value < alpha]

    @property
    def helps(self) -> bool:
        return self.on_failed.change.sign > 0

    @property
    def verdict(self) -> FixVerdict:
        passed = self.on_passed
        if self.broken_runs or passed.change.sign < 0 or self.on_failed.change.sign < 0:
            return "breaks"
        if not self.helps:
            return "unclear"
        if not passed.runs or self.only_refuses:
            return "unguarded"
        is_safe = passed.change.interval[0] > -TOLERATED_HARM
        return "works" if is_safe and all(r.drop < _MAX_RUN_DROP for r in self.runs) else "unclear"

    @property
    def sort_key(self) -> tuple[int, float]:
        gains = (group.change.value or 0 for group in (self.on_failed, self.on_passed))
        return _VERDICT_ORDER.index(self.verdict), sum(gains)

    @property
    def headline(self) -> str:
        if self.verdict == "works":
            return "The fix works."
        if self.verdict == "breaks":
            if not self.helps:
                return "The fix makes things worse."
            return "The fix helps the failed runs, but breaks others."
        if self.verdict == "unguarded":
            if self.only_refuses:
                return "The fix passes only by never acting."
            return "The fix helps, but was not checked for harm."
        if self.helps:
            return "The fix helps, but harm to other runs is not ruled out."
        return "Cannot tell yet whether the fix helps."

    @property
    def detail(self) -> str:
        sentences = [
            f"Runs that had {recorded_outcome} pass {group.fixed.value:.0%} with it and "
            f"{group.control.value:.0%} without: {group.change}."
            for recorded_outcome, group in (("failed", self.on_failed), ("passed", self.on_passed))
            if group.change.value is not None
        ]
        return " ".join(
            [*(sentences or ["No pair of rollouts has an outcome yet."]), *self._build_advice()]
        )

    def _build_advice(self) -> list[str]:
        if broken := self.broken_runs:
            others_text = f" and {len(broken) - 1} more" if len(broken) > 1 else ""
            return [f"It breaks “{broken[0].title}”{others_text}."]
        if self.verdict == "unguarded":
            qualifier = "where acting is right" if self.only_refuses else "that the fix applies to"
            return [f"Add a passed run {qualifier}."]
        if self.verdict != "unclear" or self.unfinished:
            return []
        if self.on_failed.control.value == 1:
            return ["The unchanged agent never repeats the failure, so there is nothing to fix."]
        return ["More rollouts would narrow this."]

    def to_dict(self) -> dict[str, Any]:
        return {
            "fix": self.fix,
            "verdict": self.verdict,
            "on_failed": self.on_failed.to_dict(),
            "on_passed": self.on_passed.to_dict(),
            "broken_runs": [run.title for run in self.broken_runs],
            "untouched_runs": list(self.untouched),
        }

    def __repr__(self) -> str:
        return f"<Trial of {self.fix}: {self.verdict}>"


@dataclass(frozen=True, repr=False)
class FixResult:
    trials: tuple[Trial, ...]
    confirmation: Trial | None = None
    """The best of `trials`, repeated on rollouts that were not used to select it."""
    spend: UsageTotals = field(default_factory=UsageTotals)
    calls_needed: int = 0

    @property
    def best(self) -> Trial:
        return max(self.trials, key=lambda trial: trial.sort_key)

    @property
    def final(self) -> Trial:
        """The trial that determines the verdict."""
        return self.confirmation or self.best

    @property
    def verdict(self) -> FixVerdict:
        is_choosing = len(self.trials) > 1 and self.confirmation is None and self.partial
        return "unclear" if is_choosing else self.final.verdict

    @property
    def partial(self) -> bool:
        return self.calls_needed > 0

    @property
    def headline(self) -> str:
        if self.verdict != self.final.verdict:
            return "Cannot tell yet which fix is best."
        return self.final.headline

    @property
    def sentence(self) -> str:
        return f"{self.headline} {self.final.detail}"

    @property
    def notes(self) -> list[str]:
        final, notes = self.final, []
        if self.confirmation:
            selection_text = (
                f"the best of {len(self.trials)}" if len(self.trials) > 1 else "not the first try"
            )
            notes.append(
                f"As it was {selection_text}, these figures are from "
                "a second round of fresh rollouts."
            )
        if final.regrouped:
            notes.append(
                "Failed and passed are by the harness's rule, which differs from the log on "
                f"{format_count(final.regrouped, 'run')}."
            )
        if count := len(final.untouched):
            noun = "runs" if count > 1 else "run"
            notes.append(f"The fix changes nothing in {count} other {noun}.")
        notes += final.provenance.problem_sentences
        if self.partial:
            notes.append(f"Partial result: finishing takes about {self.calls_needed:,} more calls.")
        return notes

    def to_dict(self) -> dict[str, Any]:
        return self.final.to_dict() | {
            "verdict": self.verdict,
            "sentence": self.sentence,
            "confirmed": self.confirmation is not None,
            "trials": [trial.to_dict() for trial in self.trials],
            "partial": self.partial,
            "notes": self.notes,
            "spend": vars(self.spend),
        }

    def __repr__(self) -> str:
        return f"<FixResult: {self.sentence}>"
