"""The table of tasks, and one task's two runs side by side."""

from collections.abc import Sequence

import streamlit as st

from car_core.attribution import Cause
from car_core.charts.attribution import build_blame_figure, build_rescue_figure
from car_core.charts.comparison import TaskRow, build_task_rows, format_results
from car_core.comparison import Comparison
from car_core.comparison.pairing import Task
from car_core.harness import Harness
from car_core.jobs.cause import CauseJob, load_cause
from car_core.jobs.sequence import JobSequence
from car_core.trace import Trace, compute_hash, truncate_text
from pages.shared.aligned import render_aligned_runs
from pages.shared.chart import render_chart
from pages.shared.conversation import render_conversation
from pages.shared.jobs import render_cost, render_job_result, start_job
from pages.shared.state import get_app_context, open_page
from pages.shared.text import escape_markdown, render_caption, render_empty_state, render_heading
from pages.views.beliefs.plot import render_compared_beliefs
from pages.views.compare.origins import RunOrigins

RunsBySide = dict[str, tuple[Trace, Harness | None]]

_HEIGHT, _CHART_HEIGHT = 560, 250


def render_tasks_view(comparison: Comparison, side: int, origins: RunOrigins) -> None:
    rows = build_task_rows(comparison, side)
    requested_task = st.query_params.get("task")
    row = next((row for row in rows if row.task.name == requested_task), rows[0])
    left, right = st.columns([2, 3])
    with left:
        _render_task_table(comparison, side, rows)
    with right, st.container(gap="xsmall"):
        visible_runs = _render_run_pair(comparison, side, row.task, origins)
    if visible_runs:
        _render_step_charts(
            visible_runs, _find_failed_runs(comparison, row.task, visible_runs, origins), origins
        )


def _render_task_table(comparison: Comparison, side: int, rows: Sequence[TaskRow]) -> None:
    key = f"tasks-{compute_hash([row.task.name for row in rows])}"

    def on_select() -> None:
        for position, _ in st.session_state[key]["selection"]["cells"][:1]:
            st.query_params["task"] = rows[position].task.name

    table = {"task": [row.task.name for row in rows]}
    columns = {"task": st.column_config.Column("Task")}
    for number in dict.fromkeys((0, side)):
        table[str(number)] = [format_results(row.task.get_results(number)) for row in rows]
        title = f"{'B' if number else 'A'}: {comparison.sides[number].name}"
        columns[str(number)] = st.column_config.Column(title, width=130)
    if side:
        table["Solved by"] = [row.finding for row in rows]
    with st.container(key="compare_table", gap="xsmall"):
        st.dataframe(
            table,
            height=min(_HEIGHT, 34 + 28 * len(rows)),
            row_height=28,
            hide_index=True,
            column_config=columns,
            on_select=on_select,
            selection_mode="single-cell",
            key=key,
        )
        unpaired_count = sum(row.finding == "unpaired" for row in rows) if side else 0
        unpaired_note = (
            f" The last {unpaired_count:,} are unpaired, and left out of the difference."
        )
        render_caption(
            "Click a task to read its runs."
            + (unpaired_note if unpaired_count and comparison.is_paired else "")
        )


def _render_run_pair(
    comparison: Comparison, side: int, task: Task, origins: RunOrigins
) -> RunsBySide:
    visible_runs: RunsBySide = {}
    with st.container(horizontal=True, vertical_alignment="center", wrap=False):
        render_heading(f"Task {task.name}")
        for number, default_index in _select_contrasting_runs(task, side).items():
            name, runs = comparison.sides[number].name, task.runs[number]
            run = runs[default_index]
            if len(runs) > 1:
                labels = [
                    f"{n + 1}. {format_results([r.passed])} {r.label or ''}"
                    for n, r in enumerate(runs)
                ]
                selected_label = st.selectbox(
                    escape_markdown(name),
                    labels,
                    default_index,
                    key=f"run-{compute_hash(task.name, name, side)}",
                    label_visibility="collapsed",
                    width=190,
                )
                run = runs[labels.index(selected_label)]
            visible_runs[name] = run, origins.get_harness(name, run)
    runs = [run for run, _ in visible_runs.values()]
    if len(visible_runs) == 2:
        harness = next(iter(visible_runs.values()))[1]
        kinds = harness.kinds if harness else None
        render_aligned_runs(runs[0], runs[1], kinds=kinds, height=_HEIGHT - 90)
    elif runs:
        render_conversation(runs[0].messages, height=_HEIGHT - 60, opening=runs[0].opening)
    with st.container(horizontal=True):
        for number, (name, (run, _)) in enumerate(visible_runs.items()):
            title = escape_markdown(f"Investigate the run of {truncate_text(name, 30)}")
            if st.button(title, f"open-{number}", type="tertiary", icon=":material/troubleshoot:"):
                origins.add_to_workspace(name, run)
                open_page("investigate", run.id)
    return {name: pair for name, pair in visible_runs.items() if pair[0].steps}


