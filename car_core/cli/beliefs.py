"""The `car-workbench beliefs` command."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from car_core.cli import common
from car_core.cli.common import print_stderr, print_stdout
from car_core.defaults import DEFAULT_MAX_COST
from car_core.errors import InputError

if TYPE_CHECKING:
    from car_core.beliefs import Beliefs
    from car_core.jobs.beliefs_inputs import BeliefInputs
    from car_core.trace import Trace


def _make_option(help: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help, show_default=False, **settings)


def beliefs(
    file: common.File,
    beliefs_path: Annotated[
        Path | None, _make_option("A side file of beliefs.", "--beliefs")
    ] = None,
    model: Annotated[str | None, _make_option("The evaluator, such as ollama:qwen3.")] = None,
    channel: Annotated[
        list[str] | None,
        _make_option(
            "replay, given, direct, rationale-128 and more. Repeat it to compare channels."
        ),
    ] = None,
    audit: Annotated[
        bool, _make_option("Compare all channels, or those stored.", "--audit")
    ] = False,
    candidate: Annotated[
        list[str] | None, _make_option("An answer: ID or 'ID: TEXT'. Repeat.")
    ] = None,
    gold: Annotated[str | None, _make_option("The right candidate. No model sees it.")] = None,
    propose: Annotated[
        bool, _make_option("Only have --model suggest candidates.", "--propose")
    ] = False,
    run: common.Run = None,
    all_runs: Annotated[
        bool, _make_option("Every run, as is usual for asv.v1 files.", "--all")
    ] = False,
    harness: common.HarnessPath = None,
    rollouts: Annotated[
        int | None, _make_option("For each step: 30, or 100 if scripted.", min=1)
    ] = None,
    state_limit: Annotated[int | None, _make_option("Characters of a state: 6,000.")] = None,
    allow_leaks: Annotated[
        bool, _make_option("Score rationales that speak of a letter or the gold.", "--allow-leaks")
    ] = False,
    seed: common.Seed = 0,
    max_calls: common.MaxCalls = None,
    max_cost: common.MaxCost = DEFAULT_MAX_COST,
    as_json: common.AsJson = False,
    redraw: common.Redraw = False,
) -> None:
    """Show where a run turned toward or away from the right answer (Agent Step Value)."""
    from car_core.beliefs import GIVEN, REPLAY
    from car_core.beliefs.states import DEFAULT_STATE_CHARACTERS
    from car_core.cli.beliefs_output import print_results, serialize_results
    from car_core.jobs.beliefs import ReplayBeliefsBatchJob
    from car_core.jobs.beliefs_inputs import BeliefInputs, load_side_file, resolve_channel

    runs = common.read_runs(file)
    use_all_runs = (
        run is None and not propose and (all_runs or all(t.format == "asv" for t in runs))
    )
    traces = [trace for trace in runs if use_all_runs and trace.steps] or [
        common.pick_run(runs, run)
    ]
    if propose:
        return _propose_candidates(traces[0], model, max_cost, as_json, redraw=redraw)
    channel_names = []
    if not audit or channel or model or beliefs_path or harness or _has_free_channel(traces[0]):
        channel_names = [
            resolve_channel(traces, name, model, harness, beliefs_path) for name in channel or [""]
        ]
    results: list[Beliefs] = []
    if GIVEN in channel_names:
        inputs, side_file = (
            BeliefInputs(harness, candidate, gold),
            load_side_file(beliefs_path, runs),
        )
        results += [inputs.load_provided_beliefs(trace, side_file) for trace in traces]
    if audit or model is not None or REPLAY in channel_names:
        workspace = common.open_workspace(*traces)
        inputs = BeliefInputs(harness, candidate, gold, workspace)
        if REPLAY in channel_names:
            jobs = [inputs.build_replay_job(trace, rollouts, seed) for trace in traces]
            results += common.run_job(
                ReplayBeliefsBatchJob(jobs), max_calls, max_cost, workspace, redraw=redraw
            )
        if model is not None:
            job = inputs.build_scoring_job(
                traces,
                model,
                None if audit and not channel else channel_names,
                DEFAULT_STATE_CHARACTERS if state_limit is None else state_limit,
                allow_leaks,
            )
            results += common.run_job(job, max_calls, max_cost, workspace, redraw=redraw)
        elif audit:
            results = _merge_stored_results(results, traces, inputs)
    if as_json:
        common.print_json(serialize_results(results))
    else:
        print_results(results)
    if any(result.partial or result.scored < len(result.steps) for result in results):
        raise typer.Exit(common.ExitCode.PARTIAL)
    return None


def _has_free_channel(trace: Trace) -> bool:
    """Return True if `trace` holds beliefs or is a scripted sample."""
    from car_core.beliefs.provided import has_beliefs
    from car_core.jobs.harnesses import get_default_harness

    harness = get_default_harness(trace)
    return has_beliefs(trace) or bool(harness and harness.scripted)


def _merge_stored_results(
    results: list[Beliefs], traces: list[Trace], inputs: BeliefInputs
) -> list[Beliefs]:
    stored_results = (result for trace in traces for result in inputs.load_stored_beliefs(trace))
    unique_results: dict[tuple[str, str], Beliefs] = {}
    for result in (*results, *stored_results):
        unique_results.setdefault((result.run_id, result.label), result)
    if len(unique_results) <= len(traces):
        raise InputError("An audit needs two or more channels. Name an evaluator (--model).")
    return list(unique_results.values())


def _propose_candidates(
    trace: Trace, model: str | None, max_cost: float, as_json: bool, *, redraw: bool
) -> None:
    from car_core.jobs.beliefs import ProposeCandidatesJob
    from car_core.models import as_model

    if model is None:
        raise InputError("--propose asks a model for candidates. Name one with --model.")
    question = common.run_job(
        ProposeCandidatesJob(trace, as_model(model)), None, max_cost, redraw=redraw
    )
    if as_json:
        return common.print_json({"candidates": question.ids})
    print_stdout(" ".join(f"--candidate {shlex.quote(name)}" for name in question.ids))
    return print_stderr("Review these, then run again with them in place of --propose.")
