"""The public `replay` function, which applies one intervention."""

from collections.abc import Callable

from car_core.api.common import WorkspaceLike, run_job
from car_core.defaults import DEFAULT_MAX_COST, DEFAULT_ROLLOUTS
from car_core.jobs.harnesses import HarnessLike, as_harness
from car_core.jobs.replay import ReplayJob
from car_core.rollout import Experiment, Intervention
from car_core.runtime.budget import Budget
from car_core.trace import Trace


def replay(
    trace: Trace,
    harness: HarnessLike,
    intervention: Intervention,
    *,
    rollouts: int = DEFAULT_ROLLOUTS,
    seed: int = 0,
    control: bool = False,
    max_calls: int | None = None,
    max_cost: float | None = DEFAULT_MAX_COST,
    redraw: bool = False,
    workspace: WorkspaceLike = None,
    on_progress: Callable[[Experiment], None] | None = None,
) -> Experiment:
    """Apply `intervention` to the recorded prefix and sample `rollouts` continuations.

    With `control`, the same number of rollouts is also sampled without the intervention.
    """
    job = ReplayJob(trace, as_harness(harness, trace), intervention, rollouts, seed, control)
    return run_job(job, Budget(max_calls, max_cost), workspace, on_progress, redraw=redraw)
