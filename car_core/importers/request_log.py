"""Compare each model call's input with the conversation so far, and build the `RequestLog`."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

from car_core.importers.model_calls import ModelCall
from car_core.importers.values import Json
from car_core.trace import Message, Trace, compute_action_key, to_json
from car_core.trace.handoffs import get_handoff_target
from car_core.trace.requests import (
    RequestConfig,
    RequestLog,
    StepRequest,
    View,
    ViewEntry,
    apply_patch,
    create_full_view,
    encode_view,
    split_system_message,
)

type InputMatches = list[tuple[Message | None, Json | None]]
"""For each input message: the conversation's message and the patch to it, or None and itself."""

_ECHOED_KEYS = (
    *("tool_calls", "name", "phase", "native"),
    *("reasoning_content", "reasoning_details", "reasoning_items"),
)


class InputMatcher:
    """Finds a call's input messages among the messages of one conversation."""

    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._indices_by_key: dict[Hashable, list[int]] = defaultdict(list)
        self._echoed_count = 0

    def add_message(self, message: Message) -> None:
        self._indices_by_key[_get_match_key(message)].append(len(self._messages))
        self._messages.append(message)

    def match_inputs(self, call: ModelCall) -> InputMatches | None:
        """Return None if `call` received the whole conversation unchanged."""
        _, inputs = split_system_message(call.inputs)
        if inputs == self._messages:
            return None
        matches: InputMatches = []
        limit = len(self._messages)
        for message in reversed(inputs):  # trimming keeps the end, so equal messages match there
            indices = self._indices_by_key.get(_get_match_key(message), [])
            if not (earlier_count := bisect_left(indices, limit)):
                matches.append((None, message))
                continue
            limit = indices[earlier_count - 1]
            original = self._messages[limit]
            if call.is_verbatim and limit >= self._echoed_count and "native" in message:
                original["native"] = message["native"]  # the items as the agent sends them back
            matches.append((original, _compute_patch(original, message, call.is_verbatim)))
        self._echoed_count = len(self._messages)
        is_unchanged = len(matches) == len(self._messages) and not any(p for _, p in matches)
        return None if is_unchanged else matches[::-1]


def get_turn_key(turn: Message) -> Hashable:
    return compute_action_key(turn) or (turn["content"] or "").strip()


def _get_match_key(message: Message) -> Hashable:
    role = message["role"]
    if role == "assistant":
        return role, get_turn_key(message)
    return role, message["tool_call_id" if role == "tool" else "content"]


def _compute_patch(original: Message, sent: Message, is_verbatim: bool) -> Json | None:
    """Tracing libraries omit parts of earlier turns, so only verbatim calls can patch those."""
    keys: tuple[str, ...] = ("content", "content_parts")
    if original["role"] == "assistant":
        keys = ("content", *_ECHOED_KEYS) if is_verbatim else ()
    elif not is_verbatim:
        keys = keys if original["content"] != sent["content"] else ()
    patch = {k: sent.get(k) for k in keys if (sent.get(k) or None) != (original.get(k) or None)}
    return patch or None


def attach_requests(
    trace: Trace, requests: Iterable[tuple[ModelCall, InputMatches | None]]
) -> Trace:
    """Return `trace` with the call and the matched input of each of its steps.

    `Trace.requests` stays None if the other fields imply it.
    """
    _, conversation = split_system_message(trace.messages)
    offset = len(trace.messages) - len(conversation)
    positions = {id(message): position for position, message in enumerate(conversation)}
    configs: list[RequestConfig] = []
    config_indices: dict[bytes, int] = {}
    steps: list[StepRequest] = []
    previous_call: ModelCall | None = None
    previous_view, handoff_target, config_index = None, None, 0
    for step, (call, matches) in zip(trace.steps, requests, strict=False):
        if call is not previous_call:
            if previous_call and previous_call.system_prompt != call.system_prompt:
                names = (tool_call.name for tool_call in trace.steps[step.index - 1].calls)
                handoff_target = next(filter(None, map(get_handoff_target, names)), handoff_target)
            config = _build_config(trace, call, call.agent or handoff_target)
            config_index = config_indices.setdefault(to_json(config, sort=True), len(configs))
            if config_index == len(configs):
                configs.append(config)
        view: View | None = None
        if matches is not None:
            view = [
                ViewEntry(positions[id(original)], patch)
                if id(original) in positions
                else ViewEntry(None, apply_patch(original or {}, patch))
                for original, patch in matches
            ]
            if view == create_full_view(step.start - offset):
                view = None
        segments = None if view is None else encode_view(view, previous_view or [])
        steps.append(StepRequest(config_index, segments))
        previous_call, previous_view = call, view
    while len(steps) > 1 and steps[-1] == steps[-2] == StepRequest(steps[-1].config):
        steps.pop()
    log = RequestLog(configs, [] if steps == [StepRequest()] else steps) if configs else None
    return trace if log is None or _is_implied(log, trace) else replace(trace, requests=log)


def _build_config(trace: Trace, call: ModelCall, agent: str | None) -> RequestConfig:
    system_message, _ = split_system_message(call.inputs[:1])
    if system_message is None and call.is_complete:
        system_message = {}
    if (system_message or None) == split_system_message(trace.messages[:1])[0]:
        system_message = None
    tools = None
    if call.tools != trace.tools and (call.tools or call.is_complete):
        tools = _abbreviate_tools(call.tools, trace.tools)
    settings = call.request_settings
    if call.api == "chat" and not call.is_verbatim:
        settings = call.settings | settings
    has_native_fields = settings or any("native" in tool for tool in call.tools)
    api = call.api if has_native_fields else "chat"
    return RequestConfig(agent, system_message, tools, call.model or trace.model, api, settings)


def _abbreviate_tools(tools: Sequence[Json], known_tools: Sequence[Json]) -> list[str | Json]:
    return [tool["function"]["name"] if tool in known_tools else tool for tool in tools]


def _is_implied(log: RequestLog, trace: Trace) -> bool:
    """Whether `log` adds nothing to `trace`, apart from the name of its only agent."""
    configs = [replace(config, agent=None) for config in log.configs]
    return not log.steps and configs == trace.request_log.configs
