"""Shares of the blame without forcing any step: each step's drop in pass probability."""

import math
from collections.abc import Callable

from car_core.attribution.decisive.finder import DecisiveStepFinder
from car_core.attribution.decisive.result import DecisiveStep
from car_core.attribution.results import Blame
from car_core.attribution.sampler import ProgressReporter, RolloutSampler
from car_core.runtime.budget import UsageTotals
from car_core.stats.proportions import Interval


async def estimate_drop_shares(
    sampler: RolloutSampler,
    reason: str,
    get_spend: Callable[[], UsageTotals],
    report: ProgressReporter[Blame],
) -> Blame:
    """`reason` is a sentence that says why there are no Shapley values."""

    def build_blame(result: DecisiveStep) -> Blame:
        is_measured = bool(result.fitted) and any(rate and rate.trials for rate in result.rescue)
        steps = range(sampler.step_count)
        return Blame(
            result.drops if is_measured else (0.0,) * len(steps),
            tuple(_get_interval(result, step) if is_measured else (-1.0, 1.0) for step in steps),
            method="drops",
            reproduced=result.status != "not_reproduced",
            rollouts=result.rollouts,
            spend=get_spend(),
            provenance=result.provenance,
            partial=result.partial,
            calls_needed=result.calls_needed,
            notes=(
                *result.notes,
                f"{reason} Each value is the step's drop in pass probability: a share in time "
                "order, given the steps before it as recorded.",
            ),
        )

    return build_blame(
        await DecisiveStepFinder(sampler).run(
            lambda get_result, *progress: report(lambda: build_blame(get_result()), *progress)
        )
    )


def _get_interval(result: DecisiveStep, step: int) -> Interval:
    if step == result.step and result.interval:
        return result.interval
    # Neighbouring rates are positively correlated, so adding their margins in quadrature is wide.
    before, after = result.fitted[step : step + 2]
    (before_low, before_high), (after_low, after_high) = result.bands[step : step + 2]
    return (
        max(before - after - math.hypot(before - before_low, after_high - after), -1.0),
        min(before - after + math.hypot(before_high - before, after - after_low), 1.0),
    )
