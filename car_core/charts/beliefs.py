"""Figures of the belief in each candidate by step, for one run or several on shared axes."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import plotly.graph_objects as go

from car_core.beliefs import Beliefs, Reading, StepValue
from car_core.charts.theme import (
    ACCENT,
    FAILED,
    GRID,
    INCONCLUSIVE,
    PASSED,
    SERIES,
    create_figure,
    escape_plotly_text,
    to_rgba,
)
from car_core.stats.proportions import Interval, format_interval
from car_core.trace import truncate_text

METRIC_TITLES = {
    "entropy_movement": "Entropy movement",
    "surprise": "Surprise",
    "gold_margin_gain": "Gold-margin gain",
}
MAX_LABELLED_STEPS = 16

_NON_GOLD_COLOURS = (FAILED, INCONCLUSIVE, *SERIES[2:4], SERIES[5], SERIES[1], ACCENT, SERIES[4])
_DASHES = ("solid", "dot", "dash", "dashdot")
_BELIEF_AXIS = {"range": [-0.05, 1.05], "tickvals": [0, 0.5, 1], "tickformat": ".0%"}


@dataclass(frozen=True)
class BeliefPoint:
    """One point of a belief line. `x` is `step - 0.5` before the step and `step + 0.5` after it."""

    x: float
    step: int
    belief: float | None
    interval: Interval | None
    state_label: str


def build_belief_series(beliefs: Beliefs) -> dict[str, list[BeliefPoint]]:
    """Return the points of each candidate's line. An unscored state has `belief=None`."""
    states: list[tuple[float, int, str, Reading]] = []
    for step in beliefs.steps:
        if states and states[-1][3].belief == step.before.belief:
            states.pop()
        states.append((step.step - 0.5, step.step, "before", step.before))
        states.append((step.step + 0.5, step.step, "after", step.after))
    return {
        name: [
            BeliefPoint(
                *(x, step, reading.belief[name] if reading.belief else None),
                reading.shares[name].interval if reading.shares else None,
                f"{side} step {step}",
            )
            for x, step, side, reading in states
        ]
        for name in beliefs.question.ids
    }


def assign_candidate_colours(results: Sequence[Beliefs]) -> dict[str, str]:
    """Map candidate ids to colours: PASSED for the gold, FAILED for the strongest other one."""
    weights: Counter[str] = Counter({name: 0 for r in results for name in r.question.ids})
    for result in results:
        weights.update(result.steps[-1].after.belief or {})
    gold_ids = {result.question.gold for result in results}
    has_conflicting_gold = any(
        n in gold_ids and n != r.question.gold for r in results for n in r.question.ids
    )
    if None in gold_ids or has_conflicting_gold:
        return {name: SERIES[index % len(SERIES)] for index, name in enumerate(weights)}
    non_gold_ids = [name for name, _ in weights.most_common() if name not in gold_ids]
    colours = {
        name: _NON_GOLD_COLOURS[index % len(_NON_GOLD_COLOURS)]
        for index, name in enumerate(non_gold_ids)
    }
    return {name: colours.get(name, PASSED) for name in weights}


def build_belief_figure(
    beliefs: Beliefs,
    cause_step: int | None = None,
    selected: int | None = None,
    *,
    metrics: bool = False,
    colours: Mapping[str, str] | None = None,
) -> go.Figure:
    """Plot `beliefs` by step.

    `customdata` is the step index. `metrics` adds the metric subplots.
    """
    lines = _build_line_traces(beliefs, colours or assign_candidate_colours([beliefs]))
    traces = [
        _build_step_columns(beliefs),
        *lines,
        _build_pivot_trace(beliefs, show_labels=metrics),
    ]
    layout: dict[str, Any] = {
        "xaxis": build_step_axis(len(beliefs.steps)),
        "yaxis": dict(_BELIEF_AXIS),
        "shapes": _build_step_shapes(cause_step, selected),
        "annotations": [],
        "barmode": "overlay",
        "legend": {"itemclick": False, "itemdoubleclick": False, "itemwidth": 30},
    }
    if cause_step is not None:
        traces.append(_build_legend_entry("cause", {"color": ACCENT, "dash": "dot", "width": 2}))
    if metrics:
        _add_metrics(beliefs, traces, layout)
    else:
        layout["xaxis"]["title"] = _build_step_axis_title(beliefs)
    return create_figure(*traces, **layout)


