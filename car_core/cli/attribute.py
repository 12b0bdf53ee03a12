"""The `car-workbench attribute` command: find the decisive step and the Shapley values."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from car_core.cli import common
from car_core.cli.common import print_stderr, print_stdout, serialize_rate
from car_core.cli.tables import print_table
from car_core.defaults import DEFAULT_MAX_COST
from car_core.errors import InputError
from car_core.text import format_count

if TYPE_CHECKING:
    from car_core.attribution import Blame, Cause, Causes, Commitment
    from car_core.attribution.decisive import DecisiveStep
    from car_core.attribution.results import CommitmentMethod, ShapleyMethod
    from car_core.trace import Trace

_MAX_TABLE_ROWS = 40


class Players(StrEnum):
    decisions = "decisions"
    all = "all"


def attribute(
    file: common.File,
    run: common.Run = None,
    harness: common.HarnessPath = None,
    every: Annotated[
        bool, typer.Option("--all", help="Attribute every failed run, and group the causes.")
    ] = False,
    shapley: Annotated[bool, typer.Option(help="Also share out the blame for one run.")] = True,
    players: Annotated[Players, typer.Option(help="`all` blames mechanical steps too.")] = (
        Players.decisions
    ),
    commitment: Annotated[
        bool, typer.Option("--commitment", help="Also settle the point of commitment.")
    ] = False,
    threshold: Annotated[
        float, typer.Option(help="The least rescue rate that counts for the commitment.")
    ] = 0.1,
    paper: Annotated[bool, typer.Option("--paper", help="Use the paper's estimators.")] = False,
    rollouts: Annotated[int | None, typer.Option(help="Rollouts that every step gets.")] = None,
    precision: Annotated[float | None, typer.Option(help="Shapley margin to reach.")] = None,
    seed: common.Seed = 0,
    max_calls: common.MaxCalls = None,
    max_cost: common.MaxCost = DEFAULT_MAX_COST,
    as_json: common.AsJson = False,
    redraw: common.Redraw = False,
) -> None:
    """Find the step that lost a failed run, and each step's share of the blame."""
    from car_core.jobs.cause import CauseJob
    from car_core.jobs.harnesses import as_harness

    if every and (paper or commitment or (run, rollouts, precision) != (None, None, None)):
        raise InputError(
            "--run, --paper, --commitment, --rollouts and --precision are for one run. Drop --all."
        )
    runs = common.read_runs(file)
    if every:
        _attribute_all(runs, harness, threshold, seed, max_calls, max_cost, as_json, redraw=redraw)
        return
    trace = common.pick_run(runs, run)
    shapley_method: ShapleyMethod = "permutations" if paper else "screening"
    commitment_method: CommitmentMethod | None = "search" if commitment else None
    job = CauseJob(
        trace,
        as_harness(harness, trace),
        seed,
        max_calls,
        threshold=threshold,
        commitment_method="sweep" if paper else commitment_method,
        rollouts=rollouts,
        players=players.value,
        shapley_method=shapley_method if shapley else None,
        precision=precision,
    )
    cause = common.run_job(job, max_calls, max_cost, redraw=redraw)
    if as_json:
        common.print_json(_serialize_cause(cause))
    else:
        _print_cause(trace, cause)
    if cause.status == "not_faithful":
        raise typer.Exit(common.ExitCode.CHECK_FAILED)
    if cause.blocking_problem:
        print_stderr(
            "Most rollouts were inconclusive, so more calls will not settle this result. "
            f"Fix this problem, then run again: {cause.blocking_problem}"
        )
        raise typer.Exit(common.ExitCode.PARTIAL)
    _exit_if_partial(cause)


