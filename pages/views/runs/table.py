"""Search the runs, pick some, and export or delete them."""

from dataclasses import dataclass

import streamlit as st

from car_core.scenarios import samples
from car_core.text import format_count, inflect
from car_core.trace import Trace, compute_hash
from car_core.trace.native import to_json_lines
from car_core.trace.redaction import Redactor, redact_traces
from car_core.workspace import RunSummary
from pages.shared.state import get_app_context, select_run
from pages.shared.text import render_caption, render_empty_state
from pages.views.runs.index import OUTCOMES, RunIndex, to_csv

_ROW_HEIGHT, _MAX_ROWS = 28, 14
_WIDTHS = {"Run": 250, "Outcome": 220, "Task": 70, "Model": 130, "Tools": 165, "File": 190}


@dataclass(frozen=True)
class FilteredRuns:
    """The runs that pass the filters."""

    index: RunIndex
    indexes: list[int]
    runs: list[RunSummary]
    key: str
    """The table's widget key.

    It changes with the rows, so a selection never moves to another run.
    """

    @property
    def selected_runs(self) -> list[RunSummary]:
        rows = st.session_state.get(self.key, {}).get("selection", {}).get("rows", ())
        return [self.runs[row] for row in rows]


def get_run_index() -> RunIndex:
    workspace, cached_index = get_app_context().workspace, st.session_state.get("runs_index")
    listing = workspace.list_runs_by_file()
    if cached_index is None or cached_index.listing is not listing:
        sample_ids = {sample.trace.id for sample in samples()}
        original_names = {file.source: file.original_name for file in workspace.list_files()}
        cached_index = RunIndex(listing, sample_ids, original_names)
        st.session_state["runs_index"] = cached_index
    index: RunIndex = cached_index
    return index


def render_filters(index: RunIndex) -> FilteredRuns:
    if st.session_state.get("file") not in (None, *index.files):
        st.session_state["file"] = None
    query = st.text_input(
        "Search",
        placeholder="Search titles, requests, models and tools",
        icon=":material/search:",
        label_visibility="collapsed",
        live=True,
        key="q",
        bind="query-params",
    )
    outcome = st.segmented_control(
        "Outcome",
        list(OUTCOMES),
        label_visibility="collapsed",
        key="outcome",
        bind="query-params",
    )
    file = st.selectbox(
        "File",
        index.files,
        index=None,
        placeholder="All files",
        label_visibility="collapsed",
        width=260,
        key="file",
        bind="query-params",
    )
    positions = index.find_indexes(query, outcome, file)
    runs = [index.runs[row_index] for row_index in positions]
    rows_hash = compute_hash([(run.source, run.id) for run in runs])
    return FilteredRuns(index, positions, runs, f"runs-{rows_hash}")


def select_row(run: RunSummary) -> None:
    select_run(run.id, file=run.source)


def render_run_table(filtered_runs: FilteredRuns) -> None:
    def on_select() -> None:
        cells = st.session_state[filtered_runs.key]["selection"]["cells"]
        if cells and cells != st.session_state.get("runs_cell"):
            select_row(filtered_runs.runs[cells[0][0]])
        elif len(filtered_runs.selected_runs) == 1:
            select_row(filtered_runs.selected_runs[0])
        st.session_state["runs_cell"] = cells

    if not filtered_runs.runs:
        render_empty_state("No run matches. Clear the search or the filters.", 200)
        return
    has_labels = any(run.label for run in filtered_runs.runs)
    widths = _WIDTHS | ({} if has_labels else {"Run": 380, "Outcome": 80})
    columns = {name: st.column_config.Column(width=width) for name, width in widths.items()}
    with st.container(key="runs_table"):
        st.dataframe(
            filtered_runs.index.table.take(filtered_runs.indexes),
            height=34 + _ROW_HEIGHT * min(len(filtered_runs.runs), _MAX_ROWS),
            row_height=_ROW_HEIGHT,
            hide_index=True,
            placeholder="",
            column_config=columns
            | {
                "Tokens": st.column_config.NumberColumn(format="localized"),
                "Cost": st.column_config.NumberColumn(format="$%.4f", help="As the log records it"),
            },
            on_select=on_select,
            selection_mode=["multi-row", "single-cell"],
            key=filtered_runs.key,
        )


def render_export_and_delete(filtered_runs: FilteredRuns) -> None:
    """Render Export and Delete.

    Both apply to the selected runs, or else all filtered runs, and their sub-agents.
    """
    workspace, target_runs = (
        get_app_context().workspace,
        filtered_runs.selected_runs or filtered_runs.runs,
    )
    runs = filtered_runs.index.list_with_subagents(target_runs)
    count_text = format_count(len(runs), "run")
    scope_text = "ticked" if filtered_runs.selected_runs else "shown"

    def load_traces(summaries: list[RunSummary]) -> list[Trace]:
        return [workspace.load_trace(run.id, run.source) for run in summaries]

    def build_csv() -> bytes:
        # A truncated title can end inside a value that only the full request reveals.
        truncated_runs = [run for run in runs if run.title.endswith("…")]
        requests = [trace.request for trace in load_traces(truncated_runs)]
        return to_csv(Redactor(requests, runs, mask=mask).redact(runs))

    with st.popover("Export", icon=":material/download:", disabled=not runs):
        render_caption(f"The {count_text} {scope_text}.")
        mask = st.checkbox("Mask credentials, e-mail addresses and card numbers", True)
        st.download_button(
            "Whole runs, to load again",
            lambda: to_json_lines(redact_traces(load_traces(runs), mask)),
            "runs.jsonl",
            on_click="ignore",
            width="stretch",
        )
        st.download_button(
            "The table, as CSV",
            build_csv,
            "runs.csv",
            on_click="ignore",
            width="stretch",
        )
    if get_app_context().is_demo:
        return

    def delete_runs() -> None:
        deleted_ids = workspace.remove_from_files([(run.source, run.id) for run in runs])
        message = f"Deleted {count_text}."
        if kept_count := len({run.id for run in runs} - deleted_ids):
            message += f" {kept_count:,} {inflect(kept_count, 'stays', 'stay')} in another file."
        st.session_state["runs_news"] = message

    with st.popover(
        "Delete", icon=":material/delete:", disabled=not runs, key=f"x-{filtered_runs.key}"
    ):
        render_caption(
            f"This deletes the {count_text} {scope_text}, "
            "with every rollout and result, and any fix test "
            "or comparison that they were part of. It cannot be undone. "
            "Another loaded file keeps its copy of a run, with the results. "
            "Your log files are not touched."
        )
        is_busy = bool(get_app_context().jobs.list_running())
        st.button(f"Delete {count_text}", type="primary", on_click=delete_runs, disabled=is_busy)
        if is_busy:
            render_caption("A job is running. Wait for it, or stop it, first.")
