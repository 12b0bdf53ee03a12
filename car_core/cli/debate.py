"""The `car-workbench debate` command."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from car_core.cli import common
from car_core.cli import debate_options as options
from car_core.cli.common import print_stderr
from car_core.defaults import DEFAULT_MAX_COST
from car_core.errors import InputError

if TYPE_CHECKING:
    from car_core.debate import Batch, ClaimCheck, Debate, Panel, Question
    from car_core.jobs.debate import DebateRunJob
    from car_core.jobs.debate_batch import DebateBatchJob
    from car_core.trace import Trace


def debate(
    file: Annotated[
        Path, typer.Argument(help="A trace file or folder, or CLadder's file of questions.")
    ],
    models: options.Models = None,
    run: common.Run = None,
    problem: Annotated[str, typer.Option(help="Tell the debaters what went wrong.")] = "",
    check: Annotated[bool, typer.Option(help="Test the blamed step by replay.")] = False,
    evidence: Annotated[
        bool, typer.Option(help="Show the debaters the replay's and the ledger's findings.")
    ] = False,
    harness: common.HarnessPath = None,
    limit: options.Limit = None,
    meta_models: Annotated[
        Path | None, typer.Option(help="CLadder's causal models. Default: beside the questions.")
    ] = None,
    extractor: options.Extractor = None,
    temperature: options.Temperature = None,
    top_p: options.TopP = None,
    max_tokens: options.MaxTokens = None,
    context_window: options.ContextWindow = None,
    concurrency: options.Concurrency = None,
    seed: common.Seed = 0,
    max_calls: common.MaxCalls = None,
    max_cost: common.MaxCost = DEFAULT_MAX_COST,
    as_json: common.AsJson = False,
    redraw: common.Redraw = False,
) -> None:
    """Have two models debate which step caused a failure, or a file of causal questions.

    Without --model, the first refund sample and the sample questions get scripted debaters.
    """
    from car_core.jobs.debate import DebateRunJob
    from car_core.jobs.debate_batch import DebateBatchJob
    from car_core.jobs.harnesses import as_harness, get_default_harness
    from car_core.scenarios.debaters import create_scripted_panel

    def build_subject_panel(subject: Trace | list[Question]) -> Panel:
        if not models and (scripted := create_scripted_panel(subject)):
            print_stderr("No --model was given, so two scripted debaters play this sample.")
            return scripted
        settings = {"temperature": temperature, "top_p": top_p, "max_tokens": max_tokens}
        return options.build_panel(models, extractor, context_window=context_window, **settings)

    questions, runs = _read_input(file, meta_models)
    if questions:
        if run is not None or problem or check or evidence or harness:
            raise InputError(
                f"{file.name} holds questions, and --run, --problem, --check, --evidence and "
                "--harness are for a trace. Leave them out."
            )
        panel = build_subject_panel(questions)
        batch_job = DebateBatchJob(
            panel, questions, file.name, limit, seed=seed, concurrency=concurrency
        )
        is_complete = _debate_questions(batch_job, max_calls, max_cost, as_json, redraw=redraw)
    else:
        if limit is not None:
            raise InputError(
                "A debate takes one run: choose it with --run, not --limit. "
                "For many labelled runs, use score-debate."
            )
        trace = common.pick_run(runs, run)
        panel = build_subject_panel(trace)
        run_harness = as_harness(harness, trace) if check or harness else get_default_harness(trace)
        job = DebateRunJob(
            panel, trace, problem, evidence, run_harness, seed=seed, concurrency=concurrency
        )
        is_complete = _debate_run(job, check, max_calls, max_cost, as_json, redraw=redraw)
    if not is_complete:
        raise typer.Exit(common.ExitCode.PARTIAL)


def _read_input(file: Path, meta_models: Path | None) -> tuple[list[Question], list[Trace]]:
    from car_core.debate.questions import NotQuestionsError, load_questions

    try:
        return [], common.read_runs(file)
    except InputError as trace_error:
        try:
            return load_questions(file, meta_models), []
        except NotQuestionsError:
            raise trace_error from None


def _debate_questions(
    job: DebateBatchJob, max_calls: int | None, max_cost: float, as_json: bool, *, redraw: bool
) -> bool:
    """Run and print `job`. Return True if every debate finished."""
    from car_core.cli.debate_output import print_batch, serialize_batch

    def print_result(batch: Batch) -> None:
        if as_json:
            common.print_json(serialize_batch(batch))
        else:
            print_batch(batch)

    return not options.run_and_print(
        job, max_calls, max_cost, print_result, redraw=redraw
    ).unfinished


def _debate_run(
    job: DebateRunJob,
    check: bool,
    max_calls: int | None,
    max_cost: float,
    as_json: bool,
    *,
    redraw: bool,
) -> bool:
    """Run and print `job`, and with `check` test its claim. Return True if nothing is partial."""
    from car_core.cli.debate_output import print_run_debate, serialize_run_debate
    from car_core.jobs.debate import CheckedDebateJob

    def print_result(debate: Debate, checks: Sequence[ClaimCheck] = ()) -> None:
        if as_json:
            common.print_json(serialize_run_debate(job.trace, debate, checks))
        else:
            print_run_debate(debate, checks)

    if not (check and job.harness):
        return options.run_and_print(job, max_calls, max_cost, print_result, redraw=redraw).finished
    result = options.run_and_print(
        CheckedDebateJob(job, job.harness),
        max_calls,
        max_cost,
        lambda checked: print_result(checked.debate, checked.checks),
        redraw=redraw,
    )
    return result.debate.finished and not any(claim.partial for claim in result.checks)
