"""Build the request of each turn of a rollout, for the agent whose turn it is."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, Literal

from car_core.harness import Harness, build_tool_schemas
from car_core.harness.model import is_same_model
from car_core.models import AnyModel, Model, Request
from car_core.rollout.agent_context import AgentContext
from car_core.rollout.agents import (
    Agent,
    AgentGraph,
    AgentState,
    Transition,
    describe_unknown_handoff,
    describe_unknown_route,
)
from car_core.rollout.plan import Action, Plan
from car_core.trace import Message, Trace, get_comparison_key
from car_core.trace.requests import View, ViewEntry, create_full_view, split_system_message


@dataclass(frozen=True)
class Departure:
    """A way in which turns past the recording cannot be given the request that they would get."""

    kind: Literal["unknown_handoff", "unknown_trimming"]
    step: int
    message: str
    changes_answer: bool


class RequestTemplates:
    """The parts of each agent's request that all rollouts of one recording share."""

    def __init__(self, recording: Trace, harness: Harness) -> None:
        self.recording, self.harness = recording, harness
        configured_tools = {
            name
            for name, tool in harness.tool_settings.items()
            if tool.hidden or tool.ends_run or tool.function or tool.result is not None
        }
        self.graph = AgentGraph(recording, {*configured_tools, *recording.ending_tools})
        self.get_agent_context = cache(lambda agent: AgentContext(self.graph, agent))
        self.get_tools = cache(self._build_tools)
        self._policy = harness.resolve_policy(recording)
        self._get_policy = cache(self._select_model)
        self.is_constant = not (
            len(recording.request_log.configs) > 1
            or len(self.graph.agents) > 1
            or recording.views
            or self.graph.unknown_handoffs
            or self.graph.step_states[0].config.system_message is not None
        )
        """Every turn has one configuration and the whole conversation."""

    def build_request(
        self, state: AgentState, messages: Sequence[Message], policy_override: AnyModel | None
    ) -> tuple[AnyModel, Request]:
        config = state.config
        request = Request(messages, self.get_tools(state), settings=config.settings, api=config.api)
        if policy_override is None:
            return self._get_policy(state), request
        if policy_override == self._policy:  # `do_policy` names the first agent's model
            return policy_override, request
        return self._select_model(state, policy_override), request

    def get_system_message(self, state: AgentState) -> Message | None:
        """Return the recorded one. The harness's system prompt replaces the first agent's."""
        prompt = self.harness.system_prompt
        if state.agent is self.graph.agents[0] and prompt not in (
            None,
            self.recording.system_prompt,
        ):
            return self._overridden_system_message
        return state.run.get_system_message(state.config)

    @cached_property
    def _overridden_system_message(self) -> Message:
        return self.harness.apply_system_prompt(self.recording).messages[0]

    @cached_property
    def departures(self) -> list[Departure]:
        departures = []
        for agent in self.graph.agents:
            state = agent.states[0]
            step_index = state.first_step if state.run is self.recording else 0
            messages = list(
                map(
                    describe_unknown_handoff, sorted(agent.tool_names & self.graph.unknown_handoffs)
                )
            )
            if agent.route_field is not None:
                routes = agent.list_unknown_routes()
                messages += [describe_unknown_route(agent, repr(route)) for route in routes or ()]
                if routes is None and len({t.destination for t in agent.transitions}) == 1:
                    messages.append(describe_unknown_route(agent, "any other label"))
            departures += [Departure("unknown_handoff", step_index, m, True) for m in messages]
            context = self.get_agent_context(agent)
            if context.pattern is None:
                omission = context.find_first_omission()
                if omission is not None and state.run is self.recording:
                    step_index = omission
                message = (
                    f"The context of {agent.name or 'the agent'} was rewritten in a pattern that "
                    "could not be inferred, so turns past the recording only append to it. "
                    "Set `turns = 1` in the harness to study single steps."
                )
                changes_answer = omission is not None and self.harness.turns != 1
                departures.append(
                    Departure("unknown_trimming", step_index, message, changes_answer)
                )
        return departures

    def _build_tools(self, state: AgentState) -> list[dict[str, Any]]:
        run = state.run
        tools = run.list_tools(state.config)
        if len(self.graph.agents) == 1 and tools is run.tools:
            return build_tool_schemas(run, self.harness)
        own_names = {tool["function"]["name"] for tool in tools if "function" in tool}
        foreign_names = {name for a in self.graph.agents for name in a.tool_names} - own_names
        schemas = build_tool_schemas(replace(run, messages=[], tools=tools), self.harness)
        return [tool for tool in schemas if tool["function"]["name"] not in foreign_names]

    def _select_model(self, state: AgentState, policy: AnyModel | None = None) -> AnyModel:
        """Return the model that `state` recorded, unless `policy` is a stand-in for the run's."""
        policy, recorded_name = policy or self._policy, state.config.model
        if not isinstance(policy, Model) or not recorded_name:
            return policy
        first_name = self.recording.get_config(0).model
        if is_same_model(policy.name, first_name) and not is_same_model(policy.name, recorded_name):
            return policy.with_name(f"{policy.provider}:{recorded_name}")
        return policy


