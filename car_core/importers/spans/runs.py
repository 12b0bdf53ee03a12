"""Rebuild runs from spans: one for each trace id, and one more for each sub-agent in it."""

from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from car_core.errors import InputError
from car_core.importers.conversations import Conversation, ConversationAssembler, Turn
from car_core.importers.model_calls import ModelCall, prepend_system_prompt
from car_core.importers.source import Source
from car_core.importers.spans.span import Span, ToolExecution
from car_core.importers.values import Json
from car_core.text import format_count
from car_core.trace import Trace, compute_call_key, make_assistant_message, truncate_text

_CONTENT_CAPTURE_ADVICE = (
    "Turn on content capture in the instrumentation (for OpenTelemetry, "
    "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT), run the agent again and export that."
)


@dataclass(frozen=True)
class _Ancestors:
    """The nearest spans of each kind that enclose a span."""

    agent: Span | None = None
    tool: Span | None = None
    model: Span | None = None
    """Set only if no agent or tool span is in between, in which case both spans record one call."""

    @property
    def scope(self) -> Hashable:
        return self.agent, self.tool


@dataclass(frozen=True)
class _GeneratedTurn:
    span: Span
    conversation: Conversation
    turn: Turn


def read_runs(
    spans: Iterable[Span], source: Source, format: str, metadata: Mapping[str, Json] | None = None
) -> Iterator[Trace]:
    by_trace: dict[str, dict[str, Span]] = defaultdict(dict)
    for span in sorted(spans, key=lambda span: span.start):
        by_trace[span.trace_id][span.id or str(id(span))] = span
    for trace_id, spans_by_id in by_trace.items():
        trace_metadata = {"trace_id": trace_id, **(metadata or {}).get(trace_id, {})}
        with source.capture_errors(
            f"trace {truncate_text(trace_id, 40)}" if len(by_trace) > 1 else ""
        ):
            yield from _build_traces(spans_by_id, format, trace_metadata)


