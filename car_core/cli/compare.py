"""The `car-workbench compare` command."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from car_core.cli import common
from car_core.cli.common import print_stderr, print_stdout
from car_core.cli.tables import print_table
from car_core.defaults import DEFAULT_MAX_COST
from car_core.errors import InputError

if TYPE_CHECKING:
    from car_core.comparison import Comparison, Contrast, Side
    from car_core.comparison.results import ConfigurationSummary
    from car_core.comparison.scoring import Scorer
    from car_core.jobs.comparison import HarnessComparisonJob

_MAX_LISTED_TASKS = 12
_MAX_LISTED_RUNS = 20


def compare(
    files: Annotated[
        list[Path], typer.Argument(help="Result files or folders. The first is the baseline.")
    ],
    pair_by: Annotated[
        str, typer.Option(help="auto, task_id, opening, a metadata field, or none.")
    ] = "auto",
    split_by: Annotated[
        str | None, typer.Option(help="Make the sides from a field, such as model or tag.")
    ] = None,
    score: Annotated[
        str | None, typer.Option(help="Score every side with this harness's outcome.")
    ] = None,
    rule: Annotated[
        list[str] | None,
        typer.Option(help="Score every side with a rule, such as not_called=refund. Repeatable."),
    ] = None,
    harness: Annotated[
        list[str] | None,
        typer.Option(help="Run this harness now on the files' tasks. Give one for each side."),
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Runs a task, with --harness.")] = 3,
    allow_missing_tasks: Annotated[
        bool,
        typer.Option(
            "--allow-missing-tasks", help="Ignore the baseline's tasks that a side did not run."
        ),
    ] = False,
    seed: common.Seed = 0,
    max_calls: common.MaxCalls = None,
    max_cost: common.MaxCost = DEFAULT_MAX_COST,
    as_json: common.AsJson = False,
    redraw: common.Redraw = False,
) -> None:
    """Compare configurations, task by task. Exits with 1 if one is worse on these tasks."""
    from car_core.api.common import run_job
    from car_core.jobs.comparison import RecordedComparisonJob
    from car_core.runtime.budget import Budget

    outcome, sides = _build_scorer(score, rule), _load_sides(files, split_by)
    if harness:
        if split_by or pair_by != "auto":
            raise InputError("Harnesses run on the same tasks. Drop --split-by and --pair-by.")
        job = _build_harness_job(sides, harness, outcome, repeats, seed)
        result = common.run_job(job, max_calls, max_cost, redraw=redraw)
    elif outcome is not None:
        result = common.run_job(
            RecordedComparisonJob(sides, pair_by, outcome), max_calls, max_cost, redraw=redraw
        )
    else:  # calls no model, so it needs no workspace
        result = run_job(RecordedComparisonJob(sides, pair_by), Budget(), redraw=redraw)
    if as_json:
        common.print_json(result.to_dict())
    else:
        _print_comparison(result)
    if result.regressed:
        raise typer.Exit(common.ExitCode.CHECK_FAILED)
    if result.inconclusive_on_shared_tasks:
        raise typer.Exit(common.ExitCode.PARTIAL)
    if result.inconclusive and not allow_missing_tasks:
        print_stderr("Run the missing tasks, or pass --allow-missing-tasks to compare the rest.")
        raise typer.Exit(common.ExitCode.PARTIAL)


def _build_harness_job(
    sides: list[Side], harness_paths: list[str], outcome: Scorer | None, repeats: int, seed: int
) -> HarnessComparisonJob:
    from car_core.api.comparison import as_configurations
    from car_core.comparison.tasks import build_task_count_warning
    from car_core.jobs.comparison import HarnessComparisonJob

    runs = [run for side in sides for run in side.runs]
    job = HarnessComparisonJob(runs, as_configurations(harness_paths, runs, outcome), repeats, seed)
    contrast_count = len(harness_paths) - 1
    if contrast_count and (warning := build_task_count_warning(len(job.tasks), contrast_count)):
        print_stderr(warning)
    return job


def _load_sides(files: list[Path], split_by: str | None) -> list[Side]:
    from car_core.comparison import Side, split_runs
    from car_core.comparison.sides import derive_side_names

    names = derive_side_names([str(file) for file in files])
    runs = [[run for run in common.read_runs(file) if run.parent is None] for file in files]
    if split_by:
        return split_runs([run for group in runs for run in group], split_by)
    return list(map(Side, names, runs, strict=True))


def _build_scorer(score: str | None, rules: list[str] | None) -> Scorer | None:
    from car_core.comparison.scoring import parse_rule
    from car_core.harness import Rules
    from car_core.harness_file import load_harness

    if score and rules:
        raise InputError("--score and --rule each set the outcome. Give one of them.")
    if rules:
        return Rules([parse_rule(*rule.partition("=")[::2]) for rule in rules])
    return load_harness(score) if score else None


def _print_comparison(result: Comparison) -> None:
    for sentence in [contrast.sentence for contrast in result.contrasts] or [result.sentence]:
        print_stdout(sentence)
    print_stdout()
    _print_standings(result.standings)
    for contrast in result.contrasts if result.is_paired else ():
        print_stdout()
        _print_pairing(contrast, result.pairing.wording)
    if inconclusive_runs := result.inconclusive_runs:
        print_stdout()
        listed_runs = inconclusive_runs[:_MAX_LISTED_RUNS]
        rows = [(r.side, r.task, "" if r.trial is None else r.trial, r.reason) for r in listed_runs]
        print_table(["Side", "Task", "Trial", "Inconclusive because"], rows)
        if omitted_count := len(inconclusive_runs) - len(listed_runs):
            print_stdout(f"… and {omitted_count:,} more (--json lists all)")
    for side in result.sides:
        if side.provenance:
            print_stdout(f"{side.name}: {side.provenance}")
    for note in result.notes:
        print_stdout(note)
    if result.spend.calls:
        print_stdout(str(result.spend))


def _print_standings(standings: Sequence[ConfigurationSummary]) -> None:
    """Print one column per side, and one row per statistic that any side has."""
    columns = list(map(_format_statistics, standings))
    names = dict.fromkeys(
        name for column in sorted(columns, key=len, reverse=True) for name in column
    )
    rows = [[name, *(column.get(name, "") for column in columns)] for name in names]
    print_table(["", *(summary.name for summary in standings)], rows)


def _format_statistics(summary: ConfigurationSummary) -> dict[str, str]:
    from car_core.comparison.results import format_usage

    cells = {
        "passes": str(summary.pass_rate),
        "tasks": f"{summary.pass_rate.tasks:,}",
        "runs": f"{summary.runs:,}",
    }
    if len(summary.pass_k) > 1:
        cells |= {f"pass^{k}": f"{share.value:.3f}" for k, share in summary.pass_k.items()}
    for (label, passes), proportion in summary.labels.items():
        if label not in ("passed", "failed"):
            cells[f"{'passed' if passes else 'failed'}: {label}"] = str(proportion)
    for name, mean in summary.usage.items():
        if mean is not None:
            cells[f"{name} a run"] = format_usage(name, mean)
    return cells


def _print_pairing(contrast: Contrast, paired_by: str) -> None:
    from car_core.comparison.results import format_p_value

    print_stdout(
        f"{contrast.b}: {contrast.paired:,} tasks paired by {paired_by}; "
        f"exact {format_p_value(contrast.p_value)}"
    )
    print_stdout(
        f"  solved only by {contrast.a}: {contrast.only_a}; only by {contrast.b}: {contrast.only_b}"
    )
    for side, names in contrast.unpaired.items():
        if names:
            suffix = ", … (--json lists all)" if len(names) > _MAX_LISTED_TASKS else ""
            print_stdout(
                f"  {len(names):,} unpaired in {side}: "
                f"{', '.join(names[:_MAX_LISTED_TASKS])}{suffix}"
            )
