"""Result types of attribution. They do not import numpy, so pages load them quickly."""

from dataclasses import astuple, dataclass, field
from operator import add
from typing import Literal

from car_core.rollout import ActionMatch, Provenance
from car_core.rollout.fidelity.report import NOT_FAITHFUL_HEADLINE
from car_core.runtime.budget import UsageTotals
from car_core.stats.proportions import Interval, Rate, format_interval

Status = Literal["committed", "unsettled", "systematic", "not_reproduced", "not_faithful"]
CommitmentMethod = Literal["search", "sweep"]
ShapleyMethod = Literal["screening", "permutations"]
Players = Literal["decisions", "all"]

DEFAULT_RESCUE_THRESHOLD = 0.1
DOUBTFUL_MISFIT_SHARE = 0.25
MIN_BLAME_VALUE = 0.03


@dataclass(frozen=True, repr=False, kw_only=True)
class Estimate:
    """Fields common to all results: usage, provenance and completeness."""

    rollouts: int = 0
    spend: UsageTotals = field(default_factory=UsageTotals)
    provenance: Provenance = field(default_factory=Provenance)
    partial: bool = False
    """True if the job is still running, was stopped, or ran out of budget."""
    calls_needed: int = 0
    """The estimated number of calls needed to finish."""
    notes: tuple[str, ...] = ()

    @property
    def calls(self) -> int:
        return self.spend.calls


@dataclass(frozen=True, repr=False)
class Commitment(Estimate):
    """The last step at which resampling still rescues the run."""

    status: Status
    step: int | None
    """The best estimate, or None for "no step is to blame"."""
    candidates: tuple[int | None, ...]
    """The 95% credible set of answers, most probable first."""
    confidence: float
    """The probability that `step` is right; 0 where the run is not reproduced."""
    chances: tuple[float, ...]
    """Each step's posterior probability. The remainder is that of "no step"."""
    rescue: tuple[Rate | None, ...]
    """The pass rate when resampling from each step. None for a step that was not probed."""
    after: Rate = field(default_factory=Rate)
    """Rescues among all rollouts that began after `step`, or anywhere if there is none."""
    mostly_lost_at: int | None = None
    """The step with the largest drop in rescue, where that is clearly not `step`."""
    baseline: Rate = field(default_factory=Rate)
    """How often the unchanged recording passes when judged again. Rescue counts above it."""
    answer_rescue: Rate | None = None
    """The pass rate with the step's action forced and only the simulator's answer resampled."""
    answer_to_blame: bool = False
    """`answer_rescue` is close to the step's rescue, so the action is not shown to be the cause."""
    never_varies: bool = False
    outages_hide: bool = False
    """So many rollouts were inconclusive that `step` and `confidence` cannot be relied on."""
    action_match: tuple[ActionMatch, ...] = ()
    fitted: tuple[float, ...] = ()
    """The posterior mean of each step's rescue rate, smoothed over neighbouring steps."""
    threshold: float = DEFAULT_RESCUE_THRESHOLD
    method: CommitmentMethod = "search"
    step_range: tuple[int, int] | None = None
    """On a slope, the first and last step of the 95% credible interval for the last step whose
    rescue rate reaches `threshold`. It includes `step`. None where the curve ends in a drop."""

    @property
    def last_significant(self) -> int | None:
        """The paper's rule: the last step whose rescue interval is above the baseline rate."""
        baseline_rate = self.baseline.value or 0
        rescuing_steps = (
            k for k, rate in enumerate(self.rescue) if rate and rate.interval[0] > baseline_rate
        )
        return max(rescuing_steps, default=None)

    @property
    def headline(self) -> str:
        if self.status == "not_faithful":
            return NOT_FAITHFUL_HEADLINE
        if self.status == "not_reproduced":
            return "This model does not reproduce the run."
        if self.status == "systematic":
            return "The failure is systematic: no step is to blame."
        if not any(rate and rate.trials for rate in self.rescue):
            return "No rollout has an outcome yet."
        if self.step_range and not self.answer_to_blame:
            first, last = self.step_range
            return f"The last chance of rescue was between steps {first} and {last}."
        if self.status == "unsettled":
            return f"Not settled: {describe_candidates(self.candidates)}."
        if self.answer_to_blame:
            return f"The answer to step {self.step} committed this run, or its simulator errs."
        return f"Step {self.step} committed this run."

    @property
    def sentence(self) -> str:
        return " ".join(filter(None, [self.headline, *self._describe_evidence()]))

    def _describe_evidence(self) -> list[str]:
        after = f"{self.after.hits} of {self.after.trials}"
        if self.status == "not_faithful":
            return list(self.notes[:1])
        if self.status == "not_reproduced":
            return ["Its redraws say nothing about the recorded steps, so none is named."]
        if self.status == "systematic":
            changes = "Try changing the context, a tool's result or the model."
            return [f"Redraws went well {after} times.", changes]
        if self.status == "unsettled" and self.outages_hide:
            loss_text = f"{self.provenance.inconclusive} rollouts were inconclusive"
            return [f"{loss_text} and may hide a rescue.", next(iter(self.provenance.problems), "")]
        if self.status == "unsettled":
            guess = "no step" if self.step is None else f"step {self.step}"
            best_guess_text = f"The likeliest is {guess} ({self.confidence:.0%} probability)."
            cost_text = f"Settling it should take about {self.calls_needed:,} more calls."
            return [
                best_guess_text if self.confidence >= 0.2 else "",
                cost_text if self.calls_needed else "",
            ]
        rescue = self.rescue[self.step or 0]
        if self.answer_to_blame:
            answer_text = (
                f"With the agent's action kept, a fresh answer rescues {self.answer_rescue}"
            )
            return [f"{answer_text}; redrawing the step, {rescue}."]
        subject = f"step {self.step}" if self.step_range else "it"
        measurements = [f"redrawing {subject} rescues {rescue}"] if rescue and rescue.trials else []
        if self.after.trials:
            measurements.append(f"after it, {after}")
        last_chance_text = "" if self.step_range else f"; last chance at step {self.step}"
        loss_text = f"Mostly lost at step {self.mostly_lost_at}{last_chance_text}."
        text = "; ".join(measurements).capitalize()
        return [text and f"{text}.", "" if self.mostly_lost_at is None else loss_text]

    def __repr__(self) -> str:
        return f"<Commitment: {self.sentence}>"


