"""The "Test a fix" tab: compare fixes with the unchanged agent, on failed and passed runs."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

import streamlit as st

from car_core.charts.comparison import (
    build_candidates_html,
    build_trial_html,
    build_trial_runs_html,
)
from car_core.errors import InputError
from car_core.fixes.application import Fix, create_removal_fix, get_fix_title
from car_core.fixes.export import generate_pytest_source
from car_core.fixes.results import FixResult, Trial
from car_core.fixes.selection import MAX_FAILED_RUNS, MAX_PASSED_RUNS
from car_core.harness import Harness
from car_core.jobs.ablation import list_ablations
from car_core.jobs.cause import load_cause
from car_core.jobs.fixes import FIX_ROLLOUTS, FixJob, list_fix_results
from car_core.jobs.harnesses import build_baseline
from car_core.jobs.run_origin import RUN_ORIGINS
from car_core.jobs.variants import load_variants
from car_core.rollout import Intervention, do_action
from car_core.scenarios import find_sample
from car_core.text import format_count
from car_core.trace import Trace, describe_action, truncate_text
from car_core.workspace.harnesses import get_assigned_harness
from pages.shared.aligned import render_aligned_runs
from pages.shared.dialogs import define_dialog
from pages.shared.evidence_outcome import is_evidence_outcome_selected
from pages.shared.jobs import describe_cost, render_job_result, start_job
from pages.shared.state import get_app_context, get_harness
from pages.shared.text import (
    escape_markdown,
    render_caption,
    render_empty_state,
    render_heading,
    show_errors,
)
from pages.views.compare.harnesses import (
    list_alternative_harnesses,
    load_if_path,
)
from pages.views.compare.result_picker import render_result_picker
from pages.views.compare.variant import show_variant_dialog
from pages.views.investigate.ablation import render_ablation_tab

__all__ = ["render_ablation_tab", "render_fix_test"]

_MAX_TITLE_LENGTH = 40
_EMPTY_STATE_TEXT = (
    "Pick a fix, or make a variant. It is run against the unchanged agent, on runs that failed "
    "and on runs that passed, so you see what it mends and what it breaks."
)


def render_fix_test(trace: Trace, harness: Harness, intervention: Intervention | None) -> None:
    available_fixes, picker_key = (
        _list_available_fixes(trace, harness, intervention),
        f"fixes-{trace.id}",
    )
    intervention_labels = [label for label, fix in available_fixes.items() if fix is intervention]
    if intervention_labels and st.session_state.get(f"{picker_key}-last") is not intervention:
        st.session_state[picker_key], st.session_state[f"{picker_key}-last"] = (
            intervention_labels,
            intervention,
        )
    elif set(selected_labels := st.session_state.get(picker_key, ())) - set(available_fixes):
        st.session_state[picker_key] = [
            label for label in selected_labels if label in available_fixes
        ]
    with st.container(horizontal=True, vertical_alignment="center", wrap=False):
        labels = st.multiselect(
            "Fixes to test",
            list(available_fixes),
            key=picker_key,
            placeholder="Pick one fix, or several" if available_fixes else "Make a variant to test",
            label_visibility="collapsed",
            persist_state="session",
        )
        if st.button("Make a variant", key="fix-variant", icon=":material/add:"):
            show_variant_dialog(trace, harness, picker_key)
        with st.popover("Runs"):
            max_failed = st.number_input(
                "Runs that failed, this one included", 1, 200, MAX_FAILED_RUNS
            )
            max_passed = st.number_input("Runs that passed", 0, 200, MAX_PASSED_RUNS)
            rollouts = st.number_input("Rollouts a run, for each arm", 5, 500, FIX_ROLLOUTS, 5)
        is_started = st.button("Test the fix", type="primary", disabled=not labels, key="fix-run")
    job = None
    if labels:
        with show_errors():
            fixes: list[Fix] = [load_if_path(available_fixes[label]) for label in labels]
            new_job = FixJob(
                trace,
                build_baseline([trace, *trace.siblings()], harness, get_harness),
                fixes,
                rollouts,
                max_failed=max_failed,
                max_passed=max_passed,
            )
            # A fix that is selected after others were tried needs a confirmation round.
            tested_keys = _load_results(trace, harness).keys()
            job = replace(new_job, confirm=bool(tested_keys - {new_job.result_key}))
    with st.container(horizontal=True, vertical_alignment="center", wrap=False):
        if job:
            with show_errors():
                run_count = min(len(job.runs), max_failed + max_passed)
                render_caption(
                    f"On {format_count(run_count, 'run')} of this file: {describe_cost(job)}"
                )
                if is_started:
                    start_job(job)
        result_key = render_result_picker(
            "fix",
            "Tested fixes",
            _list_result_labels(trace, harness),
            job.result_key if job else None,
            is_started=is_started,
        )
    job_key = FixJob.build_key(trace, harness, result_key)
    empty_text = (
        "This selection has not been tested yet. Press Test the fix." if job else _EMPTY_STATE_TEXT
    )
    render_job_result(
        job_key,
        partial(_render_result, trace, job_key),
        lambda: _load_results(trace, harness).get(result_key),
        render_empty=lambda: render_empty_state(empty_text, 220),
    )


def _load_results(trace: Trace, harness: Harness) -> dict[str, FixResult]:
    entries = list_fix_results(get_app_context().workspace, trace, harness)
    return {entry.key: entry.value for entry in entries}


def _list_result_labels(trace: Trace, harness: Harness) -> dict[str, str]:
    """Name the stored results, and the jobs that are running or stored none, by result key."""
    labels = {
        key: _describe_result(result) for key, result in _load_results(trace, harness).items()
    }
    for run in get_app_context().jobs.list_runs(FixJob):
        job = cast(FixJob, run.job)
        if job.key == FixJob.build_key(trace, harness, job.result_key) and (
            run.is_running or job.result_key not in labels
        ):
            titles = truncate_text(", ".join(map(get_fix_title, job.fixes)), _MAX_TITLE_LENGTH)
            labels = {job.result_key: labels.get(job.result_key, titles)} | labels
    return labels


def _describe_result(result: FixResult) -> str:
    trial = result.final
    title = trial.fix if len(result.trials) == 1 else f"Best of {len(result.trials)}: {trial.fix}"
    return f"{truncate_text(title, _MAX_TITLE_LENGTH)} · {result.headline}"


def _list_available_fixes(
    trace: Trace, harness: Harness, last_intervention: Intervention | None
) -> dict[str, Fix | Path]:
    available_fixes: dict[str, Fix | Path] = {}
    workspace = get_app_context().workspace
    cause = load_cause(workspace, trace, harness)
    cause_step = cause.step if cause else None
    ablations = list_ablations(workspace, trace, harness)
    for drivers in sorted(ablations, key=lambda drivers: drivers.step != cause_step):
        for driver in drivers.drivers[:2]:
            removal = create_removal_fix(driver.part, drivers.step)
            available_fixes[removal.description] = removal
    if cause and cause_step is not None and (alternative := cause.alternative):
        label = f"At step {cause_step}, force {describe_action(alternative.action, 60)}"
        available_fixes[label] = replace(
            do_action(cause_step, alternative.action), description=label
        )
    sample = find_sample(trace)
    for preset in sample.presets if sample else ():
        if preset.intervention.step < len(trace.steps):
            available_fixes[preset.label] = replace(preset.intervention, description=preset.label)
    if last_intervention is not None and last_intervention.kind != "resample":
        other_fixes = {
            label: fix
            for label, fix in available_fixes.items()
            if label != last_intervention.description
        }
        available_fixes = {last_intervention.description: last_intervention, **other_fixes}
    return (
        available_fixes
        | load_variants(get_app_context().workspace, trace)
        | list_alternative_harnesses(trace)
    )


def _render_result(trace: Trace, job_key: str, result: FixResult) -> None:
    with st.container(gap="xxsmall"):
        _render_result_body(trace, job_key, result)


def _render_result_body(trace: Trace, job_key: str, result: FixResult) -> None:
    trial, job = result.final, get_app_context().jobs.get(job_key)
    is_running = bool(job and job.is_running)
    with st.container(horizontal=True, vertical_alignment="center", wrap=False):
        render_heading(f"{truncate_text(trial.fix, 70)} · {result.headline}")
        if not is_running:
            if st.button("Each run", type="tertiary", size="small", icon=":material/list:"):
                _show_runs_dialog(trial)
            _render_export_button(trace, result)
    render_caption(trial.detail)
    st.html(build_trial_html(trial))
    if result.notes and not is_running:
        render_caption(" ".join(result.notes))
    if len(result.trials) > 1:
        st.html(build_candidates_html(result.trials))
    if trial.variant and trial.variant.name:
        render_caption(f"{trial.fix}: {', '.join(trial.variant.changes)}")
    render_caption(f"{trial.provenance} · {result.spend}")


def _render_export_button(trace: Trace, result: FixResult) -> None:
    if not result.final.helps or result.verdict not in ("works", "unguarded"):
        return
    workspace = get_app_context().workspace
    harness_path = None if get_app_context().is_demo else get_assigned_harness(workspace, trace)
    if harness_path is None and (
        RUN_ORIGINS.load(workspace, trace.id, "") or not find_sample(trace)
    ):
        harness_path = "harness.toml"
    source, problem = "", None
    try:
        runs = [workspace.load_trace(run.run_id) for run in result.final.runs]
        source = generate_pytest_source(result, runs, harness_path)
    except InputError as error:
        problem = escape_markdown(str(error))
    if is_evidence_outcome_selected():
        problem = "The test would use the harness's own outcome. Test the fix under that outcome."
    st.download_button(
        "Export as pytest",
        source,
        f"test_fix_{trace.id[:6]}.py",
        "text/x-python",
        help=problem or "It fails before the fix and passes after it, with 1% false alarms.",
        disabled=problem is not None,
        on_click="ignore",
        icon=":material/download:",
        size="small",
    )


@define_dialog("The fix on each run", width="large")
def _show_runs_dialog(trial: Trial) -> None:
    st.html(build_trial_runs_html(trial))
    ranked_runs = sorted(trial.runs, key=lambda run: (run.drop <= 0, -abs(run.drop)))
    titled_examples = [(run.title, run.example) for run in ranked_runs if run.example]
    examples = {
        f"{number}. {'Fixed' if example.is_fixed else 'Broken'}: {title}": example
        for number, (title, example) in enumerate(titled_examples, 1)
    }
    if examples:
        example = examples[st.selectbox("Read a pair of rollouts", list(examples))]
        control = Trace(example.control, example.opening[0], passed=not example.is_fixed)
        fixed = Trace(example.fixed, example.opening[1], passed=example.is_fixed)
        render_aligned_runs(control, fixed, ("the control", "the fixed agent"), height=360)
