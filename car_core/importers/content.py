"""Parse message content in the block format of any provider or tracing convention."""

import ast
import warnings
from dataclasses import dataclass, field
from typing import Any

from car_core.importers.native_content import read_image_part
from car_core.importers.values import (
    Json,
    as_dict,
    decode_embedded_json,
    filter_dicts,
    get_first,
    parse_string,
)
from car_core.trace import Message, as_text, make_tool_call

PROVIDER_TOOLS_NOTE = (
    "Tools that the provider ran itself, such as web search, were left out: a replay cannot "
    "run them."
)
_MEDIA_OMITTED_NOTE = (
    "Audio, attached files and images without data were replaced by a placeholder such as [file]."
)

_TEXT_TYPES = {"text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal"}
_REASONING_TYPES = {"thinking", "reasoning", "redacted_thinking", "reasoning_content"}
_CALL_TYPES = {"tool_use", "tool_call", "tool-call", "function_call", "invalid_tool_call"}
_RESULT_TYPES = {"tool_result", "tool_call_response", "tool-result", "function_result"}
_PROVIDER_TYPE_AFFIXES = ("server_tool", "mcp_tool", "_tool_result", "_call")
_MEDIA_TYPES = {
    **dict.fromkeys(("image", "image_url", "input_image", "computer_screenshot"), "image"),
    **dict.fromkeys(("audio", "input_audio"), "audio"),
    **dict.fromkeys(("file", "input_file", "document", "video", "blob", "uri"), "file"),
    **dict.fromkeys(("inline_data", "inlineData", "file_data", "fileData"), "file"),
}
# Gemini and Bedrock name a block by its only key instead of by a type.
_BLOCK_TYPE_BY_KEY = {
    **dict.fromkeys(("function_call", "functionCall", "toolUse"), "tool_use"),
    **dict.fromkeys(("function_response", "functionResponse", "toolResult"), "tool_result"),
    "reasoningContent": "reasoning",
}
_MAX_REPR_LENGTH = 100_000


@dataclass
class Content:
    text: str = ""
    reasoning: str = ""
    calls: list[Json] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)
    parts: list[Json] = field(default_factory=list)
    """The text and images in order, as Chat Completions parts. Empty if there is no image."""


def read_content(raw: Any, notes: list[str]) -> Content:
    if raw is None or isinstance(raw, str):
        return Content(raw or "")
    blocks = [_classify_block(block) for block in (raw if isinstance(raw, list) else [raw])]
    if blocks and not any(kind for kind, _ in blocks):
        return Content(as_text(raw))
    content, texts, reasoning_texts = Content(), [], []
    images: dict[int, Json] = {}
    for kind, block in blocks:
        if kind in _TEXT_TYPES:
            texts.append(_get_block_text(block))
        elif kind in _REASONING_TYPES:
            reasoning_texts.append(extract_reasoning_text(block))
        elif kind in _CALL_TYPES and "tool_type" not in block:
            content.calls.append(read_call(block))
        elif kind in _RESULT_TYPES:
            content.results.append(read_result(block, notes))
        elif kind in _MEDIA_TYPES:
            if image := read_image_part(block, is_image=_MEDIA_TYPES[kind] == "image"):
                images[len(texts)] = image
            else:
                notes.append(_MEDIA_OMITTED_NOTE)
            texts.append(f"[{_MEDIA_TYPES[kind]}]")
        elif (
            kind in _CALL_TYPES
            or kind.startswith(_PROVIDER_TYPE_AFFIXES)
            or kind.endswith(_PROVIDER_TYPE_AFFIXES)
        ):
            notes.append(PROVIDER_TOOLS_NOTE)
        elif kind:
            notes.append(f"Content of the type {kind[:40]!r} was left out.")
        elif block:
            texts.append(as_text(block))
    has_citations = any(
        block.get("citations") for _, block in blocks
    )  # one answer, split at each source
    content.text = ("" if has_citations else "\n").join(filter(None, texts))
    content.reasoning = "\n\n".join(filter(None, reasoning_texts))
    if images:
        content.parts = [
            images.get(index) or {"type": "text", "text": text}
            for index, text in enumerate(texts)
            if text
        ]
    return content


def extract_text(raw: Any, notes: list[str]) -> str:
    return _read_plain_content(raw, notes).text


def _read_plain_content(raw: Any, notes: list[str]) -> Content:
    """Read a tool result or a prompt. Data other than text or media blocks becomes JSON text."""
    if raw is None or isinstance(raw, str):
        return Content(raw or "")
    blocks = raw if isinstance(raw, list) else [raw]
    if blocks and all(
        isinstance(block, dict) and _is_text_or_media_block(block) for block in blocks
    ):
        return read_content(blocks, notes)
    return Content(as_text(raw))


