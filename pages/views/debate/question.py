"""Debate one question, typed or taken from the samples."""

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from car_core.debate import RUNGS, Debate, Panel, Question
from car_core.jobs.debate import DebateQuestionJob, load_debates
from car_core.scenarios.debaters import create_scripted_panel, get_sample_questions
from car_core.trace import truncate_text
from pages.shared.header import render_budget_control
from pages.shared.job_lookup import find_job_key
from pages.shared.jobs import start_job
from pages.shared.state import get_app_context
from pages.shared.text import render_caption, render_empty_state, render_notice, show_errors
from pages.views.debate.panel import (
    load_selected_panel,
    render_cost_estimate,
    render_live_or_stored,
    render_models_button,
    render_start_buttons,
    render_stored_result_picker,
)
from pages.views.debate.turns import render_conclusion, render_turns_and_stances


def render_question_view(header: DeltaGenerator, controls: DeltaGenerator) -> None:
    with header, st.container(horizontal=True, vertical_alignment="center", wrap=False):
        sample = _render_sample_picker()
        render_budget_control()
    question = _render_question_form(sample)
    job_key = find_job_key(lambda job: isinstance(job, DebateQuestionJob))

    def build_job(panel: Panel) -> DebateQuestionJob | None:
        return DebateQuestionJob(panel, question) if question else None

    with controls:
        sample_panel = create_scripted_panel([question]) if question else None
        if (panel := render_start_buttons(job_key, sample_panel)) and (job := build_job(panel)):
            start_job(job)
            st.query_params.pop("debate", None)
            st.rerun()
        render_models_button(is_next_step=not (load_selected_panel() or sample_panel))
        render_cost_estimate(build_job)
        stored_debates = {
            debate.key: debate for debate in load_debates(get_app_context().workspace, None)
        }
        key = render_stored_result_picker(
            "debate", {k: truncate_text(debate.title, 70) for k, debate in stored_debates.items()}
        )
    if panel and not question:
        render_notice("There is no question to debate yet. Pick or type one above.", "warning")
    render_live_or_stored(job_key, _render_result, stored_debates.get(key or ""))


def _render_sample_picker() -> Question | None:
    samples = {sample.id: sample for sample in get_sample_questions()}
    sample_id = st.selectbox(
        "Sample question",
        list(samples),
        None,
        format_func=lambda key: f"{RUNGS[samples[key].rung or 1].title()}: {samples[key].question}",
        placeholder="Pick a sample question, or type your own below",
        label_visibility="collapsed",
    )
    return samples.get(sample_id or "")


def _render_question_form(sample: Question | None) -> Question | None:
    text = st.text_area(
        "Question",
        sample.text.replace("\n\n", "\n") if sample else "",
        placeholder="Say what causes what, give the numbers, and ask a yes-or-no question.",
        key=f"question-{sample and sample.id}",
        height=110,
        label_visibility="collapsed",
    )
    if sample and text.split() == sample.text.split():
        return sample  # an edited sample may have another answer
    with show_errors():
        return Question(text) if text.strip() else None
    return None


def _render_result(debate: Debate | None) -> None:
    if debate is None:
        hint = "Pick or type a question, then start the debate. Samples also run with no model."
        return render_empty_state(hint, 260)
    return render_question_debate(debate)


def render_question_debate(debate: Debate) -> None:
    render_caption(debate.title)
    render_conclusion(debate)
    if debate.verification_note:
        is_correct = debate.answer == debate.gold
        render_notice(
            debate.verification_note,
            "success" if is_correct and debate.ending == "agreed" else "warning",
        )
    render_turns_and_stances(debate)
