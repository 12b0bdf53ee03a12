"""The `car-workbench score-debate` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from car_core.cli import common
from car_core.cli import debate_options as options
from car_core.cli.common import print_stdout
from car_core.cli.tables import print_table
from car_core.defaults import DEFAULT_MAX_COST

if TYPE_CHECKING:
    from car_core.debate.scoring import HitRate, MethodScore, Scoreboard


def score_debate(
    file: Annotated[Path, typer.Argument(help="Who&When logs, or tau-bench runs with --labels.")],
    models: options.Models = None,
    labels: Annotated[Path | None, typer.Option(help="AgentRx's labels for the runs.")] = None,
    limit: options.Limit = None,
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
    """Score each model alone, their debate and trivial baselines on labelled logs."""
    from car_core.debate import label_runs
    from car_core.jobs.debate_batch import ScoreDebateJob

    settings = {"temperature": temperature, "top_p": top_p, "max_tokens": max_tokens}
    panel = options.build_panel(models, extractor, context_window=context_window, **settings)
    labelled_runs, notes = label_runs(common.read_runs(file), labels)
    job = ScoreDebateJob(panel, labelled_runs, notes, limit, seed=seed, concurrency=concurrency)
    scoreboard = options.run_and_print(
        job,
        max_calls,
        max_cost,
        print_result=lambda scoreboard: (
            common.print_json(_serialize_scoreboard(scoreboard))
            if as_json
            else _print_scoreboard(scoreboard)
        ),
        redraw=redraw,
    )
    if scoreboard.unfinished:
        raise typer.Exit(common.ExitCode.PARTIAL)


def _print_scoreboard(scoreboard: Scoreboard) -> None:
    print_stdout(scoreboard.sentence)
    if scoreboard.runs:
        print_table(
            ["Method", "Exact step", "Agent", "Invalid", "The debate against it"],
            [
                (s.method, s.step, s.agent, s.invalid, s.debate_gain or "")
                for s in scoreboard.scores
            ],
        )
    print_stdout("\n".join([*scoreboard.remarks, str(scoreboard.spend)]))


def _serialize_scoreboard(scoreboard: Scoreboard) -> dict[str, Any]:
    return {
        "sentence": scoreboard.sentence,
        "scored": len(scoreboard.runs),
        "unfinished": scoreboard.unfinished,
        "initial_accuracy": scoreboard.opening.value,
        "final_accuracy": scoreboard.debate.step.value,
        "methods": list(map(_serialize_score, scoreboard.scores)),
        "calls": scoreboard.spend.calls,
        "spend": scoreboard.spend,
        "notes": scoreboard.remarks,
        "runs": [
            {
                "name": run.debate.title,
                "label": {"step": run.label.step, "agent": run.label.agent},
                "debate": {"step": run.debate.step, "agent": run.debate.agent},
                "ending": run.debate.ending,
                "alone": [{"step": turn.answer, "agent": turn.agent} for turn in run.alone],
            }
            for run in scoreboard.runs
        ],
    }


def _serialize_score(score: MethodScore) -> dict[str, Any]:
    gain = score.debate_gain
    return {
        "method": score.method,
        "step": _serialize_proportion(score.step),
        "agent": _serialize_proportion(score.agent),
        "invalid": score.invalid,
        "debate_gain": gain and {"difference": gain.difference, "interval": gain.interval},
    }


def _serialize_proportion(proportion: HitRate) -> dict[str, Any]:
    return {
        "value": proportion.value,
        "interval": proportion.interval,
        "hits": proportion.hits,
        "of": proportion.runs,
    }
