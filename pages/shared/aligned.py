"""Render two aligned runs side by side, starting at their first significant difference."""

from collections.abc import Mapping
from html import escape

import streamlit as st

from car_core.charts.conversation import build_conversation_html
from car_core.comparison.alignment import Alignment, AlignmentRow, align
from car_core.trace import Step, ToolKind, Trace
from pages.shared.text import render_heading

_MAX_ROWS = 60
_OUTCOMES = {True: ("passed", "✓"), False: ("failed", "✕"), None: ("unknown", "·")}
_REMARKS = {
    "different": "Different calls",
    "other_result": "Same call, another result",
    "moved": "Same calls, in another order",
}


def render_aligned_runs(
    a: Trace,
    b: Trace,
    names: tuple[str, str] = ("A", "B"),
    *,
    kinds: Mapping[str, ToolKind] | None = None,
    height: int | None = None,
    key: str | None = None,
) -> None:
    """Render runs `a` and `b`.

    `names` are their labels in the heading, such as "the failed run".
    """
    alignment = align(a, b, kinds)
    render_heading(alignment.sentence(*names))
    with st.container(height=height or "content", border=False, key=key):
        st.html(build_alignment_html(a, b, alignment, names))


def build_alignment_html(a: Trace, b: Trace, alignment: Alignment, names: tuple[str, str]) -> str:
    rows, focus = alignment.rows, alignment.focus
    replies = [
        row_index
        for row_index in range(alignment.lead_up, focus or 0)
        if rows[row_index].kind == "reply"
    ]
    start = replies[-1] if replies else max((focus or 0) - 1, 0)

    def build_rows_html(first: int, last: int) -> str:
        return "".join(
            _build_row_html(a, b, alignment, row_index)
            for row_index in range(first, min(last, len(rows)))
        )

    earlier_html = _build_pair_html(
        *(build_conversation_html(run.opening_context, None) for run in (a, b))
    )
    earlier_html += _build_omitted_html(start - _MAX_ROWS) + build_rows_html(
        max(start - _MAX_ROWS, 0), start
    )
    if start:
        summary = "The opening and the earlier steps, in which the calls agree"
        earlier_html = f"<details><summary>{summary}</summary>{earlier_html}</details>"
    titles = _build_pair_html(
        _build_title_html(a, names[0]), _build_title_html(b, names[1]), "titles"
    )
    later_html = build_rows_html(start, start + _MAX_ROWS) + _build_omitted_html(
        len(rows) - start - _MAX_ROWS
    )
    return f'<div class="car-aligned">{titles}{earlier_html}{later_html}</div>'


def _build_title_html(run: Trace, name: str) -> str:
    kind, symbol = _OUTCOMES[run.passed]
    badge = f'<span class="car-badge {kind}">{symbol} {escape(name[:1].upper() + name[1:])}</span>'
    return f"{badge} {escape(' · '.join(filter(None, (run.title, run.model))))}"


def _build_row_html(a: Trace, b: Trace, alignment: Alignment, row_index: int) -> str:
    row = alignment.rows[row_index]
    remark, style = _REMARKS.get(row.kind), str(row.kind)
    if row_index == alignment.first_difference:
        remark, style = "First real difference", "first"
    elif row_index == alignment.first_write_difference:
        remark, style = "First difference in what they change", "first"
    cells = _build_pair_html(_build_cell_html(a, row.a, row), _build_cell_html(b, row.b, row))
    label = f'<div class="car-remark">{remark}</div>' if remark else ""
    return f'<div class="car-row {style}">{label}{cells}</div>'


def _build_cell_html(run: Trace, step: Step | None, row: AlignmentRow) -> str:
    if step is None:
        return '<div class="car-muted">No such call here.</div>' if row.kind == "different" else ""
    if row.kind == "neutral":
        summary = escape(f"Step {step.index} · {', '.join(call.name for call in step.calls)}")
        return f"<details><summary>{summary}</summary>{_build_step_html(run, step)}</details>"
    return _build_step_html(run, step)


def _build_step_html(run: Trace, step: Step) -> str:
    return build_conversation_html(run.messages[step.start : step.end], step.index)


def _build_pair_html(left: str, right: str, style: str = "") -> str:
    return f'<div class="car-pair {style}"><div>{left}</div><div>{right}</div></div>'


def _build_omitted_html(row_count: int) -> str:
    text = f"{row_count:,} more steps are not shown. Open a run on Investigate to read them all."
    return f'<div class="car-muted">{text}</div>' if row_count > 0 else ""
