"""Plotly figures that update without flicker and follow the light or dark theme."""

from collections.abc import Callable
from typing import Any

import streamlit as st

from pages.shared.component import register_component


def render_chart(
    figure: Any, key: str, height: int = 260, on_click: Callable[[Any], None] | None = None
) -> None:
    """Render `figure`.

    A click calls `on_click` with the point's `customdata`, or else its x value, and reruns the
    page.
    """
    data = {"figure": figure.to_json(), "height": height, "clickable": on_click is not None}
    component_state = register_component("chart", "car-chart")(
        data=data, key=key.replace("__", "_"), height=height, on_clicked_change=lambda: None
    )
    if on_click is not None and component_state.get("clicked"):
        on_click(component_state["clicked"].get("value"))
        st.rerun()
