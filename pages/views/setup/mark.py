"""Mark an action as the bad one, so that a log with no outcome can be replayed."""

from contextlib import suppress

import streamlit as st

from car_core.errors import CarError
from car_core.harness import Rule
from car_core.harness_file import marking
from car_core.harness_file.editing import read_with_absolute_paths
from car_core.trace import Step, Trace, describe_action, truncate_text
from car_core.workspace.deletion import MARK_PREFIX
from car_core.workspace.harnesses import list_harness_files
from pages.shared.dialogs import define_dialog
from pages.shared.state import get_app_context, get_harness
from pages.shared.text import render_caption, render_heading, render_notice, show_errors
from pages.views.setup.agent import (
    render_policy_form,
    render_prompt_section,
    warn_of_missing_prompt,
)
from pages.views.setup.draft import HarnessDraft, create_draft, find_unused_name

_DRAFT_KEY = "mark_draft"
_SAYS, _STOPS = "It says these words", "It replies in words and calls no tool"


def render_mark_button(trace: Trace, step: int) -> None:
    harness = None
    with suppress(CarError):  # the page reports a broken harness
        harness = get_harness(trace)
    marked_index = marking.get_marked_step(harness) if harness else None
    if harness and marked_index == step:
        render_caption(f"This step is marked. A redraw of one turn passes if {harness.outcome}.")
    elif marked_index is not None:
        render_notice(
            f"Step {marked_index} is the marked one. This harness cannot test another step."
        )
    if get_app_context().is_demo:
        return
    with st.container(horizontal=True):
        label = "Change the mark" if marked_index == step else "Mark as the bad action"
        button_type = "secondary" if harness else "primary"
        if st.button(label, icon=":material/flag:", type=button_type):  # type: ignore[arg-type]
            st.session_state[_DRAFT_KEY] = _create_mark_draft(trace)
            _show_mark_dialog(trace.steps[step])


def _create_mark_draft(trace: Trace) -> HarnessDraft:
    """Create a draft for `trace`.

    If it has no policy, use the model of the most recently saved harness.
    """
    draft, saved_paths = create_draft(trace), list_harness_files(get_app_context().workspace)
    if saved_paths and not (draft.file.policy.model or draft.file.policy.python):
        with suppress(CarError):
            policy = read_with_absolute_paths(
                max(saved_paths, key=lambda path: path.stat().st_mtime)
            ).policy
            if policy.model:
                draft.file.policy = policy
    return draft


@define_dialog("Mark the bad action", width="medium")
def _show_mark_dialog(step: Step) -> None:
    draft: HarnessDraft = st.session_state[_DRAFT_KEY]
    render_heading(f"Step {step.index}: {describe_action(step.message, 110)}")
    render_caption("Each redraw is one turn, and fails if it does this again. No tool runs.")
    rule = None
    with show_errors():
        rule = (
            _render_call_rule_form(draft, step)
            if step.calls
            else _render_reply_rule_form(draft, step)
        )
    with show_errors():
        render_policy_form(draft)
        notice_container = (
            st.container()
        )  # a conditional notice must not shift the expander's index
        with st.expander("System prompt and tool schemas", key=draft.build_key("pasting")):
            render_prompt_section(draft, height=120)
        with notice_container:
            warn_of_missing_prompt(draft, "below")
        has_policy = draft.file.policy.model or draft.file.policy.python
        if st.button("Mark it", type="primary", disabled=not (rule and has_policy)) and rule:
            draft.file = marking.apply_marking_rule(draft.file, rule)
            draft.save(_get_harness_name(draft), whole_file=False)
            st.rerun()


def _get_harness_name(draft: HarnessDraft) -> str:
    """Return the harness name for this run's marks.

    They share one file and overwrite no other harness.
    """
    name = f"{MARK_PREFIX}{draft.trace.id[:8]}"
    return name if draft.source_path and draft.source_path.stem == name else find_unused_name(name)


def _render_call_rule_form(draft: HarnessDraft, step: Step) -> Rule:
    call_index = 0
    if len(step.calls) > 1:
        names = [
            f"{i}: {c.name} {truncate_text(c.raw_arguments, 60)}" for i, c in enumerate(step.calls)
        ]
        call_index = names.index(st.selectbox("The bad call", names, key=draft.build_key("call")))
    call = step.calls[call_index]
    arguments = marking.list_markable_arguments(call)
    matching_arguments = arguments and st.multiselect(
        "Arguments that must match",
        arguments,
        arguments[:1],
        format_func=lambda name: f"{name}: {truncate_text(str(call.arguments[name]), 40)}",
        placeholder="None: any call to this tool counts",
        key=draft.build_key("same", call_index),
    )
    return marking.create_repeated_call_rule(step, call, matching_arguments)


def _render_reply_rule_form(draft: HarnessDraft, step: Step) -> Rule | None:
    options = (_SAYS, _STOPS) if draft.trace.tools or draft.trace.calls else (_SAYS,)
    if (
        st.radio("It does it again when", options, horizontal=True, key=draft.build_key("way"))
        == _STOPS
    ):
        return marking.create_repeated_stop_rule(step)
    phrase = st.text_input(
        "Words",
        placeholder="A few telling words from the reply. A whole sentence seldom recurs.",
        key=draft.build_key("words"),
        label_visibility="collapsed",
    )
    return marking.create_repeated_text_rule(step, phrase) if phrase.strip() else None
