"""Messages are OpenAI chat dicts. This module builds, checks and compares them.

In a trace every message has a `role` (system, user, assistant or tool) and a `content` that is a
string, or None on an assistant turn. Calls are in `tool_calls`, with `arguments` as text. Beside
these a message may have `name` (the speaker, or the tool), `reasoning_content`, `is_error` (on a
tool result), and what a provider needs sent back: `reasoning_details`, `reasoning_items`, `phase`.

These keys are not part of `Trace.id`, so a log keeps the id that release 0.1 gave it:
- `native`: `{"api", "items"}`, a turn's content blocks or Responses items, verbatim and in order.
- `content_parts`: Chat Completions text and image parts. `content` has "[image]" for each image.
- `native_role`: the role of a system message in the request, such as "developer".
- `unhashed_keys`: the names of further keys to exclude, on the message or on its calls.
"""

import hashlib
import json
from collections.abc import Hashable, Mapping
from functools import lru_cache
from typing import Any

from car_core.errors import InputError
from car_core.json_codec import to_json as to_json
from car_core.trace.nesting import parse_json

Message = dict[str, Any]

ROLES = frozenset({"system", "user", "assistant", "tool"})
UNHASHED_KEYS = frozenset({"native", "content_parts", "native_role", "unhashed_keys"})


def compute_hash(*parts: object) -> str:
    """Return a stable 20-character hash of JSON-serializable `parts`. Stored keys depend on it."""
    return hashlib.blake2b(to_json(parts, sort=True), digest_size=10).hexdigest()


def strip_unhashed_keys(message: Message) -> Message:
    if UNHASHED_KEYS.isdisjoint(message):
        return message
    listed_keys = message.get("unhashed_keys")
    keys = [*UNHASHED_KEYS, *(listed_keys if isinstance(listed_keys, list) else ())]
    stripped = {key: value for key, value in message.items() if key not in keys}
    if listed_keys and (calls := stripped.get("tool_calls")):
        stripped["tool_calls"] = [{k: v for k, v in c.items() if k not in keys} for c in calls]
    return stripped


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def parse_arguments(raw: str) -> dict[str, Any] | None:
    """Parse a tool call's arguments. Return None if `raw` is not a JSON object."""
    try:
        parsed = parse_json(raw) if raw.strip() else {}
    except ValueError:
        return None
    return parsed if isinstance(parsed, dict) else None


def extract_json_object(reply: str) -> dict[str, Any]:
    """Return the JSON object in a model's `reply`, ignoring the text around it, or else {}."""
    return parse_arguments(reply[reply.find("{") : reply.rfind("}") + 1]) or {}


@lru_cache(maxsize=4096)
def compute_call_key(name: str, raw_arguments: str) -> str:
    """Return a key for a tool call that ignores the key order and whitespace of its arguments."""
    arguments = parse_arguments(raw_arguments)
    return name + (raw_arguments if arguments is None else to_json(arguments, sort=True).decode())


def make_tool_call(name: str, arguments: object = None, call_id: str = "") -> dict[str, Any]:
    """Return one entry for an assistant message's `tool_calls`."""
    text = "{}" if arguments is None else as_text(arguments)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}


def make_assistant_message(text: str | None = None, *calls: dict[str, Any]) -> Message:
    message: Message = {"role": "assistant", "content": text}
    if calls:
        message["tool_calls"] = list(calls)
    return message


def get_comparison_key(message: Message) -> Hashable:
    """Return a key of the message's role, content, reasoning and tool calls, without call ids."""
    calls = message.get("tool_calls") or ()
    return (
        message["role"],
        message.get("content") or "",
        message.get("reasoning_content") or "",
        *[(call["function"]["name"], call["function"]["arguments"]) for call in calls],
    )


def clean_message(raw: object) -> Message:
    """Normalize `raw` to the format in the module docstring. A conforming dict is not copied."""
    if not isinstance(raw, dict):
        if not hasattr(raw, "model_dump"):
            raise InputError(f"a message must be a dict with a role, not {type(raw).__name__}")
        return clean_message(raw.model_dump(exclude_none=True))
    role, content, calls = raw.get("role"), raw.get("content"), raw.get("tool_calls")
    if role == "developer":
        return clean_message({**raw, "role": "system"})
    if not isinstance(role, str) or role not in ROLES:
        raise InputError(f"its role must be system, user, assistant or tool, not {role!r:.40}")
    if not isinstance(content, str) and not (content is None and role == "assistant"):
        raw = {**raw, "content": _flatten_content(content)}
    if calls:
        if not isinstance(calls, list):
            raise InputError("its tool_calls must be a list")
        if not all(map(_is_clean_call, calls)):
            raw = {**raw, "tool_calls": [_clean_call(call) for call in calls]}
    return raw


def _flatten_content(content: object) -> str:
    if isinstance(content, list) and all(isinstance(p, dict) and "type" in p for p in content):
        return "\n".join(as_text(part.get("text", f"[{part['type']}]")) for part in content)
    return "" if content is None else as_text(content)


def _is_clean_call(call: Any) -> bool:
    try:
        function = call["function"]
        return type(call["id"]) is type(function["name"]) is type(function["arguments"]) is str
    except KeyError, TypeError:
        return False


def _clean_call(call: object) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not (isinstance(call, Mapping) and isinstance(function, Mapping) and function.get("name")):
        raise InputError("each tool call needs a function with a name")
    call_id = str(call.get("id") or "")
    return {**call, **make_tool_call(str(function["name"]), function.get("arguments"), call_id)}
