"""Harbor's Agent Trajectory Interchange Format."""

from collections.abc import Iterator
from dataclasses import replace

from car_core.errors import InputError
from car_core.importers.content import create_result_message, extract_text
from car_core.importers.messages import extend_turn, read_messages
from car_core.importers.model_calls import aggregate_usage, read_tools, read_usage
from car_core.importers.settings import read_settings
from car_core.importers.source import Format, Source
from car_core.importers.subagents import mark_as_continuation
from car_core.importers.values import (
    Json,
    as_dict,
    drop_empty,
    filter_dicts,
    get_by_path,
    get_first,
    parse_int,
    parse_string,
)
from car_core.trace import Message, Trace


def _read_traces(record: Json, source: Source) -> Iterator[Trace]:
    steps = filter_dicts(record.get("steps"))
    if not steps:
        raise InputError("This ATIF trajectory has no steps. Export it again.")
    sidechain_steps = [step for step in steps if get_by_path(step, "extra.is_sidechain")]
    main_steps = [step for step in steps if not get_by_path(step, "extra.is_sidechain")]
    opening, *later_parts = _split_at_compactions(main_steps or sidechain_steps)
    main = previous = _build_trace(opening, record, files=_get_referenced_files(record, steps))
    yield main
    for part in later_parts:
        if (trace := _build_trace(part, record)).steps:
            yield (previous := mark_as_continuation(previous, trace))
    for part in _split_sidechains(sidechain_steps if main_steps else []):
        yield _link_subagent(_build_trace(part, record), main)
    for embedded in filter_dicts(record.get("subagent_trajectories")):
        with source.capture_errors("an embedded sub-agent"):
            for trace in _read_traces(embedded, source):
                yield replace(trace, parent=trace.parent or main.id)


def _link_subagent(trace: Trace, main: Trace) -> Trace:
    """Return `trace` with `main` as its parent.

    A missing prompt is copied from the parent's call whose result contains the sub-agent's answer.
    """
    answer = trace.answer.partition("\n")[0][:60]
    for call in main.calls if answer and not trace.opening_context else ():
        if (prompt := parse_string(call.arguments.get("prompt"))) and answer in (call.result or ""):
            messages = [{"role": "user", "content": prompt}, *trace.messages]
            return replace(trace, messages=messages, parent=main.id)
    name = None if trace.request else f"Sub-agent of: {main.title}"
    return replace(trace, name=name, parent=main.id)


def _split_at_compactions(steps: list[Json]) -> list[list[Json]]:
    parts: list[list[Json]] = [[]]
    for step in steps:
        if parts[-1] and get_by_path(step, "extra.context_management.boundary") == "replace":
            parts.append([])
        parts[-1].append(step)
    return parts


def _split_sidechains(steps: list[Json]) -> list[list[Json]]:
    """Group `steps` by sub-agent.

    If agent ids are missing, a sub-agent is assumed to end at its first response without a tool
    call.
    """
    if all(get_by_path(step, "extra.agent_id") for step in steps):
        by_agent: dict[str, list[Json]] = {}
        for step in steps:
            by_agent.setdefault(str(get_by_path(step, "extra.agent_id")), []).append(step)
        return list(by_agent.values())
    parts: list[list[Json]] = [[]]
    for step, next_step in zip(steps, [*steps[1:], {}], strict=True):
        parts[-1].append(step)
        is_final_reply = step.get("source") == "agent" and not step.get("tool_calls")
        if is_final_reply and next_step and not _is_same_turn(step, next_step):
            parts.append([])
    return parts


def _is_same_turn(step: Json, next_step: Json) -> bool:
    """Return True if `step` and `next_step` belong to one turn.

    Converters write one step per content block and repeat the turn's token counts.
    """
    if not step.get("source") == next_step.get("source") == "agent":
        return False
    if "is_sidechain" not in as_dict(step.get("extra")):
        return False
    if not (tokens := parse_int(get_by_path(next_step, "metrics.prompt_tokens"))):
        return bool(get_by_path(step, "metrics.prompt_tokens") or step.get("tool_calls")) and bool(
            next_step.get("tool_calls")
        )
    return tokens == parse_int(get_by_path(step, "metrics.prompt_tokens"))


