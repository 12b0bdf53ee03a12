"""Render one step's belief values for one channel, and the evaluator's input."""

from collections.abc import Mapping
from html import escape

import streamlit as st

from car_core.beliefs import GIVEN, REPLAY, Beliefs, Reading, StepValue
from car_core.beliefs.states import StateSequence
from car_core.beliefs.values import FLAG_DESCRIPTIONS
from car_core.charts.beliefs import METRIC_TITLES, format_metric
from car_core.stats.proportions import format_interval
from car_core.trace import Trace
from pages.shared.state import open_page, select_step
from pages.shared.text import render_caption, render_heading, render_notice


def render_step_detail(
    trace: Trace, beliefs: Beliefs, index: int, colours: Mapping[str, str], height: int
) -> None:
    step = beliefs.steps[index]
    with st.container(border=True, height=height, gap="xsmall", key="belief_step"):
        with st.container(horizontal=True, vertical_alignment="center", gap="xsmall", wrap=False):
            render_heading(" · ".join([f"Step {index}", *step.marks]))
            for icon, target_index, name in (
                ("left", index - 1, "Previous"),
                ("right", index + 1, "Next"),
            ):
                if st.button(
                    f":material/chevron_{icon}:",
                    key=f"belief-{icon}",
                    help=f"{name} step",
                    type="tertiary",
                    disabled=not 0 <= target_index < len(beliefs.steps),
                ):
                    select_step(target_index)
                    st.rerun()
            if st.button("Investigate", key="belief-investigate", size="small"):
                open_page("investigate", step=index)
        st.html(f'<div class="car-belief-action">{escape(step.action)}</div>')
        for problem in {step.before.problem, step.after.problem} - {""}:
            render_notice(f"Unscored: {problem}", "warning")
        st.html(_build_metrics_html(step, colours))
        render_caption(
            " · ".join([beliefs.label, *(FLAG_DESCRIPTIONS[flag] for flag in step.flags)])
        )
        after, before = st.tabs(["After the step", "Before it"])
        for tab, reading in ((after, step.after), (before, step.before)):
            with tab:
                _render_reading(trace, beliefs.channel, index, reading, after=tab is after)


def _build_metrics_html(step: StepValue, colours: Mapping[str, str]) -> str:
    rows = [
        f'<tr><th><i style="background:{colours.get(name, "")}"></i>{escape(name)}'
        f"{' ✓' if name == step.gold else ''}</th>"
        f"<td>{_format_belief(step.before, name)}</td><td>→</td>"
        f"<td>{_format_belief(step.after, name)}</td></tr>"
        for name in step.before.belief or step.after.belief or ()
    ]
    metrics = (
        f"<span><b>{format_metric(step, name)}</b>{title}</span>"
        for name, title in METRIC_TITLES.items()
    )
    return (
        f'<table class="car-belief-table">{"".join(rows)}</table>'
        f'<div class="car-belief-metrics">{"".join(metrics)}</div>'
    )


def _format_belief(reading: Reading, name: str) -> str:
    if not reading.belief:
        return "unscored"
    interval = (
        f" <small>({format_interval(reading.shares[name].interval)})</small>"
        if reading.shares
        else ""
    )
    return f"{reading.belief[name]:.0%}{interval}"


def _render_reading(trace: Trace, channel: str, index: int, reading: Reading, after: bool) -> None:
    if channel in (REPLAY, GIVEN):
        states = StateSequence(trace)
        explanation = "No evaluator ran here: the file gave this belief."
        if channel == REPLAY:
            counts = [
                f"{r.hits} of {r.trials} on “{name}”"
                for name, r in reading.shares.items()
                if r.hits
            ]
            explanation = f"Rollouts from here ended: {', '.join(counts)}."
            if after and index == len(trace.steps) - 1:
                explanation = "The run is over, so this is its own outcome."
            elif not counts:
                explanation = "No rollout has been drawn from here."
            if counts and reading.belief:
                rarest = min(reading.belief, key=reading.belief.__getitem__)
                if not reading.shares[rarest].hits and reading.belief[rarest] > 0.005:
                    percent_text = f"{reading.belief[rarest]:.0%}"
                    explanation += (
                        f" Half a count is added to each answer, so 0 shows as {percent_text}."
                    )
        render_caption(explanation)
        _render_text_block(
            "State", states.get_state(states.get_state_index(index, after)).text, scroll_to_end=True
        )
    elif reading.state:
        if reading.rationale:
            coverage_text = (
                ""
                if reading.coverage is None
                else f" · names {reading.coverage:.0%} of the candidates"
            )
            _render_text_block(f"Rationale{coverage_text}", reading.rationale)
        _render_text_block("State that the evaluator saw", reading.state, scroll_to_end=True)
    elif not reading.problem:
        render_caption("This state has not been scored yet.")


def _render_text_block(title: str, text: str, scroll_to_end: bool = False) -> None:
    """Render `text` in a scrollable box, scrolled to the end if `scroll_to_end` is set."""
    st.html(
        f'<div class="car-section">{escape(title)}</div>'
        f'<div class="car-belief-text{" tail" if scroll_to_end else ""}" tabindex="0">'
        f"<div>{escape(text)}</div></div>"
    )
