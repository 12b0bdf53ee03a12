"""Score the Investigate page's rollouts by the evidence check, while its URL asks for that.

The choice is kept in the URL only, so it changes no other page and no other tab.
"""

from dataclasses import replace

import streamlit as st

from car_core.harness import Harness
from car_core.trace import Trace
from pages.shared.context import get_app_context
from pages.shared.text import render_caption

OUTCOME_PARAMETER, EVIDENCE_OUTCOME = "outcome", "evidence"


def is_evidence_outcome_selected() -> bool:
    return st.query_params.get(OUTCOME_PARAMETER) == EVIDENCE_OUTCOME


def apply_selected_outcome(trace: Trace, harness: Harness | None) -> Harness | None:
    """Return `harness`, with the evidence check as its outcome if the URL selects that."""
    if harness is None or not is_evidence_outcome_selected():
        return harness
    from car_core.evidence import EvidenceOutcome
    from car_core.jobs.evidence_settings import load_evidence_settings

    settings = load_evidence_settings(get_app_context().workspace, trace, harness)
    outcome = EvidenceOutcome(settings.rules, settings.kinds)
    return replace(harness, outcome=outcome, evidence=settings.tables)


def render_outcome_notice() -> None:
    if not is_evidence_outcome_selected():
        return
    with st.container(horizontal=True, vertical_alignment="center", wrap=False):
        render_caption("On this page, a rollout passes if the evidence check finds no problem.")
        if st.button("Use the run's own outcome", type="tertiary"):
            del st.query_params[OUTCOME_PARAMETER]
            st.rerun()
