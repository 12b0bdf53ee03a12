"""Parse one model request and its response, in any provider's format."""

import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from car_core.importers.content import extract_text
from car_core.importers.messages import (
    get_langchain_fields,
    is_langchain,
    is_message,
    read_messages,
)
from car_core.importers.settings import detect_api, read_request_settings, read_settings
from car_core.importers.values import (
    Json,
    as_dict,
    as_list,
    decode_embedded_json,
    drop_empty,
    filter_dicts,
    get_first,
    parse_float,
    parse_int,
    parse_string,
)
from car_core.trace import Message, Usage, as_text, make_assistant_message
from car_core.trace.requests import Api

_HISTORY_PATHS = ("messages", "input", "contents", "prompt", "prompts")
_SYSTEM_PROMPT_PATHS = (
    "system",
    "system_prompt",
    "instructions",
    "system_instruction",
    "systemInstruction",
    "config.system_instruction",
)
_TOOL_PATHS = ("tools", "functions", "config.tools", "toolConfig.tools")
_REPLY_PATHS = (
    "choices.0.message",
    "generations.0.0.message",
    "generations.0.message",
    "candidates.0.content",
    "output.message",
    "choices.0.text",
    "generations.0.0.text",
    "generations.0.text",
    "output",
    "message",
    "messages",
    "content",
    "completion",
)
_USAGE_PATHS = ("usage", "usage_metadata", "usageMetadata", "response_metadata.token_usage")
_SCHEMA_PATHS = ("parameters", "input_schema", "inputSchema.json", "inputSchema", "params")
_TYPE_NAME = re.compile(r'"type": "[A-Z]+"')


@dataclass
class ModelCall:
    inputs: list[Message] = field(default_factory=list)
    outputs: list[Message] = field(default_factory=list)
    tools: list[Json] = field(default_factory=list)
    model: str | None = None
    settings: Json = field(default_factory=dict)
    usage: Usage | None = None
    notes: list[str] = field(default_factory=list)
    response_id: str | None = None
    previous_response_id: str | None = None
    """The id of an earlier response whose history the provider prepended on the server."""
    conversation_id: str | None = None
    """The id of a conversation whose history the provider prepended on the server."""
    api: Api = "chat"
    request_settings: Json = field(default_factory=dict)
    """The request's settings under their names in `api`."""
    is_verbatim: bool = False
    """It was read from the HTTP bodies, so what it lacks was not sent."""
    agent: str | None = None
    graph_run: Hashable = None
    """Identifies the invocation of the graph in which `agent` is a node."""

    @property
    def is_complete(self) -> bool:
        """Whether a missing system prompt or tool list means that the request had none."""
        return self.is_verbatim or (self.graph_run is not None and bool(self.inputs))

    @property
    def system_prompt(self) -> str | None:
        has_system_message = self.inputs and self.inputs[0]["role"] == "system"
        return self.inputs[0]["content"] if has_system_message else None

    def fill_missing_fields(self, other: ModelCall) -> ModelCall:
        """Fill empty fields from `other`, another record of the same call, and return self."""
        self.inputs = prepend_system_prompt(
            self.inputs or other.inputs, self.system_prompt or other.system_prompt
        )
        self.outputs = self.outputs or other.outputs
        self.tools = self.tools or other.tools
        self.model = self.model or other.model
        self.settings = other.settings | self.settings
        if self.api == "chat" and not self.request_settings:
            self.api, self.request_settings = other.api, other.request_settings
        self.usage = self.usage or other.usage
        self.response_id = self.response_id or other.response_id
        self.previous_response_id = self.previous_response_id or other.previous_response_id
        return self


