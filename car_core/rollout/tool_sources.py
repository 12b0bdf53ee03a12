"""Where a rollout's tool results come from: the first `ToolSource` that has one."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from car_core.harness import Tool, is_error_result
from car_core.harness.environment import Environment
from car_core.harness.live import ToolResult, create_invalid_arguments_result, run_tool
from car_core.harness.mcp import McpTool
from car_core.harness.recorded import ToolState
from car_core.harness.simulation import build_tool_prompt
from car_core.models import InfrastructureError, Request
from car_core.rollout.context import ReplayContext
from car_core.rollout.model_caller import ModelCaller
from car_core.rollout.plan import ObservationSource
from car_core.runtime.session import Session
from car_core.trace import Message, ToolCall, parse_arguments

_DEFAULT_TOOL = Tool()


class ToolResultUnavailableError(InfrastructureError):
    """No source has a result for a tool call."""


@dataclass(slots=True)
class ToolRequest:
    context: ReplayContext
    call: ToolCall
    tool: Tool
    """The harness's settings for the called tool."""
    step_index: int
    state: ToolState
    history: Sequence[Message]
    skip_recordings: bool
    """The plan resamples this result, and the simulator can provide it."""

    def has_recorded_success(self) -> bool:
        recorded_call = self.context.recorded_results.find_in_recording(self.state, self.call, 0)
        return recorded_call is not None and not is_error_result(recorded_call)


class ToolSource(Protocol):
    label: ObservationSource | None = None
    """The key under which `Rollout.sources` counts its results. None is not counted."""

    async def get_result(self, request: ToolRequest) -> ToolResult | None:
        """Return the result, or None to pass `request` to the next source."""


class ToolResolver:
    """Provides the tool results of one rollout, and tracks the writes made so far."""

    def __init__(
        self,
        context: ReplayContext,
        session: Session,
        start_step: int,
        environments: Sequence[Environment],
        model_caller: ModelCaller,
        source_counts: Counter[ObservationSource],
    ) -> None:
        self._context = context
        self._environments = environments
        self._source_counts = source_counts
        self._state = context.recorded_results.state_before[start_step]
        self._cache = CachedResultSource()
        self._sources: list[ToolSource] = [
            self._cache,
            HiddenToolSource(),
            FunctionSource(session),
            *map(EnvironmentSource, environments),
            RecordingSource(),
            UnknownToolSource(),
            InvalidArgumentsSource(),
            FixedResultSource(),
            SiblingRunSource(),
            PureToolSource(),
            EndingToolSource(),
            SimulatorSource(model_caller, self._cache),
        ]

    async def resolve_result(
        self, call: ToolCall, step_index: int, history: Sequence[Message], *, resample: bool
    ) -> ToolResult:
        """Return the first source's result. `resample` prefers the simulator to recorded ones."""
        context = self._context
        tool = context.harness.tool_settings.get(call.name, _DEFAULT_TOOL)
        skip_recordings = (
            resample and tool.simulate and tool.result is None and bool(context.tool_simulator)
        )
        request = ToolRequest(
            context, call, tool, step_index, self._state, history, skip_recordings
        )
        for source in self._sources:
            if (result := await source.get_result(request)) is not None:
                self._count_result(source, result)
                self._advance_state(call)
                return result
        raise ToolResultUnavailableError(
            f"Nothing can answer this call to {call.name}, which the recording never made. "
            "Give the tool a fixed result or a function, or name a simulator in the harness."
        )

    async def override_result(self, call: ToolCall, result: ToolResult) -> ToolResult:
        """Apply `call` to the environments, but return `result`."""
        for environment in self._environments:
            await environment.apply_call(call)
        self._cache.results[self._state, call.key] = result
        self._advance_state(call)
        return result

    def _count_result(self, source: ToolSource, result: ToolResult) -> None:
        if source.label:
            self._source_counts[source.label] += 1
        if source.label == "live tool" and result.is_error:
            self._source_counts["tool error"] += 1

    def _advance_state(self, call: ToolCall) -> None:
        self._state = self._context.recorded_results.advance_state(self._state, call)


class CachedResultSource(ToolSource):
    """Repeats an overridden or simulated result until the next write."""

    def __init__(self) -> None:
        self.results: dict[tuple[ToolState, str], ToolResult] = {}

    async def get_result(self, request: ToolRequest) -> ToolResult | None:
        return self.results.get((request.state, request.call.key))


