"""Decide whether a call by another agent continues a conversation, or starts a separate run.

A handoff or the next graph node continues it. A sub-agent, a simulated user or a judge does not.
"""

from collections.abc import Sequence

from car_core.importers.model_calls import ModelCall
from car_core.importers.values import Json, as_dict, decode_embedded_json, parse_string
from car_core.trace import Message
from car_core.trace.handoffs import extract_labels, get_handoff_target, is_tool_call_required


def read_graph_node(metadata: object) -> str | None:
    """Return the outermost node in the LangGraph `metadata` of a call, or None."""
    fields: Json = as_dict(decode_embedded_json(metadata))
    namespace = parse_string(fields.get("langgraph_checkpoint_ns")) or ""
    return namespace.partition(":")[0] or parse_string(fields.get("langgraph_node"))


def continues_with_history(calls: Sequence[ModelCall], turn: Message, call: ModelCall) -> bool:
    """Whether `call`, whose input repeats the last `turn` of `calls`, takes over the run."""
    last_role = call.inputs[-1]["role"]
    return (
        _is_next_node(calls[-1], call)
        or ("tool_calls" in turn and (last_role == "tool" or _has_handoff_call(turn)))
        or last_role == "assistant"
        or any(earlier.system_prompt == call.system_prompt for earlier in calls)
    )


def continues_without_history(
    calls: Sequence[ModelCall], turn: Message, call: ModelCall, request: str
) -> bool:
    """Whether `call` takes over the run, although its input lacks the last `turn` of `calls`.

    `request` is the run's first user message.
    """
    previous = calls[-1]
    is_routing_call = _has_handoff_call(turn) or _is_forced_call(previous)
    if "tool_calls" in turn and not is_routing_call:
        return False  # a tool is running, so `call` belongs to a sub-agent
    if previous.graph_run and call.graph_run:
        return _is_next_node(previous, call)
    has_turns = any(message["role"] == "assistant" for message in call.inputs)
    is_new_attempt = not has_turns and call.system_prompt == calls[0].system_prompt
    if is_new_attempt or previous.system_prompt == call.system_prompt:
        return False
    if not (request and any(request in (message["content"] or "") for message in call.inputs)):
        return False
    if _has_handoff_call(turn):
        return True
    # Without framework metadata, a router is a call that returns a label to an agent with tools.
    is_router = bool(extract_labels(turn)) and (is_routing_call or not previous.tools)
    return is_router and bool(call.tools) and not (_is_forced_call(call) or previous.agent)


def _is_next_node(previous: ModelCall, call: ModelCall) -> bool:
    return call.graph_run is not None and call.graph_run == previous.graph_run


def _has_handoff_call(turn: Message) -> bool:
    return any(get_handoff_target(c["function"]["name"]) for c in turn.get("tool_calls", ()))


def _is_forced_call(call: ModelCall) -> bool:
    """Whether `call` uses its only tool for structured output."""
    return len(call.tools) == 1 and is_tool_call_required(call.settings | call.request_settings)
