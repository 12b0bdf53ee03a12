"""The only module that imports orjson. Stored hashes depend on the bytes that `to_json` returns."""

import json
from typing import Any

import orjson

_ORJSON_MAX_DEPTH = 255


def to_json(value: object, *, sort: bool = False) -> bytes:
    try:
        options = orjson.OPT_NON_STR_KEYS | (orjson.OPT_SORT_KEYS if sort else 0)
        return orjson.dumps(value, default=str, option=options)
    except orjson.JSONEncodeError:  # huge integers and lone surrogates
        return json.dumps(value, default=str, sort_keys=sort, separators=(",", ":")).encode()


def from_json(data: bytes | str) -> Any:
    """Parse strict JSON: NaN and lone surrogates raise `json.JSONDecodeError` too."""
    return orjson.loads(data)


def probe_nesting(value: object, max_depth: int) -> bool | None:
    """Return whether `value` nests deeper than `max_depth`, or None if it cannot be serialized.

    orjson stops writing at a fixed depth, which finds deep values far faster than a walk would.
    """
    for _ in range(_ORJSON_MAX_DEPTH - max_depth):
        value = [value]
    try:
        orjson.dumps(value)
    except orjson.JSONEncodeError as error:  # a huge integer also aborts serialization early
        return True if "ecursion" in str(error) else None
    return False
