"""Build the state before and after each step: redacted, sliced and truncated."""

import json
import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal, NamedTuple

from car_core.beliefs.question import get_asv_record
from car_core.beliefs.redaction import redact_text, redact_value
from car_core.errors import InputError
from car_core.trace import Message, Trace, as_text, format_message, make_tool_call, truncate_text

StateSlice = Literal["full", "evidence", "agent"]

DEFAULT_STATE_CHARACTERS = 6000
MAX_QUESTION_CHARACTERS = 2000
"""Every prompt starts with the request.

The state repeats it only if it exceeds this length or follows another non-system message.
"""
MIN_STATE_CHARACTERS = 200
MAX_QUOTES = 24
EMPTY_STATE_TEXT = "(nothing yet)"

_MAX_QUOTE_LENGTH = 300
_OLDER_CUT, _MIDDLE_CUT, _REST_CUT = "[older entries cut]", " [… cut …] ", " [rest cut]"
_EVIDENCE_FIELD = re.compile(
    r"evidence|observation|source|document|abstract|result|citation|passage|finding|snippet|quote",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class State:
    text: str
    is_truncated: bool = False
    quotes: str = ""
    """Evidence lines extracted from the state."""


class _Entry(NamedTuple):
    role: str
    text: str


class StateSequence:
    """The states of a run: the recorded states for `asv.v1`, otherwise conversation prefixes."""

    def __init__(self, trace: Trace, limit: int = DEFAULT_STATE_CHARACTERS) -> None:
        if limit < MIN_STATE_CHARACTERS:
            raise InputError(
                f"The state limit must be at least {MIN_STATE_CHARACTERS} characters, got {limit}."
            )
        self.trace, self.limit = trace, limit
        self._record = get_asv_record(trace)
        self._get_message_text = cache(
            lambda position: _format_redacted_message(trace.messages[position])
        )

    @property
    def count(self) -> int:
        """The number of states. In a conversation, consecutive steps share a state."""
        steps = len(self.trace.steps)
        return 2 * steps if self._record else steps + 1

    def get_state_index(self, step: int, after: bool) -> int:
        return (2 * step if self._record else step) + after

    def locate_state(self, state_index: int) -> tuple[int, bool]:
        if self._record:
            return state_index // 2, bool(state_index % 2)
        return max(0, state_index - 1), state_index > 0

    def get_state(self, state_index: int, state_slice: StateSlice = "full") -> State:
        step, after = self.locate_state(state_index)
        if self._record:
            return self._build_from_fields(self._record["steps"][step], after, state_slice)
        recorded = self.trace.steps[step]
        return self._build_from_conversation(recorded.end if after else recorded.start, state_slice)

    def _build_from_fields(
        self, step: Mapping[str, Any], after: bool, state_slice: StateSlice
    ) -> State:
        state = step.get("state_after" if after else "state_before")
        if after and (observation := step.get("observation")) is not None:
            fields = state if isinstance(state, dict) else {"state": state}
            state = observation if state is None else fields | {"last_observation": observation}
        redacted_state = redact_value({} if state is None else state)
        # An observation without `state_after` counts as evidence regardless of its field names.
        is_observation = after and step.get("state_after") is None
        if state_slice != "full":
            redacted_state = _slice_state(redacted_state, state_slice == "evidence", is_observation)
        text = json.dumps(redacted_state, sort_keys=True, ensure_ascii=False)
        lines = (
            truncate_text(f"{path}: {value}" if path else value, _MAX_QUOTE_LENGTH)
            for path, value in _iterate_leaves(redacted_state, "")
            if is_observation or _EVIDENCE_FIELD.search(path)
        )
        quotes = "\n".join(list(lines)[:MAX_QUOTES])[: self.limit]
        if len(text) <= self.limit:
            return State(text, False, quotes)
        return State(text[: self.limit - len(_REST_CUT)] + _REST_CUT, True, quotes)

    def _build_from_conversation(self, end: int, state_slice: StateSlice) -> State:
        positions = self._positions[state_slice]
        count = bisect_left(positions, end)
        entries = self._select_newest_entries(positions, count, self.limit + 1, self.limit + 1)
        is_truncated = (
            len(entries) < count or sum(len(entry.text) + 1 for entry in entries) > self.limit + 1
        )
        if is_truncated:
            # Limit each entry to under half of `limit`, so that one cannot evict all the others.
            entries = self._select_newest_entries(
                positions, count, self.limit - len(_OLDER_CUT), self.limit // 2 - 20
            )
        lines = [entry.text for entry in entries]
        if len(entries) < count:
            lines.insert(0, _OLDER_CUT)
        evidence = [
            truncate_text(line, _MAX_QUOTE_LENGTH)
            for entry in entries
            if entry.role in ("tool", "user")
            for line in entry.text.splitlines()
            if line.strip()
        ]
        return State(
            "\n".join(lines) or EMPTY_STATE_TEXT, is_truncated, "\n".join(evidence[-MAX_QUOTES:])
        )

    def _select_newest_entries(
        self, positions: list[int], count: int, remaining_characters: int, max_entry_length: int
    ) -> list[_Entry]:
        entries = []
        for position in map(positions.__getitem__, reversed(range(count))):
            text = truncate_middle(self._get_message_text(position), max_entry_length)
            if (remaining_characters := remaining_characters - len(text) - 1) < 0:
                break
            entries.append(_Entry(self.trace.messages[position]["role"], text))
        return entries[::-1]

    @cached_property
    def _positions(self) -> dict[StateSlice, list[int]]:
        messages, opening = self.trace.messages, self.trace.opening_context
        request_index = max(
            (index for index, m in enumerate(opening) if m["role"] == "user"), default=None
        )
        follows_others = any(m["role"] != "system" for m in opening[:request_index])
        should_repeat_request = follows_others or len(self.trace.request) > MAX_QUESTION_CHARACTERS
        visible_indices = [
            index
            for index in range(len(messages))
            if index != request_index or should_repeat_request
        ]
        return {
            "full": visible_indices,
            "evidence": [
                index for index in visible_indices if messages[index]["role"] != "assistant"
            ],
            "agent": [index for index in visible_indices if messages[index]["role"] == "assistant"],
        }


def truncate_middle(text: str, max_length: int) -> str:
    """Truncate `text` to `max_length` characters by replacing its middle with a marker."""
    if len(text) <= max_length:
        return text
    half = (max_length - len(_MIDDLE_CUT)) // 2
    return text[:half] + _MIDDLE_CUT + text[-half:]


def _format_redacted_message(message: Message) -> str:
    functions = (call["function"] for call in message.get("tool_calls") or ())
    calls = [make_tool_call(f["name"], redact_text(f["arguments"])) for f in functions]
    content = redact_text(message.get("content") or "")
    return format_message({**message, "content": content, "tool_calls": calls})


def _slice_state(state: Any, evidence: bool, is_observation: bool) -> Any:
    if is_observation or not isinstance(state, dict):
        return state if evidence else {}
    return {k: v for k, v in state.items() if bool(_EVIDENCE_FIELD.search(k)) == evidence}


def _iterate_leaves(value: Any, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key in sorted(value):
            yield from _iterate_leaves(value[key], f"{path}.{key}" if path else key)
    elif isinstance(value, list):
        for item in value:
            yield from _iterate_leaves(item, path)
    else:
        yield path, as_text(value)
