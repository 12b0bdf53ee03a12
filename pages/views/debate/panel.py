"""Controls shared by the three debate views: model selection and the stored result picker."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import streamlit as st

from car_core.debate import Batch, Debate, Panel
from car_core.debate.panel import MIN_CONTEXT_WINDOW
from car_core.jobs.base import Job
from car_core.jobs.debate import PanelJob
from car_core.models import Model
from pages.shared.dialogs import define_dialog
from pages.shared.jobs import describe_cost, find_known_job, render_job_result, render_redraw_button
from pages.shared.model_form import render_model_form
from pages.shared.state import get_app_context, get_url_choice
from pages.shared.text import render_caption, render_notice, show_errors

_SETTING_KEY = "debaters"
_ROLE_LABELS = ("First debater", "Second debater", "Extractor (optional)")


def load_selected_panel() -> Panel | None:
    first, second, extractor = _load_models()
    return Panel.from_models([first, second], extractor) if first and second else None


def render_models_button(is_next_step: bool) -> None:
    if not get_app_context().is_demo:
        label = "Models" if load_selected_panel() else "Choose two models"
        if st.button(
            label, icon=":material/group:", type="primary" if is_next_step else "secondary"
        ):
            _show_models_dialog()


def render_start_buttons(job_key: str, sample_panel: Panel | None) -> Panel | None:
    """Render the start buttons. Return the panel whose button was clicked, or None."""
    selected_panel, clicked_panel = load_selected_panel(), None
    for label, panel in (
        ("Start the debate", selected_panel),
        ("Run the scripted debate", sample_panel),
    ):
        if panel and st.button(
            label,
            type="primary" if panel is (selected_panel or sample_panel) else "secondary",
            icon=":material/forum:",
            disabled=is_running(job_key),
        ):
            clicked_panel = panel
    return clicked_panel


def render_cost_estimate(build_job: Callable[[Panel], Job[Any] | None]) -> None:
    """Render the selected models, and the estimated cost of the job that `build_job` returns."""
    if panel := load_selected_panel():
        with show_errors():
            cost_text = f" · {describe_cost(job)}" if (job := build_job(panel)) else ""
            render_caption(" against ".join(panel.names) + cost_text)


def is_running(job_key: str) -> bool:
    return bool((job := get_app_context().jobs.get(job_key)) and job.is_running)


def render_live_or_stored[T: (Debate, Batch)](
    job_key: str, render_result: Callable[[T | None], None], stored: T | None
) -> None:
    """Render the job's partial result while it runs, and `stored` otherwise."""

    def render_current(job_result: T | None = None) -> None:
        job = get_app_context().jobs.get(job_key)
        if job and job.is_running:
            return render_result(job_result)
        if job and job_result and not job_result.has_result and not job.error:
            render_notice(
                " ".join([job_result.sentence, *getattr(job_result, "remarks", ())]), "warning"
            )
        render_result(stored)
        if stored:
            is_source = partial(_is_source_job, stored)
            render_redraw_button(
                job.job if job and is_source(job.job) else find_known_job(is_source)
            )
        return None

    render_job_result(job_key, render_current, render_empty=render_current, show_redraw=False)


def _is_source_job(stored: Debate | Batch, job: Job[Any]) -> bool:
    result = job.load(get_app_context().workspace) if isinstance(job, PanelJob) else None
    return isinstance(result, type(stored)) and result.key == stored.key


@define_dialog("Choose two models", width="medium")
def _show_models_dialog() -> None:
    render_caption(
        "Pick two different models if you can. The extractor is a small third "
        "model, asked only when a reply's answer cannot be parsed."
    )
    saved_models, selected_models = _load_models(), []
    for role_index, tab in enumerate(st.tabs(_ROLE_LABELS)):
        with tab:
            selected_models.append(
                render_model_form(f"debater-{role_index}", saved_models[role_index])
            )
    first_model = saved_models[0]
    with st.container(horizontal=True):
        max_tokens = st.number_input(
            "Longest reply, in tokens",
            1,
            value=first_model.max_tokens if first_model else None,
            placeholder="No limit",
        )
        context_window = st.number_input(
            "Context window, in tokens",
            MIN_CONTEXT_WINDOW,
            value=first_model.context_window if first_model else None,
            step=1024,
            placeholder="8,192 on Ollama, else 32,768",
        )
    with st.container(horizontal=True, vertical_alignment="center"):
        is_complete = bool(selected_models[0] and selected_models[1])
        if st.button("Use these models", type="primary", disabled=not is_complete):
            first, second = (
                m and replace(m, max_tokens=max_tokens, context_window=context_window)
                for m in selected_models[:2]
            )
            _save_models(first, second, selected_models[2])
        if saved_models[2] and st.button("Drop the extractor"):
            _save_models(saved_models[0], saved_models[1], None)
        if not is_complete:
            render_caption("Name a model in each of the first two tabs.")


def _save_models(*models: Model | None) -> None:
    get_app_context().workspace.set_setting(
        _SETTING_KEY, json.dumps([m and asdict(m) for m in models])
    )
    st.rerun()


def _load_models() -> list[Model | None]:
    stored = (
        None if get_app_context().is_demo else get_app_context().workspace.get_setting(_SETTING_KEY)
    )
    return [fields and Model(**fields) for fields in json.loads(stored or "[null, null, null]")]


def render_stored_result_picker(
    name: str, options: Mapping[str, str], width: int = 300
) -> str | None:
    """Return the key in `options` that query parameter `name` selects. The default is the first."""
    if not options:
        return None
    selected_key = get_url_choice(name, list(options))
    if len(options) > 1:
        labels = {key: f"{number}. {text}" for number, (key, text) in enumerate(options.items(), 1)}
        widget_key = f"stored-{name}"
        st.session_state[widget_key] = selected_key
        st.selectbox(
            f"Stored {name}",
            list(options),
            format_func=labels.__getitem__,
            key=widget_key,
            on_change=lambda: st.query_params.update({name: st.session_state[widget_key]}),
            label_visibility="collapsed",
            width=width,
        )
    return selected_key
