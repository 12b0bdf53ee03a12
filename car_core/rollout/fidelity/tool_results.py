"""Play the recorded calls on the harness's live tools, and compare the results."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import dataclass

from car_core.harness import Tool, is_error_result
from car_core.harness.environment import Environment
from car_core.harness.live import ToolResult, run_tool
from car_core.harness.mcp import McpServer, McpTool
from car_core.rollout.context import ReplayContext
from car_core.rollout.fidelity.noise import matches_apart_from_noise, normalize_result
from car_core.rollout.fidelity.report import FidelityFinding, describe_acceptance, format_diff
from car_core.rollout.runner import create_environments
from car_core.runtime.session import Session
from car_core.text import format_count
from car_core.trace import ToolCall, truncate_text

_MAX_PLAYS = 3
"""Plays continue only while a result differs. Two plays of a random tool often agree by chance."""


@dataclass(frozen=True)
class ResultComparison:
    compared_count: int = 0
    finding: FidelityFinding | None = None
    problem: str = ""
    """The error message, if the tools could not be played."""


async def compare_tool_results(
    context: ReplayContext, session: Session, start_step: int | None
) -> ResultComparison:
    """Play what rollouts from `start_step` would run. None stands for rollouts from every step."""
    calls = _select_calls(context, start_step)
    live_results: dict[int, list[ToolResult]] = {}
    differing_indices: list[int] = []
    for _ in range(_MAX_PLAYS if calls else 0):
        for index, result in (await _play_calls(context, session, calls)).items():
            live_results.setdefault(index, []).append(result)
        differing_indices = [
            index
            for index, results in live_results.items()
            if not _matches_recording(calls[index][1], results)
        ]
        if not differing_indices:
            break
    if not differing_indices:
        return ResultComparison(len(live_results))
    step, call = calls[differing_indices[0]]
    texts = call.result or "", live_results[differing_indices[0]][0].content
    finding = FidelityFinding(
        "tool_results",
        "error",
        f"At step {step}, {truncate_text(call.name, 60)} returns another result than the recorded "
        f"one. Differences: {len(differing_indices)} in "
        f"{format_count(len(live_results), 'result')}.",
        f"tool results differ from step {step}",
        "Restore the state that the run started from, such as its commit or database, or let the "
        f"recording answer that tool. {describe_acceptance('tool_results')}",
        step,
        format_diff(*map(normalize_result, texts)),
    )
    return ResultComparison(len(live_results), finding)


def _select_calls(context: ReplayContext, start_step: int | None) -> list[tuple[int, ToolCall]]:
    """Return the recorded calls to play, each with its step index.

    A write is played only where restoring a rollout's prefix repeats it: on the environment, or on
    the rollout's own MCP connection before a later call to it. The calls after any other live
    write are left out, since they may depend on it.
    """
    harness = context.harness
    calls = [(step.index, call) for step in context.steps for call in step.calls]
    last_step_by_server: dict[McpServer, int] = {
        function.server: step
        for step, call in calls
        if isinstance(function := _get_tool(context, call).function, McpTool)
    }
    selected_calls = []
    for step, call in calls:
        function = _get_tool(context, call).function
        is_kept = start_step is None or step < start_step
        if context.trace.get_call_kind(call, harness.kinds) in ("read", "neutral"):
            # Restoring a prefix calls no tool's function.
            if function is None or isinstance(function, McpTool) or step >= (start_step or 0):
                selected_calls.append((step, call))
            continue
        if isinstance(function, McpTool):
            server = function.server
            is_repeated = server.has_state_per_connection and step < last_step_by_server[server]
        elif function is None and harness.environment is None:
            continue  # no live tool receives it
        else:
            is_repeated = function is None
        if not (is_repeated and is_kept):
            break
        selected_calls.append((step, call))
    return selected_calls


def _get_tool(context: ReplayContext, call: ToolCall) -> Tool:
    return context.harness.tool_settings.get(call.name) or Tool()


async def _play_calls(
    context: ReplayContext, session: Session, calls: list[tuple[int, ToolCall]]
) -> dict[int, ToolResult]:
    """Return the live results that the agent would see, by index in `calls`."""
    results, is_closing = {}, False

    async def play() -> None:
        nonlocal is_closing
        async with AsyncExitStack() as exit_stack:
            environments = create_environments(context, session)
            for environment in environments:
                exit_stack.push_async_callback(environment.aclose)
                await environment.open()
            for index, (_, call) in enumerate(calls):
                result = await _execute_call(_get_tool(context, call), call, environments, session)
                if result and call.result is not None and call.name not in context.ending_tools:
                    results[index] = result
            is_closing = True

    task = asyncio.create_task(play())
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        if not is_closing:  # a cancellation must not interrupt `aclose`
            task.cancel()
        await asyncio.wait([task])
        raise
    return results


async def _execute_call(
    tool: Tool, call: ToolCall, environments: list[Environment], session: Session
) -> ToolResult | None:
    if tool.hidden:
        for environment in environments:
            await environment.apply_call(call)
        return None
    if tool.function and not isinstance(tool.function, McpTool):
        return await run_tool(session.get_callback(tool.function), call, lambda: False)
    for environment in environments:
        if result := await environment.execute_call(call, lambda: False):
            return result
    return None


def _matches_recording(call: ToolCall, results: list[ToolResult]) -> bool:
    if is_error_result(call) and any(result.is_error for result in results):
        return True  # each framework words an exception in its own way
    return matches_apart_from_noise(call.result or "", [result.content for result in results])
