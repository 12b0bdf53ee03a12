"""Infer tool schemas from recorded calls, for logs that contain no schemas."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from car_core.trace.messages import parse_arguments
from car_core.trace.model import Trace

_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_MAX_DEPTH = 6


def infer_schemas(traces: Iterable[Trace]) -> list[dict[str, Any]]:
    """Return one Chat Completions schema per tool called in `traces`.

    An argument is required if every call passes it.
    """
    arguments_by_tool: dict[str, set[str]] = defaultdict(set)
    for trace in traces:
        for message in trace.messages:
            for call in message.get("tool_calls") or ():
                arguments_by_tool[call["function"]["name"]].add(call["function"]["arguments"])
    return [
        {"type": "function", "function": {"name": name, "parameters": _infer_parameters(texts)}}
        for name, texts in sorted(arguments_by_tool.items())
    ]


def _infer_parameters(texts: set[str]) -> dict[str, Any]:
    parsed = [parse_arguments(text) for text in sorted(texts)]
    # Free text is sent as {"input": text}: see `build_chat_history`.
    return _infer_schema(
        [arguments for arguments in parsed if arguments is not None] or [{"input": ""}]
    )


def _infer_schema(values: list[Any], depth: int = 0) -> dict[str, Any]:
    kinds = {_TYPES[type(value)] for value in values}
    if "number" in kinds:
        kinds.discard("integer")
    if kinds <= {"null"} or depth > _MAX_DEPTH:
        return {}
    schema: dict[str, Any] = {"type": min(kinds) if len(kinds) == 1 else sorted(kinds)}
    if "array" in kinds:
        items = [item for value in values if isinstance(value, list) for item in value]
        schema["items"] = _infer_schema(items, depth + 1)
    if "object" in kinds:
        objects = [value for value in values if isinstance(value, dict)]
        fields = defaultdict(list)
        for instance in objects:
            for key, value in instance.items():
                fields[key].append(value)
        schema["properties"] = {
            key: _infer_schema(field_values, depth + 1) for key, field_values in fields.items()
        }
        schema["required"] = [
            key for key, field_values in fields.items() if len(field_values) == len(objects)
        ]
    return schema
