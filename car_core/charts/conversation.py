"""Render a conversation as HTML. All text from the trace is escaped here."""

import json
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path

from car_core.trace import Message, as_text, parse_arguments, truncate_text

Mark = tuple[int, int, float]
"""A range of a message's text to highlight: start, end, and strength from 0 to 1."""

STYLESHEET_PATH = Path(__file__).with_name("fragments.css")

_COLLAPSE_THRESHOLD = 600
_MAX_CHARACTERS = 100_000
_ROLE_LABELS = {"system": "Instructions", "user": "User", "assistant": "Agent", "tool": "Result"}


def build_conversation_html(
    messages: Sequence[Message],
    first_step: int | None = 0,
    marks: Mapping[int, Sequence[Mark]] | None = None,
    opening: int = 0,
) -> str:
    """Render `messages`.

    Agent turns from index `opening` are numbered from `first_step`, if set.
    """
    parts, step = [], first_step
    for index, message in enumerate(messages):
        is_numbered = message["role"] == "assistant" and index >= opening and step is not None
        parts.append(
            build_message_html(message, step if is_numbered else None, (marks or {}).get(index))
        )
        if is_numbered and step is not None:
            step += 1
    return f'<div class="car-talk">{"".join(parts)}</div>'


def build_message_html(
    message: Message, step: int | None = None, marks: Sequence[Mark] | None = None
) -> str:
    role, text = message["role"], message.get("content") or ""
    speaker = "Error" if message.get("is_error") else _ROLE_LABELS[role]
    if message.get("name"):
        speaker += f" · {truncate_text(str(message['name']), 40)}"
    if step is not None:
        speaker = f"Step {step} · {speaker}"
    body = ""
    if reasoning := message.get("reasoning_content"):
        body += _build_details_html("Reasoning", _build_text_html(as_text(reasoning)))
    if marks:
        body += f'<div class="car-text" dir="auto">{_highlight_ranges(text, marks)}</div>'
    elif text:
        body += _build_collapsible_html(_format_json(text) if role == "tool" else text, role)
    body += "".join(
        _build_tool_call_html(call["function"]) for call in message.get("tool_calls") or ()
    )
    body = body or '<div class="car-text car-muted">(empty)</div>'
    return (
        f'<div class="car-turn car-{role}"><div class="car-who">{escape(speaker)}</div>{body}</div>'
    )


def _build_tool_call_html(function: Mapping[str, str]) -> str:
    arguments = parse_arguments(function["arguments"])
    if arguments is None:
        rows = _build_collapsible_html(function["arguments"], "tool")
    else:
        rows = "".join(
            f'<div class="car-argument"><span>{escape(truncate_text(name, 60))}</span>'
            f"{_build_collapsible_html(as_text(value), 'tool')}</div>"
            for name, value in arguments.items()
        )
    return f'<div class="car-call"><b>{escape(function["name"])}</b>{rows}</div>'


def _format_json(text: str) -> str:
    parsed = parse_arguments(text) if 120 < len(text) < _MAX_CHARACTERS else None
    return json.dumps(parsed, indent=1, ensure_ascii=False) if parsed else text


def _build_collapsible_html(text: str, role: str) -> str:
    max_characters = _COLLAPSE_THRESHOLD // 2 if role == "system" else _COLLAPSE_THRESHOLD
    if len(text) <= max_characters and text.count("\n") <= 12:
        return _build_text_html(text)
    return _build_details_html(
        f"{truncate_text(text, max_characters // 3)} ({len(text):,} characters)",
        _build_text_html(text),
    )


def _build_details_html(summary: str, body: str) -> str:
    return f'<details><summary dir="auto">{escape(summary)}</summary>{body}</details>'


def _build_text_html(text: str) -> str:
    if (omitted_count := len(text) - _MAX_CHARACTERS) > 0:
        text = (
            f"{text[:_MAX_CHARACTERS]}\n… {omitted_count:,} more "
            "characters are in the exported run."
        )
    return f'<div class="car-text" dir="auto">{escape(text)}</div>'


def _highlight_ranges(text: str, marks: Sequence[Mark]) -> str:
    parts, offset = [], 0
    for start, end, strength in sorted(marks):
        tint = f"background:rgba(224,102,43,{0.12 + 0.45 * min(1.0, max(0.0, strength)):.2f})"
        highlighted_text = escape(text[max(start, offset) : end])
        parts += [escape(text[offset:start]), f'<mark style="{tint}">{highlighted_text}</mark>']
        offset = max(offset, end)
    return "".join(parts) + escape(text[offset:])
