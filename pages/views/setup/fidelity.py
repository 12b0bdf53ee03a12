"""Show the fidelity check of the harness draft."""

from typing import get_args

import streamlit as st

from car_core.harness.model import AcceptableDeparture
from car_core.jobs.check import CheckJob
from car_core.rollout.fidelity import FidelityReport
from pages.shared.jobs import render_job_result, start_job
from pages.shared.state import get_app_context
from pages.shared.text import render_caption, render_heading, render_notice
from pages.views.setup.draft import HarnessDraft


def render_check(job: CheckJob, draft: HarnessDraft) -> None:
    """Run `job` at once, or on a click if it runs the user's code."""
    run = get_app_context().jobs.get(job.key)
    if job.runs_user_code:
        with st.container(horizontal=True, vertical_alignment="center", wrap=False):
            if st.button("Check fidelity", disabled=bool(run and run.is_running)):
                run = start_job(job)
            render_caption("Runs the harness's code. No model call.")
    elif run is None:
        run = start_job(job)
    render_job_result(job.key, _render_report)
    error_kinds = {error.kind for error in run.result.errors} if run and run.result else set()
    for kind in get_args(AcceptableDeparture):
        if kind in error_kinds or kind in draft.file.accept:
            _render_acceptance(draft, kind)


def _render_acceptance(draft: HarnessDraft, kind: AcceptableDeparture) -> None:
    def toggle_acceptance() -> None:
        draft.file.accept = sorted({*draft.file.accept} ^ {kind})

    st.checkbox(
        f"Accept this departure: {kind.replace('_', ' ')}",
        kind in draft.file.accept,
        key=draft.build_key("accept", kind),
        on_change=toggle_acceptance,
    )


def _render_report(report: FidelityReport) -> None:
    render_heading(report.sentence)
    for finding in report.findings:
        if finding.severity == "notice":
            render_caption(finding.message)
            continue
        render_notice(finding.message, "warning")
        if finding.diff:
            st.code(finding.diff, "diff", wrap_lines=True)
        if finding.remedy:
            render_caption(finding.remedy)
