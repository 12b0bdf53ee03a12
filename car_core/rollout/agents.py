"""The agents of a run, and which of them takes the next turn after an action.

Transitions are learned from all runs in the file, so a redrawn handoff can reach an agent that
this run never did.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any

from car_core.models import InfrastructureError
from car_core.trace import Message, Step, Trace
from car_core.trace.handoffs import (
    extract_labels,
    get_handoff_target,
    is_declared_handoff,
    is_output_tool,
    is_tool_call_required,
)
from car_core.trace.requests import RequestConfig

_MIN_PROMPT_SIMILARITY = 0.6
"""A prompt that holds a date or a customer's name differs between the requests of one agent."""
_ROUTE_FIELDS = ("", "route", "next", "goto", "agent", "destination", "intent", "category")


class UnknownHandoffError(InfrastructureError):
    """The action passes the run to an agent whose configuration is in no run of the file."""


@dataclass(eq=False)
class AgentState:
    """One configuration of an agent, as one run recorded it."""

    agent: Agent
    run: Trace
    config: RequestConfig
    first_step: int


@dataclass(frozen=True, eq=False)
class Transition:
    source: AgentState
    step: Step
    target: AgentState | None
    """None if the run ended."""

    @cached_property
    def tool_names(self) -> frozenset[str]:
        return frozenset(call.name for call in self.step.calls)

    @cached_property
    def labels(self) -> dict[str, str]:
        return extract_labels(self.step.message)

    @property
    def destination(self) -> Agent | None:
        return self.target.agent if self.target else None

    @property
    def is_switch(self) -> bool:
        """Whether another agent took the next turn without a message from the user."""
        has_user_reply = any(reply["role"] == "user" for reply in self.step.replies)
        return self.destination not in (None, self.source.agent) and not has_user_reply


@dataclass(eq=False)
class Agent:
    name: str | None
    prompt_words: frozenset[str]
    tool_names: frozenset[str]
    entry: str | None = None
    """The handoff tool or label that led to it, which tells apart agents with similar prompts."""
    states: list[AgentState] = field(default_factory=list)
    transitions: list[Transition] = field(default_factory=list)
    """Those of the replayed run come first."""

    def is_same_agent(self, other: Agent) -> bool:
        if self.name and other.name:
            return self.name == other.name
        if self.prompt_words and self.prompt_words == other.prompt_words:
            return True
        if self.entry:
            return self.entry == other.entry
        shared_count = len(self.prompt_words & other.prompt_words)
        total_count = len(self.prompt_words | other.prompt_words)
        is_similar = shared_count >= _MIN_PROMPT_SIMILARITY * total_count
        return self.tool_names == other.tool_names and is_similar

    @cached_property
    def route_field(self) -> str | None:
        """The label of its output that selects the next agent. None if it is not a router."""
        switches = [t for t in self.transitions if t.is_switch and t.labels]
        if not switches or self.tool_names - {name for t in switches for name in t.tool_names}:
            return None
        calls = [call for transition in switches for call in transition.step.calls]
        has_results = any(call.result is not None for call in calls)
        if any(get_handoff_target(call.name) for call in calls) or (
            has_results and len({transition.destination for transition in switches}) == 1
        ):
            return None  # the tool selects the agent, whatever its arguments
        labelled = [transition for transition in self.transitions if transition.labels]
        for name in sorted(switches[0].labels, key=lambda name: not self._list_choices(name)):
            routes = {(t.labels.get(name), t.destination) for t in labelled}
            is_consistent = len({label for label, _ in routes}) == len(routes)
            if len({destination for _, destination in routes}) > 1:
                if is_consistent:
                    return name
            elif len(routes) == 1 and (
                name.casefold() in _ROUTE_FIELDS or self._list_choices(name)
            ):
                return name
        return None

    def list_unknown_routes(self) -> list[str] | None:
        """Return the router's declared labels that no run shows, or None if it declares none."""
        name = self.route_field or ""
        known_labels = {transition.labels.get(name) for transition in self.transitions}
        choices = self._list_choices(name)
        return [c for c in choices if c.casefold() not in known_labels] if choices else None

    def _list_choices(self, field_name: str) -> list[str]:
        state = self.states[0]
        schemas = [state.config.settings, state.run.list_tools(state.config)]
        return next(_iter_enums(schemas, field_name), [])


