"""The rollout loop that the decisive-step search and the commitment search share."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable

from car_core.attribution import costs, preconditions
from car_core.attribution.sampler import ProgressReporter, RolloutSampler
from car_core.rollout import Plan, Rollout
from car_core.stats.proportions import Rate

type StepProposer = Callable[[list[int]], int | None]
"""Takes the start steps of the pending rollouts, and returns the next step or None."""
type RolloutRecorder = Callable[[Rollout], None]


class RescueCurveFinder[T](ABC):
    """Uses `Plan(step)` rollouts from index 0 on, so all subclasses share their rollouts."""

    def __init__(self, sampler: RolloutSampler, rollouts_per_step: int) -> None:
        self._sampler, self._rollouts_per_step = sampler, rollouts_per_step
        self._reproduction_attempts = costs.get_reproduction_attempts(sampler.replayer)
        self._calls_left = costs.compute_commitment_call_limit(sampler.replayer, rollouts_per_step)
        """What remains of the default limit, which applies without `max_calls`."""
        self._plans = [Plan(step) for step in range(sampler.step_count)]
        self._baseline = Rate()
        self._rollouts: list[Rollout] = []
        self._launch_counts: Counter[int] = Counter()
        self._avoids_recorded_tools: bool | None = None
        self._is_done = self._is_cut_off = False
        self._get_spend = sampler.start_usage_tracking()
        self._on_progress: ProgressReporter[T] = sampler.session.report_progress

    @abstractmethod
    def _report_progress(self) -> None: ...

    def _get_call_limit(self) -> float:
        return self._calls_left if self._sampler.max_calls is None else math.inf

    async def _load_cached_rollouts(self, record_rollout: RolloutRecorder) -> None:
        sampler = self._sampler
        for step, plan in enumerate(self._plans):
            while sampler.is_cached(plan, self._launch_counts[step]) and not sampler.is_halted:
                record_rollout(await sampler.get_rollout(plan, self._launch_counts[step]))
                self._launch_counts[step] += 1

    async def _run_probes(
        self, propose_step: StepProposer, record_rollout: RolloutRecorder
    ) -> bool:
        """Launch rollouts until the search ends. Return False if the budget ended it.

        Results are recorded in an order fixed at launch, so short rollouts cannot bias it.
        """
        sampler, scheduler = self._sampler, self._sampler.scheduler
        try:
            while True:
                if self._avoids_recorded_tools is None and preconditions.should_check_tool_use(
                    sampler, self._rollouts
                ):
                    await self._check_tool_use()
                is_affordable = self._submit_requests(propose_step)
                if not scheduler.pending_requests:
                    return is_affordable
                record_rollout(sampler.record_result(*await scheduler.wait_for_next()))
                self._report_progress()
        finally:
            await scheduler.cancel_pending()

    async def _check_tool_use(self) -> None:
        self._avoids_recorded_tools = await preconditions.check_recorded_tools_unused(
            self._sampler, self._report_progress
        )

    def _submit_requests(self, propose_step: StepProposer) -> bool:
        """Fill the free slots. Return False if the budget does not cover the next rollout."""
        sampler = self._sampler
        while len(sampler.scheduler.pending_requests) < sampler.replayer.max_concurrency:
            if (step := self._select_next_step(propose_step)) is None:
                break
            plan, index = self._plans[step], self._launch_counts[step]
            if not sampler.can_afford(plan, index, self._get_call_limit()):
                return False
            sampler.scheduler.submit(sampler.create_request(plan, index))
            self._launch_counts[step] += 1
        return True

    def _select_next_step(self, propose_step: StepProposer) -> int | None:
        if self._avoids_recorded_tools or preconditions.is_futile(self._rollouts):
            return None
        if missing_counts := self._count_missing_rollouts():
            return max(missing_counts)  # one step at a time, so that requests hit the prefix cache
        return propose_step(self._list_pending_steps())

    def _list_pending_steps(self) -> list[int]:
        return [request.plan.start_step for request in self._sampler.scheduler.pending_requests]

    def _count_missing_rollouts(self) -> Counter[int]:
        """Return by step how many launches are missing to the minimum per step."""
        steps = range(self._sampler.step_count if self._rollouts_per_step else 0)
        return Counter(dict.fromkeys(steps, self._rollouts_per_step)) - self._launch_counts

    def _estimate_missing_calls(self) -> int:
        return sum(
            count * self._sampler.estimate_call_count(self._plans[step])
            for step, count in self._count_missing_rollouts().items()
        )

    def _track_rollout(self, rollout: Rollout) -> None:
        self._calls_left -= max(rollout.calls, 1)
        self._is_cut_off |= rollout.status == "cut_off"
