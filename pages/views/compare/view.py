"""Render a finished comparison: its summary, per-side results and detail views."""

from collections.abc import Sequence

import streamlit as st

from car_core.charts.comparison import build_changes_html, build_pass_k_figure, build_summary_html
from car_core.charts.evidence import build_break_figure, build_break_rows
from car_core.comparison import Comparison
from car_core.comparison.variants import compare_configurations
from car_core.evidence import Summary, audit_run, summarise_audits
from car_core.text import format_count
from car_core.trace import as_text
from car_core.trace.redaction import Redactor
from pages.shared.chart import render_chart
from pages.shared.text import (
    render_caption,
    render_empty_state,
    render_heading,
    render_headline,
    render_notice,
)
from pages.views.compare.origins import RunOrigins
from pages.views.compare.tasks import render_tasks_view

_VIEWS = ("Tasks", "Evidence", "What differs")


def render_comparison_summary(comparison: Comparison, remarks: Sequence[str] = ()) -> None:
    with st.container(gap="xsmall"):
        for contrast in comparison.contrasts:
            render_headline(contrast.headline)
            render_caption(contrast.detail)
        if not comparison.contrasts:
            render_headline(comparison.sentence)
            render_caption("Add a second file to compare it with, or split this one under Pairing.")
    repeats = max(len(standing.pass_k) for standing in comparison.standings)
    table, curve = st.columns([7, 3]) if repeats > 1 else (st.container(), None)
    table.html(build_summary_html(comparison))
    if curve is not None:
        with curve:
            render_chart(build_pass_k_figure(comparison), "pass-k", 230)
    is_unpaired = bool(comparison.contrasts) and not comparison.is_paired
    if is_unpaired:
        render_notice(" ".join(comparison.notes), "warning")
    pairing_notes = [f"Paired by {comparison.pairing.wording}."] if comparison.contrasts else []
    footnotes = [*remarks] if is_unpaired else [*pairing_notes, *remarks, *comparison.notes]
    sources = (str(side.provenance) for side in comparison.sides if side.provenance)
    usage_texts = [str(comparison.spend)] if comparison.spend.calls else []
    if line := " ".join([*footnotes, " · ".join([*dict.fromkeys(sources), *usage_texts])]).strip():
        render_caption(line)


def render_comparison_view(
    comparison: Comparison, origins: RunOrigins, remarks: Sequence[str] = ()
) -> None:
    render_comparison_summary(comparison, remarks)
    if inconclusive_runs := comparison.inconclusive_runs:
        with st.expander(
            f"{format_count(len(inconclusive_runs), 'inconclusive run')}, with reasons"
        ):
            st.dataframe([vars(run) for run in inconclusive_runs], hide_index=True)
    with st.container(horizontal=True, vertical_alignment="center", wrap=False):
        view = st.segmented_control(
            "Detail",
            _VIEWS,
            default=_VIEWS[0],
            required=True,
            key="detail",
            bind="query-params",
            size="small",
            label_visibility="collapsed",
        )
        side = _render_side_picker(comparison)
        st.space("stretch")
        st.download_button(
            "JSON",
            lambda: _export_json(comparison),
            "comparison.json",
            "application/json",
            on_click="ignore",
            type="tertiary",
            icon=":material/download:",
        )
    if view == "Tasks":
        render_tasks_view(comparison, side, origins)
    elif view == "Evidence":
        _render_evidence(comparison, origins)
    else:
        _render_differences(comparison)


def _render_side_picker(comparison: Comparison) -> int:
    """Return the index of the side to show beside the baseline.

    With three or more sides, render a picker.
    """
    names = [side.name for side in comparison.sides]
    if len(names) < 3:
        return len(names) - 1
    requested_side = st.query_params.get("side")
    st.session_state["compare_side"] = requested_side if requested_side in names[1:] else names[1]
    selected_side = st.selectbox(
        "Side",
        names[1:],
        format_func=lambda name: f"Baseline against {name}",
        key="compare_side",
        on_change=lambda: st.query_params.update(side=st.session_state["compare_side"]),
        label_visibility="collapsed",
        width=340,
    )
    return names.index(selected_side)


def _render_evidence(comparison: Comparison, origins: RunOrigins) -> None:
    """Render the evidence audit of every side, under one set of rules."""
    if not any(side.runs for side in comparison.sides):
        return render_empty_state("No run has finished yet.")
    settings = origins.load_evidence_settings(comparison.sides)
    cache_entry = st.session_state.get("compare_audits")
    if cache_entry is None or cache_entry[0] is not comparison or cache_entry[1] != settings.key:
        rules = settings.rules
        audits = {
            side.name: summarise_audits(audit_run(run, rules, settings.kinds) for run in side.runs)
            for side in comparison.sides
        }
        cache_entry = st.session_state["compare_audits"] = comparison, settings.key, audits
    summaries: dict[str, Summary] = cache_entry[2]
    left, right = st.columns([2, 3])
    with left, st.container(gap="xsmall"):
        for name, side_summary in summaries.items():
            render_heading(name)
            render_caption(side_summary.sentence)
    with right:
        return render_chart(build_break_figure(build_break_rows(summaries)), "compare-breaks", 260)


def _render_differences(comparison: Comparison) -> None:
    if len(comparison.sides) == 1:
        render_empty_state("Add a second side to see how the configurations differ.")
    for number, side in enumerate(comparison.sides[1:], 1):
        same_task = (t.runs for t in comparison.tasks if t.runs[0] and t.runs[number])
        runs = next(same_task, [(*s.runs, *s.pending) for s in comparison.sides])
        render_heading(f"From {comparison.sides[0].name} to {side.name}")
        if changes := compare_configurations(runs[0][0], runs[number][0]):
            st.html(build_changes_html(changes))
        else:
            render_caption(
                "The logs show no difference in model, settings, system prompt or tools."
            )


def _export_json(comparison: Comparison) -> str:
    data = comparison.to_dict()
    return as_text(Redactor(data).redact(data))