class AgentTracker:
    """Follows which agent has the turn in one rollout, and builds its requests."""

    def __init__(self, templates: RequestTemplates, plan: Plan) -> None:
        self._templates, self._plan, self._graph = templates, plan, templates.graph
        states = self._graph.step_states
        self._state = states[min(plan.start_step, len(states) - 1)]
        self._speakers = [state.agent for state in states[: plan.start_step]]
        self._is_on_recording = True
        self._last_views: dict[Agent, tuple[View, int]] = {}
        self._system_overrides: dict[Agent, Message | None] = {}
        if plan.context is not None:
            system_message, _ = split_system_message(plan.context[:1])
            if system_message != templates.get_system_message(self._state):
                self._system_overrides[self._state.agent] = system_message

    def build_request(self, history: Sequence[Message]) -> tuple[AnyModel, Request]:
        templates, state = self._templates, self._state
        context = templates.get_agent_context(state.agent)
        first_message, conversation = split_system_message(history)
        system_message = self._system_overrides.get(
            state.agent, templates.get_system_message(state)
        )
        is_foreign_prompt = state.run is not templates.recording or len(self._graph.agents) > 1
        if system_message and is_foreign_prompt and state.run is state.agent.states[0].run:
            system_message = context.update_quotes(
                system_message, state.first_step, conversation, self._speakers
            )
        if not context.has_full_history:
            conversation = self._select_messages(context, conversation)
        elif system_message is first_message:
            return templates.build_request(state, history, self._plan.policy)
        messages = [system_message, *conversation] if system_message else conversation
        return templates.build_request(state, messages, self._plan.policy)

    def find_transition(self, action: Action) -> Transition | None:
        """Return the transition that `action` takes. Raise UnknownHandoffError if none is known."""
        state, step = self._state, action.matched_step
        if step and (action.is_forced or self._is_recorded_turn(action)):
            # A recorded action that is forced after a divergence brings its agent with it.
            self._state = state = self._graph.step_states[step.index]
            transition = self._graph.step_transitions[step.index]
            if transition.target or not step.calls:
                return transition
        return self._graph.find_transition(state, action.message, action.step_index)

    def record_step(self, transition: Transition | None, messages: Sequence[Message]) -> None:
        """Move on to the next turn, after the step that consists of `messages`."""
        recording, step_index = self._templates.recording, len(self._speakers)
        if self._is_on_recording:
            steps = recording.steps[step_index : step_index + 1]
            recorded = [m for step in steps for m in recording.messages[step.start : step.end]]
            keys = [list(map(get_comparison_key, m)) for m in (messages, recorded)]
            self._is_on_recording = keys[0] == keys[1] and step_index + 1 < len(recording.steps)
        self._speakers.append(self._state.agent)
        self._state = self._graph.get_next_state(self._state, transition)

    def _is_recorded_turn(self, action: Action) -> bool:
        step = action.matched_step
        is_same = step and get_comparison_key(step.message) == get_comparison_key(action.message)
        return bool(is_same and self._is_on_recording)

    def _select_messages(
        self, context: AgentContext, conversation: Sequence[Message]
    ) -> list[Message]:
        view = self._get_recorded_view(context, conversation)
        is_recorded = view is not None or context.pattern is None
        if view is None:
            view = context.build_view(conversation, self._speakers)
        if view is None:
            last_view, length = self._last_views.get(self._state.agent, ([], 0))
            view = [*last_view, *map(ViewEntry, range(length, len(conversation)))]
        self._last_views[self._state.agent] = view, len(conversation)
        return context.render_view(view, conversation, is_recorded=is_recorded)

    def _get_recorded_view(
        self, context: AgentContext, conversation: Sequence[Message]
    ) -> View | None:
        """Return the recorded view of this turn, if the conversation matches the recording."""
        recording, step_index = self._templates.recording, len(self._speakers)
        if not self._is_on_recording or step_index >= len(recording.steps):
            return None
        offset = recording.system_prompt is not None
        if len(conversation) != recording.steps[step_index].start - offset:
            return None
        view = recording.views.get(step_index, create_full_view(len(conversation)))
        if self._plan.context is None:
            return view
        return [
            ViewEntry(None, context.update_quotes(patch, step_index, conversation, self._speakers))
            if position is None and patch
            else ViewEntry(position, patch)
            for position, patch in view
        ]
