"""Compare and traverse the JSON values in arguments and tool results."""

import ast
import json
from collections.abc import Iterator, Mapping
from decimal import Decimal, InvalidOperation
from typing import Any

from car_core.trace.nesting import is_nested_deeper_than

WILDCARD = "*"
MAX_DEPTH = 40
_MAX_REPR_LENGTH = 100_000


def parse_number(value: object) -> Decimal | None:
    """Parse `value` as a finite Decimal, ignoring a leading `$` and commas, or return None."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        number = Decimal(str(value).strip().removeprefix("$").replace(",", ""))
    except InvalidOperation, ValueError:
        return None
    return number if number.is_finite() else None


def matches_value(
    actual: Any, expected: Any, *, strict: bool = False, allow_wildcard: bool = True
) -> bool:
    """Compare `actual` with `expected` recursively.

    Unless `strict`, "119.00" equals 119 and "true" equals true. If `allow_wildcard`, an expected
    `*` matches any value.
    """
    if isinstance(expected, Mapping):
        return (
            isinstance(actual, Mapping)
            and actual.keys() == expected.keys()
            and all(
                matches_value(actual[k], expected[k], strict=strict, allow_wildcard=allow_wildcard)
                for k in expected
            )
        )
    if isinstance(expected, list):
        return (
            isinstance(actual, list)
            and len(actual) == len(expected)
            and all(
                matches_value(a, e, strict=strict, allow_wildcard=allow_wildcard)
                for a, e in zip(actual, expected, strict=True)
            )
        )
    if allow_wildcard and expected == WILDCARD:
        return True
    if strict:
        return bool(actual == expected) and isinstance(actual, bool) == isinstance(expected, bool)
    if isinstance(expected, bool) or isinstance(actual, bool):
        return str(actual).lower() == str(expected).lower()
    number = parse_number(expected)
    return str(actual) == str(expected) or (number is not None and parse_number(actual) == number)


def has_same_items(actual: object, expected: object) -> bool:
    """Return True if `actual` and `expected` are lists with equal items in any order."""
    if not (isinstance(actual, list) and isinstance(expected, list)):
        return False
    return sorted(map(repr, actual)) == sorted(map(repr, expected))


def get_at_path(value: Any, path: str) -> Any:
    """Return the value at a dotted `path`, such as `flights.0.date`, or None if absent."""
    if isinstance(value, Mapping) and path in value:
        return value[path]
    for part in path.split("."):
        if isinstance(value, list) and part.isdecimal() and int(part) < len(value):
            value = value[int(part)]
        else:
            value = value.get(part) if isinstance(value, Mapping) else None
    return value


def iter_leaves(value: Any, path: str = "", key: str = "") -> Iterator[tuple[str, str, Any]]:
    """Yield (dotted path, field name, scalar) for each scalar in `value`."""
    if isinstance(value, dict):
        for name, child in value.items():
            yield from iter_leaves(child, f"{path}.{name}" if path else name, name)
    elif isinstance(value, list):
        for index, child in enumerate(value):
            yield from iter_leaves(child, f"{path}.{index}" if path else str(index), key)
    else:
        yield path, key, value


def iter_objects(value: Any) -> Iterator[dict[str, Any]]:
    """Yield each dict in `value`, outermost first."""
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from iter_objects(child)


def is_too_deep(value: object) -> bool:
    return is_nested_deeper_than(value, MAX_DEPTH)


def parse_result(text: str | None) -> Any:
    """Parse `text` as an object or list, or return None.

    Python literals are accepted, because many agents send `str(result)` rather than JSON.
    """
    if not text or text.lstrip()[:1] not in ("{", "["):
        return None
    try:
        if len(text) <= _MAX_REPR_LENGTH and text.lstrip("[{ ").startswith("'"):
            text = json.dumps(ast.literal_eval(text.strip()))
        parsed = json.loads(text)
    except ValueError, TypeError, SyntaxError, RecursionError, MemoryError:
        return None
    return None if is_too_deep(parsed) else parsed
