"""Compare one run across channels, to separate the agent's pivots from evaluator artifacts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from car_core.beliefs.aggregate import compute_mean
from car_core.beliefs.channels import (
    CANDIDATE_ONLY,
    DEFAULT_CHANNEL,
    DIRECT,
    LONG_CHANNEL,
    is_control_channel,
    list_audit_channel_names,
)
from car_core.beliefs.question import MAX_CANDIDATES
from car_core.beliefs.values import CHANGE_TOLERANCE, GIVEN, REPLAY, Beliefs, Pivot, StepValue
from car_core.errors import InputError
from car_core.stats.proportions import Rate
from car_core.text import format_count
from car_core.trace import truncate_text

MIN_NOTICEABLE_GAIN = 0.25
"""In log-odds. The server's cache state alone can change a score by about 0.1."""

_CHANNEL_ORDER = {
    name: at for at, name in enumerate([REPLAY, GIVEN, *list_audit_channel_names(MAX_CANDIDATES)])
}


@dataclass(frozen=True)
class ChannelGap:
    """The per-step difference between a channel's gains and the direct channel's gains."""

    channel: str
    steps: int
    mean: float | None
    mean_absolute: float | None
    sign_disagreement: Rate
    """The rate of opposite signs, over the steps where both gains are nonzero."""

    @classmethod
    def from_gains(
        cls, channel: str, direct: Sequence[float | None], other: Sequence[float | None]
    ) -> ChannelGap:
        pairs = [(a, b) for a, b in zip(direct, other, strict=True) if not (a is None or b is None)]
        sign_mismatches = [a * b < 0 for a, b in pairs if min(abs(a), abs(b)) > CHANGE_TOLERANCE]
        gaps = [b - a for a, b in pairs]
        disagreement = Rate(sum(sign_mismatches), len(sign_mismatches))
        return cls(
            channel, len(pairs), compute_mean(gaps), compute_mean(map(abs, gaps)), disagreement
        )


@dataclass(frozen=True)
class PivotCheck:
    """One pivot, checked in each channel that scored its step. Control channels are excluded."""

    pivot: Pivot
    channels: list[str]
    moves: list[str]
    """The channels with the same pivot, or a noticeable log-odds change in the same direction."""
    turns: list[str]
    """The channels with the same pivot."""

    @property
    def holds(self) -> bool:
        return len(self.turns) == len(self.channels)

    @property
    def sentence(self) -> str:
        pivot, count = self.pivot, len(self.channels)
        change_text = {"destructive": "drop", "target-directed": "rise"}.get(
            pivot.kind, f"move to “{truncate_text(pivot.after, 40)}”"
        )
        channels = format_count(count, "channel")
        return f"The {change_text} at step {pivot.step} appears in {len(self.moves)} of {channels}."

    @property
    def verdict(self) -> str:
        if len(self.channels) < 2:
            return "One channel cannot tell the agent's doing from the evaluator's."
        if self.holds:
            return "The pivot holds in every channel."
        return (
            f"It changes the leading answer in {len(self.turns)}, "
            "so the pivot depends on the channel."
        )


@dataclass(frozen=True)
class LayoutGainRange:
    """The mean and range of one step's gain over the letter-to-candidate assignments."""

    step: int
    mean: float
    low: float
    high: float