class AgentGraph:
    def __init__(self, recording: Trace, configured_tools: Collection[str]) -> None:
        """A tool in `configured_tools` has its behaviour set, so it is no unknown handoff."""
        self.recording = recording
        self.agents: list[Agent] = []
        self.states_by_run: dict[int, list[AgentState]] = {}
        """By `id(run)`, the state of each step."""
        self.step_states = self._add_run(recording)
        transitions = (transition for agent in self.agents for transition in agent.transitions)
        self.step_transitions = sorted(transitions, key=lambda transition: transition.step.index)
        if len(self.agents) > 1 or any(map(is_declared_handoff, self._iter_functions())):
            own_agents = list(self.agents)
            for run in recording.siblings():
                if run.requests and run.id != recording.id and _has_any_agent(run, own_agents):
                    self._add_run(run)
        self.handoffs: dict[str, Transition] = {}
        """The transition of each handoff tool."""
        self.unknown_handoffs = self._find_handoffs() - set(configured_tools)

    def find_transition(
        self, state: AgentState, turn: Message, step_index: int
    ) -> Transition | None:
        """Return the recorded transition that `turn` corresponds to. With None, `state` goes on."""
        agent = state.agent
        tool_names = [call["function"]["name"] for call in turn.get("tool_calls") or ()]
        for name in tool_names:
            if name in agent.tool_names and name in self.handoffs:
                own = [t for t in agent.transitions if t.is_switch and name in t.tool_names]
                return own[0] if own else self.handoffs[name]
            if name in agent.tool_names and name in self.unknown_handoffs:
                raise UnknownHandoffError(describe_unknown_handoff(name))
        if agent.route_field is not None:
            candidates = _find_routes(agent, agent.route_field, turn)
        else:
            candidates = self._find_similar_transitions(agent, frozenset(tool_names))
        return min(
            candidates,
            key=lambda t: (
                t.source is not state,
                t.source.run is not state.run,
                abs(t.step.index - step_index),
            ),
            default=None,
        )

    @cached_property
    def routing_tools(self) -> set[str]:
        """The tools whose only effect is to select the next agent."""
        routers = (agent for agent in self.agents if agent.route_field is not None)
        transitions = (t for router in routers for t in router.transitions if t.is_switch)
        unanswered_calls = (c for t in transitions for c in t.step.calls if c.result is None)
        return {*self.handoffs, *(call.name for call in unanswered_calls)}

    def find_output_tools(self) -> set[str]:
        """Return the tools through which an agent delivers its final answer."""
        functions = self._iter_functions()
        names = {function["name"] for function in functions if is_output_tool(function)}
        for transition in self.step_transitions[-1:]:
            # An agent that must call a tool in every turn can end only by calling one.
            if is_tool_call_required(transition.source.config.settings):
                answered = {call.name for call in self.recording.calls if call.result is not None}
                names |= transition.tool_names - answered - self.unknown_handoffs
        switches = (t for agent in self.agents for t in agent.transitions if t.is_switch)
        return names - {name for transition in switches for name in transition.tool_names}

    def get_next_state(self, state: AgentState, transition: Transition | None) -> AgentState:
        """Return the state after `transition`, from the replayed run if that has the agent."""
        if transition is None or (target := transition.target) is None:
            return state
        if target.agent is state.agent:
            return target if transition.source is state else state
        return target if target.run is self.recording else target.agent.states[0]

    def _find_similar_transitions(self, agent: Agent, names: frozenset[str]) -> list[Transition]:
        if exact := [
            t for t in agent.transitions if t.tool_names == names and (t.target or not names)
        ]:
            return exact
        candidates = [
            t
            for t in agent.transitions
            if names and t.tool_names and t.target and t.tool_names.isdisjoint(self.handoffs)
        ]
        if staying := [transition for transition in candidates if not transition.is_switch]:
            return staying
        # Different tools with one destination are an edge of a graph. One tool may be a handoff.
        return candidates if len({t.tool_names for t in candidates}) > 1 else []

    def _add_run(self, run: Trace) -> list[AgentState]:
        states: dict[int, AgentState] = {}
        step_states = []
        for step_index in range(max(len(run.steps), 1)):
            config_index = run.request_log.get_config_index(step_index)
            if config_index not in states:
                config = run.request_log.configs[config_index]
                candidate = _create_agent(run, config)
                candidate.entry = _find_entry(run.steps[step_index - 1]) if step_index else None
                agent = next(filter(candidate.is_same_agent, self.agents), candidate)
                if agent is candidate:
                    self.agents.append(agent)
                agent.tool_names |= candidate.tool_names
                states[config_index] = AgentState(agent, run, config, step_index)
                agent.states.append(states[config_index])
            step_states.append(states[config_index])
        for step, source, target in zip(
            run.steps, step_states, [*step_states[1:], None], strict=False
        ):
            source.agent.transitions.append(Transition(source, step, target))
        self.states_by_run[id(run)] = step_states
        return step_states

    def _find_handoffs(self) -> set[str]:
        """Fill `handoffs`, and return the handoff tools whose target no run shows."""
        ordinary_tools: set[str] = set()
        for transition in (t for agent in self.agents for t in agent.transitions):
            names = [call.name for call in transition.step.calls if get_handoff_target(call.name)]
            if names and transition.is_switch:
                self.handoffs.setdefault(names[0], transition)  # frameworks ignore further ones
            elif transition.target:
                ordinary_tools.update(names)
        declared_tools = {f["name"] for f in self._iter_functions() if is_declared_handoff(f)}
        return declared_tools - self.handoffs.keys() - ordinary_tools

    def _iter_functions(self) -> Iterator[dict[str, Any]]:
        states = (agent.states[0] for agent in self.agents)
        tools = chain(self.recording.tools, *(s.run.list_tools(s.config) for s in states))
        return (tool["function"] for tool in tools if "function" in tool)


