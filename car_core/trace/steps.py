"""Split messages into steps: one assistant turn with its tool results and user replies."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from car_core.trace.messages import Message, compute_call_key, parse_arguments
from car_core.trace.shell_commands import ShellCommand, analyze_shell_call


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    raw_arguments: str
    result: str | None = None
    """None if the log has no result for the call."""
    is_error: bool = False
    result_position: int | None = None
    """The index of the result in `Trace.messages`."""

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """The parsed arguments, or an empty dict if `raw_arguments` is not a JSON object."""
        return parse_arguments(self.raw_arguments) or {}

    @cached_property
    def key(self) -> str:
        return compute_call_key(self.name, self.raw_arguments)

    @cached_property
    def shell_command(self) -> ShellCommand:
        return analyze_shell_call(self.name, self.raw_arguments)


@dataclass(frozen=True)
class Step:
    index: int
    start: int
    """The index of the assistant message in `Trace.messages`. Its prompt is `messages[:start]`."""
    end: int
    message: Message
    calls: tuple[ToolCall, ...]
    replies: tuple[Message, ...]
    """The following messages other than tool results: user replies and system notices."""

    @property
    def text(self) -> str:
        return self.message.get("content") or ""

    @property
    def reasoning(self) -> str:
        return str(self.message.get("reasoning_content") or "")

    @property
    def speaker(self) -> str | None:
        """The agent's name, in a multi-agent log."""
        return self.message.get("name")


def compute_action_key(message: Message) -> tuple[str, ...]:
    """Return a key for the tool calls of `message` that ignores their order and the text."""
    functions = (call["function"] for call in message.get("tool_calls") or ())
    return tuple(sorted(compute_call_key(f["name"], f["arguments"]) for f in functions))


def split_steps(
    messages: Sequence[Message], opening: int = 0, first_index: int = 0
) -> tuple[Step, ...]:
    """Return the steps from `messages[opening]` on, numbered from `first_index`."""
    starts = [i for i in range(opening, len(messages)) if messages[i]["role"] == "assistant"]
    ends = [*starts[1:], len(messages)]
    return tuple(
        _build_step(messages, index, start, end)
        for index, (start, end) in enumerate(zip(starts, ends, strict=False), first_index)
    )


def _build_step(messages: Sequence[Message], index: int, start: int, end: int) -> Step:
    raw_calls = messages[start].get("tool_calls") or ()
    result_indices: dict[int, int] = {}
    replies = []
    pending_calls = dict(enumerate(raw_calls))
    for message_index in range(start + 1, end):
        message = messages[message_index]
        call_index = (
            _match_result_to_call(pending_calls, message) if message["role"] == "tool" else None
        )
        if call_index is None:
            replies.append(message)
        else:
            result_indices[call_index] = message_index
            del pending_calls[call_index]
    calls = []
    for call_index, call in enumerate(raw_calls):
        function, result_index = call["function"], result_indices.get(call_index)
        result = {} if result_index is None else messages[result_index]
        calls.append(
            ToolCall(
                call["id"],
                function["name"],
                function["arguments"],
                result.get("content"),
                bool(result.get("is_error")),
                result_index,
            )
        )
    return Step(index, start, end, messages[start], tuple(calls), tuple(replies))


def _match_result_to_call(pending_calls: dict[int, dict[str, Any]], result: Message) -> int | None:
    """Return the index of the pending call that `result` belongs to, or None.

    Real logs repeat and omit call ids, so match by id, then by name, then by order.
    """
    call_id, name = result.get("tool_call_id"), result.get("name")
    for call_index, call in pending_calls.items():
        if call_id and call["id"] == call_id:
            return call_index
    for call_index, call in pending_calls.items():
        if call["function"]["name"] == name:
            return call_index
    return next(iter(pending_calls), None)
