"""Find the point of commitment: the last step at which resampling still rescues the run."""

import math
from collections import Counter
from dataclasses import replace

from car_core.attribution import preconditions
from car_core.attribution.costs import SWEEP_ROLLOUTS, get_rollouts_per_step
from car_core.attribution.curve import Probe
from car_core.attribution.curve_finder import RescueCurveFinder
from car_core.attribution.results import (
    DEFAULT_RESCUE_THRESHOLD,
    Commitment,
    CommitmentMethod,
    Status,
)
from car_core.attribution.sampler import ProgressReporter, RolloutSampler
from car_core.attribution.search import CommitmentSearch
from car_core.attribution.withholding import withhold_if_unfaithful
from car_core.errors import InputError
from car_core.rollout import Plan, Rollout, compute_action_matches, compute_outcome_rate
from car_core.rollout.plan import DIFFERENT, IDENTICAL
from car_core.rollout.replayer import Replayer
from car_core.stats.proportions import CONFIDENCE_LEVEL, Rate

ANSWER_ROLLOUTS = 24
SIMULATED_SOURCES = {"simulated tool", "simulated user"}

_MIN_ANSWER_CHECK_CONFIDENCE = 0.5
"""Rollouts are spent on a simulator's answer only if the step is more likely right than wrong."""
_PROGRESS_EXTRA_ROLLOUTS = 10
"""Allows in the progress fraction for the rollouts that follow a sweep."""
_PROGRESS_FINAL_UNCERTAINTY = 0.02
"""Search progress is logarithmic in 1 - confidence, and complete at this value."""
_MAX_PROGRESS = 0.99
"""Progress stays below 1 until the estimator returns."""
_SLOPE_CONFIDENCE_FACTOR = 0.93
"""On a slope, neighbouring rates are closer than the model's grid, so the posterior of one step is
overconfident. This recalibration is fitted to `benchmarks/attribution.py slopes --seed 2`."""
_OUTAGE_THRESHOLD_MULTIPLIER = 1.5
"""Inconclusive rollouts could hide a rescue once their share is this multiple of the threshold."""
_MIN_ANSWER_RESCUE_RATIO = 0.6
"""The answer is blamed if resampling it alone gives this fraction of the step's rescue rate."""


async def find_commitment(
    replayer: Replayer,
    *,
    threshold: float = DEFAULT_RESCUE_THRESHOLD,
    method: CommitmentMethod = "search",
    rollouts: int | None = None,
    max_calls: int | None = None,
    seed: int = 0,
) -> Commitment:
    """Find the last step at which resampling rescues at least `threshold` of rollouts.

    `rollouts` is the minimum per step, by default 24 in a sweep. `max_calls` counts only new calls,
    so a second job on the same workspace resumes the first.
    """
    sampler = RolloutSampler(replayer, seed, max_calls)
    return await CommitmentFinder(sampler, threshold, method, rollouts).run()


def check_settings(threshold: float, method: str, rollouts: int | None) -> None:
    if not 0.01 <= threshold <= 0.9:
        raise InputError(f"The rescue threshold must be between 0.01 and 0.9, got {threshold}.")
    if method not in ("search", "sweep"):
        raise InputError(f'`method` must be "search" or "sweep", got {method!r}.')
    min_rollouts = 1 if method == "sweep" else 0
    if rollouts is not None and rollouts < min_rollouts:
        raise InputError(
            f"`rollouts` must be at least {min_rollouts}, got {rollouts}. Try {SWEEP_ROLLOUTS}."
        )


