"""Result types: the reading of each state, the metrics of each step, and the beliefs of a run."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

from car_core.beliefs import metrics
from car_core.beliefs.question import Question
from car_core.runtime.budget import UsageTotals
from car_core.stats.proportions import Rate
from car_core.text import format_count, format_draw_time
from car_core.trace import Step, Trace, describe_action, truncate_text

REPLAY, GIVEN = "replay", "given"
CHANGE_TOLERANCE = 1e-9
SHARP_DROP_THRESHOLD = -1.0
"""A gain at this threshold reduces the gold's odds to about a third."""

Flag = Literal["cut", "floored", "weak", "leak", "sampled", "from_beliefs"]
FLAG_DESCRIPTIONS: dict[Flag, str] = {
    "cut": "cut to fit the limit",
    "floored": "a candidate's letter was not among the likeliest tokens, so it got the floor score",
    "weak": "the letters held under 10% of the evaluator's probability",
    "leak": "the rationale speaks of an option letter or of the gold",
    "sampled": "the evaluator refuses temperature 0, so its rationale is a random sample",
    "from_beliefs": "no raw scores were given, so margins use the logarithm of the belief",
}
SHARED_ROLLOUTS_NOTE = (
    "The replay channel rests on the same rollouts as the point of commitment, "
    "so it is no second opinion on it."
)


@dataclass(frozen=True)
class Reading:
    """The evaluation of one state under one channel.

    `belief` is None if unscored, never uniform.
    """

    belief: dict[str, float] | None = None
    scores: dict[str, float] | None = None
    problem: str = ""
    """The reason that the state is unscored. Empty if it has not been evaluated yet."""
    flags: tuple[Flag, ...] = ()
    state: str = ""
    """The state text sent to the evaluator."""
    rationale: str = ""
    coverage: float | None = None
    """The fraction of the candidates that the rationale mentions."""
    shares: dict[str, Rate] = field(default_factory=dict)
    """In the replay channel, how many rollouts ended on each candidate."""

    @property
    def leader(self) -> str | None:
        """The most probable candidate. None on a tie, or if its interval overlaps another's."""
        if not (belief := self.belief):
            return None
        top_candidate = max(belief, key=belief.__getitem__)
        other_names = [name for name in belief if name != top_candidate]
        if self.shares:
            lower_bound = self.shares[top_candidate].interval[0]
            return (
                top_candidate
                if all(self.shares[r].interval[1] < lower_bound for r in other_names)
                else None
            )
        return (
            top_candidate
            if all(belief[top_candidate] - belief[r] > CHANGE_TOLERANCE for r in other_names)
            else None
        )

    def compute_margin(self, name: str | None) -> float | None:
        return metrics.compute_margin(self.scores, name) if self.scores else None

    def is_favoured(self, name: str | None) -> bool | None:
        """Return whether candidate `name` is more probable than all others combined.

        Return None if its margin is undefined or its interval contains 0.5.
        """
        if name is None or (margin := self.compute_margin(name)) is None:
            return None
        if self.shares and self.shares[name].interval[0] <= 0.5 <= self.shares[name].interval[1]:
            return None
        return margin > CHANGE_TOLERANCE


@dataclass(frozen=True)
class Pivot:
    step: int
    before: str
    after: str
    kind: Literal["destructive", "target-directed", "neutral"]
    """destructive: the old leader is the gold. target-directed: the new one is. Else neutral."""


