"""Rescue curve and Shapley bar figures. A mapping of names to results overlays several."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import plotly.graph_objects as go

from car_core.attribution.results import Blame, Commitment
from car_core.attribution.verdict import Cause, Verdict, as_cause
from car_core.charts.theme import (
    ACCENT,
    FAILED,
    INCONCLUSIVE,
    PASSED,
    SERIES,
    create_figure,
    escape_plotly_text,
    to_rgba,
)
from car_core.stats.proportions import format_interval

_DENSE_STEP_COUNT = 30
_MAX_MARKED_CANDIDATES = 5
_LABEL_WIDTH_SHARE = 0.25
"""The width of a marker's label, as a share of the step axis."""
_LABEL_FONT = {"size": 11, "color": INCONCLUSIVE}


@dataclass(frozen=True)
class StepRow:
    step: int
    value: float | None
    """None if the step has no measurement."""
    low: float
    high: float
    detail: str


def build_rescue_rows(verdict: Verdict) -> list[StepRow]:
    rows = []
    for step, rate in enumerate(verdict.rescue):
        if rate is None or rate.value is None:
            rows.append(StepRow(step, None, 0, 1, "not probed" if rate is None else "no outcome"))
        else:
            detail = f"rescues {rate}, {rate.hits} of {rate.trials}"
            rows.append(StepRow(step, rate.value, *rate.interval, detail))
    return rows


def build_blame_rows(blame: Blame) -> list[StepRow]:
    rows = []
    for step, (value, (low, high)) in enumerate(zip(blame.values, blame.intervals, strict=True)):
        if step in blame.mechanical:
            rows.append(StepRow(step, None, 0, 0, "mechanical"))
        elif high - low >= 2:
            rows.append(StepRow(step, None, low, high, "not measured yet"))
        else:
            detail = f"adds {round(value * 100)} points ({format_interval((low, high))})"
            rows.append(StepRow(step, value, low, high, detail))
    return rows


def build_rescue_figure(results: Cause | Verdict | Mapping[str, Cause | Verdict]) -> go.Figure:
    """Plot the rescue rate by step, with the decisive step and the point of commitment marked.

    `customdata` is the step index.
    """
    named_results: dict[str, Cause | Verdict] = _as_named_results(results)
    causes = {name: as_cause(result) for name, result in named_results.items()}
    step_count = max((len(cause.verdict.rescue) for cause in causes.values()), default=1)
    is_single = len(causes) == 1
    chart = _create_step_figure(step_count, len(causes) > 1, "Rescued", range=[-0.14, 1.07])
    for (name, cause), colour in zip(
        causes.items(), _iterate_colours(causes, PASSED), strict=False
    ):
        verdict = cause.verdict
        rows = build_rescue_rows(verdict)
        chart.add_trace(_build_interval_band(_build_band_rows(verdict), colour, name))
        chart.add_traces(_build_curve_traces(verdict, rows, colour, name))
        _add_markers(chart, cause, ACCENT if is_single else colour, is_single)
        if is_single:
            unprobed_rows = [row for row in rows if row.value is None]
            symbol = "·" if step_count > _DENSE_STEP_COUNT else "?"
            chart.add_trace(_build_placeholder_trace(unprobed_rows, -0.08, symbol))
        if is_single and isinstance(verdict, Commitment):
            _add_threshold_line(chart, verdict.threshold + (verdict.baseline.value or 0))
    return chart


def _build_band_rows(verdict: Verdict) -> list[StepRow]:
    """Return the posterior band of a decisive-step search, else the probed steps' intervals."""
    rows = build_rescue_rows(verdict)
    if isinstance(verdict, Commitment) or not (verdict.bands and verdict.rollouts):
        return rows
    return [
        replace(row, value=value, low=low, high=high)
        for row, value, (low, high) in zip(rows, verdict.fitted, verdict.bands, strict=False)
    ]


def _add_threshold_line(chart: go.Figure, level: float) -> None:
    line = {"color": INCONCLUSIVE, "width": 1, "dash": "dot"}
    chart.add_shape(type="line", xref="paper", x0=0, x1=1, y0=level, y1=level, line=line)
    chart.add_annotation(
        xref="paper",
        x=0,
        y=level,
        text="threshold",
        font=_LABEL_FONT,
        showarrow=False,
        xanchor="left",
        yanchor="bottom",
    )


