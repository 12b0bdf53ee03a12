"""The Beliefs page: where a run turned toward or away from the right answer."""

from collections.abc import Sequence

import streamlit as st

from car_core.beliefs import Beliefs
from pages.shared.header import render_run_header
from pages.shared.jobs import render_job_result
from pages.shared.state import get_harness, get_url_choice
from pages.shared.text import render_notice, show_errors
from pages.views.beliefs.controls import render_belief_controls
from pages.views.beliefs.jobs import BeliefContext, replay_if_free
from pages.views.beliefs.runs import render_runs_view
from pages.views.beliefs.views import render_channels_view, render_empty_view, render_steps_view

VIEWS = {"steps": "Step by step", "channels": "Channels", "runs": "Across runs"}

trace = render_run_header()
if not trace.steps:
    render_notice("This run has no model turn, so no belief can change in it. Pick another run.")
    st.stop()

harness = None
with show_errors():
    harness = get_harness(trace)
context = BeliefContext.from_trace(trace, harness)
replay_if_free(context)

with st.container(horizontal=True, vertical_alignment="center"):
    view = st.session_state["belief_view"] = get_url_choice("view", list(VIEWS))
    st.segmented_control(
        "View",
        list(VIEWS),
        format_func=VIEWS.__getitem__,
        key="belief_view",
        on_change=lambda: st.query_params.update(view=st.session_state["belief_view"]),
        required=True,
        label_visibility="collapsed",
    )
    include_all_runs = view == "runs" and st.toggle(
        "All runs, not only this file's", key="all_runs", bind="query-params"
    )
    st.space("stretch")
    render_belief_controls(context)


def render_results(job_results: Beliefs | Sequence[Beliefs] = ()) -> None:
    if results := context.collect_results(job_results):
        (render_channels_view if view == "channels" else render_steps_view)(context, results)
    else:
        render_empty_view(context)


if view == "runs":
    render_runs_view(trace, include_all_runs)
else:
    render_job_result(context.job_key, render_results, render_empty=render_results)