def _build_traces(spans: dict[str, Span], format: str, metadata: Json) -> list[Trace]:
    ancestors_by_span = _compute_ancestors(spans)
    models = _select_model_spans(ancestors_by_span)
    tools = [
        (s, s.tool_execution)
        for s in ancestors_by_span
        if s.tool_execution and not _is_duplicate_tool_span(s, ancestors_by_span[s].tool)
    ]
    tools.sort(key=lambda entry: entry[0].start)
    notes = []
    if failed_call_count := sum(
        span.failed and not span.model_call.outputs
        for span in ancestors_by_span
        if span.kind == "model"
    ):
        notes.append(f"{format_count(failed_call_count, 'model call')} failed and left no reply.")
    if not models:
        if not any(run.result for _, run in tools):
            raise InputError(_describe_empty_trace(ancestors_by_span))
        notes.append(
            f"The trace holds tool spans only, with no prompt or reply. {_CONTENT_CAPTURE_ADVICE}"
        )

    assembler, generated_turns = ConversationAssembler(), []
    spans_by_conversation: dict[Conversation, list[Span]] = defaultdict(list)
    tool_starts, previous_start = [span.start for span, _ in tools], 0.0
    for span in models or [replace(tools[0][0], model_call=ModelCall())]:
        ancestors = ancestors_by_span.get(span, _Ancestors())
        tool_ran = bisect_left(tool_starts, previous_start) < bisect_right(tool_starts, span.start)
        if span.graph_node:
            span.model_call.agent, span.model_call.graph_run = span.graph_node, (ancestors.tool,)
        elif ancestors.agent:
            span.model_call.agent = ancestors.agent.name or None
        conversation = assembler.add_call(
            span.model_call, ancestors.scope, caller=ancestors.tool, tool_ran=tool_ran or not tools
        )
        if (
            not spans_by_conversation[conversation] and ancestors.agent
        ):  # prompt and tools may be on the agent span only
            call, agent = span.model_call, ancestors.agent.model_call
            conversation.opening = prepend_system_prompt(
                conversation.opening, call.system_prompt or agent.system_prompt
            )
            call.tools = call.tools or agent.tools
        spans_by_conversation[conversation].append(span)
        new_turn_count = sum(message["role"] == "assistant" for message in span.model_call.outputs)
        generated_turns += [
            _GeneratedTurn(span, conversation, turn)
            for turn in conversation.turns[-new_turn_count:]
            if new_turn_count
        ]
        previous_start = span.start

    conversation_by_span: dict[Span | None, Conversation] = {}
    if any("tool_calls" in entry.turn.message for entry in generated_turns):
        if unmatched_count := _attach_tool_results(generated_turns, tools, conversation_by_span):
            notes.append(
                f"Left out: {format_count(unmatched_count, 'tool span')} "
                "that no model turn asked for."
            )
    elif tools:
        _add_calls_from_spans(
            generated_turns,
            tools,
            ancestors_by_span,
            assembler.conversations[0],
            conversation_by_span,
        )
        notes.append("No turn holds a structured call, so the tool spans were read as the calls.")

    def get_ancestors(conversation: Conversation) -> _Ancestors:
        return ancestors_by_span.get(spans_by_conversation[conversation][0], _Ancestors())

    def get_priority(conversation: Conversation) -> tuple[bool, float]:
        duration = (
            spans_by_conversation[conversation][-1].end
            - spans_by_conversation[conversation][0].start
        )
        return get_ancestors(conversation).tool is None, duration

    main = max(assembler.conversations, key=get_priority)
    main.notes += notes
    traces = {main: main.to_trace(history_is_context=True, format=format, metadata=metadata)}
    for conversation in assembler.conversations:
        if conversation is not main:
            ancestors = get_ancestors(conversation)
            parent = traces.get(conversation_by_span.get(ancestors.tool, main), traces[main])
            trace = conversation.to_trace(history_is_context=True, format=format, parent=parent.id)
            is_different_agent = (
                ancestors.agent and ancestors.agent is not get_ancestors(main).agent
            )
            name = (
                f"{ancestors.agent.name}: {trace.title}"
                if ancestors.agent and is_different_agent
                else None
            )
            traces[conversation] = replace(
                trace, name=name, metadata={"trace_id": metadata["trace_id"]}
            )
    return list(traces.values())


def _compute_ancestors(spans: dict[str, Span]) -> dict[Span, _Ancestors]:
    ancestors_by_span: dict[Span, _Ancestors] = {}
    for span in spans.values():
        path: dict[Span, None] = {}
        parent: Span | None = span
        while parent and parent not in ancestors_by_span and parent not in path:
            path[parent] = None
            parent = spans.get(parent.parent_id or "")
        for child in reversed(path):
            ancestors = ancestors_by_span.get(parent) if parent else None
            if ancestors is None or parent is None:
                ancestors = _Ancestors()
            elif parent.kind == "model":
                ancestors = replace(ancestors, model=parent)
            elif parent.kind == "tool":
                ancestors = _Ancestors(ancestors.agent, parent)
            elif parent.kind == "agent":
                ancestors = _Ancestors(parent, ancestors.tool)
            ancestors_by_span[child], parent = ancestors, child
    return ancestors_by_span


def _select_model_spans(ancestors_by_span: dict[Span, _Ancestors]) -> list[Span]:
    """Return the innermost span with a response for each model call.

    Falls back to agent spans with a response, then to the last model span that has inputs.
    """
    for kind in ("model", "agent"):
        spans = [
            span for span in ancestors_by_span if span.kind == kind and span.model_call.outputs
        ]
        wrappers: set[Span] = set()
        for span in spans:
            outer = getattr(ancestors_by_span[span], kind)
            while (
                outer
                and outer not in wrappers
                and ancestors_by_span[outer].tool is ancestors_by_span[span].tool
            ):
                wrappers.add(outer)
                span.model_call.tools = span.model_call.tools or outer.model_call.tools
                outer = getattr(ancestors_by_span[outer], kind)
        if spans := [span for span in spans if span not in wrappers]:
            return sorted(spans, key=lambda span: span.start)
    return [span for span in ancestors_by_span if span.kind == "model" and span.model_call.inputs][
        -1:
    ]


