"""Render the "Find the cause" button, its result sentence and its charts."""

from dataclasses import replace
from functools import partial
from typing import Any

import streamlit as st

from car_core.attribution.decisive import DecisiveStep
from car_core.attribution.verdict import Cause
from car_core.jobs.attribution import CommitmentJob
from car_core.jobs.cause import load_cause
from car_core.jobs.manager import BackgroundRun
from car_core.scenarios import find_sample
from car_core.stats.proportions import format_interval, format_probability
from pages.shared.chart import render_chart
from pages.shared.jobs import (
    describe_cost,
    render_job_result,
    render_job_status,
    render_redraw_button,
    start_job,
)
from pages.shared.report_button import render_report_button
from pages.shared.state import get_app_context, open_page, select_step, select_step_from_job
from pages.shared.text import (
    render_caption,
    render_empty_state,
    render_heading,
    render_headline,
    render_notice,
    show_errors,
)
from pages.views.investigate.steps import render_step_marks
from pages.views.investigate.subject import InvestigationContext

CHART_HEIGHT = 168


def load_stored_cause(subject: InvestigationContext) -> Cause | None:
    return (
        load_cause(get_app_context().workspace, subject.trace, subject.harness)
        if subject.harness
        else None
    )


def _get_job_key(subject: InvestigationContext) -> str:
    return subject.cause_job.key if subject.cause_job else ""


def _get_cause_run(subject: InvestigationContext) -> BackgroundRun[Cause] | None:
    return get_app_context().jobs.get(_get_job_key(subject))


def _drop_empty_result(subject: InvestigationContext, cause: Cause | None) -> Cause | None:
    """Return None if the job failed before its first rollout, so that only the error is shown."""
    run = _get_cause_run(subject)
    is_empty = cause and cause.partial and not cause.verdict.rollouts
    return None if is_empty and run and run.error else cause


def render_cause_buttons(subject: InvestigationContext) -> None:
    if subject.harness is None or subject.marked_step is not None:
        if subject.trace.steps and st.button("Set up a harness", type="primary"):
            open_page("setup")
    elif subject.trace.steps:
        _render_find_button(subject)
    render_report_button(subject.trace, subject.harness)


def _render_find_button(subject: InvestigationContext) -> None:
    assert subject.cause_job is not None
    run, cause = _get_cause_run(subject), load_stored_cause(subject)
    calls_needed = cause.calls_needed if cause else 0
    job = replace(subject.cause_job, max_calls=2 * calls_needed or None)
    estimate = job.estimate_cost_of_calls(calls_needed) if calls_needed else job
    # The row is right-aligned: in this order, a double click cannot hit "Redraw result".
    if cause and not (run and run.is_running):
        render_redraw_button(subject.cause_job)
    if st.button(
        "Go on" if calls_needed else "Find the cause",
        type="primary",
        icon=":material/troubleshoot:",
        disabled=bool(run and run.is_running) or subject.already_passes,
        help=f"Takes {describe_cost(estimate)}, less what is already stored.",
    ):
        start_job(job)
        st.session_state["follow_cause"] = True
        st.rerun()


def render_verdict(subject: InvestigationContext) -> None:
    job_key = _get_job_key(subject)

    def render_result(cause: Cause | None = None) -> None:
        job, cause = _get_cause_run(subject), _drop_empty_result(subject, cause)
        render_headline(
            cause.sentence.removesuffix(_get_counts(cause)).rstrip()
            if cause
            else _describe_run(subject)
        )
        if job and job.is_running:
            if (
                cause
                and cause.step is not None
                and not cause.verdict.partial
                and st.session_state.pop("follow_cause", False)
            ):
                select_step_from_job(cause.step)
                st.rerun()  # the step panel is outside this fragment
            render_job_status(job)
        else:
            if cause or not (job and job.error):
                _render_result_metadata(subject, cause)
            if job and job.error:
                render_notice(job.error, "error")
        render_step_marks(subject, cause)

    with st.container(gap="xsmall"):
        _select_cause_step(subject)
        render_job_result(
            job_key,
            render_result,
            partial(load_stored_cause, subject),
            render_empty=render_result,
            show_status=False,
        )
        if subject.harness_error:
            render_notice(subject.harness_error, "error")


def _get_counts(cause: Cause) -> str:
    """Return the end of the sentence that the page shows in the caption instead."""
    verdict = cause.verdict
    return (
        verdict.counts_sentence
        if isinstance(verdict, DecisiveStep) and cause.step is not None
        else ""
    )


def _select_cause_step(subject: InvestigationContext) -> None:
    """Select the likeliest step once the job has finished."""
    job = _get_cause_run(subject)
    if job and not job.is_running and st.session_state.pop("follow_cause", False):
        step = job.result.verdict.step if job.result else None
        if step is not None:
            select_step_from_job(step)


def _describe_run(subject: InvestigationContext) -> str:
    if sample := find_sample(subject.trace):
        return sample.story
    trace = subject.trace
    outcome_text = {True: "passed", False: "failed", None: "has no recorded outcome"}[trace.passed]
    return (
        f"This run {outcome_text}. Steps: {len(trace.steps):,}. Tool calls: {len(trace.calls):,}."
    )