def build_blame_figure(results: Blame | Mapping[str, Blame]) -> go.Figure:
    """Plot Shapley values by step. `customdata` is the step index. ⚙ marks a mechanical step."""
    results_by_name = _as_named_results(results)
    step_count = max((len(blame.values) for blame in results_by_name.values()), default=1)
    is_time_ordered = any(blame.is_time_ordered for blame in results_by_name.values())
    title = "Blame, in time order" if is_time_ordered else "Blame"
    chart, y_bounds = _create_step_figure(step_count, len(results_by_name) > 1, title), [0.0, 0.3]
    width, colours = 0.8 / max(len(results_by_name), 1), _iterate_colours(results_by_name, FAILED)
    for index, (name, blame) in enumerate(results_by_name.items()):
        rows, screened_out_steps = build_blame_rows(blame), set(blame.screened_out)
        bars = [row for row in rows if row.value is not None and row.step not in screened_out_steps]
        chart.add_trace(_build_bar_trace(bars, next(colours), name, width, index * width - 0.4))
        if len(results_by_name) == 1:
            # Screened-out steps share one band, because their error bars would obscure the bars.
            screened_out_rows = [
                row if row.step in screened_out_steps else replace(row, value=None) for row in rows
            ]
            marker_style = {"mode": "markers", "marker": {"color": INCONCLUSIVE, "size": 3}}
            mechanical_trace = _build_placeholder_trace(
                [rows[step] for step in blame.mechanical], 0.03, "⚙"
            )
            chart.add_traces(
                [mechanical_trace, _build_interval_band(screened_out_rows, INCONCLUSIVE, name)]
            )
            chart.add_scatter(**_build_point_properties(screened_out_rows, name), **marker_style)
            bars += [row for row in screened_out_rows if row.value is not None]
        y_bounds += [end for row in bars for end in (row.low, row.high)]
    return chart.update_yaxes(range=[min(y_bounds) - 0.04, max(y_bounds) + 0.04])


def _build_bar_trace(
    rows: list[StepRow], colour: str, name: str, width: float, offset: float
) -> go.Bar:
    return go.Bar(
        **_build_point_properties(rows, name),
        marker={"color": colour, "opacity": [1 if row.low > 0 else 0.45 for row in rows]},
        width=width,
        offset=offset,
        error_y={
            "array": [row.high - (row.value or 0) for row in rows],
            "arrayminus": [(row.value or 0) - row.low for row in rows],
            "color": INCONCLUSIVE,
            "thickness": 1.2,
            "width": 3,
        },
    )


def _as_named_results[T](results: T | Mapping[str, T]) -> dict[str, T]:
    return dict(results) if isinstance(results, Mapping) else {"": results}


def _iterate_colours(
    results_by_name: Mapping[str, object], single_colour: str
) -> itertools.cycle[str]:
    return itertools.cycle(SERIES if len(results_by_name) > 1 else [single_colour])


def _create_step_figure(step_count: int, has_legend: bool, title: str, **y_axis: Any) -> go.Figure:
    ticks = (
        {"dtick": 1} if step_count <= 20 else {"tick0": 0, "dtick": 5 * math.ceil(step_count / 60)}
    )
    return create_figure(
        showlegend=has_legend,
        xaxis={
            "title": {"text": "Step"},
            "range": [-0.5, step_count - 0.5],
            "zeroline": False,
            **ticks,
        },
        yaxis={"title": {"text": title}, "tickformat": ".0%", **y_axis},
    )


def _build_point_properties(rows: list[StepRow], name: str) -> dict[str, Any]:
    name_prefix = f"{escape_plotly_text(name)}: " if name else ""
    return {
        "x": [row.step for row in rows],
        "y": [row.value for row in rows],
        "customdata": [row.step for row in rows],
        "hovertext": [f"{name_prefix}Step {row.step} · {row.detail}" for row in rows],
        "hoverinfo": "text",
        "name": escape_plotly_text(name),
        "legendgroup": name,
    }


