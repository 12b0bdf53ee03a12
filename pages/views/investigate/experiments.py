"""Run an intervention experiment and render its results."""

from dataclasses import replace
from functools import partial

import streamlit as st

from car_core.charts.outcomes import build_outcome_bars_html
from car_core.defaults import DEFAULT_ROLLOUTS
from car_core.jobs.replay import EXPERIMENTS, ReplayJob, load_experiments
from car_core.rollout import (
    Alternative,
    Experiment,
    Intervention,
)
from car_core.scenarios import find_sample
from car_core.trace import Step
from pages.shared.conversation import render_conversation
from pages.shared.dialogs import define_dialog
from pages.shared.jobs import describe_cost, render_job_result, start_job
from pages.shared.state import get_app_context, select_step
from pages.shared.text import (
    escape_markdown,
    render_caption,
    render_empty_state,
    render_heading,
    render_notice,
    render_outcome_badge,
    show_errors,
)
from pages.views.investigate.forms import FORMS
from pages.views.investigate.subject import InvestigationContext

_CUSTOM_EDIT = "Write my own"
_CUSTOM_EDIT_KEY = "custom"
_MAX_GROUPS = 8

_HISTORY_PAGE_SIZE = 20


def render_intervention_tab(subject: InvestigationContext, step: Step) -> None:
    kind = (
        st.segmented_control(
            "Intervention",
            list(FORMS),
            format_func=lambda kind: FORMS[kind][0],
            default="resample",
            required=True,
            key="change",
            bind="query-params",
            size="small",
            width="stretch",
            label_visibility="collapsed",
        )
        or "resample"
    )
    key = _get_selected_key(subject, step.index, kind)
    with show_errors():
        job, key = _render_intervention_form(subject, step, kind, key)
        _render_run_controls(subject, job)
    if key and _has_result(subject, key):
        render_job_result(
            _build_job_key(subject, key),
            partial(_render_result, subject),
            partial(_load_experiment, subject, key),
        )
        _show_requested_rollout(subject, key)
    elif kind == "resample":
        render_empty_state(
            "Press Run to see how often the run fails when replayed from this step.", 210
        )


def _render_intervention_form(
    subject: InvestigationContext, step: Step, kind: str, selected_key: str | None
) -> tuple[ReplayJob | None, str | None]:
    """Return the job that the form describes, and the key of the experiment to show below it."""
    preview, sample = subject.preview, find_sample(subject.trace)
    presets = [p for p in (sample.presets if sample else ()) if p.intervention.kind == kind]
    preset_jobs = {
        preset.label: _create_job(subject, preset.intervention)
        for preset in presets
        if preset.intervention.step == step.index and kind != "resample"
    }
    if preset_jobs:
        if job := _render_preset_picker(subject, step.index, kind, preset_jobs, selected_key):
            return job, job.experiment_key
    elif presets and kind != "resample":
        steps = ", ".join(map(str, sorted({p.intervention.step for p in presets})))
        render_caption(f"This sample has ready-made changes of this kind at step {steps}.")
    widget_key = f"{subject.trace.id}-{step.index}-{kind}"
    intervention = FORMS[kind][1](preview, preview.trace.steps[step.index], widget_key)
    job = _create_job(subject, intervention) if intervention else None
    if job and _has_result(subject, job.experiment_key):
        return job, job.experiment_key
    return job, selected_key


def _render_preset_picker(
    subject: InvestigationContext,
    step: int,
    kind: str,
    preset_jobs: dict[str, ReplayJob],
    selected_key: str | None,
) -> ReplayJob | None:
    """Return the selected preset's job, or None for a custom edit.

    The picker follows `selected_key`, so that a reload or a link restores it.
    """
    keys = {label: job.experiment_key for label, job in preset_jobs.items()}
    keys[_CUSTOM_EDIT] = _CUSTOM_EDIT_KEY
    widget_key = f"{subject.trace.id}-{step}-{kind}-preset"
    st.session_state[widget_key] = next(
        (label for label, key in keys.items() if selected_key in (key, None)), _CUSTOM_EDIT
    )
    label = st.selectbox(
        "Preset",
        list(keys),
        key=widget_key,
        label_visibility="collapsed",
        on_change=lambda: _select_experiment(
            subject, step, kind, keys[st.session_state[widget_key]]
        ),
    )
    return preset_jobs.get(label)


