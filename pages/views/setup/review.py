"""Check the harness before any large job: preview the outcome rule, do a dry run, and save."""

import re
from collections import Counter
from functools import partial
from html import escape

import streamlit as st

from car_core.charts.outcomes import build_bar_html
from car_core.errors import CarError
from car_core.harness import Harness
from car_core.harness_file import build_harness, to_toml
from car_core.harness_file.agreement import Agreement, measure_agreement
from car_core.harness_file.editing import to_model
from car_core.harness_file.marking import is_mark_file
from car_core.jobs.check import CheckJob
from car_core.jobs.dry_run import DryRunJob, DryRunResult
from car_core.models.endpoints import resolve_api_key
from car_core.scenarios import find_sample
from car_core.text import format_count
from car_core.trace import truncate_text
from car_core.workspace.deletion import MARK_PREFIX
from car_core.workspace.harnesses import get_assigned_harness, list_harness_files
from pages.shared.jobs import render_cost, render_job_result, start_job
from pages.shared.state import get_app_context, open_page, select_run
from pages.shared.text import (
    escape_markdown,
    render_caption,
    render_heading,
    render_headline,
    render_notice,
    show_errors,
)
from pages.views.setup.agent import warn_of_missing_prompt
from pages.views.setup.draft import HarnessDraft, apply_harness
from pages.views.setup.fidelity import render_check

_MAX_LISTED = 20
_USER_CALLS = re.compile(r"^Left out: .* calls? by the user")


def render_setup_status(draft: HarnessDraft) -> None:
    """Render the harness's status, the next step and any warnings."""
    file, trace, api_key_error = draft.file, draft.trace, _get_api_key_error(draft)
    if draft.is_saved and draft.source_path:
        render_headline(f"This run replays with {draft.source_path.name}.")
    elif draft.source_path:
        render_headline(f"Your changes to {draft.source_path.name} are not saved yet.")
    elif find_sample(trace):
        render_headline(
            "This sample needs no setup. To replay it with your own model, make a harness."
        )
    elif not _has_policy(draft):
        render_headline("Choose the model that will play the agent.")
    elif file.outcome is None:
        render_headline("Now say what counts as a pass, under Outcome.")
    elif api_key_error:
        render_headline("The harness cannot run until its model has a key.")
    else:
        render_headline("The harness is ready. Test it, then save it.")
    if draft.load_error:
        render_notice(draft.load_error, "warning")
    if api_key_error:
        render_notice(api_key_error, "warning")
    if _has_unscored_user_calls(draft):
        render_notice(
            "In this log the user calls tools too. A replay does not run those calls, and the "
            "reference rule sees only the agent's writes, so it can pass a run that left the "
            "problem unsolved. Check the preview, or choose a judge under Outcome.",
            "warning",
        )
    warn_of_missing_prompt(draft, "under Prompt")


def _get_api_key_error(draft: HarnessDraft) -> str | None:
    if get_app_context().is_demo:
        return None
    file = draft.file
    tables = file.policy, file.simulator, file.user, file.outcome.judge if file.outcome else None
    try:
        for table in tables:
            if table and (model := to_model(table)):
                resolve_api_key(model)
    except CarError as error:
        return str(error)
    return None


def _has_unscored_user_calls(draft: HarnessDraft) -> bool:
    rules = draft.file.outcome.rules if draft.file.outcome else []
    notes = (note for run in draft.runs for note in run.notes)
    return any(r.writes_equal == "reference" for r in rules) and any(map(_USER_CALLS.search, notes))


def render_review(draft: HarnessDraft) -> None:
    sections = _render_outcome_preview, _render_check, _render_dry_run, _render_save_form
    for render_section in sections:
        with st.container(border=True, gap="xsmall"), show_errors():
            render_section(draft)


def render_file_section(draft: HarnessDraft) -> None:
    workspace, trace = get_app_context().workspace, draft.trace
    text = to_toml(draft.file)
    render_caption(
        "The command line reads the same file: car-workbench attribute RUNS --harness FILE"
    )
    st.code(text, "toml", height=min(360, 40 + 22 * text.count("\n")), wrap_lines=True)
    if draft.source_path:
        render_caption(f"{'Saved as' if draft.is_saved else 'Started from'} {draft.source_path}")
    with st.container(horizontal=True, vertical_alignment="bottom"):
        name = f"{draft.default_name}.toml"
        st.download_button("Download", text, name, on_click="ignore", icon=":material/download:")
        if get_app_context().is_demo:
            return
        if other_paths := [
            path
            for path in list_harness_files(workspace)
            if path != draft.source_path and not path.name.startswith(MARK_PREFIX)
        ]:
            st.selectbox(
                "Use another saved harness",
                other_paths,
                None,
                lambda path: path.stem,
                placeholder="Use another saved harness",
                key=(key := draft.build_key("other")),
                on_change=lambda: apply_harness(trace, st.session_state[key]),
                label_visibility="collapsed",
            )
        if find_sample(trace) and get_assigned_harness(workspace, trace):
            st.button("Go back to the sample's harness", on_click=apply_harness, args=(trace, None))


def _has_policy(draft: HarnessDraft) -> bool:
    return bool(draft.file.policy.model or draft.file.policy.python)


