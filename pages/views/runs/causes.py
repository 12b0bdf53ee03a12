"""Attribute many failed runs under one budget, and show what their causes share."""

from collections import Counter, defaultdict
from dataclasses import replace
from html import escape
from typing import Any

import streamlit as st

from car_core.attribution.grouping import CauseGroup, Causes, RunCause
from car_core.charts.outcomes import build_bar_html
from car_core.errors import CarError
from car_core.harness import Harness
from car_core.jobs.shared_causes import SharedCausesJob
from car_core.rollout import Provenance
from car_core.stats.proportions import Rate, format_probability
from car_core.text import format_count
from car_core.trace import Trace, truncate_text
from pages.shared.jobs import describe_cost, render_job_result, start_job
from pages.shared.state import get_app_context, get_harness, open_page
from pages.shared.text import render_caption, render_empty_state, render_heading, render_notice
from pages.views.runs.table import FilteredRuns

MAX_RUNS = 200

_COUNT_FIELDS = ("rollouts", "reused", "inconclusive")
_MAX_LISTED = 50

_RunHarnessPairs = list[tuple[Trace, Harness]]


def render_shared_causes(filtered_runs: FilteredRuns) -> None:
    failed_runs = [run for run in filtered_runs.runs if run.passed is False]
    if not failed_runs:
        render_empty_state(
            "No failed run is shown. Clear the filters, or load runs with outcomes.", 200
        )
        return
    if len(failed_runs) > MAX_RUNS:
        render_notice(
            f"This takes the first {MAX_RUNS} of the {len(failed_runs):,} failed runs. Narrow the "
            "search, or use `car-workbench attribute --all` for more."
        )
    pairs = _pair_with_harnesses(
        [
            get_app_context().workspace.load_trace(run.id, run.source)
            for run in failed_runs[:MAX_RUNS]
        ]
    )
    if not pairs:
        return
    context, job = get_app_context(), SharedCausesJob(pairs)
    run = context.jobs.get(job.key)
    latest = run.result if run else None
    problems = {cause.run_id: cause.problem for cause in latest.runs} if latest else {}
    stored_causes = job.load_with_problems(context.workspace, problems)
    if latest:
        stored_causes = replace(stored_causes, spend=latest.spend)
    if not (run and run.is_running):
        _render_find_button(job, stored_causes)
    render_job_result(job.key, _render_groups, lambda: stored_causes)


def _pair_with_harnesses(traces: list[Trace]) -> _RunHarnessPairs:
    pairs, runs_without_harness, error_text = [], [], ""
    for trace in traces:
        try:
            harness = get_harness(trace)
        except CarError as error:
            harness, error_text = None, f" {error}"
        if harness:
            pairs.append((trace, harness))
        else:
            runs_without_harness.append(trace)
    if runs_without_harness:
        with st.container(horizontal=True, vertical_alignment="center", wrap=False):
            render_notice(
                f"{format_count(len(runs_without_harness), 'failed run')} "
                "cannot be replayed yet. A harness says "
                f"which model plays the agent and what counts as a pass.{error_text}"
            )
            if st.button("Set up a harness", type="secondary" if pairs else "primary"):
                open_page("setup", runs_without_harness[0].id)
    # An unreachable model server ends the job, so scripted agents, which need no server, run first.
    return sorted(pairs, key=lambda pair: not pair[1].scripted)


def _render_find_button(job: SharedCausesJob, stored_causes: Causes) -> None:
    pending_pairs = [
        pair
        for pair, run in zip(job.candidates, stored_causes.runs, strict=True)
        if run.decisive is None or run.decisive.partial
    ]
    if not pending_pairs:
        return
    with st.container(horizontal=True, vertical_alignment="center", wrap=False):
        label = f"Find the causes of {format_count(len(pending_pairs), 'failure')}"
        if st.button(label, type="primary", icon=":material/troubleshoot:"):
            start_job(job)
            st.rerun()
        estimate = describe_cost(replace(job, pairs=pending_pairs))
        render_caption(f"Takes {estimate}. All runs share one budget.")


def _render_groups(causes: Causes) -> None:
    verdicts = [run.cause.verdict for run in causes.runs if run.cause]
    if not verdicts and not any(run.problem for run in causes.runs):
        render_empty_state("Find the causes to see at which kind of step these runs are lost.", 200)
        return
    render_heading(causes.sentence)
    rollouts = format_count(sum(verdict.rollouts for verdict in verdicts), "rollout")
    usage_texts = [f"latest job: {causes.spend}"] if causes.spend.calls else []
    render_caption(
        " · ".join(
            [
                rollouts,
                *_merge_provenance_labels([verdict.provenance for verdict in verdicts]),
                *usage_texts,
                "bars show 95% intervals",
            ]
        )
    )
    by_id = {run.run_id: run for run in causes.runs}
    groups = (
        _build_group_html(group, by_id, index == 0) for index, group in enumerate(causes.groups)
    )
    st.html(f'<div class="car-causes">{"".join(groups)}</div>')


def _merge_provenance_labels(provenances: list[Provenance]) -> list[str]:
    """Return the provenance labels, with counts summed over runs of the same configuration."""
    by_kind = defaultdict(list)
    for provenance in provenances:
        by_kind[
            provenance.policy, provenance.scripted, provenance.stand_in, provenance.judge
        ].append(provenance)
    labels = []
    for group in by_kind.values():
        counts: dict[str, Any] = {
            name: sum(getattr(provenance, name) for provenance in group) for name in _COUNT_FIELDS
        }
        resting_on = sum((Counter(provenance.resting_on) for provenance in group), Counter[str]())
        dropped_settings = tuple(sorted({name for p in group for name in p.dropped_settings}))
        labels += replace(
            group[0], resting_on=resting_on, dropped_settings=dropped_settings, **counts
        ).labels
    return list(dict.fromkeys(labels))


def _build_group_html(group: CauseGroup, by_id: dict[str, RunCause], is_first: bool) -> str:
    share = Rate(len(group.run_ids), group.of)
    bar = build_bar_html(share, "failed" if group.has_step else "inconclusive")
    members = "".join(_build_member_html(by_id[run_id]) for run_id in group.run_ids[:_MAX_LISTED])
    if (omitted_count := len(group.run_ids) - _MAX_LISTED) > 0:
        members += f'<div class="car-cause car-muted">and {omitted_count:,} more</div>'
    label = f"<b>{len(group.run_ids):,}</b> · {escape(group.label)}"
    summary = f"<summary><span>{label}</span>{bar}</summary>"
    attribute = " open" if is_first and len(group.run_ids) <= 16 else ""
    return f"<details{attribute}>{summary}{members}</details>"


def _build_member_html(run: RunCause) -> str:
    verdict = run.cause.verdict if run.cause else None
    step = run.cause.step if run.cause else None
    link = f'<a href="./?run={escape(run.run_id)}&amp;step={step or 0}">'
    cells = (
        "" if step is None else f"Step {step}",
        run.action or run.problem or (verdict.headline if verdict else ""),
        f"{format_probability(verdict.confidence)} posterior" if verdict and run.action else "",
    )
    cells_html = "".join(f"<span>{escape(cell)}</span>" for cell in cells)
    return (
        f'<div class="car-cause">{link}{escape(truncate_text(run.title, 60))}</a>{cells_html}</div>'
    )
