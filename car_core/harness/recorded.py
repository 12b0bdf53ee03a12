"""Look up tool results in the recording and in other runs from the same file."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property

from car_core.harness.pure_tools import PureTool, infer_pure_tool
from car_core.trace import ToolCall, ToolKind, Trace

type ToolState = tuple[int, str | None]
"""A hash of the ordered writes so far, and the shell's working directory if a command has set it.

A recorded result is valid only in the same state.
"""

INITIAL_STATE: ToolState = (0, None)
_MAX_EXAMPLES = 3


class RecordedResults:
    def __init__(self, trace: Trace, kinds: Mapping[str, ToolKind]) -> None:
        self._trace, self._kinds = trace, kinds
        self._recorded_calls: dict[tuple[ToolState, str], list[tuple[int, ToolCall]]] = defaultdict(
            list
        )
        self._pure_tools: dict[str, PureTool | None] = {}
        self.state_before = [INITIAL_STATE]
        """The state before each step, followed by the final state."""
        for step in trace.steps:
            state = self.state_before[-1]
            for call in step.calls:
                if call.result is not None:
                    self._recorded_calls[self._get_cache_key(state, call)].append(
                        (step.index, call)
                    )
                state = self.advance_state(state, call)
            self.state_before.append(state)

    def advance_state(self, state: ToolState, call: ToolCall) -> ToolState:
        """Return the state after `call`."""
        write_hash, directory = state[0], call.shell_command.directory or state[1]
        if self._trace.get_call_kind(call, self._kinds) in ("read", "neutral"):
            return write_hash, directory
        return hash((write_hash, directory, call.key)), directory

    def find_in_recording(
        self, state: ToolState, call: ToolCall, step_index: int
    ) -> ToolCall | None:
        """Return the recorded call that equals `call` in `state`, or None.

        If it was repeated, as in polling, return the first at or after `step_index`, or else the
        last.
        """
        candidates = self._recorded_calls.get(self._get_cache_key(state, call))
        if not candidates:
            return None
        index = bisect_left(candidates, step_index, key=lambda candidate: candidate[0])
        return candidates[min(index, len(candidates) - 1)][1]

    def find_in_sibling_runs(self, state: ToolState, call: ToolCall) -> ToolCall | None:
        return self._consistent_reads.get(self._get_cache_key(state, call))

    def get_examples(self, name: str) -> list[ToolCall]:
        """Return the first recorded calls of the tool `name`, for the simulator's prompt."""
        return self._calls_by_tool.get(name, [])[:_MAX_EXAMPLES]

    def compute_pure_result(self, call: ToolCall) -> str | None:
        """Return the result of a call to a scratchpad or a calculator, or None."""
        if self._trace.get_tool_kind(call.name, self._kinds) != "neutral":
            return None
        if call.name not in self._pure_tools:
            recorded_calls = self._calls_by_tool.get(call.name, [])
            self._pure_tools[call.name] = infer_pure_tool(call.name, recorded_calls)
        pure_tool = self._pure_tools[call.name]
        return pure_tool(call) if pure_tool else None

    def _get_cache_key(self, state: ToolState, call: ToolCall) -> tuple[ToolState, str]:
        if self._trace.get_tool_kind(call.name, self._kinds) == "neutral":
            return INITIAL_STATE, call.key
        return (state[0], call.shell_command.directory or state[1]), call.key

    def _iterate_reads(self, run: Trace) -> Iterator[tuple[tuple[ToolState, str], ToolCall]]:
        # Another task's shell commands read other files.
        is_same_task = (run.task_id, run.request) == (self._trace.task_id, self._trace.request)
        state = INITIAL_STATE
        for call in run.calls:
            kind = (
                self._trace.get_call_kind(call, self._kinds)
                if is_same_task
                else self._trace.get_tool_kind(call.name, self._kinds)
            )
            if kind in ("read", "neutral") and call.result is not None:
                yield self._get_cache_key(state, call), call
            state = self.advance_state(state, call)

    @cached_property
    def _sibling_runs(self) -> list[Trace]:
        prompt = self._trace.system_prompt
        return [run for run in self._trace.siblings() if run.system_prompt == prompt]

    @cached_property
    def _consistent_reads(self) -> dict[tuple[ToolState, str], ToolCall | None]:
        reads: dict[tuple[ToolState, str], ToolCall | None] = {}
        inconsistent_tools = set()
        for run in (self._trace, *self._sibling_runs):
            for cache_key, call in self._iterate_reads(run):
                previous_call = reads.setdefault(cache_key, call)
                if previous_call is not None and previous_call.result != call.result:
                    reads[cache_key] = None
                    inconsistent_tools.add(call.name)
        # Exclude tools that returned different results for the same call and state.
        return {
            cache_key: c for cache_key, c in reads.items() if c and c.name not in inconsistent_tools
        }

    @cached_property
    def _calls_by_tool(self) -> dict[str, list[ToolCall]]:
        calls_by_tool: dict[str, list[ToolCall]] = defaultdict(list)
        for run in (self._trace, *self._sibling_runs):
            for call in run.calls:
                if call.result is not None:
                    calls_by_tool[call.name].append(call)
        return calls_by_tool
