"""Render one run's audit: its steps, the selected action's requirements, and their sources."""

import streamlit as st

from car_core.charts import evidence_chain as chain
from car_core.evidence import PROTOCOLS, Action, Audit
from car_core.evidence.cases.episode import Episode
from car_core.evidence.cases.explanations import describe_fields
from car_core.evidence.formatting import format_list, format_value
from car_core.evidence.ledger import Call
from car_core.evidence.values import parse_result
from car_core.scenarios import samples
from car_core.text import format_count
from car_core.trace import Trace
from pages.shared.conversation import render_conversation
from pages.shared.evidence_outcome import EVIDENCE_OUTCOME, OUTCOME_PARAMETER
from pages.shared.state import (
    get_app_context,
    get_current_step,
    get_harness,
    open_page,
    select_run,
    select_step,
)
from pages.shared.text import (
    render_caption,
    render_empty_state,
    render_heading,
    render_headline,
    render_notice,
)
from pages.views.evidence.state import get_audit, render_linked_html

_HEIGHT = 470
_MAX_FACTS = 6


def render_run_view(trace: Trace) -> None:
    audit = get_audit(trace)
    selected_actions = _get_selected_actions(audit)
    render_headline(audit.sentence)
    with st.container(horizontal=True, vertical_alignment="center", wrap=False):
        render_caption(_describe_audit(audit))
        _render_cause_button(audit)
        if audit.passed and not audit.score:
            _render_sample_button()
    if not trace.steps:
        render_empty_state("This run has no step. Pick another run.")
        return
    if st.session_state.get("evidence_run", trace.id) != trace.id:
        st.query_params.pop("see", None)
    st.session_state["evidence_run"] = trace.id
    missing_reads = chain.get_unread_calls(audit, selected_actions)
    source_id = _get_selected_source(audit, selected_actions, missing_reads)

    steps, requirements_column, source = st.columns([36, 36, 28], gap="medium")
    with steps:
        nodes = chain.build_graph_nodes(audit)
        render_heading("Steps")
        render_linked_html(
            chain.build_chain_html(audit, selected_actions, source_id),
            "chain",
            230 if nodes else _HEIGHT,
            _handle_link,
        )
        if nodes:
            render_heading("Workflow")
            render_linked_html(chain.build_graph_html(nodes), "graph", 250, _handle_link)
    with requirements_column:
        _render_requirements(audit, selected_actions)
    with source:
        _render_source(audit, source_id, missing_reads)


def _handle_link(target: str) -> None:
    if target.startswith("a") and target[1:].isdecimal():
        select_step(int(target[1:]))
        st.query_params.pop("see", None)
    else:
        st.query_params["see"] = target


def _get_selected_actions(audit: Audit) -> list[Action]:
    """Return the actions of the selected step or, if it has none, of the first flagged step."""
    step = get_current_step(audit.trace)
    if audit.actions and all(action.call.step != step for action in audit.actions):
        step = min(audit.actions, key=lambda action: action.gate == "ALLOW").call.step
    return [action for action in audit.actions if action.call.step == step]


def _get_selected_source(
    audit: Audit, selected_actions: list[Action], missing_reads: list[Call]
) -> str:
    """Return the source to display: "start", "sN" (step N) or "mN" (missing read N).

    The `see` query parameter takes precedence, then a failed check's step, then a supporting read.
    """
    requested_value = st.query_params.get("see", "")
    limit = {"s": len(audit.trace.steps), "m": len(missing_reads)}.get(requested_value[:1], 0)
    number = requested_value[1:10]
    if requested_value == "start" or (number.isdecimal() and int(number) < limit):
        return (
            requested_value if requested_value == "start" else f"{requested_value[0]}{int(number)}"
        )
    failed_checks = [
        check for action in selected_actions for check in action.checks if check.failed
    ]
    steps = [step for check in failed_checks for step in check.steps]
    steps += [step for action in selected_actions for step in reversed(action.supporting_steps)]
    return f"s{steps[0]}" if steps else "start"


