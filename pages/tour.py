"""The Tour page: a guided analysis of the refund sample, for readers who know no statistics."""

import streamlit as st

from car_core.scenarios import samples
from car_core.scenarios.installation import add_samples
from pages.shared.state import get_app_context
from pages.shared.text import render_empty_state
from pages.views.tour.stages import STAGES
from pages.views.tour.view import (
    render_navigation_buttons,
    render_recorded_run,
    render_stage_progress,
    render_stage_result,
)

sample, workspace = samples()[0], get_app_context().workspace
if deleted_runs := [run for run in sample.trace.siblings() if workspace.is_deleted(run.id)]:
    render_empty_state("The tour uses the refund sample, and runs of it were deleted.", 200)
    st.button("Add them again", on_click=add_samples, args=[workspace, deleted_runs])
    st.stop()
stage = render_stage_progress(STAGES)
explanation_column, transcript_column = st.columns([3, 2], gap="medium")
with explanation_column:
    result = render_stage_result(stage, sample)
    render_navigation_buttons(STAGES, stage, sample, result)
with transcript_column:
    render_recorded_run(sample, stage, result)
