"""Compare result files that were recorded earlier."""

from dataclasses import dataclass
from functools import partial

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from car_core.comparison import Comparison, OutcomeRuleMismatchError, Side, split_runs
from car_core.comparison.pairing import PAIR_AUTO, PAIR_BY_OPENING, PAIR_BY_TASK_ID, UNPAIRED
from car_core.comparison.scoring import (
    RULE_CONDITIONS,
    Scorer,
    as_scorer,
    describe_outcome_rule,
    parse_rule,
)
from car_core.comparison.sides import MAX_SIDES, find_varying_fields
from car_core.evidence import EvidenceOutcome
from car_core.harness import Harness, Rules
from car_core.jobs.comparison import RecordedComparisonJob
from car_core.scenarios import find_sample
from pages.shared.jobs import render_cost, render_job_result, start_job
from pages.shared.state import get_app_context
from pages.shared.text import (
    render_empty_state,
    render_headline,
    render_notice,
    show_errors,
)
from pages.views.compare.files import (
    ResultFile,
    clear_view_params,
    find_unrelated_files,
    format_file_label,
    get_default_selection,
)
from pages.views.compare.harnesses import list_saved_harness_files, load_if_path
from pages.views.compare.origins import RECORDED_ORIGINS
from pages.views.compare.view import render_comparison_view

_PAIRINGS = {
    PAIR_AUTO: "Task id, or else opening message",
    PAIR_BY_TASK_ID: "Task id",
    PAIR_BY_OPENING: "Identical opening message",
    UNPAIRED: "Do not pair",
}
_EVIDENCE = "evidence"


@dataclass(frozen=True)
class _LoadedFiles:
    """One side per file, and the choices that their runs offer in the forms."""

    sides: list[Side]
    fields: dict[str, int]
    tools: list[str]


def render_recorded_comparison(files: dict[str, ResultFile], controls: DeltaGenerator) -> None:
    with controls:
        selected_files = _render_file_picker(files)
    if not selected_files:
        render_empty_state("Pick result files above. The first is the baseline.", 200)
        return
    loaded_files = _load_files(selected_files)
    with controls:
        _render_pairing_control(loaded_files.fields)
        with st.popover("Outcome", icon=":material/rule:"):
            _render_rule_form("top", loaded_files)
    is_confirmed = st.session_state.pop("compare_score", False)
    separate_files = [] if st.query_params.get("split") else selected_files
    with show_errors():
        job = _build_job(loaded_files.sides)
        run = get_app_context().jobs.get(job.key)
        requires_confirmation = isinstance(job.outcome, Harness)  # a link must never spend money
        if is_confirmed or not (run or requires_confirmation):
            run = start_job(job)
        if run and run.error:
            _render_unrelated_warning(separate_files)
            try:
                job.check_outcome_rules()
            except OutcomeRuleMismatchError as mismatch:
                _render_rule_offer(mismatch, len(separate_files), loaded_files)
                return
        render_job_result(
            job.key,
            partial(_render_result, separate_files, job.outcome),
            render_empty=None
            if run
            else lambda: render_empty_state("Under Outcome, press Score every side."),
        )


def _build_job(file_sides: list[Side]) -> RecordedComparisonJob:
    """Return the job that the URL describes."""
    sides = file_sides
    if split_field := st.query_params.get("split"):
        sides = split_runs([run for side in file_sides for run in side.runs], split_field)
    outcome = _parse_outcome(st.query_params.get("rule", ""), sides)
    return RecordedComparisonJob(sides, st.query_params.get("pair") or PAIR_AUTO, outcome)


def _render_file_picker(files: dict[str, ResultFile]) -> list[ResultFile]:
    def on_change() -> None:
        st.query_params["files"] = ",".join(st.session_state["compare_files"]) or "none"
        clear_view_params()

    requested_value = st.query_params.get("files", "")
    keys = [key for key in dict.fromkeys(requested_value.split(",")) if key in files][:MAX_SIDES]
    st.session_state["compare_files"] = (
        keys if keys or requested_value == "none" else get_default_selection(files)
    )
    keys = st.multiselect(
        "Result files",
        list(files),
        format_func=lambda key: format_file_label(files[key]),
        key="compare_files",
        on_change=on_change,
        max_selections=MAX_SIDES,
        placeholder="Result files, the baseline first",
        label_visibility="collapsed",
    )
    if keys and requested_value != ",".join(keys):
        st.query_params["files"] = ",".join(keys)
    return [files[key] for key in keys]


def _load_files(files: list[ResultFile]) -> _LoadedFiles:
    """Load the runs of `files`, cached in the session until the selection or its runs change."""
    cache_key = [(file.name, file.file_numbers, file.run_ids) for file in files]
    cache_entry = st.session_state.get("compare_loaded_files")
    if cache_entry is None or cache_entry[0] != cache_key:
        workspace, sides = get_app_context().workspace, []
        with st.spinner("Loading the runs"):
            for file in files:
                runs = [run for n in file.file_numbers for run in workspace.load_file_runs(n)]
                sides.append(Side(file.name, [run for run in runs if run.parent is None]))
        runs = [run for side in sides for run in side.runs]
        tools = sorted({call.name for run in runs for call in run.calls})
        cache_entry = cache_key, _LoadedFiles(sides, find_varying_fields(runs), tools)
        st.session_state["compare_loaded_files"] = cache_entry
    loaded_files: _LoadedFiles = cache_entry[1]
    return loaded_files


