"""The Evidence page: whether the agent read the required evidence before each action."""

import streamlit as st

from pages.shared.header import render_run_header
from pages.shared.state import get_url_choice
from pages.views.evidence.cases import render_cases_view, render_experiment_view
from pages.views.evidence.many import render_file_view
from pages.views.evidence.rules import render_rules_view
from pages.views.evidence.run import render_run_view

VIEWS = {
    "run": "This run",
    "runs": "All runs in its file",
    "rules": "Rules",
    "cases": "Play cases",
    "experiments": "Experiments",
}

trace = render_run_header()
st.session_state["evidence_view"] = view = get_url_choice("view", list(VIEWS))
st.segmented_control(
    "View",
    list(VIEWS),
    format_func=VIEWS.__getitem__,
    key="evidence_view",
    required=True,
    on_change=lambda: st.query_params.update(view=st.session_state["evidence_view"]),
    label_visibility="collapsed",
)
match view:
    case "run":
        render_run_view(trace)
    case "runs":
        render_file_view(trace)
    case "rules":
        render_rules_view(trace)
    case "cases":
        render_cases_view()
    case _:
        render_experiment_view()
