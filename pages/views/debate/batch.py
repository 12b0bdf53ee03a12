"""The "Batch" view: debate a file of questions and show the effect on accuracy."""

from collections.abc import Callable
from html import escape

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from car_core.charts.debate import (
    build_accuracy_figure,
    build_calibration_figure,
    build_persuasion_figure,
)
from car_core.charts.debate_rows import (
    build_accuracy_table,
    build_behaviour_table,
    describe_endings,
)
from car_core.debate import Batch, Debate, Panel, Question, parse_question_files
from car_core.jobs.debate_batch import DebateBatchJob, delete_batch, list_batches, load_batch
from car_core.scenarios.debaters import create_scripted_panel, get_sample_questions
from car_core.text import format_count
from car_core.trace import truncate_text
from pages.shared.chart import render_chart
from pages.shared.header import render_budget_control
from pages.shared.job_lookup import find_job_key
from pages.shared.jobs import start_job
from pages.shared.state import get_app_context
from pages.shared.text import (
    render_caption,
    render_empty_state,
    render_heading,
    render_headline,
    render_notice,
    show_errors,
)
from pages.views.debate.panel import (
    is_running,
    load_selected_panel,
    render_cost_estimate,
    render_live_or_stored,
    render_models_button,
    render_start_buttons,
    render_stored_result_picker,
)
from pages.views.debate.question import render_question_debate

_CHART_HEIGHT = 220
_MAX_LISTED = 300
_FILTERS: dict[str, Callable[[Debate], bool]] = {
    "All": lambda debate: True,
    "Fixed": lambda debate: debate.initial != debate.gold == debate.answer is not None,
    "Broken": lambda debate: debate.answer != debate.gold == debate.initial is not None,
    "No consensus": lambda debate: debate.ending == "no_consensus",
}


def render_batch_view(header: DeltaGenerator, controls: DeltaGenerator) -> None:
    workspace = get_app_context().workspace
    with header, st.container(horizontal=True, vertical_alignment="center", wrap=False):
        title = st.container()
        name, questions, limit = _render_question_source()
        render_budget_control()
        with title:
            render_heading(f"{name}: {format_count(len(questions), 'question')}")

    def build_job(panel: Panel) -> DebateBatchJob | None:
        return DebateBatchJob(panel, questions, name, limit) if questions else None

    with controls:
        sample_panel = create_scripted_panel(questions) if questions else None
        if (panel := render_start_buttons(_find_batch_job_key(), sample_panel)) and (
            job := build_job(panel)
        ):
            start_job(job)
            st.query_params.pop("batch", None)
            st.rerun()
        render_models_button(is_next_step=not (load_selected_panel() or sample_panel))
        render_cost_estimate(build_job)
        options = {
            listing.key: f"{listing.name}, {listing.finished:,} of {listing.questions:,} · "
            + " and ".join(listing.models)
            for listing in list_batches(workspace)
        }
        key = render_stored_result_picker("batch", options)
        if key and not is_running(_find_batch_job_key()):
            with st.popover("Delete", icon=":material/delete:", key=f"x-{key}"):
                render_caption("This deletes the batch that is shown. Its paid replies are kept.")
                st.button("Delete the batch", on_click=delete_batch, args=(workspace, key))
    if not questions:
        render_notice("The uploaded files cannot be used. Open Questions to see why.", "warning")
    render_live_or_stored(
        _find_batch_job_key(), _render_batch, load_batch(workspace, key) if key else None
    )


def _find_batch_job_key() -> str:
    return find_job_key(lambda job: isinstance(job, DebateBatchJob))


