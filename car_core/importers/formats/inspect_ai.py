"""Inspect AI logs, as JSON or as a zipped `.eval`."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

from car_core.errors import InputError
from car_core.importers.documents import read_records
from car_core.importers.labels import extract_user_labels
from car_core.importers.messages import read_messages
from car_core.importers.model_calls import aggregate_usage, read_tools, read_usage
from car_core.importers.settings import read_settings
from car_core.importers.source import Format, Source
from car_core.importers.values import (
    Json,
    as_dict,
    as_list,
    drop_empty,
    filter_dicts,
    get_by_path,
    get_first,
    parse_float,
    parse_int,
    parse_string,
)
from car_core.text import format_count
from car_core.trace import Trace

_HEADERS = ("header.json", "_journal/start.json")
_GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}
_ATTACHMENT_PREFIX = "attachment://"


def is_eval(names: Collection[str]) -> bool:
    return "_journal/start.json" in names or {"header.json", "summaries.json"} <= set(names)


def read_eval(
    names: Collection[str], read_member: Callable[[str], bytes], source: Source
) -> list[Trace]:
    def parse_member(name: str) -> Json:
        return as_dict(read_records(read_member(name), Source(f"{name} in {source.name}"))[0].value)

    header = parse_member(next(name for name in _HEADERS if name in names))
    traces = []
    for name in names:
        if name.startswith("samples/") and name.endswith(".json"):
            with source.capture_errors(name):
                traces.append(_build_trace(parse_member(name), header))
    if not traces and not source.errors:
        raise InputError(
            f"{source.name} is an Inspect log with no samples. Run it again without "
            "--no-log-samples, and let at least one sample finish."
        )
    if "header.json" not in names:
        source.record_error(
            "", "The evaluation was interrupted, so only its finished samples are here."
        )
    return sorted(traces, key=_get_sort_key)


def _get_sort_key(trace: Trace) -> tuple[int, str]:
    task_id = trace.task_id or ""
    return trace.trial or 0, task_id.zfill(20) if task_id.isdecimal() else task_id


def _read_traces(log: Json, source: Source) -> Iterator[Trace]:
    for sample_number, sample in enumerate(as_list(log["samples"]), 1):
        with source.capture_errors(f"sample {sample_number}"):
            yield _build_trace(as_dict(sample), log)


def _build_trace(sample: Json, log: Json) -> Trace:
    attachments = as_dict(sample.get("attachments"))
    entries = _resolve_attachments(sample.get("messages") or sample.get("input"), attachments)
    if not entries:
        raise InputError("It has no messages. Export the log again.")
    notes: list[str] = []
    messages = read_messages(entries, notes)
    model = parse_string(get_by_path(log, "eval.model"))
    events = [
        event for event in filter_dicts(sample.get("events")) if event.get("event") == "model"
    ]
    turn_ids = {parse_string(entry.get("id")) for entry in filter_dicts(entries)} - {None}
    agent_events = [
        event for event in events if parse_string(get_by_path(event, _REPLY_ID_PATH)) in turn_ids
    ]
    agent_events = agent_events or [
        event for event in events if event.get("model") == model and not event.get("role")
    ]
    if len(agent_events) < len(events):
        omitted_calls = format_count(len(events) - len(agent_events), "model call")
        notes.append(f"Left out: {omitted_calls} outside the conversation, such as a grader's.")
    if sample.get("error"):
        notes.append("The sample ended with an error.")
    scores = {name: as_dict(s).get("value") for name, s in as_dict(sample.get("scores")).items()}
    usage = [read_usage(get_by_path(event, "output.usage")) for event in agent_events]
    config = as_dict(get_by_path(log, "eval.model_generate_config")) | as_dict(
        get_by_path(log, "plan.config")
    )
    outcome = _read_outcome(scores, notes)
    return Trace(
        messages,
        tools=read_tools(
            _resolve_attachments(
                [t for e in agent_events for t in filter_dicts(e.get("tools"))], attachments
            )
        ),
        model=model,
        settings=read_settings(config | as_dict(get_by_path(agent_events, "0.config"))),
        task_id=parse_string(sample.get("id")),
        trial=parse_int(sample.get("epoch")),
        format="inspect",
        notes=tuple(notes),
        metadata=drop_empty(
            task=get_by_path(log, "eval.task"), target=sample.get("target"), scores=scores
        )
        | extract_user_labels(
            get_by_path(log, "eval.metadata"),
            sample.get("metadata"),
            tags=get_by_path(log, "eval.tags"),
        ),
        **outcome,
        **aggregate_usage(usage),
    )


_REPLY_ID_PATH = "output.choices.0.message.id"


def _read_outcome(scores: Json, notes: list[str]) -> Json:
    """Return the outcome fields for the first grade in `scores`.

    A numeric score has no pass threshold, so it sets only `score`.
    """
    grades = {
        name: float(value) if isinstance(value, bool) else _GRADES[value]
        for name, value in scores.items()
        if isinstance(value, bool) or parse_string(value) in _GRADES
    }
    if len(set(grades.values())) > 1:
        notes.append(f"The scorers disagree. The outcome is that of {next(iter(grades))!r}.")
    for score in grades.values():
        return {"score": score, "passed": None if 0 < score < 1 else score == 1}
    numbers = (parse_float(value) for value in scores.values())
    return drop_empty(score=next((score for score in numbers if score is not None), None))


def _resolve_attachments(value: Any, attachments: Json) -> Any:
    if isinstance(value, str) and value.startswith(_ATTACHMENT_PREFIX):
        return attachments.get(value.removeprefix(_ATTACHMENT_PREFIX), value)
    if isinstance(value, list):
        return [_resolve_attachments(item, attachments) for item in value]
    if isinstance(value, dict):
        return {key: _resolve_attachments(item, attachments) for key, item in value.items()}
    return value


FORMAT = Format(
    lambda record: "eval" in record and bool(get_first(record, "samples")), _read_traces
)
