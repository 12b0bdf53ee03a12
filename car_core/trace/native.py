"""The native trace file: JSON lines, one run a line, each marked with its format version."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, fields, is_dataclass
from functools import cache
from os import PathLike
from typing import TYPE_CHECKING, Any

from car_core.atomic_write import write_atomically
from car_core.errors import InputError, format_validation_error
from car_core.json_codec import to_json
from car_core.trace.messages import UNHASHED_KEYS, clean_message
from car_core.trace.model import Trace
from car_core.trace.requests import RequestLog, apply_patch

if TYPE_CHECKING:
    from pydantic import TypeAdapter

FORMAT_MARKER = "car_trace"
VERSIONS = (1, 2)
"""Version 2 adds `requests` and `UNHASHED_KEYS`. A trace with neither is written as version 1."""
RECORDING_KEY = "recording"
"""Lines with the same value under this key are revisions of one run, and the last one counts."""

_DETAIL_FIELDS = [
    f.name for f in fields(Trace) if f.name not in ("messages", "source_path", "siblings")
]
_DEFAULT_TRACE = Trace([])


def to_record(trace: Trace) -> dict[str, Any]:
    details = {
        k: getattr(trace, k)
        for k in _DETAIL_FIELDS
        if getattr(trace, k) != getattr(_DEFAULT_TRACE, k)
    }
    if trace.usage:
        details["usage"] = asdict(trace.usage)
    if trace.requests:
        details["requests"] = _encode_without_defaults(trace.requests)
    is_extended = trace.requests or not all(map(UNHASHED_KEYS.isdisjoint, trace.messages))
    return {FORMAT_MARKER: 2 if is_extended else 1, **details, "messages": trace.messages}


def _encode_without_defaults(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_encode_without_defaults, value))
    if not is_dataclass(value):
        return value
    return {
        f.name: _encode_without_defaults(item)
        for f in fields(value)
        if (item := getattr(value, f.name))
        != (f.default_factory() if callable(f.default_factory) else f.default)
    }


def from_record(record: Mapping[str, Any]) -> Trace:
    from pydantic import ValidationError

    version, messages = record.get(FORMAT_MARKER), record.get("messages")
    if version not in VERSIONS:
        raise InputError(
            f"This trace has format version {version!r:.20}, and this program reads up to "
            f"version {max(VERSIONS)}. Upgrade car-workbench to open it."
        )
    if not isinstance(messages, list):
        raise InputError("This trace has no list of messages. Save or export it again.")
    details = {key: record[key] for key in _DETAIL_FIELDS if key in record}
    try:
        validated_trace = _get_validator().validate_python({**details, "messages": []})
    except ValidationError as error:
        raise InputError(
            f"This trace has a wrong field ({format_validation_error(error)}). "
            "Correct it or export again."
        ) from None
    if not 0 <= validated_trace.opening <= len(messages):
        raise InputError("This trace's `opening` lies outside its messages. Correct or remove it.")
    if validated_trace.requests:
        _validate_requests(validated_trace.requests)
    return Trace.from_messages(messages, **{key: getattr(validated_trace, key) for key in details})


def _validate_requests(requests: RequestLog) -> None:
    messages = [config.system_message for config in requests.configs if config.system_message]
    for segment in (segment for step in requests.steps for segment in step.segments or ()):
        base = {} if segment.source == "inserted" else {"role": "assistant", "content": None}
        messages.append(apply_patch(base, segment.patch))
    tools = [t for config in requests.configs for t in config.tools or () if isinstance(t, dict)]
    try:
        if any(clean_message(message) != message for message in messages):
            raise InputError("a message is not in the format of `messages`")
        if not all(isinstance(t.get("function"), dict) and "name" in t["function"] for t in tools):
            raise InputError("each tool needs a function with a name")
    except InputError as error:
        raise InputError(
            f"This trace's `requests` cannot be read: {error}. Correct or remove it."
        ) from None


def to_json_lines(traces: Iterable[Trace]) -> bytes:
    return b"".join(to_json(to_record(trace)) + b"\n" for trace in traces)


def save(traces: Trace | Iterable[Trace], path: str | PathLike[str]) -> None:
    """Write runs to a native trace file, which `load` reads back. `path` is replaced atomically."""
    write_atomically(path, [to_json_lines([traces] if isinstance(traces, Trace) else traces)])


@cache
def _get_validator() -> TypeAdapter[Trace]:
    from pydantic import TypeAdapter

    return TypeAdapter(Trace)
