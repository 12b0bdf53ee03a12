"""One debate: its conclusion, its turns in two columns, and confidence over time."""

import re
from html import escape
from urllib.parse import urlencode

import streamlit as st

from car_core.charts.debate import SIDE_COLOURS, build_stance_figure
from car_core.charts.debate_rows import describe_turn
from car_core.debate import Citation, Debate, Turn
from car_core.text import format_draw_time
from pages.shared.chart import render_chart
from pages.shared.text import render_caption, render_heading, render_headline, render_notice

_LONG_TURN_LENGTH = 900
_CLOSING_LINE = re.compile(r"(answer|step|confidence): ?(yes|no|[\d.]+%?)\.?", re.IGNORECASE)


def render_conclusion(debate: Debate) -> None:
    with st.container(gap="xxsmall"):
        render_headline(debate.sentence)
        reason = debate.turns[-1].reason if debate.ending == "agreed" else ""
        source = "Scripted debaters, not models" if debate.scripted else ""
        spend = str(debate.spend) if debate.spend.calls else ""
        parts = reason and f"“{reason}”", source, format_draw_time(debate.drawn_at), spend
        render_caption(" · ".join(filter(None, parts)))


def render_turns_and_stances(debate: Debate, run_id: str | None = None) -> None:
    """Render the turns and the confidence chart. If `run_id` is set, citations link to that run."""
    turns, side = st.columns([5, 2])
    with turns:
        st.html(build_turns_html(debate, run_id))
    with side, st.container(gap="xsmall"):
        render_heading("Answer and confidence, by turn")
        render_chart(build_stance_figure(debate), "stances", 215)
        for note in debate.notes:
            render_notice(note, "warning")
        if debate.material:
            with st.expander("What the debaters read"):
                st.code(debate.material, None, wrap_lines=True, height=260)


def build_turns_html(debate: Debate, run_id: str | None = None) -> str:
    order = debate.opener, 1 - debate.opener
    cells = [
        '<div class="debate-side" '
        f'style="--side:{SIDE_COLOURS[side]}">{escape(debate.models[side])} '
        f'<span class="car-muted">{role}</span></div>'
        for side, role in zip(order, ("opens", "criticises"), strict=True)
    ]
    cells += [_build_turn_html(debate, position, run_id) for position in range(len(debate.turns))]
    if not debate.finished:
        cells.append(f'<div class="car-empty">Turn {len(debate.turns) + 1} has not arrived.</div>')
    return f'<div class="debate-turns">{"".join(cells)}</div>'


def _build_turn_html(debate: Debate, position: int, run_id: str | None) -> str:
    turn = debate.turns[position]
    tags = []
    if debate.conceded is not None and position == len(debate.turns) - 1:
        tags.append("concedes")
    elif (switched := debate.has_switched(position)) is not None:
        tags.append("changes its answer" if switched else "holds")
    if turn.retried:
        tags.append("asked twice")
    if turn.read_by != "parser":
        tags.append("read by the extractor")
    if debate.gold is not None and turn.answer is not None:
        tags.append("✓ right" if turn.answer == debate.gold else "✕ wrong")
    badges = "".join(f'<span class="debate-tag">{tag}</span>' for tag in tags)
    length_class = " debate-long" if len(turn.text) > _LONG_TURN_LENGTH else ""
    return (
        f'<div class="debate-turn" style="--side:{SIDE_COLOURS[turn.side]}">'
        f'<div class="debate-head"><span class="car-who">Turn {position + 1}</span>'
        f"<b>{escape(describe_turn(turn))}</b>{badges}</div>"
        f'<div class="car-text{length_class}">{escape(_extract_argument(turn))}</div>'
        f"{_build_citations_html(turn, run_id)}</div>"
    )


def _extract_argument(turn: Turn) -> str:
    """Return the text of `turn` without the closing lines that the card's heading repeats."""
    lines = turn.text.splitlines()
    while turn.answer is not None and len(lines) > 1 and _CLOSING_LINE.fullmatch(lines[-1].strip()):
        lines.pop()
    return "\n".join(lines).strip() or "(no visible reply)"


def _build_citations_html(turn: Turn, run_id: str | None) -> str:
    if run_id is None:
        return ""
    citations = list(turn.citations)
    if isinstance(turn.answer, int) and all(each.step != turn.answer for each in citations):
        citations.append(Citation(turn.answer, "named"))
    links_html = "".join(_build_citation_html(citation, run_id) for citation in citations)
    return (
        f'<div class="debate-head">{links_html or "<span class=car-who>Cites no step</span>"}</div>'
    )


def _build_citation_html(citation: Citation, run_id: str) -> str:
    step = citation.step
    label = {
        "quoted": f"✓ step {step}",
        "named": f"step {step}",
        "misquoted": f"✕ step {step}: not its words",
        "no_such_step": f"✕ step {step}: no such step",
    }[citation.status]
    attributes = f'class="debate-cite {citation.status}" title="{escape(citation.finding)}"'
    if citation.status == "no_such_step":
        return f"<span {attributes}>{label}</span>"
    return f'<a {attributes} href="{build_step_url(run_id, step)}">{label}</a>'


def build_step_url(run_id: str, step: int) -> str:
    """Return the URL of `step` on the Investigate page, escaped for an HTML attribute."""
    return escape(f"./?{urlencode({'run': run_id, 'step': step})}")