def _select_contrasting_runs(task: Task, side: int) -> dict[int, int]:
    """Map each side that has `task` to a run index, preferring runs with different outcomes."""
    side_indexes = [number for number in dict.fromkeys((0, side)) if task.runs[number]]
    if len(side_indexes) < 2:
        return dict.fromkeys(side_indexes, 0)
    a, b = task.get_results(0), task.get_results(side)
    is_baseline_better = a.count(True) / len(a) > b.count(True) / len(b)
    is_tied = a.count(True) / len(a) == b.count(True) / len(b)
    preferred_outcomes = (False, False) if is_tied else (is_baseline_better, not is_baseline_better)
    run_indexes = (
        r.index(outcome) if outcome in r else 0
        for r, outcome in zip((a, b), preferred_outcomes, strict=True)
    )
    return dict(zip(side_indexes, run_indexes, strict=True))


def _find_failed_runs(
    comparison: Comparison, task: Task, visible_runs: RunsBySide, origins: RunOrigins
) -> dict[str, tuple[Trace, Harness]]:
    """Return one failed run of `task` per side that has one, preferring those in `visible_runs`."""
    failed_runs = {}
    for side, runs in zip(comparison.sides, task.runs, strict=True):
        preferred_runs = [visible_runs[side.name][0]] if side.name in visible_runs else []
        run = next(
            (run for run in (*preferred_runs, *runs) if run.passed is False and run.steps), None
        )
        if run and (harness := origins.get_harness(side.name, run)):
            failed_runs[side.name] = run, harness
    return failed_runs


def _render_step_charts(
    visible_runs: RunsBySide, failed_runs: dict[str, tuple[Trace, Harness]], origins: RunOrigins
) -> None:
    workspace = get_app_context().workspace
    job = JobSequence([CauseJob(*pair) for pair in failed_runs.values()])
    job_key = job.key
    causes, beliefs = st.columns([2, 1])

    def render_result(_: object = None) -> None:
        stored_causes = {
            name: load_cause(workspace, run, h) for name, (run, h) in failed_runs.items()
        }
        causes_by_side = {name: cause for name, cause in stored_causes.items() if cause}
        blames = {name: cause.blame for name, cause in causes_by_side.items() if cause.blame}
        left, right = st.columns(2)
        with left:
            render_heading("Rescue curves")
            if causes_by_side:
                render_chart(build_rescue_figure(causes_by_side), "compare-rescue", _CHART_HEIGHT)
            else:
                render_empty_state(
                    _explain_missing_cause(visible_runs, bool(failed_runs)), _CHART_HEIGHT // 2
                )
        with right:
            labels = dict.fromkeys(blame.label for blame in blames.values())
            render_heading(f"Blame ({' and '.join(labels)})" if labels else "Blame")
            if blames:
                render_chart(build_blame_figure(blames), "compare-blame", _CHART_HEIGHT)
            else:
                render_empty_state("It is split once a step is found to blame.", _CHART_HEIGHT // 2)
        for name, cause in causes_by_side.items():
            render_caption(f"{name}: {cause.sentence}")

    with causes:
        render_job_result(job_key, render_result, render_empty=render_result)
        job_run = get_app_context().jobs.get(job_key)
        current_causes = {
            name: load_cause(workspace, run, h) for name, (run, h) in failed_runs.items()
        }
        pending_runs = {
            name: failed_runs[name] for name, c in current_causes.items() if c is None or c.partial
        }
        if pending_runs and not (job_run and job_run.is_running):
            _render_find_button(job, pending_runs, origins)
    with beliefs:
        render_heading("Beliefs")
        render_compared_beliefs(visible_runs, height=_CHART_HEIGHT)


def _explain_missing_cause(visible_runs: RunsBySide, can_find: bool) -> str:
    if can_find:
        return "Find the cause to see where each failed run could still be rescued."
    if all(run.passed for run, _ in visible_runs.values()):
        return "Only a failed run has a rescue curve. Pick a task that has one."
    return "These runs need a harness. Investigate one, and set it up there."


def _render_find_button(
    job: JobSequence[Cause], runs: dict[str, tuple[Trace, Harness]], origins: RunOrigins
) -> None:
    with st.container(horizontal=True, vertical_alignment="center"):
        label = "Find the cause on each side" if len(runs) > 1 else "Find the cause"
        if st.button(label, key="compare-causes"):
            for name, (run, _) in runs.items():
                origins.add_to_workspace(name, run)
            start_job(job)
            st.rerun()
        render_cost(JobSequence([CauseJob(*pair) for pair in runs.values()]))
