"""Load files or a directory into the workspace in a background job."""

from typing import Literal

import streamlit as st

from car_core.jobs.loading import LoadJob, LoadResult, Upload
from car_core.scenarios import samples
from car_core.scenarios.installation import add_samples
from pages.shared.jobs import render_job_result, start_job
from pages.shared.state import get_app_context, select_run
from pages.shared.text import render_caption, render_notice


def render_load_control(button_type: Literal["primary", "secondary"] = "secondary") -> None:
    if get_app_context().is_demo:
        return
    widget_version = st.session_state.setdefault("runs_load_round", 0)
    with st.popover(
        "Load", icon=":material/upload:", type=button_type, key=f"runs_load-{widget_version}"
    ):
        render_caption("Logs of any supported format, zipped or not. The format is detected.")
        files = st.file_uploader(
            "Files", accept_multiple_files=True, key=f"runs_files-{widget_version}"
        )
        with st.form("runs_path", border=False):
            path = st.text_input("Or a file or folder on this computer", placeholder="~/logs")
            is_submitted = st.form_submit_button("Load from this path")
        workspace = get_app_context().workspace
        if not all(workspace.has_run(sample.trace.id) for sample in samples()):
            st.button("Add the samples", key="load_samples", on_click=add_samples, args=[workspace])
    if files:
        _start_load_job([(file.name, file.getvalue()) for file in files])
    elif is_submitted and (path := path.strip().strip("\"'")):
        _start_load_job(path)


def _start_load_job(logs: str | list[Upload]) -> None:
    st.session_state.update(runs_news=None, runs_told=None)
    st.session_state["runs_loading"] = start_job(LoadJob(logs, get_app_context().workspace)).job.key
    st.session_state["runs_load_round"] += 1
    st.rerun()


def handle_finished_load() -> set[str | None] | None:
    """Once this session's load job ends, select its first failed run and return its file names."""
    state = st.session_state
    run = get_app_context().jobs.get(state.get("runs_loading", ""))
    if not run or run.is_running:
        return None
    del state["runs_loading"]
    load_result: LoadResult | None = run.result
    if load_result is None:
        state["runs_told"] = [(run.error or "The load was stopped.", "error")]
        return None
    state["runs_told"] = [(sentence, "warning") for sentence in load_result.skipped]
    state["runs_news"] = load_result.sentence
    select_run(load_result.first_run_id, file=load_result.first_file_name)
    return load_result.file_names


def render_load_status() -> None:
    if job_key := st.session_state.get("runs_loading"):
        run = get_app_context().jobs.get(job_key)
        if run and not run.is_running:  # it finished while this page was rendering
            st.rerun()
        render_job_result(job_key, lambda _: None)
    if notices := st.session_state.get("runs_told"):
        with st.container(horizontal=True, wrap=False):
            with st.container(
                gap="xxsmall", height=130 if len(notices) > 3 else "content", border=False
            ):
                for text, kind in notices:
                    render_notice(text, kind)
            st.button(
                "Dismiss", type="tertiary", on_click=st.session_state.pop, args=["runs_told", None]
            )
