"""Edit the evidence rules and tool kinds for a file's runs."""

import tomllib
from pathlib import Path
from typing import Any, get_args

import streamlit as st
import tomli_w

from car_core.errors import InputError
from car_core.evidence import check_rules, get_embedded_case
from car_core.evidence.rules import collect_tool_arguments
from car_core.harness_file import parse_harness_file, to_toml
from car_core.harness_file.schema import ToolTable
from car_core.jobs.evidence_settings import EvidenceSettings, save_evidence_settings
from car_core.trace import ToolKind, Trace
from car_core.workspace.harnesses import get_assigned_harness, list_harness_files, save_harness
from pages.shared.state import get_app_context
from pages.shared.text import (
    render_caption,
    render_empty_state,
    render_heading,
    render_headline,
    render_notice,
    show_errors,
)
from pages.views.evidence.state import get_audit, get_evidence_settings

_EXAMPLE = """[[evidence]]
before = "cancel_reservation"
read = "get_reservation_details"
same = ["reservation_id"]
require = { cabin = "business" }"""
_MAX_CHARACTERS = 100_000


def render_rules_view(trace: Trace) -> None:
    if get_embedded_case(trace):
        render_empty_state(
            "This run is judged by its case's requirements. Pick one of your own runs."
        )
        return
    settings, runs = get_evidence_settings(trace), [trace, *trace.siblings()]
    tools = collect_tool_arguments(runs)
    if not tools:
        render_empty_state("These runs call no tool, so no rule could apply. Pick a run that does.")
        return
    render_headline("Say what must be read before each action.")
    render_caption(f"For this run, as things stand: {get_audit(trace).sentence}")
    builder, text, kinds = st.columns([34, 38, 28], gap="medium")
    with builder, show_errors():
        render_heading("Add a rule")
        if table := _render_rule_form(trace, tools, settings):
            _save_rules(trace, runs, EvidenceSettings([*settings.tables, table], settings.kinds))
        for rule in settings.rules:
            render_notice(f"{rule}.")
    with text, show_errors():
        render_heading("The rules, as lines of a harness file")
        rules_text = st.text_area(
            "Rules",
            _format_rules_toml(settings.tables),
            330,
            max_chars=_MAX_CHARACTERS,
            placeholder=_EXAMPLE,
            key=f"evidence-rules-{trace.source}-{settings.key}",
            label_visibility="collapsed",
        )
        file = _get_editable_harness_path(trace)
        if st.button("Save rules", type="primary"):
            _save_rules(
                trace, runs, EvidenceSettings(_parse_rules_toml(rules_text), settings.kinds)
            )
        render_caption(
            f"They are saved in the harness {file.name}."
            if file
            else "They are kept for this file's runs. For the command line, paste them into a "
            "harness file."
        )
    with kinds, show_errors():
        render_heading("What each tool does")
        if (edited_kinds := _render_tool_kinds(trace, sorted(tools), settings)) != settings.kinds:
            _save_rules(trace, runs, EvidenceSettings(settings.tables, edited_kinds))


def _render_rule_form(
    trace: Trace, tools: dict[str, set[str]], settings: EvidenceSettings
) -> dict[str, Any] | None:
    def has_kind(kind: ToolKind, tool: str) -> bool:
        return trace.get_tool_kind(tool, settings.kinds) == kind

    def sort_by_kind(kind: ToolKind) -> list[str]:
        return sorted(tools, key=lambda tool: (not has_kind(kind, tool), tool))

    before = st.selectbox("Before calling", sort_by_kind("write"))
    reads = [tool for tool in sort_by_kind("read") if tool != before]
    reads.sort(key=lambda tool: not (has_kind("read", tool) and tools[before] & tools[tool]))
    read = st.selectbox("the agent must have read", reads)
    shared_arguments = sorted(tools[before] & tools.get(read, set()))
    matching_arguments = st.multiselect("for the same", sorted(tools[before]), shared_arguments)
    with st.container(horizontal=True, vertical_alignment="bottom", wrap=False):
        field = st.text_input("and its field", placeholder="optional").strip()
        value = st.text_input("must be").strip()
    if not st.button("Add rule"):
        return None
    if bool(field) != bool(value):
        raise InputError("Give both the field and its value, or neither.")
    table = {"before": before, "read": read, "same": matching_arguments}
    return table | ({"require": {field: value}} if field else {})


def _render_tool_kinds(
    trace: Trace, tools: list[str], settings: EvidenceSettings
) -> dict[str, ToolKind]:
    kinds = dict(settings.kinds)
    with st.container(height=440, border=False, gap="xsmall"):
        for tool in tools:
            current, options = trace.get_tool_kind(tool, kinds), get_args(ToolKind)
            with st.container(horizontal=True, vertical_alignment="center", wrap=False):
                st.text(tool, width="stretch")
                kind = st.selectbox(
                    "Kind",
                    options,
                    options.index(current),
                    key=f"evidence-kind-{tool}-{settings.key}",
                    label_visibility="collapsed",
                    width=120,
                )
            if kind != current:
                kinds[tool] = kind
    return kinds


def _format_rules_toml(tables: list[dict[str, Any]]) -> str:
    def format_value(value: Any) -> str:
        if isinstance(value, dict):
            return f"{{ {', '.join(format_entry(*item) for item in value.items())} }}"
        if isinstance(value, list):
            return f"[{', '.join(map(format_value, value))}]"
        return tomli_w.dumps({"v": value}).removeprefix("v = ").strip()

    def format_entry(key: str, value: Any) -> str:
        return f"{tomli_w.dumps({key: 0}).strip().removesuffix('0')}{format_value(value)}"

    return "\n\n".join(
        "\n".join(["[[evidence]]", *(format_entry(*i) for i in t.items())]) for t in tables
    )


def _parse_rules_toml(text: str) -> list[dict[str, Any]]:
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The rules are not valid TOML: {error}. Correct them there.") from None
    if document.keys() - {"evidence"}:
        raise InputError("Only rules go here. Head each one with [[evidence]].")
    tables: list[dict[str, Any]] = document.get("evidence", [])
    return tables


def _get_editable_harness_path(trace: Trace) -> Path | None:
    """Return the path of the assigned harness if the dashboard saved it, else None.

    Rewriting a user's own file would lose its comments.
    """
    workspace = get_app_context().workspace
    path = None if get_app_context().is_demo else get_assigned_harness(workspace, trace)
    return Path(path) if path and Path(path) in list_harness_files(workspace) else None


def _save_rules(trace: Trace, runs: list[Trace], settings: EvidenceSettings) -> None:
    check_rules(settings.rules, runs, settings.kinds)
    if file := _get_editable_harness_path(trace):
        harness = parse_harness_file(file.read_bytes(), file.name)
        tools = harness.tools | {
            name: harness.tools.get(name, ToolTable()).model_copy(update={"kind": kind})
            for name, kind in settings.kinds.items()
        }
        edited_file = harness.model_copy(update={"evidence": settings.tables, "tools": tools})
        save_harness(get_app_context().workspace, file.stem, to_toml(edited_file))
    save_evidence_settings(get_app_context().workspace, trace, None if file else settings)
    st.rerun()
