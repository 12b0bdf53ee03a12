"""Debate the selected run, and test the conclusion by replay."""

from collections.abc import Sequence
from html import escape

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from car_core.charts.outcomes import build_bar_html
from car_core.debate import ClaimCheck, Debate, Panel
from car_core.harness import Harness
from car_core.jobs.debate import ClaimCheckJob, DebateRunJob, load_checks, load_debates
from car_core.scenarios.debaters import create_scripted_panel, get_sample_run
from car_core.scenarios.installation import add_samples
from car_core.trace import Trace, truncate_text
from pages.shared.header import render_run_header
from pages.shared.job_lookup import find_job_key
from pages.shared.jobs import (
    describe_cost,
    render_job_result,
    render_job_status,
    render_redraw_button,
    start_job,
)
from pages.shared.state import get_app_context, get_harness, open_page, select_run
from pages.shared.text import (
    render_caption,
    render_empty_state,
    render_headline,
    render_notice,
    show_errors,
)
from pages.views.debate.panel import (
    is_running,
    load_selected_panel,
    render_cost_estimate,
    render_live_or_stored,
    render_models_button,
    render_start_buttons,
    render_stored_result_picker,
)
from pages.views.debate.turns import build_step_url, render_conclusion, render_turns_and_stances

_VERDICT_STYLES = {"confirmed": "success", "refuted": "error", "cannot tell": "warning"}


def render_run_view(header: DeltaGenerator, controls: DeltaGenerator) -> None:
    with header:
        trace = render_run_header()
    if not trace.steps:
        render_notice("This run has no model turn, so there is no step to blame. Pick another run.")
        return
    harness = None
    with show_errors():
        harness = get_harness(trace)
    job_key = find_job_key(lambda job: isinstance(job, DebateRunJob) and job.trace.id == trace.id)
    check_job_key = find_job_key(
        lambda job: isinstance(job, ClaimCheckJob) and job.trace.id == trace.id
    )
    with controls:
        _render_controls(trace, harness, job_key)
        stored = {debate.key: debate for debate in load_debates(get_app_context().workspace, trace)}
        key = render_stored_result_picker(
            "debate",
            {key: _format_debate_label(stored_debate) for key, stored_debate in stored.items()},
        )

    def render_result(debate: Debate | None) -> None:
        if debate is None:
            return _render_empty_view(trace, is_running(job_key))
        render_conclusion(debate)
        if debate.blamed_steps:
            _render_replay_check(trace, harness, debate, check_job_key)
        return render_turns_and_stances(debate, trace.id)

    selected_debate = stored.get(key or "")
    if is_running(check_job_key) and not is_running(job_key):
        render_job_result(
            check_job_key,
            lambda _: render_result(selected_debate),
            render_empty=lambda: render_result(selected_debate),
            show_status=False,
        )
    else:
        render_live_or_stored(job_key, render_result, selected_debate)


def _render_controls(trace: Trace, harness: Harness | None, job_key: str) -> None:
    sample_panel = create_scripted_panel(trace)
    buttons = st.container(horizontal=True, width="content")
    render_models_button(is_next_step=not (load_selected_panel() or sample_panel))
    with st.popover("Options", icon=":material/tune:"):
        problem = st.text_area(
            "What went wrong (optional)",
            placeholder="The debaters see only the conversation, unless you tell them.",
            max_chars=2000,
            key=f"problem-{trace.id}",
        )
        evidence = st.checkbox("Give them the evidence", key="debate-evidence")
        render_caption(
            "They get the replay's result, found first, and the ledger's findings."
            if harness
            else "They get the ledger's findings. With a harness they would get a replay's too."
        )
        seed = st.number_input("Seed", 0, help="Another seed gives another debate.")

    def build_job(panel: Panel) -> DebateRunJob:
        return DebateRunJob(panel, trace, problem, evidence, harness, seed=seed)

    with buttons:
        panel = render_start_buttons(job_key, sample_panel)
    if panel:
        start_job(build_job(panel))
        st.query_params.pop("debate", None)
        st.rerun()
    render_cost_estimate(build_job)


