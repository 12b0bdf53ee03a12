"""LangSmith runs, as the SDK uploads them or the API lists them. Its "run" is a span."""

from collections.abc import Iterator
from itertools import count

from car_core.importers.handoffs import read_graph_node
from car_core.importers.labels import extract_user_labels
from car_core.importers.model_calls import read_model_call, read_usage
from car_core.importers.source import Format, Record, Source
from car_core.importers.spans.runs import read_runs
from car_core.importers.spans.span import Span, parse_timestamp, read_tool_execution
from car_core.importers.values import (
    Json,
    as_dict,
    drop_empty,
    filter_dicts,
    get_by_path,
    get_first,
    parse_string,
)
from car_core.trace import Trace


def _matches_record(record: Json) -> bool:
    runs = [record, *filter_dicts(record.get("post"))[:1], *filter_dicts(record.get("patch"))[:1]]
    return any("dotted_order" in run or "run_type" in run for run in runs)


def _flatten_runs(run: Json, inherited_fields: Json, id_counter: Iterator[int]) -> Iterator[Json]:
    run = inherited_fields | drop_empty(**run)
    run["id"] = parse_string(get_first(run, "id", "run_id")) or str(next(id_counter))
    yield run
    parent_fields = {"trace_id": run.get("trace_id") or run["id"], "parent_run_id": run["id"]}
    for child in filter_dicts(run.get("child_runs")):
        yield from _flatten_runs(child, parent_fields, id_counter)


def _read_traces(records: list[Record], source: Source) -> Iterator[Trace]:
    runs_by_id: dict[str, Json] = {}
    id_counter = count()
    for _, record in records:
        for root_run in filter_dicts(record.get("post")) + filter_dicts(record.get("patch")) or [
            record
        ]:
            for run in _flatten_runs(root_run, {}, id_counter):
                previous = runs_by_id.get(run["id"], {})
                extra = as_dict(previous.get("extra")) | as_dict(run.get("extra"))
                runs_by_id[run["id"]] = previous | run | {"extra": extra}
    spans, metadata = [], {}
    for run_id, run in sorted(
        runs_by_id.items(), key=lambda item: str(item[1].get("dotted_order"))
    ):
        with source.capture_errors(f"run {run_id[:40]}"):
            spans.append(span := _read_span(run_id, run))
            if not span.parent_id:
                example = {"reference_example_id": run.get("reference_example_id")}
                fields = get_by_path(run, "extra.metadata")
                metadata[span.trace_id] = extract_user_labels(example, fields, tags=run.get("tags"))
    return read_runs(spans, source, "langsmith", metadata)


def _read_span(run_id: str, run: Json) -> Span:
    span = Span(
        parse_string(run.get("trace_id") or run.get("parent_run_id")) or run_id,
        run_id,
        parse_string(run.get("parent_run_id")),
        parse_string(run.get("name")) or "",
        parse_timestamp(run.get("start_time")),
        parse_timestamp(get_first(run, "end_time", "start_time")),
        failed=bool(run.get("error")),
    )
    inputs, outputs = run.get("inputs"), run.get("outputs")
    if run.get("run_type") == "tool":
        span.kind = "tool"
        span.tool_execution = read_tool_execution(
            span.name,
            get_by_path(run, "extra.tool_call_id"),
            inputs,
            as_dict(outputs).get("output", outputs),
            str(run["error"]) if span.failed else None,
        )
    elif run.get("run_type") == "llm":
        span.kind = "model"
        request = as_dict(get_by_path(run, "extra.invocation_params")) | drop_empty(
            **as_dict(inputs)
        )
        call = span.model_call = read_model_call(request, outputs)
        call.model = call.model or parse_string(get_by_path(run, "extra.metadata.ls_model_name"))
        span.graph_node = read_graph_node(get_by_path(run, "extra.metadata"))
        call.usage = read_usage(run) or call.usage
    elif not span.parent_id:
        span.kind = "agent"
        span.model_call = read_model_call(None, as_dict(outputs).get("messages"))
    return span


FORMAT = Format(_matches_record, _read_traces, joins_records=True)
