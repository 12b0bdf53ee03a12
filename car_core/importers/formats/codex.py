"""Codex CLI session files."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from car_core.importers.messages import read_messages
from car_core.importers.model_calls import (
    aggregate_usage,
    prepend_system_prompt,
    read_usage,
)
from car_core.importers.settings import read_settings
from car_core.importers.source import Format, Record, Source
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
from car_core.trace import Trace, Usage

_TYPES = ("session_meta", "response_item", "turn_context", "event_msg", "compacted")


@dataclass
class _Context:
    """The items in one context window, between compactions."""

    initial_items: list[Json]
    items: list[Json] = field(default_factory=list)
    usage: dict[str, Usage | None] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def remove_last_turns(self, turn_count: int) -> None:
        while turn_count and self.items:
            turn_count -= self.items.pop().get("role") == "user"
        self.notes.append("Turns that were rolled back were left out.")


def _read_traces(records: list[Record], source: Source) -> Iterator[Trace]:
    lines = [(record["type"], as_dict(record["payload"])) for _, record in records]
    session = next((payload for kind, payload in lines if kind == "session_meta"), {})
    turn = next((payload for kind, payload in lines if kind == "turn_context"), {})
    has_prompts = any(kind == "response_item" and p.get("role") == "user" for kind, p in lines)
    contexts = [_Context([])]
    for kind, payload in lines:
        context, event = contexts[-1], payload.get("type") if kind == "event_msg" else None
        if kind == "response_item" and payload.get("type") != "ghost_snapshot":
            context.items.append(payload)
        elif kind == "compacted":
            summary = {"role": "user", "content": payload.get("message")}
            contexts.append(_Context(filter_dicts(payload.get("replacement_history")) or [summary]))
        elif event == "user_message" and not has_prompts:
            context.items.append({"role": "user", "content": payload.get("message")})
        elif event == "token_count" and (
            token_usage := get_by_path(payload, "info.last_token_usage")
        ):
            context.usage[str(get_by_path(payload, "info.total_token_usage"))] = read_usage(
                token_usage
            )
        elif event == "thread_rolled_back":
            context.remove_last_turns(parse_int(payload.get("num_turns")) or 0)
    previous_trace = None
    for context in contexts:
        trace = _build_trace(context, session, turn)
        if trace.steps or (context.items and not previous_trace):
            previous_trace = (
                mark_as_continuation(previous_trace, trace) if previous_trace else trace
            )
            yield previous_trace
    if not previous_trace:
        source.record_error(
            "", "This Codex session holds no messages. Pick another session's file."
        )


def _build_trace(context: _Context, session: Json, turn: Json) -> Trace:
    notes = context.notes
    prompt = parse_string(get_first(session, "base_instructions.text", "base_instructions"))
    initial_messages = prepend_system_prompt(read_messages(context.initial_items, notes), prompt)
    messages = initial_messages + read_messages(context.items, notes)
    return Trace(
        messages,
        opening=len(initial_messages) if context.initial_items else 0,
        model=parse_string(turn.get("model")),
        settings=read_settings(turn),
        format="codex",
        notes=tuple(notes),
        metadata=drop_empty(
            session_id=parse_string(session.get("id")),
            parent_session=parse_string(
                get_by_path(session, "source.subagent.thread_spawn.parent_thread_id")
            ),
        ),
        **aggregate_usage(context.usage.values()),
    )


FORMAT = Format(
    lambda record: "payload" in record and record.get("type") in _TYPES,
    _read_traces,
    joins_records=True,
    has_bookkeeping=True,
)
