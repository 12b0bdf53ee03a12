"""The Beliefs page's controls: freeze a run's candidate answers and start scoring jobs."""

from contextlib import suppress
from functools import partial

import streamlit as st

from car_core.beliefs import GIVEN, REPLAY, Question
from car_core.beliefs.channels import DEFAULT_CHANNEL, list_audit_channel_names
from car_core.beliefs.provided import has_beliefs, load_provided_beliefs, read_side_file
from car_core.beliefs.question import (
    build_question,
    create_no_candidates_error,
)
from car_core.beliefs.states import DEFAULT_STATE_CHARACTERS, MIN_STATE_CHARACTERS
from car_core.errors import InputError
from car_core.jobs.beliefs import ProposeCandidatesJob, ScoreBeliefsJob
from car_core.jobs.beliefs_inputs import find_outcome_question
from car_core.jobs.beliefs_results import (
    PROPOSALS,
    load_question,
    save_provided_beliefs,
    save_question,
)
from car_core.models import Model
from car_core.trace import Trace
from pages.shared.jobs import describe_cost, render_job_result, render_redraw_button, start_job
from pages.shared.model_form import render_model_form
from pages.shared.state import get_app_context, open_page
from pages.shared.text import escape_markdown, render_caption, show_errors
from pages.views.beliefs.jobs import BeliefContext
from pages.views.beliefs.plot import render_replay_button

_AUDIT = "All channels (audit)"
_NO_GOLD = ""


def render_belief_controls(context: BeliefContext) -> None:
    score_popover = st.popover(
        "Score",
        icon=":material/play_arrow:",
        key=f"score-{_get_popover_version()}",
        on_change="rerun",
    )
    candidates_popover = st.popover(
        "Candidates",
        icon=":material/list:",
        key=f"edit-{_get_popover_version()}",
        on_change="rerun",
    )
    if score_popover.open:
        with score_popover, st.container(width=520):
            _render_scoring_tabs(context)
    if candidates_popover.open:
        with candidates_popover, st.container(width=460), show_errors():
            _render_candidates_editor(context)


def resolve_question(context: BeliefContext) -> Question | None:
    """Return the frozen question, else one built from the outcome's labels, else None."""
    if context.question or context.harness is None:
        return context.question
    return find_outcome_question(context.trace, context.harness, get_app_context().workspace)


def _get_popover_version() -> int:
    return int(st.session_state.get("beliefs_round", 0))


def _close_popovers(**query_params: str) -> None:
    """Close the popovers by changing their widget keys, set `query_params`, and rerun."""
    st.session_state["beliefs_round"] = _get_popover_version() + 1
    st.query_params.update(query_params)
    st.rerun()


def _render_scoring_tabs(context: BeliefContext) -> None:
    evaluator, replay, file = st.tabs(["With an evaluator", "By replay", "From a file"])
    with evaluator, show_errors():
        _render_evaluator_form(context)
    with replay, show_errors():
        render_caption(
            "The share of redraws that end on each answer. It needs no log-probabilities."
        )
        if job := context.build_replay_job():
            rollouts_per_step = st.number_input(
                "Rollouts a step", 1, 2000, job.rollouts_per_step, 10
            )
            render_replay_button(
                context, "Draw", rollouts_per_step, partial(_close_popovers, channel=REPLAY)
            )
        elif st.button("Set up a harness"):
            open_page("setup")
    with file, show_errors():
        _render_beliefs_upload(context)


