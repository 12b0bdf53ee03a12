"""Claude Code session files, and the stream that its SDK prints."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from car_core.importers.messages import read_messages
from car_core.importers.model_calls import aggregate_usage, read_usage
from car_core.importers.source import Format, Record, Source
from car_core.importers.subagents import mark_as_continuation
from car_core.importers.values import (
    Json,
    as_dict,
    drop_empty,
    filter_dicts,
    get_by_path,
    get_first,
    parse_string,
)
from car_core.text import format_count
from car_core.trace import Trace


@dataclass(eq=False)
class _Context:
    """The lines in one context window: a session or a sub-agent, between compactions."""

    previous: _Context | None
    lines: list[Json] = field(default_factory=list)
    parent_indices: list[int | None] = field(default_factory=list)


def _matches_record(record: Json) -> bool:
    if "parentUuid" in record or ("sessionId" in record and "type" in record):
        return True
    return record.get("type") in ("user", "assistant") and "role" in as_dict(record.get("message"))


def _read_traces(records: list[Record], source: Source) -> Iterator[Trace]:
    traces: dict[_Context | None, Trace] = {}
    for context in _split_contexts([record for _, record in records]):
        trace, previous_trace = _build_trace(context), traces.get(context.previous)
        if trace.steps or (trace.messages and not previous_trace):
            traces[context] = (
                mark_as_continuation(previous_trace, trace) if previous_trace else trace
            )
            yield traces[context]
        elif previous_trace:
            traces[context] = previous_trace
    if not traces:
        source.record_error(
            "", "This Claude Code session holds no messages. Pick another session's file."
        )


def _split_contexts(lines: list[Json]) -> list[_Context]:
    contexts: list[_Context] = []
    position_by_uuid: dict[str | None, tuple[_Context, int]] = {}
    latest_by_stream: dict[tuple[bool, str | None], _Context] = {}
    for line in lines:
        uuid, parent = parse_string(line.get("uuid")), parse_string(line.get("parentUuid"))
        if uuid in position_by_uuid or not (uuid or _is_message_line(line)):
            continue
        stream = (_is_sidechain(line), _get_agent_id(line))
        context, parent_index = position_by_uuid.get(parent) or (latest_by_stream.get(stream), None)
        if context and _is_sidechain(context.lines[0]) != stream[0]:
            context, parent_index = latest_by_stream.get(stream), None
        if context and parent_index is None:  # no link, or a link to a line that was lost
            parent_index = len(context.lines) - 1
        is_compacted = line.get("subtype") == "compact_boundary" or line.get("isCompactSummary")
        has_parent_link = context is not None and bool(context.lines[-1].get("parentUuid"))
        is_restart = (
            parent is None and has_parent_link and _is_message_line(line) and line["type"] == "user"
        )
        if context is None or is_compacted or is_restart or (stream == (True, None) and not parent):
            is_same_session = (
                context
                and not stream[0]
                and _get_session_id(context.lines[-1]) == _get_session_id(line)
            )
            context, parent_index = (
                _Context(context if is_compacted or is_same_session else None),
                None,
            )
            contexts.append(context)
        if uuid:
            position_by_uuid[uuid] = (context, len(context.lines))
        context.lines.append(line)
        context.parent_indices.append(parent_index)
        latest_by_stream[stream] = context
    return contexts


def _get_active_lines(context: _Context) -> list[Json]:
    """Return the message lines on the branch that ends in the last message, including the parallel
    calls and results that fork from it.
    """
    message_indices = [index for index, line in enumerate(context.lines) if _is_message_line(line)]
    path, index = set(), message_indices[-1] if message_indices else None
    while index is not None:
        path.add(index)
        index = context.parent_indices[index]
    turns = {_get_turn_id(context.lines[index]) for index in path} - {None}
    active_lines, call_ids = [], set()
    for index in message_indices:
        line = context.lines[index]
        blocks = filter_dicts(get_by_path(line, "message.content"))
        has_call_result = any(
            parse_string(block.get("tool_use_id")) in call_ids for block in blocks
        )
        if index in path or has_call_result or _get_turn_id(line) in turns:
            active_lines.append(line)
            call_ids |= {parse_string(block.get("id")) for block in blocks} - {None}
    return active_lines


def _build_trace(context: _Context) -> Trace:
    active_lines, notes = _get_active_lines(context), []
    if rewound_count := sum(map(_is_message_line, context.lines)) - len(active_lines):
        notes.append(
            f"Left out: {format_count(rewound_count, 'line')} on branches that were rewound."
        )
    message_lines = [line for line in active_lines if not _is_notice(line)]
    if len(message_lines) < len(active_lines):
        notes.append(
            f"Left out: {format_count(len(active_lines) - len(message_lines), 'notice')} "
            "added by Claude Code."
        )
    entries: dict[object, Json] = {}
    call_id_by_agent = {}
    for index, line in enumerate(message_lines):
        message = as_dict(line["message"])
        content = message.get("content")
        blocks = content if isinstance(content, list) else [content or ""]
        entry = entries.setdefault(
            _get_turn_id(line) or index, {"role": line["type"], "content": []}
        )
        entry["content"] += blocks
        entry |= drop_empty(usage=message.get("usage"), model=parse_string(message.get("model")))
        if agent := parse_string(get_by_path(line, "toolUseResult.agentId")):
            call_id_by_agent[agent] = parse_string(get_by_path(blocks, "0.tool_use_id"))
    turns = [entry for entry in entries.values() if entry["role"] == "assistant"]
    prompts = {
        block.get("id"): get_by_path(block, "input.prompt")
        for turn in turns
        for block in filter_dicts(turn["content"])
        if parse_string(block.get("id")) and parse_string(get_by_path(block, "input.prompt"))
    }
    if call_id_by_agent:
        notes.append("Its sub-agents have files of their own, read only when the folder is loaded.")
    first_line = context.lines[0]
    return Trace(
        read_messages(list(entries.values()), notes),
        model=next((turn["model"] for turn in turns if "model" in turn), None),
        format="claude_code",
        notes=tuple(notes),
        metadata=drop_empty(
            agent_id=_get_agent_id(first_line),
            subagent_prompts={agent: prompts.get(call) for agent, call in call_id_by_agent.items()},
            **{
                "parent_session" if _is_sidechain(first_line) else "session_id": _get_session_id(
                    first_line
                )
                or "?"
            },
        ),
        **aggregate_usage(read_usage(turn.get("usage")) for turn in turns),
    )


def _is_message_line(line: Json) -> bool:
    return line.get("type") in ("user", "assistant") and isinstance(line.get("message"), dict)


def _is_notice(line: Json) -> bool:
    is_synthetic = get_by_path(line, "message.model") == "<synthetic>"
    return is_synthetic or bool(line.get("isMeta") or line.get("isApiErrorMessage"))


def _is_sidechain(line: Json) -> bool:
    return bool(line.get("isSidechain") or line.get("parent_tool_use_id"))


def _get_agent_id(line: Json) -> str | None:
    return (
        parse_string(get_first(line, "agentId", "parent_tool_use_id"))
        if _is_sidechain(line)
        else None
    )


def _get_session_id(line: Json) -> str | None:
    return parse_string(get_first(line, "sessionId", "session_id"))


def _get_turn_id(line: Json) -> str | None:
    return (
        parse_string(get_by_path(line, "message.id")) if line.get("type") == "assistant" else None
    )


FORMAT = Format(_matches_record, _read_traces, joins_records=True, has_bookkeeping=True)