def build_belief_comparison_figure(
    runs: Mapping[str, Beliefs], *, overlay: bool = False
) -> go.Figure:
    """Plot `runs` side by side on shared axes or, with `overlay`, in one plot by dash style."""
    colours = assign_candidate_colours(list(runs.values()))
    x_axis = build_step_axis(max(len(beliefs.steps) for beliefs in runs.values()))
    layout: dict[str, Any] = {"yaxis": _BELIEF_AXIS, "xaxis": x_axis, "annotations": []}
    layout["legend"] = {
        "y": 0,
        "yref": "container",
        "yanchor": "bottom",
        "itemclick": False,
        "itemdoubleclick": False,
    }
    traces: list[dict[str, Any]] = []
    for index, (name, beliefs) in enumerate(runs.items()):
        dash, title = _DASHES[index % len(_DASHES)], escape_plotly_text(truncate_text(name, 26))
        run_traces = [
            *_build_line_traces(beliefs, colours, dash if overlay else "solid"),
            _build_pivot_trace(beliefs),
        ]
        if overlay:
            layout["xaxis"] = x_axis | {"title": _build_step_axis_title(beliefs)}
            run_traces.append(_build_legend_entry(title, {"color": INCONCLUSIVE, "dash": dash}))
        else:
            axis_suffix, width = str(index + 1) if index else "", 1 / len(runs)
            domain = [index * width + (0.02 if index else 0.0), (index + 1) * width]
            layout[f"xaxis{axis_suffix}"] = x_axis | {
                "domain": domain,
                "anchor": "y",
                "showgrid": False,
            }
            layout[f"xaxis{axis_suffix}"]["title"] = _build_step_axis_title(beliefs)
            layout["annotations"].append(_build_title_annotation(f"<b>{title}</b>", domain[0], 1))
            run_traces = [trace | {"xaxis": f"x{axis_suffix}"} for trace in run_traces]
        legend_names = {trace.get("name") for trace in traces}
        traces += [
            t | {"showlegend": False} if t.get("name") in legend_names else t for t in run_traces
        ]
    return create_figure(*traces, **layout)


def build_step_axis(step_count: int) -> dict[str, Any]:
    ticks = {"dtick": 1} if step_count <= MAX_LABELLED_STEPS else {}
    return {"range": [-0.6, step_count - 0.4], "zeroline": False, **ticks}


def format_signed(value: float | None) -> str:
    return "n/a" if value is None else f"{value:+.2f}" if round(value, 2) else "0.00"


def format_metric(step: StepValue, name: str) -> str:
    text = format_signed(getattr(step, name))
    return text.removeprefix("+") if name == "surprise" else text


def _build_line_traces(
    beliefs: Beliefs, colours: Mapping[str, str], dash: str = "solid"
) -> list[Any]:
    bands, lines = [], []
    for name, points in build_belief_series(beliefs).items():
        colour, is_gold = colours.get(name, INCONCLUSIVE), name == beliefs.question.gold
        label = escape_plotly_text(truncate_text(name, 24)) + (" ✓" if is_gold else "")
        if interval_points := [(p.x, *p.interval) for p in points if p.interval]:
            xs, lows, highs = zip(*interval_points, strict=True)
            outline = {"x": [*xs, *xs[::-1]], "y": [*lows, *highs[::-1]], "mode": "none"}
            fill = {"fill": "toself", "fillcolor": to_rgba(colour, 0.14)}
            bands.append(
                {"type": "scatter", "hoverinfo": "skip", "showlegend": False, **outline, **fill}
            )
        lines.append(
            {
                "type": "scatter",
                "name": label,
                "x": [point.x for point in points],
                "y": [point.belief for point in points],
                "customdata": [point.step for point in points],
                "mode": "lines+markers" if len(points) < 80 else "lines",
                "line": {"color": colour, "width": 2.5 if is_gold else 2, "dash": dash},
                "marker": {"size": 5},
                "hovertext": [
                    f"{label}: {_format_belief(point)}, {point.state_label}" for point in points
                ],
                "hovertemplate": _build_hover_template(beliefs),
            }
        )
    return bands + lines


