"""The step-by-channel heat map of one run, and the gains by step type across runs."""

from collections.abc import Sequence
from dataclasses import dataclass

import plotly.graph_objects as go

from car_core.beliefs import Beliefs, BeliefSummary, ChannelAudit
from car_core.beliefs.channels import is_control_channel
from car_core.charts.beliefs import MAX_LABELLED_STEPS, build_step_axis, format_signed
from car_core.charts.theme import (
    ACCENT,
    FAILED,
    INCONCLUSIVE,
    PASSED,
    create_figure,
    escape_plotly_text,
    to_rgba,
)
from car_core.trace import truncate_text

MAX_STEP_TYPES = 12

_COLOUR_SCALE = [
    [0, to_rgba(FAILED, 0.65)],
    [0.5, to_rgba(INCONCLUSIVE, 0.1)],
    [1, to_rgba(PASSED, 0.65)],
]
_MIN_GAIN_LIMIT = 2.0
_MAX_POINTS = 3000


@dataclass(frozen=True)
class ChannelRow:
    name: str
    gains: list[float | None]
    scaled_gains: list[float | None]
    """From -1 to 1. Each channel is scaled separately, so values are comparable within a row."""
    pivots: list[int]


def build_channel_rows(audit: ChannelAudit) -> list[ChannelRow]:
    rows = []
    for name, result in audit.by_channel.items():
        gains = audit.get_gains(result)
        gain_limit = max(_MIN_GAIN_LIMIT, *(abs(gain or 0) for gain in gains))
        scaled_gains = [None if gain is None else gain / gain_limit for gain in gains]
        rows.append(ChannelRow(name, gains, scaled_gains, [pivot.step for pivot in result.pivots]))
    return rows


def build_channel_figure(audit: ChannelAudit, selected: tuple[int, str] | None = None) -> go.Figure:
    """Plot gains as a heat map. A cell's `customdata` is `[step, channel name]`."""
    rows = build_channel_rows(audit)
    steps = range(len(rows[0].gains))
    show_values = len(steps) <= MAX_LABELLED_STEPS
    names = [
        escape_plotly_text(truncate_text(row.name, 44))
        + (" (control)" if is_control_channel(row.name) else "")
        for row in rows
    ]
    cells = {
        "type": "heatmap",
        "x": list(steps),
        "y": list(range(len(rows))),
        "z": [row.scaled_gains for row in rows],
        "customdata": [[[step, row.name] for step in steps] for row in rows],
        "hovertext": [
            [f"Step {step}: {format_signed(gain)}<br>{name}" for step, gain in enumerate(row.gains)]
            for name, row in zip(names, rows, strict=True)
        ],
        "hovertemplate": "%{hovertext}<extra></extra>",
        "colorscale": _COLOUR_SCALE,
        "zmin": -1,
        "zmax": 1,
        "xgap": 2 if show_values else 0,
        "ygap": 2,
        "showscale": False,
    }
    # The labels are a separate trace, because a heat map's text colour ignores the page theme.
    cell_labels = [
        (
            step,
            index,
            ("◆ " if step in row.pivots else "") + (format_signed(gain) if show_values else ""),
        )
        for index, row in enumerate(rows)
        for step, gain in enumerate(row.gains)
        if show_values or step in row.pivots
    ]
    labels = {
        name: [cell[index] for cell in cell_labels] for index, name in enumerate(("x", "y", "text"))
    }
    shapes = []
    if selected is not None and selected[1] in audit.by_channel:
        x, y = selected[0], list(audit.by_channel).index(selected[1])
        box = {"x0": x - 0.5, "x1": x + 0.5, "y0": y - 0.5, "y1": y + 0.5}
        shapes.append({"type": "rect", "line": {"color": ACCENT, "width": 2.5}, **box})
    channels = {
        "tickvals": cells["y"],
        "ticktext": names,
        "showgrid": False,
        "zeroline": False,
        "ticks": "",
    }
    return create_figure(
        cells,
        {"type": "scatter", "mode": "text", "hoverinfo": "skip", "showlegend": False, **labels},
        xaxis=build_step_axis(len(steps)) | {"side": "top", "tickprefix": "step ", "ticks": ""},
        yaxis=channels | {"range": [len(rows) - 0.4, -0.6]},
        shapes=shapes,
    )


def build_step_type_figure(summary: BeliefSummary, results: Sequence[Beliefs]) -> go.Figure:
    """Plot each step's gain by step type. A point's `customdata` is `[run id, step]`.

    Individual points are shown because positive and negative gains cancel in a mean.
    """
    types = summary.types[:MAX_STEP_TYPES]
    rows = {step_type.name: row for row, step_type in enumerate(types)}
    points = [
        (result, step, gain)
        for result in results
        for step in result.steps
        if step.type in rows and (gain := step.gold_margin_gain) is not None
    ]
    points = sorted(points, key=lambda entry: -abs(entry[2]))[:_MAX_POINTS][::-1]
    colours = [
        FAILED if s.damage or s.drop else PASSED if s.repair else INCONCLUSIVE for _, s, _ in points
    ]
    step_trace = {
        "type": "scatter",
        "mode": "markers",
        "name": "a step",
        "showlegend": False,
        "x": [gain for _, _, gain in points],
        "y": [
            rows[step.type] + (index % 7 - 3) * 0.07 for index, (_, step, _) in enumerate(points)
        ],
        "customdata": [[result.run_id, step.step] for result, step, _ in points],
        "marker": {"color": colours, "size": 8, "opacity": 0.65},
        "hovertext": [
            f"{escape_plotly_text(truncate_text(result.title, 50))}, "
            f"step {step.step}: {format_signed(gain)}"
            for result, step, gain in points
        ],
        "hovertemplate": f"%{{hovertext}}<br>{escape_plotly_text(summary.channel)}<extra></extra>",
    }
    mean_trace = {
        "type": "scatter",
        "mode": "markers",
        "name": "mean",
        "x": [step_type.mean for step_type in types],
        "y": list(rows.values()),
        "marker": {"symbol": "line-ns", "size": 20, "line": {"color": ACCENT, "width": 3}},
        "hoverinfo": "skip",
    }
    gain_limit = 1.1 * max([_MIN_GAIN_LIMIT, *(abs(gain) for _, _, gain in points)])
    names = [
        f"{escape_plotly_text(truncate_text(step_type.name, 30))} ({step_type.steps:,})"
        for step_type in types
    ]
    title = {
        "text": f"Gold-margin gain · {escape_plotly_text(summary.channel)}",
        "font": {"size": 12},
    }
    ticks = {"tickvals": list(rows.values()), "ticktext": names, "zeroline": False}
    return create_figure(
        step_trace,
        mean_trace,
        xaxis={"title": title, "range": [-gain_limit, gain_limit]},
        yaxis=ticks | {"range": [len(types) - 0.5, -0.5]},
        showlegend=True,
    )