def _render_outcome_preview(draft: HarnessDraft) -> None:
    result = measure_agreement(draft.file, draft.runs)
    if result is None:
        render_heading("Outcome preview")
        if draft.file.outcome:
            render_caption("Only rules are previewed. The test replay tries this outcome.")
        else:
            render_caption("Add a rule under Outcome to see at once how it scores the loaded runs.")
        return
    render_heading(result.sentence)
    checked = result.held_out if result.held_out and result.held_out.rate.trials else result
    if checked.rate.trials > 1:
        st.html(build_bar_html(checked.rate, "passed"))
        failed_count = len(result.scored_runs) - result.pass_count
        render_caption(f"It passes {result.pass_count} and fails {failed_count}.")
    if result.scored_runs and result.unscored_count:
        render_caption(f"Left out, with no reference actions: {result.unscored_count}.")
    if withheld_tasks := {run.task_id for run, _ in result.withheld_runs}:
        render_caption(
            f"It is withheld for {format_count(len(withheld_tasks), 'task')}, where it "
            "contradicts a recorded outcome."
        )
    for run, reason in result.withheld_runs:
        if run.id == draft.trace.id:
            render_notice(reason, "warning")
    if run_outcome := result.get_outcome(draft.trace):
        if run_outcome.passed and draft.trace.passed is not True:
            render_notice(
                "The rule passes this run, so there would be no failure to explain.", "warning"
            )
        else:
            render_caption(
                "It passes this run."
                if run_outcome.passed
                else f"It fails this run. {run_outcome.reason}"
            )
    if checked.disagreements:
        _render_disagreements(checked)


def _render_disagreements(result: Agreement) -> None:
    with st.popover(f"See the {len(result.disagreements)} where it differs", type="tertiary"):
        for run, outcome in result.disagreements[:_MAX_LISTED]:
            verdict = "recorded as failed, and passes" if outcome.passed else "passed, and fails"
            label = escape_markdown(f"{truncate_text(run.title, 50)}: {verdict} the rule")
            if st.button(label, key=f"differs-{run.id}", type="tertiary", size="small"):
                select_run(run.id)
                open_page("investigate")


def _render_check(draft: HarnessDraft) -> None:
    if get_app_context().is_demo or not _has_policy(draft):
        render_heading("Fidelity check")
        render_caption("With a model chosen, the replay is compared with the recording.")
        return
    render_check(CheckJob(draft.trace, _build_harness(draft)), draft)


def _render_dry_run(draft: HarnessDraft) -> None:
    if get_app_context().is_demo or not _has_policy(draft):
        render_heading("Test replay")
        render_caption(
            "With a model chosen, a few redraws show how closely it follows the recording."
        )
        return
    context, job = get_app_context(), DryRunJob(draft.trace, _build_harness(draft))
    run = context.jobs.get(job.key)
    with st.container(horizontal=True, vertical_alignment="center", wrap=False):
        is_running = bool(run and run.is_running)
        is_clicked = st.button("Test replay", icon=":material/play_arrow:", disabled=is_running)
        render_cost(job)
    if is_clicked:
        start_job(job)
    render_job_result(
        job.key, partial(_render_dry_run_result, job.key), partial(job.load, context.workspace)
    )


def _build_harness(draft: HarnessDraft) -> Harness:
    return build_harness(draft.file, get_app_context().workspace.directory)


def _render_dry_run_result(job_key: str, result: DryRunResult) -> None:
    job = get_app_context().jobs.get(job_key)
    if not result.resampled_turns and job and (job.error or job.is_running):
        return
    render_heading(result.sentence)
    counts = Counter(
        (redraw.step, redraw.matches, redraw.action) for redraw in result.resampled_turns
    )
    rows = (
        f'<div class="car-redraw"><b>{"✓" if matches else "✕"}</b> step {step} · {count}× '
        f"<code>{escape(action)}</code></div>"
        for (step, matches, action), count in counts.items()
    )
    if counts:
        st.html(f'<div class="car-redraws">{"".join(rows)}</div>')
    if job and job.is_running:
        return
    for warning in result.warnings:
        render_notice(warning, "warning")
    if (full_rollout := result.full_rollout) and full_rollout.outcome:
        render_caption(
            f"A whole rollout from step {full_rollout.keep} ended as: {full_rollout.outcome.name}."
        )
    render_caption(f"{result.provenance} · {result.spend}")
    render_caption(f"Finding the decisive step alone would take {result.attribution_estimate}.")


def _render_save_form(draft: HarnessDraft) -> None:
    if get_app_context().is_demo:
        render_caption("The demo saves nothing. You can download the harness under File.")
        return
    is_complete = _has_policy(draft) and draft.file.outcome is not None
    with st.container(horizontal=True, vertical_alignment="bottom", wrap=False):
        name = st.text_input(
            "Name", draft.default_name, key=draft.build_key("name", draft.save_count)
        )
        is_clicked = st.button(
            "Save", type="secondary" if draft.is_saved else "primary", disabled=not is_complete
        )
        if draft.is_saved and st.button("Investigate", type="primary"):
            open_page("investigate")
    is_mark = is_mark_file(draft.file)
    whole_file = len(draft.runs) > 1 and st.checkbox(
        escape_markdown(
            f"Use it for every run of {truncate_text(draft.trace.source or 'the file', 40)}"
        ),
        draft.is_for_whole_file,
        key=draft.build_key("whole", draft.save_count, is_mark),
        disabled=is_mark,
        help="A mark applies to its own run only." if is_mark else "Marked runs keep their marks.",
    )
    if not is_complete:
        render_caption("A harness needs a model and an outcome.")
    if is_clicked:
        draft.save(name, whole_file)
        st.rerun()