def _render_evaluator_form(context: BeliefContext) -> None:
    model = render_model_form(
        "evaluator", st.session_state.get("evaluator"), show_temperature=False
    )
    if model is None:
        return
    st.session_state["evaluator"] = model
    if (question := resolve_question(context)) is None:
        raise create_no_candidates_error(
            context.trace, "List some under Candidates, or have this model propose them there."
        )
    names = [_AUDIT, *list_audit_channel_names(len(question.candidates))]
    with st.container(horizontal=True):
        name = st.selectbox("Channel", names, names.index(DEFAULT_CHANNEL), key="score-channel")
        limit = st.number_input(
            "Characters of a state", MIN_STATE_CHARACTERS, None, DEFAULT_STATE_CHARACTERS, 1000
        )
    runs = [(context.trace, question)]
    other_runs = [
        (t, q) for t, q in _list_runs_with_questions(context.trace) if t.id != context.trace.id
    ]
    if other_runs and st.checkbox(
        f"Also the other runs of this file with candidates ({len(other_runs)})"
    ):
        runs += other_runs
    allow_leaks = st.checkbox("Score a rationale even if it speaks of a letter or the gold")
    is_audit = name == _AUDIT
    job = ScoreBeliefsJob(model, runs, None if is_audit else [name], limit, allow_leaks)
    label = f"Score: {describe_cost(job)}"
    if st.button(
        escape_markdown(label), type="primary", help="Less, where states are equal or stored."
    ):
        start_job(job)
        _close_popovers(
            view="channels" if is_audit else "steps",
            channel=DEFAULT_CHANNEL if is_audit else name,
        )
    if job.load(get_app_context().workspace):
        render_redraw_button(job, "Redraw the stored scores")


def _list_runs_with_questions(trace: Trace) -> list[tuple[Trace, Question]]:
    runs = []
    for other in trace.siblings():
        with suppress(InputError):  # the error is reported when that run is selected
            if other.steps and (question := load_question(get_app_context().workspace, other)):
                runs.append((other, question))
    return runs


def _render_beliefs_upload(context: BeliefContext) -> None:
    render_caption("JSON lines, each with trajectory_id, step_id, belief_before and belief_after.")
    if get_app_context().is_demo or not (file := st.file_uploader("A file of beliefs")):
        return
    if (question := resolve_question(context)) is None:
        raise create_no_candidates_error(context.trace, "List them under Candidates first.")
    runs = {
        t.id: (t, q)
        for t, q in [*_list_runs_with_questions(context.trace), (context.trace, question)]
    }
    lines = read_side_file(file.getvalue(), file.name, [trace for trace, _ in runs.values()])
    results = [
        load_provided_beliefs(*run, lines) for run in runs.values() if has_beliefs(run[0], lines)
    ]
    save_provided_beliefs(get_app_context().workspace, results)
    _close_popovers(channel=GIVEN)


def _render_candidates_editor(context: BeliefContext) -> None:
    trace, state_key = context.trace, f"proposal-{context.trace.id}"

    def render_form(question: Question | None) -> None:
        if question is not None:
            is_frozen = question is context.question
            render_caption(
                f"{'Frozen' if is_frozen else 'Not frozen yet'}. From {question.origin}."
            )
        candidate_lines = "\n".join(map(str, question.candidates)) if question else ""
        text = st.text_area("One a line, as `id` or `id: meaning`", candidate_lines, height=150)
        ids = [line.partition(": ")[0].strip() for line in text.splitlines() if line.strip()]
        gold = st.selectbox(
            "Right answer (no model sees it)",
            options := list(dict.fromkeys([_NO_GOLD, *ids])),
            options.index(question.gold) if question and question.gold in ids else 0,
            format_func=lambda name: name or "Not known",
        )
        if st.button("Freeze these candidates", type="primary"):
            save_question(
                get_app_context().workspace, trace, build_question(trace, text, gold or None)
            )
            st.session_state.pop(state_key, None)
            _close_popovers()

    def render_current_question() -> None:
        workspace = get_app_context().workspace
        render_form(resolve_question(context) or PROPOSALS.load_latest(workspace, trace.id))

    if job_key := st.session_state.get(state_key):
        render_job_result(job_key, render_form, render_empty=render_current_question)
    else:
        render_current_question()
    model: Model | None = st.session_state.get("evaluator")
    if model is None:
        render_caption("To have a model propose them, first name an evaluator under Score.")
    elif st.button(escape_markdown(f"Ask {model.model} to propose some (1 call)")):
        st.session_state[state_key] = start_job(ProposeCandidatesJob(trace, model)).job.key
        st.rerun()
