"""Render the step list and its result markers."""

from collections import defaultdict
from contextlib import suppress
from typing import Any

import streamlit as st

from car_core.attribution.verdict import Cause
from car_core.errors import CarError
from car_core.trace import Trace, describe_action
from pages.shared.component import register_component
from pages.shared.state import get_current_step, select_step
from pages.views.evidence.state import get_audit
from pages.views.investigate.subject import InvestigationContext

STEP_LIST_HEIGHT = 376
STEP_PANEL_KEY = "step_panel"


def render_step_list(trace: Trace) -> None:
    def on_select() -> None:
        if choice := st.session_state["step_list"].get("picked"):
            select_step(choice["index"], from_list=True)
            st.rerun(STEP_PANEL_KEY)

    data = {
        "run": trace.id,
        "rows": _build_rows(trace.id, trace),
        "selected": get_current_step(trace),
        "told": st.session_state.get("step_told", 0),
        "height": STEP_LIST_HEIGHT,
    }
    register_component("steps", "car-mount")(
        data=data, key="step_list", height=STEP_LIST_HEIGHT, on_picked_change=on_select
    )


def render_step_marks(subject: InvestigationContext, cause: Cause | None) -> None:
    """Send the markers separately from the list, so that a live update resends no step."""
    marks: dict[int, dict[str, Any]] = defaultdict(lambda: {"signs": [], "rescue": None})

    def add_mark(step: int, kind: str, text: str, title: str) -> None:
        marks[step]["signs"].append([kind, text, title])

    for step, findings in get_evidence_flags(subject).items():
        add_mark(step, "flag", "⚑", " ".join(findings))
    if cause is not None:
        verdict = cause.verdict
        for step, rate in enumerate(verdict.rescue):
            if rate and rate.trials:
                text = f"Redraws passed {rate.hits} of {rate.trials} times: {rate}"
                marks[step] |= {"rescue": rate.value, "rescue_text": text}
        if cause.step is not None:
            add_mark(cause.step, "cause", "◆ cause", f"The {cause.step_label}")
        elif verdict.status == "unsettled" and len(verdict.candidates) <= 8:
            for candidate in verdict.candidates:
                if candidate is not None:
                    add_mark(candidate, "cause", "◇", f"A candidate for the {cause.step_label}")
        if cause.commitment_step is not None and cause.commitment_step != cause.step:
            add_mark(cause.commitment_step, "quiet", "▽ last chance", cause.commitment_sentence)
        for step in cause.blame.mechanical if cause.blame else ():
            add_mark(step, "quiet", "⚙", "Mechanical: it only carries out what was decided before")
    register_component("steps", "car-mount")(
        data={"run": subject.trace.id, "marks": marks}, key="step_marks"
    )


def get_evidence_flags(subject: InvestigationContext) -> dict[int, list[str]]:
    flags = defaultdict(list)
    with suppress(CarError):  # the Evidence page reports invalid rules
        for finding in get_audit(subject.trace).findings:
            if finding.step is not None and finding.step < len(subject.trace.steps):
                flags[finding.step].append(finding.sentence)
    return flags


@st.cache_resource(max_entries=32, show_spinner=False)
def _build_rows(run_id: str, _trace: Trace) -> list[tuple[str, bool]]:
    return [
        (
            (f"{step.speaker}: " if step.speaker else "") + describe_action(step.message, 60),
            bool(step.calls),
        )
        for step in _trace.steps
    ]
