"""Compare a rollout with the recording, step by step. It never affects the rollout."""

from collections.abc import Sequence

from car_core.rollout.context import ReplayContext
from car_core.rollout.plan import DIFFERENT, FORCED, IDENTICAL, REWORDED, Action, Plan
from car_core.trace import Message, get_comparison_key


class DivergenceTracker:
    """Computes `matches`, `misfits` and `repeats_until`, which are documented on `Rollout`."""

    def __init__(self, context: ReplayContext, plan: Plan) -> None:
        self._context = context
        self._has_diverged = plan.context is not None or plan.policy is not None
        self.matches: list[str] = []
        self.misfits: list[int] = []
        self.repeats_until = plan.start_step

    def record_action(self, action: Action, history: Sequence[Message]) -> None:
        """Record `action`, which follows `history`."""
        self.matches.append(self._get_match_code(action))
        step = action.matched_step
        if (
            step
            and action.is_forced
            and self._has_diverged
            and not self._context.is_step_consistent(step, history)
        ):
            self.misfits.append(step.index)

    def record_step(self, step_index: int, step_messages: Sequence[Message]) -> None:
        """Record a finished step. `step_messages` are its action and its observations."""
        if not self._has_diverged and self._is_step_identical(step_index, step_messages):
            self.repeats_until += 1
        else:
            self._has_diverged = True

    def _get_match_code(self, action: Action) -> str:
        if action.is_forced:
            return FORCED
        if action.matched_step is None:
            return DIFFERENT
        recorded_key = self._context.comparison_keys[action.step_index]
        return IDENTICAL if get_comparison_key(action.message) == recorded_key else REWORDED

    def _is_step_identical(self, step_index: int, step_messages: Sequence[Message]) -> bool:
        step = self._context.find_step(step_index)
        if step is None or self.matches[-1] not in (IDENTICAL, FORCED):
            return False
        recorded_messages = self._context.trace.messages[step.start : step.end]
        return list(map(get_comparison_key, step_messages)) == list(
            map(get_comparison_key, recorded_messages)
        )
