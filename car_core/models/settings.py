"""Merge a request's recorded settings with a model's own, under the field names of one API.

Settings are flat here: `reasoning.effort` stands for `{"reasoning": {"effort": ...}}`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from car_core.models.base import Api, Model, Request

_NESTED_FIELDS = frozenset({"generationConfig", "options", "output_config", "reasoning", "text"})
_APIS: tuple[Api, ...] = ("chat", "responses", "messages", "ollama", "gemini")
_PATH_ROWS = (
    ("temperature", "temperature", "temperature", "options.temperature", "temperature"),
    ("top_p", "top_p", "top_p", "options.top_p", "topP"),
    ("top_k", None, "top_k", "options.top_k", "topK"),
    ("max_tokens", "max_output_tokens", "max_tokens", "options.num_predict", "maxOutputTokens"),
    ("stop", None, "stop_sequences", "options.stop", "stopSequences"),
    ("presence_penalty", None, None, "options.presence_penalty", "presencePenalty"),
    ("frequency_penalty", None, None, "options.frequency_penalty", "frequencyPenalty"),
    ("reasoning_effort", "reasoning.effort", "output_config.effort", None, None),
    ("verbosity", "text.verbosity", None, None, None),
    ("parallel_tool_calls", "parallel_tool_calls", None, None, None),
    ("service_tier", "service_tier", None, None, None),
    ("tool_choice", "tool_choice", "tool_choice", None, None),
    ("response_format", "text.format", "output_config.format", "format", None),
)
"""Each row is one setting's path in each of `_APIS`."""
_PATHS = {
    api: {row[0]: path for row in _PATH_ROWS if (path := row[index])}
    for index, api in enumerate(_APIS)
}
_CHAT_NAMES = {
    api: {path: name for name, path in paths.items()} | {"max_completion_tokens": "max_tokens"}
    for api, paths in _PATHS.items()
}
_PER_CALL_FIELDS = frozenset(
    {
        "background",
        "conversation",
        "input",
        "instructions",
        "messages",
        "model",
        "n",
        "options.seed",
        "previous_response_id",
        "seed",
        "stream",
        "stream_options",
        "system",
        "tools",
    }
)
"""Recorded fields that the client sets itself, or that refer to the recorded call."""
_UNSAFE_FIELDS = frozenset(
    {"api_base", "api_key", "base_url", "container", "extra_headers", "headers", "mcp_servers"}
)
"""Recorded fields that would let a trace choose an address or run real tools."""
_BOOKKEEPING_FIELDS = frozenset(
    {
        "cache_control",
        "include",
        "keep_alive",
        "logprobs",
        "metadata",
        "prompt_cache_key",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
        "top_logprobs",
        "user",
    }
)
"""Fields that do not affect the reply, so their removal is not reported."""


@dataclass
class Settings:
    values: dict[str, Any] = field(default_factory=dict)
    dropped: list[str] = field(default_factory=list)

    def drop(self, path: str) -> None:
        self.values.pop(path, None)
        if path not in _BOOKKEEPING_FIELDS | _PER_CALL_FIELDS:
            self.dropped.append(path)

    def to_body(self) -> dict[str, Any]:
        body: dict[str, Any] = {}
        for path, value in self.values.items():
            parent, _, name = path.partition(".")
            if name and parent in _NESTED_FIELDS:
                body.setdefault(parent, {})[name] = value
            else:
                body[path] = value
        return body


def get_setting_path(api: Api, chat_name: str) -> str | None:
    """Return the path in `api` of the Chat Completions setting `chat_name`, if it has one."""
    return _PATHS[api].get(chat_name)


def get_output_limit(model: Model, request: Request) -> int | None:
    """Return the highest limit on output tokens that `model` or the recording sets."""
    values = resolve_settings(model, request, "chat").values
    limits = (value for path, value in values.items() if is_output_limit(path))
    return max((limit for limit in limits if isinstance(limit, int) and limit > 0), default=None)


def is_output_limit(path: str) -> bool:
    return any(names.get(path) == "max_tokens" for names in _CHAT_NAMES.values())


def resolve_settings(model: Model, request: Request, api: Api) -> Settings:
    """Return the recorded settings, overridden by the fields of `model` and then its `extra`."""
    settings = Settings()
    for path, value in _flatten(request.settings).items():
        if value is None or path in _PER_CALL_FIELDS:
            continue
        if path in _UNSAFE_FIELDS or _has_url(path, value):
            settings.drop(path)
        elif request.api == api:
            settings.values[path] = value
        else:
            _translate_setting(settings, path, value, request.api, api)
    own_values = {"temperature": model.temperature, "top_p": model.top_p}
    for name, value in (own_values | {"max_tokens": model.max_tokens}).items():
        if value is not None:
            is_renamed = name == "max_tokens" and "max_completion_tokens" in settings.values
            settings.values["max_completion_tokens" if is_renamed else _PATHS[api][name]] = value
    for path, value in _flatten(model.extra).items():
        # `extra` may use a Chat Completions name, such as `reasoning_effort`, with any API.
        chat_name = _CHAT_NAMES["chat"].get(path, "")
        is_translated = api != "chat" and chat_name != "tool_choice"
        if is_translated and get_setting_path(api, chat_name) not in (None, path):
            _translate_setting(settings, path, value, "chat", api)
        else:
            settings.values[path] = value
    _drop_unusable_tool_settings(settings, request)
    return settings


