"""Saved conversations: OpenAI Chat and Responses, Anthropic and LangChain messages."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from car_core.errors import InputError
from car_core.importers.labels import extract_user_labels
from car_core.importers.messages import (
    ITEM_TYPES,
    get_langchain_fields,
    is_conversation,
    is_langchain,
    is_message,
)
from car_core.importers.model_calls import (
    aggregate_usage,
    extract_usage,
    get_model_name,
    read_model_call,
)
from car_core.importers.outcomes import convert_reward_to_outcome
from car_core.importers.request_log import attach_requests
from car_core.importers.source import Format, Source
from car_core.importers.values import (
    Json,
    as_dict,
    as_list,
    decode_embedded_json,
    drop_empty,
    filter_dicts,
    get_by_path,
    get_first,
    parse_int,
    parse_string,
)
from car_core.trace import Trace

_HISTORY_PATHS = (
    *("messages", "input", "values.messages", "channel_values.messages", "data", "items"),
    *("conversation", "conversations", "history", "trajectory", "contents"),
)
_CONSUMED_KEYS = (
    *("messages", "model", "system", "system_prompt", "instructions"),
    *("task_id", "instance_id", "trial", "reward", "win", "passed", "success", "resolved"),
)
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking", "server_tool_use")
_RESPONSES_BLOCKS = ("input_text", "output_text")


def detect_dialect(request: Json, items: list[Any]) -> str:
    messages = filter_dicts(items)
    if any(map(is_langchain, messages)):
        return "langchain"
    blocks = [block.get("type") for m in messages for block in filter_dicts(m.get("content"))]
    if (
        any(kind in _ANTHROPIC_BLOCKS for kind in blocks)
        or any("input_schema" in tool for tool in filter_dicts(request.get("tools")))
        or any("stop_reason" in message for message in messages)
        or not request.keys().isdisjoint(("system", "anthropic_version"))
    ):
        return "anthropic"
    if (
        any(kind in _RESPONSES_BLOCKS for kind in blocks)
        or any(parse_string(m.get("type")) in ITEM_TYPES for m in messages)
        or ("input" in request and "messages" not in request)
    ):
        return "openai_responses"
    return "openai_chat"


def _find_history(record: Json) -> list[Any] | None:
    for path in _HISTORY_PATHS:
        candidate = (
            decode_embedded_json(get_first(record, path))
            if path == "messages"
            else get_first(record, path)
        )
        if is_conversation(candidate):
            return as_list(candidate)
    return None


def _is_response(record: Json) -> bool:
    return is_message(get_by_path(record, "choices.0.message")) or is_conversation(
        record.get("output")
    )


def _matches_record(record: Json) -> bool:
    return (
        _find_history(record) is not None
        or _is_response(record)
        or not record.keys().isdisjoint(("responses_create_params", "answer_generation"))
        or ("$schemaVersion" in record and "original_input" in record)
        or ("model" in record and isinstance(record.get("input"), str))
        or record.get("type") == "message"
    )


def _extract_exchange(record: Json, notes: list[str]) -> tuple[Json, Json]:
    """Return the request and response bodies in `record`, for any supported wrapper format."""
    if "responses_create_params" in record:  # NeMo Gym
        return as_dict(record["responses_create_params"]), as_dict(record.get("response"))
    if "answer_generation" in record:  # ToolBench
        generation = as_dict(record["answer_generation"])
        histories = as_list(generation.get("train_messages")) or [generation.get("query")]
        notes.append("Branches that the search abandoned were left out.")
        return {"messages": histories[-1], "functions": generation.get("function")}, {}
    if "original_input" in record:  # the Agents SDK's run state
        original_input = record["original_input"]
        generated_items = filter_dicts(record.get("generated_items"))
        items = [
            i.get("raw_item") for i in generated_items if i.get("type") != "tool_approval_item"
        ]
        return {"input": [*(as_list(original_input) or [original_input]), *items]}, {}
    if is_message(record):
        return {}, record
    history = _find_history(record)
    if history and record.get("object") == "list":
        if record.get("has_more"):
            notes.append("The listing has more pages, which the file does not hold.")
        if (
            get_by_path(history, "0.role") not in _OPENING_ROLES
            and as_dict(history[-1]).get("role") in _OPENING_ROLES
        ):
            history = history[::-1]  # listings are newest first by default
    response = record if _is_response(record) else as_dict(record.get("response"))
    return record | ({"messages": history} if history else {}), response


def _get_extra_fields(record: Json) -> Json:
    """Return the unconsumed non-dict fields of a `record` that has `messages`.

    Other provider bodies store user fields only in `metadata`.
    """
    if "messages" not in record:
        return {}
    return {k: v for k, v in record.items() if k not in _CONSUMED_KEYS and not isinstance(v, dict)}


_OPENING_ROLES = ("system", "developer", "user")


def _read_traces(record: Json, source: Source) -> Iterator[Trace]:
    notes: list[str] = []
    request, response = _extract_exchange(record, notes)
    call = read_model_call(request, response or None)
    if not call.inputs and not call.outputs:
        raise InputError("It holds no messages. Export the conversation itself.")
    if call.previous_response_id:
        notes.append("It continues a response stored by the provider, which the log lacks.")
    items = as_list(get_first(request, "messages", "input")) + as_list(response.get("output"))
    replies = [get_langchain_fields(item) for item in filter_dicts(items)]
    replies = [reply for reply in replies if extract_usage(reply) or get_model_name(reply)]
    verdict = get_first(record, "win", "passed", "success", "resolved")
    trace = Trace(
        call.inputs + call.outputs,
        tools=call.tools,
        model=call.model or next(filter(None, map(get_model_name, replies)), None),
        settings=call.settings,
        task_id=parse_string(get_first(record, "task_id", "instance_id")),
        trial=parse_int(record.get("trial")),
        format=detect_dialect(request, [*items, response]),
        notes=(*call.notes, *notes),
        metadata=extract_user_labels(_get_extra_fields(record), record.get("metadata")),
        **convert_reward_to_outcome(record.get("reward"))
        or drop_empty(passed=verdict if isinstance(verdict, bool) else None),
    )
    usage = aggregate_usage([call.usage] if call.usage else map(extract_usage, replies))
    if usage and len(trace.steps) > 1 and (call.usage or len(replies) < len(trace.steps)):
        usage.pop("first_prompt_tokens", None)  # the count is of a later prompt
    if call.request_settings:
        trace = attach_requests(trace, [(call, None)])
    yield replace(trace, **usage) if usage else trace


FORMAT = Format(_matches_record, _read_traces)
