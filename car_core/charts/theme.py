"""The palette and layout shared by all figures. The colours suit light and dark themes."""

import html
from typing import Any

import plotly.graph_objects as go

# Blue and orange are distinguishable under each common type of colour blindness.
PASSED = "#2b8ccb"
FAILED = "#e0662b"
INCONCLUSIVE = "#8d93a1"
ACCENT = "#7d6fe0"
SERIES = (ACCENT, "#1aa189", "#d9a21b", "#cc79a7", "#56b4e9", "#8c6d4f", INCONCLUSIVE)
GRID = "rgba(141,147,161,0.22)"


def escape_plotly_text(text: str) -> str:
    """Escape the HTML tags and `%{...}` fields in `text` that Plotly would interpret."""
    return html.escape(text, quote=False).replace("%{", "%&#123;")


def to_rgba(colour: str, opacity: float) -> str:
    red, green, blue = (int(colour[i : i + 2], 16) for i in (1, 3, 5))
    return f"rgba({red},{green},{blue},{opacity})"


_AXIS = {"gridcolor": GRID, "zerolinecolor": GRID, "automargin": True, "title": {"standoff": 4}}
_TEMPLATE = {
    "layout": {
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "colorway": list(SERIES),
        "font": {"size": 12},
        "margin": {"l": 8, "r": 8, "t": 24, "b": 8},
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
        "xaxis": _AXIS | {"showgrid": False},
        "yaxis": _AXIS,
        "dragmode": False,
    }
}


def create_figure(*traces: Any, **layout: Any) -> go.Figure:
    """Create a figure from `traces` with the shared template. `layout` is passed to Plotly."""
    return go.Figure(list(traces), {"template": _TEMPLATE, **layout})
