"""Render a list of messages as a chat transcript."""

from collections.abc import Mapping, Sequence

import streamlit as st

from car_core.charts.conversation import Mark, build_conversation_html
from car_core.trace import Message


def render_conversation(
    messages: Sequence[Message],
    first_step: int | None = 0,
    marks: Mapping[int, Sequence[Mark]] | None = None,
    height: int | None = None,
    opening: int = 0,
) -> None:
    with st.container(height=height or "content", border=False):
        st.html(build_conversation_html(messages, first_step, marks, opening))