def read_model_call(request: Any, response: Any, verbatim_api: Api | None = None) -> ModelCall:
    """Parse a model call.

    `request` and `response` may each be a provider's body, a list of messages, one message or plain
    text. Pass `verbatim_api` if they are the HTTP bodies of that API.
    """
    request, response = decode_embedded_json(request), decode_embedded_json(response)
    request_body, response_body = as_dict(request), as_dict(response)
    if "args" in request_body:  # a traced Python function
        request_body = request_body | as_dict(request_body.get("kwargs"))
    call = ModelCall(api=verbatim_api or detect_api(request_body), is_verbatim=bool(verbatim_api))
    history = (
        decode_embedded_json(get_first(request_body, *_HISTORY_PATHS))
        if request_body and not is_message(request_body)
        else request
    )
    if history and isinstance(history, list) and isinstance(history[0], list):
        history = history[0]  # LangChain sends a batch of one
    inline_schemas = []
    if isinstance(history, list):  # LangGraph's callback appends the schemas as tool messages
        inline_schemas = [item["content"] for item in history if _is_schema_message(item)]
        history = [item for item in history if not _is_schema_message(item)]
    system = get_first(request_body, *_SYSTEM_PROMPT_PATHS) or response_body.get("instructions")
    prompt = extract_text(as_dict(system).get("parts", system), call.notes)
    call.inputs = prepend_system_prompt(
        read_messages(history or None, call.notes, verbatim_api), prompt
    )
    reply = (
        get_first(response_body, *_REPLY_PATHS)
        if response_body and not is_message(response_body)
        else response
    )
    call.outputs = _read_reply(response_body or None if reply is None else reply, call.notes)
    if call.outputs and call.outputs[0]["role"] in ("system", "user"):  # the whole conversation
        input_messages = list(
            takewhile(lambda message: message["role"] != "assistant", call.outputs)
        )
        call.inputs, call.outputs = (
            prepend_system_prompt(input_messages, call.system_prompt),
            call.outputs[len(input_messages) :],
        )
    call.tools = read_tools(
        get_first(request_body, *_TOOL_PATHS) or response_body.get("tools") or inline_schemas
    )
    response_fields = get_langchain_fields(reply) if is_langchain(as_dict(reply)) else response_body
    call.model = parse_string(
        get_first(request_body, "model", "model_name", "modelId")
    ) or get_model_name(response_fields)
    call.settings = read_settings(response_body) | read_settings(request_body)
    call.request_settings = read_request_settings(
        request_body, call.api, is_verbatim=call.is_verbatim
    )
    if call.api == "responses":
        call.conversation_id = parse_string(
            get_first(request_body, "conversation.id", "conversation")
        )
    call.usage = extract_usage(response_fields) or extract_usage(response_body)
    call.response_id = parse_string(response_body.get("id"))
    call.previous_response_id = parse_string(
        request_body.get("previous_response_id") or response_body.get("previous_response_id")
    )
    return call


def prepend_system_prompt(messages: list[Message], prompt: str | None) -> list[Message]:
    """Return `messages` with the system message `prompt` prepended, unless `prompt` is empty or
    already first.
    """
    opening = (message["content"] for message in messages[:1] if message["role"] == "system")
    if not prompt or prompt in opening:
        return messages
    return [{"role": "system", "content": prompt}, *messages]


def get_model_name(reply: Json) -> str | None:
    return parse_string(
        get_first(reply, "model", "response_metadata.model_name", "response_metadata.model")
    )


def extract_usage(reply: Json) -> Usage | None:
    return read_usage(get_first(reply, *_USAGE_PATHS))


def read_tools(raw: Any) -> list[Json]:
    """Convert `raw` to Chat Completions tool schemas.

    Provider-executed tools have no schema and are omitted.
    """
    tools = {}
    for entry in filter_dicts(
        [decode_embedded_json(raw_tool) for raw_tool in as_list(decode_embedded_json(raw))]
    ):
        group = get_first(entry, "function_declarations", "functionDeclarations", "tools")
        for tool in filter_dicts(group) or [
            as_dict(get_first(entry, "function", "toolSpec")) or entry
        ]:
            name = parse_string(tool.get("name"))
            schema = as_dict(
                decode_embedded_json(get_first(tool, *_SCHEMA_PATHS, "parameters_json_schema"))
            )
            if not name or not (schema or tool.get("type") in (None, "function", "custom")):
                continue
            if not schema and "format" in tool:  # a Responses tool that takes free text
                schema = {"type": "object", "properties": {"input": {"type": "string"}}}
            function = drop_empty(
                name=name, description=parse_string(get_first(tool, "description", "doc"))
            )
            if schema.get("type") == "OBJECT":  # Gemini writes its types in capitals
                schema = as_dict(
                    decode_embedded_json(_TYPE_NAME.sub(lambda m: m[0].lower(), as_text(schema)))
                )
            function["parameters"] = schema or {"type": "object", "properties": {}}
            if isinstance(tool.get("strict"), bool):
                function["strict"] = tool["strict"]
            tools[name] = {"type": "function", "function": function}
            if tool.get("type") == "custom" and "input_schema" not in tool:
                tools[name]["native"] = tool
            if annotations := as_dict(tool.get("annotations") or entry.get("annotations")):
                tools[name]["annotations"] = annotations
    return list(tools.values())