def describe_unknown_handoff(tool_name: str) -> str:
    return (
        f"{tool_name} hands off to an agent that no run in this file shows, so its prompt and "
        f"tools are unknown. Add a run that calls {tool_name} to the file, or set `ends_run` or "
        "`hidden` for that tool in the harness."
    )


def describe_unknown_route(agent: Agent, route: str) -> str:
    return (
        f"No run in this file shows which agent follows when {agent.name or 'the router'} "
        f"chooses {route}. Add a run that takes that route to the file."
    )


def _find_routes(agent: Agent, field_name: str, turn: Message) -> list[Transition]:
    label = extract_labels(turn).get(field_name)
    if routes := [t for t in agent.transitions if t.labels.get(field_name) == label]:
        return routes
    raise UnknownHandoffError(describe_unknown_route(agent, repr(label) if label else "no label"))


def _create_agent(run: Trace, config: RequestConfig) -> Agent:
    prompt = (run.get_system_message(config) or {}).get("content") or ""
    tools = (tool["function"]["name"] for tool in run.list_tools(config) if "function" in tool)
    return Agent(config.agent, frozenset(prompt.split()), frozenset(tools))


def _find_entry(previous_step: Step) -> str | None:
    if not previous_step.calls:
        labels = {} if previous_step.replies else extract_labels(previous_step.message)
        return next(iter(labels.values()), None)
    return next((call.name for call in previous_step.calls if get_handoff_target(call.name)), None)


def _has_any_agent(run: Trace, agents: Collection[Agent]) -> bool:
    candidates = (_create_agent(run, config) for config in run.request_log.configs)
    return any(candidate.is_same_agent(agent) for candidate in candidates for agent in agents)


def _iter_enums(value: Any, field_name: str) -> Iterator[list[str]]:
    """Yield the `enum` of each JSON schema property named `field_name` inside `value`."""
    if isinstance(value, dict):
        schema = value.get(field_name)
        if isinstance(schema, dict) and isinstance(schema.get("enum"), list):
            yield list(map(str, schema["enum"]))
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _iter_enums(item, field_name)
