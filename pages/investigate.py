"""The Investigate page: find the step that caused a failure, and run interventions."""

import streamlit as st

from pages.shared.evidence_outcome import render_outcome_notice
from pages.shared.header import render_run_header
from pages.shared.text import render_notice
from pages.views.investigate.cause import (
    render_cause_buttons,
    render_cause_charts,
    render_verdict,
)
from pages.views.investigate.panel import render_step_panel
from pages.views.investigate.steps import render_step_list
from pages.views.investigate.subject import build_investigation_context

trace = render_run_header(lambda trace: render_cause_buttons(build_investigation_context(trace)))
if not trace.steps:
    render_notice(
        "This run has no model turn, so there is nothing to investigate. Pick another run."
    )
    st.stop()

subject = build_investigation_context(trace)
render_outcome_notice()
render_verdict(subject)
steps, panel = st.columns([1, 3])
with steps:
    render_step_list(trace)
with panel:
    render_step_panel(subject)
render_cause_charts(subject)