def _is_duplicate_tool_span(span: Span, outer: Span | None) -> bool:
    """Return True if `span` duplicates the enclosing tool span `outer`, as when two
    instrumentations record one call.
    """
    names = [
        s.tool_execution.call["function"]["name"] for s in (span, outer) if s and s.tool_execution
    ]
    return len(names) == 2 and names[0] == names[1]


def _attach_tool_results(
    generated_turns: list[_GeneratedTurn],
    tools: list[tuple[Span, ToolExecution]],
    conversation_by_span: dict[Span | None, Conversation],
) -> int:
    """Attach each tool span's result to its matching call. Return the number of unmatched spans."""
    pending_calls: dict[Hashable, deque[tuple[_GeneratedTurn, int]]] = defaultdict(deque)
    for entry in {entry.turn: entry for entry in generated_turns}.values():
        for call_index, call in enumerate(entry.turn.message.get("tool_calls", ())):
            for match_key in _get_call_match_keys(call):
                pending_calls[match_key].append((entry, call_index))
    matched_calls: set[tuple[Turn, int]] = set()
    for span, run in tools:
        for match_key in _get_call_match_keys(run.call):
            queue = pending_calls[match_key]
            while queue and (queue[0][0].turn, queue[0][1]) in matched_calls:
                queue.popleft()
            if queue:
                entry, call_index = queue.popleft()
                matched_calls.add((entry.turn, call_index))
                conversation_by_span[span] = entry.conversation
                if run.result:
                    entry.turn.span_results[call_index] = run.result
                break
    return len(tools) - len(matched_calls)


def _get_call_match_keys(call: Json) -> list[Hashable]:
    """Return the keys that match `call` to its span, from most to least specific."""
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    return [
        *([("id", call["id"])] if call["id"] else []),
        ("key", compute_call_key(name, arguments)),
        name,
    ]


def _add_calls_from_spans(
    generated_turns: list[_GeneratedTurn],
    tools: list[tuple[Span, ToolExecution]],
    ancestors_by_span: dict[Span, _Ancestors],
    conversation: Conversation,
    conversation_by_span: dict[Span | None, Conversation],
) -> None:
    """Add each tool span as a call of its agent's preceding turn.

    Used when no turn has structured calls, as when the model writes code.
    """
    by_agent: dict[Span | None, list[_GeneratedTurn]] = defaultdict(list)
    for entry in generated_turns:
        by_agent[
            entry.span if entry.span.kind == "agent" else ancestors_by_span[entry.span].agent
        ].append(entry)
    turns_to_insert: dict[Turn | None, list[Turn]] = defaultdict(list)
    for span, run in tools:
        agent_turns = by_agent.get(ancestors_by_span[span].agent, generated_turns)
        insertion_index = bisect_right(agent_turns, span.start, key=lambda entry: entry.span.start)
        previous_turn = agent_turns[max(insertion_index - 1, 0)] if agent_turns else None
        if previous_turn and span.end > previous_turn.span.end - 1e-6:
            turn = previous_turn.turn
        else:  # the tool ran before that response was complete
            turn = Turn(make_assistant_message())
            turns_to_insert[previous_turn.turn if previous_turn else None].append(turn)
        calls = turn.message.setdefault("tool_calls", [])
        if run.result:
            turn.span_results[len(calls)] = run.result
        calls.append(run.call)
        conversation_by_span[span] = previous_turn.conversation if previous_turn else conversation
    for owner in {conversation, *conversation_by_span.values()}:
        owner.turns = [turn for old in owner.turns for turn in (*turns_to_insert[old], old)]
    conversation.turns += turns_to_insert[None]


def _describe_empty_trace(spans: Iterable[Span]) -> str:
    if any(span.kind != "other" for span in spans):
        return (
            "The trace was captured without content: it has no prompts "
            f"or replies. {_CONTENT_CAPTURE_ADVICE}"
        )
    return (
        "The trace holds no model calls, only other spans. Instrument the model client, such as "
        "with OpenInference or OpenTelemetry GenAI, and export a trace of the agent."
    )