def _build_trace(steps: list[Json], record: Json, files: list[str] | None = None) -> Trace:
    notes: list[str] = []
    messages: list[Message] = []
    turn: Message | None = None
    metrics: list[object] = []
    opening = 0
    for previous, step in zip([{}, *steps], steps, strict=False):
        message = _read_step_message(step, notes)
        if turn and _is_same_turn(previous, step):
            extend_turn(turn, message)
            metrics[-1:] = [step.get("metrics") or metrics[-1]] if metrics else []
        else:
            messages.append(message)
            turn = message if message["role"] == "assistant" else None
            if turn and not step.get("is_copied_context"):
                metrics.append(step.get("metrics"))
        messages += _read_observations(step, message, notes)
        if step.get("is_copied_context") and not metrics:
            opening = len(messages)
    if opening:
        notes.append("It continues another file. The steps copied from there are context.")
    if files:
        notes.append("It names other files, which are read only when their folder is loaded.")
    agent = as_dict(record.get("agent"))
    models = (parse_string(step.get("model_name")) for step in steps)
    return Trace(
        messages,
        opening=opening,
        tools=read_tools(agent.get("tool_definitions")),
        model=next(filter(None, models), parse_string(agent.get("model_name"))),
        settings=read_settings(agent.get("extra")),
        format="atif",
        notes=tuple(notes),
        metadata=drop_empty(agent=parse_string(agent.get("name")), named_files=files),
        **aggregate_usage(map(read_usage, metrics)),
    )


def _read_step_message(step: Json, notes: list[str]) -> Message:
    text = step.get("message")
    if (call := as_dict(get_by_path(step, "tool_calls.0"))) and text == (
        f"Executed {call.get('function_name')} {call.get('tool_call_id')}"
    ):
        text = None  # generated by the converter, not by the model
    fields = {key: step.get(key) for key in ("tool_calls", "reasoning_content")}
    role = parse_string(step.get("source")) or "user"
    return read_messages({"role": role, "content": extract_text(text, notes), **fields}, notes)[0]


def _read_observations(step: Json, message: Message, notes: list[str]) -> list[Message]:
    calls = message.get("tool_calls", ())
    results = [
        r
        for r in filter_dicts(get_by_path(step, "observation.results"))
        if calls or r.get("content")
    ]
    texts = [extract_text(result.get("content"), notes) for result in results]
    if not calls:
        return [{"role": "user", "content": text} for text in texts]
    ids = [parse_string(result.get("source_call_id")) for result in results]
    if len(results) == 1 < len(calls) and not ids[0]:
        notes.append("Where one result answers several calls, it stands with the last of them.")
        ids, texts = [call["id"] for call in calls], [""] * (len(calls) - 1) + texts
    failed = bool(
        get_first(step, "extra.tool_result_is_error", "extra.tool_result_metadata.is_error")
    )
    return [
        create_result_message(call_id, text, None, failed=failed and len(calls) == 1)
        for call_id, text in zip(ids, texts, strict=True)
    ]


def _get_referenced_files(record: Json, steps: list[Json]) -> list[str]:
    results = (
        result
        for step in steps
        for result in filter_dicts(get_by_path(step, "observation.results"))
    )
    references = (ref for r in results for ref in filter_dicts(r.get("subagent_trajectory_ref")))
    names = [
        record.get("continued_trajectory_ref"),
        *(r.get("trajectory_path") for r in references),
    ]
    return [name for name in names if isinstance(name, str)]


FORMAT = Format(lambda record: str(record.get("schema_version")).startswith("ATIF-v"), _read_traces)
