"""Read a span's attributes, under the GenAI conventions (old and new) or OpenInference."""

from typing import Any

from car_core.importers.handoffs import read_graph_node
from car_core.importers.model_calls import (
    ModelCall,
    read_model_call,
    read_tools,
    read_usage,
)
from car_core.importers.settings import read_settings
from car_core.importers.spans.envelopes import RawSpan, build_attribute_tree, get_indexed_items
from car_core.importers.spans.span import Span, SpanKind, read_tool_execution
from car_core.importers.values import (
    Json,
    as_dict,
    decode_embedded_json,
    filter_dicts,
    get_by_path,
    get_first,
    parse_string,
)

_KINDS: dict[str, SpanKind] = {
    **dict.fromkeys(("llm", "chat", "generate_content", "text_completion", "completion"), "model"),
    **dict.fromkeys(("tool", "execute_tool"), "tool"),
    **dict.fromkeys(("agent", "invoke_agent"), "agent"),
}
_KIND_KEYS = (
    "openinference.span.kind",
    "langsmith.span.kind",
    "gen_ai.operation.name",
    "llm.request.type",
    "traceloop.span.kind",
)
_ARGUMENT_PATHS = (
    "gen_ai.tool.call.arguments",
    "gcp.vertex.agent.tool_call_args",
    "tool_arguments",
    "traceloop.entity.input",
    "ai.toolCall.args",
    "input.value",
    "gen_ai.prompt",
)
_RESULT_PATHS = (
    "gen_ai.tool.call.result",
    "gcp.vertex.agent.tool_response",
    "tool_response",
    "traceloop.entity.output",
    "ai.toolCall.result",
    "output.value",
    "gen_ai.completion",
)


def parse_span(raw_span: RawSpan) -> Span:
    span, attributes, events = raw_span
    span.kind = detect_span_kind(attributes)
    if span.kind == "tool":
        events_by_name = dict(events)
        name = get_first(
            attributes, "gen_ai.tool.name", "tool.name", "ai.toolCall.name", "traceloop.entity.name"
        )
        arguments, result = (
            get_first(attributes, *_ARGUMENT_PATHS),
            get_first(attributes, *_RESULT_PATHS),
        )
        reason = get_by_path(events_by_name, "exception.exception.message") or get_by_path(
            attributes, "error.type"
        )
        span.tool_execution = read_tool_execution(
            parse_string(name) or span.name,
            get_first(
                attributes, "gen_ai.tool.call.id", "tool.id", "tool_call.id", "ai.toolCall.id"
            ),
            get_by_path(events_by_name.get("gen_ai.tool.message"), "content")
            if arguments is None
            else arguments,
            get_by_path(events_by_name.get("gen_ai.choice"), "message")
            if result is None
            else result,
            (parse_string(reason) or "") if span.failed else None,
        )
    elif span.kind != "other":
        span.model_call = extract_model_call(attributes, events)
        span.graph_node = read_graph_node(
            get_first(
                attributes, "metadata", "traceloop.association.properties", "langsmith.metadata"
            )
        )
        if span.kind == "agent":
            span.name = (
                parse_string(get_first(attributes, "gen_ai.agent.name", "agent.name")) or span.name
            )
    return span


def detect_span_kind(attributes: Json) -> SpanKind:
    for key in _KIND_KEYS:
        if kind_name := parse_string(get_by_path(attributes, key)):
            return _KINDS.get(kind_name.lower(), "other")
    if get_first(attributes, "gen_ai.tool.name", "ai.toolCall.name"):
        return "tool"
    model_attribute_paths = (
        "gen_ai.request.model",
        "gen_ai.response.model",
        "gen_ai.prompt",
        "gen_ai.input",
    )
    return (
        "model" if get_first(attributes, *model_attribute_paths, "llm.input_messages") else "other"
    )