@dataclass(frozen=True)
class StepValue:
    """The metrics of one step. Each is None if a state is unscored; the gain also if `gold` is."""

    step: int
    type: str
    action: str
    before: Reading
    after: Reading
    gold: str | None = None

    @classmethod
    def from_step(cls, step: Step, before: Reading, after: Reading, gold: str | None) -> StepValue:
        step_type = (
            " + ".join(sorted({call.name for call in step.calls})) or step.speaker or "reply"
        )
        return cls(step.index, step_type, describe_action(step.message), before, after, gold)

    @property
    def scored(self) -> bool:
        return bool(self.before.belief and self.after.belief)

    @property
    def entropy_movement(self) -> float | None:
        """Positive where the step made the belief more certain."""
        if not (self.before.belief and self.after.belief):
            return None
        return metrics.compute_entropy(self.before.belief) - metrics.compute_entropy(
            self.after.belief
        )

    @property
    def surprise(self) -> float | None:
        if not (self.before.belief and self.after.belief):
            return None
        return metrics.compute_surprise(self.before.belief, self.after.belief)

    @property
    def gold_margin_gain(self) -> float | None:
        return self.compute_gain(self.gold)

    @property
    def is_beyond_noise(self) -> bool:
        """Whether some candidate's before and after intervals are disjoint.

        Always True outside the replay channel, where there are no intervals.
        """
        before, after = self.before.shares, self.after.shares
        interval_pairs = [
            (before[name].interval, after[name].interval) for name in before if name in after
        ]
        return not interval_pairs or any(
            old[1] < new[0] or new[1] < old[0] for old, new in interval_pairs
        )

    @property
    def drop(self) -> bool:
        """Whether the gold's odds fall sharply, regardless of whether it was the leader."""
        return (self.gold_margin_gain or 0) <= SHARP_DROP_THRESHOLD and self.is_beyond_noise

    @property
    def damage(self) -> bool:
        return (
            self.before.is_favoured(self.gold) is True
            and self.after.is_favoured(self.gold) is False
        )

    @property
    def repair(self) -> bool:
        return (
            self.before.is_favoured(self.gold) is False
            and self.after.is_favoured(self.gold) is True
        )

    @property
    def pivot(self) -> Pivot | None:
        old, new = self.before.leader, self.after.leader
        if old is None or new is None or old == new:
            return None
        if self.gold not in (old, new):
            return Pivot(self.step, old, new, "neutral")
        return Pivot(self.step, old, new, "destructive" if old == self.gold else "target-directed")

    @property
    def marks(self) -> list[str]:
        conditions = {"pivot": bool(self.pivot), "damage": self.damage, "repair": self.repair}
        marks = [name for name, applies in conditions.items() if applies]
        if not marks and self.drop:
            marks.append("drop")
        return marks

    @property
    def flags(self) -> list[Flag]:
        return list(dict.fromkeys([*self.before.flags, *self.after.flags]))

    def compute_gain(self, name: str | None) -> float | None:
        before, after = self.before.compute_margin(name), self.after.compute_margin(name)
        return None if before is None or after is None else after - before


