"""Charts of evidence failures across runs, and of the effects of evidence experiments."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape

import plotly.graph_objects as go

from car_core.charts import theme
from car_core.charts.outcomes import build_bar_html
from car_core.evidence import CONDITIONS, FAILURE_DESCRIPTIONS, Study, Summary
from car_core.stats.paired import PairedComparison
from car_core.stats.proportions import Rate


@dataclass(frozen=True)
class BreakRow:
    side: str
    kind: str
    meaning: str
    rate: Rate


def build_break_rows(summaries: Mapping[str, Summary]) -> list[BreakRow]:
    """Return one row per side and break kind.

    Kinds that need a case are omitted if none has one.
    """
    has_cases = any(audit.score for summary in summaries.values() for audit in summary.audits)
    return [
        BreakRow(side, kind, FAILURE_DESCRIPTIONS[kind], rate)
        for side, summary in summaries.items()
        for kind, rate in summary.breaks.items()
        if has_cases or kind.startswith("acted")
    ]


def build_break_figure(rows: Sequence[BreakRow]) -> go.Figure:
    sides = list(dict.fromkeys(row.side for row in rows))
    bars = []
    for side in sides:
        side_rows = [row for row in rows if row.side == side]
        proportions = [row.rate.value or 0 for row in side_rows]
        bars.append(
            go.Bar(
                name=theme.escape_plotly_text(side),
                x=[row.kind for row in side_rows],
                y=proportions,
                error_y=_build_error_bars(proportions, [row.rate.interval for row in side_rows]),
                hovertext=[f"{row.rate} {row.meaning}" for row in side_rows],
                hoverinfo="text+name",
            )
        )
    axis = {"tickformat": ".0%", "title": {"text": "Share of runs"}, "rangemode": "tozero"}
    return theme.create_figure(*bars, yaxis=axis, showlegend=len(sides) > 1)


def build_break_bars_html(summary: Summary) -> str:
    rows = [
        ("✓ no problem found", "", summary.supported_rate, "passed"),
        *((f"✕ {r.kind}", r.meaning, r.rate, "failed") for r in build_break_rows({"": summary})),
    ]
    cells = (
        f'<span class="car-label" title="{meaning}">{label}</span>{build_bar_html(rate, kind)}'
        for label, meaning, rate, kind in rows
    )
    return f'<div class="car-bars" style="--arms:1">{"".join(cells)}</div>'


def build_metrics_html(summary: Summary) -> str:
    rows = (
        f"<tr><th>{escape(metric.name)}</th><td>{escape(metric.description)}</td>"
        f'<td class="ev-number">{metric.rate}</td><td class="ev-number">{metric.counts}</td></tr>'
        for metric in summary.metrics.values()
    )
    return f'<table class="ev-table">{"".join(rows)}</table>'


@dataclass(frozen=True)
class EffectRow:
    label: str
    description: str
    paired: PairedComparison


def build_effect_rows(study: Study) -> list[EffectRow]:
    return [
        EffectRow(f"{name} against {effect.baseline}", CONDITIONS[name].description, effect.paired)
        for name, effect in study.effects.items()
    ]


def build_effect_figure(rows: Sequence[EffectRow]) -> go.Figure:
    visible_rows = [row for row in rows if row.paired.difference is not None]
    points = [100 * (row.paired.difference or 0) for row in visible_rows]
    intervals = [
        (100 * row.paired.interval[0], 100 * row.paired.interval[1]) for row in visible_rows
    ]
    colours = [
        theme.ACCENT if row.paired.significant else theme.INCONCLUSIVE for row in visible_rows
    ]
    marker_trace = go.Scatter(
        x=points,
        y=[row.label for row in visible_rows],
        mode="markers",
        marker={"size": 11, "color": colours},
        error_x=_build_error_bars(points, intervals),
        hovertext=[f"{row.description}: {row.paired}" for row in visible_rows],
        hoverinfo="text",
    )
    return theme.create_figure(
        marker_trace,
        xaxis={
            "title": {"text": "Change in how often the agent acts, in points"},
            "range": [-103, 103],
            "zerolinecolor": theme.INCONCLUSIVE,
        },
        yaxis={"range": [len(rows) - 0.5, -0.5]},
    )


def _build_error_bars(
    values: Sequence[float], intervals: Sequence[tuple[float, float]]
) -> dict[str, object]:
    pairs = list(zip(values, intervals, strict=True))
    return {
        "array": [high - value for value, (_, high) in pairs],
        "arrayminus": [value - low for value, (low, _) in pairs],
        "color": theme.INCONCLUSIVE,
        "thickness": 1.2,
    }
