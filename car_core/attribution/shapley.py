"""Shapley values of a run's steps: force a coalition as recorded and resample the rest."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace

from car_core.attribution import preconditions
from car_core.attribution.costs import compute_shapley_call_limit, estimate_shapley_calls
from car_core.attribution.drop_shares import estimate_drop_shares
from car_core.attribution.games import DEFAULT_PRECISION, ShapleyEstimate, shapley_values
from car_core.attribution.mechanical import StepRoles, select_players
from car_core.attribution.results import MIN_BLAME_VALUE, Blame, Players, ShapleyMethod
from car_core.attribution.sampler import ProgressReporter, RolloutSampler
from car_core.attribution.step_game import StepGame
from car_core.attribution.step_survey import StepSurvey
from car_core.attribution.withholding import withhold_if_unfaithful
from car_core.errors import InputError
from car_core.rollout.replayer import Replayer

ACCEPTABLE_MARGIN = 0.1
"""A result whose budget ran out still counts as complete at this interval half-width."""

_MAX_BUDGET_RATIO = 4
"""A budget this many times the default halves the target interval. More does not narrow it."""
_SHAPLEY_RESERVE_SHARE = 0.25
"""The share of the remaining calls that classifying mechanical steps must leave for the game."""
_MAX_PROGRESS = 0.99
"""Progress stays below 1 until the estimator returns."""
_CLASSIFICATION_CALLS_PER_STEP = 30
"""Showing that a step is mechanical takes at least 29 single-call rollouts."""
_UNALIGNABLE_REASON = "Redraws rarely repeat the recorded calls, so steps cannot be aligned."
_DETOUR_REASON = "Redraws pass through turns that the recording lacks, which no step can force."


async def estimate_blame(
    replayer: Replayer,
    *,
    players: Players = "decisions",
    method: ShapleyMethod = "screening",
    precision: float | None = None,
    max_calls: int | None = None,
    seed: int = 0,
) -> Blame:
    """Estimate how much each step adds to the probability of failure.

    Sampling stops when the suspects' intervals have half-width `precision`: by default 0.05, or
    down to 0.025 with a large `max_calls`. `max_calls` counts only new calls, so a second job on
    the same workspace resumes the first.
    """
    if replayer.harness.turns:
        raise InputError("Shapley values need whole rollouts. Remove `turns` from the harness.")
    estimator = StepShapleyEstimator(
        RolloutSampler(replayer, seed, max_calls), players, method, precision
    )
    return await estimator.run(replayer.session.report_progress)


class StepShapleyEstimator:
    def __init__(
        self,
        sampler: RolloutSampler,
        players: Players = "decisions",
        method: ShapleyMethod = "screening",
        precision: float | None = None,
    ) -> None:
        if players not in ("decisions", "all"):
            raise InputError(f'`players` must be "decisions" or "all", not {players!r}.')
        if method not in ("screening", "permutations"):
            raise InputError(f'`method` must be "screening" or "permutations", got {method!r}.')
        if precision is not None and not 0.005 <= precision <= 1:
            raise InputError(f"`precision` must be between 0.005 and 1, got {precision}.")
        self._sampler, self._players, self._method = sampler, players, method
        self._call_limit = compute_shapley_call_limit(sampler.replayer)
        budget_ratio = min(max((sampler.max_calls or 0) / self._call_limit, 1), _MAX_BUDGET_RATIO)
        self._precision = precision or DEFAULT_PRECISION / math.sqrt(budget_ratio)
        self._acceptable_margin = precision or ACCEPTABLE_MARGIN
        self._roles = StepRoles(sampler.step_count, tuple(range(sampler.step_count)))
        self._game = StepGame(sampler, self._roles)
        self._is_classified = self._is_reproduced = True
        self._get_spend = sampler.start_usage_tracking()

    async def run(self, report: ProgressReporter[Blame], decisions: Collection[int] = ()) -> Blame:
        """Estimate the values. `decisions` are steps already known to affect the outcome."""
        sampler = self._sampler
        self._get_spend = sampler.start_usage_tracking()
        if withheld := await withhold_if_unfaithful(sampler.replayer, Blame((), ())):
            return withheld

        def report_classification() -> None:
            report(lambda: self._build_result(None), 0.0, "Looking for mechanical steps")

        def report_estimate(estimate: Callable[[], ShapleyEstimate], fraction: float) -> None:
            report(lambda: self._build_result(estimate(), True), fraction, "Sharing out the blame")

        baseline = await preconditions.check_recording(sampler, report_classification)
        if self._players == "decisions":
            calls_left = sampler.calls_left
            reserved_calls = 0 if math.isinf(calls_left) else calls_left * _SHAPLEY_RESERVE_SHARE
            survey = StepSurvey(sampler, report_classification, reserved_calls)
            if not await survey.run_pilot():
                return await estimate_drop_shares(
                    sampler, _UNALIGNABLE_REASON, self._get_spend, report
                )
            self._roles = await select_players(survey, baseline, decisions)
            self._game = StepGame(sampler, self._roles, survey.pilot_rollouts)
            self._is_classified = survey.is_complete
        is_limited = sampler.max_calls is None and self._method == "screening"
        estimate = await shapley_values(
            self._game.build_game(decisions),
            method=self._method,
            budget=self._call_limit if is_limited else math.inf,
            precision=self._precision,
            seed=sampler.seed,
            watch=report_estimate,
        )
        blame = self._build_result(estimate)
        if blame.blamed:
            self._is_reproduced = await preconditions.check_failure_reproduced(
                sampler, blame.blamed[0], lambda: report_estimate(lambda: estimate, _MAX_PROGRESS)
            )
        elif self._roles.detours_may_rescue and not sampler.is_halted:
            shares = await estimate_drop_shares(sampler, _DETOUR_REASON, self._get_spend, report)
            if shares.blamed:
                return shares
        return self._build_result(estimate)

    def _build_result(self, estimate: ShapleyEstimate | None, is_running: bool = False) -> Blame:
        sampler, roles, rollouts = self._sampler, self._roles, self._game.rollouts
        values, intervals = [0.0] * sampler.step_count, [(0.0, 0.0)] * sampler.step_count
        mechanical_steps = set(range(sampler.step_count)) - set(roles.players) - roles.detours
        screened_out_steps = []
        calls_needed = self._estimate_remaining_calls(estimate, is_running)
        for player, step in enumerate(roles.players):
            value = estimate.values[player] if estimate else 0.0
            low, high = estimate.intervals[player] if estimate else (-1.0, 1.0)
            has_no_effect = low <= 0 <= high and abs(value) < MIN_BLAME_VALUE
            if step in roles.wording_steps and has_no_effect and not calls_needed:
                mechanical_steps.add(step)
                continue
            values[step], intervals[step] = value, (low, high)
            if estimate and player in estimate.screened_out:
                screened_out_steps.append(step)
        blame = Blame(
            tuple(values),
            tuple(intervals),
            self._players,
            estimate.method if estimate else self._method,
            tuple(sorted(mechanical_steps)),
            tuple(screened_out_steps),
            self._game.misfit_share,
            self._game.unreached_share,
            self._is_reproduced,
            tuple(sorted(roles.detours)),
            rollouts=len(rollouts),
            spend=self._get_spend(),
            provenance=sampler.build_provenance(rollouts or sampler.resampled_rollouts),
            partial=is_running or calls_needed > 0,
            calls_needed=calls_needed,
        )
        return replace(
            blame, notes=(*preconditions.build_outage_notes(rollouts), *self._build_notes(blame))
        )

    def _estimate_remaining_calls(self, estimate: ShapleyEstimate | None, is_running: bool) -> int:
        sampler = self._sampler
        if estimate is None:
            return estimate_shapley_calls(sampler.replayer, self._method)
        is_acceptable = estimate.margin <= self._acceptable_margin
        is_final = is_acceptable and not (is_running or sampler.is_halted)
        return (0 if is_final else estimate.cost_needed) + (
            0 if self._is_classified else _CLASSIFICATION_CALLS_PER_STEP * sampler.step_count
        )

    def _build_notes(self, blame: Blame) -> list[str]:
        notes = (
            [preconditions.NO_VARIATION_NOTE]
            if preconditions.is_deterministic(self._sampler)
            else []
        )
        if blame.is_doubtful:
            problem_shares = {
                "no longer fitted the conversation": blame.misfit_share,
                "was never reached": blame.unreached_share,
            }
            description = " and ".join(
                f"{problem} in {share:.0%}" for problem, share in problem_shares.items() if share
            )
            notes.append(f"A forced step {description} of rollouts. Go by the decisive step first.")
        if not self._is_classified:
            notes.append("The budget ran out before every mechanical step was found.")
        return notes
