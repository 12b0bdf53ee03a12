"""Read the settings of a model request."""

import re
from typing import Any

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
from car_core.trace.requests import Api
from car_core.trace.secrets import is_secret_name

_DEFAULTS = {"top_p": 1, "frequency_penalty": 0, "presence_penalty": 0}
_NON_SETTING_FIELDS = {
    *("model", "messages", "input", "contents", "system", "instructions", "tools", "functions"),
    *("system_instruction", "systemInstruction", "stream", "stream_options", "seed", "n"),
    *("previous_response_id", "conversation", "anthropic_version"),
    *("mcp_servers", "api_base", "base_url", "headers", "extra_headers", "extra_query"),
}
"""The content of a request, fields of one call, and fields that may hold a credential."""
_SHARED_FIELDS = ("temperature", "top_p", "tool_choice", "service_tier")
_FIELDS_BY_API: dict[Api, tuple[str, ...]] = {
    # `read_settings` reads the other Chat Completions fields.
    "chat": (
        *("tool_choice", "verbosity", "top_k", "min_p", "repetition_penalty", "logit_bias"),
        *("chat_template_kwargs", "provider"),
    ),
    "responses": (
        *_SHARED_FIELDS,
        *("max_output_tokens", "reasoning", "text", "parallel_tool_calls", "truncation"),
    ),
    "messages": (
        *_SHARED_FIELDS,
        *("max_tokens", "top_k", "stop_sequences", "thinking", "output_config"),
        "context_management",
    ),
    "ollama": ("options", "think", "format"),
    "gemini": ("generationConfig", "toolConfig", "safetySettings"),
}
_GEMINI_CONTENT_FIELDS = ("systemInstruction", "tools", "httpOptions", "automaticFunctionCalling")


def detect_api(body: Json) -> Api:
    """Return the API whose field names the request `body` uses."""
    if "contents" in body or "generationConfig" in body:
        return "gemini"
    if "messages" not in body and "input" in body and "model" in body:
        return "responses"
    if as_dict(body.get("options")) or "think" in body:
        return "ollama"
    tools = filter_dicts(body.get("tools"))
    if any("function" in tool for tool in tools):
        return "chat"
    is_anthropic = (
        any("input_schema" in tool for tool in tools)
        or ("system" in body and "max_tokens" in body)
        or ("claude" in str(body.get("model")) and bool(get_first(body, *_ANTHROPIC_ONLY_FIELDS)))
    )
    return "messages" if is_anthropic else "chat"


_ANTHROPIC_ONLY_FIELDS = ("thinking", "output_config", "stop_sequences")


def read_request_settings(body: Json, api: Api, *, is_verbatim: bool) -> Json:
    """Return the settings of `body` under their names in `api`.

    If `is_verbatim` is False, `body` may also hold a library's own arguments, so only known fields
    are read.
    """
    if api == "gemini" and (config := as_dict(body.get("config"))):  # the Python SDK's arguments
        config = {_to_camel_case(name): value for name, value in drop_empty(**config).items()}
        body = {name: config.pop(name) for name in _FIELDS_BY_API[api] if name in config}
        body["generationConfig"] = {
            name: value for name, value in config.items() if name not in _GEMINI_CONTENT_FIELDS
        }
    if not is_verbatim:
        body = as_dict(body.get("extra_body")) | body
        body = drop_empty(**{name: body[name] for name in _FIELDS_BY_API[api] if name in body})
    if api == "chat" and not is_verbatim:
        return {name: value for name, value in body.items() if _is_chat_value(name, value)}
    return {
        name: value
        for name, value in body.items()
        if name not in _NON_SETTING_FIELDS and not (isinstance(value, str) and is_secret_name(name))
    }


def _is_chat_value(name: str, value: object) -> bool:
    """Whether `value` is valid in a request body. Libraries use these names for other things."""
    if name == "tool_choice":
        return value == "none" or "function" in as_dict(value)
    return isinstance(value, dict) or name != "provider"


def _to_camel_case(name: str) -> str:
    return re.sub(r"_([a-z])", lambda match: match[1].upper(), name)


def read_settings(raw: Any) -> Json:
    """Return the common settings of `raw` under their Chat Completions names."""
    fields = as_dict(decode_embedded_json(raw))
    if fields.keys() <= {"messages"}:
        return {}
    for nested in ("options", "config", "generationConfig", "inferenceConfig"):
        fields = as_dict(fields.get(nested)) | fields
    stop = decode_embedded_json(get_first(fields, "stop", "stop_sequences", "stop_seqs"))
    effort = parse_string(get_first(fields, "reasoning_effort", "reasoning.effort", "effort")) or ""
    settings = drop_empty(
        temperature=parse_float(fields.get("temperature")),
        top_p=parse_float(get_first(fields, "top_p", "topP")),
        frequency_penalty=parse_float(fields.get("frequency_penalty")),
        presence_penalty=parse_float(fields.get("presence_penalty")),
        max_tokens=parse_int(get_first(fields, "max_tokens", "max_output_tokens", "maxTokens"))
        or None,
        max_completion_tokens=parse_int(fields.get("max_completion_tokens")) or None,
        stop=[text for text in as_list(stop) or [stop] if text and isinstance(text, str)],
        reasoning_effort=effort if effort.isalpha() else None,
        response_format=as_dict(fields.get("response_format")),
        parallel_tool_calls=False if fields.get("parallel_tool_calls") is False else None,
        tool_choice="required" if fields.get("tool_choice") == "required" else None,
    )
    return {key: value for key, value in settings.items() if _DEFAULTS.get(key) != value}
