"""The tour's stages: the job that each runs, and the plain-language rendering of its result."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from html import escape
from typing import Any

import streamlit as st

from car_core.ablation.results import Drivers
from car_core.attribution.verdict import Cause
from car_core.charts.outcomes import build_bar_html
from car_core.fixes.results import FixResult
from car_core.jobs.ablation import AblationJob
from car_core.jobs.base import Job
from car_core.jobs.cause import CauseJob
from car_core.jobs.fixes import FixJob
from car_core.models import as_model
from car_core.rollout import Intervention
from car_core.scenarios import Sample
from car_core.stats.proportions import Rate
from car_core.trace import describe_action
from pages.shared.text import render_caption, render_headline

_INTERVAL_CAPTION = (
    "The thin line on a bar, and the numbers in brackets, show how far off it could be."
)


@dataclass(frozen=True)
class TourStage:
    key: str
    title: str
    button_label: str
    """The label of the button that opens this stage."""
    render_result: Callable[[Sample, Any], None]
    create_job: Callable[[Sample, int], Job[Any]] | None = None
    """Its second argument is the step to blame, which the first job finds."""


def _render_problem(sample: Sample, _: None) -> None:
    render_headline(sample.story)
    _render_paragraphs(
        f"The whole conversation is on the right: {len(sample.trace.steps)} steps by a support "
        "agent. The money leaves near the end, but is that where it went wrong?",
        "Reading the log gives you a guess. The workbench runs an experiment instead: it rewinds "
        "the conversation, lets the agent carry on from there, and counts how often things end "
        "well. No real refund is ever issued.",
    )
    render_caption(
        "The agent is a small script with some chance in it, so the tour needs no model and costs "
        "nothing. Every number is worked out as you click."
    )


def _render_cause(sample: Sample, cause: Cause) -> None:
    step, rates, steps = cause.step, cause.verdict.rescue, sample.trace.steps
    if step is None or (rescue := rates[step]) is None:
        render_headline("Rewinding to each step, and letting the agent try again…")
    else:
        later_rates = [rate for rate in rates[step + 1 :] if rate]
        render_headline(f"The run was lost at step {step}.")
        _render_paragraphs(
            f"Rewound to just before step {step}, the agent got it right in {rescue.hits} of "
            f"{rescue.trials} tries. Rewound to any later point, in "
            f"{sum(rate.hits for rate in later_rates)} of "
            f"{sum(rate.trials for rate in later_rates)}. Everything after that step "
            "only carries out what it decided."
        )
    rows = [
        (f"{'◆ ' if k == step else ''}{k} · {describe_action(steps[k].message, 34)}", [rate])
        for k, rate in enumerate(rates)
    ]
    _render_bars(["Ends well when rewound to this step"], rows, "passed")
    render_caption(_INTERVAL_CAPTION)


def _render_reason(_: Sample, drivers: Drivers) -> None:
    if not drivers.drivers or not drivers.without_top.trials:
        render_headline("Hiding parts of what the agent had read, to see which ones matter…")
        return
    top_part, rate_with_part, rate_without_part = (
        drivers.drivers[0].part,
        drivers.with_all,
        drivers.without_top,
    )
    render_headline(f"One sentence from {top_part.source} did it: “{top_part.text.strip()}”")
    _render_paragraphs(
        f"We cut what the agent had read into {len(drivers.ranked)} pieces, and hid different ones "
        f"in each of {drivers.rollouts} reruns. With this sentence in view it went wrong "
        f"in {rate_with_part.hits} of {rate_with_part.trials} tries; with it hidden, "
        f"in {rate_without_part.hits} of {rate_without_part.trials}.",
        "We cannot stop customers from saying it, so the agent's instructions have to change.",
    )
    _render_bars(
        ["Goes wrong"],
        [("With the sentence", [rate_with_part]), ("Without it", [rate_without_part])],
        "failed",
    )
    render_caption(_INTERVAL_CAPTION)


def _render_fix(preset: str, sample: Sample, result: FixResult) -> None:
    trial = result.final
    failed_group, passed_group = trial.on_failed, trial.on_passed
    render_headline(
        "Rerunning with the new instruction and without it…" if result.partial else result.headline
    )
    instruction = _get_added_instruction(sample, preset)
    _render_paragraphs(f"We add one line to the agent's instructions: “{instruction}”")
    if not result.partial:
        _render_paragraphs(
            f"Conversations that had gone wrong now end well in {failed_group.fixed.hits} of "
            f"{failed_group.fixed.trials} reruns, "
            f"against {failed_group.control.hits} without it. Those that had "
            f"gone well, some with customers who were owed their money, end well in "
            f"{passed_group.fixed.hits} of {passed_group.fixed.trials}, "
            f"against {passed_group.control.hits} without it."
        )
    rows = [
        (f"{group.runs} that had gone {outcome_text}", [group.control, group.fixed])
        for outcome_text, group in (("wrong", failed_group), ("well", passed_group))
    ]
    _render_bars(["Ends well without the fix", "Ends well with it"], rows, "passed")
    if not result.partial:
        render_caption(
            "Checking only the bad conversation would have let this fix through."
            if result.verdict == "breaks" and trial.helps
            else "A fix counts only if it clearly helps and does no clear harm elsewhere."
        )


def _create_fix_job(preset: str, sample: Sample, _step: int) -> FixJob:
    return FixJob(sample.trace, sample.harness, [_get_preset_intervention(sample, preset)])


def _get_preset_intervention(sample: Sample, label: str) -> Intervention:
    return next(preset.intervention for preset in sample.presets if preset.label == label)


def _get_added_instruction(sample: Sample, preset: str) -> str:
    policy = as_model(sample.harness.policy)
    context = _get_preset_intervention(sample, preset).build_plan(sample.trace, policy).context
    edited_prompt = context[0]["content"] if context else ""
    return str(edited_prompt).removeprefix(sample.trace.system_prompt or "").strip()


def _render_paragraphs(*texts: str) -> None:
    st.html("".join(f'<p class="car-tour-text">{escape(text)}</p>' for text in texts))


def _render_bars(columns: list[str], rows: list[tuple[str, list[Any]]], kind: str) -> None:
    def build_cell(rate: Rate | None) -> str:
        return (
            build_bar_html(rate, kind)
            if rate and rate.trials
            else '<span class="car-muted">not tried</span>'
        )

    cells = ["<span></span>", *(f'<span class="car-who">{name}</span>' for name in columns)]
    for label, rates in rows:
        cells += [f'<span class="car-label">{escape(label)}</span>', *map(build_cell, rates)]
    st.html(
        f'<div class="car-bars car-tour-bars" style="--arms:{len(columns)}">{"".join(cells)}</div>'
    )


def _create_fix_stage(key: str, title: str, button_label: str, preset: str) -> TourStage:
    return TourStage(
        key, title, button_label, partial(_render_fix, preset), partial(_create_fix_job, preset)
    )


CAUSE_STAGE = TourStage(
    "cause",
    "Where",
    "Find where it went wrong",
    _render_cause,
    lambda sample, _: CauseJob(sample.trace, sample.harness),
)
STAGES = (
    TourStage("problem", "The bad refund", "", _render_problem),
    CAUSE_STAGE,
    TourStage(
        "reason",
        "Why",
        "Find out why",
        _render_reason,
        lambda sample, step: AblationJob(sample.trace, sample.harness, step),
    ),
    _create_fix_stage(
        "blunt-fix", "The obvious fix", "Try the obvious fix", "Tell it never to refund"
    ),
    _create_fix_stage("fix", "A better fix", "Try a better fix", "Tell it to stand firm"),
)