def extract_model_call(attributes: Json, events: list[tuple[str, Json]]) -> ModelCall:
    """Build a model call from a span's `attributes` and `events`.

    Instrumentations overlap, so each attribute source fills the fields that are still empty.
    """
    genai, llm = as_dict(attributes.get("gen_ai")), as_dict(attributes.get("llm"))
    for name, fields in events:
        if name == "gen_ai.client.inference.operation.details" or name.startswith("gen_ai.content"):
            genai = genai | as_dict(fields.get("gen_ai"))
    embedded_events = [
        build_attribute_tree(event)
        for event in filter_dicts(decode_embedded_json(attributes.get("events")))
    ]
    input_messages, output_messages = _read_event_messages(
        events + [(str(get_by_path(e, "event.name")), e) for e in embedded_events]
    )
    call = read_model_call(
        {
            "system": decode_embedded_json(genai.get("system_instructions")),
            "messages": get_by_path(genai, "input.messages")
            or _read_indexed_messages(genai.get("prompt"))
            or _read_indexed_messages(llm.get("input_messages"))
            or input_messages,
        },
        get_by_path(genai, "output.messages")
        or _read_indexed_messages(genai.get("completion"), "assistant")
        or _read_indexed_messages(llm.get("output_messages"), "assistant")
        or output_messages,
    )
    call.tools = read_tools(
        get_first(genai, "tool.definitions", "request.tools")
        or get_indexed_items(get_by_path(llm, "request.functions"))
        or [get_by_path(tool, "tool.json_schema") for tool in get_indexed_items(llm.get("tools"))]
        or _extract_pydantic_tools(attributes)
    )
    call.model = parse_string(
        get_first(genai, "request.model", "response.model") or llm.get("model_name")
    )
    call.settings = read_settings(genai.get("request"))
    cost = get_first(attributes, "operation.cost", "llm.cost.total")
    call.usage = read_usage(
        _normalize_usage(as_dict(genai.get("usage"))) or llm.get("token_count"), cost
    )
    if parameters := as_dict(decode_embedded_json(llm.get("invocation_parameters"))):
        call.fill_missing_fields(read_model_call(parameters, None))
    for request, response in (
        (get_by_path(attributes, "input.value"), get_by_path(attributes, "output.value")),
        (_as_string(genai.get("prompt")), _as_string(genai.get("completion"))),
        (
            get_first(attributes, _ADK_PREFIX + "llm_request"),
            get_first(attributes, _ADK_PREFIX + "llm_response"),
        ),
        _extract_vercel_exchange(as_dict(attributes.get("ai"))),
        (None, get_by_path(attributes, "pydantic_ai.all_messages")),
    ):
        if (request or response) and not (call.inputs and call.outputs and call.tools):
            call.fill_missing_fields(read_model_call(request, response))
    return call


_ADK_PREFIX = "gcp.vertex.agent."


def _as_string(value: Any) -> str | None:
    return value if isinstance(value, str) else None


def _extract_vercel_exchange(ai: Json) -> tuple[Any, Json | None]:
    text, calls = get_by_path(ai, "response.text"), get_by_path(ai, "response.toolCalls")
    reply = {"role": "assistant", "content": text, "tool_calls": calls}
    return ai.get("prompt"), reply if text or calls else None


def _normalize_usage(usage: Json) -> Json:
    """Map `usage` to the keys of `read_usage`.

    In these conventions the input count includes cached tokens.
    """
    input_tokens = get_first(usage, "input_tokens", "prompt_tokens")
    cached_tokens = get_first(usage, "cache_read.input_tokens", "cache_read_input_tokens")
    return usage | {"prompt_tokens": input_tokens, "cached_tokens": cached_tokens} if usage else {}


def _extract_pydantic_tools(attributes: Json) -> list[Json]:
    parameters = as_dict(decode_embedded_json(attributes.get("model_request_parameters")))
    return filter_dicts(parameters.get("function_tools")) + filter_dicts(
        parameters.get("output_tools")
    )


def _read_indexed_messages(node: Any, default_role: str = "user") -> list[Json]:
    """Read messages from keys such as `gen_ai.prompt.0.role` or
    `llm.input_messages.0.message.role`.
    """
    messages = []
    for entry in get_indexed_items(node):
        message = as_dict(entry.get("message")) or entry
        parts = [part.get("message_content") for part in get_indexed_items(message.get("contents"))]
        calls = [
            as_dict(c.get("tool_call")) or c for c in get_indexed_items(message.get("tool_calls"))
        ]
        if name := message.get("function_call_name"):
            calls.append({"name": name, "arguments": message.get("function_call_arguments_json")})
        content = parts or _decode_content_blocks(message.get("content"))
        role = message.get("role") or default_role
        if role == "thinking":
            role, content = "assistant", [{"type": "thinking", "thinking": content}]
        messages.append(message | {"role": role, "content": content, "tool_calls": calls})
    return messages


def _decode_content_blocks(content: Any) -> Any:
    """Decode `content` if it is a JSON string of content blocks, else return it unchanged."""
    blocks = decode_embedded_json(content)
    kinds = {str(key) for block in filter_dicts(blocks) for key in (block.get("type"), *block)}
    is_blocks = kinds & {"text", "tool_use", "tool_result", "toolUse", "toolResult"}
    return blocks if is_blocks and kinds.isdisjoint(("url", "title", "score")) else content


def _read_event_messages(events: list[tuple[str, Json]]) -> tuple[list[Json], list[Json]]:
    input_messages: list[Json] = []
    output_messages: list[Json] = []
    for name, fields in events:
        body = (
            as_dict(decode_embedded_json(get_first(fields, "gen_ai.event.content", "body")))
            or fields
        )
        if name == "gen_ai.choice" and not output_messages:
            message = decode_embedded_json(body.get("message", body))
            body, role = message if isinstance(message, dict) else {"content": message}, "assistant"
        elif name.startswith("gen_ai.") and name.endswith(".message"):
            role = name.split(".")[1]
        else:
            continue
        content, calls = (
            _decode_content_blocks(body.get("content")),
            decode_embedded_json(body.get("tool_calls")),
        )
        if content is not None or calls:
            message = body | {"role": role, "content": content, "tool_calls": calls}
            (
                output_messages if output_messages or name == "gen_ai.choice" else input_messages
            ).append(message)
    return input_messages, output_messages
