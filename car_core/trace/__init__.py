"""Recorded runs: messages, steps, tool calls and the native file."""

from car_core.json_codec import to_json
from car_core.trace.history import build_chat_history
from car_core.trace.messages import (
    Message,
    as_text,
    clean_message,
    compute_call_key,
    compute_hash,
    extract_json_object,
    get_comparison_key,
    make_assistant_message,
    make_tool_call,
    parse_arguments,
)
from car_core.trace.model import Trace, Usage, describe_action, truncate_text
from car_core.trace.native import save
from car_core.trace.requests import RecordedRequest
from car_core.trace.steps import Step, ToolCall, compute_action_key
from car_core.trace.tool_kinds import ToolKind, guess_kind
from car_core.trace.transcript import format_message, format_transcript

__all__ = [
    "Message",
    "RecordedRequest",
    "Step",
    "ToolCall",
    "ToolKind",
    "Trace",
    "Usage",
    "as_text",
    "build_chat_history",
    "clean_message",
    "compute_action_key",
    "compute_call_key",
    "compute_hash",
    "describe_action",
    "extract_json_object",
    "format_message",
    "format_transcript",
    "get_comparison_key",
    "guess_kind",
    "make_assistant_message",
    "make_tool_call",
    "parse_arguments",
    "save",
    "to_json",
    "truncate_text",
]
