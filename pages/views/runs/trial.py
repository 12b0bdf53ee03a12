"""The selected run, beside another trial of its task. No model is called."""

import streamlit as st

from car_core.comparison.alignment import align, closest
from car_core.errors import CarError
from car_core.trace import ToolKind, Trace, truncate_text
from car_core.workspace import RunSummary
from pages.shared.aligned import render_aligned_runs
from pages.shared.conversation import render_conversation
from pages.shared.state import get_app_context, get_harness, get_url_choice, open_page
from pages.shared.text import render_caption, render_heading, render_notice, render_outcome_badge
from pages.views.runs.index import RunIndex
from pages.views.runs.table import FilteredRuns, select_row

SIDE_BY_SIDE_VIEW = "Side by side"

_MAX_TRIALS = 24
_MAX_OPTIONS = 400
_MAX_MESSAGES = 200
_NAMES = {
    False: ("the failed run", "the passing trial"),
    True: ("the passing run", "the failed trial"),
    None: ("this run", "the other trial"),
}


def render_run_summary(index: RunIndex, trace: Trace) -> None:
    """Render the summary of `trace` below the run table."""
    other_trial = closest(trace, _load_trials(index, trace))
    with st.container(border=True, gap="xsmall"):
        with st.container(horizontal=True, vertical_alignment="center", wrap=False):
            render_heading(truncate_text(trace.title, 110))
            _render_outcome_and_notes(trace)
            if other_trial:
                st.button(
                    SIDE_BY_SIDE_VIEW,
                    on_click=st.session_state.update,
                    kwargs={"view": SIDE_BY_SIDE_VIEW},
                )
            if st.button("Investigate", type="primary"):
                open_page("investigate", trace.id)
        if other_trial:
            render_caption(
                align(trace, other_trial, _get_tool_kinds(trace)).sentence(*_NAMES[trace.passed])
            )
        else:
            render_caption(truncate_text(trace.request, 200))


def render_side_by_side(filtered_runs: FilteredRuns, trace: Trace) -> None:
    index, trials = filtered_runs.index, dict[str, Trace]()
    for trial in _load_trials(index, trace):
        trials.setdefault(trial.id, trial)
    closest_trial = closest(trace, list(trials.values()))
    other_trial = closest_trial and trials[get_url_choice("beside", list(trials), closest_trial.id)]
    failed_runs = list(filter(filtered_runs.index.has_passing_trial, filtered_runs.runs))[
        :_MAX_OPTIONS
    ]
    with st.container(horizontal=True, vertical_alignment="center", wrap=False):
        summary = index.get_summary(trace)
        if selected_run := _render_run_picker("Run", [summary, *failed_runs], summary):
            select_row(selected_run)
            st.rerun()
        trial_options = list(map(index.get_summary, trials.values()))
        if other_trial and (
            selected_run := _render_run_picker(
                "Beside", trial_options, index.get_summary(other_trial)
            )
        ):
            st.query_params["beside"] = selected_run.id
            st.rerun()
        _render_outcome_and_notes(trace)
        if st.button("Investigate", type="primary"):
            alignment = other_trial and align(trace, other_trial, _get_tool_kinds(trace))
            step = (
                alignment.rows[alignment.focus].a
                if alignment and alignment.focus is not None
                else None
            )
            open_page("investigate", trace.id, step.index if step else None)
    if other_trial:
        render_aligned_runs(trace, other_trial, _NAMES[trace.passed], kinds=_get_tool_kinds(trace))
        return
    trial_kind = {False: "passing", True: "failed", None: "other"}[trace.passed]
    render_notice(
        f"No {trial_kind} trial of this task is loaded. Load one, pick another run, or investigate "
        "this one by replaying it."
    )
    render_conversation(trace.messages[:_MAX_MESSAGES], opening=trace.opening)
    if len(trace.messages) > _MAX_MESSAGES:
        render_caption("The rest of this run is on Investigate.")


def _load_trials(index: RunIndex, trace: Trace) -> list[Trace]:
    """Load the contrasting trials of `trace`.

    A trial from another file must have the same `user_brief`, since files may reuse an id for
    different tasks.
    """
    summaries = index.list_contrasting_trials(index.get_summary(trace))[:_MAX_TRIALS]
    trials = (get_app_context().workspace.load_trace(run.id, run.source) for run in summaries)
    return [t for t in trials if t.source == trace.source or t.user_brief == trace.user_brief]


def _get_tool_kinds(trace: Trace) -> dict[str, ToolKind]:
    try:
        harness = get_harness(trace)
    except CarError:  # the Investigate and Setup pages report the error
        return {}
    return dict(harness.kinds) if harness else {}


def _render_run_picker(
    label: str, runs: list[RunSummary], current: RunSummary
) -> RunSummary | None:
    """Render a run selectbox. Return the selected run, or None if it is still `current`."""
    options: dict[str, RunSummary] = {}
    for run in {(run.source, run.id): run for run in runs}.values():
        name = f"{label}: {truncate_text(run.title, 60)}"
        options[f"{name} · {run.source} · {run.id[:6]}" if name in options else name] = run
    index = list(options.values()).index(current)
    key = f"runs_{label}-{current.source}-{current.id}-{st.session_state.get('runs_picks', 0)}"
    selected_run = options[
        st.selectbox(label, list(options), index, label_visibility="collapsed", key=key)
    ]
    if selected_run == current:
        return None
    st.session_state["runs_picks"] = st.session_state.get("runs_picks", 0) + 1
    return selected_run


def _render_outcome_and_notes(trace: Trace) -> None:
    with st.container(width="content"):
        render_outcome_badge(trace.passed, trace.label)
    if trace.notes:
        with st.popover(f"Notes ({len(trace.notes)})", type="tertiary"):
            for note in trace.notes:
                render_notice(note)