def extract_reasoning_text(block: Json) -> str:
    keys = ("thinking", "reasoning", "text", "reasoningText.text", "content", "summary")
    for key in ("summary",) if block.get("redacted") else keys:
        if reasoning := get_first(block, key):
            return (
                reasoning
                if isinstance(reasoning, str)
                else "\n\n".join(map(_get_block_text, filter_dicts(reasoning)))
            )
    return ""


def read_call(raw: Json) -> Json:
    function = raw.get("function")
    fields = function if isinstance(function, dict) else raw
    name = parse_string(
        get_first(fields, "name", "function_name", "toolName", "tool_name")
    ) or parse_string(function)
    arguments = get_first(fields, "arguments", "args", "input", "parameters")
    call_id = get_first(raw, "call_id", "callId", "tool_call_id", "toolCallId", "toolUseId", "id")
    call = make_tool_call(
        name or "unnamed", _normalize_arguments(arguments), parse_string(call_id) or ""
    )
    if raw.get("extra_content"):
        call["extra_content"] = raw["extra_content"]
    return call


def read_result(raw: Json, notes: list[str]) -> Message:
    ids = ("tool_call_id", "tool_use_id", "call_id", "callId", "toolCallId", "toolUseId")
    value = get_first(raw, "content", "output", "response", "result", "value")
    if (
        "response" in raw
        and parse_string((inner := as_dict(decode_embedded_json(value))).get("type"))
        in _RESULT_TYPES
    ):
        value = inner.get("result")
    elif as_dict(value).keys() == {"type", "value"}:
        value = as_dict(value)["value"]
    error = raw.get("error")
    content = _read_plain_content(value, notes)
    text = content.text or parse_string(as_dict(error).get("message")) or ""
    message = create_result_message(
        parse_string(get_first(raw, *ids, "tool_call_ids.0", "id")),
        text,
        parse_string(get_first(raw, "name", "tool_name", "toolName", "function")),
        failed=bool(error or raw.get("is_error") or raw.get("status") == "error"),
    )
    return message | {"content_parts": content.parts} if content.parts else message


def create_result_message(
    call_id: str | None, text: str, name: str | None, *, failed: bool
) -> Message:
    message: Message = {"role": "tool", "tool_call_id": call_id or "", "content": text}
    if name:
        message["name"] = name
    if failed:
        message["is_error"] = True
    return message


def _classify_block(block: Any) -> tuple[str, Json]:
    if not isinstance(block, dict):
        return "text", {"text": as_text(block)}
    if isinstance(kind := block.get("type"), str):
        return kind, block
    if "toolName" in block:  # the Vercel AI SDK's calls
        return "tool_use", block
    for key, value in block.items():
        if value is not None and key in _BLOCK_TYPE_BY_KEY:
            fields = as_dict(value)
            if signature := get_first(block, "thoughtSignature", "thought_signature"):
                fields = fields | {"extra_content": {"google": {"thought_signature": signature}}}
            return _BLOCK_TYPE_BY_KEY[key], fields
        if value is not None and key in _MEDIA_TYPES:
            return key, block
    if isinstance(block.get("text"), str):
        return "reasoning" if block.get("thought") else "text", block
    return "", {} if "cachePoint" in block else block


def _is_text_or_media_block(block: Json) -> bool:
    if "type" not in block:
        return block.keys() == {"text"}
    kind = parse_string(block["type"])
    if kind in _TEXT_TYPES:
        return isinstance(get_first(block, "text", "content", "value"), str)
    return kind in _MEDIA_TYPES and not block.keys().isdisjoint(
        ("source", "data", "image", "image_url")
    )


def _get_block_text(block: Json) -> str:
    return as_text(get_first(block, "text.value", "text", "content", "refusal", "value") or "")


def _normalize_arguments(raw: Any) -> Any:
    """Decode `raw` if it is a double-encoded object or a Python repr, else return it unchanged."""
    if not isinstance(raw, str):
        return raw
    if raw.startswith('"') and isinstance(inner := decode_embedded_json(raw), dict):
        return inner
    if raw.startswith("{'") and len(raw) < _MAX_REPR_LENGTH:
        try:
            with warnings.catch_warnings(action="ignore"):
                return as_text(ast.literal_eval(raw)).encode(errors="replace").decode()
        except ValueError, SyntaxError, TypeError, MemoryError, RecursionError:
            pass
    return raw
