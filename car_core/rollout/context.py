"""Precomputed data shared by all rollouts of one recording under one harness."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from car_core.harness import Harness, SimulatedUser, build_tool_schemas
from car_core.harness.mcp import McpServer, McpTool
from car_core.harness.model import SAMPLING_SETTINGS, strip_agent_settings
from car_core.harness.recorded import RecordedResults
from car_core.models import AnyModel, Model, Request, as_model
from car_core.rollout.plan import Plan, get_message_prefix
from car_core.rollout.requests import AgentTracker, Departure, RequestTemplates
from car_core.trace import Message, Step, ToolKind, Trace, compute_action_key, get_comparison_key
from car_core.trace.history_cache import HistoryCachePool
from car_core.trace.messages import UNHASHED_KEYS

_MIN_IDENTIFIER_LENGTH = 3


class ReplayContext:
    def __init__(self, recording: Trace, harness: Harness) -> None:
        self.harness = harness
        self.trace = trace = harness.apply_system_prompt(recording)
        self.steps = trace.steps
        self.policy = harness.resolve_policy(trace)
        self.max_steps = harness.max_steps or max(2 * len(self.steps), len(self.steps) + 10)
        self.requests = RequestTemplates(recording, harness)
        graph = self.requests.graph
        routing_kinds: dict[str, ToolKind] = dict.fromkeys(graph.routing_tools, "neutral")
        self.recorded_results = RecordedResults(trace, routing_kinds | harness.kinds)
        self.action_keys = [compute_action_key(step.message) for step in self.steps]
        self.comparison_keys = [get_comparison_key(step.message) for step in self.steps]
        self.switch_steps = {t.step.index for t in graph.step_transitions if t.is_switch}
        """The indices of the steps after which another agent took the turn."""
        self.text_only_steps = [
            step for step in self.steps if not step.calls and step.index not in self.switch_steps
        ]
        """The steps with no tool call, after which the user may reply."""
        overrides = {
            n: t.ends_run for n, t in harness.tool_settings.items() if t.ends_run is not None
        }
        self.output_tools = graph.find_output_tools() - overrides.keys() - {*trace.ending_tools}
        """The tools that deliver the final answer. One that returns an error does not end a run."""
        ends_run_by_tool = (
            dict.fromkeys([*trace.ending_tools, *self.output_tools], True) | overrides
        )
        self.ending_tools = {name for name, ends_run in ends_run_by_tool.items() if ends_run}
        self.history_caches = HistoryCachePool()
        self._context_values: dict[int, list[str]] = {}

    def find_step(self, index: int) -> Step | None:
        """Return the recorded step at `index`, or None past the end of the recording."""
        return self.steps[index] if index < len(self.steps) else None

    def iter_text_only_steps(self, start_step: int) -> Iterator[Step]:
        steps = self.text_only_steps
        start = bisect_left(steps, start_step, key=lambda step: step.index)
        return (steps[index] for index in range(start, len(steps)))

    @cached_property
    def mcp_tools_by_server(self) -> dict[McpServer, dict[str, McpTool]]:
        tools_by_server: dict[McpServer, dict[str, McpTool]] = {}
        for name, tool in self.harness.tool_settings.items():
            if isinstance(tool.function, McpTool):
                tools_by_server.setdefault(tool.function.server, {})[name] = tool.function
        return tools_by_server

    @cached_property
    def tools(self) -> list[dict[str, Any]]:
        return build_tool_schemas(self.trace, self.harness)

    @cached_property
    def schemas(self) -> dict[str, dict[str, Any]]:
        """By name, the tools of every agent that a rollout can reach."""
        agents = self.requests.graph.agents[1:]
        other_tools = [t for agent in agents for t in self.requests.get_tools(agent.states[0])]
        return {tool["function"]["name"]: tool["function"] for tool in other_tools + self.tools}

    @property
    def departures(self) -> list[Departure]:
        return self.requests.departures

    def build_step_request(self, step_index: int) -> tuple[AnyModel, Request]:
        """Return the model and the request of a redraw of the step at `step_index`."""
        prefix = get_message_prefix(self.trace, step_index)
        return AgentTracker(self.requests, Plan(step_index)).build_request(prefix)

    def list_request_changes(self) -> list[object]:
        """Return what rollouts depend on that release 0.1 did not send, for their storage keys.

        It is empty where the requests are the same, so that those rollouts are still reused.
        """
        trace, log = self.trace, self.trace.request_log
        changes: list[object] = [*sorted(self.output_tools)]
        if not self.requests.is_constant:
            changes.append(log)
        if isinstance(self.policy, Model):
            settings = log.configs[0].settings
            if settings != {k: v for k, v in trace.settings.items() if k in SAMPLING_SETTINGS}:
                changes.append(settings)
            changes += [
                t for t in trace.tools if "native" in t or t.get("function", {}).get("strict")
            ]
            changes += [m for m in trace.messages if not UNHASHED_KEYS.isdisjoint(m)]
        return changes

    @cached_property
    def has_live_tools(self) -> bool:
        harness = self.harness
        return bool(harness.environment or any(t.function for t in harness.tool_settings.values()))

    @cached_property
    def unanswered_final_action(self) -> tuple[str, ...] | None:
        """The last step's action key if the recording lacks one of its results, otherwise None."""
        has_missing_result = self.steps and any(
            call.result is None for call in self.steps[-1].calls
        )
        return self.action_keys[-1] if has_missing_result else None

    @cached_property
    def has_complete_tool_list(self) -> bool:
        """True if a call to a tool outside `schemas` can be treated as a call to a nonexistent
        tool.
        """
        harness, trace = self.harness, self.trace
        is_declared = bool(trace.tools) and not trace.tools_inferred
        is_listed = is_declared or (self.has_live_tools and not harness.simulator)
        return is_listed or isinstance(self.policy, Model)

    @cached_property
    def tool_simulator(self) -> AnyModel | None:
        simulator = self.harness.simulator
        return (
            None
            if simulator is False
            else as_model(simulator)
            if simulator
            else self._default_simulator
        )

    @cached_property
    def user_simulator(self) -> AnyModel | None:
        user = self.harness.user
        if isinstance(user, SimulatedUser):
            return as_model(user.model) if user.model else self._default_simulator
        return self._default_simulator if user is None and self.is_conversation else None

    @cached_property
    def user_brief(self) -> str | None:
        user = self.harness.user
        return (user.brief if isinstance(user, SimulatedUser) else None) or self.trace.user_brief

    @cached_property
    def is_conversation(self) -> bool:
        return any(step.replies for step in self.text_only_steps)

    @cached_property
    def user_turns(self) -> list[str]:
        replies = (reply for step in self.steps for reply in step.replies)
        return [self.trace.request, *(r["content"] for r in replies if r["role"] == "user")]

    @property
    def _default_simulator(self) -> Model | None:
        return strip_agent_settings(self.policy) if isinstance(self.policy, Model) else None

    def is_step_consistent(self, step: Step, messages: Sequence[Message]) -> bool:
        """Return True if the recorded `step` can plausibly follow `messages`.

        The last message must have the same role as in the recording, and each string argument that
        occurs in the recorded prefix must also occur in `messages`.
        """
        if not step.start or not messages:
            return True
        if messages[-1]["role"] != self.trace.messages[step.start - 1]["role"]:
            return False
        if step.index not in self._context_values:
            values = (value for call in step.calls for value in call.arguments.values())
            texts = (v for v in values if isinstance(v, str) and len(v) >= _MIN_IDENTIFIER_LENGTH)
            recorded_prefix = self.trace.messages[: step.start]
            self._context_values[step.index] = [
                text for text in texts if _contains_text(recorded_prefix, text)
            ]
        context_values = self._context_values[step.index]
        return not context_values or all(_contains_text(messages, text) for text in context_values)


def _contains_text(messages: Sequence[Message], text: str) -> bool:
    return any(text in (message.get("content") or "") for message in reversed(messages))
