"""Render escaped text.

Streamlit's own elements would interpret Markdown and LaTeX, and fetch images.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from html import escape
from typing import Literal

import streamlit as st

from car_core.errors import CarError

_PUNCTUATION = re.compile(r"[!-/:-@\[-`{-~]")
_JOINER = "\N{WORD JOINER}"


def escape_markdown(text: str) -> str:
    """Escape `text` for a widget label.

    A word joiner prevents autolinked addresses and :name: icons.
    """
    return _PUNCTUATION.sub(
        lambda m: f"\\{m[0]}" + (_JOINER if m[0] in ":.@" else ""), " ".join(text.split())
    )


def render_headline(text: str) -> None:
    st.html(f'<div class="car-headline" role="heading" aria-level="2">{escape(text)}</div>')


def render_heading(text: str) -> None:
    st.html(f'<div class="car-heading" role="heading" aria-level="3">{escape(text)}</div>')


def render_caption(text: str) -> None:
    st.html(f'<div class="car-caption">{escape(text)}</div>')


def render_notice(text: str, kind: Literal["info", "warning", "error", "success"] = "info") -> None:
    role = "alert" if kind == "error" else "status"
    st.html(f'<div class="car-notice {kind}" role="{role}">{escape(text)}</div>')


def render_empty_state(text: str, height: int = 120) -> None:
    """Render a placeholder for a result that is not computed yet. `text` says how to compute it."""
    st.html(f'<div class="car-empty" style="height:{height}px">{escape(text)}</div>')


def render_outcome_badge(passed: bool | None, label: str | None = None) -> None:
    kind = {True: "passed", False: "failed", None: "unknown"}[passed]
    text = {True: "✓ Passed", False: "✕ Failed", None: "No recorded outcome"}[passed]
    if label and label != kind:
        text += f": {label}"
    st.html(f'<span class="car-badge {kind}">{escape(text)}</span>')


@contextmanager
def show_errors() -> Iterator[None]:
    try:
        yield
    except CarError as error:
        render_notice(str(error), "error")