def _render_result_metadata(subject: InvestigationContext, cause: Cause | None) -> None:
    remarks = list(subject.trace.notes)
    if cause is not None:
        line, blame = " · ".join(_list_facts(subject, cause)), cause.blame
        blame_remarks = [blame.sentence, *blame.notes] if blame else []
        remarks = [
            *filter(None, [cause.commitment_sentence]),
            *cause.notes,
            *blame_remarks,
            *remarks,
        ]
    elif subject.cause_job is None:
        line = "Read it step by step. To intervene or find the cause, set up a harness."
    elif (marked_step := subject.marked_step) is not None:
        line = (
            f"Step {marked_step} is marked as the bad action: "
            "try changes there. To search the whole "
            "run for a cause, set up a harness with an outcome rule."
        )
    elif subject.already_passes:
        line = (
            "The outcome rule passes this run, so there is no failure to explain. "
            "You can still try a change, or correct the rule on the Setup page."
        )
    elif subject.trace.passed:
        line = "This run is recorded as passed. Pick a step to try a change."
    else:
        cost_estimate = describe_cost(subject.cause_job)
        source = subject.preview.provenance
        line = f"Pick a step to try a change, or press Find the cause ({cost_estimate}) · {source}"
    with st.container(horizontal=True, vertical_alignment="center", wrap=False):
        render_caption(line)
        if remarks := list(dict.fromkeys(remarks)):
            with st.popover(f"Notes ({len(remarks)})", type="tertiary", size="small"):
                for remark in remarks:
                    render_notice(remark)
        if cause:
            _render_refine_button(subject, cause)
    if cause and cause.status == "not_faithful":
        st.code("\n".join(cause.verdict.notes[1:]), language="diff", wrap_lines=True)
    elif cause and cause.commitment and cause.commitment.never_varies:
        render_notice(cause.commitment.notes[-1], "warning")


def _list_facts(subject: InvestigationContext, cause: Cause) -> list[str]:
    verdict, decisive, facts = cause.verdict, cause.decisive, []
    if cause.blocking_problem:
        facts.append(f"Most rollouts were inconclusive: {cause.blocking_problem}")
    elif cause.partial and subject.cause_job:
        estimate = subject.cause_job.estimate_cost_of_calls(cause.calls_needed)
        facts.append(f"Partial result; going on takes {describe_cost(estimate)}")
    elif decisive is None:
        facts.append("Point of commitment only; Find the cause adds the decisive step")
    if counts := _get_counts(cause):
        facts.append(counts.removesuffix("."))
    if cause.step is not None:
        if decisive and decisive.drop is not None and decisive.interval:
            interval_text = format_interval(decisive.interval)
            facts.append(f"fitted drop of {decisive.drop * 100:.0f} points ({interval_text})")
        facts.append(f"{format_probability(verdict.confidence)} posterior probability")
    return [*facts, f"{verdict.rollouts:,} rollouts", *verdict.provenance.labels, str(cause.spend)]


def _render_refine_button(subject: InvestigationContext, cause: Cause) -> None:
    is_settled = cause.commitment is not None and not cause.commitment.partial
    is_verdict_step = cause.step is not None and cause.commitment_step == cause.step
    has_commitment = cause.status in ("committed", "gradual")
    if subject.cause_job is None or is_settled or is_verdict_step or not has_commitment:
        return
    cost = describe_cost(CommitmentJob(subject.trace, subject.cause_job.harness).estimate_cost())
    help_text = f"Settle the last step that still rescues the run: {cost}."
    if st.button("Refine the commitment", type="tertiary", size="small", help=help_text):
        start_job(replace(subject.cause_job, commitment_method="search"))
        st.rerun()


def render_cause_charts(subject: InvestigationContext) -> None:
    def render_result(cause: Cause | None = None) -> None:
        from car_core.charts.attribution import build_blame_figure, build_rescue_figure

        cause = _drop_empty_result(subject, cause)
        left, right = st.columns(2, gap="small")
        with left, st.container(gap="xxsmall"):
            render_heading("Chance of rescue, by step redrawn")
            if cause is None:
                render_empty_state("Find the cause to see where the run was lost.", CHART_HEIGHT)
            else:
                _render_small_chart(build_rescue_figure(cause), "rescue")
        with right, st.container(gap="xxsmall"):
            blame = cause and cause.blame
            caveat = (
                ": a rough guide, as forced steps often misfit"
                if blame and blame.is_doubtful
                else ""
            )
            label = f" ({blame.label})" if blame else ""
            render_heading(f"Share of the blame{caveat or label}")
            if blame:
                _render_small_chart(build_blame_figure(blame), "blame")
            else:
                render_empty_state(_explain_missing_blame(cause), CHART_HEIGHT)

    causes, beliefs = st.columns([2, 1])
    with causes:
        render_job_result(
            _get_job_key(subject),
            render_result,
            partial(load_stored_cause, subject),
            render_empty=render_result,
            show_status=False,
        )
    with beliefs, st.container(gap="xxsmall"), show_errors():
        _render_beliefs(subject)


def _render_small_chart(figure: Any, key: str) -> None:
    figure.layout.yaxis.title = None  # redundant with the heading
    render_chart(figure, key, CHART_HEIGHT, select_step)


def _explain_missing_blame(cause: Cause | None) -> str:
    if cause is None:
        return "Find the cause to split the blame between the steps."
    if cause.status == "not_faithful":
        return "The blame is split once the replay is faithful."
    if cause.partial:
        return "The blame is split once the decisive step is found."
    if cause.status in ("committed", "gradual"):
        return "Press Find the cause to split the blame between the steps."
    return "No step is to blame. Try Why here?, or edit the context, a result or the model."


def _render_beliefs(subject: InvestigationContext) -> None:
    from pages.views.beliefs.plot import render_belief_plot

    render_heading("Belief in each outcome")
    if subject.harness is None or subject.marked_step is not None:
        render_empty_state("Set up a harness, or score this run on the Beliefs page.", CHART_HEIGHT)
        return
    cause = load_stored_cause(subject)
    step = cause.step if cause else None
    render_belief_plot(subject.trace, subject.harness, step, CHART_HEIGHT)
