"""Download buttons for a run's report, which is generated on click, not during rendering."""

from functools import partial

import streamlit as st

from car_core.harness import Harness
from car_core.trace import Trace
from car_core.workspace import Workspace
from pages.shared.context import get_app_context
from pages.shared.text import render_caption

_LABELS = {
    "html": "HTML, to read or print",
    "md": "Markdown, for a ticket",
    "json": "JSON",
    "csv": "CSV",
}


def render_report_button(trace: Trace, harness: Harness | None) -> None:
    with st.popover("Report", icon=":material/download:"):
        render_caption("This run and all that has been found about it, in one file.")
        mask = st.checkbox(
            "Mask credentials, e-mail addresses and card numbers", True, key=f"mask-{trace.id}"
        )
        for extension, label in _LABELS.items():
            render_report_download(trace, harness, label, extension, mask)


def render_report_download(
    trace: Trace, harness: Harness | None, label: str, extension: str = "html", mask: bool = True
) -> None:
    st.download_button(
        label,
        partial(_build_report, get_app_context().workspace, trace, harness, extension, mask),
        f"report-{trace.id[:8]}.{extension}",
        on_click="ignore",
        type="primary" if extension == "html" else "secondary",
        width="stretch",
    )


def _build_report(
    workspace: Workspace, trace: Trace, harness: Harness | None, extension: str, mask: bool
) -> bytes:
    from car_core import report

    return report.render_report(report.collect_findings(trace, workspace, harness), extension, mask)
