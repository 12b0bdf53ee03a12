"""Read a conversation: OpenAI chat, Responses items, Anthropic, LangChain or GenAI messages."""

from collections.abc import Iterator
from typing import Any

from car_core.importers.content import (
    PROVIDER_TOOLS_NOTE,
    extract_reasoning_text,
    read_call,
    read_content,
    read_result,
)
from car_core.importers.native_content import (
    is_native_redundant,
    merge_native_items,
    read_anthropic_blocks,
    read_image_part,
)
from car_core.importers.values import (
    Json,
    as_dict,
    as_list,
    decode_embedded_json,
    drop_empty,
    filter_dicts,
    get_by_path,
    get_first,
    parse_string,
)
from car_core.trace import Message, make_assistant_message
from car_core.trace.requests import Api

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "ai", "model", "agent", "gpt", "tool-call"), "assistant"),
    **dict.fromkeys(("tool", "function", "tool-response", "observation", "ipython"), "tool"),
}
_LANGCHAIN_TYPES = {"system", "human", "ai", "tool", "function", "chat"}
_CALL_ITEMS = {
    "function_call",
    "custom_tool_call",
    "local_shell_call",
    "shell_call",
    "apply_patch_call",
    "computer_call",
    "tool_search_call",
}
_RESULT_ITEMS = {f"{kind}_output" for kind in _CALL_ITEMS} | {
    "function_call_result",
    "tool_search_output",
}
ITEM_TYPES = _CALL_ITEMS | _RESULT_ITEMS | {"reasoning"}
"""The Responses items that are not messages."""


def is_message(value: object) -> bool:
    if not isinstance(value, dict) or "messages" in value:
        return False
    has_role = isinstance(value.get("role"), str) or ("from" in value and "value" in value)
    if has_role and not value.keys().isdisjoint(("content", "parts", "value", "tool_calls")):
        return True
    return (
        parse_string(value.get("role")) in _ROLES
        or _get_item_type(value) in ITEM_TYPES
        or is_langchain(value)
    )


def is_conversation(value: object) -> bool:
    head = as_list(value)[:20]
    return bool(head) and 2 * sum(map(is_message, head)) >= len(head)


def is_langchain(value: Json) -> bool:
    return "role" not in value and _get_langchain_type(value) in _LANGCHAIN_TYPES


def get_langchain_fields(value: Json) -> Json:
    """Return the fields of a LangChain message from `kwargs`, `data` or the top level.

    No LangChain class is instantiated.
    """
    return as_dict(get_first(value, "kwargs", "data")) or value


def read_messages(raw: Any, notes: list[str], verbatim_api: Api | None = None) -> list[Message]:
    """Convert `raw` to trace messages, merging split turns and ordering each tool result after the
    turn that called it. Warnings are appended to `notes`.

    Pass `verbatim_api` if `raw` is from an HTTP request to that API.
    """
    turns: list[list[Message]] = [[]]
    turn_by_call_id: dict[str, list[Message]] = {}
    for item in raw if isinstance(raw, list) else [] if raw is None else [raw]:
        for message in _read_item(item, notes):
            if isinstance(item, dict) and (verbatim_api or "type" in item):
                _keep_native_form(message, item, verbatim_api)
            last_turn = turns[-1]
            if message["role"] == "tool":
                turn_by_call_id.pop(message["tool_call_id"], last_turn).append(message)
            elif message["role"] != "assistant":
                last_turn.append(message)
            else:
                calls = message.get("tool_calls", ())
                if last_turn and _is_same_turn(last_turn[-1], message, item):
                    extend_turn(last_turn[-1], message)
                else:
                    turns.append([message])
                turn_by_call_id.update((call["id"], turns[-1]) for call in calls if call["id"])
    messages = [message for turn in turns for message in turn]
    for message in () if verbatim_api else messages:
        if "native" in message and is_native_redundant(message["native"]):
            del message["native"]
    return messages


def _keep_native_form(message: Message, item: Json, verbatim_api: Api | None) -> None:
    kind, role = _get_item_type(item), message["role"]
    if role == "system" and verbatim_api == "responses":
        message["native_role"] = item.get("role")
    elif role == "assistant" and (
        verbatim_api == "responses"
        or kind == "reasoning"
        or (kind in _CALL_ITEMS and "call_id" in item)
        or (kind == "message" and get_by_path(item, "content.0.type") == "output_text")
    ):
        message["native"] = {"api": "responses", "items": [item]}


def extend_turn(turn: Message, continuation: Message) -> None:
    native = merge_native_items(turn, continuation)
    for key, value in continuation.items():
        if key in ("content", "reasoning_content") and turn.get(key) and value:
            turn[key] += "\n\n" + value
        elif key in ("tool_calls", "reasoning_items") and key in turn:
            turn[key] += value
        elif value:
            turn[key] = value
    if native:
        turn["native"] = native
    else:
        turn.pop("native", None)


def _is_same_turn(previous: Message, message: Message, item: Any) -> bool:
    if previous["role"] != "assistant" or previous.get("name") != message.get("name"):
        return False
    is_reasoning_only = not previous["content"] and "tool_calls" not in previous
    return (
        is_reasoning_only
        or "tool_calls" in message
        or _get_item_type(item) in ("message", "reasoning")
    )


