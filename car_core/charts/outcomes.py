"""Outcome bars for an experiment and its control."""

from dataclasses import dataclass
from html import escape
from typing import Protocol

from car_core.rollout import Experiment
from car_core.stats.proportions import Interval, Rate


@dataclass(frozen=True)
class OutcomeRow:
    label: str
    passes: bool
    changed: Rate
    control: Rate | None


def build_outcome_rows(experiment: Experiment) -> list[OutcomeRow]:
    """Return one row per label, failures first, in an order that is independent of the counts."""
    arm, control = experiment.arm, experiment.control
    intervention_rates, control_rates = arm.labels, control.labels if control else {}
    labels = {*intervention_rates, *control_rates}
    for passes, name in ((False, "failed"), (True, "passed")):
        if all(label[1] != passes for label in labels):
            labels.add((name, passes))
    return [
        OutcomeRow(
            *label,
            intervention_rates.get(label, arm.compute_rate(0)),
            control_rates.get(label, control.compute_rate(0)) if control else None,
        )
        for label in sorted(labels, key=lambda label: label[::-1])
    ]


def build_outcome_bars_html(experiment: Experiment) -> str:
    arms = [("With the change", experiment.arm), ("Unchanged", experiment.control)]
    cells = ["<span></span>"] + [
        f'<span class="car-who">{name} · {arm.failure.trials} runs</span>'
        for name, arm in arms
        if arm
    ]
    for row in build_outcome_rows(experiment):
        mark = "✓" if row.passes else "✕"
        cells.append(f'<span class="car-label">{mark} {escape(row.label)}</span>')
        kind = "passed" if row.passes else "failed"
        cells += [build_bar_html(rate, kind) for rate in (row.changed, row.control) if rate]
    inconclusive_counts = [
        sum(r.status == "inconclusive" for r in arm.rollouts) for _, arm in arms if arm
    ]
    if any(inconclusive_counts):
        cells.append('<span class="car-label">? inconclusive</span>')
        cells += [f'<span class="car-muted">{count} runs</span>' for count in inconclusive_counts]
    return f'<div class="car-bars" style="--arms:{len(inconclusive_counts)}">{"".join(cells)}</div>'


class ProportionLike(Protocol):
    @property
    def value(self) -> float | None: ...

    @property
    def interval(self) -> Interval: ...


def build_bar_html(rate: ProportionLike, kind: str) -> str:
    """Return a bar for `rate` with its interval. `kind` is "passed", "failed" or "inconclusive"."""
    low, high = rate.interval
    return (
        f'<span class="car-bar"><span class="car-track">'
        f'<i class="car-fill car-{kind}" style="width:{rate.value or 0:.1%}"></i>'
        f'<i class="car-whisker" style="left:{low:.1%};width:{high - low:.1%}"></i>'
        f'</span><span class="car-figure">{rate}</span></span>'
    )