def _format_belief(point: BeliefPoint) -> str:
    return f"{point.belief or 0:.0%}" + (
        f" ({format_interval(point.interval)})" if point.interval else ""
    )


def _build_hover_template(beliefs: Beliefs) -> str:
    return f"%{{hovertext}}<br>{escape_plotly_text(beliefs.label)}<extra></extra>"


def _format_step_tooltip(step: StepValue) -> str:
    values = (f"{title}: {format_metric(step, name)}" for name, title in METRIC_TITLES.items())
    lines = list(values) if step.scored else ["Not scored"]
    return "<br>".join(
        [f"<b>Step {step.step}</b> {escape_plotly_text(truncate_text(step.action, 50))}", *lines]
    )


def _build_step_columns(beliefs: Beliefs) -> dict[str, Any]:
    """Return full-height clickable bars, one per step, tinted for damage or repair."""
    steps = beliefs.steps
    tints = [(FAILED if s.damage else PASSED, 0.13 if s.damage or s.repair else 0.0) for s in steps]
    return {
        "type": "bar",
        "x": [step.step for step in steps],
        "y": [1] * len(steps),
        "width": 1,
        "customdata": [step.step for step in steps],
        "marker": {"color": [to_rgba(*tint) for tint in tints], "line": {"width": 0}},
        "hovertext": list(map(_format_step_tooltip, steps)),
        "hovertemplate": _build_hover_template(beliefs),
        "text": [
            "" if s.scored or len(steps) > MAX_LABELLED_STEPS else "not scored" for s in steps
        ],
        "insidetextanchor": "middle",
        "insidetextfont": {"color": INCONCLUSIVE},
        "textposition": "inside",
        "hoverlabel": {"bgcolor": "#3b3f4a", "font": {"color": "white"}},
        "showlegend": False,
    }


def _build_pivot_trace(beliefs: Beliefs, show_labels: bool = False) -> dict[str, Any]:
    """Return markers: a diamond for a pivot, a triangle for other damage, repair or sharp drop."""
    marked_steps = [step for step in beliefs.steps if step.marks]
    heights, symbols, colours = [], [], []
    for step in marked_steps:
        name = step.pivot.after if step.pivot else step.gold or ""
        heights.append(sum((r.belief or {})[name] for r in (step.before, step.after)) / 2)
        symbols.append("diamond" if step.pivot else f"triangle-{'up' if step.repair else 'down'}")
        colours.append(PASSED if step.repair else FAILED if step.damage or step.drop else ACCENT)
    return {
        "type": "scatter",
        "name": "pivot",
        "x": [step.step for step in marked_steps],
        "y": heights,
        "customdata": [step.step for step in marked_steps],
        "mode": "markers+text" if show_labels and len(beliefs.steps) <= 40 else "markers",
        "text": [" " + ", ".join(step.marks) for step in marked_steps],
        "textposition": "middle right",
        "cliponaxis": False,
        "marker": {
            "symbol": symbols,
            "size": 13,
            "color": colours,
            "line": {"color": "white", "width": 1.5},
        },
        "hovertext": [
            f"{_format_step_tooltip(step)}<br>{', '.join(step.marks)}" for step in marked_steps
        ],
        "hovertemplate": _build_hover_template(beliefs),
        "showlegend": False,
    }


