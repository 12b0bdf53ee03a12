"""The models and observation sources behind a result, and how often it matched the recording."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from car_core.rollout.plan import DIFFERENT, FORCED, IDENTICAL, Rollout
from car_core.stats.proportions import Rate
from car_core.text import format_draw_time
from car_core.trace import Trace

_APPROXIMATE_SOURCE_LABELS = {
    "simulated tool": "simulated tools",
    "simulated user": "a simulated user",
    "scripted user": "a scripted user",
    "recorded user turn": "recorded user turns after a changed reply",
    "tool error": "errors raised by tool code",
    "other runs": "reads from other runs",
    "fixed answer": "fixed tool answers",
}


@dataclass(frozen=True)
class Provenance:
    policy: str = ""
    scripted: bool = False
    stand_in: bool = False
    """The policy is not known to be the model that made the recording."""
    judge: bool = False
    inferred_schemas: bool = False
    rollouts: int = 0
    reused: int = 0
    inconclusive: int = 0
    resting_on: dict[str, int] = field(default_factory=dict)
    """The number of rollouts that used each observation source."""
    problems: dict[str, int] = field(default_factory=dict)
    """Why rollouts were inconclusive, most common first."""
    drawn_at: str | None = field(default=None, compare=False)
    """When the oldest stored rollout was drawn, in ISO 8601. None if that is unknown."""
    departures: tuple[str, ...] = ()
    """The labels of the fidelity check's findings."""
    faithful: bool = True
    """False if one of `departures` could change the answer."""
    dropped_settings: tuple[str, ...] = ()
    """The settings and content that a model refused."""

    @property
    def labels(self) -> list[str]:
        stand_in = " as a stand-in" if self.stand_in else ""
        labels = ["scripted agent" if self.scripted else self.policy + stand_in]
        if not self.faithful:
            labels.append("not faithful")
        labels += self.departures
        if self.dropped_settings:
            labels.append(f"sent without {', '.join(self.dropped_settings)}")
        if self.judge:
            labels.append("LLM judge")
        if self.inferred_schemas:
            labels.append("inferred tool schemas")
        for source, label in _APPROXIMATE_SOURCE_LABELS.items():
            if count := self.resting_on.get(source):
                labels.append(f"{label} in {count} of {self.rollouts}")
        if self.inconclusive:
            labels.append(f"{self.inconclusive} inconclusive")
        if self.reused:
            labels.append(f"{self.reused} stored rollouts reused")
        if self.drawn_at:
            labels.append(format_draw_time(datetime.fromisoformat(self.drawn_at).timestamp()))
        return labels

    @property
    def problem_sentences(self) -> list[str]:
        return [f"{count} inconclusive: {problem}" for problem, count in self.problems.items()]

    def __str__(self) -> str:
        return " · ".join(self.labels)


@dataclass(frozen=True)
class ActionMatch:
    """How often an action sampled from the recorded context matched the recorded action."""

    step: int
    text_only: bool
    """The recorded turn has no tool call, so any turn without one matches."""
    rate: Rate
    identical: int
    """The number of samples that matched exactly, text included."""

    def __str__(self) -> str:
        prefix = f"At step {self.step}, {self.rate} of {self.rate.trials} redraws"
        if self.text_only:
            return f"{prefix} also reply with no call; {self.identical} use the very same words."
        return f"{prefix} make the recorded calls."


def compute_action_matches(trace: Trace, rollouts: Iterable[Rollout]) -> list[ActionMatch]:
    """Return an `ActionMatch` for each step that was sampled from its recorded context.

    `rollouts` must use the unchanged policy and context.
    """
    counts_by_step: dict[int, Counter[str]] = {}
    for rollout in rollouts:
        comparable_matches: Sequence[str] = rollout.matches[
            : rollout.repeats_until - rollout.keep + 1
        ]
        for step, match in enumerate(comparable_matches, rollout.keep):
            if match != FORCED and step < len(trace.steps):
                counts_by_step.setdefault(step, Counter())[match] += 1
    return [
        ActionMatch(
            step,
            not trace.steps[step].calls,
            Rate(counts.total() - counts[DIFFERENT], counts.total()),
            counts[IDENTICAL],
        )
        for step, counts in sorted(counts_by_step.items())
    ]
