"""The "Why here?" tab: which parts of the context drive a step."""

from dataclasses import replace
from functools import partial

import streamlit as st

from car_core.ablation.results import Drivers, Measure
from car_core.charts.comparison import build_drivers_html
from car_core.charts.conversation import build_conversation_html
from car_core.harness import Harness
from car_core.jobs.ablation import AblationJob, find_last_write_step, list_ablations
from car_core.jobs.cause import load_cause
from car_core.rollout import get_step_context
from car_core.trace import Trace
from pages.shared.jobs import render_cost, render_job_result, start_job
from pages.shared.state import get_app_context, select_step
from pages.shared.text import render_caption, render_empty_state, render_heading, render_notice

_HEIGHT = 236
_MAX_MESSAGES, _SHORT_MESSAGE_LENGTH = 80, 200
_MEASURES: dict[Measure, str] = {"failure": "The run fails", "action": "It repeats this call"}


def render_ablation_tab(trace: Trace, harness: Harness, step: int) -> None:
    measure = next(iter(_MEASURES))
    with st.container(horizontal=True, vertical_alignment="center", wrap=False):
        button = st.container(width="content")
        if trace.steps[step].calls:
            measure = st.segmented_control(
                "What counts as going wrong",
                list(_MEASURES),
                format_func=_MEASURES.__getitem__,
                default=measure,
                required=True,
                key="measure",
                bind="query-params",
                size="small",
                label_visibility="collapsed",
            )
        cost_container = st.container()
        _render_cause_link(trace, harness, step)
    job = AblationJob(trace, harness, step, measure)
    label, next_job = _select_next_job(job, _load_result(job))
    with cost_container:
        render_cost(next_job)
    if button.button(label, type="primary", size="small", key="why-run"):
        start_job(next_job)
    empty_text = (
        f"Find what drives step {step}: sentences, tool results and paragraphs of the system "
        "prompt are taken out of what it saw, and the step is redrawn."
    )
    render_result = partial(_render_drivers, harness.apply_system_prompt(trace))
    render_job_result(
        next_job.key,
        render_result,
        partial(_load_result, job),
        render_empty=lambda: render_empty_state(empty_text, _HEIGHT),
    )


def _load_result(job: AblationJob) -> Drivers | None:
    """Return the result for the step and measure of `job`, at any granularity."""
    results = list_ablations(get_app_context().workspace, job.trace, job.harness)
    return next((r for r in results if (r.step, r.measure) == (job.step, job.measure)), None)


def _select_next_job(job: AblationJob, previous: Drivers | None) -> tuple[str, AblationJob]:
    """Return the button's label, and the job that completes or refines `previous`."""
    job = replace(job, by_sentence=bool(previous and previous.by_sentence))
    if previous is None or previous.partial or not previous.reproduced:
        return "Find what drives it", job
    if not job.by_sentence and any(driver.part.is_paragraph for driver in previous.drivers):
        return "Narrow it to a sentence", replace(job, by_sentence=True)
    return "Sharpen it", replace(job, rollouts=2 * previous.rollouts)


def _render_cause_link(trace: Trace, harness: Harness, step: int) -> None:
    cause = load_cause(get_app_context().workspace, trace, harness)
    if cause is None or cause.status not in ("committed", "systematic"):
        return
    target_step = find_last_write_step(trace, harness) if cause.step is None else cause.step
    label = f"Go to step {target_step}, {'the last action' if cause.step is None else 'the cause'}"
    if target_step != step and st.button(
        label, type="tertiary", size="small", icon=":material/east:"
    ):
        select_step(target_step)
        st.rerun()


def _render_drivers(trace: Trace, drivers: Drivers) -> None:
    if not drivers.reproduced:
        render_notice(drivers.sentence, "warning")
        return
    with st.container(gap="xxsmall"):
        render_heading(drivers.headline)
        if drivers.detail:
            render_caption(drivers.detail)
    left, right = st.columns(2)
    with left, st.container(height=_HEIGHT, border=False, gap="xsmall"):
        st.html('<div class="car-section">Points that each part adds to going wrong</div>')
        st.html(build_drivers_html(drivers))
        for note in drivers.notes:
            render_caption(note)
        render_caption(
            f"{len(drivers.ranked)} parts · {drivers.rollouts:,} rollouts · {drivers.provenance}"
        )
    with right, st.container(height=_HEIGHT, border=False):
        st.html(_build_context_html(trace, drivers))


def _build_context_html(trace: Trace, drivers: Drivers) -> str:
    """Return the context as HTML, starting at the first highlight.

    Earlier messages are collapsed.
    """
    prefix, marks = get_step_context(trace, drivers.step), drivers.marks
    first_index = min(marks, default=max(0, len(prefix) - 3))
    if first_index and len(prefix[first_index - 1].get("content") or "") < _SHORT_MESSAGE_LENGTH:
        first_index -= 1

    def build_messages_html(positions: list[int]) -> str:
        local_marks = {
            index: marks[position] for index, position in enumerate(positions) if position in marks
        }
        return build_conversation_html(
            [prefix[position] for position in positions], None, local_marks
        )

    visible_indexes = [
        p for p in range(first_index, len(prefix)) if p < first_index + _MAX_MESSAGES or p in marks
    ]
    earlier_indexes = list(range(max(0, first_index - _MAX_MESSAGES), first_index))
    summary = f'<summary class="car-caption">{len(earlier_indexes)} earlier messages</summary>'
    collapsed_html = (
        f"<details>{summary}{build_messages_html(earlier_indexes)}</details>"
        if earlier_indexes
        else ""
    )
    return collapsed_html + build_messages_html(visible_indexes)