def _create_job(subject: InvestigationContext, intervention: Intervention) -> ReplayJob:
    return ReplayJob(
        subject.trace, subject.preview.harness, intervention, DEFAULT_ROLLOUTS, control=True
    )


def _render_run_controls(subject: InvestigationContext, job: ReplayJob | None) -> None:
    context = get_app_context()
    stored = job.load(context.workspace) if job else None
    completed_count = stored.requested if stored and not stored.partial else 0
    run = context.jobs.get(job.key) if job else None
    with st.container(horizontal=True, vertical_alignment="center", wrap=False):
        is_clicked = st.button(
            "Run more" if completed_count else "Run",
            key="run_experiment",
            type="primary",
            icon=":material/play_arrow:",
            disabled=bool(run and run.is_running),
        )
        rollout_count = st.number_input(
            "Rollouts",
            1,
            2000,
            DEFAULT_ROLLOUTS,
            10,
            key="rollouts",
            label_visibility="collapsed",
            width=124,
        )
        if job is None:
            render_caption("Make a change above, then run it.")
            return
        estimate = describe_cost(replace(job, rollouts=rollout_count))
        render_caption(f"rollouts{', and as many unchanged' if job.control else ''}: {estimate}")
    if is_clicked:
        total = max(completed_count + rollout_count, stored.requested if stored else 0)
        start_job(replace(job, rollouts=total, sequential=completed_count > 0))
        intervention = job.intervention
        st.session_state[subject.build_key("last intervention")] = intervention
        _select_experiment(subject, intervention.step, intervention.kind, job.experiment_key)
        st.rerun()  # the button's label and state follow the job


def _build_job_key(subject: InvestigationContext, experiment_key: str) -> str:
    return ReplayJob.build_key(subject.trace, subject.preview.harness, experiment_key)


def _has_result(subject: InvestigationContext, key: str) -> bool:
    run = get_app_context().jobs.get(_build_job_key(subject, key))
    return run is not None or _load_experiment(subject, key) is not None


def _select_experiment(subject: InvestigationContext, step: int, kind: str, key: str) -> None:
    st.session_state[subject.build_key(f"shown {step}-{kind}")] = key
    st.query_params["experiment"] = f"{step}-{kind}-{key}"


def _get_selected_key(subject: InvestigationContext, step: int, kind: str) -> str | None:
    """Return the key of the experiment to show for `step` and `kind`: the one in the URL, else the
    last viewed, else the newest.
    """
    key_prefix, _, key = st.query_params.get("experiment", "").rpartition("-")
    if key_prefix == f"{step}-{kind}":
        return key
    entries = load_experiments(get_app_context().workspace, subject.trace, subject.harness)
    newest_key = next(
        (e.key for e in entries if (e.header["step"], e.header["kind"]) == (step, kind)), None
    )
    return st.session_state.get(subject.build_key(f"shown {step}-{kind}")) or newest_key


def _load_experiment(subject: InvestigationContext, key: str) -> Experiment | None:
    return EXPERIMENTS.load(get_app_context().workspace, subject.trace.id, key, subject.harness)


def _render_result(subject: InvestigationContext, experiment: Experiment) -> None:
    job = get_app_context().jobs.get(_build_job_key(subject, experiment.key))
    if job and job.error and not experiment.arm.failure.trials:
        return
    with st.container(gap=None):
        if experiment.kind != "resample":
            render_caption(experiment.description)
        render_heading(experiment.sentence)
    st.html(build_outcome_bars_html(experiment))
    if not (job and job.is_running):
        for remark in experiment.remarks:
            render_notice(remark, "warning")
    groups = experiment.arm.alternatives()
    with st.container(gap=None, key="alternatives"):
        st.html('<div class="car-section">What it did instead: click to read</div>')
        for position, group in enumerate(groups[:_MAX_GROUPS]):
            st.button(
                _format_group_label(group),
                key=f"group-{position}",
                type="tertiary",
                size="small",
                on_click=_open_rollout_dialog,
                args=(group.rollouts[0].index,),
            )
        if len(groups) > _MAX_GROUPS:
            render_caption(
                f"And {len(groups) - _MAX_GROUPS} rarer ones, which the reader lists too."
            )
    for match in experiment.action_match:
        if match.step == experiment.step:
            render_caption(f"With no change: {match}")
    render_caption(f"{experiment.provenance} · {experiment.spend}")


