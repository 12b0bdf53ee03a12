"""Set the breakpoints at which the Anthropic Messages API caches a prompt."""

from typing import Any

from car_core.trace import to_json

BYTES_PER_TOKEN = 4
MIN_CACHED_TOKENS = 1024
"""Most providers cache no shorter prefix."""

_MIN_MARKED_BYTES = 512 * BYTES_PER_TOKEN
"""No Claude model caches a shorter prompt."""
_BLOCK_STRIDES = (16, 64)
"""A breakpoint finds an entry at most 20 blocks before it. Breakpoints at the last multiples of
these strides are shared by prompts of different lengths.
"""
_MARKABLE_BLOCK_TYPES = frozenset({"text", "image", "document", "tool_use", "tool_result"})


def add_cache_breakpoints(body: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of `body` with at most four breakpoints, in place of any recorded ones."""
    if "cache_control" in body or len(to_json(body)) < _MIN_MARKED_BYTES:
        return body
    system = _copy_blocks(body.get("system") or [])
    tools = _copy_blocks(body.get("tools") or [])
    messages = [m | {"content": _copy_blocks(m["content"])} for m in body["messages"]]
    marked_blocks = (system or tools)[-1:]
    # A write costs more than plain input, and a judge's or simulator's message is sent only once.
    if tools or len(messages) > 1:
        blocks = [b for m in messages for b in m["content"] if b["type"] in _MARKABLE_BLOCK_TYPES]
        counts = {len(blocks) // stride * stride for stride in (1, *_BLOCK_STRIDES)}
        marked_blocks += [blocks[count - 1] for count in counts if count]
    for block in marked_blocks:
        block["cache_control"] = {"type": "ephemeral"}
    return body | {"system": system or None, "tools": tools or None, "messages": messages}


def _copy_blocks(content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [{k: v for k, v in block.items() if k != "cache_control"} for block in content]
