"""Start a background job from a page, and render its partial and final results."""

from collections.abc import Callable
from html import escape
from importlib import import_module
from typing import Any

import streamlit as st

from car_core.jobs.base import Job, TransientJob
from car_core.jobs.caps import load_caps
from car_core.jobs.manager import BackgroundRun
from car_core.rollout import CostEstimate
from car_core.runtime.budget import Budget
from pages.shared.context import get_app_context
from pages.shared.dialogs import is_dialog_open
from pages.shared.text import render_caption, render_notice, show_errors

REFRESH_SECONDS = 0.25
DEMO_REFRESH_SECONDS = 1.0
"""Longer than REFRESH_SECONDS because all demo visitors share one process."""
_GRACE_SECONDS = 0.08
_MAX_KNOWN_JOBS = 20


def get_budget() -> Budget:
    return load_caps(get_app_context().workspace)


def describe_cost(job: Job[Any] | CostEstimate) -> str:
    """Return the estimate and the caps in force, such as "about 120 calls · $0.40 · cap $5.00".

    It also lets `render_job_result` offer to redraw the stored result of `job`.
    """
    estimate = job if isinstance(job, CostEstimate) else job.estimate_cost()
    if isinstance(job, Job):
        _remember_job(job)
    if get_app_context().is_demo:
        return str(estimate)
    return f"{estimate} · {get_budget().describe(is_priced=not estimate.needs_call_cap)}"


def render_cost(job: Job[Any] | CostEstimate) -> None:
    """Render `describe_cost(job)`. It belongs beside every button that starts a job."""
    render_caption(describe_cost(job))


def start_job[T](
    job: Job[T], budget: Budget | None = None, *, redraw: bool = False
) -> BackgroundRun[T]:
    """Start `job` in a background thread, under `budget` or else the user's caps."""
    # Plotly reads numpy from sys.modules and fails if the job thread has only partly imported it.
    import_module("numpy")
    run = get_app_context().jobs.start(job, budget or get_budget(), redraw)
    if not run.wait(_GRACE_SECONDS):  # lets a fast job finish before the first render
        _get_running_keys().add(job.key)
    return run


def record_running_jobs() -> None:
    """Record the jobs that this script run may render as running. Call it before the page."""
    st.session_state["running_job_keys"] = {
        run.job.key for run in get_app_context().jobs.list_running()
    }


def _get_running_keys() -> set[str]:
    keys: set[str] = st.session_state.setdefault("running_job_keys", set())
    return keys


def render_job_result(
    job_key: str,
    render_result: Callable[[Any], None],
    load_stored: Callable[[], Any] | None = None,
    *,
    render_empty: Callable[[], None] | None = None,
    show_status: bool = True,
    show_redraw: bool = True,
) -> None:
    """Render the result of job `job_key`, else that of `load_stored()`, else call `render_empty`.

    If `show_status` is False, omit the progress bar and errors; the caller renders them elsewhere.
    """
    jobs = get_app_context().jobs
    initial_run = jobs.get(job_key)
    # If the job finished during this script run, the widgets above still show it as running.
    was_running = bool(initial_run and (initial_run.is_running or job_key in _get_running_keys()))

    refresh_interval = DEMO_REFRESH_SECONDS if get_app_context().is_demo else REFRESH_SECONDS

    @st.fragment(run_every=refresh_interval if was_running else None)
    def refresh() -> None:
        run = jobs.get(job_key)
        if was_running and run and not run.is_running and not is_dialog_open():
            _get_running_keys().discard(job_key)
            st.rerun()  # a full rerun cancels the refresh timer
        with show_errors():
            if run and show_status:
                render_job_status(run)
            result = run.result if run else None
            if load_stored and not (run and run.is_running):
                # The stored result is the better one if this run failed or was stopped.
                result = load_stored() or result
            if result is not None:
                render_result(result)
                if show_status and show_redraw and not (run and run.is_running):
                    render_redraw_button(run.job if run else _get_known_jobs().get(job_key))
            elif render_empty:
                render_empty()

    refresh()


def render_job_status(run: BackgroundRun[Any]) -> None:
    if run.error:
        render_notice(run.error, "error")
    if not run.is_running:
        return
    with st.container(horizontal=True, vertical_alignment="center", wrap=False):
        retry_error = run.retry_reason
        status_text = (
            f"Retrying. {retry_error}" if retry_error else run.progress.note or run.job.title
        )
        text = escape(f"{status_text} · {run.spend}")
        width = f"{min(1.0, run.progress.fraction or 0.02):.0%}"
        st.html(
            f'<div class="car-caption">{text}</div>'
            f'<div class="car-progress" role="progressbar"><i style="width:{width}"></i></div>'
        )
        st.button("Stop", key=f"stop-{run.job.key}", on_click=run.stop, size="small")


def find_known_job(predicate: Callable[[Job[Any]], bool]) -> Job[Any] | None:
    """Return the job that this tab offered most recently and that satisfies `predicate`."""
    return next(filter(predicate, reversed(_get_known_jobs().values())), None)


def render_redraw_button(job: Job[Any] | None, label: str = "Redraw result") -> None:
    if job is None or isinstance(job, TransientJob) or not (estimate := job.estimate_cost()).calls:
        return
    help_text = f"Sample again and replace this result: {describe_cost(estimate)}."
    if st.button(label, key=f"redraw-{label}-{job.key}", help=help_text):
        start_job(job, redraw=True)
        st.rerun()


def _get_known_jobs() -> dict[str, Job[Any]]:
    """Return the jobs that this tab has offered most recently, by key."""
    known_jobs: dict[str, Job[Any]] = st.session_state.setdefault("known_jobs", {})
    return known_jobs


def _remember_job(job: Job[Any]) -> None:
    known_jobs, key = _get_known_jobs(), job.key
    known_jobs.pop(key, None)
    known_jobs[key] = job
    if len(known_jobs) > _MAX_KNOWN_JOBS:
        del known_jobs[next(iter(known_jobs))]
