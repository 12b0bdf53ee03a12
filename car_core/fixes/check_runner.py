"""Run one check of an exported pytest file."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from car_core.comparison.configurations import Baseline, prepare_full_replay, resolve_task_harness
from car_core.errors import CarError, InputError
from car_core.fixes.export import Check, Suite
from car_core.harness import Rules
from car_core.rollout import Plan
from car_core.rollout.replayer import Replayer
from car_core.rollout.scheduler import RolloutBatch
from car_core.runtime.session import Session
from car_core.stats.proportions import Rate


class InconclusiveCheckError(CarError):
    """A check lacks its required passes, and rollouts with no outcome could have supplied them."""


@dataclass(frozen=True)
class CheckResult:
    pass_rate: Rate
    required_passes: int
    problems: tuple[str, ...]
    """The most common reasons for inconclusive rollouts."""

    def raise_if_inconclusive(self) -> None:
        rate = self.pass_rate
        if rate.hits < self.required_passes <= rate.hits + rate.unknown:
            reasons = " ".join(self.problems) or "The job reached its cost cap."
            raise InconclusiveCheckError(
                f"{rate.unknown} of {rate.trials + rate.unknown} rollouts were inconclusive, and "
                f"{rate.hits} passed where {self.required_passes} must. {reasons} "
                "Correct that, then run the test again."
            )


def iter_check_plans(
    session: Session, suite: Suite, check: Check, baseline: Baseline, with_fix: bool
) -> Iterator[tuple[Replayer, Plan]]:
    if with_fix and suite.is_code:
        raise InputError("This fix is code, so the test cannot apply it. Name the fixed harness.")
    runs = suite.traces
    for run_index in check.runs:
        run, start = runs[run_index], suite.starts[run_index]
        harness = resolve_task_harness(run, baseline, baseline)
        if with_fix and suite.variant:
            fixed_harness = suite.variant.apply(harness, run)
            replayer, plan = prepare_full_replay(run, fixed_harness, harness, session)
            yield replayer, replace(plan, start_step=start.step)
        else:
            yield Replayer(run, harness, session), start.to_plan(with_fix)


async def run_check(
    session: Session, suite: Suite, check: Check, baseline: Baseline, with_fix: bool, seed: int
) -> CheckResult:
    batch = RolloutBatch(session)
    for replayer, plan in iter_check_plans(session, suite, check, baseline, with_fix):
        if check is suite.checks[0]:
            await _check_rules_detect_failure(replayer)
        for index in range(check.repeats):
            batch.add_request(replayer, plan, index, f"regression/{seed}")
    await batch.run(lambda: None)
    return CheckResult(
        Rate.from_outcomes([request.passed for request in batch.requests]),
        check.needed,
        tuple(batch.build_provenance(batch.requests).problems),
    )


async def _check_rules_detect_failure(replayer: Replayer) -> None:
    """Raise if the harness's rules pass the recorded failure: any agent would pass the check.

    Other outcomes are skipped. A judge is noisy, and a function may read a corrected environment.
    """
    has_rules = isinstance(replayer.harness.outcome, Rules) and replayer.trace.steps
    if has_rules and (await replayer.score_recording()).passed:
        raise InputError(
            "The harness's outcome rules pass the recorded failure, so this test cannot detect it. "
            "Restore the rules that the fix was tested with, or export the test again."
        )