def _get_item_type(item: Json) -> str:
    kind = item.get("type")
    return kind if isinstance(kind, str) else ""


def _get_langchain_type(item: Json) -> str:
    kind = _get_item_type(item)
    if kind == "constructor":
        kind = parse_string((as_list(item.get("id")) or [None])[-1]) or ""
    elif "content" not in get_langchain_fields(item):
        return ""
    return kind.removesuffix("Chunk").removesuffix("Message").lower()


def _read_item(item: Any, notes: list[str]) -> Iterator[Message]:
    if isinstance(item, str):
        yield {"role": "user", "content": item}
    elif not isinstance(item, dict):
        notes.append("An entry that is not a message was left out.")
    elif role := parse_string(get_first(item, "role", "from")):
        yield from _read_message(role, item, notes)
    elif is_langchain(item):
        fields = get_langchain_fields(item)
        yield from _read_message(
            parse_string(fields.get("role")) or _get_langchain_type(item), fields, notes
        )
    elif (kind := _get_item_type(item)) == "reasoning":
        reasoning_item = {key: item[key] for key in ("type", "id", "summary") if key in item}
        reasoning_item |= drop_empty(
            content=item.get("content"), encrypted_content=item.get("encrypted_content")
        )
        yield make_assistant_message() | drop_empty(
            reasoning_content=extract_reasoning_text(item), reasoning_items=[reasoning_item]
        )
    elif item.get("execution") == "server":
        notes.append(PROVIDER_TOOLS_NOTE)
    elif kind in _CALL_ITEMS:
        arguments = get_first(item, "arguments", "input", "action", "actions", "operation")
        name = item.get("name") or kind.removesuffix("_call")
        yield make_assistant_message(None, read_call(item | {"name": name, "arguments": arguments}))
    elif kind in _RESULT_ITEMS:
        yield read_result(item | {"output": get_first(item, "output", "tools")}, notes)
    elif kind.endswith("_call") or kind.startswith("mcp_"):
        notes.append(PROVIDER_TOOLS_NOTE)
    elif kind:
        notes.append(f"Entries of the type {kind[:40]!r} were left out.")
    else:
        notes.append("An entry that is not a message was left out.")


def _read_message(raw_role: str, raw: Json, notes: list[str]) -> Iterator[Message]:
    role, name = _ROLES.get(raw_role.strip().lower()), parse_string(raw.get("name"))
    if role is None and _read_tool_calls(raw):  # the role is the agent's name
        role, name = "assistant", name or raw_role
    if role is None:
        notes.append(f"Messages with the role {raw_role[:40]!r} were read as the user's.")
        role, name = "user", name or raw_role
    body = get_first(raw, "content", "parts", "value", "text")
    if role == "tool":
        nested_results = read_content(body, []).results if isinstance(body, list) else None
        yield from nested_results or [read_result(raw | {"content": body}, notes)]
        return
    content = read_content(body, notes)
    if role != "assistant":
        yield from content.results
        if content.text or not content.results:
            yield {"role": role, "content": content.text} | drop_empty(
                name=name,
                content_parts=content.parts or _read_ollama_images(raw, content.text),
                native_role=raw_role if raw_role == "developer" else None,
            )
        return
    calls = _read_tool_calls(raw)
    has_block_signature = not calls and any("extra_content" in call for call in content.calls)
    calls = calls or content.calls
    message = make_assistant_message(content.text or parse_string(raw.get("refusal")), *calls)
    reasoning = get_first(raw, "reasoning_content", "reasoning", "thinking", _LANGCHAIN_REASONING)
    yield message | drop_empty(
        name=name,
        reasoning_content=content.reasoning or parse_string(reasoning),
        reasoning_details=as_list(raw.get("reasoning_details")),
        reasoning_items=filter_dicts(raw.get("reasoning_items")),
        phase=parse_string(raw.get("phase")),
        native=read_anthropic_blocks(body) if isinstance(body, list) else None,
        unhashed_keys=["extra_content"] if has_block_signature else raw.get("unhashed_keys"),
    )
    yield from content.results


def _read_ollama_images(raw: Json, text: str) -> list[Json]:
    """Return `text` and the base64 `images` of `raw` as parts, or [] if it has no images."""
    if "images" not in raw:
        return []
    blocks = (
        {"media_type": "image/jpeg" if data.startswith("/9j/") else "image/png", "data": data}
        for data in as_list(raw["images"])
        if isinstance(data, str)
    )
    images = [image for block in blocks if (image := read_image_part(block, is_image=True))]
    return [{"type": "text", "text": text}, *images] if images else []


_LANGCHAIN_REASONING = "additional_kwargs.reasoning_content"


def _read_tool_calls(raw: Json) -> list[Json]:
    """Return the tool calls of `raw`, or else those in its `additional_kwargs`, where LangChain
    duplicates them in the provider's format.
    """
    for container in (raw, as_dict(raw.get("additional_kwargs"))):
        raw_calls = filter_dicts(decode_embedded_json(container.get("tool_calls"))) + filter_dicts(
            container.get("invalid_tool_calls")
        )
        if raw_calls := raw_calls or filter_dicts([container.get("function_call") or None]):
            return [read_call(call) for call in raw_calls]
    return []
