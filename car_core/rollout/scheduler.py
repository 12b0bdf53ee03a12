"""Run rollouts concurrently, over any runs and harnesses, under one session's budget.

`RolloutScheduler.iter_completed` serves a list or a generator of requests. An adaptive estimator,
which must not see short rollouts first, uses `submit` and `wait_for_next`. `RolloutBatch` is a
fixed list with progress reports.
"""

import asyncio
import bisect
import itertools
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from car_core.errors import InputError
from car_core.harness import Outcome
from car_core.rollout.cost_estimate import NO_COST, CostEstimate
from car_core.rollout.plan import Plan, Rollout
from car_core.rollout.provenance import Provenance
from car_core.rollout.replayer import Replayer, Seed
from car_core.runtime.execution import iterate_completed
from car_core.runtime.session import Session

MAX_ROLLOUTS = 100_000


@dataclass(eq=False)
class RolloutRequest:
    replayer: Replayer
    plan: Plan
    index: int = 0
    seed: Seed = 0
    result: Rollout | None = None
    """The rollout, with any status. A request that already has one is not run again."""
    is_running: bool = False

    @property
    def rollout(self) -> Rollout | None:
        """`result`, or None if it was cut off."""
        return self.result if self.result and self.result.status != "cut_off" else None

    @property
    def outcome(self) -> Outcome | None:
        return self.result.outcome if self.result else None

    @property
    def passed(self) -> bool | None:
        return self.result.passed if self.result else None

    @cached_property
    def estimated_calls(self) -> int:
        return estimate_plan_calls(self.replayer, self.plan)


def estimate_plan_calls(replayer: Replayer, plan: Plan) -> int:
    """Return the calls that a rollout of `plan` takes if it is as long as the recording."""
    if plan.turns:
        return plan.turns
    # An aligned plan samples a turn before it can force the step.
    forced_count = (0 if plan.alignment else len(plan.forced_steps)) + (plan.action is not None)
    min_calls = 1 if plan.start_step < max(1, len(replayer.trace.steps)) else 0
    return max(replayer.estimate_calls_per_rollout(plan.start_step) - forced_count, min_calls)