def _build_step_shapes(cause_step: int | None, selected: int | None) -> list[dict[str, Any]]:
    full_height = {"yref": "paper", "y0": 0, "y1": 1, "layer": "below"}
    shapes: list[dict[str, Any]] = []
    if selected is not None:
        box = {"type": "rect", "x0": selected - 0.5, "x1": selected + 0.5}
        tint = {"fillcolor": to_rgba(ACCENT, 0.07), "line": {"color": GRID, "width": 1}}
        shapes.append(box | tint | full_height)
    if cause_step is not None:
        line = {"color": ACCENT, "dash": "dot", "width": 2}
        shapes.append(
            {"type": "line", "x0": cause_step, "x1": cause_step, "line": line, **full_height}
        )
    return shapes


def _build_legend_entry(name: str, line: dict[str, Any]) -> dict[str, Any]:
    return {
        "type": "scatter",
        "x": [None],
        "y": [None],
        "mode": "lines",
        "name": name,
        "line": line,
    }


def _build_step_axis_title(beliefs: Beliefs) -> dict[str, Any]:
    return {"text": f"Step · {escape_plotly_text(beliefs.channel)} channel", "font": {"size": 12}}


def _build_title_annotation(text: str, x: float, y: float) -> dict[str, Any]:
    anchor = {"xref": "paper", "yref": "paper", "xanchor": "left", "yanchor": "bottom"}
    return {"text": text, "x": x, "y": y, "showarrow": False, **anchor}


def _add_metrics(beliefs: Beliefs, traces: list[Any], layout: dict[str, Any]) -> None:
    metric_names = [
        name for name in METRIC_TITLES if name != "gold_margin_gain" or beliefs.question.gold
    ]
    height, gap, steps = 0.125, 0.06, beliefs.steps
    layout["yaxis"]["domain"] = [len(metric_names) * (height + gap), 1]
    layout["xaxis"] |= {
        "anchor": f"y{len(metric_names) + 1}",
        "title": {"text": "Step", "font": {"size": 12}},
    }
    for row, name in enumerate(metric_names):
        values: list[float | None] = [getattr(step, name) for step in steps]
        scored_values = [value for value in values if value is not None]
        # A minimum axis range prevents noise from being magnified.
        min_limit = math.log(max(2, len(beliefs.question.ids))) if name == "entropy_movement" else 1
        axis_limit = max([min_limit, *map(abs, scored_values)]) * 1.05
        bottom = (len(metric_names) - 1 - row) * (height + gap)
        layout[f"yaxis{row + 2}"] = {
            "domain": [bottom, bottom + height],
            "range": [0 if name == "surprise" else -axis_limit, axis_limit],
            "tickvals": [0]
            if len(steps) <= MAX_LABELLED_STEPS
            else [0, round(axis_limit / 1.05, 1)],
            "showgrid": False,
        }
        text_positions = [
            "none" if v is None else "inside" if abs(v) > axis_limit * 0.7 else "outside"
            for v in values
        ]
        is_gain = name == "gold_margin_gain"
        title = f"{METRIC_TITLES[name]} · {escape_plotly_text(beliefs.channel)}"
        layout["annotations"].append(_build_title_annotation(title, 0, bottom + height))
        traces.append(
            {
                "type": "bar",
                "yaxis": f"y{row + 2}",
                "x": [step.step for step in steps],
                "y": values,
                "width": 0.45,
                "customdata": [step.step for step in steps],
                "marker": {
                    "color": [FAILED if (v or 0) < 0 else PASSED for v in values]
                    if is_gain
                    else INCONCLUSIVE
                },
                "text": [format_metric(step, name) for step in steps],
                "textposition": text_positions if len(steps) <= MAX_LABELLED_STEPS else "none",
                "textangle": 0,
                "insidetextfont": {"color": "white"},
                "constraintext": "none",
                "cliponaxis": False,
                "hovertext": list(map(_format_step_tooltip, steps)),
                "hovertemplate": _build_hover_template(beliefs),
                "showlegend": False,
            }
        )
