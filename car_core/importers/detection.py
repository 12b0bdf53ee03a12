"""Detect each record's format from its content and dispatch it to that format's reader."""

from collections import defaultdict
from dataclasses import replace

from car_core.errors import InputError
from car_core.importers.diagnosis import NotATraceError, describe_non_trace_json
from car_core.importers.formats import (
    asv,
    atif,
    chat,
    claude_code,
    codex,
    http_log,
    inspect_ai,
    langfuse,
    langsmith,
    swe_agent,
    tau2_bench,
    tau_bench,
    telemetry,
    who_and_when,
)
from car_core.importers.messages import is_conversation
from car_core.importers.source import Format, Record, Source
from car_core.importers.values import as_dict
from car_core.trace import Trace, native

NATIVE_FORMAT = Format(
    lambda record: native.FORMAT_MARKER in record, lambda record, _: [native.from_record(record)]
)
# Most formats hold `messages` too, so plain chat comes last.
_FORMATS = (
    NATIVE_FORMAT,
    asv.FORMAT,
    tau_bench.FORMAT,
    tau2_bench.FORMAT,
    who_and_when.FORMAT,
    inspect_ai.FORMAT,
    atif.FORMAT,
    swe_agent.FORMAT,
    swe_agent.MINI_FORMAT,
    codex.FORMAT,
    langsmith.FORMAT,
    langfuse.FORMAT,
    claude_code.FORMAT,
    telemetry.FORMAT,
    http_log.FORMAT,
    chat.FORMAT,
)
_MAX_WRAPPER_DEPTH = 5
_MAX_OBJECT_FIELDS = 100
"""An object with more fields is a collection, and each field counts as an entry."""

_ClassifiedRecords = list[tuple[Format | None, Record]]


def read_traces(records: list[Record], source: Source) -> tuple[list[Trace], list[Trace]]:
    """Return `(converted_traces, native_traces)` for `records`."""
    if "car_report" in as_dict(records[0].value):  # its `messages` are a masked copy of a run
        raise NotATraceError(f"{source.name} is a report, not a trace. Load the original log.")
    classified = _classify_records(_drop_superseded_revisions(records), source, 0)
    if not any(format for format, _ in classified):
        if source.is_damaged:
            raise InputError(f"No whole run could be read. {source.errors[0]}")
        raise NotATraceError(describe_non_trace_json(records[0].value, source.name))
    converted_traces: list[Trace] = []
    native_traces: list[Trace] = []
    records_by_format: dict[Format, list[Record]] = defaultdict(list)
    for format, record in classified:
        if format is None:
            source.record_error(record.location, "It holds no run.")
        elif format.joins_records:
            records_by_format[format].append(record)
        else:
            with source.capture_errors(record.location):
                (native_traces if format is NATIVE_FORMAT else converted_traces).extend(
                    format.read(record.value, source)
                )
    if source.is_damaged and len(converted_traces) == 1 == len(records) and not records[0].location:
        converted_traces = _add_corruption_note(converted_traces)
    for format, parts in records_by_format.items():
        with source.capture_errors(""):
            traces = list(format.read(parts, source))
            converted_traces += _add_corruption_note(traces) if source.is_damaged else traces
    return converted_traces, native_traces


def _drop_superseded_revisions(records: list[Record]) -> list[Record]:
    latest_records: dict[str | int, Record] = {}
    for index, record in enumerate(records):
        fields = as_dict(record.value)
        recording_id = native.FORMAT_MARKER in fields and fields.get(native.RECORDING_KEY)
        key = recording_id if isinstance(recording_id, str) else index
        latest_records.pop(key, None)  # compaction also moves a run to its last revision's index
        latest_records[key] = record
    return list(latest_records.values())


def _add_corruption_note(traces: list[Trace]) -> list[Trace]:
    note = "The file is damaged or cut off, so part of this run may be missing."
    return [replace(trace, notes=(note, *trace.notes)) for trace in traces]


def _classify_records(records: list[Record], source: Source, depth: int) -> _ClassifiedRecords:
    if is_conversation([record.value for record in records[:20]]):
        conversation = Record("", {"messages": [record.value for record in records]})
        if len(records) > 1 and not any(_has_non_chat_format(record) for record in records[:20]):
            return [(_detect_format(conversation), conversation)]
    top_level_records = [(_detect_format(record), record) for record in records]
    if any(format and format.has_bookkeeping for format, _ in top_level_records):
        return [
            (f, record)
            for f, record in top_level_records
            if f or "type" not in as_dict(record.value)
        ]
    classified: _ClassifiedRecords = []
    for format, record in top_level_records:
        inner = (
            []
            if format or depth >= _MAX_WRAPPER_DEPTH
            else _find_nested_records(record, source, depth + 1)
        )
        classified += (
            inner if any(nested_format for nested_format, _ in inner) else [(format, record)]
        )
    return classified


def _has_non_chat_format(record: Record) -> bool:
    return _detect_format(record) not in (None, chat.FORMAT)


def _detect_format(record: Record) -> Format | None:
    if not isinstance(record.value, dict):
        return None
    return next((format for format in _FORMATS if format.matches(record.value)), None)


def _find_nested_records(record: Record, source: Source, depth: int) -> _ClassifiedRecords:
    """Classify the records nested in the list entries or dict values of `record`."""
    location, value = record
    if is_conversation(value):
        conversation = Record(location, {"messages": value})
        return [(_detect_format(conversation), conversation)]
    if isinstance(value, list):
        if 2 * sum(isinstance(entry, dict | list) for entry in value) <= len(value):
            return []  # a row of values, not a list of runs
        source.count_entries(len(value))
        prefix = f"{location}, entry" if location else "entry"
        return _classify_records(
            [Record(f"{prefix} {entry_number}", v) for entry_number, v in enumerate(value, 1)],
            source,
            depth,
        )
    classified: _ClassifiedRecords = []
    if len(as_dict(value)) > _MAX_OBJECT_FIELDS:
        source.count_entries(len(value))
    for inner in as_dict(value).values():
        if isinstance(inner, dict | list):
            nested_records = _classify_records([Record(location, inner)], source, depth)
            if any(format for format, _ in nested_records):
                classified += nested_records
    return classified
