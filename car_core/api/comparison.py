"""Compare configurations, ask what drove a step, and test a fix."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from car_core import comparison
from car_core.ablation.results import Drivers, Measure
from car_core.api.common import WorkspaceLike, run_job
from car_core.comparison import Comparison, Side, Variant
from car_core.comparison.configurations import Configuration
from car_core.comparison.pairing import PAIR_AUTO
from car_core.comparison.scoring import Scorer, replace_scorer
from car_core.comparison.sides import deduplicate_names, derive_side_names
from car_core.comparison.tasks import DEFAULT_REPEATS
from car_core.defaults import DEFAULT_MAX_COST
from car_core.errors import InputError
from car_core.fixes.application import Fix
from car_core.fixes.export import DEFAULT_FALSE_ALARM_RATE, Suite, generate_pytest_source
from car_core.fixes.results import FixResult
from car_core.harness import Harness
from car_core.jobs.ablation import AblationJob, DecisiveAblationJob, find_last_write_step
from car_core.jobs.comparison import HarnessComparisonJob, RecordedComparisonJob
from car_core.jobs.fixes import FIX_ROLLOUTS, ExportedCheckJob, FixJob
from car_core.jobs.harnesses import HarnessLike, as_harness
from car_core.output_files import write_output
from car_core.runtime.budget import Budget
from car_core.stats.proportions import Rate
from car_core.trace import Trace

Runs = Sequence[Trace] | str | os.PathLike[str]


def compare(
    *sides: Runs | Mapping[str, Runs],
    pair_by: str = PAIR_AUTO,
    split_by: str | None = None,
    outcome: Scorer | None = None,
    max_calls: int | None = None,
    max_cost: float | None = DEFAULT_MAX_COST,
    workspace: WorkspaceLike = None,
    redraw: bool = False,
) -> Comparison:
    """Compare recorded runs. Each of `sides` is a file, a list of runs or `{name: runs}`.

    The first side is the baseline. `split_by` builds the sides from a field's values instead, and
    `outcome` rescores every run.
    """
    job = RecordedComparisonJob(as_sides(sides, split_by), pair_by, outcome)
    return run_job(job, Budget(max_calls, max_cost), workspace, redraw=redraw)


def compare_harnesses(
    tasks: Runs,
    harnesses: Sequence[HarnessLike | Variant] | Mapping[str, HarnessLike | Variant],
    *,
    repeats: int = DEFAULT_REPEATS,
    outcome: Scorer | None = None,
    seed: int = 0,
    max_calls: int | None = None,
    max_cost: float | None = DEFAULT_MAX_COST,
    workspace: WorkspaceLike = None,
    on_progress: Callable[[Comparison], None] | None = None,
    redraw: bool = False,
) -> Comparison:
    """Run each of `harnesses` on every distinct task. A `Variant` modifies the first harness."""
    runs = _load_runs(tasks)
    job = HarnessComparisonJob(runs, as_configurations(harnesses, runs, outcome), repeats, seed)
    return run_job(job, Budget(max_calls, max_cost), workspace, on_progress, redraw=redraw)


def why_here(
    trace: Trace,
    harness: HarnessLike,
    step: int | None = None,
    *,
    measure: Measure = "failure",
    by_sentence: bool = False,
    rollouts: int | None = None,
    seed: int = 0,
    max_calls: int | None = None,
    max_cost: float | None = DEFAULT_MAX_COST,
    workspace: WorkspaceLike = None,
    on_progress: Callable[[Drivers], None] | None = None,
    redraw: bool = False,
) -> Drivers:
    """Estimate which parts of the context at `step` drive the failing decision.

    `step` defaults to the decisive step, which is found first under the same budget. If no step is
    to blame, or `measure` is "action", it defaults to the run's last write.
    """
    resolved_harness = as_harness(harness, trace)
    step_index = find_last_write_step(trace, resolved_harness) if step is None else step
    ablation = AblationJob(
        trace, resolved_harness, step_index, measure, by_sentence, rollouts, seed
    )
    job = DecisiveAblationJob(ablation) if step is None and measure == "failure" else ablation
    return run_job(job, Budget(max_calls, max_cost), workspace, on_progress, redraw=redraw)


def try_fix(
    runs: Trace | Runs,
    harness: HarnessLike,
    *fixes: Fix,
    rollouts: int = FIX_ROLLOUTS,
    confirm: bool = False,
    seed: int = 0,
    max_calls: int | None = None,
    max_cost: float | None = DEFAULT_MAX_COST,
    workspace: WorkspaceLike = None,
    on_progress: Callable[[FixResult], None] | None = None,
    redraw: bool = False,
) -> FixResult:
    """Test `fixes` against the unchanged agent. The best of several is confirmed on new rollouts.

    If `runs` is one failed Trace, a few failed and passed runs from the same file are added. If it
    is a list, all are used, and an intervention is assumed to refer to the first.
    """
    traces = runs if isinstance(runs, Trace) else _load_runs(runs)
    job = FixJob(traces, make_harness_resolver(harness), fixes, rollouts, seed, confirm)
    return run_job(job, Budget(max_calls, max_cost), workspace, on_progress, redraw=redraw)


def export_pytest(
    result: FixResult,
    runs: Trace | Runs,
    path: str | os.PathLike[str],
    harness: str | os.PathLike[str] | None = None,
    *,
    false_alarm: float = DEFAULT_FALSE_ALARM_RATE,
    mask: bool = True,
) -> Path:
    """Write a test file to `path` that fails before the fix and passes after it.

    `runs` are those passed to `try_fix`. The test loads the agent from `harness`, which is
    `FILE.toml` or `FILE.py:NAME`, or None for a sample. If `mask` is False, the embedded
    runs keep their credentials and personal data.
    """
    if isinstance(harness, Harness):
        raise InputError(
            'harness must be a TOML path or "FILE.py:NAME", got a Harness instance. '
            "The generated test loads the harness by path."
        )
    traces = [runs, *runs.siblings()] if isinstance(runs, Trace) else _load_runs(runs)
    if harness is None:
        as_harness(None, traces[0])
    harness_path = None if harness is None else os.fspath(harness)
    source = generate_pytest_source(result, traces, harness_path, false_alarm, mask)
    harness_file = harness_path and re.sub(r"(?<=\.py):\w+$", "", harness_path)
    return write_output(path, source.encode(), [harness_file])


def replay_check(
    suite: str, check: int, harness: HarnessLike, *, apply_fix: bool = False, seed: int = 0
) -> tuple[Rate, int]:
    """Run check number `check` of `suite`. Return the pass rate and the required pass count.

    Exported test files call this function. It raises if inconclusive rollouts leave the check
    undecided, because files from earlier releases would skip the test and exit with 0.
    """
    job = ExportedCheckJob(
        Suite.parse(suite), check, make_harness_resolver(harness), apply_fix, seed
    )
    result = run_job(job, Budget())
    result.raise_if_inconclusive()
    return result.pass_rate, result.required_passes


def as_sides(sources: Sequence[Runs | Mapping[str, Runs]], split_by: str | None) -> list[Side]:
    entries: list[tuple[str | None, Runs]] = []
    for entry in sources:
        entries += entry.items() if isinstance(entry, Mapping) else [(None, entry)]
    run_lists = [_load_runs(source) for _, source in entries]
    paths = [
        os.fspath(source)
        if isinstance(source, str | os.PathLike)
        else runs[0].source or chr(65 + index)
        for index, ((_, source), runs) in enumerate(zip(entries, run_lists, strict=True))
    ]
    names = [
        name or default_name
        for (name, _), default_name in zip(entries, derive_side_names(paths), strict=True)
    ]
    sides = list(map(Side, names, run_lists, strict=True))
    if split_by is None:
        return sides
    return comparison.split_runs([run for side in sides for run in side.runs], split_by)


def as_configurations(
    harnesses: Sequence[HarnessLike | Variant] | Mapping[str, HarnessLike | Variant],
    runs: Sequence[Trace],
    outcome: Scorer | None,
) -> dict[str, Configuration]:
    if isinstance(harnesses, str) or not isinstance(harnesses, Sequence | Mapping):
        raise InputError(
            f"harnesses must be a list or a dict by name, got {type(harnesses).__name__}."
        )
    entries = harnesses.values() if isinstance(harnesses, Mapping) else harnesses
    configurations = [
        entry if isinstance(entry, Variant) else make_harness_resolver(entry, outcome)
        for entry in entries
    ]
    titles = (
        configuration.title if isinstance(configuration, Variant) else configuration(runs[0]).title
        for configuration in configurations
    )
    names = deduplicate_names(list(harnesses if isinstance(harnesses, Mapping) else titles))
    return dict(zip(names, configurations, strict=True))


def make_harness_resolver(
    harness: HarnessLike, outcome: Scorer | None = None
) -> Callable[[Trace], Harness]:
    """Return a function that maps a run to its harness. A harness file is loaded only once.

    Each sample and evidence case has its own harness.
    """
    shared_harness = harness and as_harness(harness, Trace([]))

    def resolve_harness(run: Trace) -> Harness:
        run_harness = as_harness(shared_harness, run)
        return run_harness if outcome is None else replace_scorer(run_harness, outcome)

    return resolve_harness


def _load_runs(runs: Runs) -> list[Trace]:
    if isinstance(runs, str | os.PathLike):
        from car_core.importers import load

        return load(runs)
    if isinstance(runs, Trace) or not (runs and all(isinstance(run, Trace) for run in runs)):
        raise InputError(
            "Runs must be a file path or a non-empty list of Trace objects, such as car.load(path)."
        )
    return list(runs)