class CommitmentFinder(RescueCurveFinder[Commitment]):
    def __init__(
        self,
        sampler: RolloutSampler,
        threshold: float = DEFAULT_RESCUE_THRESHOLD,
        method: CommitmentMethod = "search",
        rollouts: int | None = None,
    ) -> None:
        check_settings(threshold, method, rollouts)
        super().__init__(sampler, get_rollouts_per_step(sampler.replayer, method, rollouts))
        self._threshold, self._method = threshold, method
        self._search = CommitmentSearch(sampler.step_count, threshold, 0.0, sampler.seed)
        self._answer_rollouts: list[Rollout] = []

    async def run(self, report: ProgressReporter[Commitment] | None = None) -> Commitment:
        self._on_progress = report or self._on_progress
        sampler = self._sampler
        step_count = sampler.step_count
        empty_result = Commitment(
            "not_faithful", None, (None,), 0.0, (0.0,) * step_count, (None,) * step_count
        )
        if withheld := await withhold_if_unfaithful(sampler.replayer, empty_result):
            return withheld
        self._baseline = await preconditions.check_recording(sampler, self._report_progress)
        self._search = CommitmentSearch(
            sampler.step_count,
            self._threshold,
            self._false_pass_rate,
            sampler.seed,
            self._reproduction_attempts,
        )
        if self._method == "search":
            await self._load_cached_rollouts(self._record_rollout)
        is_affordable = await self._run_probes(self._propose_step, self._record_rollout)
        has_verdict = self._search.is_settled and math.isinf(sampler.calls_left)
        self._is_done = has_verdict or is_affordable
        if (
            self._search.is_settled
            and self._search.posterior.best_step is None
            and not self._avoids_recorded_tools
        ):
            await self._check_tool_use()
        await self._check_answer()
        self._is_done = self._is_done and not sampler.is_halted
        return self.build_result()

    @property
    def _false_pass_rate(self) -> float:
        """The scorer's pass rate on the unchanged recording, plus half a standard error."""
        rate = self._baseline.value or 0.0
        return rate + math.sqrt(rate * (1 - rate) / max(self._baseline.trials, 1)) / 2

    def _propose_step(self, pending: list[int]) -> int | None:
        if self._method == "search":
            return self._search.propose_step(pending)
        return (
            None
            if pending or not self._is_answer_unreproduced()
            else self._search.propose_confirmation_step(pending)
        )

    def _is_answer_unreproduced(self) -> bool:
        step = self._search.posterior.best_step
        return step is not None and not self._search.is_reproduced(step)

    def _get_call_limit(self) -> float:
        """The default limit does not apply until every step has its minimum of rollouts."""
        return math.inf if self._count_missing_rollouts() else super()._get_call_limit()

    def _record_rollout(self, rollout: Rollout) -> None:
        self._track_rollout(rollout)
        self._rollouts.append(rollout)
        if self._is_cut_off:
            return  # only short rollouts finish before a stop, which would bias the result
        steps = self._sampler.replayer.trace.steps[rollout.keep :]
        matches = [
            match != DIFFERENT if step.calls or match in (DIFFERENT, IDENTICAL) else None
            for step, match in zip(steps, rollout.matches, strict=False)
        ]
        self._search.record_probe(
            Probe(rollout.keep, rollout.passed, rollout.repeats_until, matches)
        )

    async def _check_answer(self) -> None:
        """If rescues used a simulator, force the action and resample only the simulator's answer,
        to test whether the answer causes the rescue.
        """
        step = self._search.posterior.best_step
        if (
            step is None
            or self._avoids_recorded_tools
            or self._search.posterior.confidence < _MIN_ANSWER_CHECK_CONFIDENCE
        ):
            return
        rescued_rollouts = [
            rollout for rollout in self._rollouts if rollout.passed and rollout.keep <= step
        ]
        is_simulated = any(
            SIMULATED_SOURCES & rollout.sources.keys() for rollout in rescued_rollouts
        )
        if not (is_simulated and self._sampler.replayer.can_resample_observation(step)):
            return
        plan = Plan(step, frozenset({step}), resample_observation=True)
        for count in (ANSWER_ROLLOUTS // 2, ANSWER_ROLLOUTS):
            requests = ((plan, index) for index in range(count))
            self._answer_rollouts = await self._sampler.collect_rollouts(
                requests, self._report_progress
            )
            self._is_done &= len(self._answer_rollouts) == count
            if not any(rollout.passed for rollout in self._answer_rollouts):
                return

    def _report_progress(self) -> None:
        if self._rollouts_per_step:
            fraction = len(self._rollouts) / (
                self._rollouts_per_step * self._sampler.step_count + _PROGRESS_EXTRA_ROLLOUTS
            )
        else:
            fraction = math.log(
                max(1 - self._search.posterior.confidence, _PROGRESS_FINAL_UNCERTAINTY),
                _PROGRESS_FINAL_UNCERTAINTY,
            )
        self._on_progress(
            self.build_result, min(fraction, _MAX_PROGRESS), "Searching for the point of commitment"
        )

    def build_result(self) -> Commitment:
        search, curve, sampler = self._search, self._search.posterior, self._sampler
        step, candidates = curve.best_step, curve.get_candidates(CONFIDENCE_LEVEL)
        is_fixed_sample = self._method == "sweep" and self._is_done
        later_rollouts = [
            rollout for rollout in self._rollouts if step is None or rollout.keep > step
        ]
        later_rescue_rate = compute_outcome_rate(
            later_rollouts, True, sequential=not is_fixed_sample
        )
        rescue = self._compute_rescue_rates(is_fixed_sample)
        if not any(rollout.outcome for rollout in self._rollouts):
            step = None
        inconclusive_steps = [
            rollout.keep for rollout in later_rollouts if rollout.status == "inconclusive"
        ]
        if outages_hide := len(inconclusive_steps) > max(
            1, _OUTAGE_THRESHOLD_MULTIPLIER * self._threshold * len(later_rollouts)
        ):
            # If the inconclusive rollouts had passed, a later step would be the answer.
            candidates = tuple(
                dict.fromkeys([*candidates, *sorted(inconclusive_steps, reverse=True)])
            )
        status = self._compute_status(candidates)
        is_unfinished = status == "unsettled" or not self._is_done
        is_deterministic = preconditions.is_deterministic(sampler)
        step_range = None if outages_hide else curve.get_slope_range(CONFIDENCE_LEVEL)
        commitment = Commitment(
            status,
            step,
            candidates,
            curve.confidence * (_SLOPE_CONFIDENCE_FACTOR if step_range else 1),
            tuple(curve.probabilities[1:].tolist()),
            rescue,
            later_rescue_rate,
            search.mostly_lost_at if status == "committed" else None,
            self._baseline,
            never_varies=is_deterministic,
            action_match=tuple(
                compute_action_matches(sampler.replayer.trace, sampler.resampled_rollouts)
            ),
            fitted=tuple(curve.mean_rates[:-1].round(4).tolist()),
            threshold=self._threshold,
            method=self._method,
            rollouts=sum(rollout.status != "cut_off" for rollout in self._rollouts),
            spend=self._get_spend(),
            provenance=sampler.build_provenance([*self._rollouts, *self._answer_rollouts]),
            partial=is_unfinished and not is_fixed_sample,
            calls_needed=self._estimate_remaining_calls() if is_unfinished else 0,
            notes=(
                *self._build_notes(status),
                *([preconditions.NO_VARIATION_NOTE] if is_deterministic else []),
            ),
            outages_hide=outages_hide,
            step_range=step_range,
        )
        if status == "not_reproduced":
            zero_probabilities = (0.0,) * sampler.step_count
            return replace(
                commitment,
                step=None,
                candidates=(None,),
                confidence=0.0,
                chances=zero_probabilities,
                step_range=None,
            )
        if self._answer_rollouts and step is not None:
            answer = compute_outcome_rate(self._answer_rollouts, True, sequential=True)
            step_rescue_rate = max(
                float(curve.mean_rates[step]) - self._false_pass_rate, self._threshold
            )
            is_answer_to_blame = (
                answer.hits > 1
                and (answer.value or 0) - self._false_pass_rate
                >= _MIN_ANSWER_RESCUE_RATIO * step_rescue_rate
            )
            return replace(commitment, answer_rescue=answer, answer_to_blame=is_answer_to_blame)
        return commitment

    def _compute_status(self, candidates: tuple[int | None, ...]) -> Status:
        step = self._search.posterior.best_step
        if self._avoids_recorded_tools:
            return "not_reproduced"
        if len(candidates) > 1:
            return "unsettled"
        if step is None:
            return "systematic"
        if not self._is_answer_unreproduced():
            return "committed"
        has_enough_attempts = self._search.count_rollouts_at(step) >= self._reproduction_attempts
        return "not_reproduced" if has_enough_attempts else "unsettled"

    def _compute_rescue_rates(self, is_fixed_sample: bool) -> tuple[Rate | None, ...]:
        """Return each step's rescue rate.

        Except in a sweep, a rollout also counts for later steps while it repeats the recording
        verbatim.
        """
        verdicts: list[Counter[bool | None]] = [Counter() for _ in self._plans]
        for rollout in self._rollouts:
            last_step = rollout.keep if self._method == "sweep" else rollout.repeats_until
            for counts in verdicts[rollout.keep : last_step + 1]:
                counts[rollout.passed] += 1
        for step in self._list_pending_steps():
            verdicts[step][None] += 1
        return tuple(
            Rate(
                verdict_counts[True],
                verdict_counts[True] + verdict_counts[False],
                verdict_counts[None],
                not is_fixed_sample,
            )
            if verdict_counts
            else None
            for verdict_counts in verdicts
        )

    def _estimate_remaining_calls(self) -> int:
        sampler = self._sampler
        sweep_calls = self._estimate_missing_calls()
        calls_per_step = sampler.estimate_call_count(self._plans[0]) / sampler.step_count
        return max(sweep_calls, math.ceil(self._search.estimate_remaining_calls() * calls_per_step))

    def _build_notes(self, status: Status) -> list[str]:
        notes = preconditions.build_notes(self._sampler, self._rollouts, self._baseline)
        if status == "not_reproduced":
            step = None if self._avoids_recorded_tools else self._search.posterior.best_step
            attempt_count = (
                self._reproduction_attempts
                if step is None
                else self._search.count_rollouts_at(step)
            )
            notes.append(preconditions.describe_unreproduced(step, attempt_count))
        return notes
