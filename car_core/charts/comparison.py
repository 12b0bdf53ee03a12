"""Comparisons, drivers and tested fixes as HTML fragments and figures. All text is escaped here."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from typing import cast

import plotly.graph_objects as go

from car_core.ablation.results import Drivers
from car_core.charts.outcomes import build_bar_html
from car_core.charts.theme import (
    FAILED,
    INCONCLUSIVE,
    PASSED,
    SERIES,
    create_figure,
    escape_plotly_text,
)
from car_core.comparison import Comparison
from car_core.comparison.pairing import Task
from car_core.comparison.results import format_p_value, format_usage
from car_core.comparison.variants import ConfigurationChange
from car_core.fixes.results import Trial
from car_core.stats.clustered import ClusteredProportion, Difference, compute_known_mean
from car_core.stats.proportions import Rate, format_interval
from car_core.text import format_count
from car_core.trace import truncate_text

_MAX_CHANGED_LINES = 12
_USAGE_TITLES = {"steps": "Steps a run", "tokens": "Tokens a run", "cost": "Cost a run"}


@dataclass(frozen=True)
class TaskRow:
    task: Task
    task_index: int
    """The index into `Comparison.tasks`."""
    finding: str
    difference: float


def build_task_rows(comparison: Comparison, side: int = 1) -> list[TaskRow]:
    """Return one row per task: regressions of `side` from the baseline, then improvements."""
    rows = []
    for task_index, task in enumerate(comparison.tasks):
        first, second = (
            compute_known_mean(task.get_results(0)),
            compute_known_mean(task.get_results(side)),
        )
        if first is None or second is None:
            rows.append(TaskRow(task, task_index, "unpaired", 0))
        elif first == second:
            finding = {0.0: "neither", 1.0: "both"}.get(first, "both, as often")
            rows.append(TaskRow(task, task_index, finding, 0))
        else:
            leader = "A" if first > second else "B"
            finding = f"{leader} more often" if first and second else f"only {leader}"
            rows.append(TaskRow(task, task_index, finding, second - first))
    return sorted(
        rows,
        key=lambda r: (
            not r.difference,
            r.finding == "unpaired",
            r.difference > 0,
            -abs(r.difference),
        ),
    )


def format_results(results: Sequence[bool | None]) -> str:
    """Format `results` as symbols such as "✓✓✕", or as a count if there are more than 8."""
    if len(results) <= 8:
        return "".join({True: "✓", False: "✕", None: "?"}[result] for result in results)
    unknown_count = results.count(None)
    suffix = f", {unknown_count} ?" if unknown_count else ""
    return f"{results.count(True)} of {len(results) - unknown_count}{suffix}"


def build_summary_html(comparison: Comparison) -> str:
    """Return a grid with one column per side. All bars use the same scale."""
    summaries, contrasts = comparison.standings, comparison.contrasts
    rows = [
        ("", [f'<b class="car-label">{escape(s.name)}</b>' for s in summaries]),
        ("Pass rate", [_build_bar_cell(s.pass_rate, "passed") for s in summaries]),
    ]
    if contrasts:
        changes = [_build_text_cell(f"{c.change}, {format_p_value(c.p_value)}") for c in contrasts]
        rows.append(("Difference", [_build_muted_cell("baseline"), *changes]))
    if contrasts and comparison.is_paired:
        solved_cells = [
            _build_text_cell(f"{c.only_b} only here, {c.only_a} only by the baseline")
            for c in contrasts
        ]
        rows.append(("Tasks solved", [_build_muted_cell(""), *solved_cells]))
    if any(name not in ("passed", "failed") for name, _ in summaries[0].labels):
        for name, passes in summaries[0].labels:
            kind, title = ("passed", f"✓ {name}") if passes else ("failed", f"✕ {name}")
            rows.append((title, [_build_bar_cell(s.labels[name, passes], kind) for s in summaries]))
    for name, title in _USAGE_TITLES.items():
        if any(s.usage[name] is not None for s in summaries):
            differences = [None, *(c.usage.get(name) for c in contrasts)]
            cells = zip(summaries, differences, strict=True)
            rows.append(
                (
                    title,
                    [_build_usage_cell(name, s.usage[name], difference) for s, difference in cells],
                )
            )
    counts = (
        f"{s.runs:,} runs of {s.pass_rate.tasks:,} tasks, {s.inconclusive:,} inconclusive"
        for s in summaries
    )
    rows.append(("Sample", list(map(_build_muted_cell, counts))))
    return _build_grid(rows, gap=6)


def _build_usage_cell(name: str, value: float | None, change: Difference | None) -> str:
    if value is None:
        return _build_muted_cell("not recorded")
    cell = format_usage(name, value)
    if change is not None:
        difference, low, high = (
            format_usage(name, n, "+") for n in (change.value or 0, *change.interval)
        )
        cell += " " + _build_muted_cell(f"· difference {difference} ({low} to {high})")
    return f"<span>{cell}</span>"


def build_pass_k_figure(comparison: Comparison) -> go.Figure:
    chart = create_figure(
        showlegend=len(comparison.standings) > 1,
        xaxis={"title": {"text": "k, the number of tries that must all pass"}, "dtick": 1},
        yaxis={"title": {"text": "pass^k"}, "tickformat": ".0%", "range": [-0.03, 1.05]},
    )
    side_count = len(comparison.standings)
    for index, summary in enumerate(comparison.standings):
        proportions = summary.pass_k
        values = [proportion.value or 0 for proportion in proportions.values()]
        intervals = [proportion.interval for proportion in proportions.values()]
        chart.add_scatter(
            x=[k + (index - (side_count - 1) / 2) * 0.04 for k in proportions],
            y=values,
            name=escape_plotly_text(truncate_text(summary.name, 30)),
            mode="lines+markers",
            line={"color": SERIES[index % len(SERIES)]},
            error_y={
                "array": [high - value for value, (_, high) in zip(values, intervals, strict=True)],
                "arrayminus": [
                    value - low for value, (low, _) in zip(values, intervals, strict=True)
                ],
                "thickness": 1,
                "width": 2,
            },
            hovertext=[
                f"pass^{k} = {s.value:.3f} ({format_interval(s.interval)}%)"
                for k, s in proportions.items()
            ],
            hoverinfo="text+name",
        )
    return chart


def build_changes_html(changes: Sequence[ConfigurationChange]) -> str:
    def format_lines(texts: Sequence[str], sign: str, colour: str) -> str:
        visible_lines = [truncate_text(text, 400) for text in texts[:_MAX_CHANGED_LINES]]
        if len(texts) > len(visible_lines):
            visible_lines.append(f"and {len(texts) - len(visible_lines)} more")
        return "".join(
            f'<div class="car-text"><b style="color:{colour}">{sign}</b> {escape(text)}</div>'
            for text in visible_lines
        )

    rows = (
        (
            c.setting,
            [
                f"<div>{format_lines(c.removed, '−', FAILED)}"
                f"{format_lines(c.added, '+', PASSED)}</div>"
            ],
        )
        for c in changes
    )
    return _build_grid(rows)


def build_drivers_html(drivers: Drivers, max_parts: int = 6) -> str:
    """Return bars for up to `max_parts` parts in rank order, with up to 2 protective parts last."""
    protective_parts = [d for d in reversed(drivers.ranked) if d.interval[1] < 0][:2]
    visible_parts = [d for d in drivers.ranked if d not in protective_parts][
        : max_parts - len(protective_parts)
    ] + protective_parts[::-1]
    axis_limit = max([0.1, *(abs(end) for driver in visible_parts for end in driver.interval)])

    def format_bar_style(start: float, end: float) -> str:
        low, high = sorted((start, end))
        return f"left:{(low / axis_limit + 1) / 2:.1%};width:{(high - low) / axis_limit / 2:.1%}"

    cells = []
    for driver in visible_parts:
        colour = (
            FAILED
            if driver in drivers.drivers
            else PASSED
            if driver in protective_parts
            else INCONCLUSIVE
        )
        text = escape(truncate_text(driver.part.text, 70))
        cells.append(
            f'<span class="car-label" title="From {escape(driver.part.source)}">{text}</span>'
            '<span class="car-bar"><span class="car-track">'
            f'<i class="car-fill" style="left:50%;width:1px;background:{INCONCLUSIVE}"></i>'
            '<i class="car-fill" '
            f'style="{format_bar_style(0, driver.value)};background:{colour}"></i>'
            f'<i class="car-whisker" style="{format_bar_style(*driver.interval)}"></i></span>'
            f'<span class="car-figure" style="width:8em">{round(driver.value * 100):+} '
            f"({format_interval(driver.interval)})</span></span>"
        )
    return f'<div class="car-bars" style="grid-template-columns:1fr 1fr">{"".join(cells)}</div>'


def build_trial_html(trial: Trial) -> str:
    """Return pass rates without and with the fix, and the flip counts of fix and control."""
    all_groups = ("failed", trial.on_failed), ("passed", trial.on_passed)
    groups = [(recorded_outcome, group) for recorded_outcome, group in all_groups if group.runs]
    rows = [
        (
            "",
            [
                _build_header_cell(f"{format_count(g.runs, 'run')} that had {recorded_outcome}")
                for recorded_outcome, g in groups
            ],
        ),
        ("Passes without the fix", [build_bar_html(g.control, "inconclusive") for _, g in groups]),
        ("Passes with the fix", [build_bar_html(g.fixed, "passed") for _, g in groups]),
        ("Fix against control", [f"<b>{g.flips}</b>" for _, g in groups]),
        ("Control against control", [_build_muted_cell(str(g.control_flips)) for _, g in groups]),
    ]
    if any(group.control.unknown or group.fixed.unknown for _, group in groups):
        unknown = (f"{g.control.unknown} without, {g.fixed.unknown} with" for _, g in groups)
        rows.append(("No outcome", list(map(_build_muted_cell, unknown))))
    return _build_grid(rows)


def build_trial_runs_html(trial: Trial) -> str:
    rows = [
        (
            "",
            [
                _build_header_cell("Passes without the fix"),
                _build_header_cell("Passes with the fix"),
            ],
        )
    ]
    for run in trial.runs:
        kind = "failed" if run in trial.broken_runs else "passed"
        bars = [
            build_bar_html(run.unchanged_rate, "inconclusive"),
            build_bar_html(run.fixed_rate, kind),
        ]
        rows.append((f"{'✓' if run.had_passed else '✕'} {truncate_text(run.title, 60)}", bars))
    return _build_grid(rows)


def build_candidates_html(trials: Sequence[Trial]) -> str:
    rows = [
        (
            "First round",
            [
                _build_header_cell("On failed runs"),
                _build_header_cell("On passed runs"),
                _build_header_cell("Verdict"),
            ],
        )
    ]
    for trial in trials:
        cells = trial.on_failed.change, trial.on_passed.change, trial.verdict
        rows.append((truncate_text(trial.fix, 60), [_build_text_cell(str(cell)) for cell in cells]))
    return _build_grid(rows)


def _build_grid(rows: Iterable[tuple[str, list[str]]], gap: int = 3) -> str:
    row_list = list(rows)
    cells = (
        f'<span class="car-label">{escape(title)}</span>{"".join(row)}' for title, row in row_list
    )
    style = f"--arms:{len(row_list[0][1]) if row_list else 1};row-gap:{gap}px"
    return f'<div class="car-bars" style="{style}">{"".join(cells)}</div>'


def _build_bar_cell(proportion: ClusteredProportion, kind: str) -> str:
    return build_bar_html(cast(Rate, proportion), kind)


def _build_text_cell(text: str) -> str:
    return f"<span>{escape(text)}</span>"


def _build_muted_cell(text: str) -> str:
    return f'<span class="car-muted">{escape(text)}</span>'


def _build_header_cell(text: str) -> str:
    return f'<span class="car-who">{escape(text)}</span>'
