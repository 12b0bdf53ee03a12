"""Run the rollouts that the decisive-step search asks for, after checking its premise."""

import math
from dataclasses import replace
from functools import partial

from car_core.attribution import costs, preconditions
from car_core.attribution.commitment import check_settings
from car_core.attribution.curve_finder import RescueCurveFinder
from car_core.attribution.decisive.model import Probe
from car_core.attribution.decisive.result import DecisiveStep
from car_core.attribution.decisive.search import DecisiveSearch
from car_core.attribution.decisive.summary import group_redraws, summarize_search
from car_core.attribution.results import DEFAULT_RESCUE_THRESHOLD
from car_core.attribution.sampler import ProgressReporter, RolloutSampler, get_action_text
from car_core.attribution.withholding import withhold_if_unfaithful
from car_core.harness import Rules
from car_core.rollout import Plan, Rollout

_MAX_PROGRESS = 0.99
"""Progress stays below 1 until the estimator returns."""


class DecisiveStepFinder(RescueCurveFinder[DecisiveStep]):
    def __init__(self, sampler: RolloutSampler, rollouts: int | None = None) -> None:
        """`rollouts` is the minimum per step. By default only a short scripted run has one."""
        check_settings(DEFAULT_RESCUE_THRESHOLD, "search", rollouts)
        super().__init__(sampler, costs.get_rollouts_per_step(sampler.replayer, "search", rollouts))
        self._plans.append(Plan(sampler.step_count))  # rescores the unchanged recording
        self._search: DecisiveSearch | None = None

    async def run(self, report: ProgressReporter[DecisiveStep] | None = None) -> DecisiveStep:
        self._on_progress = report or self._on_progress
        sampler = self._sampler
        empty_result = DecisiveStep("not_faithful", rescue=(None,) * sampler.step_count)
        if withheld := await withhold_if_unfaithful(sampler.replayer, empty_result):
            return withheld
        self._baseline = await preconditions.check_recording(sampler, self._report_progress)
        self._launch_counts[sampler.step_count] = self._baseline.trials + self._baseline.unknown
        self._search = search = self._create_search()
        record_rollout = partial(self._record_rollout, search)
        await self._load_cached_rollouts(record_rollout)
        if search.probes:
            search.finalize_posterior()
        is_affordable = await self._run_probes(search.propose_step, record_rollout)
        # The default limit ends the search for good, unlike a budget that can be raised.
        self._is_done = is_affordable or math.isinf(sampler.calls_left)
        search.finalize_posterior()
        if search.posterior.best_step is None and self._is_done and not self._avoids_recorded_tools:
            await self._check_tool_use()
        self._is_done = self._is_done and not sampler.is_halted
        return self.build_result()

    def build_result(self) -> DecisiveStep:
        sampler, search = self._sampler, self._search or self._create_search()
        result = summarize_search(search)
        notes = preconditions.build_notes(sampler, self._rollouts, self._baseline)
        if self._avoids_recorded_tools or result.status == "not_reproduced":
            step = None if self._avoids_recorded_tools else result.step
            notes.append(preconditions.describe_unreproduced(step, self._reproduction_attempts))
            result = DecisiveStep("not_reproduced", rescue=result.rescue)
        if preconditions.is_deterministic(sampler):
            notes.append(preconditions.NO_VARIATION_NOTE)
        is_partial = result.status == "unsettled" or not self._is_done
        return replace(
            result,
            redraws=() if result.step is None else group_redraws(search, sampler, result.step),
            baseline=self._baseline,
            rollouts=len(search.probes),
            spend=self._get_spend(),
            provenance=sampler.build_provenance(self._rollouts),
            partial=is_partial,
            calls_needed=self._estimate_remaining_calls(search) if is_partial else 0,
            notes=tuple(notes),
        )

    def _create_search(self) -> DecisiveSearch:
        sampler = self._sampler
        return DecisiveSearch(
            [get_action_text(step.message) for step in sampler.replayer.trace.steps],
            [sampler.estimate_call_count(plan) for plan in self._plans[:-1]],
            None if isinstance(sampler.replayer.harness.scorer, Rules) else self._baseline,
            self._reproduction_attempts,
            sampler.seed,
        )

    def _record_rollout(self, search: DecisiveSearch, rollout: Rollout) -> None:
        self._track_rollout(rollout)
        if self._is_cut_off:
            return  # only short rollouts finish before a stop, which would bias the result
        self._rollouts.append(rollout)
        actions = self._sampler.actions.get((rollout.keep, rollout.index))
        texts = actions.texts if actions else ()
        search.record_probe(Probe(rollout.keep, rollout.passed, texts, rollout.index))

    def _estimate_remaining_calls(self, search: DecisiveSearch) -> int:
        return max(self._estimate_missing_calls(), search.estimate_remaining_calls())

    def _report_progress(self) -> None:
        fraction = 0.0
        if self._rollouts_per_step:
            fraction = len(self._rollouts) / (self._rollouts_per_step * self._sampler.step_count)
        elif search := self._search:
            target = search.target_confidence
            fraction = abs(math.log(1 - min(search.posterior.confidence, target), 1 - target))
        self._on_progress(
            self.build_result, min(fraction, _MAX_PROGRESS), "Searching for the decisive step"
        )
