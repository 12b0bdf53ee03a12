"""The public `find_decisive_step` function."""

from collections.abc import Callable

from car_core.api.common import WorkspaceLike, run_job
from car_core.attribution.decisive import DecisiveStep
from car_core.defaults import DEFAULT_MAX_COST
from car_core.jobs.decisive import DecisiveStepJob
from car_core.jobs.harnesses import HarnessLike, as_harness
from car_core.runtime.budget import Budget
from car_core.trace import Trace


def find_decisive_step(
    trace: Trace,
    harness: HarnessLike = None,
    *,
    rollouts: int | None = None,
    seed: int = 0,
    max_calls: int | None = None,
    max_cost: float | None = DEFAULT_MAX_COST,
    workspace: WorkspaceLike = None,
    on_progress: Callable[[DecisiveStep], None] | None = None,
    redraw: bool = False,
) -> DecisiveStep:
    """Return the step that lowered the probability of passing the most, by at least 15 points.

    `rollouts` is a minimum per step, which measures the whole curve. With a `workspace`, the
    rollouts are shared with later calls and with `find_commitment`.
    """
    job = DecisiveStepJob(trace, as_harness(harness, trace), seed, max_calls, rollouts)
    return run_job(job, Budget(max_calls, max_cost), workspace, on_progress, redraw=redraw)
