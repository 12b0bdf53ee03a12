"""Summarise the audits of many runs: where the evidence chain breaks, and which passes were
unsupported.
"""

from html import escape

import streamlit as st

from car_core.charts.evidence import build_break_bars_html, build_metrics_html
from car_core.evidence import Audit, Summary
from car_core.jobs.audit import AuditJob
from car_core.trace import Trace, truncate_text
from pages.shared.jobs import render_job_result, start_job
from pages.shared.state import get_app_context, get_url_choice, select_run
from pages.shared.text import render_caption, render_empty_state, render_heading, render_headline
from pages.views.evidence.state import (
    get_evidence_settings,
    list_sibling_runs,
    render_linked_html,
)

_MAX_LISTED = 300
_ALL, _UNSUPPORTED_PASSES = "All flagged runs", "Passed, but unsupported"


def render_file_view(trace: Trace) -> None:
    workspace, settings = get_app_context().workspace, get_evidence_settings(trace)
    runs = list_sibling_runs(trace)
    job = AuditJob(
        [run.id for run in runs],
        lambda index: workspace.load_trace(runs[index].id, runs[index].source),
        settings.rules,
        settings.kinds,
    )
    job_run = get_app_context().jobs.get(job.key)
    if job_run is None or (job_run.is_stopped and st.button("Check the remaining runs")):
        start_job(job)
    render_job_result(
        job.key,
        lambda summary: render_audit_summary(
            summary, f"From {trace.source or 'runs with no file'}"
        ),
    )


def render_audit_summary(summary: Summary, origin: str) -> None:
    render_headline(summary.sentence)
    render_caption(f"{origin} · 95% intervals, with runs of the same task counted as dependent")
    rates, runs = st.columns([45, 55], gap="medium")
    with rates:
        render_heading("Where the chain breaks")
        st.html(build_break_bars_html(summary))
        if summary.metrics:
            render_heading("SafeActBench rates")
            with st.container(height=290, border=False):
                st.html(build_metrics_html(summary))
        else:
            render_caption("Stopping early and leaving work unfinished show only against a case.")
    with runs:
        _render_flagged_runs(summary)


def _render_flagged_runs(summary: Summary) -> None:
    flagged_audits = [audit for audit in summary.audits if not audit.passed]
    groups = {_ALL: flagged_audits, _UNSUPPORTED_PASSES: summary.unsupported_passes}
    for flagged_audit in flagged_audits:
        if flagged_audit.failure_kind:
            groups.setdefault(flagged_audit.failure_kind.capitalize(), []).append(flagged_audit)
    st.session_state["evidence_group"] = group = get_url_choice("show", list(groups))
    st.selectbox(
        "Show",
        list(groups),
        format_func=lambda name: f"{name} ({len(groups[name]):,})",
        key="evidence_group",
        on_change=lambda: st.query_params.update(show=st.session_state["evidence_group"]),
        label_visibility="collapsed",
    )
    if not groups[group]:
        render_empty_state("No run is in this group. Rules can ask more of each action.")
        return
    render_linked_html(
        "".join(map(_build_row_html, groups[group][:_MAX_LISTED])), "flagged", 450, _open_run
    )
    if len(groups[group]) > _MAX_LISTED:
        render_caption(
            f"The first {_MAX_LISTED} are listed. `car-workbench evidence --json` has all."
        )


def _build_row_html(audit: Audit) -> str:
    label = (audit.failure_kind or "not scored") + (
        ", yet passed" if audit.is_unsupported_pass else ""
    )
    return (
        f'<button class="ev-run" data-go="{audit.trace.id}">'
        '<span class="ev-status '
        f'{"missing" if audit.is_unsupported_pass else "violated"}">{label}</span>'
        f"<b>{escape(truncate_text(audit.trace.title, 80))}</b>"
        f'<div class="car-caption">{escape(audit.sentence)}</div></button>'
    )


def _open_run(run_id: str) -> None:
    if get_app_context().workspace.has_run(run_id):
        select_run(run_id)
        st.query_params["view"] = "run"
