"""The rollout loop: copy a recorded prefix, then alternate agent actions and observations.

`RolloutRunner.run` is the loop. It delegates to `ModelCaller` for model calls, `ToolResolver` for
tool results, `Dialogue` for user replies and `DivergenceTracker` for the comparison with the
recording. `Replayer` then scores and stores the result.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import Any, Self

from car_core.harness.environment import Environment, ObjectEnvironment
from car_core.harness.live import ToolResult
from car_core.harness.mcp import McpEnvironment
from car_core.harness.simulation import is_end_of_conversation
from car_core.models import InfrastructureError
from car_core.rollout.agents import Transition
from car_core.rollout.alignment import StepAligner, Turn
from car_core.rollout.context import ReplayContext
from car_core.rollout.divergence import DivergenceTracker
from car_core.rollout.model_caller import ModelCaller
from car_core.rollout.plan import (
    Action,
    ObservationSource,
    Plan,
    Rollout,
    RolloutStatus,
    get_message_prefix,
)
from car_core.rollout.requests import AgentTracker
from car_core.rollout.tool_sources import ToolResolver, ToolResultUnavailableError
from car_core.rollout.users import Dialogue, UserReply, create_user
from car_core.runtime.session import Session
from car_core.trace import Message, ToolCall, compute_action_key
from car_core.trace.history_cache import MessageHistory


class RolloutRunner:
    """Executes one rollout. Use it with `async with`, which closes its environments on exit."""

    def __init__(
        self,
        context: ReplayContext,
        session: Session,
        plan: Plan,
        seed: int,
        cache_key: str | None,
        owner: str,
    ) -> None:
        self._context, self._plan = context, plan
        self._history = MessageHistory()
        self._prefix_length = 0
        self._hit_step_limit = False
        self._last_action: Action | None = None
        self._source_counts: Counter[ObservationSource] = Counter()
        self._environments = create_environments(context, session)
        self._exit_stack = AsyncExitStack()
        self._model_caller = ModelCaller(session, seed, cache_key, owner, self._source_counts)
        self._tool_resolver = ToolResolver(
            context,
            session,
            plan.start_step,
            self._environments,
            self._model_caller,
            self._source_counts,
        )
        user = create_user(context, session, self._model_caller)
        self._dialogue = Dialogue(context, plan.start_step, user, self._source_counts)
        self._divergence = DivergenceTracker(context, plan)
        requests = context.requests
        self._agents = None if requests.is_constant else AgentTracker(requests, plan)
        self._aligner = plan.alignment and StepAligner(
            plan.alignment, plan.start_step, plan.forced_steps
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _type: object, error: BaseException | None, _trace: object) -> None:
        try:
            await self._exit_stack.aclose()
        except InfrastructureError:
            if error is None:  # otherwise `error` is the cause to report
                raise

    async def run(self) -> None:
        """Run the steps from `plan.start_step` until the run ends or reaches a limit."""
        context, plan = self._context, self._plan
        await self._restore_prefix()
        if context.steps and plan.start_step >= len(context.steps):
            return  # the prefix is the entire recording
        max_sampled_turns, sampled_turn_count = plan.turns or context.harness.turns, 0
        for step_index in range(plan.start_step, max(context.max_steps, plan.start_step + 1)):
            action = self._get_forced_action(step_index) or await self._sample_action(step_index)
            self._divergence.record_action(action, self._history)
            step_start = len(self._history)
            self._history.append(action.message)
            self._last_action = action
            if action.ending == "malformed":
                return  # the agent's program would have received an error, and no reply

            if not action.is_forced:
                sampled_turn_count += 1
                if sampled_turn_count == max_sampled_turns:
                    return  # the last sampled turn gets no observation

            transition = self._agents.find_transition(action) if self._agents else None
            if action.message.get("tool_calls"):
                has_ended = await self._append_tool_results(action, transition)
            else:
                has_ended = await self._append_reply_to_text(action, transition)
            if self._agents:
                self._agents.record_step(transition, self._history[step_start:])
            self._divergence.record_step(step_index, self._history[step_start:])
            if has_ended:
                return
        self._hit_step_limit = True

    def build_rollout(self, index: int, status: RolloutStatus) -> Rollout:
        """Return the steps so far as an unscored rollout, also after `run` has raised."""
        return Rollout(
            index,
            self._plan.start_step,
            status,
            self._history[self._prefix_length :],
            matches="".join(self._divergence.matches),
            repeats_until=self._divergence.repeats_until,
            misfits=tuple(self._divergence.misfits),
            hit_step_limit=self._hit_step_limit,
            calls=self._model_caller.call_count,
            usage=self._model_caller.usage,
            sources=dict(self._source_counts),
            final_ending=self._last_action.ending if self._last_action else "complete",
            dropped_settings=tuple(sorted(self._model_caller.dropped_settings)),
        )

    @property
    def environment_state(self) -> Any:
        """The object that `Harness.environment` returned for this rollout, or None."""
        return next((e.state for e in self._environments if isinstance(e, ObjectEnvironment)), None)

    async def _restore_prefix(self) -> None:
        """Copy the messages before `plan.start_step`, and bring the environments to that state."""
        context, plan = self._context, self._plan
        if plan.context is None:
            self._history.extend(get_message_prefix(context.trace, plan.start_step))
            self._exit_stack.enter_context(context.history_caches.acquire_cache(self._history))
        else:
            self._history.extend(plan.context)
        self._prefix_length = len(self._history)
        for environment in self._environments:
            self._exit_stack.push_async_callback(environment.aclose)
            await environment.open()
            for step in context.steps[: plan.start_step]:
                for call in step.calls:
                    await environment.apply_call(call)

    def _get_forced_action(self, step_index: int) -> Action | None:
        plan = self._plan
        if step_index == plan.start_step and plan.action is not None:
            step = self._context.find_step(step_index)
            matched_step = step if step and step.message is plan.action else None
            return Action(step_index, plan.action, matched_step, is_forced=True)
        is_forced = step_index in plan.forced_steps and not self._aligner
        if is_forced and (step := self._context.find_step(step_index)):
            return Action(step_index, step.message, step, is_forced=True)
        return None

    async def _sample_action(self, step_index: int) -> Action:
        """Call the policy. Under an aligned plan, the returned action has the index of the recorded
        step that it aligns with, and is that step's recorded action if the plan forces it.
        """
        context = self._context
        if self._agents:
            policy, request = self._agents.build_request(self._history)
        else:
            state = context.requests.graph.step_states[0]
            policy, request = context.requests.build_request(
                state, self._history, self._plan.policy
            )
        response = await self._model_caller.call_model(policy, request)
        if aligner := self._aligner:
            aligned_index, is_forced = aligner.align_turn(Turn.from_message(response.message))
            step_index = aligner.next_step if aligned_index is None else aligned_index
            if is_forced:
                forced_step = context.steps[step_index]
                return Action(step_index, forced_step.message, forced_step, is_forced=True)
        step = context.find_step(step_index)
        if step and compute_action_key(response.message) != context.action_keys[step_index]:
            step = None
        action = Action(step_index, response.message, step, is_forced=False, ending=response.ending)
        if response.is_empty:
            action.ending = "empty"
        return action

    async def _append_reply_to_text(self, action: Action, transition: Transition | None) -> bool:
        """Append the user's reply to `action`. Return True if the run has ended."""
        plan = self._plan
        is_start_step = action.step_index == plan.start_step
        if is_start_step and plan.observation:
            return self._append_user_reply(self._dialogue.override_reply(plan.observation[1]))
        if transition and transition.is_switch:
            return self._append_user_reply(transition.step.replies)
        reply = await self._dialogue.resolve_reply(
            action.step_index,
            self._history,
            is_recorded=action.is_recorded,
            resample=is_start_step and plan.resample_observation,
        )
        return self._append_user_reply(reply)

    async def _append_tool_results(self, action: Action, transition: Transition | None) -> bool:
        """Append a result for each tool call of `action`. Return True if the run has ended."""
        context, calls = self._context, self._list_tool_calls(action)
        is_overridden = action.step_index == self._plan.start_step and self._plan.observation
        routing_calls = self._find_routing_calls(None if is_overridden else transition)
        rejected_tools = set()
        try:
            for call_index, call in enumerate(calls):
                if routing_call := routing_calls.get(call.name):
                    if routing_call.result is None:
                        continue
                    result = ToolResult.from_call(routing_call)
                else:
                    result = await self._get_tool_result(action, call_index, call)
                if call.name in context.output_tools and self._is_output_rejected(action, result):
                    rejected_tools.add(call.name)
                self._append_observations([_build_tool_message(call, result)])
        except ToolResultUnavailableError:
            if compute_action_key(action.message) != context.unanswered_final_action:
                raise
            return True  # the recording also ends on these calls, with no result
        if any(environment.has_ended for environment in self._environments):
            return True
        if any(
            call.name in context.ending_tools and call.name not in rejected_tools for call in calls
        ):
            return True
        # A recorded step can also hold user messages or system notices after its tool results.
        return self._append_user_reply(action.matched_step.replies if action.matched_step else ())

    def _find_routing_calls(self, transition: Transition | None) -> dict[str, ToolCall]:
        """Return, by tool name, the recorded calls of `transition` that select the next agent."""
        if transition is None:
            return {}
        routing_tools = self._context.requests.graph.routing_tools
        return {call.name: call for call in transition.step.calls if call.name in routing_tools}

    def _is_output_rejected(self, action: Action, result: ToolResult) -> bool:
        """Whether the framework asks for another answer, as it did if the recording goes on."""
        step = action.matched_step
        return result.is_error or (step is not None and step is not self._context.steps[-1])

    def _list_tool_calls(self, action: Action) -> Sequence[ToolCall]:
        """Return the calls of `action` in the order in which they are answered."""
        step = action.matched_step
        if step and action.is_recorded:
            return step.calls
        calls = list(map(_to_tool_call, action.message["tool_calls"]))
        if step and len(calls) > 1 and not self._context.has_live_tools:
            # Recorded results are keyed by the preceding writes, so use the recorded call order.
            recorded_order = {call.key: index for index, call in enumerate(step.calls)}
            calls.sort(key=lambda call: recorded_order[call.key])
        return calls

    async def _get_tool_result(self, action: Action, call_index: int, call: ToolCall) -> ToolResult:
        plan = self._plan
        is_start_step = action.step_index == plan.start_step
        if is_start_step and plan.observation and action.matched_step:
            overridden_index, text = plan.observation
            result = (
                ToolResult(text)
                if call_index == overridden_index
                else ToolResult.from_call(action.matched_step.calls[call_index])
            )
            return await self._tool_resolver.override_result(call, result)
        resample = is_start_step and plan.resample_observation
        return await self._tool_resolver.resolve_result(
            call, action.step_index, self._history, resample=resample
        )

    def _append_user_reply(self, reply: UserReply) -> bool:
        """Append `reply`. Return True if it ends the run."""
        if reply is None:
            return True
        self._append_observations(reply)
        return any(map(is_end_of_conversation, reply))

    def _append_observations(self, messages: Sequence[Message]) -> None:
        self._history.extend(messages)
        self._model_caller.record_observations(messages)


def create_environments(context: ReplayContext, session: Session) -> list[Environment]:
    """Return unopened environments, in order of precedence."""
    environments: list[Environment] = [
        McpEnvironment(server, tools, context.harness.kinds, session)
        for server, tools in context.mcp_tools_by_server.items()
    ]
    if context.harness.environment is not None:
        environments.append(ObjectEnvironment(context.harness.environment, context.trace, session))
    return environments


def _to_tool_call(raw_call: dict[str, Any]) -> ToolCall:
    return ToolCall(raw_call["id"], raw_call["function"]["name"], raw_call["function"]["arguments"])


def _build_tool_message(call: ToolCall, result: ToolResult) -> Message:
    message: Message = {"role": "tool", "tool_call_id": call.id, "content": result.content}
    if result.is_error:
        message["is_error"] = True
    return message
