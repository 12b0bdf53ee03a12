"""Limit JSON nesting depth, to protect recursive code, and value count, to bound memory."""

import json
from typing import Any

MAX_JSON_NESTING = 200
MAX_JSON_VALUES = 20_000_000
"""A parsed value takes up to 100 bytes, however short its text."""
_CHUNK_BYTES = 1 << 20


def has_too_many_values(data: bytes) -> bool:
    """Whether `data` has over MAX_JSON_VALUES commas and opening brackets outside strings."""
    if len(data) <= MAX_JSON_VALUES or _count_value_delimiters(data) <= MAX_JSON_VALUES:
        return False
    value_count, is_in_string, pending_escape = 0, False, b""
    for start in range(0, len(data), _CHUNK_BYTES):
        chunk = pending_escape + data[start : start + _CHUNK_BYTES]
        chunk = chunk.replace(b"\\\\", b"").replace(b'\\"', b" ")
        pending_escape = b"\\" if chunk.endswith(b"\\") else b""
        parts = chunk.split(b'"')
        value_count += _count_value_delimiters(b"".join(parts[int(is_in_string) :: 2]))
        is_in_string ^= len(parts) % 2 == 0
        if value_count > MAX_JSON_VALUES:
            return True
    return False


def is_oversized_json(text: str) -> bool:
    return len(text) > MAX_JSON_VALUES and has_too_many_values(text.encode(errors="replace"))


def _count_value_delimiters(data: bytes) -> int:
    return sum(map(data.count, (b",", b"{", b"[")))


def is_nested_deeper_than(value: object, max_depth: int) -> bool:
    level = [value]
    for _ in range(max_depth):
        level = [
            child
            for parent in level
            if isinstance(parent, dict | list)
            for child in (parent.values() if isinstance(parent, dict) else parent)
        ]
        if not level:
            return False
    return True


def parse_json(text: str) -> Any:
    """Raises ValueError for text that is not JSON, or exceeds a limit."""
    if is_oversized_json(text):
        raise ValueError(f"over {MAX_JSON_VALUES:,} values")
    try:
        value = json.loads(text)
        may_be_deep = text.count("{") + text.count("[") >= MAX_JSON_NESTING
        if not (may_be_deep and is_nested_deeper_than(value, MAX_JSON_NESTING + 1)):
            return value
    except RecursionError:
        pass
    raise ValueError(f"nested over {MAX_JSON_NESTING} levels deep")