class HiddenToolSource(ToolSource):
    async def get_result(self, request: ToolRequest) -> ToolResult | None:
        return _create_unknown_tool_result(request.call) if request.tool.hidden else None


class FunctionSource(ToolSource):
    label = "live tool"

    def __init__(self, session: Session) -> None:
        self._session = session

    async def get_result(self, request: ToolRequest) -> ToolResult | None:
        function = request.tool.function
        if function is None or isinstance(function, McpTool):  # an `McpEnvironment` runs those
            return None
        callback = self._session.get_callback(function)
        return await run_tool(callback, request.call, request.has_recorded_success)


class EnvironmentSource(ToolSource):
    label = "live tool"

    def __init__(self, environment: Environment) -> None:
        self._environment = environment

    async def get_result(self, request: ToolRequest) -> ToolResult | None:
        return await self._environment.execute_call(request.call, request.has_recorded_success)


class RecordingSource(ToolSource):
    """The recording's result for the same call after the same writes."""

    label = "recording"

    async def get_result(self, request: ToolRequest) -> ToolResult | None:
        if request.skip_recordings:
            return None
        recorded_call = request.context.recorded_results.find_in_recording(
            request.state, request.call, request.step_index
        )
        return ToolResult.from_call(recorded_call) if recorded_call else None


class UnknownToolSource(ToolSource):
    """An error for a tool that the agent invented."""

    async def get_result(self, request: ToolRequest) -> ToolResult | None:
        context, name = request.context, request.call.name
        is_known = name in context.schemas or name in context.harness.tool_settings
        if is_known or not context.has_complete_tool_list:
            return None
        return _create_unknown_tool_result(request.call)


class InvalidArgumentsSource(ToolSource):
    """An error for arguments that are not a JSON object, unless the tool takes free text."""

    async def get_result(self, request: ToolRequest) -> ToolResult | None:
        if parse_arguments(request.call.raw_arguments) is not None:
            return None
        examples = request.context.recorded_results.get_examples(request.call.name)
        if examples and all(parse_arguments(call.raw_arguments) is None for call in examples):
            return None
        return create_invalid_arguments_result(request.call)


class FixedResultSource(ToolSource):
    label = "fixed answer"

    async def get_result(self, request: ToolRequest) -> ToolResult | None:
        return None if request.tool.result is None else ToolResult(request.tool.result)


class SiblingRunSource(ToolSource):
    """The result of the same read after the same writes in another run of the file."""

    label = "other runs"

    async def get_result(self, request: ToolRequest) -> ToolResult | None:
        if request.skip_recordings:
            return None
        recorded_results = request.context.recorded_results
        recorded_call = recorded_results.find_in_sibling_runs(request.state, request.call)
        return ToolResult.from_call(recorded_call) if recorded_call else None


class PureToolSource(ToolSource):
    label = "computed"

    async def get_result(self, request: ToolRequest) -> ToolResult | None:
        result = request.context.recorded_results.compute_pure_result(request.call)
        return None if result is None else ToolResult(result)


class EndingToolSource(ToolSource):
    """An empty result for a tool that ends the run, because the agent never sees it."""

    async def get_result(self, request: ToolRequest) -> ToolResult | None:
        return ToolResult("") if request.call.name in request.context.ending_tools else None


class SimulatorSource(ToolSource):
    label = "simulated tool"

    def __init__(self, model_caller: ModelCaller, cache: CachedResultSource) -> None:
        self._model_caller, self._cache = model_caller, cache

    async def get_result(self, request: ToolRequest) -> ToolResult | None:
        context, call = request.context, request.call
        if context.tool_simulator is None or not request.tool.simulate:
            return None
        examples = context.recorded_results.get_examples(call.name)
        prompt = build_tool_prompt(request.history, call, context.schemas.get(call.name), examples)
        response = await self._model_caller.call_model(context.tool_simulator, Request(prompt))
        result = self._cache.results[request.state, call.key] = ToolResult(response.text)
        return result


def _create_unknown_tool_result(call: ToolCall) -> ToolResult:
    return ToolResult(f"Error: there is no tool named {call.name}.", is_error=True)