def _build_interval_band(rows: list[StepRow], colour: str, name: str) -> go.Scatter:
    outline: list[tuple[float | None, float | None]] = []
    for is_probed, group in itertools.groupby(rows, lambda row: row.value is not None):
        if is_probed:
            group_rows = list(group)
            upper = [(row.step + offset, row.high) for row in group_rows for offset in (-0.5, 0.5)]
            lower = [(row.step + offset, row.low) for row in group_rows for offset in (-0.5, 0.5)]
            outline += [*upper, *reversed(lower), upper[0], (None, None)]
    return go.Scatter(
        x=[x for x, _ in outline],
        y=[y for _, y in outline],
        mode="none",
        fill="toself",
        fillcolor=to_rgba(colour, 0.14),
        hoverinfo="skip",
        showlegend=False,
        legendgroup=name,
    )


def _build_curve_traces(
    verdict: Verdict, rows: list[StepRow], colour: str, name: str
) -> list[go.Scatter]:
    """Return the fit and point traces. Marker size increases with the rollout count.

    If any step has fewer than 10 rollouts, a dotted fit replaces the line between the points.
    """
    trials = [rate.trials if rate else 0 for rate in verdict.rescue]
    is_dense = min(trials, default=0) >= 10
    marker = {"size": [min(3 + count**0.5, 8) for count in trials], "color": colour}
    points = go.Scatter(
        **_build_point_properties(rows, name),
        mode="lines+markers" if is_dense else "markers",
        line={"color": colour},
        marker=marker | {"opacity": 1, "line": {"width": 0}},
    )
    probed_steps = [step for step, count in enumerate(trials[: len(verdict.fitted)]) if count]
    if probed_steps and not isinstance(verdict, Commitment):
        probed_steps = [0, len(trials) - 1]  # the credible band spans every step
    fitted_steps = (
        list(range(probed_steps[0], probed_steps[-1] + 1)) if probed_steps and not is_dense else []
    )
    fit = go.Scatter(
        x=fitted_steps,
        y=[verdict.fitted[step] for step in fitted_steps],
        mode="lines",
        line={"color": colour, "width": 1.5, "dash": "dot"},
        hoverinfo="skip",
        showlegend=False,
        legendgroup=name,
    )
    return [fit, points]


def _build_placeholder_trace(rows: list[StepRow], height: float, symbol: str) -> go.Scatter:
    points = _build_point_properties(rows, "") | {"y": [height] * len(rows)}
    font = {"size": 13, "color": INCONCLUSIVE}
    return go.Scatter(**points, mode="text", text=symbol, textfont=font, showlegend=False)


def _get_marker_labels(cause: Cause) -> dict[int, str]:
    verdict, labels = cause.verdict, {}
    if verdict.status == "unsettled" and len(verdict.candidates) <= _MAX_MARKED_CANDIDATES:
        labels = dict.fromkeys(verdict.candidates, "◇")
    if isinstance(verdict, Commitment):
        labels |= {verdict.mostly_lost_at: "▽ mostly lost", cause.step: "◆ commitment"}
    else:
        is_same_step = cause.step == cause.commitment_step
        labels[cause.commitment_step] = "▽ commitment"
        labels[cause.step] = "◆ decisive, commitment" if is_same_step else "◆ decisive"
    return {step: text for step, text in labels.items() if step is not None}


def _add_markers(chart: go.Figure, cause: Cause, colour: str, is_single_result: bool) -> None:
    labels, step_count = _get_marker_labels(cause), len(cause.verdict.rescue)
    if is_single_result and (step_range := cause.commitment_range):
        fill = {"fillcolor": to_rgba(colour, 0.08), "line": {"width": 0}, "layer": "below"}
        x0, x1 = step_range
        chart.add_shape(type="rect", yref="paper", y0=0, y1=1, x0=x0, x1=x1, **fill)
    first_step, last_step = min(labels, default=0), max(labels, default=0)
    could_overlap = 0 < last_step - first_step < _LABEL_WIDTH_SHARE * step_count
    for step, text in labels.items():
        line = {"color": colour, "width": 1.5 if step == cause.step else 1, "dash": "dash"}
        chart.add_shape(type="line", yref="paper", y0=0, y1=1, x0=step, x1=step, line=line)
        anchor = "center"
        if could_overlap and is_single_result and len(text) > 1:
            anchor = "right" if step == first_step else "left"
        chart.add_annotation(
            x=step,
            y=1,
            yref="paper",
            yanchor="bottom" if is_single_result else "middle",
            xanchor=anchor,
            text=text if is_single_result else text[0],
            font={"color": colour, "size": 12},
            showarrow=False,
        )
