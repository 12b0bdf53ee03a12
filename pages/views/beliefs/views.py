"""Render one run's beliefs: step by step for one channel, or all channels side by side."""

from collections.abc import Sequence
from html import escape
from typing import Any

import streamlit as st

from car_core.beliefs import REPLAY, Beliefs, ChannelAudit
from car_core.beliefs.channels import describe_channel
from car_core.charts.beliefs import assign_candidate_colours, build_belief_figure, format_signed
from car_core.charts.beliefs_audit import build_channel_figure
from car_core.jobs.cause import load_cause_step
from pages.shared.chart import render_chart
from pages.shared.state import (
    get_app_context,
    get_current_step,
    get_url_choice,
    open_page,
    select_step,
)
from pages.shared.text import (
    render_caption,
    render_empty_state,
    render_heading,
    render_headline,
    render_notice,
)
from pages.views.beliefs.jobs import BeliefContext
from pages.views.beliefs.plot import render_replay_button
from pages.views.beliefs.step import render_step_detail

_HEIGHT = 490
_ROW_HEIGHT = 31


def render_steps_view(context: BeliefContext, results: Sequence[Beliefs]) -> None:
    audit = ChannelAudit.from_results(results)
    name = get_url_choice("channel", list(audit.by_channel))
    beliefs, step = audit[name], get_current_step(context.trace)
    colours = assign_candidate_colours(audit.results)
    usage_text = str(beliefs.spend) if beliefs.spend.calls else ""
    with st.container(horizontal=True, vertical_alignment="center", wrap=False):
        with st.container(gap="xxsmall"):
            render_headline(beliefs.sentence)
            render_caption(
                " · ".join(
                    filter(
                        None,
                        [
                            beliefs.source,
                            usage_text,
                            _describe_agreement(audit, beliefs),
                        ],
                    )
                )
            )
        render_channel_picker(list(audit.by_channel), name)
    for problem in beliefs.problems:
        render_notice(problem, "warning")
    if beliefs.problems and REPLAY not in audit.by_channel:
        _render_replay_prompt(context)
    elif beliefs.channel == REPLAY and beliefs.partial:
        render_replay_button(context, "Fill in the replay channel")
    if not any(s.before.belief or s.after.belief or s.after.state for s in beliefs.steps):
        return
    plot, detail = st.columns([2, 1])
    with plot:
        figure = build_belief_figure(
            beliefs, _get_cause_step(context), step, metrics=True, colours=colours
        )
        render_chart(figure, "beliefs", _HEIGHT, select_step)
    with detail:
        render_step_detail(context.trace, beliefs, step, colours, _HEIGHT)
    render_caption(
        " ".join([describe_channel(beliefs.channel), *beliefs.remarks[len(beliefs.problems) :]])
    )


def render_channels_view(context: BeliefContext, results: Sequence[Beliefs]) -> None:
    audit = ChannelAudit.from_results(results)
    name, step = get_url_choice("channel", list(audit.by_channel)), get_current_step(context.trace)

    def select_cell(cell: Any) -> None:
        if isinstance(cell, list):
            select_step(cell[0])
            st.query_params["channel"] = cell[1]

    check = next((c for c in audit.pivots if c.pivot.step == step), audit.main_pivot)
    evaluators = dict.fromkeys(r.evaluator for r in audit.results if r.channel != REPLAY)
    with st.container(gap="xxsmall"):
        render_headline(f"{check.sentence} {check.verdict}" if check else audit.sentence)
        parts = [f"Each step's gain in the log-odds of “{audit.target}”"] if audit.target else []
        parts += [f"evaluator {evaluator}" for evaluator in evaluators if evaluator]
        render_caption(" · ".join([*parts, "◆ pivot", "controls are not counted"]))
    plot, detail = st.columns([2, 1])
    with plot:
        height = min(_HEIGHT + 10, 40 + _ROW_HEIGHT * len(audit.results))
        render_chart(build_channel_figure(audit, (step, name)), "channels", height, select_cell)
        if len(audit.results) == 1:
            render_empty_state("To audit this run, press Score and choose all channels.", 160)
    with detail:
        render_step_detail(
            context.trace, audit[name], step, assign_candidate_colours(audit.results), _HEIGHT
        )
    render_caption(f"{name}: {describe_channel(audit[name].channel)}")
    _render_findings(audit)


def render_empty_view(context: BeliefContext) -> None:
    render_headline("Where did this run turn toward or away from the right answer?")
    if context.is_free:
        return render_empty_state("Redrawing each step…", 240)
    render_empty_state(
        "Press Score to have a model read each state, or to load a file of beliefs. "
        "Or redraw each step, which needs no evaluator.",
        240,
    )
    return _render_replay_prompt(context)


def render_channel_picker(names: list[str], current: str) -> None:
    st.session_state["belief_channel"] = current
    st.selectbox(
        "Channel",
        names,
        format_func="Channel: {}".format,
        key="belief_channel",
        on_change=lambda: st.query_params.update(channel=st.session_state["belief_channel"]),
        label_visibility="collapsed",
        width=270,
    )


def _render_replay_prompt(context: BeliefContext) -> None:
    if context.harness is not None:
        render_replay_button(context, "Use the replay channel")
    elif st.button("Set up a harness for the replay channel"):
        open_page("setup")


def _describe_agreement(audit: ChannelAudit, beliefs: Beliefs) -> str:
    pivot = beliefs.main_pivot
    check = pivot and next((c for c in audit.pivots if c.pivot.step == pivot.step), None)
    return check.sentence if check and len(check.channels) > 1 else ""


def _get_cause_step(context: BeliefContext) -> int | None:
    if context.harness is None:
        return None
    return load_cause_step(get_app_context().workspace, context.trace, context.harness)


def _render_findings(audit: ChannelAudit) -> None:
    if len(audit.results) == 1:
        return
    pivots, gaps = st.columns(2)
    with pivots, st.container(gap="xsmall"):
        render_heading("Does each pivot hold?")
        for check in audit.pivots[:12]:
            missing = [name for name in check.channels if name not in check.turns]
            prefix, names = min(
                ("Not in", missing), ("Only in", check.turns), key=lambda s: len(s[1])
            )
            channels_text = f" {prefix}: {', '.join(names)}." if names else ""
            render_notice(
                f"{check.sentence} {check.verdict}{channels_text}",
                "success" if check.holds else "info",
            )
        for remark in audit.remarks:
            render_caption(remark)
    with gaps, st.container(gap="xsmall"):
        render_heading("Gains against the direct channel")
        rows = [
            {
                "Channel": gap.channel,
                "Mean gap": format_signed(gap.mean),
                "Mean absolute gap": format_signed(gap.mean_absolute).lstrip("+"),
                "Opposite signs": f"{gap.sign_disagreement.hits} of {gap.sign_disagreement.trials}",
            }
            for gap in audit.gaps
        ]
        if rows:
            render_plain_table(rows)
        else:
            render_caption("Score the direct channel to measure the others against it.")


def render_plain_table(rows: Sequence[dict[str, str]]) -> None:
    head = "".join(f"<th>{escape(name)}</th>" for name in rows[0])
    body = ("".join(f"<td>{escape(cell)}</td>" for cell in row.values()) for row in rows)
    st.html(
        f'<table class="car-belief-grid"><tr>{head}</tr><tr>{"</tr><tr>".join(body)}</tr></table>'
    )
