"""The tour's layout: the progress indicator, the recorded run and the navigation buttons."""

from collections.abc import Sequence
from functools import cache, partial
from html import escape
from typing import Any

import streamlit as st

from car_core.ablation.results import Drivers
from car_core.charts.conversation import build_message_html
from car_core.jobs.base import Job
from car_core.jobs.cause import load_cause_step
from car_core.runtime.budget import Budget
from car_core.scenarios import Sample, samples
from pages.shared.jobs import render_job_result, start_job
from pages.shared.report_button import render_report_download
from pages.shared.state import get_app_context, get_url_choice, open_page
from pages.shared.text import render_heading
from pages.views.tour.stages import CAUSE_STAGE, TourStage

TRANSCRIPT_HEIGHT = 600
_EXPLANATION_HEIGHT = 400


def render_stage_progress(stages: Sequence[TourStage]) -> TourStage:
    keys = [stage.key for stage in stages]
    index = keys.index(get_url_choice("stage", keys))
    items = (
        f'<li class="{"done" if n < index else ""}" '
        f'aria-current="{"step" if n == index else "false"}">'
        f"{escape(stage.title)}</li>"
        for n, stage in enumerate(stages)
    )
    st.html(f'<ol class="car-trail" aria-label="Stages of the tour">{"".join(items)}</ol>')
    return stages[index]


def render_stage_result(stage: TourStage, sample: Sample) -> Any:
    """Start the job of `stage` if needed and render it.

    Return its result once complete, else None.
    """
    with st.container(height=_EXPLANATION_HEIGHT, border=False, key="tour_told"):
        active_stage, job = _get_active_job(stage, sample)
        if job is None:
            stage.render_result(sample, None)
            return None
        run = get_app_context().jobs.get(job.key) or start_job(job, Budget())
        render_job_result(job.key, partial(active_stage.render_result, sample))
    if run.is_running or run.error or run.is_stopped:
        return None
    if _get_active_job(stage, sample)[0] is not active_stage:
        st.rerun()  # the search for the cause has just finished
    return run.result if active_stage is stage else None


def render_navigation_buttons(
    stages: Sequence[TourStage], stage: TourStage, sample: Sample, result: Any
) -> None:
    index, (_, job) = stages.index(stage), _get_active_job(stage, sample)
    run = get_app_context().jobs.get(job.key) if job else None
    with st.container(horizontal=True):
        if job and run and not run.is_running and result is None:
            if st.button("Go on", type="primary"):
                start_job(job, Budget())
                st.rerun()
        elif stage is not stages[-1]:
            next_stage, is_busy = stages[index + 1], bool(job and result is None)
            st.button(
                next_stage.button_label,
                type="primary",
                disabled=is_busy,
                **_build_navigation_kwargs(next_stage),
            )
        elif result is not None:
            with st.container(width=190):
                render_report_download(sample.trace, sample.harness, "Download the report")
            if st.button("Explore this run yourself"):
                open_page("investigate", sample.trace.id, _get_cause_step(sample))
        if index:
            st.button("Back", type="tertiary", **_build_navigation_kwargs(stages[index - 1]))


def render_recorded_run(sample: Sample, stage: TourStage, result: Any) -> None:
    """Render the sample's transcript. Once the cause is known, the earlier steps are collapsed."""
    trace = sample.trace
    cause = _get_cause_step(sample) if stage.create_job else None
    marks = result.marks if isinstance(result, Drivers) else {}
    step_indexes = {step.start: step.index for step in trace.steps}
    turns = [
        build_message_html(m, step_indexes.get(n), marks.get(n))
        for n, m in enumerate(trace.messages)
    ]
    if cause is not None:
        index = trace.steps[cause].start
        turns[index] = f'<div class="car-tour-cause"><b>◆ The cause</b>{turns[index]}</div>'
        first_visible_index = min(index - 1, *marks) if marks else index - 1
        earlier_html = f'<div class="car-talk">{"".join(turns[:first_visible_index])}</div>'
        turns[:first_visible_index] = [
            f"<details><summary>Earlier in the conversation</summary>{earlier_html}</details>"
        ]
    render_heading("What was recorded")
    with st.container(height=TRANSCRIPT_HEIGHT, border=False):
        st.html(f'<div class="car-talk">{"".join(turns)}</div>')


def _get_cause_step(sample: Sample) -> int | None:
    return load_cause_step(get_app_context().workspace, sample.trace, sample.harness)


def _get_active_job(stage: TourStage, sample: Sample) -> tuple[TourStage, Job[Any] | None]:
    """Return `stage` and its job, or the cause stage's if a link skipped that stage."""
    step = _get_cause_step(sample)
    if stage.create_job and step is None:
        stage = CAUSE_STAGE
    return stage, _create_job(stage, sample.trace.id, step or 0)


@cache
def _create_job(stage: TourStage, run_id: str, step: int) -> Job[Any] | None:
    """Cached, because computing a fix job's key scores the sample's runs."""
    sample = next(sample for sample in samples() if sample.trace.id == run_id)
    return stage.create_job(sample, step) if stage.create_job else None


def _build_navigation_kwargs(stage: TourStage) -> dict[str, Any]:
    return {"on_click": partial(st.query_params.update, stage=stage.key)}
