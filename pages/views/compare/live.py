"""Run a harness and its variants now, on the tasks of a loaded file."""

from typing import cast

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from car_core.charts.comparison import build_changes_html
from car_core.comparison import Comparison, OutcomeRuleMismatchError
from car_core.comparison.configurations import Configuration, resolve_task_harness
from car_core.comparison.scoring import replace_scorer
from car_core.comparison.sides import MAX_SIDES
from car_core.comparison.stored import StoredComparison
from car_core.comparison.tasks import (
    DEFAULT_REPEATS,
    build_task_count_warning,
    select_distinct_tasks,
)
from car_core.comparison.variants import build_configured_opening, compare_configurations
from car_core.errors import InputError
from car_core.harness import Harness
from car_core.jobs.comparison import COMPARISONS, HarnessComparisonJob, list_comparisons
from car_core.jobs.harnesses import build_baseline
from car_core.jobs.variants import load_variants
from car_core.text import format_count
from car_core.trace import Trace
from pages.shared.jobs import render_cost, render_job_result, start_job
from pages.shared.state import get_app_context, get_harness, get_url_choice, open_page
from pages.shared.text import (
    render_empty_state,
    render_heading,
    render_notice,
    show_errors,
)
from pages.views.compare.files import ResultFile, get_default_selection
from pages.views.compare.harnesses import (
    list_alternative_harnesses,
    load_if_path,
)
from pages.views.compare.origins import build_generated_origins
from pages.views.compare.result_picker import render_result_picker
from pages.views.compare.variant import show_variant_dialog
from pages.views.compare.view import render_comparison_summary, render_comparison_view

BASELINE = "Unchanged"

_DEFAULT_TASK_COUNT = 50
_EMPTY_STATE_TEXT = (
    "Make a variant, or pick a saved harness. Each is run beside the unchanged agent, on the same "
    "tasks and under one budget."
)


def render_live_comparison(files: dict[str, ResultFile], controls: DeltaGenerator) -> None:
    workspace = get_app_context().workspace
    with controls:
        file = _render_file_picker(files)
    all_tasks = _load_tasks(file.run_ids)
    harness = get_harness(all_tasks[0])
    if harness is None:
        render_notice(
            "To run these tasks, say which model plays the agent and what counts as a pass."
        )
        if st.button("Set up a harness", type="primary"):
            open_page("setup", all_tasks[0].id)
        return
    alternatives = load_variants(workspace, all_tasks[0]) | list_alternative_harnesses(all_tasks[0])
    picker_key = f"rivals-{file.key}"
    with controls:
        selected_names = st.multiselect(
            "Against",
            list(alternatives),
            key=picker_key,
            max_selections=MAX_SIDES - 1,
            placeholder="Against…",
            label_visibility="collapsed",
            persist_state="session",
        )
        if st.button("Make a variant", icon=":material/add:"):
            show_variant_dialog(all_tasks[0], harness, picker_key)
    with st.container(horizontal=True, vertical_alignment="bottom", wrap=False):
        task_count = st.number_input(
            f"Tasks, of {len(all_tasks):,}",
            1,
            len(all_tasks),
            min(len(all_tasks), _DEFAULT_TASK_COUNT),
            width=150,
        )
        repeats = st.number_input("Runs a task", 1, 100, DEFAULT_REPEATS, width=150)
        button = st.container(width="content")
        tasks, job = all_tasks[:task_count], None
        with show_errors():
            configurations: dict[str, Configuration] = {
                BASELINE: build_baseline(tasks, harness, get_harness)
            }
            configurations |= {
                name: load_if_path(alternatives[name])
                for name in selected_names
                if name != BASELINE
            }
            form_job = _build_job(tasks, configurations, harness, repeats)
            render_cost(form_job)
            job = form_job if selected_names else None
        is_started = button.button("Run the comparison", type="primary", disabled=job is None)
        if job and is_started:
            start_job(job)
        result_key = _render_result_picker(all_tasks[0], job, is_started)
    if warning := build_task_count_warning(task_count, len(selected_names)):
        render_notice(warning, "warning")
    _render_result(all_tasks, result_key, job)


