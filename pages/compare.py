"""The Compare page: which configuration is better, and how each one fails."""

import streamlit as st

from pages.shared.header import render_budget_control
from pages.shared.loading import handle_finished_load, render_load_control, render_load_status
from pages.shared.text import render_empty_state
from pages.views.compare.files import list_result_files, select_loaded_files
from pages.views.compare.live import render_live_comparison
from pages.views.compare.recorded import render_recorded_comparison

MODES = {"Recorded": render_recorded_comparison, "Run now": render_live_comparison}

loaded_sources = handle_finished_load()
files = list_result_files()
if loaded_sources:
    select_loaded_files(loaded_sources, files)
with st.container(horizontal=True, vertical_alignment="center", wrap=False):
    mode = st.segmented_control(
        "What to compare",
        list(MODES),
        default="Recorded",
        required=True,
        key="mode",
        bind="query-params",
        label_visibility="collapsed",
    )
    controls = st.container(horizontal=True, vertical_alignment="center", wrap=False)
    render_load_control()
    render_budget_control()
render_load_status()
if files:
    MODES[mode](files, controls)
else:
    render_empty_state(
        "Load the result files of two configurations, or one file of runs to vary.", 200
    )
