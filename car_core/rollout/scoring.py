"""Decide which recorded runs failed, where the log does not say."""

from collections.abc import Sequence
from contextlib import suppress

from car_core.errors import InputError
from car_core.harness import Harness, Judge
from car_core.models import as_model
from car_core.rollout.context import ReplayContext
from car_core.rollout.cost_estimate import NO_COST, CostEstimate, estimate_cost
from car_core.rollout.plan import Plan
from car_core.rollout.replayer import Replayer
from car_core.rollout.scheduler import RolloutBatch
from car_core.runtime.session import Session
from car_core.trace import Trace


async def resolve_outcomes(
    session: Session, runs: Sequence[tuple[Trace, Harness]]
) -> list[bool | None]:
    """Return whether each run passed: its recorded outcome, or else its harness's verdict.

    None stands for a run that could not be scored, or not before the session stopped.
    """
    batch, requests = RolloutBatch(session), {}
    for index, (trace, harness) in enumerate(runs):
        if trace.passed is None and trace.steps:
            with suppress(InputError):
                replayer = Replayer(trace, harness, session)
                requests[index] = batch.add_request(replayer, Plan(len(trace.steps)))
    await batch.run(lambda: None, "Scoring the runs")
    return [
        requests[index].passed if index in requests else trace.passed
        for index, (trace, _) in enumerate(runs)
    ]


def estimate_judge_cost(runs: Sequence[Trace], harness: Harness) -> CostEstimate:
    """Estimate the cost of scoring `runs`: one call each for a judge, and none otherwise."""
    runs = [run for run in runs if run.steps]
    if not (runs and isinstance(harness.outcome, Judge)):
        return NO_COST
    median_run = sorted(runs, key=lambda run: len(run.messages))[len(runs) // 2]
    context, judge_model = ReplayContext(median_run, harness), as_model(harness.outcome.model)
    return estimate_cost(
        context, len(runs), len(median_run.steps) - 1, judge_model, shares_prefix=False
    )