def build_response_format(schema: dict[str, Any], api: Api) -> Any:
    """Return the value of the `response_format` setting of `api` that asks for `schema`."""
    if api == "ollama":
        return schema
    strict_schema = _close_schema(schema)
    definition = {"name": "answer", "schema": strict_schema, "strict": True}
    return _convert_response_format({"type": "json_schema", "json_schema": definition}, "chat", api)


def _has_url(path: str, value: object) -> bool:
    """Whether a setting that no API defines holds a URL, which a gateway might contact."""
    return not any(path in names for names in _CHAT_NAMES.values()) and "://" in str(value)


def _close_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Return `schema` in the subset that strict structured output accepts."""
    closed_schema = dict(schema)
    if "enum" in schema and all(isinstance(value, str) for value in schema["enum"]):
        closed_schema.setdefault("type", "string")
    if "items" in schema:
        closed_schema["items"] = _close_schema(schema["items"])
    if "properties" in schema:
        properties = {name: _close_schema(value) for name, value in schema["properties"].items()}
        closed_schema |= {"properties": properties, "required": list(properties)}
        closed_schema["additionalProperties"] = False
    return closed_schema


def _flatten(body: Mapping[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in body.items():
        if name in _NESTED_FIELDS and isinstance(value, Mapping):
            values |= {f"{name}.{key}": item for key, item in value.items()}
        else:
            values[name] = value
    return values


def _translate_setting(settings: Settings, path: str, value: Any, source: Api, target: Api) -> None:
    path = path.removeprefix("generationConfig.")
    chat_name = _CHAT_NAMES[source].get(path, "")
    if chat_name == "tool_choice":
        if isinstance(value, dict) and value.get("disable_parallel_tool_use"):
            _translate_setting(settings, "parallel_tool_calls", False, "chat", target)
        value = _convert_tool_choice(value, target)
    elif chat_name == "response_format":
        value = _convert_response_format(value, source, target)
    elif chat_name == "stop" and isinstance(value, str):
        value = [value]
    elif chat_name == "max_tokens" and isinstance(value, int) and value < 0:
        return  # Ollama's value for no limit
    if (target_path := get_setting_path(target, chat_name)) and value is not None:
        settings.values[target_path] = value
    elif value != "auto":
        settings.drop(path)


def _get_forced_tool(choice: Any) -> str | None:
    if not isinstance(choice, dict):
        return None
    function = choice.get("function")
    name = function.get("name") if isinstance(function, dict) else choice.get("name")
    return name if isinstance(name, str) else None


def _convert_tool_choice(choice: Any, target: Api) -> Any:
    if name := _get_forced_tool(choice):
        if target == "chat":
            return {"type": "function", "function": {"name": name}}
        return {"type": "tool" if target == "messages" else "function", "name": name}
    mode = choice.get("type") if isinstance(choice, dict) else choice
    if mode not in ("auto", "none", "any", "required"):
        return None
    if target == "messages":
        return {"type": "any" if mode == "required" else mode}
    return "required" if mode == "any" else mode


def _convert_response_format(value: Any, source: Api, target: Api) -> Any:
    if source == "ollama":
        value = {"type": "json_object"} if value == "json" else {"schema": value}
    if not isinstance(value, dict):
        return None
    definition = value.get("json_schema", value)
    if not isinstance(definition, dict) or "schema" not in definition:
        if target == "ollama":
            return "json" if value.get("type") == "json_object" else None
        return None if target == "messages" else value
    if target == "ollama":
        return definition["schema"]
    if target == "messages":
        return {"type": "json_schema", "schema": definition["schema"]}
    fields = {"name": "answer"} | {key: item for key, item in definition.items() if key != "type"}
    return {"type": "json_schema", **({"json_schema": fields} if target == "chat" else fields)}


def _drop_unusable_tool_settings(settings: Settings, request: Request) -> None:
    """Servers refuse tool settings with no tools, and a forced tool that is not offered."""
    if not request.tools:
        settings.values.pop("tool_choice", None)
        settings.values.pop("parallel_tool_calls", None)
        return
    name = _get_forced_tool(settings.values.get("tool_choice"))
    if name and all(tool["function"]["name"] != name for tool in request.tools):
        settings.drop("tool_choice")