@dataclass(frozen=True, repr=False)
class Beliefs:
    """The step values of one run under one channel."""

    run_id: str
    title: str
    question: Question
    channel: str
    evaluator: str
    """The model that scored the states; for the replay channel, the replayed agent."""
    steps: list[StepValue]
    asked: str = ""
    """The `Question.key` of the question. Empty if replay derived the candidates from outcomes."""
    spend: UsageTotals = field(default_factory=UsageTotals)
    partial: bool = False
    notes: list[str] = field(default_factory=list)
    basis: str = ""
    """For the replay channel, the rollout count and provenance caveats."""
    drawn_at: float | None = field(default=None, compare=False)
    """When the oldest stored reply was sampled, in Unix time. None if that is unknown."""

    @classmethod
    def from_readings(
        cls,
        trace: Trace,
        question: Question,
        channel: str,
        evaluator: str,
        readings: list[tuple[Reading, Reading]],
    ) -> Beliefs:
        steps = [
            StepValue.from_step(step, before, after, question.gold)
            for step, (before, after) in zip(trace.steps, readings, strict=True)
        ]
        return cls(trace.id, trace.title, question, channel, evaluator, steps, question.key)

    @property
    def label(self) -> str:
        """The channel and evaluator, for display next to every metric."""
        return f"{self.channel} channel" + (f" · {self.evaluator}" if self.evaluator else "")

    @property
    def source(self) -> str:
        """`label`, what the values rest on, and when they were sampled."""
        return " · ".join(filter(None, [self.label, self.basis, format_draw_time(self.drawn_at)]))

    @property
    def scored(self) -> int:
        return sum(step.scored for step in self.steps)

    @property
    def pivots(self) -> list[Pivot]:
        return [pivot for step in self.steps if (pivot := step.pivot)]

    @property
    def main_pivot(self) -> Pivot | None:
        """The last pivot that involves the gold, or else the last pivot of any kind."""
        pivots = self.pivots
        return next(reversed([p for p in pivots if p.kind != "neutral"] or pivots), None)

    @property
    def sentence(self) -> str:
        if not any(step.before.belief or step.after.belief for step in self.steps):
            return "No state is scored yet." if self.partial else "No state could be scored."
        if (pivot := self.main_pivot) is None:
            return self._describe_largest_change() or self._describe_without_pivot()
        old, new = _quote_name(pivot.before), _quote_name(pivot.after)
        change_text = {
            "destructive": f"away from the right answer, {old}, to {new}",
            "target-directed": f"from {old} to the right answer, {new}",
            "neutral": f"from {old} to {new}",
        }[pivot.kind]
        other_count = len(self.pivots) - 1
        suffix = f" It has {format_count(other_count, 'other pivot')}." if other_count else ""
        return f"At step {pivot.step} the run turned {change_text}.{suffix}"

    @property
    def problems(self) -> list[str]:
        """The three most common reasons for unscored states, with step counts."""
        causes = Counter(
            problem for s in self.steps for problem in {s.before.problem, s.after.problem} - {""}
        )
        return [
            f"{_format_step_count(n)} unscored: {problem}" for problem, n in causes.most_common(3)
        ]

    @property
    def remarks(self) -> list[str]:
        """Caveats to display with `sentence`."""
        flag_counts = Counter(flag for step in self.steps for flag in step.flags)
        remarks = self.problems + [
            f"In {_format_step_count(n)}: {FLAG_DESCRIPTIONS[f]}." for f, n in flag_counts.items()
        ]
        if flag_counts["floored"] * 2 > self.scored:
            remarks.append("Floor scores dominate, so do not read much into the size of a gain.")
        if not self.pivots and self._describe_largest_change():
            remarks.append("No step is marked as a pivot: at none does a clear lead change hands.")
        if self.partial:
            remarks.append(f"Partial result: {self.scored} of {len(self.steps)} steps are scored.")
        return remarks + self.notes

    def _describe_largest_change(self) -> str | None:
        changes = [step for step in self.steps if step.drop] or [s for s in self.steps if s.repair]
        step = max(changes, key=lambda step: abs(step.gold_margin_gain or 0), default=None)
        if not (step and step.gold and step.before.belief and step.after.belief):
            return None
        return (
            f"At step {step.step} the right answer, {_quote_name(step.gold)}, "
            f"{'fell' if step.drop else 'rose'} from {step.before.belief[step.gold]:.0%} to "
            f"{step.after.belief[step.gold]:.0%}, "
            f"its sharpest {'drop' if step.drop else 'recovery'}."
        )

    def _describe_without_pivot(self) -> str:
        readings = [reading for step in self.steps for reading in (step.before, step.after)]
        leaders = [
            (index, leader) for index, reading in enumerate(readings) if (leader := reading.leader)
        ]
        if not leaders:
            return "No answer clearly leads at any step."
        if leader_changes := [(old, new) for old, new in pairwise(leaders) if old[1] != new[1]]:
            (start, old), (end, new) = leader_changes[-1]
            first, last = (start + 1) // 2, (end - 1) // 2
            range_text = f"between steps {min(first, last)} and {max(first, last)}"
            return (
                f"The lead passes from {_quote_name(old)} to {_quote_name(new)} "
                f"{f'around step {first}' if first == last else range_text}; "
                "no step is a clear pivot."
            )
        index, leader = leaders[0]
        name = _quote_name(leader)
        if self.question.gold is not None:
            name = f"The {'right' if leader == self.question.gold else 'wrong'} answer, {name},"
        if len(leaders) == len(readings):
            return f"{name} leads from start to finish."
        start_text = f"after step {(index - 1) // 2}" if index else "at the start"
        return f"{name} first leads clearly {start_text}, and no other ever does."

    def __repr__(self) -> str:
        return f"<Beliefs ({self.label}): {self.sentence}>"


def _quote_name(name: str) -> str:
    return f"“{truncate_text(name, 40)}”"


def _format_step_count(count: int) -> str:
    return format_count(count, "step")
