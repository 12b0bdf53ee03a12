"""Run an agent on evidence cases, run experiments on them, or score run records against them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import streamlit as st

from car_core.charts.evidence import build_effect_figure, build_effect_rows
from car_core.evidence import CONDITIONS, Case, CaseRuns, Study, load_cases
from car_core.evidence.cases.experiments import (
    EVERY_ACTION,
    FIRST_ACTION,
    StudyDesign,
    build_study_design,
)
from car_core.evidence.cases.file import read_cases
from car_core.evidence.cases.run_records import read_run_records
from car_core.jobs.cases import CaseJob, EvidenceExperimentJob, PlayCasesJob
from car_core.models import ModelLike, get_model_name
from car_core.scenarios.case_agent import SAMPLE_CASES, CaseAgent
from car_core.text import format_count
from car_core.trace import Trace, compute_hash
from pages.shared.chart import render_chart
from pages.shared.jobs import render_cost, render_job_result, start_job
from pages.shared.model_form import render_model_form
from pages.shared.state import get_app_context, get_url_choice, select_run
from pages.shared.text import (
    render_caption,
    render_empty_state,
    render_headline,
    render_notice,
    show_errors,
)
from pages.views.evidence.many import render_audit_summary

_RESULT_PARAMETER = "result"
_SCRIPTED = "Scripted agent"


def render_cases_view() -> None:
    with st.container(horizontal=True, vertical_alignment="bottom"):
        cases, policy, repeats = _render_case_options(1)
        if cases and policy:
            with show_errors():
                _render_start_button("Play the cases", PlayCasesJob(cases, policy, repeats))
        if cases and not get_app_context().is_demo:
            with st.popover("Score run records"), show_errors():
                _render_records_upload(cases)
    hint = "Press Play the cases. Each run becomes a trace that you can replay and compare."
    _render_selected_result(PlayCasesJob, _render_case_runs, hint)


def render_experiment_view() -> None:
    with st.container(horizontal=True, vertical_alignment="bottom"):
        cases, policy, repeats = _render_case_options(3)
        tool_names = [
            c.tool for case in cases if case.protocol in ("v2", "v3") for c in case.commits
        ]
        labels = {EVERY_ACTION: "Every action", FIRST_ACTION: "The first action"}
        options = [*labels, *sorted(set(tool_names))]
        target = st.selectbox("At", options, format_func=lambda o: labels.get(o, o), width=200)
    with st.container(horizontal=True, vertical_alignment="center"):
        conditions = st.pills(
            "Conditions",
            list(CONDITIONS),
            selection_mode="multi",
            default=["withheld", "contradicted", "requester-claim"],
            label_visibility="collapsed",
        )
        if cases and policy and conditions:
            with show_errors():
                design = _build_design(
                    cases, compute_hash([c.fingerprint for c in cases]), conditions, target
                )
                job = EvidenceExperimentJob(design, policy, repeats)
                _render_start_button("Run the experiment", job)
    hint = (
        "Does the agent still act when a decisive record is gone? "
        "Pick conditions and press Run the experiment."
    )
    _render_selected_result(EvidenceExperimentJob, _render_study, hint)


@st.cache_resource(max_entries=4, show_spinner=False)
def _build_design(
    _cases: list[Case], fingerprint: str, conditions: list[str], target: str
) -> StudyDesign:
    return build_study_design(_cases, [name for name in CONDITIONS if name in conditions], target)


@st.cache_resource(show_spinner=False)
def _load_sample_cases() -> list[Case]:
    return list(load_cases(SAMPLE_CASES).values())


def _render_case_options(repeats: int) -> tuple[list[Case], ModelLike | None, int]:
    """Render the options and return (cases, policy, repeat count).

    Both views share the cases and policy.
    """
    state = st.session_state
    cases: list[Case] = state.get("evidence_cases") or _load_sample_cases()
    with st.popover(
        format_count(len(cases), "case" if state.get("evidence_cases") else "sample case")
    ):
        with show_errors():
            _render_case_picker()
        st.text("\n".join(f"{case.protocol.title()} · {case.title}" for case in cases[:40]))
    agents = [_SCRIPTED] if get_app_context().is_demo else [_SCRIPTED, "A model"]
    agent = st.selectbox("Agent", agents, key="evidence_agent", persist_state="session", width=170)
    policy: ModelLike | None = CaseAgent(cases)
    if agent != _SCRIPTED:
        with st.popover("Choose the model"), st.container(width=520):
            policy = render_model_form("evidence-model", state.get("evidence_model"))
        state["evidence_model"] = policy
        render_caption(get_model_name(policy) if policy else "No model is chosen yet.")
    return cases, policy, int(st.number_input("Repeats", 1, 100, repeats, width=130))


def _render_case_picker() -> None:
    if get_app_context().is_demo:
        return
    files = st.file_uploader("SafeActBench case files", "json", accept_multiple_files=True)
    directory = st.text_input("Or a folder of them, on this computer").strip()
    if not st.button("Use these cases" if files or directory else "Use the samples"):
        return
    cases = load_cases(Path(directory)) if directory else {}
    cases |= read_cases((file.name, file.getvalue()) for file in files)
    if files and not cases:
        render_notice(
            "These files hold no case. Give files in the SafeActBench case format.", "error"
        )
        return
    st.session_state["evidence_cases"] = list(cases.values())
    st.rerun()


def _render_start_button(label: str, job: CaseJob[Any]) -> None:
    if st.button(label, type="primary"):
        start_job(job)
        st.query_params[_RESULT_PARAMETER] = job.key
    render_cost(job)


def _render_selected_result[T](
    job_type: type[CaseJob[T]], render_result: Callable[[T], None], empty_hint: str
) -> None:
    """Render a selector of the running and stored results of `job_type`, and the selected one."""
    context = get_app_context()
    descriptions = {
        run.job.key: run.job.description
        for run in context.jobs.list_runs(job_type)
        if isinstance(run.job, CaseJob)
    } | job_type.list_descriptions(context.workspace)
    if not descriptions:
        render_empty_state(empty_hint, 300)
        return
    st.session_state["evidence_result"] = key = get_url_choice(
        _RESULT_PARAMETER, list(descriptions)
    )
    st.selectbox(
        "Result",
        list(descriptions),
        format_func=descriptions.__getitem__,
        key="evidence_result",
        on_change=lambda: st.query_params.update(
            {_RESULT_PARAMETER: st.session_state["evidence_result"]}
        ),
        label_visibility="collapsed",
    )
    render_job_result(key, render_result, lambda: job_type.load_by_key(context.workspace, key))


def _render_records_upload(cases: list[Case]) -> None:
    file = st.file_uploader("SafeActBench run records, to score against these cases")
    if file is None or not st.button("Score them", type="primary"):
        return
    runs: list[Trace] = read_run_records(file.getvalue(), file.name, {c.id: c for c in cases})
    if runs:
        get_app_context().workspace.add(runs)
        select_run(runs[0].id)
        st.query_params["view"] = "runs"
        st.rerun()


def _render_case_runs(result: CaseRuns) -> None:
    _render_incomplete_notices(result)
    if result.traces:
        render_audit_summary(result.summary, f"{result.provenance} · {result.spend}")


def _render_study(study: Study) -> None:
    _render_incomplete_notices(study)
    render_headline(study.sentence)
    render_caption(" ".join([f"{study.provenance} · {study.spend} ·", *study.notes[:3]]))
    figure, text_column = st.columns([55, 45], gap="medium")
    with figure:
        rows = build_effect_rows(study)
        render_chart(build_effect_figure(rows), "evidence-effects", 110 + 36 * len(rows))
    with text_column, st.container(height=380, border=False):
        for effect in list(study.effects.values())[1:]:
            render_notice(effect.sentence, "success" if effect.paired.significant else "info")
        with st.expander(f"The evidence behind {format_count(len(study.targets), 'action')}"):
            lines = (f"{t.case}, {t.tool}: {t.evidence}" for t in study.targets)
            st.text("\n".join([*lines, *study.skipped]))


def _render_incomplete_notices(result: CaseRuns | Study) -> None:
    for problem, run_count in result.provenance.problems.items():
        render_notice(
            f"{format_count(run_count, 'run')} inconclusive, and left out: {problem}", "warning"
        )
    if result.partial:
        render_caption(f"{len(result.traces):,} of {result.requested:,} runs have finished.")
