"""The "Across runs" view: belief changes by step type, for one file or the whole workspace."""

from collections.abc import Sequence
from typing import Any

import streamlit as st

from car_core.beliefs import REPLAY, Beliefs, BeliefSummary, summarise_beliefs
from car_core.charts.beliefs import format_signed
from car_core.charts.beliefs_audit import MAX_STEP_TYPES, build_step_type_figure
from car_core.errors import CarError
from car_core.jobs.base import Job
from car_core.jobs.beliefs import ReplayBeliefsBatchJob
from car_core.jobs.beliefs_results import load_beliefs_by_channel
from car_core.rollout.cost_estimate import NO_COST
from car_core.runtime.budget import Budget
from car_core.trace import Trace, truncate_text
from car_core.workspace import RunSummary
from pages.shared.chart import render_chart
from pages.shared.job_lookup import find_job_key
from pages.shared.jobs import describe_cost, render_job_result, start_job
from pages.shared.state import get_app_context, get_harness, get_url_choice, open_page
from pages.shared.text import (
    escape_markdown,
    render_caption,
    render_empty_state,
    render_heading,
    render_headline,
)
from pages.views.beliefs.jobs import BeliefContext
from pages.views.beliefs.views import render_channel_picker, render_plain_table

_MAX_BATCH_RUNS = 50
_MAX_LINKS = 8
_MAX_ROWS = 40


def render_runs_view(trace: Trace, include_all_runs: bool) -> None:
    workspace, jobs = get_app_context().workspace, get_app_context().jobs
    runs = workspace.list_runs() if include_all_runs else workspace.list_file_runs(trace)
    run_ids = {run.id for run in runs}

    def matches_job(job: Job[Any]) -> bool:
        return isinstance(job, ReplayBeliefsBatchJob) and all(t.id in run_ids for t in job.runs)

    job_key = find_job_key(matches_job)
    stored_beliefs = load_beliefs_by_channel(workspace, runs)
    replayed_ids = {b.run_id for b in stored_beliefs.get(REPLAY, ()) if not b.partial}
    pending_runs = _list_replayable_runs([run for run in runs if run.id not in replayed_ids])
    if (
        pending_runs
        and not include_all_runs
        and jobs.get(job_key) is None
        and all(c.is_free for c in pending_runs)
    ):
        job_key = _start_replay_job(pending_runs)

    def render_result(job_results: Sequence[Beliefs] = ()) -> None:
        replay_results = {
            b.run_id: b for b in (*stored_beliefs.get(REPLAY, ()), *job_results) if b.scored
        }
        channels = stored_beliefs | (
            {REPLAY: list(replay_results.values())} if replay_results else {}
        )
        if not channels:
            render_headline("Which kinds of step do the damage?")
            return render_empty_state(
                "Score some runs, or draw their replay channel, to find out.", 240
            )
        names = sorted(channels, key=lambda name: -len(channels[name]))
        name = get_url_choice("channel", names)
        summary = summarise_beliefs(channels[name])
        with st.container(horizontal=True, vertical_alignment="center", wrap=False):
            with st.container(gap="xxsmall"):
                render_headline(summary.sentence)
                scope = f"{summary.runs:,} of {len(runs):,} runs · {summary.steps:,} steps"
                render_caption(f"{summary.channel} · {scope}")
            render_channel_picker(names, name)
        return _render_step_types(summary, channels[name])

    render_job_result(job_key, render_result, render_empty=render_result)
    job = jobs.get(job_key)
    if pending_runs and not (job and job.is_running):
        cost_estimate = sum((context.estimate_cost() for context in pending_runs), NO_COST)
        if st.button(
            escape_markdown(
                f"Draw the replay channel of {len(pending_runs)} more runs: "
                f"{describe_cost(cost_estimate)}"
            )
        ):
            _start_replay_job(pending_runs)
            st.rerun()


def _list_replayable_runs(runs: Sequence[RunSummary]) -> list[BeliefContext]:
    contexts = []
    for run in runs[: 4 * _MAX_BATCH_RUNS]:
        trace = get_app_context().workspace.load_trace(run.id, run.source)
        try:
            context = BeliefContext.from_trace(trace, get_harness(trace))
        except CarError:
            continue  # the error is reported when that run is selected
        if context.harness and trace.steps and (context.is_free or not get_app_context().is_demo):
            contexts.append(context)
    return contexts[:_MAX_BATCH_RUNS]


def _start_replay_job(contexts: Sequence[BeliefContext]) -> str:
    """Start the replay channel of `contexts` and return the job's key."""
    batch = ReplayBeliefsBatchJob([job for c in contexts if (job := c.build_replay_job())])
    start_job(batch, Budget() if all(context.is_free for context in contexts) else None)
    return batch.key


def _render_step_types(summary: BeliefSummary, results: Sequence[Beliefs]) -> None:
    titles, channel = {result.run_id: result.title for result in results}, results[0].channel
    if not summary.types:
        return render_caption("Name each run's right answer under Candidates.")

    def open_step(location: Sequence[Any]) -> None:
        open_page("beliefs", location[0], location[1], channel=channel)

    plot, table = st.columns([2, 3])
    with plot:
        height = 80 + 34 * min(MAX_STEP_TYPES, len(summary.types))
        render_chart(build_step_type_figure(summary, results), "types", height, open_step)
    with table:
        render_plain_table(
            [
                {
                    "Step type": truncate_text(step_type.name, 30),
                    "Mean": format_signed(step_type.mean),
                    "SD": format_signed(step_type.sd).lstrip("+"),
                    "Median": format_signed(step_type.median),
                    "Up / down / flat": f"{step_type.positive} / {step_type.negative} "
                    f"/ {step_type.zero}",
                    "Damage": str(step_type.damage),
                    "Repair": str(step_type.repair),
                    "Floored": str(step_type.floored),
                }
                for step_type in summary.types[:_MAX_ROWS]
            ]
        )
    render_caption(summary.mean_sentence)
    setbacks = [
        (step_type.name, *location)
        for step_type in summary.types
        for location in step_type.setbacks
    ]
    if setbacks:
        render_heading("Setbacks")
        render_caption("Steps where the right answer lost its majority, or its odds fell sharply.")
    with st.container(horizontal=True, gap="xsmall"):
        for name, run_id, step in setbacks[:_MAX_LINKS]:
            label = f"{truncate_text(titles[run_id], 40)} · step {step}, {truncate_text(name, 24)}"
            if st.button(escape_markdown(label), key=f"damage-{run_id}-{step}", size="small"):
                open_step((run_id, step))
    return None
