"""Run and cache the rollouts of one attribution job, within its call budget."""

import math
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import astuple, replace
from typing import NamedTuple

from car_core.errors import InputError
from car_core.rollout import Plan, Provenance, Rollout
from car_core.rollout.alignment import Turn
from car_core.rollout.replayer import Replayer
from car_core.rollout.scheduler import RolloutRequest, RolloutScheduler, estimate_plan_calls
from car_core.runtime.budget import UsageTotals
from car_core.trace import Message, compute_action_key

MAX_STEPS = 5000

type ProgressReporter[T] = Callable[[Callable[[], T], float, str], None]
"""Like `Session.report`: takes a getter of the partial result, the fraction done and a note."""


class RolloutActions(NamedTuple):
    """What is kept of the messages of a rollout that only resamples."""

    first_turn: Message
    texts: tuple[str, ...]
    """The `get_action_text` of each turn."""


def get_action_text(turn: Message) -> str:
    """Return the tool calls of `turn` in canonical form, or its text if it has none."""
    return sys.intern(" ".join(compute_action_key(turn)) or turn.get("content") or "")


class RolloutSampler:
    """Caches rollouts without their messages, so none runs twice even without a workspace."""

    def __init__(self, replayer: Replayer, seed: int = 0, max_calls: int | None = None) -> None:
        replayer.trace.get_step(0)
        if len(replayer.trace.steps) > MAX_STEPS:
            raise InputError(
                f"This run has over {MAX_STEPS:,} steps, too many to attribute. "
                "Replay single steps instead."
            )
        self.replayer, self.session, self.seed = replayer, replayer.session, seed
        self.scheduler = RolloutScheduler(self.session)
        self.step_count = len(replayer.trace.steps)
        self.uses_recorded_tools = False
        """Some rollout called a tool that the recording calls at or after its start step."""
        self.has_variation = False
        """Two rollouts of one plan have differed."""
        self.repetition_count = 0
        """Rollouts compared with an earlier one of their plan. All match, unless one varied."""
        self.actions: dict[tuple[int, int], RolloutActions] = {}
        """By start step and index, for each cached rollout of a plain `Plan(step)` with a turn."""
        self.turns: dict[tuple[str, int], tuple[Turn, ...]] = {}
        """The turns of each cached rollout, by plan key and index."""
        self._rollouts: dict[tuple[str, int], Rollout] = {}
        self._stored_counts: dict[str, int] = {}
        self._resampled_rollouts: list[Rollout] = []
        self._turn_hashes: dict[str, int] = {}
        self._last_step_by_tool = {
            c.name: step.index for step in replayer.trace.steps for c in step.calls
        }
        self.reset_budget(max_calls)

    def reset_budget(self, max_calls: int | None) -> None:
        """Allow `max_calls` new calls from now. If None, the estimator's default limit applies."""
        if max_calls is not None and max_calls < 0:
            raise InputError(f"`max_calls` cannot be negative, got {max_calls}.")
        self.max_calls, self._calls_before = max_calls, self.session.calls

    def start_usage_tracking(self) -> Callable[[], UsageTotals]:
        """Return a function that gives the session's usage since this call."""
        start = astuple(self.session.spend)
        return lambda: UsageTotals(
            *map(operator.sub, astuple(self.session.spend), start, strict=True)
        )

    @property
    def calls_left(self) -> float:
        """The new calls still allowed by both `max_calls` and the session's budget."""
        calls_used = self.session.calls - self._calls_before
        budget_left = math.inf if self.max_calls is None else self.max_calls - calls_used
        return (
            budget_left
            if self.session.calls_left is None
            else min(budget_left, self.session.calls_left)
        )

    @property
    def is_halted(self) -> bool:
        return self.session.stop_reason is not None

    def is_cached(self, plan: Plan, index: int) -> bool:
        if plan.key not in self._stored_counts:
            self._stored_counts[plan.key] = self.replayer.count_stored(plan, self.seed)
        return index < self._stored_counts[plan.key] or (plan.key, index) in self._rollouts

    def can_afford(self, plan: Plan, index: int, call_limit: float) -> bool:
        """Return True if the rollout is cached, or it and the pending ones fit both `calls_left`
        and `call_limit`.
        """
        if self.is_halted or self.is_cached(plan, index):
            return not self.is_halted
        reserved_calls = sum(
            request.estimated_calls
            for request in self.scheduler.pending_requests
            if request.result is None
        )
        return self.estimate_call_count(plan) + reserved_calls <= min(self.calls_left, call_limit)

    def create_request(self, plan: Plan, index: int) -> RolloutRequest:
        """Return a request for `scheduler`. Pass it and its result to `record_result`."""
        cached_rollout = self._rollouts.get((plan.key, index))
        return RolloutRequest(self.replayer, plan, index, self.seed, cached_rollout)

    def record_result(self, request: RolloutRequest, rollout: Rollout) -> Rollout:
        """Cache `rollout` if it is new, and return it without its messages."""
        cached_rollout = self._rollouts.get((request.plan.key, request.index))
        return cached_rollout or self._cache_rollout(request.plan, rollout)

    async def get_rollout(self, plan: Plan, index: int) -> Rollout:
        request = self.create_request(plan, index)
        return self.record_result(request, await self.scheduler.run_request(request))

    async def collect_rollouts(
        self,
        requests: Iterable[tuple[Plan, int]],
        on_rollout: Callable[[], None],
        reserved_calls: float = 0,
    ) -> list[Rollout]:
        """Return rollouts in the order of `requests`, stopping early to leave `reserved_calls`."""
        rollouts: dict[tuple[str, int], Rollout | None] = {}
        pending_calls: dict[RolloutRequest, int] = {}

        def iter_affordable_requests() -> Iterator[RolloutRequest]:
            for plan, index in requests:
                call_count = 0 if self.is_cached(plan, index) else self.estimate_call_count(plan)
                available_calls = self.calls_left - reserved_calls - sum(pending_calls.values())
                if call_count and call_count > available_calls:
                    return
                request = self.create_request(plan, index)
                rollouts[plan.key, index], pending_calls[request] = None, call_count
                yield request

        async for request, rollout in self.scheduler.iter_completed(iter_affordable_requests()):
            rollouts[request.plan.key, request.index] = self.record_result(request, rollout)
            del pending_calls[request]
            on_rollout()
        return [rollout for rollout in rollouts.values() if rollout is not None]

    def estimate_call_count(self, plan: Plan) -> int:
        return estimate_plan_calls(self.replayer, plan)

    @property
    def resampled_rollouts(self) -> list[Rollout]:
        """The rollouts that did not change the policy, the context or the answers."""
        return self._resampled_rollouts

    def build_provenance(self, rollouts: Iterable[Rollout]) -> Provenance:
        return self.replayer.build_provenance([r for r in rollouts if r.status != "cut_off"])

    def _cache_rollout(self, plan: Plan, rollout: Rollout) -> Rollout:
        stripped_rollout = replace(rollout, messages=[])
        if rollout.status == "cut_off":
            return stripped_rollout
        self._rollouts[plan.key, rollout.index] = stripped_rollout
        self.turns[plan.key, rollout.index] = tuple(map(Turn.from_message, rollout.turns))
        is_intervention = plan.resample_observation or plan.action or plan.alignment
        if is_intervention or plan.start_step >= self.step_count:
            return stripped_rollout
        self._resampled_rollouts.append(stripped_rollout)
        if plan == Plan(plan.start_step) and (all_turns := rollout.turns):
            self.actions[plan.start_step, rollout.index] = RolloutActions(
                all_turns[0], tuple(map(get_action_text, all_turns))
            )
        if not (self.has_variation and self.uses_recorded_tools):
            turns = enumerate(rollout.turns, plan.start_step)
            self._update_statistics(
                plan, rollout, [turn for k, turn in turns if k not in plan.forced_steps]
            )
        return stripped_rollout

    def _update_statistics(
        self, plan: Plan, rollout: Rollout, sampled_turns: list[Message]
    ) -> None:
        names = (
            call["function"]["name"]
            for turn in sampled_turns
            for call in turn.get("tool_calls") or ()
        )
        self.uses_recorded_tools |= any(
            self._last_step_by_tool.get(n, -1) >= plan.start_step for n in names
        )
        if rollout.status != "cut_off" and sampled_turns:
            turns_hash = hash(
                tuple((turn.get("content"), compute_action_key(turn)) for turn in sampled_turns)
            )
            self.repetition_count += plan.key in self._turn_hashes
            self.has_variation |= self._turn_hashes.setdefault(plan.key, turns_hash) != turns_hash
