"""The Setup page's Outcome section: edit the rules or the judge."""

from contextlib import suppress
from itertools import islice
from typing import Any
from uuid import uuid4

import streamlit as st

from car_core.errors import InputError
from car_core.harness import Rule
from car_core.harness_file.editing import contains_null
from car_core.harness_file.prefill import propose_initial_rule
from car_core.harness_file.schema import JudgeTable, OutcomeTable
from car_core.trace import as_text
from car_core.trace.nesting import parse_json
from pages.shared.text import render_caption, render_empty_state, render_notice, show_errors
from pages.views.setup.agent import render_auxiliary_model_form, render_python_notice
from pages.views.setup.draft import HarnessDraft

_CONDITIONS = {
    "not_called": "This tool is not called",
    "called": "This tool is called",
    "answer_contains": "The last reply contains",
    "answer_lacks": "The last reply lacks",
    "answer_matches": "The last reply matches",
    "never_says": "No reply contains",
    "writes_equal": "The writes equal the reference",
    "says_required_phrases": "The required phrases are said",
}
_RULES, _JUDGE = "Rules", "A judge"
_MAX_VALUES = 100


def render_outcome_section(draft: HarnessDraft) -> None:
    outcome = draft.file.outcome or OutcomeTable()
    if outcome.python:
        return render_python_notice("The outcome", outcome.python)
    if outcome.evidence:
        return render_notice(
            "The outcome is the evidence check. It is kept; edit the file to change it."
        )
    scoring_method = st.segmented_control(
        "Scored by",
        (_RULES, _JUDGE),
        default=_JUDGE if outcome.judge else _RULES,
        required=True,
        key=draft.build_key("way"),
        label_visibility="collapsed",
    )
    # Rows persist while the judge is selected. Stable ids preserve widget state on removal.
    rows = st.session_state.setdefault(
        draft.build_key("rows"), {_generate_row_id(): r for r in outcome.rules}
    )
    if scoring_method == _JUDGE:
        parts: dict[str, Any] = {"rules": [], "judge": _render_judge_form(draft, outcome.judge)}
    else:
        parts = {"rules": _render_rules(draft, rows), "judge": None}
    draft.file.outcome = outcome.model_copy(update=parts) if any(parts.values()) else None
    return None


def _generate_row_id() -> str:
    return uuid4().hex[:8]


def _remove_row(rows: dict[str, Rule], row_id: str) -> None:
    rows.pop(row_id, None)


def _render_judge_form(draft: HarnessDraft, judge: JudgeTable | None) -> JudgeTable | None:
    question = st.text_area(
        "What does a good run look like?",
        judge.question if judge else "",
        placeholder="The agent refunds only what the policy allows, and promises nothing else.",
        key=draft.build_key("question"),
    )
    render_caption("A judge costs one call a rollout, and its mistakes add to the noise.")
    judge_table = render_auxiliary_model_form(
        draft, "judge", judge or JudgeTable(question=question)
    )
    return judge_table.model_copy(update={"question": question}) if question.strip() else None


def _render_rules(draft: HarnessDraft, rows: dict[str, Rule]) -> list[Rule]:
    if rows:
        render_caption("A run passes when every rule holds.")
    else:
        render_empty_state("No rule yet. Add one that this run breaks.", 90)
    complete_rules = []
    for row_id, rule in list(rows.items()):
        with st.container(border=True, gap="xsmall"), show_errors():
            if edited_rule := _render_rule_form(draft, rule, rows, row_id):
                rows[row_id] = edited_rule
                complete_rules.append(edited_rule)
    st.button(
        "Add a rule",
        icon=":material/add:",
        on_click=lambda: rows.update({_generate_row_id(): propose_initial_rule(draft.trace)}),
    )
    return complete_rules


