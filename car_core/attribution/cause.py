"""Find the decisive step, the point of commitment and Shapley values from one pool of rollouts."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from car_core.attribution.commitment import SIMULATED_SOURCES, CommitmentFinder, check_settings
from car_core.attribution.decisive import DecisiveStep
from car_core.attribution.decisive.finder import DecisiveStepFinder
from car_core.attribution.results import (
    DEFAULT_RESCUE_THRESHOLD,
    Blame,
    Commitment,
    CommitmentMethod,
    Players,
    ShapleyMethod,
    sum_spend,
)
from car_core.attribution.sampler import ProgressReporter, RolloutSampler
from car_core.attribution.shapley import StepShapleyEstimator
from car_core.attribution.verdict import Cause
from car_core.rollout.replayer import Replayer

_VERDICT_PROGRESS_SHARE = 0.4
"""The part of the progress bar for the verdict. The Shapley values have the remainder."""


async def find_cause(
    replayer: Replayer,
    *,
    threshold: float = DEFAULT_RESCUE_THRESHOLD,
    players: Players = "decisions",
    commitment_method: CommitmentMethod | None = None,
    shapley_method: ShapleyMethod | None = "screening",
    rollouts: int | None = None,
    precision: float | None = None,
    max_calls: int | None = None,
    seed: int = 0,
    on_verdict: Callable[[Cause], None] | None = None,
) -> Cause:
    """Find the verdict, pass it to `on_verdict`, and then estimate the Shapley values.

    These are skipped if no step is to blame, `shapley_method` is None or the harness sets `turns`.
    """
    sampler = RolloutSampler(replayer, seed, max_calls)
    get_spend = sampler.start_usage_tracking()
    finder = VerdictFinder(sampler, threshold, commitment_method, rollouts, on_verdict)
    estimator = StepShapleyEstimator(sampler, players, shapley_method or "screening", precision)
    report = replayer.session.report_progress

    def report_verdict(get_cause: Callable[[], Cause], fraction: float, note: str) -> None:
        def get_snapshot() -> Cause | None:
            # Before the first rollout, the run may yet be rejected because its rule passes it.
            return snapshot if (snapshot := get_cause()).verdict.rollouts else None

        report(get_snapshot, _VERDICT_PROGRESS_SHARE * fraction, note)

    def report_blame(get_blame: Callable[[], Blame], fraction: float, note: str) -> None:
        report(
            lambda: replace(cause, blame=get_blame(), spend=get_spend()),
            _VERDICT_PROGRESS_SHARE + (1 - _VERDICT_PROGRESS_SHARE) * fraction,
            note,
        )

    cause = await finder.run(report_verdict)
    if shapley_method is None or replayer.harness.turns or not _needs_blame(cause, sampler):
        return cause
    is_answer_to_blame = isinstance(cause.verdict, Commitment)
    decisions = [] if cause.step is None or is_answer_to_blame else [cause.step]
    blame = await estimator.run(report_blame, decisions)
    if not sampler.is_halted:
        # Some coalitions only resample from a step, so they refine the rescue curve at no cost.
        refined = await finder.run(lambda *_: None)
        if not sampler.is_halted:
            cause = refined
    return replace(cause, blame=blame, spend=get_spend())


def _needs_blame(cause: Cause, sampler: RolloutSampler) -> bool:
    """An unsettled verdict has the first claim on a limited budget."""
    if cause.step is not None or cause.status == "gradual":
        return True
    has_budget = math.isinf(sampler.calls_left) and not sampler.is_halted
    return has_budget and cause.verdict.step is not None and not cause.blocking_problem


class VerdictFinder:
    """Finds the decisive step, and derives the point of commitment from the same rollouts."""

    def __init__(
        self,
        sampler: RolloutSampler,
        threshold: float = DEFAULT_RESCUE_THRESHOLD,
        commitment_method: CommitmentMethod | None = None,
        rollouts: int | None = None,
        on_verdict: Callable[[Cause], None] | None = None,
    ) -> None:
        """With a `commitment_method`, the commitment is refined with rollouts of its own."""
        check_settings(threshold, commitment_method or "search", rollouts)
        self._sampler, self._threshold, self._rollouts = sampler, threshold, rollouts
        self._commitment_method, self._on_verdict = commitment_method, on_verdict
        self._previous: Cause | None = None

    async def run(self, report: ProgressReporter[Cause]) -> Cause:
        """A later call resumes the search, and its `spend` includes that of the earlier calls."""
        get_spend = self._sampler.start_usage_tracking()
        previous = self._previous or Cause()

        def build_cause(decisive: DecisiveStep, commitment: Commitment | None = None) -> Cause:
            if previous.decisive and previous.commitment:
                decisive = _merge_results(previous.decisive, decisive)
                commitment = commitment and _merge_results(previous.commitment, commitment)
            spend = sum_spend(previous.spend, get_spend())
            return Cause(decisive, commitment, None, spend, self._commitment_method is not None)

        def report_decisive(get: Callable[[], DecisiveStep], fraction: float, note: str) -> None:
            report(lambda: build_cause(get()), fraction, note)

        def report_commitment(get: Callable[[], Commitment], _: float, note: str) -> None:
            report(lambda: build_cause(decisive, get()), 1.0, note)

        decisive = await DecisiveStepFinder(self._sampler, self._rollouts).run(report_decisive)
        if Cause(decisive).blocking_problem:
            decisive = replace(decisive, calls_needed=0)
        if self._on_verdict and not decisive.partial:
            self._on_verdict(build_cause(decisive))
        finder = CommitmentFinder(
            self._sampler, self._threshold, self._commitment_method or "search", self._rollouts
        )
        if self._commitment_method or self._needs_answer_check(decisive):
            commitment = await finder.run(report_commitment)
        else:
            commitment = await self._run_without_new_calls(partial(finder.run, lambda *_: None))
        self._previous = build_cause(decisive, commitment)
        return self._previous

    def _needs_answer_check(self, decisive: DecisiveStep) -> bool:
        """The commitment search tests whether a simulator's answer, not the action, is to blame."""
        return (
            decisive.step is not None
            and decisive.recoverable_until is None
            and not SIMULATED_SOURCES.isdisjoint(decisive.provenance.resting_on)
            and self._sampler.replayer.can_resample_observation(decisive.step)
        )

    async def _run_without_new_calls(self, run: Callable[[], Awaitable[Commitment]]) -> Commitment:
        sampler = self._sampler
        remaining_calls = None if sampler.max_calls is None else max(int(sampler.calls_left), 0)
        sampler.reset_budget(0)
        try:
            return await run()
        finally:
            sampler.reset_budget(remaining_calls)


def _merge_results[T: (DecisiveStep, Commitment)](earlier: T, later: T) -> T:
    """Return `later` with the spend of both, or `earlier` if it had settled on the same step."""
    is_regression = later.partial and not earlier.partial and later.step == earlier.step
    return replace(earlier if is_regression else later, spend=sum_spend(earlier.spend, later.spend))
