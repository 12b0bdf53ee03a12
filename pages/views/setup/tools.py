"""Mark tools as reads or writes, and choose where their results come from."""

from collections.abc import Sequence
from html import escape
from typing import get_args

import streamlit as st

from car_core.harness_file.prefill import LoggedTool
from car_core.harness_file.schema import ModelTable, ToolTable
from car_core.trace import ToolKind, guess_kind
from pages.shared.text import escape_markdown, render_caption, render_empty_state
from pages.views.setup.agent import render_auxiliary_model_form
from pages.views.setup.draft import HarnessDraft

_KINDS: tuple[ToolKind, ...] = get_args(ToolKind)
_SIMULATED, _FIXED, _NOTHING, _HIDDEN = _SOURCES = (
    "A model simulates it",
    "A fixed answer",
    "Nothing: inconclusive",
    "Do not offer the tool",
)
_COLUMN_WIDTHS = (5, 2.6, 4.2, 1.6)
_MAX_ROWS = 25


def render_tools_section(draft: HarnessDraft) -> None:
    file = draft.file
    logged_names = {tool.name for tool in draft.tools}
    extra_tools = [
        LoggedTool(n, guess_kind(n), 0, False) for n in file.tools if n not in logged_names
    ]
    if not (tools := draft.tools + extra_tools):
        render_empty_state(
            "These runs use no tools. If the log left them out, paste them under Prompt."
        )
        return
    render_caption(
        "A call that the recording made gets its recorded result, as long as the writes before it "
        "match. An unknown tool counts as a write. No real tool runs unless the file names it."
    )
    if file.environment:
        render_caption(f"The environment {file.environment} answers the tools that it has.")
    if len(tools) > _MAX_ROWS:
        tools = _render_tool_search(draft, tools)
    titles = ("Tool", "Kind", "Any other call gets", "Ends run")
    for column, title in zip(st.columns(_COLUMN_WIDTHS, gap="xsmall"), titles, strict=True):
        column.html(f'<div class="car-section">{title}</div>')
    with st.container(gap="xsmall"):
        for tool in tools:
            table = _render_tool_row(draft, tool, file.tools.get(tool.name, ToolTable()))
            if table != ToolTable():
                file.tools[tool.name] = table
            else:
                file.tools.pop(tool.name, None)
    if not st.toggle(
        "Let a model simulate tools", file.simulator is not False, key=draft.build_key("on")
    ):
        file.simulator = False
    else:
        simulator = render_auxiliary_model_form(draft, "simulator", file.simulator or ModelTable())
        file.simulator = None if simulator == ModelTable() else simulator


def _render_tool_search(draft: HarnessDraft, tools: Sequence[LoggedTool]) -> list[LoggedTool]:
    query = st.text_input(
        "Find a tool",
        placeholder=f"The {_MAX_ROWS} most used of {len(tools):,} are shown. Search for others.",
        key=draft.build_key("find"),
        label_visibility="collapsed",
    ).casefold()
    return [tool for tool in tools if query in tool.name.casefold()][:_MAX_ROWS]


def _render_tool_row(draft: HarnessDraft, tool: LoggedTool, table: ToolTable) -> ToolTable:
    key, label, table = (
        draft.build_key("tool", tool.name),
        escape_markdown(tool.name),
        table.model_copy(),
    )
    name, kind, source, ends_column = st.columns(
        _COLUMN_WIDTHS, gap="xsmall", vertical_alignment="center"
    )
    name.html(
        f'<div class="car-setup-tool" title="{escape(tool.name)}"><code>{escape(tool.name)}</code>'
        f"<span>{tool.call_count:,}×</span></div>"
    )
    current_kind = table.kind or tool.guessed_kind
    selected_kind = kind.selectbox(
        f"Kind of {label}",
        _KINDS,
        _KINDS.index(current_kind),
        key=key,
        label_visibility="collapsed",
    )
    if selected_kind != current_kind:
        table.kind = None if selected_kind == tool.guessed_kind else selected_kind
    ends_run = tool.ends_run if table.ends_run is None else table.ends_run
    checkbox_label = f"{label} ends the run"
    if (
        ends_column.checkbox(
            checkbox_label, ends_run, key=f"{key}-ends", label_visibility="collapsed"
        )
        != ends_run
    ):
        table.ends_run = None if ends_run != tool.ends_run else not ends_run
    with source:
        if table.python or table.mcp:
            render_caption(f"Runs live: {table.mcp or (table.python or '').rpartition(':')[2]}")
            return table
        _render_source_picker(table, label, key)
    if table.result is not None and not table.hidden:
        table.result = _render_fixed_answer(table.result, label, key)
    return table


def _render_source_picker(table: ToolTable, label: str, key: str) -> None:
    current_source = _SIMULATED if table.simulate else _NOTHING
    current_source = _HIDDEN if table.hidden else current_source if table.result is None else _FIXED
    source = st.selectbox(
        f"Results of {label}",
        _SOURCES,
        _SOURCES.index(current_source),
        key=f"{key}-source",
        label_visibility="collapsed",
    )
    if source != current_source:
        table.hidden, table.simulate, table.result = source == _HIDDEN, source != _NOTHING, None
    if source == _FIXED and table.result is None:
        table.result = ""


def _render_fixed_answer(result: str, label: str, key: str) -> str:
    _, column, _ = st.columns(
        (_COLUMN_WIDTHS[0], _COLUMN_WIDTHS[1] + _COLUMN_WIDTHS[2], _COLUMN_WIDTHS[3]), gap="xsmall"
    )
    return column.text_area(
        f"Answer of {label}",
        result,
        placeholder="What the tool returns",
        key=f"{key}-result",
        height=68,
        label_visibility="collapsed",
    )
