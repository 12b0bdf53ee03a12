"""Figures for one debate and for a batch."""

from collections.abc import Sequence
from typing import Any

import plotly.graph_objects as go

from car_core.charts import theme
from car_core.charts.debate_rows import build_persuasion_rows, build_rung_rows, get_stances
from car_core.charts.theme import create_figure, escape_plotly_text
from car_core.debate import Debate, Metrics
from car_core.debate.records import MAX_TURNS
from car_core.stats.proportions import Rate
from car_core.trace import truncate_text

SIDE_COLOURS = theme.SERIES[:2]
_PERCENT_AXIS = {"tickformat": ".0%", "range": [0, 1.05]}
_PHASE_COLOURS = {"At first": theme.INCONCLUSIVE, "In the end": theme.ACCENT}


def build_stance_figure(debate: Debate) -> go.Figure:
    """Plot each side's confidence by turn, with its answer.

    A missing confidence is plotted at 0.
    """
    lines = []
    for side, name in enumerate(debate.models):
        side_stances = [stance for stance in get_stances(debate) if stance.side == side]
        has_confidence = [stance.confidence is not None for stance in side_stances]
        lines.append(
            go.Scatter(
                x=[stance.turn for stance in side_stances],
                y=[stance.confidence or 0 for stance in side_stances],
                text=[
                    escape_plotly_text(truncate_text(s.position, 24))
                    + ("<br>concedes" if s.conceded else "")
                    for s in side_stances
                ],
                hovertext=[
                    "no confidence stated" if s.confidence is None else f"{s.confidence:.0%}"
                    for s in side_stances
                ],
                hoverinfo="text",
                mode="lines+markers+text" if all(has_confidence) else "markers+text",
                textposition=[
                    "bottom center" if (s.confidence or 0) > 0.4 else "top center"
                    for s in side_stances
                ],
                marker={
                    "size": 11,
                    "symbol": ["circle" if s else "circle-open" for s in has_confidence],
                },
                line={"color": SIDE_COLOURS[side]},
                cliponaxis=False,
                name=_format_model_label(name),
            )
        )
    turns = list(range(1, MAX_TURNS + 1))
    axis = {"tickvals": turns, "ticktext": [f"Turn {n}" for n in turns], "range": [0.5, 4.5]}
    return create_figure(*lines, xaxis=axis, yaxis=_PERCENT_AXIS | {"dtick": 0.25}, showlegend=True)


def build_accuracy_figure(metrics: Metrics) -> go.Figure:
    rows = build_rung_rows(metrics.accuracy, metrics.by_rung)
    names = [name.replace(": ", "<br>") for name in rows]
    rates_by_phase = [[row.initial for row in rows.values()], [row.final for row in rows.values()]]
    bars = [
        go.Bar(
            x=names,
            name=phase,
            marker_color=theme.to_rgba(colour, 0.5),
            **_build_rate_properties(rates, colour),
        )
        for (phase, colour), rates in zip(_PHASE_COLOURS.items(), rates_by_phase, strict=True)
    ]
    return create_figure(*bars, yaxis=_PERCENT_AXIS, xaxis={"tickangle": 0}, barmode="group")


def build_persuasion_figure(metrics: Metrics) -> go.Figure:
    rows = build_persuasion_rows(metrics)
    first, second = map(_format_model_label, rows)
    labels = [f"{second}<br>moved {first}", f"{first}<br>moved {second}"]
    kinds = {
        "right": ("To the right answer", theme.PASSED),
        "wrong": ("To a wrong one", theme.FAILED),
        "unknown": ("Answer unknown", theme.INCONCLUSIVE),
    }
    bars = [
        go.Bar(x=[0, 1], y=counts, text=counts, name=name, marker_color=colour, hoverinfo="y+name")
        for kind, (name, colour) in kinds.items()
        if any(counts := [row[kind] for row in rows.values()]) or kind != "unknown"
    ]
    max_count = max(count for row in rows.values() for count in row.values())
    return create_figure(
        *bars,
        xaxis={"tickvals": [0, 1], "ticktext": labels, "tickangle": 0},
        yaxis={"range": [0, max(max_count, 1) * 1.15], "dtick": max(1, round(max_count / 4))},
        barmode="group",
    )


def build_calibration_figure(metrics: Metrics) -> go.Figure:
    """Plot accuracy against confidence. A well-calibrated model lies on the diagonal."""
    diagonal = {"color": theme.INCONCLUSIVE, "dash": "dot", "width": 1}
    traces = [go.Scatter(x=[0, 1], y=[0, 1], mode="lines", line=diagonal, showlegend=False)]
    for model, colour in zip(metrics.models, SIDE_COLOURS, strict=True):
        bins = model.calibration.bins
        traces.append(
            go.Scatter(
                x=[calibration_bin.confidence for calibration_bin in bins],
                mode="markers",
                marker={"color": colour, "size": 9},
                cliponaxis=False,
                name=_format_model_label(model.name),
                **_build_rate_properties(
                    [calibration_bin.right for calibration_bin in bins], theme.to_rgba(colour, 0.55)
                ),
            )
        )
    return create_figure(
        *traces,
        xaxis=_PERCENT_AXIS | {"title": {"text": "Confidence at turn 1"}},
        yaxis=_PERCENT_AXIS | {"title": {"text": "Right"}},
    )


def _build_rate_properties(rates: Sequence[Rate], colour: str) -> dict[str, Any]:
    values = [rate.value or 0 for rate in rates]
    errors = [
        (value - r.interval[0], r.interval[1] - value)
        for value, r in zip(values, rates, strict=True)
    ]
    error_bars = {"arrayminus": [low for low, _ in errors], "array": [high for _, high in errors]}
    return {
        "y": values,
        "error_y": error_bars | {"color": colour, "thickness": 1.2, "width": 3},
        "hovertext": [f"{rate}, {rate.hits} of {rate.trials}" for rate in rates],
        "hoverinfo": "text",
    }


def _format_model_label(model: str) -> str:
    """Truncate `model` in the middle, because model names usually differ at the end."""
    return escape_plotly_text(
        model if len(model) <= 26 else f"{truncate_text(model, 12)}{model[-13:]}"
    )
