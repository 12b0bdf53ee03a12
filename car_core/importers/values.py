"""Extract values of an expected type from unvalidated JSON."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from car_core.json_codec import from_json, probe_nesting
from car_core.trace.nesting import MAX_JSON_NESTING, is_nested_deeper_than, is_oversized_json

Json = dict[str, Any]

_SURROGATES = re.compile(r"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE)

LENIENT_JSON_DECODER = json.JSONDecoder(strict=False, parse_constant=lambda _: None)
"""JSON decoder that parses NaN and Infinity, which Python writes, as None."""


def replace_lone_surrogates(text: str) -> str:
    """Replace each unpaired surrogate escape in the JSON `text` with the escape for U+FFFD.

    JavaScript produces them when it truncates a string in the middle of an emoji.
    """
    return _SURROGATES.sub(lambda match: r"\ufffd" if match[1] else match[0], text)


def is_nested_too_deeply(value: object) -> bool:
    if (is_too_deep := probe_nesting(value, MAX_JSON_NESTING)) is not None:
        return is_too_deep
    return is_nested_deeper_than(value, MAX_JSON_NESTING + 1)


def decode_embedded_json(value: Any) -> Any:
    """Return the list or dict that `value` encodes as JSON, possibly repeatedly, else `value`."""
    inner = value
    while isinstance(inner, str) and inner.lstrip()[:1] in ("{", "[", '"'):
        if is_oversized_json(inner):
            return value
        try:
            inner = from_json(inner)
        except json.JSONDecodeError:
            return value
    return value if isinstance(inner, str) else inner


def as_dict(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def filter_dicts(value: object) -> list[Json]:
    return [item for item in as_list(value) if isinstance(item, dict)]


def get_by_path(value: Any, path: str) -> Any:
    """Return the value at the dotted `path`, such as `choices.0.message`, or None."""
    for key in path.split("."):
        if isinstance(value, dict):
            value = value.get(key)
        elif isinstance(value, list) and key.isdigit() and int(key) < len(value):
            value = value[int(key)]
        else:
            return None
    return value


def get_first(value: Mapping[str, Any], *paths: str) -> Any:
    """Return the first value that is not None among the dotted `paths`, or None."""
    for path in paths:
        result = value.get(path)
        if "." in path:
            result = get_by_path(value, path) if path.partition(".")[0] in value else None
        if result is not None:
            return result
    return None


def parse_string(value: object) -> str | None:
    """Return `value` as a non-empty string, or None.

    Integers are converted, because some logs write names and ids as numbers.
    """
    if value is None or isinstance(value, str):
        return value or None
    if isinstance(value, float) and value.is_integer():  # dataframes write integer ids as floats
        return str(int(value))
    return str(value) if type(value) is int else None


def parse_float(value: object) -> float | None:
    if not isinstance(value, int | float | str):
        return None
    try:
        parsed = float(value)
    except ValueError, OverflowError:
        return None
    return parsed if math.isfinite(parsed) else None


def parse_int(value: object) -> int | None:
    parsed = parse_float(value)
    return int(parsed) if parsed is not None and 0 <= parsed < 1e15 else None


def drop_empty(**values: Any) -> Json:
    """Return `values` without None and empty values. 0 and False are retained."""
    return {key: value for key, value in values.items() if value or value == 0}