class RolloutScheduler:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._replayer_by_policy: dict[int, Replayer] = {}
        self._admission_lock = asyncio.Lock()  # FIFO, so rollouts start in request order
        self._rollout_finished = asyncio.Event()
        self._reserved_calls = 0
        """The sum of `estimated_calls` over the running requests, if there is a call limit."""
        self._submitted: list[tuple[int, RolloutRequest, asyncio.Future[Rollout]]] = []
        """(expected finish time, request, task), sorted by that time. Its unit is a model call."""
        self._clock = 0

    async def run_request(self, request: RolloutRequest) -> Rollout:
        """Run `request` once the call limit admits it, and set and return `request.result`."""
        if request.result is not None:
            return request.result
        reserved_calls = await self._reserve_calls(request)
        request.is_running = True
        try:
            request.result = await request.replayer.run_rollout(
                request.plan, request.index, request.seed
            )
            return request.result
        finally:
            request.is_running = False
            self._reserved_calls -= reserved_calls
            self._rollout_finished.set()

    async def iter_completed(
        self, requests: Iterable[RolloutRequest]
    ) -> AsyncIterator[tuple[RolloutRequest, Rollout]]:
        """Yield each request with its result in completion order, until the session stops.

        `requests` is advanced only when a slot is free, so a generator can use earlier results.
        """
        remaining_requests = self._iter_until_stopped(requests)
        # The first request's harness sets the initial concurrency.
        first_requests = list(itertools.islice(remaining_requests, 1))

        async def run_paired(request: RolloutRequest) -> tuple[RolloutRequest, Rollout]:
            return request, await self.run_request(request)

        coroutines = map(run_paired, itertools.chain(first_requests, remaining_requests))
        async for _, completed in iterate_completed(coroutines, self._get_max_concurrency):
            yield completed

    def submit(self, request: RolloutRequest) -> None:
        """Start `request` in the background. The caller limits `pending_requests`."""
        task = asyncio.ensure_future(self.run_request(request))
        entry = self._clock + request.estimated_calls, request, task
        bisect.insort(self._submitted, entry, key=lambda other: other[0])

    @property
    def pending_requests(self) -> list[RolloutRequest]:
        """The submitted requests that `wait_for_next` has not returned yet."""
        return [request for _, request, _ in self._submitted]

    async def wait_for_next(self) -> tuple[RolloutRequest, Rollout]:
        """Return the submitted request that was expected to finish first, with its result.

        The order is fixed at submission, so it depends on neither latency nor outcome.
        """
        rollout = await self._submitted[0][2]
        self._clock, request, _ = self._submitted.pop(0)
        return request, rollout

    async def cancel_pending(self) -> None:
        tasks = [task for _, _, task in self._submitted]
        self._submitted, self._clock = [], 0
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _iter_until_stopped(self, requests: Iterable[RolloutRequest]) -> Iterator[RolloutRequest]:
        for request in requests:
            if self._session.stop_reason:
                return
            replayer = request.replayer
            self._replayer_by_policy.setdefault(id(replayer.harness.policy), replayer)
            yield request

    def _get_max_concurrency(self) -> int:
        return max((r.max_concurrency for r in self._replayer_by_policy.values()), default=1)

    async def _reserve_calls(self, request: RolloutRequest) -> int:
        """Wait until the calls left cover `request` and the running ones, or none is running.

        This lowers concurrency near `max_calls`, so the last calls finish a few rollouts instead of
        starting many. Return the number of calls reserved.
        """
        session = self._session
        if session.calls_left is None:
            return 0
        async with self._admission_lock:
            while self._reserved_calls and (
                self._reserved_calls + request.estimated_calls > session.calls_left
            ):
                self._rollout_finished.clear()
                await self._rollout_finished.wait()
            self._reserved_calls += request.estimated_calls
            return request.estimated_calls


class RolloutBatch:
    """A fixed list of requests."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.requests: list[RolloutRequest] = []

    def add_request(
        self, replayer: Replayer, plan: Plan, index: int = 0, seed: Seed = 0
    ) -> RolloutRequest:
        if len(self.requests) >= MAX_ROLLOUTS:
            raise InputError(f"That takes over {MAX_ROLLOUTS:,} rollouts. Ask for fewer.")
        self.requests.append(RolloutRequest(replayer, plan, index, seed))
        return self.requests[-1]

    @property
    def calls_needed(self) -> int:
        return sum(request.estimated_calls for request in self.requests if request.rollout is None)

    async def run(self, get_partial_result: Callable[[], object], note: str = "") -> None:
        """Run the requests in order of `index`, so that a stop leaves the arms balanced."""
        queue = sorted(self.requests, key=lambda request: request.index)
        finished_count = 0
        async for _ in RolloutScheduler(self._session).iter_completed(queue):
            finished_count += 1
            self._session.report_progress(get_partial_result, finished_count / len(queue), note)

    @staticmethod
    def build_provenance(requests: Sequence[RolloutRequest]) -> Provenance:
        rollouts = [request.rollout for request in requests if request.rollout]
        return requests[0].replayer.build_provenance(rollouts) if requests else Provenance()


def list_started_results(requests: Iterable[RolloutRequest]) -> list[Rollout | None]:
    """Return the results of `requests` in order, with None for each running request.

    Requests that have not started are omitted, as are trailing ones cut off before any response.
    """
    results = [request.result for request in requests if request.is_running or request.result]
    while results and results[-1] and results[-1].status == "cut_off" and not results[-1].calls:
        results.pop()
    return results


def estimate_total_cost(work: Iterable[tuple[Replayer, int, int]]) -> CostEstimate:
    """Sum the cost estimates of `work`, whose items are (replayer, start step, rollout count)."""
    estimates = (
        replayer.estimate_cost(
            count * max(1, replayer.estimate_calls_per_rollout(start_step)), start_step
        )
        for replayer, start_step, count in work
    )
    return sum(estimates, NO_COST)