def _attribute_all(
    runs: list[Trace],
    harness: str | None,
    threshold: float,
    seed: int,
    max_calls: int | None,
    max_cost: float,
    as_json: bool,
    *,
    redraw: bool,
) -> None:
    from car_core.harness import Judge
    from car_core.jobs.shared_causes import SharedCausesJob

    top_level_runs = [run for run in runs if run.parent is None]
    job = SharedCausesJob.from_runs(top_level_runs, harness, threshold, seed)
    unjudged_count = sum(
        run.passed is None and isinstance(run_harness.outcome, Judge)
        for run, run_harness in job.candidates
    )
    if failed_count := len(job.candidates) - unjudged_count:
        print_stderr(f"Attributing {format_count(failed_count, 'failed run')}.")
    if unjudged_count:
        print_stderr(f"Judging {format_count(unjudged_count, 'run')} with no outcome first.")
    causes = common.run_job(job, max_calls, max_cost, common.open_workspace(*runs), redraw=redraw)
    run_indexes = {trace.id: index for index, trace in enumerate(runs)}
    if as_json:
        common.print_json(_serialize_causes(causes, run_indexes))
    else:
        _print_causes(causes, run_indexes)
    if causes.runs and all(run.problem for run in causes.runs):
        raise typer.Exit(common.ExitCode.BAD_INPUT)
    _exit_if_partial(causes)


def _exit_if_partial(result: Cause | Causes) -> None:
    if result.partial:
        suggested_max_calls = max(2 * result.calls_needed, 100)
        print_stderr(
            "This result is partial. To go on from it, "
            f"run again with --max-calls {suggested_max_calls}."
        )
        raise typer.Exit(common.ExitCode.PARTIAL)


def _print_cause(trace: Trace, cause: Cause) -> None:
    from car_core.stats.proportions import format_probability

    verdict, blame = cause.verdict, cause.blame
    print_stdout(verdict.sentence)
    if blame:
        print_stdout(blame.sentence)
    if verdict.rollouts:
        print_stdout()
        _print_steps(trace, cause)
    if cause.redraws:
        print_stdout()
        _print_redraws(cause)
    print_stdout()
    if verdict.status in ("decisive", "gradual", "systematic"):
        probability = format_probability(verdict.confidence)
        print_stdout(f"Posterior probability of this verdict: {probability}.")
    notes = [cause.commitment_sentence, *verdict.notes, *(blame.notes if blame else ())]
    for note in dict.fromkeys(notes):
        if note not in verdict.sentence:
            print_stdout(note)
    print_stdout(f"{verdict.provenance} · {cause.spend}")


def _print_steps(trace: Trace, cause: Cause) -> None:
    from car_core.trace import describe_action

    verdict, blame, rows = cause.verdict, cause.blame, []
    markers = {cause.commitment_step: "|", cause.step: "*"}
    relevant_steps = {*markers, *verdict.candidates, *(blame.blamed if blame else ())}
    for step, rate in zip(trace.steps, verdict.rescue, strict=True):
        if len(trace.steps) <= _MAX_TABLE_ROWS or rate or step.index in relevant_steps:
            rescue = f"{rate} of {rate.trials}" if rate and rate.trials else "not probed"
            action, share = describe_action(step.message, 40), _format_blame(blame, step.index)
            rows.append((markers.get(step.index, " "), step.index, action, rescue, share))
    print_table(
        ["", "Step", "Action", "Rescue", f"Blame ({blame.label})" if blame else ""], rows, ["Step"]
    )


def _print_redraws(cause: Cause) -> None:
    from car_core.charts.redraws import build_redraw_rows

    rows = [(row.label, f"{row.passes} of {row.passes.trials}") for row in build_redraw_rows(cause)]
    print_table([f"Redraws of step {cause.step}", "Passed"], rows, [])


def _format_blame(blame: Blame | None, step: int) -> str:
    from car_core.stats.proportions import format_interval

    if blame is None or step in blame.mechanical:
        return "mechanical" if blame else ""
    if blame.intervals[step] == (-1, 1):
        return "not measured"
    return f"{round(blame.values[step] * 100)} ({format_interval(blame.intervals[step])})"


def _print_causes(causes: Causes, run_indexes: dict[str, int]) -> None:
    runs = {run.run_id: run for run in causes.runs}
    if not runs:
        print_stdout(causes.sentence)
    for group in causes.groups:
        print_stdout(group.sentence)
        for run in map(runs.__getitem__, group.run_ids):
            detail = (
                f"step {run.cause.step}, {run.action}" if run.cause and run.action else run.problem
            )
            print_stdout(
                f"  run {run_indexes[run.run_id]}, {run.title}" + (f": {detail}" if detail else "")
            )
    print_stdout(str(causes.spend))


