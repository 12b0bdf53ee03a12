"""The panel beside the step list. It is a fragment, so selecting a step reruns only this panel."""

import streamlit as st

from car_core.charts.conversation import build_conversation_html
from car_core.charts.redraws import build_redraws_html
from car_core.trace import Message, Step, Trace, as_text
from pages.shared.conversation import render_conversation
from pages.shared.dialogs import define_dialog
from pages.shared.header import require_harness
from pages.shared.state import get_current_step
from pages.shared.text import render_caption, render_heading, render_notice, show_errors
from pages.views.investigate.cause import load_stored_cause
from pages.views.investigate.experiments import render_experiment_history, render_intervention_tab
from pages.views.investigate.steps import STEP_LIST_HEIGHT, STEP_PANEL_KEY, get_evidence_flags
from pages.views.investigate.subject import InvestigationContext

VIEWS = ("What if", "Why here?", "Test a fix", "Experiments")

_BODY_HEIGHT = STEP_LIST_HEIGHT - 36
_MAX_MESSAGES = 400


@st.fragment(key=STEP_PANEL_KEY)
def render_step_panel(subject: InvestigationContext) -> None:
    trace = subject.trace
    step = trace.steps[get_current_step(trace)]
    with st.container(gap="xsmall"), show_errors():
        with st.container(horizontal=True, vertical_alignment="center", wrap=False):
            render_heading(f"Step {step.index}")
            if st.button("Whole context", type="tertiary", size="small", icon=":material/forum:"):
                _show_context_dialog(trace, step)
            if st.button("Raw JSON", type="tertiary", size="small", icon=":material/data_object:"):
                _show_json_dialog(trace, step)
            view = st.segmented_control(
                "View",
                VIEWS,
                default=VIEWS[0],
                required=True,
                key="view",
                bind="query-params",
                size="small",
                label_visibility="collapsed",
            )
        if view == "What if":
            left, right = st.columns([2, 3])
            with (
                left,
                st.container(height=_BODY_HEIGHT, border=False, gap="xsmall", key="step_detail"),
            ):
                _render_step_detail(subject, step)
            with (
                right,
                st.container(height=_BODY_HEIGHT, border=False, gap="xsmall", key="what_if"),
            ):
                _render_intervention(subject, step)
        else:
            with st.container(height=_BODY_HEIGHT, border=False, gap="xsmall"):
                _render_secondary_view(subject, step, view)


def _render_step_detail(subject: InvestigationContext, step: Step) -> None:
    trace = subject.trace
    previous_step = trace.steps[step.index - 1] if step.index else None
    input_messages = trace.messages[previous_step.start + 1 if previous_step else 0 : step.start]
    if trace.opening and not previous_step:  # few-shot examples appear only in the context dialog
        input_messages = input_messages[trace.opening :] or input_messages[-1:]
    sections = [
        ("What it saw last", input_messages[-6:]),
        ("What it did", [step.message]),
        ("What came back", trace.messages[step.start + 1 : step.end][:_MAX_MESSAGES]),
    ]
    for finding in get_evidence_flags(subject).get(step.index, ()):
        render_notice(f"⚑ {finding}", "warning")
    parts = [_build_section_html(title, messages) for title, messages in sections if messages]
    cause = load_stored_cause(subject)
    if cause and cause.step == step.index and cause.redraws:
        parts.insert(0, f'<div class="car-section">Its redraws</div>{build_redraws_html(cause)}')
    st.html("".join(parts))
    for match in cause.commitment.action_match if cause and cause.commitment else ():
        if match.step == step.index:
            render_caption(str(match))


def _build_section_html(title: str, messages: list[Message]) -> str:
    return f'<div class="car-section">{title}</div>{build_conversation_html(messages, None)}'


def _render_intervention(subject: InvestigationContext, step: Step) -> None:
    if subject.harness is not None:
        render_intervention_tab(subject, step)
    else:
        render_notice(
            "To try a change here, set up a harness: which model plays the agent, and what "
            "counts as a pass. Or mark this action as the bad one, and see how often it recurs."
        )
    if subject.harness is None or subject.trace.passed is None:
        from pages.views.setup.mark import render_mark_button

        render_mark_button(subject.trace, step.index)


def _render_secondary_view(subject: InvestigationContext, step: Step, view: str | None) -> None:
    harness = subject.harness or require_harness(subject.trace)
    if harness is None:
        return
    if view == "Experiments":
        render_experiment_history(subject)
        return
    from pages.views.investigate.fix import render_ablation_tab, render_fix_test

    if view == "Why here?":
        render_ablation_tab(subject.trace, harness, step.index)
    else:
        render_fix_test(
            subject.trace, harness, st.session_state.get(subject.build_key("last intervention"))
        )


@define_dialog("All that the agent saw", width="large")
def _show_context_dialog(trace: Trace, step: Step) -> None:
    start = 0
    if step.start > _MAX_MESSAGES:
        first_step = st.number_input("From step", 0, step.index, max(0, step.index - 50))
        start = trace.steps[first_step].start if first_step else 0
    visible_messages = trace.messages[start : min(step.start, start + _MAX_MESSAGES)]
    first_step_index = sum(earlier_step.start < start for earlier_step in trace.steps)
    render_conversation(
        visible_messages, first_step_index, height=520, opening=max(0, trace.opening - start)
    )


@define_dialog("The step's messages", width="large")
def _show_json_dialog(trace: Trace, step: Step) -> None:
    st.json(as_text(trace.messages[step.start : step.end]))
