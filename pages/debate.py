"""The Debate page: what two models conclude, and whether replay confirms it."""

import streamlit as st

from pages.views.debate.batch import render_batch_view
from pages.views.debate.question import render_question_view
from pages.views.debate.run import render_run_view

VIEWS = {"Run": render_run_view, "Question": render_question_view, "Batch": render_batch_view}

header = st.container()
controls = st.container(horizontal=True, vertical_alignment="center", wrap=False)
view = controls.segmented_control(
    "What to debate",
    list(VIEWS),
    default="Run",
    required=True,
    key="on",
    bind="query-params",
    label_visibility="collapsed",
)
VIEWS[view or "Run"](header, controls)
