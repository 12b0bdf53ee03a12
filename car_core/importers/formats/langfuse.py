"""Langfuse traces: UI downloads, API and SDK exports, or observations without a trace."""

from collections.abc import Iterator

from car_core.importers.handoffs import read_graph_node
from car_core.importers.labels import extract_user_labels
from car_core.importers.model_calls import read_model_call, read_tools, read_usage
from car_core.importers.settings import read_settings
from car_core.importers.source import Format, Record, Source
from car_core.importers.spans.conventions import extract_model_call
from car_core.importers.spans.envelopes import build_attribute_tree
from car_core.importers.spans.runs import read_runs
from car_core.importers.spans.span import Span, SpanKind, parse_timestamp, read_tool_execution
from car_core.importers.values import (
    Json,
    as_dict,
    decode_embedded_json,
    drop_empty,
    filter_dicts,
    get_by_path,
    get_first,
    parse_string,
)
from car_core.trace import Trace

_KINDS: dict[str, SpanKind] = {"GENERATION": "model", "TOOL": "tool", "AGENT": "agent"}
_TYPES = (*_KINDS, "SPAN", "EVENT", "CHAIN", "RETRIEVER", "EVALUATOR", "EMBEDDING", "GUARDRAIL")
_COST_PATHS = ("totalCost", "costDetails.total", "cost_details.total", "calculatedTotalCost")


def _is_observation(record: Json) -> bool:
    return record.get("type") in _TYPES and bool(get_first(record, "traceId", "trace_id"))


def _get_observations(record: Json) -> list[Json]:
    if _is_observation(record):
        return [record]
    observations = filter_dicts(record.get("observations")) or filter_dicts(
        get_by_path(record, "trace.observations")
    )
    return [observation for observation in observations if observation.get("type") in _TYPES]


def _read_traces(records: list[Record], source: Source) -> Iterator[Trace]:
    spans, metadata = [], {}
    for location, record in records:
        with source.capture_errors(location):
            trace = {} if _is_observation(record) else as_dict(record.get("trace")) or record
            record_spans = [
                _read_span(observation, parse_string(trace.get("id")))
                for observation in _get_observations(record)
            ]
            if trace:
                trace_id = record_spans[0].trace_id
                root_call = read_model_call(trace.get("input"), trace.get("output"))
                spans.append(
                    Span(
                        trace_id, _ROOT_SPAN_ID, None, "", 0, 0, kind="agent", model_call=root_call
                    )
                )
                scores = filter_dicts(trace.get("scores") or record.get("scores"))
                metadata[trace_id] = drop_empty(
                    trace_name=parse_string(trace.get("name")),
                    scores={str(score.get("name")): score.get("value") for score in scores},
                    **extract_user_labels(
                        drop_empty(release=trace.get("release"), version=trace.get("version")),
                        trace.get("metadata"),
                        tags=decode_embedded_json(trace.get("tags")),
                    ),
                )
            spans += record_spans
    return read_runs(spans, source, "langfuse", metadata)


_ROOT_SPAN_ID = "the trace itself"


def _read_span(raw: Json, trace_id: str | None) -> Span:
    span = Span(
        trace_id or parse_string(get_first(raw, "traceId", "trace_id")) or "",
        parse_string(raw.get("id")) or "",
        parse_string(get_first(raw, "parentObservationId", "parent_observation_id"))
        or _ROOT_SPAN_ID,
        parse_string(raw.get("name")) or "",
        parse_timestamp(get_first(raw, "startTime", "start_time")),
        parse_timestamp(get_first(raw, "endTime", "end_time", "startTime", "start_time")),
        failed=raw.get("level") == "ERROR",
        kind=_KINDS.get(raw["type"], "other"),
    )
    metadata = as_dict(decode_embedded_json(raw.get("metadata")))
    attributes = build_attribute_tree(decode_embedded_json(metadata.get("attributes")))
    output = _decode_quoted_string(raw.get("output"))
    if span.kind == "tool" or as_dict(decode_embedded_json(output)).get("type") == "tool":
        span.kind = "tool"
        span.tool_execution = read_tool_execution(
            parse_string(get_first(attributes, "gen_ai.tool.name", "tool.name", "ai.toolCall.name"))
            or span.name,
            get_by_path(attributes, "gen_ai.tool.call.id"),
            raw.get("input"),
            output,
            (parse_string(get_first(raw, "statusMessage", "status_message")) or "")
            if span.failed
            else None,
        )
    elif span.kind != "other":
        call = read_model_call(_decode_quoted_string(raw.get("input")), output)
        call.model = parse_string(get_first(raw, "model", "provided_model_name")) or call.model
        call.tools = call.tools or read_tools(metadata.get("tools"))
        call.settings |= read_settings(get_first(raw, "modelParameters", "model_parameters"))
        tokens = raw.get("usageDetails") or raw.get("usage_details") or raw.get("usage")
        call.usage = read_usage(tokens, get_first(raw, *_COST_PATHS)) or call.usage
        span.graph_node = read_graph_node(metadata)
        span.model_call = call.fill_missing_fields(extract_model_call(attributes, []))
    return span


def _decode_quoted_string(value: object) -> object:
    """Decode `value` once if it is a quoted JSON string, which is how Langfuse downloads store
    plain text.
    """
    is_quoted = isinstance(value, str) and value.startswith('"')
    inner = decode_embedded_json(f"[{value}]") if is_quoted else None
    return inner[0] if isinstance(inner, list) and len(inner) == 1 else value


FORMAT = Format(lambda record: bool(_get_observations(record)), _read_traces, joins_records=True)
