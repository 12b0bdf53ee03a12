"""Track whether a dialog is open, because a full rerun closes it and discards its input."""

from collections.abc import Callable
from functools import wraps
from typing import Literal

import streamlit as st

_OPEN_KEY = "is_dialog_open"


def define_dialog[**P](
    title: str, width: Literal["medium", "large"], on_dismiss: Callable[[], None] | None = None
) -> Callable[[Callable[P, None]], Callable[P, None]]:
    """Like `st.dialog`, but a job that finishes in the background leaves the dialog open."""

    def handle_dismiss() -> None:
        mark_dialog_closed()
        if on_dismiss:
            on_dismiss()

    def decorate(render_body: Callable[P, None]) -> Callable[P, None]:
        @st.dialog(title, width=width, on_dismiss=handle_dismiss)
        @wraps(render_body)
        def show_dialog(*args: P.args, **kwargs: P.kwargs) -> None:
            st.session_state[_OPEN_KEY] = True
            render_body(*args, **kwargs)

        return show_dialog

    return decorate


def is_dialog_open() -> bool:
    return _OPEN_KEY in st.session_state


def mark_dialog_closed() -> None:
    st.session_state.pop(_OPEN_KEY, None)
