"""Recognize the actions that pass a run to another agent, and the tools that end it."""

import re
from typing import Any

from car_core.trace.messages import Message, as_text, parse_arguments

_HANDOFF_NAME = re.compile(r"(?i)(?:transfer(?:_back)?|hand_?off)_to_(.+)")
_HANDOFF_DESCRIPTION = re.compile(r"Handoff to (?!.*\bhuman)|Ask agent '")
_OUTPUT_TOOL_NAME = re.compile(r"final_(result(_\w+)?|answer)")
_OUTPUT_TOOL_DESCRIPTION = "The final response which ends this conversation"
_LABEL = re.compile(r"""[\s"'`*]*([^\W\d][\w-]{0,39})[\s"'`*.]*""")


def get_handoff_target(tool_name: str) -> str | None:
    """Return "billing" for `transfer_to_billing`, and None for a name of another form."""
    match = _HANDOFF_NAME.fullmatch(tool_name)
    return match[1] if match else None


def is_declared_handoff(function: dict[str, Any]) -> bool:
    """Whether the schema `function` has the name and description that agent frameworks generate.

    The name alone is ambiguous, as in `transfer_to_savings`.
    """
    description = str(function.get("description"))
    return bool(get_handoff_target(function["name"]) and _HANDOFF_DESCRIPTION.match(description))


def is_output_tool(function: dict[str, Any]) -> bool:
    """Whether the schema `function` is that of a framework's tool for the final answer."""
    return bool(
        _OUTPUT_TOOL_NAME.fullmatch(function["name"])
        or str(function.get("description")).endswith(_OUTPUT_TOOL_DESCRIPTION)
    )


def is_tool_call_required(settings: dict[str, Any]) -> bool:
    tool_choice = settings.get("tool_choice")
    mode = tool_choice.get("type") if isinstance(tool_choice, dict) else tool_choice
    return mode in ("required", "any", "function", "tool")


def extract_labels(turn: Message) -> dict[str, str]:
    """Return the one-word values by which `turn` could select a route, by field name.

    They are its whole text (under the name ""), or the fields of its JSON text or its only call.
    """
    calls = turn.get("tool_calls") or ()
    if len(calls) > 1:
        return {}
    text = calls[0]["function"]["arguments"] if calls else turn.get("content") or ""
    values = parse_arguments(text) if text.lstrip().startswith("{") else {"": text}
    return {
        name: match[1].casefold()
        for name, value in (values or {}).items()
        if isinstance(value, str | bool) and (match := _LABEL.fullmatch(as_text(value)))
    }