def _render_result_picker(
    first_task: Trace, form_job: HarnessComparisonJob | None, is_started: bool
) -> str:
    """Return the result key. It defaults to a running job, then the newest complete result."""
    comparisons = list_comparisons(get_app_context().workspace, first_task)
    labels = {key: _describe_stored(stored) for key, stored in comparisons.items()}
    default_key = min(
        labels, key=lambda key: COMPARISONS.is_partial(comparisons[key]), default=None
    )
    for run in get_app_context().jobs.list_runs(HarnessComparisonJob):
        job = cast(HarnessComparisonJob, run.job)
        if run.is_running and job.tasks[0].id == first_task.id:
            default_key = job.result_key
            labels = {default_key: ", ".join(list(job.configurations)[1:])} | labels
    form_key = form_job.result_key if form_job else None
    return render_result_picker(
        "comparison", "Comparisons", labels, form_key, default_key, is_started=is_started
    )


def _describe_stored(stored: StoredComparison) -> str:
    names = ", ".join(side.name for side in stored.sides[1:] or stored.sides)
    run_count = len(stored.sides[0].runs) + len(stored.sides[0].pending)
    suffix = " · partial" if COMPARISONS.is_partial(stored) else ""
    return f"{names} · {format_count(run_count, 'run')} a side{suffix}"


def _render_result(
    tasks: list[Trace], result_key: str, form_job: HarnessComparisonJob | None
) -> None:
    context, job_key = get_app_context(), HarnessComparisonJob.build_key(tasks[0], result_key)
    stored = COMPARISONS.load(context.workspace, tasks[0].id, result_key)

    def render_comparison(comparison: Comparison) -> None:
        if (run := context.jobs.get(job_key)) and run.is_running:
            return render_comparison_summary(comparison)
        task_run_ids = set(stored.run_ids if stored else ())
        compared_tasks = [task for task in tasks if task.id in task_run_ids]
        origins = build_generated_origins(comparison, compared_tasks)
        remarks = [
            f"{side.name}: {', '.join(side.variant.changes)}."
            for side in comparison.sides
            if side.variant and side.variant.name
        ]
        return render_comparison_view(comparison, origins, remarks)

    render_job_result(
        job_key,
        render_comparison,
        lambda: stored.comparison if stored else None,
        render_empty=lambda: _render_preview(form_job),
    )


def _render_preview(job: HarnessComparisonJob | None) -> None:
    if job is None:
        render_empty_state(_EMPTY_STATE_TEXT, 200)
        return
    task = job.tasks[0]
    openings = {
        name: build_configured_opening(
            task, resolve_task_harness(task, configuration, job.baseline)
        )
        for name, configuration in job.configurations.items()
    }
    baseline_opening = openings.pop(BASELINE)
    for name, opening in openings.items():
        render_heading(f"How “{name}” differs")
        st.html(build_changes_html(compare_configurations(baseline_opening, opening)))


def _render_file_picker(files: dict[str, ResultFile]) -> ResultFile:
    default_key = (get_default_selection(files) or list(files))[0]
    st.session_state["compare_tasks"] = get_url_choice("tasks", list(files), default_key)
    key = st.selectbox(
        "Tasks from",
        list(files),
        format_func=lambda key: f"Tasks of {files[key].name}",
        key="compare_tasks",
        on_change=lambda: st.query_params.update(tasks=st.session_state["compare_tasks"]),
        label_visibility="collapsed",
        width=290,
    )
    return files[key]


def _build_job(
    tasks: list[Trace], configurations: dict[str, Configuration], harness: Harness, repeats: int
) -> HarnessComparisonJob:
    """If the outcome rules differ, render an offer to score all sides with that of `harness`."""
    try:
        return HarnessComparisonJob(tasks, configurations, repeats)
    except OutcomeRuleMismatchError as mismatch:
        if not (harness.outcome and st.checkbox("Score all by the unchanged harness's rule")):
            raise InputError(mismatch.cause) from None
    rescored_configurations = {
        name: replace_scorer(configuration, harness)
        if isinstance(configuration, Harness)
        else configuration
        for name, configuration in configurations.items()
    }
    return HarnessComparisonJob(tasks, rescored_configurations, repeats)


def _load_tasks(run_ids: tuple[str, ...]) -> list[Trace]:
    cache_entry = st.session_state.get("compare_task_list")
    if cache_entry is None or cache_entry[0] != run_ids:
        runs = list(map(get_app_context().workspace.load_trace, run_ids))
        cache_entry = st.session_state["compare_task_list"] = run_ids, select_distinct_tasks(runs)
    tasks: list[Trace] = cache_entry[1]
    return tasks
