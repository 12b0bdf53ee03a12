"""The Setup page: configure the model, tools and outcome rule that replay a run."""

import streamlit as st

from pages.shared.header import render_run_header
from pages.shared.text import render_notice, show_errors
from pages.views.setup.agent import (
    render_model_section,
    render_prompt_section,
    render_user_section,
)
from pages.views.setup.draft import get_draft
from pages.views.setup.outcome import render_outcome_section
from pages.views.setup.review import render_file_section, render_review, render_setup_status
from pages.views.setup.tools import render_tools_section

SECTIONS = {
    "Model": render_model_section,
    "Prompt": render_prompt_section,
    "Tools": render_tools_section,
    "User": render_user_section,
    "Outcome": render_outcome_section,
    "File": render_file_section,
}

trace = render_run_header()
if not trace.steps:
    render_notice("This run has no model turn, so there is nothing to replay. Pick another run.")
    st.stop()

draft = get_draft(trace)
status_container = st.container()
form, review_column = st.columns([5, 3], gap="medium")
tabs = form.tabs(list(SECTIONS), key="part", bind="query-params")
for tab, section in zip(tabs, SECTIONS.values(), strict=True):
    with tab, show_errors():
        section(draft)
with review_column:
    render_review(draft)
with status_container:
    render_setup_status(draft)