def _format_debate_label(debate: Debate) -> str:
    outcome = (
        f"step {debate.step}" if debate.ending == "agreed" else debate.ending.replace("_", " ")
    )
    return f"{outcome.capitalize()} · {truncate_text(' and '.join(debate.models), 60)}"


def _render_empty_view(trace: Trace, is_preparing: bool) -> None:
    render_headline(
        "Two models argue over which step caused this failure. Replay can then test them."
    )
    if is_preparing:
        render_empty_state("The first turn has not arrived yet.", 260)
    elif create_scripted_panel(trace):
        render_empty_state(
            "Run the scripted debate to see one with no model, or choose two models.", 260
        )
    else:
        step = "Start the debate" if load_selected_panel() else "Choose two models"
        hint = (
            "This demo has no models."
            if get_app_context().is_demo
            else f"{step}. It needs no harness."
        )
        render_empty_state(hint, 260)
        if st.button("Open the scripted sample"):
            if not get_app_context().workspace.has_run(get_sample_run().id):
                add_samples(get_app_context().workspace, [get_sample_run()])
            select_run(get_sample_run().id)
            st.rerun()


def _render_replay_check(
    trace: Trace, harness: Harness | None, debate: Debate, job_key: str
) -> None:
    stored = load_checks(get_app_context().workspace, trace, harness) if harness else {}
    checks = [stored[step] for step in debate.blamed_steps if step in stored]
    for check in checks:
        st.html(_build_check_html(check, trace.id))
    if job := get_app_context().jobs.get(job_key):
        render_job_status(job)
    unchecked_steps = [k for k in debate.blamed_steps if k not in stored or stored[k].partial]
    if unchecked_steps and is_running(job_key):
        render_notice(debate.verification_note, "warning")
    elif unchecked_steps:
        with st.container(horizontal=True, vertical_alignment="center", wrap=False):
            _render_check_button(trace, harness, debate, unchecked_steps)
    elif harness and not is_running(job_key):
        render_redraw_button(ClaimCheckJob(trace, harness, debate.blamed_steps), "Redraw the check")


def _render_check_button(
    trace: Trace, harness: Harness | None, debate: Debate, steps: Sequence[int]
) -> None:
    if harness is None:
        render_notice(
            f"{debate.verification_note} To test it, this run needs a harness.", "warning"
        )
        if not get_app_context().is_demo and st.button("Set up a harness"):
            open_page("setup")
        return
    job = ClaimCheckJob(trace, harness, steps)
    render_notice(
        f"{debate.verification_note} A test takes {describe_cost(job)}. "
        "Stored rollouts are reused.",
        "warning",
    )
    if st.button("Check by replay", type="primary", icon=":material/science:"):
        start_job(job)
        st.rerun()


def _build_check_html(check: ClaimCheck, run_id: str) -> str:
    cause, link = check.cause, ""
    rates = {
        f"Step {check.step} redrawn": check.redrawn,
        f"Step {check.step} kept": check.kept,
        f"Redrawn, with step {cause.verdict.step} kept": check.alone,
    }
    if cause.step is not None:
        rates.setdefault(f"Step {cause.step} redrawn", cause.verdict.rescue[cause.step])
        link = (
            f' · <a href="{build_step_url(run_id, cause.step)}">Investigate step {cause.step}</a>'
        )
    bars = "".join(
        f'<span class="car-label">{name}</span>{build_bar_html(rate, "passed")}'
        for name, rate in rates.items()
        if rate and rate.trials
    )
    title = '<span></span><span class="car-who">Runs that go well</span>' if bars else ""
    source = " · ".join([*check.provenance.labels, str(check.spend)])
    return (
        f'<div class="car-notice {_VERDICT_STYLES[check.verdict]} debate-check" role="status">'
        f'<div><div class="car-headline">{escape(check.headline)}</div>'
        f"{escape(' '.join([check.explanation, *check.remarks]))}"
        f'<div class="car-caption">{escape(source)}{link}</div></div>'
        f'<div class="car-bars">{title}{bars}</div></div>'
    )
