"""Estimate a job's model calls and cost before it runs."""

from dataclasses import dataclass
from typing import Literal

from car_core.harness import Judge
from car_core.models import AnyModel, Model, as_model
from car_core.models.prices import estimate_call_cost
from car_core.rollout.context import ReplayContext
from car_core.rollout.usage_estimate import estimate_policy_call, estimate_user_call
from car_core.runtime.budget import UNKNOWN_COST, format_cost

type Role = Literal["policy", "judge", "user", "tool"]


@dataclass(frozen=True)
class CostEstimate:
    calls: int
    cost: float | None
    """In US dollars, or None if the price is unknown. It allows for prompt caching."""
    has_priced_models: bool = False
    """True if `cost` is None only because of Python functions, which get no fallback call cap."""

    @property
    def needs_call_cap(self) -> bool:
        return self.cost is None and not self.has_priced_models

    def __add__(self, other: CostEstimate) -> CostEstimate:
        """The sum has no known price if either part has none."""
        cost = None if self.cost is None or other.cost is None else self.cost + other.cost
        has_priced_models = cost is None and not (self.needs_call_cap or other.needs_call_cap)
        return CostEstimate(self.calls + other.calls, cost, has_priced_models)

    def __str__(self) -> str:
        price = UNKNOWN_COST if self.cost is None else format_cost(self.cost)
        rounded_calls = round(self.calls, min(0, 2 - len(str(self.calls))))
        return f"about {rounded_calls:,} calls · {price}"


NO_COST = CostEstimate(0, 0.0)


def estimate_rollout_calls(context: ReplayContext, start_step: int) -> int:
    """Estimate the model calls of a rollout from `start_step` that is as long as the recording."""
    step_count = max(0, len(context.steps) - start_step)
    if context.harness.turns:
        step_count = min(step_count, context.harness.turns)
    judge_call_count = 1 if isinstance(context.harness.outcome, Judge) else 0
    return step_count + _estimate_user_calls(context, start_step) + judge_call_count


def _estimate_user_calls(context: ReplayContext, start_step: int) -> int:
    if context.user_simulator is None or context.harness.turns:
        return 0
    return sum(bool(step.replies) for step in context.steps[start_step:])


def estimate_cost(
    context: ReplayContext,
    calls: int,
    start_step: int = 0,
    policy: AnyModel | None = None,
    *,
    shares_prefix: bool = True,
) -> CostEstimate:
    """Estimate the cost of `calls` calls, each sized like an average step from `start_step` on.

    `policy` defaults to the harness's. `shares_prefix` is False if the calls' prompts differ from
    the start, so that the provider's cache cannot serve them.
    """
    call_shares = _estimate_call_shares(context, start_step, policy or context.policy)
    if not call_shares:
        return CostEstimate(calls, 0.0)
    steps = context.steps[start_step:] or context.steps
    if not steps:
        return CostEstimate(calls, None)
    total = CostEstimate(calls, 0.0)
    for model, share, role in call_shares:
        typical_call = (
            estimate_user_call(context, steps)
            if role == "user"
            else estimate_policy_call(
                context, steps, share * calls, shares_prefix and role == "policy"
            )
        )
        price = estimate_call_cost(model, *typical_call)
        total += CostEstimate(0, price and price * share * calls, not isinstance(model, Model))
    return total


def _estimate_call_shares(
    context: ReplayContext, start_step: int, policy: AnyModel
) -> list[tuple[AnyModel, float, Role]]:
    """Return each unscripted model that a rollout can call, with its share of the calls."""
    call_count = max(1, estimate_rollout_calls(context, start_step))
    other_roles: list[tuple[AnyModel | None, int, Role]] = []
    if isinstance(judge := context.harness.outcome, Judge):
        other_roles.append((as_model(judge.model), 1, "judge"))
    if user_call_count := _estimate_user_calls(context, start_step):
        other_roles.append((context.user_simulator, user_call_count, "user"))
    if context.harness.simulator:
        other_roles.append((context.tool_simulator, 0, "tool"))  # called only after a divergence
    roles: list[tuple[AnyModel | None, int, Role]] = [
        (policy, call_count - sum(count for _, count, _ in other_roles), "policy"),
        *other_roles,
    ]
    return [
        (model, count / call_count, role)
        for model, count, role in roles
        if isinstance(model, Model) or (model and not context.harness.scripted)
    ]
