"""The page header: the run picker, the outcome badge and the budget limits for jobs."""

from collections.abc import Callable

import streamlit as st

from car_core.defaults import DEFAULT_MAX_COST
from car_core.harness import Harness
from car_core.jobs.caps import save_max_calls, save_max_cost
from car_core.trace import Trace, truncate_text
from car_core.workspace import RunSummary
from pages.shared.jobs import get_budget
from pages.shared.loading import handle_finished_load, render_load_control, render_load_status
from pages.shared.state import get_app_context, get_current_run, get_harness, open_page, select_run
from pages.shared.text import render_caption, render_notice, render_outcome_badge, show_errors

_MAX_OPTIONS = 400
_OUTCOME_SYMBOLS = {True: "✓", False: "✕", None: "?"}


def render_run_header(render_actions: Callable[[Trace], None] | None = None) -> Trace:
    """Render the header and return the selected run.

    `render_actions` adds page-specific buttons.
    """
    handle_finished_load()
    trace = get_current_run()
    with st.container(horizontal=True, vertical_alignment="center", wrap=False):
        _render_run_picker(trace)
        render_outcome_badge(trace.passed, trace.label)
        if render_actions is not None:
            with show_errors():
                render_actions(trace)
        render_load_control()
        render_budget_control()
    render_load_status()
    return trace


def render_budget_control() -> None:
    if get_app_context().is_demo:
        return
    workspace, budget, state = get_app_context().workspace, get_budget(), st.session_state
    # The workspace is the source of truth: another tab may have changed the caps.
    state["cap_cost"] = budget.max_cost if budget.is_cost_explicit else None
    state["cap_calls"] = budget.max_calls
    with st.popover("Caps", icon=":material/savings:"):
        render_caption("The caps apply to each job, and are saved in the workspace.")
        st.number_input(
            "Most US dollars a job",
            min_value=0.0,
            value=None,
            step=1.0,
            placeholder=f"{DEFAULT_MAX_COST:.2f} (default)",
            key="cap_cost",
            on_change=lambda: save_max_cost(workspace, st.session_state["cap_cost"]),
        )
        st.number_input(
            "Most model calls a job",
            min_value=1,
            value=None,
            step=100,
            placeholder="Set by the cost cap",
            key="cap_calls",
            on_change=lambda: save_max_calls(workspace, st.session_state["cap_calls"]),
        )


def require_harness(trace: Trace) -> Harness | None:
    """Return the harness of `trace`. If it has none, render a link to Setup and return None."""
    harness = None
    with show_errors():
        harness = get_harness(trace)
    if harness is None:
        render_notice(
            "To replay this run, say which model plays the agent and what counts as a pass."
        )
        if st.button("Set up a harness", type="primary"):
            open_page("setup")
    return harness


def _render_run_picker(trace: Trace) -> None:
    runs_by_file = get_app_context().workspace.list_runs_by_file()
    labels = _build_run_labels(_list_picker_runs(runs_by_file, trace))

    def select_picked_run() -> None:
        file_name, run_id = st.session_state["run_picker"]
        select_run(run_id, file=file_name)

    st.session_state["run_picker"] = trace.source, trace.id
    st.selectbox(
        "Run",
        list(labels),
        format_func=labels.__getitem__,
        key="run_picker",
        on_change=select_picked_run,
        label_visibility="collapsed",
        width=430,
    )


def _list_picker_runs(
    runs_by_file: dict[str | None, list[RunSummary]], trace: Trace
) -> list[RunSummary]:
    """Return one run of every other file, then the runs near `trace` in its file.

    The Runs page searches all runs.
    """
    sibling_runs = runs_by_file.get(trace.source, [])
    index = next((i for i, run in enumerate(sibling_runs) if run.id == trace.id), 0)
    start = max(0, min(index - _MAX_OPTIONS // 2, len(sibling_runs) - _MAX_OPTIONS))
    representatives = [
        next((run for run in runs if run.passed is False), runs[0])
        for file_name, runs in runs_by_file.items()
        if file_name != trace.source
    ]
    return [*representatives[-_MAX_OPTIONS:], *sibling_runs[start : start + _MAX_OPTIONS]]


def _build_run_labels(runs: list[RunSummary]) -> dict[tuple[str | None, str], str]:
    """Label each (file name, run id) uniquely, because Streamlit identifies options by label."""
    labels: dict[str, tuple[str | None, str]] = {}
    for run in runs:
        label = (
            f"{_OUTCOME_SYMBOLS[run.passed]} {truncate_text(run.title, 70)} "
            f"· {run.source or run.format or ''}"
        )
        labels[f"{label} {run.id[:6]}" if label in labels else label] = run.source, run.id
    return {member: label.rstrip(" ·") for label, member in labels.items()}