def _render_unrelated_warning(selected_files: list[ResultFile]) -> None:
    if not (unrelated_files := find_unrelated_files(selected_files)):
        return
    related_files, is_one = (
        [file for file in selected_files if file not in unrelated_files],
        len(unrelated_files) == 1,
    )
    with st.container(horizontal=True, vertical_alignment="center", wrap=False):
        render_notice(
            f"{' and '.join(file.name for file in unrelated_files)} "
            f"{'seems' if is_one else 'seem'} unrelated "
            f"to {related_files[-1].name}: the requests and the tools differ.",
            "warning",
        )
        if st.button("Remove that side" if is_one else "Remove those sides", type="primary"):
            st.query_params["files"] = ",".join(file.key for file in related_files)
            clear_view_params()
            st.rerun()


def _render_rule_offer(
    mismatch: OutcomeRuleMismatchError, file_count: int, loaded_files: _LoadedFiles
) -> None:
    render_headline("These runs need one outcome rule before they can be compared.")
    instruction = "Remove a side above, or score" if file_count > 1 else "Score"
    render_notice(f"{mismatch.cause} {instruction} every side with one rule:")
    with st.container(width=460):
        _render_rule_form("offer", loaded_files)


def _render_result(
    selected_files: list[ResultFile], outcome: Scorer | None, comparison: Comparison
) -> None:
    if not all(contrast.paired for contrast in comparison.contrasts):
        _render_unrelated_warning(selected_files)
    remarks = (
        [f"Every side is scored by {describe_outcome_rule(as_scorer(outcome))}."] if outcome else []
    )
    side_samples = (find_sample(side.runs[0]) for side in comparison.sides if side.runs)
    if any(sample and sample.harness.scripted for sample in side_samples):
        remarks.append("The sample's agent is scripted.")
    render_comparison_view(comparison, RECORDED_ORIGINS, remarks)


def _render_pairing_control(fields: dict[str, int]) -> None:
    splits = {"": "Each file is a side"} | {f: f for f, n in fields.items() if n <= MAX_SIDES}
    with st.popover("Pairing", icon=":material/join_inner:"):
        _render_url_selectbox("Split the runs into sides by", "split", splits)
        _render_url_selectbox(
            "Pair runs by", "pair", _PAIRINGS | {field: field for field in fields}
        )


def _render_url_selectbox(title: str, name: str, options: dict[str, str]) -> None:
    key, requested_value = f"compare_{name}", st.query_params.get(name) or next(iter(options))
    options = {requested_value: requested_value} | options
    st.session_state[key] = requested_value
    st.selectbox(
        title,
        list(options),
        format_func=options.__getitem__,
        key=key,
        on_change=lambda: st.query_params.update({name: st.session_state[key]}),
    )


def _render_rule_form(key_suffix: str, loaded_files: _LoadedFiles) -> None:
    harness_files = list_saved_harness_files()
    options = _get_conditions() | {_EVIDENCE: "Every action rests on evidence"}
    options |= {name: f"The outcome of {name}" for name in harness_files}
    condition = st.selectbox(
        "A run passes if", list(options), format_func=options.__getitem__, key=f"rule-{key_suffix}"
    )
    value = "reference" if condition == "writes_equal" else ""
    if condition in ("called", "not_called"):
        value = st.selectbox("Tool", loaded_files.tools, key=f"rule-tool-{key_suffix}") or ""
    elif condition in RULE_CONDITIONS and not value:
        value = st.text_input("Text", key=f"rule-text-{key_suffix}")
    elif condition in harness_files:
        with show_errors():
            outcome = _parse_outcome(condition, loaded_files.sides)
            render_cost(RecordedComparisonJob(loaded_files.sides, outcome=outcome))
    with st.container(horizontal=True):
        is_ready = bool(value) or condition not in RULE_CONDITIONS
        if st.button(
            "Score every side", f"score-{key_suffix}", type="primary", disabled=not is_ready
        ):
            st.query_params["rule"] = f"{condition}={value}" if value else condition
            st.session_state["compare_score"] = True
            st.rerun()
        if st.query_params.get("rule") and st.button("As recorded", f"unscore-{key_suffix}"):
            del st.query_params["rule"]
            st.rerun()


def _parse_outcome(rule: str, sides: list[Side]) -> Scorer | None:
    if rule == _EVIDENCE:
        settings = RECORDED_ORIGINS.load_evidence_settings(sides)
        return EvidenceOutcome(settings.rules, settings.kinds)
    condition, _, value = rule.partition("=")
    if condition in _get_conditions():
        return Rules([parse_rule(condition, value)])
    harness: Harness | None = load_if_path(list_saved_harness_files().get(rule))
    return harness


def _get_conditions() -> dict[str, str]:
    """Return the available rule conditions.

    The demo omits regular expressions, which could block the shared server.
    """
    return {
        c: title
        for c, title in RULE_CONDITIONS.items()
        if c != "answer_matches" or not get_app_context().is_demo
    }
