"""Context ablation for `why_here`: Shapley values of the parts of a step's context."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from car_core.ablation.parts import remove_parts, split_context
from car_core.ablation.results import (
    CHECK_ROLLOUTS,
    MAX_CHECKED_PARTS,
    Driver,
    Drivers,
    Measure,
    is_significant_reduction,
)
from car_core.errors import InputError
from car_core.models import Model
from car_core.rollout import CostEstimate, Plan, Rollout, get_step_context
from car_core.rollout.plan import DIFFERENT
from car_core.rollout.replayer import Replayer, Seed
from car_core.rollout.scheduler import (
    RolloutBatch,
    RolloutRequest,
    RolloutScheduler,
    estimate_total_cost,
)
from car_core.stats.proportions import Rate

if TYPE_CHECKING:
    from car_core.attribution.games import Coalition, CoalitionSample, ShapleyEstimate


_MIN_UPPER_BOUND_TO_CHECK = 0.1
"""A part is removed alone only if its Shapley interval allows an effect this large."""
_CHECK_BATCH_SIZE = 4
"""Removal checks run in small batches, so they can stop once significance is impossible."""
_MAX_QUEUED_ROLLOUTS = 64
"""Rollouts queued for a served model, so that the queue can order them by common prefix."""
_PARTS_PER_COST_UNIT = 6
"""The empty coalition costs one unit per this many parts, which lengthens screening."""

_BASE_ROLLOUTS = 120
"""The fixed part of the default budget, which even a short context needs."""
_ROLLOUTS_PER_PART = 15
"""The default budget grows linearly, because every part must be screened."""
_MAX_PROGRESS = 0.99
"""Progress stays below 1 until the estimator returns."""
_RESERVE_DIVISOR = 5
"""At most a fifth of `max_calls` is reserved for removing the top part alone."""


def compute_default_rollouts(part_count: int) -> int:
    return _BASE_ROLLOUTS + _ROLLOUTS_PER_PART * part_count


def estimate_drivers_cost(
    replayer: Replayer,
    step: int,
    measure: Measure = "failure",
    rollouts: int | None = None,
    by_sentence: bool = False,
) -> CostEstimate:
    part_count = len(split_context(replayer.trace, step, by_sentence))
    rollouts = rollouts or compute_default_rollouts(part_count)
    rollouts += 2 * CHECK_ROLLOUTS
    if measure == "action":
        return replayer.estimate_cost(rollouts, step, shares_prefix=False)
    return estimate_total_cost([(replayer, step, rollouts)])


async def find_drivers(
    replayer: Replayer,
    step: int,
    measure: Measure = "failure",
    rollouts: int | None = None,
    seed: int = 0,
    by_sentence: bool = False,
) -> Drivers:
    """Estimate the Shapley value of each part of the context of `step`.

    A coalition's value is the probability of failure when the step sees only those parts. A part is
    therefore blamed if its removal rescues the run, and not because the task needs it. With
    `measure="action"` the value is the probability of the recorded calls, which takes one call per
    sample. `rollouts` limits the number of samples.
    """
    return await _AblationEstimator(replayer, step, measure, seed, by_sentence).run(rollouts)


class _AblationEstimator:
    def __init__(
        self, replayer: Replayer, step: int, measure: Measure, seed: int, by_sentence: bool
    ) -> None:
        if measure not in ("failure", "action"):
            raise InputError(f'`measure` must be "failure" or "action", not {measure!r}.')
        if not replayer.trace.get_step(step).calls and measure == "action":
            raise InputError(f'Step {step} calls no tool. Measure "failure" instead.')
        self._replayer, self._step, self._measure, self._seed = replayer, step, measure, seed
        self._by_sentence = by_sentence
        self._parts = split_context(replayer.trace, step, by_sentence)
        if not self._parts:
            raise InputError(f"Step {step} saw no text that could be removed. Pick a later step.")
        self._session = replayer.session
        self._calls_per_rollout = (
            1 if measure == "action" else max(1, replayer.estimate_calls_per_rollout(step))
        )
        self._all_parts = frozenset(range(len(self._parts)))
        self._rollouts: list[Rollout] = []
        self._baseline_requests: list[RolloutRequest] = []
        self._top_part: int | None = None
        self._without_top = Rate()
        self._is_over_budget = False
        self._scheduler = RolloutScheduler(self._session)
        self._queue = _PrefixCacheQueue(lambda: replayer.max_concurrency)

    async def run(self, rollouts: int | None) -> Drivers:
        from car_core.attribution.games import Game, shapley_values

        replayer, session = self._replayer, self._session
        if rollouts is not None and rollouts < 1:
            raise InputError(f"`rollouts` must be at least 1, got {rollouts}.")
        if self._measure == "failure" and (await replayer.score_recording()).passed:
            raise InputError("The outcome rule passes this run, so no decision in it is bad.")
        baseline_plan = self._build_plan(self._all_parts)
        await self._run_check_batch(
            self._baseline_requests, baseline_plan, CHECK_ROLLOUTS, None, "Redrawing the step"
        )
        if not self._build_result(None).reproduced or session.stop_reason:
            return self._build_result(None)

        def report_progress(estimate: Callable[[], ShapleyEstimate], fraction: float) -> None:
            completed_fraction = len(self._rollouts) / (rollout_budget + 2 * CHECK_ROLLOUTS)
            session.report_progress(
                lambda: self._build_result(estimate(), True),
                min(completed_fraction, _MAX_PROGRESS),
                "Removing parts",
            )

        def can_afford(coalition: Coalition, index: int, pending_count: float) -> bool:
            calls_left = session.calls_left
            reserved_calls = min(
                CHECK_ROLLOUTS * self._calls_per_rollout,
                (session.budget.max_calls or 0) // _RESERVE_DIVISOR,
            )
            self._is_over_budget = (
                calls_left is not None
                and (pending_count + 1) * self._calls_per_rollout + reserved_calls > calls_left
            )
            return not (self._is_over_budget or session.stop_reason)

        rollout_budget = rollouts or compute_default_rollouts(len(self._parts))
        is_served_model = isinstance(replayer.context.policy, Model)
        game = Game(
            len(self._parts),
            self._sample_coalition,
            # Screening effort is measured in the empty coalition's cost, and more parts need more.
            lambda coalition: 1 if coalition else max(1, len(self._parts) / _PARTS_PER_COST_UNIT),
            lambda: _MAX_QUEUED_ROLLOUTS if is_served_model else replayer.max_concurrency,
            can_afford=can_afford,
        )
        estimate = await shapley_values(
            game, budget=rollout_budget, seed=self._seed, watch=report_progress
        )
        await self._check_suspects(estimate)
        return self._build_result(estimate, self._is_over_budget)

    async def _check_suspects(self, estimate: ShapleyEstimate) -> None:
        """Remove the top-ranked parts one at a time, until a removal helps significantly.

        A weak model fails in most heavily ablated contexts, which dilutes the driver's Shapley
        value. Removing that part alone still shows its full effect.
        """
        order = sorted(self._all_parts, key=lambda player: -estimate.values[player])
        is_clear = self._build_result(estimate).ranked[0].is_clear
        suspects = [
            player for player in order if estimate.intervals[player][1] >= _MIN_UPPER_BOUND_TO_CHECK
        ]
        for player in order[:1] if is_clear else suspects[:MAX_CHECKED_PARTS]:
            requests: list[RolloutRequest] = []
            plan = self._build_removal_plan(player)
            while len(requests) < CHECK_ROLLOUTS and not self._session.stop_reason:
                count = CHECK_ROLLOUTS if is_clear else _CHECK_BATCH_SIZE
                await self._run_check_batch(
                    requests, plan, count, estimate, "Removing one part alone"
                )
                best_case_rate = Rate(self._compute_bad_rate(requests).hits, CHECK_ROLLOUTS)
                if not is_significant_reduction(
                    self._compute_bad_rate(self._baseline_requests), best_case_rate
                ):
                    break
            rate = self._compute_bad_rate(requests)
            is_complete = len(requests) == CHECK_ROLLOUTS
            if is_clear or (
                is_complete
                and is_significant_reduction(self._compute_bad_rate(self._baseline_requests), rate)
            ):
                self._top_part, self._without_top = player, rate
                return

    async def _run_check_batch(
        self,
        requests: list[RolloutRequest],
        plan: Plan,
        count: int,
        estimate: ShapleyEstimate | None,
        note: str,
    ) -> None:
        """Add `count` rollouts to `requests`. The unmodified seed reuses earlier experiments."""
        batch, indices = RolloutBatch(self._session), range(len(requests), len(requests) + count)
        requests += [
            batch.add_request(self._replayer, plan, index, self._seed) for index in indices
        ]
        await batch.run(lambda: self._build_result(estimate, True), note)
        self._rollouts += [request.rollout for request in batch.requests if request.rollout]

    def _build_removal_plan(self, player: int) -> Plan:
        """Return a plan that removes part `player`.

        A part of the latest tool result is removed by overriding that result, so calling the tool
        again cannot restore it.
        """
        plan, trace = self._build_plan(self._all_parts - {player}), self._replayer.trace
        positions = {position for position, _, _ in self._parts[player].spans}
        calls = trace.steps[self._step - 1].calls if self._step else ()
        for call_index, call in enumerate(calls if self._measure == "failure" else ()):
            if (
                plan.context
                and call.result_position is not None
                and positions == {call.result_position}
            ):
                answer = call_index, plan.context[call.result_position]["content"]
                return Plan(self._step - 1, frozenset({self._step - 1}), observation=answer)
        return plan

    def _build_plan(self, coalition: Coalition) -> Plan:
        removed_parts = [self._parts[n] for n in self._all_parts - coalition]
        prefix = get_step_context(self._replayer.trace, self._step)
        context = remove_parts(prefix, removed_parts) if removed_parts else None
        return Plan(self._step, context=context, turns=1 if self._measure == "action" else None)

    async def _sample_coalition(self, coalition: Coalition, index: int) -> CoalitionSample | None:
        from car_core.attribution.games import CoalitionSample

        async with self._queue.acquire(tuple(n in coalition for n in range(len(self._parts)))):
            rollout = await self._scheduler.run_request(
                RolloutRequest(
                    self._replayer,
                    self._build_plan(coalition),
                    *self._get_index_and_seed(coalition, index),
                )
            )
        if rollout.status == "cut_off":
            return None
        self._rollouts.append(rollout)
        is_bad = self._is_bad(rollout)
        return CoalitionSample(None if is_bad is None else float(is_bad), 1)

    def _get_index_and_seed(self, coalition: Coalition, index: int) -> tuple[int, Seed]:
        """Return the rollout index and seed.

        The full context uses the unmodified seed, to reuse stored rollouts.
        """
        if coalition == self._all_parts:
            return CHECK_ROLLOUTS + index, self._seed
        return index, f"why/{self._seed}"

    def _is_bad(self, rollout: Rollout | None) -> bool | None:
        if rollout is None or rollout.passed is None:
            return None
        return not rollout.passed if self._measure == "failure" else rollout.matches[0] != DIFFERENT

    def _compute_bad_rate(self, requests: list[RolloutRequest]) -> Rate:
        return Rate.from_outcomes([self._is_bad(request.rollout) for request in requests])

    def _build_result(self, estimate: ShapleyEstimate | None, is_partial: bool = False) -> Drivers:
        part_count = len(self._parts)
        values = estimate.values if estimate else (0.0,) * part_count
        intervals = estimate.intervals if estimate else ((-1.0, 1.0),) * part_count
        order = sorted(
            range(part_count), key=lambda player: (player != self._top_part, -values[player])
        )
        rollouts = self._rollouts
        is_partial |= self._session.stop_reason is not None
        remaining_rollouts = max(
            compute_default_rollouts(part_count) + 2 * CHECK_ROLLOUTS - len(rollouts),
            CHECK_ROLLOUTS,
        )
        return Drivers(
            self._step,
            self._measure,
            tuple(Driver(self._parts[n], values[n], intervals[n]) for n in order),
            self._compute_bad_rate(self._baseline_requests),
            self._without_top,
            len(rollouts),
            self._session.spend,
            self._replayer.build_provenance(rollouts),
            is_partial,
            remaining_rollouts * self._calls_per_rollout if is_partial else 0,
            self._by_sentence,
        )


class _PrefixCacheQueue:
    """Orders the rollouts that wait for the scheduler, to favour the server's prefix cache."""

    def __init__(self, get_max_concurrency: Callable[[], int]) -> None:
        self._get_max_concurrency, self._running_count = get_max_concurrency, 0
        self._waiting: dict[asyncio.Event, tuple[bool, ...]] = {}
        self._last: tuple[bool, ...] = ()

    @asynccontextmanager
    async def acquire(self, part_mask: tuple[bool, ...]) -> AsyncIterator[None]:
        event = asyncio.Event()
        self._waiting[event] = part_mask
        self._release_waiters()
        await event.wait()
        try:
            yield
        finally:
            self._running_count -= 1
            self._release_waiters()

    def _release_waiters(self) -> None:
        while self._waiting and self._running_count < self._get_max_concurrency():
            event = max(
                self._waiting,
                key=lambda candidate: self._count_common_prefix(self._waiting[candidate]),
            )
            self._last = self._waiting.pop(event)
            self._running_count += 1
            event.set()

    def _count_common_prefix(self, part_mask: tuple[bool, ...]) -> int:
        matches = map(bool.__eq__, part_mask, self._last, strict=False)
        return sum(itertools.takewhile(bool, matches))