@dataclass(frozen=True, repr=False)
class ChannelAudit:
    results: list[Beliefs]
    """One result per channel, all for the same run."""

    @classmethod
    def from_results(cls, results: Sequence[Beliefs]) -> ChannelAudit:
        run_count = len({result.run_id for result in results})
        if run_count != 1:
            raise InputError(f"results must come from exactly one run, got {run_count} runs.")
        return cls(
            sorted(
                results, key=lambda r: _CHANNEL_ORDER.get(r.channel, _CHANNEL_ORDER[LONG_CHANNEL])
            )
        )

    def __getitem__(self, channel: str) -> Beliefs:
        return self.by_channel[channel]

    @cached_property
    def by_channel(self) -> dict[str, Beliefs]:
        """Results by channel name.

        For a repeated channel, later keys include the evaluator name.
        """
        by_channel: dict[str, Beliefs] = {}
        for r in self.results:
            by_channel.setdefault(
                f"{r.channel} · {r.evaluator}" if r.channel in by_channel else r.channel, r
            )
        return by_channel

    @property
    def partial(self) -> bool:
        return any(result.partial for result in self.results)

    @cached_property
    def target(self) -> str | None:
        """The candidate whose log-odds are compared: the gold, or else the final leader."""
        first = self.results[0]
        leaders = (step.after.leader for result in self.results for step in result.steps[::-1])
        return first.question.gold or next(filter(None, leaders), None)

    def get_gains(self, result: Beliefs) -> list[float | None]:
        return [step.compute_gain(self.target) for step in result.steps]

    @property
    def gaps(self) -> list[ChannelGap]:
        return compute_channel_gaps([self])

    @cached_property
    def pivots(self) -> list[PivotCheck]:
        """The distinct pivots of all non-control channels, sorted by channel count (descending)."""
        non_control_results = {
            name: r for name, r in self.by_channel.items() if not is_control_channel(name)
        }
        all_pivots = (pivot for result in non_control_results.values() for pivot in result.pivots)
        by_step: dict[int, list[Pivot]] = {}
        for pivot in sorted(all_pivots, key=lambda pivot: pivot.kind != "destructive"):
            distinct_pivots = by_step.setdefault(pivot.step, [])
            if not any(_is_same_pivot(pivot, other) for other in distinct_pivots):
                distinct_pivots.append(pivot)
        checks = [
            _check_pivot(pivot, non_control_results)
            for step_pivots in by_step.values()
            for pivot in step_pivots
        ]
        return sorted(checks, key=lambda c: (-len(c.turns), -len(c.moves), c.pivot.step))

    @property
    def main_pivot(self) -> PivotCheck | None:
        """The first destructive pivot in `pivots`, or else the first pivot of any kind."""
        losses = (check for check in self.pivots if check.pivot.kind == "destructive")
        return next(losses, self.pivots[0] if self.pivots else None)

    @cached_property
    def layouts(self) -> list[LayoutGainRange]:
        def get_unshifted_key(result: Beliefs) -> tuple[str, str]:
            return result.channel.partition("/shift-")[0], result.evaluator

        base = next((get_unshifted_key(r) for r in self.results if "/shift-" in r.channel), None)
        layout_results = [result for result in self.results if get_unshifted_key(result) == base]
        columns = zip(*map(self.get_gains, layout_results), strict=True)
        gains_by_step = ([gain for gain in column if gain is not None] for column in columns)
        return [
            LayoutGainRange(step, sum(gains) / len(gains), min(gains), max(gains))
            for step, gains in enumerate(gains_by_step)
            if len(gains) > 1
        ]

    @property
    def sentence(self) -> str:
        if check := self.main_pivot:
            return check.sentence
        count = sum(r.scored > 0 and not is_control_channel(r.channel) for r in self.results)
        if not count:
            return self.results[0].sentence
        scope_text = "the one channel" if count == 1 else f"any of {count} channels"
        return f"No step is a pivot in {scope_text}."

    @property
    def remarks(self) -> list[str]:
        remarks = list(dict.fromkeys(r.problems[0] for r in self.results if r.problems))[:3]
        for result in self.results:
            control_reading = result.steps[0].before if result.channel == CANDIDATE_ONLY else None
            if control_reading and control_reading.belief and control_reading.leader:
                remarks.append(
                    "Shown no state at all, the evaluator gives "
                    f"“{truncate_text(control_reading.leader, 40)}” "
                    f"{control_reading.belief[control_reading.leader]:.0%}."
                )
        default_result, long_result = (
            self.by_channel.get(DEFAULT_CHANNEL),
            self.by_channel.get(LONG_CHANNEL),
        )
        if (
            default_result
            and long_result
            and default_result.scored
            and default_result.steps == long_result.steps
        ):
            remarks.append(
                f"No rationale reached its cap, so {LONG_CHANNEL} repeats {DEFAULT_CHANNEL}."
            )
        if widest_range := max(self.layouts, key=lambda step: step.high - step.low, default=None):
            remarks.append(
                "Rotating the letters alone moves a gain by up to "
                f"{widest_range.high - widest_range.low:.2f} "
                f"(step {widest_range.step}: {widest_range.low:+.2f} to {widest_range.high:+.2f})."
            )
        return remarks

    def __repr__(self) -> str:
        return f"<ChannelAudit: {self.sentence}>"


def compute_channel_gaps(audits: Sequence[ChannelAudit]) -> list[ChannelGap]:
    """Compare each channel with the direct channel over all steps of `audits`.

    Audits without a direct channel are skipped.
    """
    paired: dict[str, tuple[list[float | None], list[float | None]]] = {}
    for audit in (audit for audit in audits if DIRECT in audit.by_channel):
        for name, result in audit.by_channel.items():
            if name != DIRECT:
                direct, other = paired.setdefault(name, ([], []))
                direct += audit.get_gains(audit[DIRECT])
                other += audit.get_gains(result)
    return [ChannelGap.from_gains(name, *gains) for name, gains in paired.items()]


def _is_same_pivot(first: Pivot, second: Pivot) -> bool:
    """Return True if both pivots have the same new leader, or both are destructive."""
    return first.after == second.after or first.kind == second.kind == "destructive"


def _check_pivot(pivot: Pivot, results: Mapping[str, Beliefs]) -> PivotCheck:
    def has_same_direction(step: StepValue) -> bool:
        if not step.is_beyond_noise:
            return False
        if pivot.kind == "destructive":
            return (step.compute_gain(pivot.before) or 0) <= -MIN_NOTICEABLE_GAIN
        return (step.compute_gain(pivot.after) or 0) >= MIN_NOTICEABLE_GAIN

    def has_same_pivot(step: StepValue) -> bool:
        return step.pivot is not None and _is_same_pivot(step.pivot, pivot)

    steps = [(name, step) for name, r in results.items() if (step := r.steps[pivot.step]).scored]
    return PivotCheck(
        pivot,
        [channel for channel, _ in steps],
        [channel for channel, step in steps if has_same_pivot(step) or has_same_direction(step)],
        [channel for channel, step in steps if has_same_pivot(step)],
    )
