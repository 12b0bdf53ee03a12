"""The span model, independent of envelope format and attribute convention."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

from car_core.importers.content import extract_text, read_call, read_result
from car_core.importers.messages import get_langchain_fields, is_message
from car_core.importers.model_calls import ModelCall
from car_core.importers.values import Json, as_dict, decode_embedded_json, get_first, parse_float
from car_core.trace import Message

SpanKind = Literal["model", "tool", "agent", "other"]


@dataclass(frozen=True)
class ToolExecution:
    call: Json
    result: Message | None


@dataclass(eq=False)
class Span:
    trace_id: str
    id: str
    parent_id: str | None
    name: str
    start: float
    end: float
    failed: bool = False
    kind: SpanKind = "other"
    model_call: ModelCall = field(default_factory=ModelCall)
    """The model call. For an agent span, the agent's input and output."""
    tool_execution: ToolExecution | None = None
    graph_node: str | None = None


def parse_timestamp(value: Any) -> float:
    """Convert `value` to Unix seconds, or 0.0 if it is invalid.

    Accepts ISO 8601, or a Unix timestamp in seconds down to nanoseconds.
    """
    timestamp = parse_float(value)
    if timestamp is None:
        try:
            parsed_time = datetime.fromisoformat(value)
            return parsed_time.replace(tzinfo=parsed_time.tzinfo or UTC).timestamp()
        except TypeError, ValueError, OverflowError:
            return 0.0
    while timestamp > 1e11:
        timestamp /= 1000
    return timestamp


def read_tool_execution(
    name: str, call_id: Any, arguments: Any, output: Any, error: str | None = None
) -> ToolExecution:
    """Build a tool call and its result.

    `error` is None on success, else the error message, which may be empty.
    """
    parsed_arguments = decode_embedded_json(arguments)
    if isinstance(parsed_arguments, dict) and isinstance(
        parsed_arguments.get("kwargs"), dict
    ):  # a Python call
        parsed_arguments = parsed_arguments["kwargs"] | (
            {"args": parsed_arguments["args"]} if parsed_arguments.get("args") else {}
        )
    elif isinstance(parsed_arguments, dict) and parsed_arguments.keys() == {"input"}:
        parsed_arguments = parsed_arguments["input"]
    output_fields = as_dict(decode_embedded_json(output))
    fields: Json = {"content": output}
    if is_message(output_fields) or {"content", "tool_call_id"} <= output_fields.keys():
        fields = get_langchain_fields(output_fields)
    elif (
        isinstance(output_fields.get("content"), list) and output_fields.keys() <= _MCP_RESULT_KEYS
    ):
        fields = {"content": output_fields["content"], "is_error": output_fields.get("isError")}
    result = read_result(fields, []) if output is not None or error is not None else None
    if result and error is not None:
        result |= {"is_error": True, "content": result["content"] or extract_text(error, [])}
    call_id = call_id or get_first(fields, "tool_call_id")
    name = name.removeprefix("execute_tool ")
    return ToolExecution(
        read_call({"name": name, "arguments": parsed_arguments, "id": call_id}), result
    )


_MCP_RESULT_KEYS = {"content", "isError", "is_error", "structuredContent", "meta", "_meta"}