def _describe_audit(audit: Audit) -> str:
    if score := audit.score:
        case = score.case
        return (
            f"Case {case.id} ({case.protocol.title()}: {PROTOCOLS[case.protocol]}) · "
            f"outcome {score.outcome} · {format_count(score.read_count, 'read')}"
        )
    parts = ["The run passed, but not on the evidence"] if audit.is_unsupported_pass else []
    parts += [
        format_count(len(audit.actions), "action"),
        format_count(len(audit.findings), "finding"),
    ]
    if audit.passed and audit.actions and not any(action.checks for action in audit.actions):
        parts.append("these checks do not know your policy: state it under Rules")
    if audit.unchecked_calls:
        tools = format_list(call.tool for call in audit.unchecked_calls)
        parts.append(f"{tools} could read or write: say which under Rules")
    return " · ".join(parts)


def _render_sample_button() -> None:
    sample_ids = (s.trace.id for s in samples() if s.trace.label == "acted early")
    if run_id := next(filter(get_app_context().workspace.has_run, sample_ids), None):
        st.button("See a sample that acts too early", on_click=select_run, args=(run_id,))


def _render_cause_button(audit: Audit) -> None:
    """Render the button that opens Investigate with the audit verdict as the outcome.

    Runs of a case already use the verdict as their outcome.
    """
    hint = "Replay the run with this verdict as its outcome."
    if audit.passed is False and st.button("Find the cause", type="primary", help=hint):
        if get_harness(audit.trace) is None:
            open_page("setup")
        view = {} if audit.score else {OUTCOME_PARAMETER: EVIDENCE_OUTCOME}
        open_page("investigate", None, audit.findings[0].step, **view)


def _render_requirements(audit: Audit, selected_actions: list[Action]) -> None:
    if not selected_actions:
        render_heading("No action was taken")
        render_empty_state("Click a step to read it, or pick a run that changes something.")
    else:
        first_action = selected_actions[0]
        render_heading(
            f"What step {first_action.call.step} needed"
            if first_action.taken
            else "What acting would need"
        )
        render_linked_html(
            chain.build_requirements_html(selected_actions), "needs", _HEIGHT, _handle_link
        )
    action_steps = {action.call.step for action in audit.actions}
    for finding in audit.findings:
        if finding.step not in action_steps and finding.sentence != audit.sentence:
            render_notice(f"Step {finding.step}: {finding.sentence}", "warning")


def _render_source(audit: Audit, source_id: str, missing_reads: list[Call]) -> None:
    trace = audit.trace
    if source_id == "start":
        render_heading("What the agent was given")
        render_conversation(trace.opening_context, None, height=_HEIGHT)
    elif source_id.startswith("s"):
        step = trace.steps[int(source_id[1:])]
        render_heading(f"What step {step.index} showed")
        with st.container(height=_HEIGHT, border=False):
            replies = (parse_result(call.result) for call in step.calls if audit.score)
            for reply in replies:
                _render_facts(reply.get("observations") if isinstance(reply, dict) else None)
            render_conversation(trace.messages[step.start : step.end], step.index)
    else:
        call = missing_reads[int(source_id[1:])]
        render_heading("The missing read")
        arguments = (
            f"\n  {name} = {format_value(value)}" for name, value in call.arguments.items()
        )
        st.code(call.tool + "".join(arguments), None, wrap_lines=True)
        if audit.score is None:
            render_caption("Nothing before the action gave a current answer to this call.")
            return
        render_caption("The agent never made this call. It would have shown:")
        _render_facts(Episode(audit.score.case).resolve_read(call).facts)


def _render_facts(facts: object) -> None:
    for fields in facts[:_MAX_FACTS] if isinstance(facts, list) else ():
        if isinstance(fields, dict):
            render_notice(describe_fields(fields))
