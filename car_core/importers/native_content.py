"""Keep what a provider needs sent back and plain text cannot hold: images and a turn's items."""

from typing import Any

from car_core.importers.values import Json, as_dict, filter_dicts, get_first, parse_string
from car_core.trace import Message, parse_arguments

_THINKING_BLOCKS = ("thinking", "redacted_thinking")
_ANTHROPIC_BLOCKS = (*_THINKING_BLOCKS, "text", "tool_use")
_RESPONSES_ORDER = ("reasoning", "message", "function_call")
_IMAGE_URL_PREFIXES = ("data:image/", "https://", "http://")


def read_image_part(block: Json, *, is_image: bool) -> Json | None:
    """Return the media `block` as a Chat Completions image part, or None if it holds no image.

    `is_image` is True if its type says so. Otherwise its media type must.
    """
    source = as_dict(get_first(block, "source", "image_url", "inline_data", "inlineData")) or block
    url = parse_string(get_first(source, "url", "image_url", "image", "uri")) or ""
    media_type = parse_string(get_first(source, "media_type", "mime_type", "mimeType"))
    if media_type and (data := parse_string(get_first(source, "data", "base64", "content"))):
        url = f"data:{media_type};base64,{data}"
    if not url.startswith(_IMAGE_URL_PREFIXES if is_image else "data:image/"):
        return None
    detail = {"detail": source["detail"]} if source.get("detail") else {}
    return {"type": "image_url", "image_url": {"url": url, **detail}}


def read_anthropic_blocks(content: Any) -> Json | None:
    """Return the `native` value for a turn's `content`, if it has a signed thinking block."""
    blocks = [block for block in filter_dicts(content) if block.get("type") in _ANTHROPIC_BLOCKS]
    if not any(b["type"] in _THINKING_BLOCKS and get_first(b, "signature", "data") for b in blocks):
        return None
    # `index` is LangChain's, and a replay sets its own cache breakpoints.
    items = [
        {k: v for k, v in block.items() if v is not None and k not in ("cache_control", "index")}
        for block in blocks
    ]
    for item in items:
        if isinstance(item.get("input"), str):  # a stream sends it as JSON text
            item["input"] = parse_arguments(item["input"]) or {}
    return {"api": "messages", "items": items}


def merge_native_items(turn: Message, continuation: Message) -> Json | None:
    """Return the `native` value of `turn` followed by `continuation`, or None if there is none."""
    natives = [turn.get("native"), continuation.get("native")]
    apis = {native["api"] for native in natives if native}
    if apis == {"messages"}:
        return {"api": "messages", "items": [*_list_blocks(turn), *_list_blocks(continuation)]}
    if apis == {"responses"} and all(natives):
        items = [*turn["native"]["items"], *continuation["native"]["items"]]
        return {"api": "responses", "items": items}
    return None


def is_native_redundant(native: Json) -> bool:
    """Whether the other keys of a turn already describe its Responses items and their order."""
    if native["api"] != "responses":
        return False
    kinds = [item.get("type", "message") for item in native["items"]]
    return (
        kinds.count("message") <= 1
        and not any("namespace" in item for item in native["items"])
        and kinds == [kind for known in _RESPONSES_ORDER for kind in kinds if kind == known]
    )


def _list_blocks(turn: Message) -> list[Json]:
    if native := turn.get("native"):
        return list(native["items"])
    blocks = [{"type": "text", "text": turn["content"]}] if turn.get("content") else []
    for call in turn.get("tool_calls", ()):
        name, arguments = call["function"]["name"], parse_arguments(call["function"]["arguments"])
        blocks.append(
            {"type": "tool_use", "id": call["id"], "name": name, "input": arguments or {}}
        )
    return blocks
