"""Find the step that caused a failure, in one run or many."""

from collections.abc import Callable, Iterable

from car_core.api.common import WorkspaceLike, run_job
from car_core.attribution.grouping import Causes
from car_core.attribution.results import (
    DEFAULT_RESCUE_THRESHOLD,
    Blame,
    Commitment,
    CommitmentMethod,
    Players,
    ShapleyMethod,
)
from car_core.defaults import DEFAULT_MAX_COST
from car_core.jobs.attribution import CommitmentJob, ShapleyJob
from car_core.jobs.harnesses import HarnessLike, as_harness
from car_core.jobs.shared_causes import SharedCausesJob
from car_core.runtime.budget import Budget
from car_core.trace import Trace


def find_commitment(
    trace: Trace,
    harness: HarnessLike = None,
    *,
    threshold: float = DEFAULT_RESCUE_THRESHOLD,
    method: CommitmentMethod = "search",
    rollouts: int | None = None,
    seed: int = 0,
    max_calls: int | None = None,
    max_cost: float | None = DEFAULT_MAX_COST,
    workspace: WorkspaceLike = None,
    on_progress: Callable[[Commitment], None] | None = None,
    redraw: bool = False,
) -> Commitment:
    """Return the last step at which resampling still rescues at least `threshold` of rollouts.

    `method="sweep"` is the paper's estimator: it samples `rollouts` (default 24) from every step.
    With a `workspace`, a second call reuses the rollouts of the first.
    """
    job = CommitmentJob(
        trace, as_harness(harness, trace), seed, max_calls, threshold, method, rollouts
    )
    return run_job(job, Budget(max_calls, max_cost), workspace, on_progress, redraw=redraw)


def shapley(
    trace: Trace,
    harness: HarnessLike = None,
    *,
    players: Players = "decisions",
    method: ShapleyMethod = "screening",
    precision: float | None = None,
    seed: int = 0,
    max_calls: int | None = None,
    max_cost: float | None = DEFAULT_MAX_COST,
    workspace: WorkspaceLike = None,
    on_progress: Callable[[Blame], None] | None = None,
    redraw: bool = False,
) -> Blame:
    """Estimate each step's Shapley contribution to the probability of failure.

    Sampling stops once the interval half-widths of the relevant steps reach `precision`: 0.05 by
    default, or down to 0.025 if `max_calls` allows. `method="permutations"` is the paper's
    estimator.
    """
    job = ShapleyJob(trace, as_harness(harness, trace), seed, max_calls, players, method, precision)
    return run_job(job, Budget(max_calls, max_cost), workspace, on_progress, redraw=redraw)


def attribute_runs(
    traces: Iterable[Trace],
    harness: HarnessLike = None,
    *,
    threshold: float = DEFAULT_RESCUE_THRESHOLD,
    seed: int = 0,
    max_calls: int | None = None,
    max_cost: float | None = DEFAULT_MAX_COST,
    workspace: WorkspaceLike = None,
    on_progress: Callable[[Causes], None] | None = None,
    redraw: bool = False,
) -> Causes:
    """Find and group the decisive steps of the failed `traces`, under one budget.

    A run with no recorded outcome is scored by the harness first.
    """
    job = SharedCausesJob.from_runs(traces, harness, threshold, seed)
    return run_job(job, Budget(max_calls, max_cost), workspace, on_progress, redraw=redraw)