def _serialize_estimate(estimate: DecisiveStep | Commitment | Blame) -> dict[str, Any]:
    return {
        "rollouts": estimate.rollouts,
        "spend": estimate.spend,
        "provenance": estimate.provenance,
        "partial": estimate.partial,
        "calls_needed": estimate.calls_needed,
        "notes": estimate.notes,
    }


def _serialize_decisive(cause: Cause) -> dict[str, Any] | None:
    from car_core.attribution.decisive import DecisiveStep

    decisive = cause.verdict if isinstance(cause.verdict, DecisiveStep) else cause.decisive
    if decisive is None:
        return None
    return _serialize_estimate(decisive) | {
        "status": decisive.status,
        "step": decisive.step,
        "candidates": decisive.candidates,
        "confidence": decisive.confidence,
        "drop": decisive.drop,
        "interval": decisive.interval,
        "pass_before": decisive.pass_before,
        "pass_after": decisive.pass_after,
        "recoverable_until": decisive.recoverable_until,
        "redraws": [
            {"action": g.action, "is_recorded": g.is_recorded, "passes": serialize_rate(g.passes)}
            for g in decisive.redraws
        ],
        "rescue": [rate and serialize_rate(rate) for rate in decisive.rescue],
        "fitted": decisive.fitted,
        "sentence": decisive.sentence,
    }


def _serialize_commitment(commitment: Commitment) -> dict[str, Any]:
    return _serialize_estimate(commitment) | {
        "status": commitment.status,
        "step": commitment.step,
        "candidates": commitment.candidates,
        "confidence": commitment.confidence,
        "chances": commitment.chances,
        "rescue": [rate and serialize_rate(rate) for rate in commitment.rescue],
        "after": serialize_rate(commitment.after),
        "step_range": commitment.step_range,
        "mostly_lost_at": commitment.mostly_lost_at,
        "baseline": serialize_rate(commitment.baseline),
        "answer_rescue": commitment.answer_rescue and serialize_rate(commitment.answer_rescue),
        "answer_to_blame": commitment.answer_to_blame,
        "never_varies": commitment.never_varies,
        "outages_hide": commitment.outages_hide,
        "action_match": common.serialize_action_matches(commitment.action_match),
        "fitted": commitment.fitted,
        "threshold": commitment.threshold,
        "method": commitment.method,
        "sentence": commitment.sentence,
    }


def _serialize_blame(blame: Blame) -> dict[str, Any]:
    return _serialize_estimate(blame) | {
        "values": blame.values,
        "intervals": blame.intervals,
        "players": blame.players,
        "method": blame.method,
        "label": blame.label,
        "mechanical": blame.mechanical,
        "detours": blame.detours,
        "screened_out": blame.screened_out,
        "misfit_share": blame.misfit_share,
        "unreached_share": blame.unreached_share,
        "reproduced": blame.reproduced,
        "sentence": blame.sentence,
    }


def _serialize_cause(cause: Cause) -> dict[str, Any]:
    commitment, blame = cause.commitment, cause.blame
    return {
        "sentence": cause.sentence,
        "status": cause.status,
        "step": cause.verdict.step,
        "candidates": cause.verdict.candidates,
        "decisive": _serialize_decisive(cause),
        "commitment": commitment and _serialize_commitment(commitment),
        "shapley": blame and _serialize_blame(blame),
        "calls": cause.spend.calls,
        "spend": cause.spend,
        "partial": cause.partial,
        "calls_needed": cause.calls_needed,
    }


def _serialize_causes(causes: Causes, run_indexes: dict[str, int]) -> dict[str, Any]:
    return {
        "sentence": causes.sentence,
        "groups": [
            {"cause": g.label, "sentence": g.sentence, "runs": [run_indexes[i] for i in g.run_ids]}
            for g in causes.groups
        ],
        "runs": [
            {
                "run": run_indexes[run.run_id],
                "title": run.title,
                "action": run.action,
                "problem": run.problem,
                "decisive": run.cause and _serialize_decisive(run.cause),
                "commitment": run.commitment and _serialize_commitment(run.commitment),
            }
            for run in causes.runs
        ],
        "calls": causes.spend.calls,
        "spend": causes.spend,
        "partial": causes.partial,
        "calls_needed": causes.calls_needed,
    }
