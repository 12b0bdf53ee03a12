"""Format a conversation as plain text, for prompts such as a judge's or a simulator's."""

from collections.abc import Iterable

from car_core.trace.messages import Message

_SPEAKERS = {"system": "Instructions", "user": "User", "assistant": "Agent", "tool": "Tool result"}


def format_message(message: Message) -> str:
    speaker = _SPEAKERS[message["role"]]
    if message.get("name"):
        speaker += f" ({message['name']})"
    calls = (call["function"] for call in message.get("tool_calls") or ())
    lines = [f"{speaker} calls {call['name']} {call['arguments']}" for call in calls]
    if message.get("content") or not lines:
        lines.insert(0, f"{speaker}: {message.get('content') or ''}")
    return "\n".join(lines)


def format_transcript(messages: Iterable[Message]) -> str:
    return "\n".join(map(format_message, messages))