def describe_candidates(candidates: tuple[int | None, ...]) -> str:
    steps = sorted(step for step in candidates if step is not None)
    if len(candidates) == 1:
        return f"no redraw of step {candidates[0]} has repeated the failure yet"
    if len(steps) > 5:
        steps_text = f"one of {len(steps)} steps from {steps[0]} to {steps[-1]}"
    else:
        steps_text = format_steps(steps, "or")
    return f"the cause is {steps_text}" + (", or there is none" if None in candidates else "")


def sum_spend(first: UsageTotals, second: UsageTotals) -> UsageTotals:
    return UsageTotals(*map(add, astuple(first), astuple(second), strict=True))


def format_steps(steps: list[int] | tuple[int, ...], conjunction: str = "and") -> str:
    *others, last = map(str, steps)
    if not others:
        return f"step {last}"
    return f"step{'s' if conjunction == 'and' else ''} {', '.join(others)} {conjunction} {last}"


@dataclass(frozen=True, repr=False)
class Blame(Estimate):
    """Each step's Shapley value: its share of the increase in the probability of failure."""

    values: tuple[float, ...]
    intervals: tuple[Interval, ...]
    players: Players = "decisions"
    method: str = "screening"
    """`screening`, `permutations`, `regression` where screening found the blame spread wide, or
    `drops` where the values are not Shapley values but each step's drop in pass probability."""
    mechanical: tuple[int, ...] = ()
    """Steps that only execute an earlier decision. Their value is 0."""
    screened_out: tuple[int, ...] = ()
    """Steps that showed no effect, and were then mostly forced. Their intervals allow for one."""
    misfit_share: float = 0.0
    """Of rollouts that force a step after a resample, the share where it no longer fitted."""
    unreached_share: float = 0.0
    """Of the same rollouts, the share that never reached a forced step."""
    reproduced: bool = True
    """False where the model never makes the mistake itself, so that only forcing it fails."""
    detours: tuple[int, ...] = ()
    """Recorded steps that redraws mostly omit, with no effect on the outcome. Their value is 0."""

    @property
    def is_time_ordered(self) -> bool:
        """True if `values` are drops: each step's share, given all steps before it as recorded."""
        return self.method == "drops"

    @property
    def label(self) -> str:
        """What `values` are, for a heading or an axis."""
        return "shares in time order" if self.is_time_ordered else "Shapley values"

    @property
    def total(self) -> float:
        return sum(self.values)

    @property
    def is_doubtful(self) -> bool:
        """True if forced steps so often misfit or are unreached that the decisive step is more
        reliable.
        """
        return max(self.misfit_share, self.unreached_share) >= DOUBTFUL_MISFIT_SHARE

    @property
    def blamed(self) -> list[int]:
        """The steps that significantly raise the probability of failure, largest value first."""
        significant_steps = [k for k, (low, _) in enumerate(self.intervals) if low > 0]
        ranked = sorted(significant_steps, key=self.values.__getitem__, reverse=True)
        return [step for step in ranked if self.values[step] >= MIN_BLAME_VALUE]

    @property
    def sentence(self) -> str:
        if not self.provenance.faithful:
            return f"{NOT_FAITHFUL_HEADLINE} {self.notes[0]}"
        if not self.reproduced:
            return "This model does not reproduce the run: it fails only when forced to."
        if not self.blamed:
            text = "No step's share of the blame is clear yet."
            text = text if self.partial else "No step carries a clear share of the blame."
        else:
            text = self._describe_shares(self.blamed)
        if self.is_time_ordered:
            text += " These are shares in time order, not Shapley values."
        if 0 < len(self.mechanical) <= 6:
            verb = "is" if len(self.mechanical) == 1 else "are"
            text += f" {format_steps(self.mechanical).capitalize()} {verb} mechanical."
        elif self.mechanical:
            text += f" {len(self.mechanical)} steps are mechanical."
        if self.partial and self.calls_needed:
            text += f" Sharpening it should take about {self.calls_needed:,} more calls."
        return text

    def _describe_shares(self, blamed: list[int]) -> str:
        points = [
            f"{self.values[k] * 100:.0f} points ({format_interval(self.intervals[k])})"
            for k in blamed
        ]
        if len(blamed) == 1:
            return (
                f"Step {blamed[0]} carries the blame: it adds {points[0]} to the chance of failure."
            )
        shares_text = ", ".join(
            f"step {k} adds {p}" for k, p in zip(blamed[:3], points, strict=False)
        )
        if len(blamed) > 3:
            shares_text += ", the others less"
        return f"{len(blamed)} steps share the blame: to the chance of failure, {shares_text}."

    def __repr__(self) -> str:
        return f"<Blame: {self.sentence}>"
