"""The selected run and step, stored in the URL and the session to persist across pages."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import streamlit as st

from car_core.defaults import FIRST_RUN_ENV_VAR
from car_core.harness import Harness
from car_core.jobs.case_policy import load_played_harness
from car_core.jobs.harnesses import as_harness, get_default_harness
from car_core.jobs.run_origin import RUN_ORIGINS
from car_core.paths import APP_DIRECTORY
from car_core.scenarios import samples
from car_core.trace import Trace
from car_core.workspace.harnesses import get_assigned_harness
from pages.shared.context import get_app_context
from pages.shared.text import render_empty_state

__all__ = [
    "get_app_context",
    "get_current_run",
    "get_current_step",
    "get_harness",
    "get_page_path",
    "get_url_choice",
    "open_page",
    "select_run",
    "select_step",
    "select_step_from_job",
]


def get_page_path(name: str) -> Path:
    return APP_DIRECTORY / "pages" / f"{name}.py"


def get_current_run(*, replace_deleted: bool = False) -> Trace:
    """Return the selected run, as the selected file holds it.

    If that run was deleted, say so and stop the script, unless `replace_deleted` is True: a click
    that was meant for it must not start a job on another run.
    """
    workspace = get_app_context().workspace
    selected_id = st.query_params.get("run") or st.session_state.get("run")
    if selected_id and not replace_deleted and workspace.is_deleted(selected_id):
        _stop_without_run("This run was deleted.")
    choices = (
        selected_id,
        st.session_state.get("run"),
        os.environ.get(FIRST_RUN_ENV_VAR),
        samples()[0].trace.id,
    )
    run_id = next((choice for choice in choices if choice and workspace.has_run(choice)), None)
    if run_id is None:
        if not workspace.list_runs():
            _stop_without_run("No runs are loaded.")
        run_id = workspace.list_runs()[0].id
    if st.session_state.get("run") != run_id:
        st.session_state.pop("step", None)
    _persist_selection("run", run_id)
    file_name = st.query_params.get("source") or st.session_state.get("source")
    trace = workspace.load_trace(run_id, file_name)
    st.session_state["source"] = trace.source
    # The URL names the file only if the run id alone would select another one.
    if trace.source != workspace.load_trace(run_id).source:
        _persist_selection("source", trace.source)
    elif "source" in st.query_params:
        del st.query_params["source"]
    return trace


def _stop_without_run(reason: str) -> NoReturn:
    render_empty_state(f"{reason} Choose or load a run on the Runs page.", 200)
    if st.button("Open Runs", type="primary"):
        st.switch_page(get_page_path("runs"))
    st.stop()


def select_run(run_id: str, step: int | None = None, file: str | None = None) -> None:
    """Select a run. `file` names one of the files that hold it (default: the selected file)."""
    _persist_selection("run", run_id)
    if file is not None:
        _persist_selection("source", file)
    select_step(step or 0)


def get_current_step(trace: Trace) -> int:
    requested_value = st.query_params.get("step", "")
    if requested_value == st.session_state.get("stale_step_param"):
        requested_value = ""
    step = (
        int(requested_value)
        if requested_value.isdecimal() and len(requested_value) < 9
        else st.session_state.get("step", 0)
    )
    step = max(0, min(step, len(trace.steps) - 1))
    _persist_selection("step", step)
    return int(step)


def select_step(step: int, *, from_list: bool = False) -> None:
    st.session_state.pop("stale_step_param", None)
    _persist_selection("step", int(step))
    if not from_list:
        st.session_state["step_told"] = st.session_state.get("step_told", 0) + 1


def select_step_from_job(step: int) -> None:
    """Select `step`, and ignore the URL's previous `step` parameter until the next selection.

    A job's refresh timer may already have sent a rerun request with the previous query string.
    """
    previous_value = st.query_params.get("step")
    select_step(step)
    st.session_state["stale_step_param"] = previous_value


def open_page(page: str, run: str | None = None, step: int | None = None, **view: str) -> NoReturn:
    if run is not None:
        select_run(run, step)
    elif step is not None:
        select_step(step)
    selection_params = {
        key: str(st.session_state[key]) for key in ("run", "step") if key in st.session_state
    }
    st.switch_page(get_page_path(page), query_params=selection_params | view)


def get_url_choice(name: str, options: Sequence[str], default: str | None = None) -> str:
    """Return query parameter `name` if it is in `options`, else `default`, else `options[0]`."""
    requested_value = st.query_params.get(name)
    return (
        requested_value
        if requested_value is not None and requested_value in options
        else default or options[0]
    )


def get_harness(trace: Trace) -> Harness | None:
    path = (
        None
        if get_app_context().is_demo
        else get_assigned_harness(get_app_context().workspace, trace)
    )
    if path is not None:
        return as_harness(path, trace)
    workspace = get_app_context().workspace
    if origin := RUN_ORIGINS.load(workspace, trace.id, ""):
        return origin.build_harness(workspace, get_harness)
    return get_default_harness(trace) or load_played_harness(workspace, trace)


def _persist_selection(key: str, value: object) -> None:
    st.session_state[key] = value
    if st.query_params.get(key) != str(value):
        st.query_params[key] = str(value)
