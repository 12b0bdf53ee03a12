"""Pick which of several stored results to show. The URL keeps the choice."""

from collections.abc import Mapping

import streamlit as st

from pages.shared.state import get_url_choice


def render_result_picker(
    parameter: str,
    title: str,
    labels: Mapping[str, str],
    form_key: str | None,
    default_key: str | None = None,
    *,
    is_started: bool = False,
) -> str:
    """Return the key of the result to show, and render a picker if there are other results.

    `labels` names the results by key, newest first. `form_key` is the key of the job that the form
    describes. It is selected when it changes or `is_started`, even if it has no result yet.
    """
    widget_key, form_state_key = f"{parameter}-result", f"{parameter}-form"
    if form_key and (is_started or form_key != st.session_state.get(form_state_key)):
        st.query_params[parameter] = form_key
    st.session_state[form_state_key] = form_key
    keys = [key for key in (form_key, default_key, *labels) if key is not None]
    selected_key = get_url_choice(parameter, keys or [""])
    if labels.keys() - {selected_key}:
        numbers = {key: number for number, key in enumerate(reversed(list(labels)), 1)}
        st.session_state[widget_key] = selected_key if selected_key in labels else None
        st.selectbox(
            title,
            list(labels),
            index=None,
            format_func=lambda key: f"{numbers[key]}. {labels[key]}",
            key=widget_key,
            on_change=lambda: st.query_params.update(
                {parameter: st.session_state[widget_key] or ""}
            ),
            placeholder=f"{title} ({len(labels)})",
            label_visibility="collapsed",
            width=380,
        )
    return selected_key
