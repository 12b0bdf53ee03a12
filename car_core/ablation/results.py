"""Result types of context ablation (`why_here`), and their summary sentences."""

from dataclasses import dataclass, field
from typing import Literal

from car_core.ablation.parts import Part
from car_core.rollout import Provenance
from car_core.runtime.budget import UsageTotals
from car_core.stats.exact import compute_fisher_p_value
from car_core.stats.proportions import CONFIDENCE_LEVEL, Interval, Rate, format_interval
from car_core.trace import truncate_text

Measure = Literal["failure", "action"]

CHECK_ROLLOUTS = 20
MAX_CHECKED_PARTS = 3
MIN_DRIVER_VALUE = 0.03
INTERVAL_SCALE = 4 / 3
"""Widens a 95% interval to about 99%, to correct for testing several parts."""


def is_significant_reduction(rate_with_part: Rate, rate_without_part: Rate) -> bool:
    """Return True if removal significantly lowers the bad-outcome rate, corrected for checking
    several parts.
    """
    counts = (
        rate_with_part.hits,
        rate_with_part.trials + rate_with_part.unknown,
        rate_without_part.hits + rate_without_part.unknown,
        rate_without_part.trials + rate_without_part.unknown,
    )
    return compute_fisher_p_value(*counts) < (1 - CONFIDENCE_LEVEL) / MAX_CHECKED_PARTS


@dataclass(frozen=True)
class Driver:
    part: Part
    value: float
    """The part's contribution to the probability of the bad decision.

    Negative if it prevents it.
    """
    interval: Interval

    @property
    def is_clear(self) -> bool:
        return (
            self.value > INTERVAL_SCALE * (self.value - self.interval[0])
            and self.value >= MIN_DRIVER_VALUE
        )


@dataclass(frozen=True, repr=False)
class Drivers:
    step: int
    measure: Measure
    ranked: tuple[Driver, ...]
    """All parts by descending value, except that the part checked by removal alone is first."""
    with_all: Rate = field(default_factory=Rate)
    """The bad-outcome rate when the step is resampled with the full context."""
    without_top: Rate = field(default_factory=Rate)
    """The bad-outcome rate with only the top part removed, on rollouts not used for ranking."""
    rollouts: int = 0
    spend: UsageTotals = field(default_factory=UsageTotals)
    provenance: Provenance = field(default_factory=Provenance)
    partial: bool = False
    calls_needed: int = 0
    by_sentence: bool = False

    @property
    def reproduced(self) -> bool:
        return self.with_all.hits > 0 or self.with_all.trials < CHECK_ROLLOUTS // 2

    @property
    def is_confirmed(self) -> bool:
        """True if removing only the top part significantly lowers the bad-outcome rate."""
        return is_significant_reduction(self.with_all, self.without_top)

    @property
    def drivers(self) -> list[Driver]:
        return [d for n, d in enumerate(self.ranked) if d.is_clear or (not n and self.is_confirmed)]

    @property
    def headline(self) -> str:
        if not self.reproduced:
            return f"This model does not go wrong when step {self.step} is redrawn."
        if not self.drivers:
            return "No part of the context stands out" + (" yet." if self.partial else ".")
        top = self.drivers[0].part
        return (
            f"Step {self.step} is driven by this, from {top.source}: "
            f"“{truncate_text(top.text, 110)}”"
        )

    @property
    def detail(self) -> str:
        if not self.reproduced:
            return "Removing text would say nothing about the recording. Try its own model."
        if not self.drivers:
            return "" if self.partial else "The cause may be the model, or something it never saw."
        top, sentences = self.drivers[0], []
        event_text = "the run fails" if self.measure == "failure" else "the agent repeats its call"
        if self.without_top.trials and top is self.ranked[0]:
            sentences.append(
                f"With it {event_text} {self.with_all} of the time; without, {self.without_top}."
            )
        share = f"{top.value * 100:.0f} points ({format_interval(top.interval)})"
        unclear_text = "That test ranks it first: its Shapley share is not clear yet."
        sentences.append(f"Its Shapley share is {share}." if top.is_clear else unclear_text)
        if other_count := len(self.drivers) - 1:
            sentences.append(
                f"{other_count} more part{'s add' if other_count > 1 else ' adds'} to it."
            )
        return " ".join(sentences)

    @property
    def sentence(self) -> str:
        return f"{self.headline} {self.detail}".strip()

    @property
    def notes(self) -> list[str]:
        partial_note = (
            f"Partial result: sharper intervals take about {self.calls_needed:,} more calls."
        )
        is_unfinished = self.partial and self.calls_needed
        return self.provenance.problem_sentences + ([partial_note] if is_unfinished else [])

    @property
    def marks(self) -> dict[int, list[tuple[int, int, float]]]:
        """The (start, end, strength) ranges to highlight, by message index."""
        ranges_by_message: dict[int, list[tuple[int, int, float]]] = {}
        max_value = max(driver.value for driver in self.ranked)
        for driver in self.drivers:
            strength = driver.value / max_value if driver.is_clear else 1.0
            for position, start, end in driver.part.spans:
                ranges_by_message.setdefault(position, []).append((start, end, strength))
        return ranges_by_message

    def __repr__(self) -> str:
        return f"<Drivers: {self.sentence}>"
