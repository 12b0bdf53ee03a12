"""Flatten OTLP, Tempo, Jaeger, Phoenix and plain span dumps into one list of spans."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from car_core.importers.spans.span import Span, parse_timestamp
from car_core.importers.values import (
    Json,
    as_dict,
    as_list,
    filter_dicts,
    get_first,
    parse_float,
    parse_string,
)

_BATCH_PATHS = ("resourceSpans", "resource_spans", "batches")
_SCOPE_PATHS = ("scopeSpans", "scope_spans", "instrumentationLibrarySpans")
_SPAN_ID_PATHS = ("spanId", "spanID", "span_id", "context.span_id")
_TRACE_ID_PATHS = ("traceId", "traceID", "trace_id", "context.trace_id")
_PARENT_ID_PATHS = (
    "parentSpanId",
    "parent_span_id",
    "parent_id",
    "parentId",
    "references.0.spanID",
)
_START_TIME_PATHS = (
    "startTimeUnixNano",
    "start_time_unix_nano",
    "startTime",
    "start_time",
    "timestamp",
)
_END_TIME_PATHS = ("endTimeUnixNano", "end_time_unix_nano", "endTime", "end_time")
_STATUS_PATHS = ("status.code", "status.status_code", "status_code", "attributes.otel.status_code")
_ERROR_STATUSES = ("2", "ERROR", "STATUS_CODE_ERROR")
_MAX_KEY_DEPTH = 16


class RawSpan(NamedTuple):
    span: Span
    attributes: Json
    """Nested dicts: `gen_ai.tool.name` is at `["gen_ai"]["tool"]["name"]`."""
    events: list[tuple[str, Json]]


def is_envelope(record: Json) -> bool:
    if isinstance(get_first(record, *_BATCH_PATHS), list) or "context.span_id" in record:
        return True
    return bool(get_first(record, *_SPAN_ID_PATHS) and get_first(record, *_TRACE_ID_PATHS))


def flatten_envelope(record: Json) -> Iterator[RawSpan]:
    if isinstance(batches := get_first(record, *_BATCH_PATHS), list):
        scopes = (
            scope
            for batch in filter_dicts(batches)
            for scope in filter_dicts(get_first(batch, *_SCOPE_PATHS))
        )
        span_records = [span for scope in scopes for span in filter_dicts(scope.get("spans"))]
    elif isinstance(rows := record.get("context.span_id"), dict):  # a dataframe saved by column
        span_records = [
            {name: as_dict(cells).get(row) for name, cells in record.items()} for row in rows
        ]
    else:
        span_records = [record]
    return (
        _read_raw_span(build_attribute_tree(raw) if "context.span_id" in raw else raw)
        for raw in span_records
    )


def build_attribute_tree(attributes: Any) -> Json:
    """Expand dotted keys into nested dicts.

    `attributes` is a dict or a list of key-value objects.
    """
    root: Json = {}
    for key, value in _iterate_attributes(attributes):
        if value is None:
            continue
        *path, last = key.split(".", _MAX_KEY_DEPTH)
        node = root
        for part in path:
            if not isinstance(node.get(part), dict):
                node[part] = {}
            node = node[part]
        if not isinstance(node.get(last), dict):
            node[last] = value
    return root


def get_indexed_items(node: Any) -> list[Json]:
    """Return the dicts in `node`: a list, or a dict with the keys "0", "1", "2" and so on."""
    if isinstance(node, list):
        return [build_attribute_tree(item) for item in filter_dicts(node)]
    keys = [key for key in as_dict(node) if key.isdecimal()]
    return filter_dicts([node[key] for key in sorted(keys, key=lambda key: (len(key), key))])


def _iterate_attributes(attributes: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(attributes, dict):
        return iter(attributes.items())
    return (
        (str(pair.get("key")), _decode_otlp_value(pair.get("value")))
        for pair in filter_dicts(attributes)
    )


def _decode_otlp_value(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    kind, inner = next(iter(value.items()), ("", None))
    if kind.startswith("array"):
        return [_decode_otlp_value(item) for item in as_list(as_dict(inner).get("values"))]
    if kind.startswith("kvlist"):
        return dict(_iterate_attributes(as_dict(inner).get("values")))
    if kind.startswith("int") and isinstance(inner, str) and inner[:19].isdecimal():
        return int(inner) if inner.isdecimal() and len(inner) < 20 else inner
    return inner


def _read_raw_span(raw: Json) -> RawSpan:
    attributes = build_attribute_tree(get_first(raw, "attributes", "tags"))
    if kind := parse_string(raw.get("span_kind")):
        attributes.setdefault("openinference", {"span": {"kind": kind}})
    start = parse_timestamp(get_first(raw, *_START_TIME_PATHS))
    end = (
        parse_timestamp(get_first(raw, *_END_TIME_PATHS))
        or start + (parse_float(raw.get("duration")) or 0) / 1e6
    )
    status = get_first(raw | {"attributes": attributes}, *_STATUS_PATHS)
    events = []
    for event in filter_dicts(get_first(raw, "events", "span_events", "logs")):
        fields = build_attribute_tree(get_first(event, "attributes", "fields"))
        name = (
            event.get("name") or event.get("event_name") or get_first(fields, "event.name", "event")
        )
        events.append((parse_string(name) or "", fields))
    span = Span(
        parse_string(get_first(raw, *_TRACE_ID_PATHS)) or "",
        parse_string(get_first(raw, *_SPAN_ID_PATHS)) or "",
        parse_string(get_first(raw, *_PARENT_ID_PATHS, "parentSpanContext.spanId")),
        parse_string(get_first(raw, "name", "operationName")) or "",
        start,
        end,
        failed=str(status).upper() in _ERROR_STATUSES,
    )
    return RawSpan(span, attributes, events)