def _format_group_label(group: Alternative) -> str:
    failure = group.failure
    recorded_note = ", as recorded" if group.as_recorded else ""
    counts = [f"{failure.hits} of {failure.trials} failed"] if failure.trials else []
    if failure.unknown:
        counts.append(f"{failure.unknown} inconclusive")
    count = f"**{', '.join(counts)}**"
    return f"{count}{recorded_note} · {escape_markdown(group.action)}"


def _show_requested_rollout(subject: InvestigationContext, key: str) -> None:
    requested_index = st.query_params.get("rollout", "")
    job = get_app_context().jobs.get(_build_job_key(subject, key))
    if requested_index and (experiment := (job and job.result) or _load_experiment(subject, key)):
        _show_rollout_dialog(subject, experiment, requested_index)


def _open_rollout_dialog(index: int) -> None:
    st.query_params["rollout"] = str(index)
    st.rerun()


def _close_rollout_dialog() -> None:
    st.query_params.pop("rollout", None)


@define_dialog("A rollout", width="large", on_dismiss=_close_rollout_dialog)
def _show_rollout_dialog(
    subject: InvestigationContext, experiment: Experiment, requested_index: str
) -> None:
    arms = {"": experiment.arm, "Unchanged ": experiment.control}
    options = {
        f"{name}#{r.index} · {r.outcome.name if r.outcome else r.status} · {group.action}": (arm, r)
        for name, arm in arms.items()
        if arm
        for group in arm.alternatives()
        for r in group.rollouts
    }
    if not options:
        return
    start = next(
        (i for i, label in enumerate(options) if label.startswith(f"#{requested_index} ")), 0
    )
    arm, rollout = options[st.selectbox("Rollout", list(options), start)]
    if rollout.outcome:
        render_outcome_badge(rollout.outcome.passed, rollout.outcome.label)
    reason = rollout.outcome.reason if rollout.outcome else f"Inconclusive: {rollout.problem}"
    sources = ", ".join(f"{source} ({count})" for source, count in rollout.sources.items())
    limit_note = "It ran into the step limit." if rollout.hit_step_limit else ""
    render_caption(
        f"{reason} {limit_note}" + (f" Answers came from: {sources}." if sources else "")
    )
    if rollout.keep and st.toggle("Show the kept steps too"):
        run = arm.transcript(subject.trace, rollout)
        render_conversation(run.messages, height=420, opening=run.opening)
    else:
        render_conversation(rollout.messages, rollout.keep, height=420)


def render_experiment_history(subject: InvestigationContext) -> None:
    saved = load_experiments(get_app_context().workspace, subject.trace)
    if not saved:
        render_empty_state(
            "No experiment on this run yet. Pick a step, choose What if, and press Run.", 300
        )
    count_key = subject.build_key("history length")
    visible_count = st.session_state.get(count_key, _HISTORY_PAGE_SIZE)
    for entry in saved[:visible_count]:
        experiment = entry.value
        is_current = subject.harness is not None and entry.harness == subject.harness.fingerprint
        with st.container(horizontal=True, vertical_alignment="center", wrap=False, border=True):
            with st.container(gap=None):
                render_heading(experiment.description)
                harness_note = "" if is_current else " Made under another harness."
                render_caption(f"{experiment.sentence}{harness_note} · {experiment.provenance}")
            if is_current:
                st.button(
                    "Open",
                    key=f"open-{entry.key}",
                    on_click=_open_experiment,
                    args=(subject, experiment),
                )
    if len(saved) > visible_count and st.button("Show older experiments", type="tertiary"):
        st.session_state[count_key] = visible_count + _HISTORY_PAGE_SIZE
        st.rerun()


def _open_experiment(subject: InvestigationContext, experiment: Experiment) -> None:
    select_step(experiment.step)
    _select_experiment(subject, experiment.step, experiment.kind, experiment.key)
    st.session_state["change"] = experiment.kind
    st.session_state["view"] = "What if"
    st.rerun()