def _render_question_source() -> tuple[str, list[Question], int | None]:
    """Render the upload control and return (source name, questions, sample size or None)."""
    name, questions = "Samples", get_sample_questions()
    if get_app_context().is_demo:
        return name, questions, None
    with st.popover("Questions", icon=":material/upload:"):
        files = st.file_uploader(
            "CLadder's questions.json, with its meta-models.json", accept_multiple_files=True
        )
        if files:
            questions = []
            with show_errors():
                uploads = tuple((file.name, file.file_id) for file in files)
                questions = _parse_uploads(
                    uploads, [(file.name, file.getvalue()) for file in files]
                )
            name = min((file.name for file in files), key=lambda name: "model" in name)
        limit = st.number_input("Take a seeded sample of", 1, value=None, placeholder="All")
    return name, questions, limit


@st.cache_resource(max_entries=2, show_spinner=False)
def _parse_uploads(
    uploads: tuple[tuple[str, str], ...], _files: list[tuple[str, bytes]]
) -> list[Question]:
    return parse_question_files(_files)


def _render_batch(batch: Batch | None) -> None:
    if batch is None or not batch.has_result:
        render_headline("Does debating make two models more often right?")
        hint = "Run the scripted debate on the sample questions, or load CLadder's under Questions."
        render_empty_state(
            "No debate has finished yet." if is_running(_find_batch_job_key()) else hint, 260
        )
        return
    metrics = batch.metrics
    with st.container(gap="xxsmall"):
        render_headline(batch.sentence)
        source = ("Scripted debaters, not models · " if batch.scripted else "") + str(batch.spend)
        render_caption(f"{describe_endings(metrics)} {source}")
    for remark in batch.notes if is_running(_find_batch_job_key()) else batch.remarks:
        render_notice(remark, "warning")
    figures = {
        "Right before and after, by rung": ("accuracy_figure", build_accuracy_figure),
        "Who persuaded whom": ("persuasion_figure", build_persuasion_figure),
        "Are they right when confident?": ("calibration_figure", build_calibration_figure),
    }
    columns = st.columns([4, 3, 3])
    for column, (title, (key, build_figure)) in zip(columns, figures.items(), strict=True):
        with column, st.container(gap="xxsmall"):
            render_heading(title)
            if metrics.accuracy.final.trials or build_figure is build_persuasion_figure:
                render_chart(build_figure(metrics), key, _CHART_HEIGHT)
            else:
                render_empty_state("Give the questions an `answer` to see this.", _CHART_HEIGHT)
    left, right = st.columns(2, gap="medium")
    if metrics.accuracy.final.trials:
        left.html(_build_table_html(build_accuracy_table(metrics)))
    right.html(_build_table_html(build_behaviour_table(metrics)))
    if not is_running(_find_batch_job_key()):
        _render_debate_browser(batch)


def _build_table_html(rows: list[list[str]]) -> str:
    head, *body = ([escape(cell) for cell in row] for row in rows)
    lines = ["<tr><td>" + "</td><td>".join(row) + "</td></tr>" for row in body]
    return (
        f'<table class="debate-table"><tr><th>{"</th><th>".join(head)}</th></tr>'
        f"{''.join(lines)}</table>"
    )


def _render_debate_browser(batch: Batch) -> None:
    render_heading("Read a debate")
    with st.container(horizontal=True, vertical_alignment="center"):
        filter_name = st.segmented_control(
            "Which debates",
            list(_FILTERS),
            default="All",
            required=True,
            key="show",
            bind="query-params",
            label_visibility="collapsed",
        )
        matching_debates = [
            d for d in batch.debates if d.finished and _FILTERS[filter_name or "All"](d)
        ]
        options = {debate.key: debate for debate in matching_debates[:_MAX_LISTED]}
        key = render_stored_result_picker(
            "read", {k: truncate_text(d.title, 110) for k, d in options.items()}, width=720
        )
        if len(matching_debates) > _MAX_LISTED:
            render_caption(
                f"The first {_MAX_LISTED} of {len(matching_debates):,}. "
                "The command's --json has them all."
            )
    if key is None:
        render_empty_state("No debate is of this kind. Pick another.")
    else:
        render_question_debate(options[key])