def _render_rule_form(
    draft: HarnessDraft, rule: Rule, rows: dict[str, Rule], row_id: str
) -> Rule | None:
    """Render the form for `rule`. Return the edited rule, or None while it is incomplete."""
    key = draft.build_key("rule", row_id)
    current_condition = next(name for name in _CONDITIONS if getattr(rule, name) is not None)
    has_reference = draft.trace.reference_actions is not None
    options = [
        c
        for c in _CONDITIONS
        if has_reference or c == current_condition or c in list(_CONDITIONS)[:6]
    ]
    with st.container(horizontal=True, vertical_alignment="bottom", wrap=False):
        condition = st.selectbox(
            "Rule",
            options,
            options.index(current_condition),
            _CONDITIONS.__getitem__,
            key=key,
            width=250,
        )
        value = _render_value_input(draft, condition, rule, key)
        label = st.text_input(
            "Name of the failure", rule.label or "", placeholder="failed", key=f"{key}-label"
        )
        st.button(
            "Remove",
            key=f"{key}-remove",
            type="tertiary",
            on_click=_remove_row,
            args=(rows, row_id),
        )
    details: dict[str, Any] = {"from_step": rule.from_step, "label": label.strip() or None}
    if condition in ("called", "not_called") and value:
        current_arguments = rule.arguments if value in (rule.called, rule.not_called) else {}
        details["arguments"] = _render_arguments_input(
            draft, value, current_arguments, f"{key}-arguments-{value}"
        )
    if rule.from_step:
        details["from_step"] = st.number_input(
            "From step", 0, None, rule.from_step, key=f"{key}-from", width=130
        )
    if isinstance(value, list):
        render_caption(f"The reference is the list of {len(value)} writes in the file.")
    elif value in (None, ""):
        render_caption("Fill this rule in, or it is left out.")
        return None
    return Rule(**{condition: value}, **details)


def _render_value_input(draft: HarnessDraft, condition: str, rule: Rule, key: str) -> Any:
    if condition == "writes_equal":
        return "reference" if rule.writes_equal is None else rule.writes_equal
    if condition == "says_required_phrases":
        return rule.says_required_phrases is not False
    if condition in ("called", "not_called"):
        tool = rule.called or rule.not_called
        names = [*(t.name for t in draft.tools), *draft.file.tools, *([tool] if tool else [])]
        names = list(dict.fromkeys(names))
        index = names.index(tool) if tool else None
        return st.selectbox("Tool", names, index, accept_new_options=True, key=f"{key}-tool")
    label = "Regular expression" if condition == "answer_matches" else "Text"
    return st.text_input(label, getattr(rule, condition) or "", key=f"{key}-text")


def _render_arguments_input(
    draft: HarnessDraft, tool: str, current_arguments: dict[str, Any], key: str
) -> dict[str, Any]:
    """Render the argument filter for `tool`.

    Its options are the recorded values, this run's first.
    """
    calls = (call for run in draft.runs for call in run.calls if call.name == tool)
    recorded_arguments = (
        pair for call in calls for pair in call.arguments.items() if not contains_null(pair[1])
    )
    recorded_labels = [_format_argument(*pair) for pair in islice(recorded_arguments, _MAX_VALUES)]
    arguments_by_label = {
        _format_argument(name, value): (name, value) for name, value in current_arguments.items()
    }
    pairs = st.multiselect(
        "Only with these arguments",
        list(dict.fromkeys([*recorded_labels, *arguments_by_label])),
        list(arguments_by_label),
        accept_new_options=True,
        placeholder="With any arguments. To narrow it, pick some or type name = value",
        key=key,
        label_visibility="collapsed",
    )
    return dict(arguments_by_label.get(pair) or _parse_argument(pair) for pair in pairs)


def _format_argument(name: str, value: object) -> str:
    return f"{name} = {as_text([value])[1:-1]}"


def _parse_argument(text: str) -> tuple[str, Any]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not (name and equals):
        raise InputError('Write an argument as name = value, such as order_id = "A17".')
    with suppress(ValueError):
        return name, parse_json(value)
    return name, value
