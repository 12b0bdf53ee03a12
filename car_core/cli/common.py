"""What the commands share: options, output, and running a job with a progress bar."""

import json
import re
import sys
from collections.abc import Iterable
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from car_core.defaults import DEFAULT_MAX_COST
from car_core.errors import InputError

if TYPE_CHECKING:
    from car_core.jobs.base import Job
    from car_core.rollout import ActionMatch
    from car_core.runtime.progress import Progress
    from car_core.stats.proportions import Rate
    from car_core.trace import Trace
    from car_core.workspace import Workspace


def _preserve_default_cap(context: typer.Context, max_cost: float) -> float:
    """Return DEFAULT_MAX_COST itself if the flag is absent: parsing makes it a plain float."""
    source = context.get_parameter_source("max_cost")
    return DEFAULT_MAX_COST if source and source.name == "DEFAULT" else max_cost


File = Annotated[Path, typer.Argument(help="A trace file or folder, in any supported format.")]
Run = Annotated[
    int | None,
    typer.Option("--run", help="Which run of the file, from 0. Default: the first that failed."),
]
HarnessPath = Annotated[
    str | None,
    typer.Option("--harness", help="A harness: FILE.toml or FILE.py:NAME. Samples need none."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Seed = Annotated[int, typer.Option(help="The same seed finds its stored work again.")]
Redraw = Annotated[
    bool, typer.Option("--redraw", help="Sample again, and replace the stored work and result.")
]
MaxCalls = Annotated[int | None, typer.Option(min=0, help="Never send more model requests.")]
MaxCost = Annotated[
    float, typer.Option(min=0, callback=_preserve_default_cap, help="Never spend more US dollars.")
]

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class ExitCode(IntEnum):
    CHECK_FAILED = 1
    BAD_INPUT = 2
    INFRASTRUCTURE_ERROR = 3
    PARTIAL = 4


def print_stdout(text: str = "") -> None:
    """Print `text` to stdout, replacing control characters so a trace cannot inject escapes."""
    print(_CONTROL_CHARACTERS.sub("?", text))


def print_stderr(text: str) -> None:
    """Print `text` to stderr, replacing control characters."""
    print(_CONTROL_CHARACTERS.sub("?", text), file=sys.stderr)


def print_json(data: object) -> None:
    from dataclasses import asdict

    print(json.dumps(data, indent=2, default=asdict))


def serialize_rate(rate: Rate) -> dict[str, Any]:
    return {"value": rate.value, "interval": rate.interval, "hits": rate.hits, "of": rate.trials}


def serialize_action_matches(matches: Iterable[ActionMatch]) -> list[dict[str, Any]]:
    return [
        {"step": match.step, "text_only": match.text_only, **serialize_rate(match.rate)}
        for match in matches
    ]


def read_runs(file: Path) -> list[Trace]:
    """Return the runs in `file`, then its sub-agent runs. Print a warning for each skipped item."""
    from car_core.importers import read_path

    loaded = read_path(file)
    for warning in loaded.skipped:
        print_stderr(f"Warning: {warning}")
    return list(loaded.traces)


def pick_run(runs: list[Trace], index: int | None) -> Trace:
    if index is None:
        index = next((i for i, run in enumerate(runs) if run.passed is False), 0)
        if len(runs) > 1:
            print_stderr(f"Using run {index} of {len(runs)}. Choose another with --run.")
    if not 0 <= index < len(runs):
        raise InputError(f"Run {index} does not exist. Give --run from 0 to {len(runs) - 1}.")
    return runs[index]


def open_workspace(*traces: Trace) -> Workspace:
    """Open the dashboard's workspace and add `traces`, so that their results appear there."""
    from car_core.scenarios import restore_stored_results
    from car_core.workspace import Workspace

    workspace = Workspace()
    workspace.add(traces)
    restore_stored_results(workspace, traces)
    return workspace


def run_job[T](
    job: Job[T],
    max_calls: int | None,
    max_cost: float | None,
    workspace: Workspace | None = None,
    *,
    redraw: bool = False,
) -> T:
    """Print the cost estimate, then run `job` with a progress bar. Ctrl-C keeps a partial result.

    `workspace` defaults to the dashboard's, with the job's runs added.
    """
    from rich import progress as bars
    from rich.console import Console

    from car_core.jobs.runner import JobRun
    from car_core.runtime.budget import Budget

    budget = Budget(max_calls, max_cost)
    if (estimate := job.estimate_cost()).calls:
        caps = budget.describe(is_priced=not estimate.needs_call_cap)
        discount = "" if redraw else ", less what is stored"
        print_stderr(f"{job.title}: {estimate}{discount} ({caps}).")
    console = Console(stderr=True)
    label = bars.TextColumn("{task.description}", markup=False)
    columns = bars.BarColumn(), label, bars.TimeElapsedColumn()
    bar = bars.Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task(job.title, total=None)

    def update_progress_bar(progress: Progress) -> None:
        description = f"{progress.note or job.title} · {run.spend}"
        total = None if progress.fraction is None else 1
        bar.update(task, total=total, completed=progress.fraction or 0, description=description)

    run = JobRun(
        job,
        budget,
        workspace or open_workspace(*job.runs),
        None if bar.disable else update_progress_bar,
        on_notice=print_stderr,
        redraw=redraw,
    )
    with bar:
        return run.execute()
