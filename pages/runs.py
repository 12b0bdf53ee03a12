"""The Runs page: load and search runs, compare trials, and group failures by cause."""

import streamlit as st

from car_core.scenarios.installation import add_samples
from pages.shared.header import render_budget_control
from pages.shared.loading import handle_finished_load, render_load_control, render_load_status
from pages.shared.state import get_app_context, get_current_run
from pages.shared.text import render_empty_state, render_headline, render_notice
from pages.views.runs import trial as runs_trial
from pages.views.runs.table import (
    get_run_index,
    render_export_and_delete,
    render_filters,
    render_run_table,
)

if files := handle_finished_load():
    single_file = next(iter(files)) if len(files) == 1 else None
    st.session_state.update(q="", outcome=None, file=single_file, view="All runs")
index = get_run_index()
with st.container(horizontal=True, vertical_alignment="center", wrap=False):
    headline_container = st.container()
    if status_message := st.session_state.get("runs_news"):
        with st.container(width="content"):
            render_notice(status_message, "success")
    render_load_control("primary")
    render_budget_control()
render_load_status()
if not index.runs:
    with headline_container:
        render_headline("No runs are loaded.")
    render_empty_state("Load a log of your agent's runs, or start with the samples.", 200)
    st.button("Add the samples", on_click=add_samples, args=[get_app_context().workspace])
    st.stop()

with st.container(horizontal=True, vertical_alignment="center", wrap=False):
    filtered_runs = render_filters(index)
    render_export_and_delete(filtered_runs)
with headline_container:
    render_headline(index.describe_runs(filtered_runs.runs))

trace = get_current_run(replace_deleted=True)
views = ["All runs", runs_trial.SIDE_BY_SIDE_VIEW, "Shared causes"]
table_tab, comparison_tab, causes_tab = st.tabs(
    views, key="view", on_change="rerun", bind="query-params"
)
if table_tab.open:
    with table_tab:
        render_run_table(filtered_runs)
        runs_trial.render_run_summary(index, trace)
elif comparison_tab.open:
    with comparison_tab:
        runs_trial.render_side_by_side(filtered_runs, trace)
else:
    from pages.views.runs.causes import render_shared_causes

    with causes_tab:
        render_shared_causes(filtered_runs)
