"""Compact belief charts for the Investigate and Compare pages."""

from collections.abc import Callable, Mapping

import streamlit as st

from car_core.beliefs import REPLAY, Beliefs
from car_core.charts.beliefs import build_belief_comparison_figure, build_belief_figure
from car_core.harness import Harness
from car_core.trace import Trace
from pages.shared.chart import render_chart
from pages.shared.jobs import describe_cost, render_job_result
from pages.shared.state import get_app_context, select_step
from pages.shared.text import escape_markdown, render_caption, render_empty_state
from pages.views.beliefs.jobs import BeliefContext, replay_if_free, start_replay

_BUTTON_HEIGHT = 44


def render_belief_plot(
    trace: Trace, harness: Harness, cause_step: int | None = None, height: int = 190
) -> None:
    """Render the replay channel of `trace`.

    A scripted sample is computed immediately. Other runs show their stored rollouts, or a button
    that starts the job.
    """
    context = BeliefContext.from_trace(trace, harness)
    if context.harness is None:
        return render_empty_state("Give the harness an outcome rule on the Setup page.", height)
    replay_if_free(context)

    def render_result(job_results: Beliefs | list[Beliefs]) -> None:
        beliefs = next(
            (b for b in context.collect_results(job_results) if b.channel == REPLAY), None
        )
        if beliefs is None:
            return render_placeholder()
        job = get_app_context().jobs.get(context.job_key)
        is_unfinished = not context.is_free and (beliefs.partial or bool(job and job.error))
        chart_height = height - _BUTTON_HEIGHT if is_unfinished else height
        render_chart(
            build_belief_figure(beliefs, cause_step), "belief-plot", chart_height, select_step
        )
        if is_unfinished:
            render_replay_button(context, "Fill in")
        return None

    def render_placeholder() -> None:
        text = "Redraw each step to see where the run turned."
        render_empty_state(text, height if context.is_free else height - _BUTTON_HEIGHT)
        if not context.is_free:
            render_replay_button(context, "Draw")

    return render_job_result(
        context.job_key,
        render_result,
        context.load_replay_beliefs,
        render_empty=render_placeholder,
        show_status=not context.is_free,
    )


def render_compared_beliefs(
    runs: Mapping[str, tuple[Trace, Harness | None]],
    key: str = "compared-beliefs",
    height: int = 240,
    *,
    overlay: bool = False,
) -> None:
    """Plot `runs` on shared axes, using a channel that all of them have."""
    contexts = {name: BeliefContext.from_trace(*run) for name, run in runs.items() if run[0].steps}
    for context in contexts.values():
        replay_if_free(context)

    def render_result(_: object = None) -> None:
        beliefs_by_run = {
            name: {b.channel: b for b in context.collect_results()}
            for name, context in contexts.items()
        }
        channels = [
            REPLAY,
            *(channel for results in beliefs_by_run.values() for channel in results),
        ]
        shared_channel = next(
            (c for c in channels if all(c in by_channel for by_channel in beliefs_by_run.values())),
            None,
        )
        if shared_channel is not None and beliefs_by_run:
            sides = {name: results[shared_channel] for name, results in beliefs_by_run.items()}
            render_chart(build_belief_comparison_figure(sides, overlay=overlay), key, height)
            for name, beliefs in sides.items():
                render_caption(f"{name}: {beliefs.sentence} ({beliefs.label})")
            return
        render_empty_state(
            "To compare beliefs, draw or score each run under one channel.", height // 2
        )
        for name, context in contexts.items():
            if context.harness and not context.is_free and REPLAY not in beliefs_by_run[name]:
                render_replay_button(context, f"Draw {name}")

    jobs = (
        (context.job_key, get_app_context().jobs.get(context.job_key))
        for context in contexts.values()
    )
    render_job_result(
        next((job_key for job_key, job in jobs if job and (job.is_running or job.error)), key),
        render_result,
        render_empty=render_result,
    )


def render_replay_button(
    context: BeliefContext,
    verb: str,
    rollouts: int | None = None,
    on_start: Callable[[], None] = st.rerun,
) -> None:
    job = get_app_context().jobs.get(context.job_key)
    if (
        (replay_job := context.build_replay_job(rollouts)) is None
        or (job and job.is_running)
        or (get_app_context().is_demo and not context.is_free)
    ):
        return
    rollouts_per_step = replay_job.rollouts_per_step
    cost_estimate = context.estimate_cost(rollouts_per_step)
    if st.button(
        escape_markdown(
            f"{verb}: {describe_cost(cost_estimate) if cost_estimate.calls else 'no new calls'}"
        ),
        key=f"draw-{context.key}-{verb}",
        help=f"{rollouts_per_step} rollouts from each step. Stored ones are reused.",
    ):
        start_replay(context, rollouts_per_step)
        on_start()