def read_usage(raw: Any, cost: Any = None) -> Usage | None:
    fields = as_dict(raw)
    if not fields and cost is None:
        return None

    def get_token_count(*paths: str) -> int:
        return parse_int(get_first(fields, *paths)) or 0

    prompt_tokens = get_token_count(
        "prompt_tokens", "prompt_token_count", "promptTokenCount", "prompt"
    )
    input_tokens = prompt_tokens or get_token_count("input_tokens", "inputTokens", "input")
    output_tokens = get_token_count(
        *("completion_tokens", "output_tokens", "outputTokens", "output", "completion"),
        *("candidates_token_count", "candidatesTokenCount"),
    ) + get_token_count("thoughts_token_count", "thoughtsTokenCount")
    # Anthropic, Inspect and Langfuse exclude cached tokens from the input count.
    cache_read_tokens = get_token_count(
        "cache_read_input_tokens", "input_tokens_cache_read", "input_cache_read"
    )
    cache_read_tokens = cache_read_tokens or get_token_count("input_cached_tokens")
    cache_write_tokens = get_token_count("cache_creation_input_tokens", "input_tokens_cache_write")
    if not prompt_tokens and input_tokens + output_tokens != get_token_count(
        "total_tokens", "total"
    ):
        input_tokens += cache_read_tokens + cache_write_tokens
    cached_tokens = cache_read_tokens or get_token_count(
        *("cached_tokens", "cached_input_tokens", "prompt_tokens_details.cached_tokens"),
        *("input_tokens_details.cached_tokens", "input_token_details.cache_read"),
        *("prompt_details.cache_read", "cached_content_token_count", "cachedContentTokenCount"),
    )
    total_cost = (
        parse_float(get_first(fields, "cost", "cost_usd", "total_cost") if cost is None else cost)
        or None
    )
    return (
        Usage(input_tokens, output_tokens, cached_tokens, total_cost)
        if input_tokens or output_tokens or total_cost
        else None
    )


def aggregate_usage(call_usages: Iterable[Usage | None]) -> Json:
    """Return a trace's `usage` and `first_prompt_tokens` fields from `call_usages`, which must be
    in call order.
    """
    usages = list(call_usages)
    recorded_usages = [usage for usage in usages if usage]
    first_prompt_tokens = usages[0].input_tokens if usages and usages[0] else 0
    return drop_empty(
        usage=sum(recorded_usages, Usage()) if recorded_usages else None,
        first_prompt_tokens=first_prompt_tokens or None,
    )


def _is_schema_message(item: Any) -> bool:
    if not isinstance(item, dict) or item.get("role") != "tool" or item.get("tool_call_id"):
        return False
    content = as_dict(item.get("content"))
    return content.get("type") == "function" or {"name", "input_schema"} <= content.keys()


def _read_reply(reply: Any, notes: list[str]) -> list[Message]:
    if not reply:
        return []
    items = reply if isinstance(reply, list) else [reply]
    if any(map(is_message, items)):
        return read_messages(items, notes)
    if isinstance(reply, dict) and not reply.keys().isdisjoint(("tool_calls", "parts")):
        return read_messages(reply | {"role": "assistant"}, notes)
    if isinstance(reply, dict):  # a structured answer
        return [make_assistant_message(as_text(reply))]
    return read_messages({"role": "assistant", "content": reply}, notes)
