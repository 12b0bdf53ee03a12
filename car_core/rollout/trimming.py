"""Infer how an agent selected its context, so that turns past the recording can do the same."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal, NamedTuple, get_args

from car_core.trace import Message
from car_core.trace.requests import View, ViewEntry

Unit = Literal["messages", "turns", "user messages", "characters"]
Boundary = Literal["any", "skip results", "include call", "skip to user"]
type Category = tuple[Literal["opening", "own", "router", "other"], str]
"""Whose step a message belongs to, and its role, or "call" for a turn with tool calls."""

_MESSAGE_OVERHEAD_CHARACTERS = 16
_NUMBER = re.compile(r"\d+")


class Example(NamedTuple):
    """One recorded request of an agent."""

    conversation: Sequence[Message]
    categories: Sequence[Category]
    view: View


@dataclass(frozen=True)
class Window:
    """Keeps the first `head_length` messages, and the last ones that fit in `size`."""

    head_length: int
    unit: Unit
    size: int
    boundary: Boundary

    def select_positions(self, conversation: Sequence[Message], positions: list[int]) -> list[int]:
        head, body = positions[: self.head_length], positions[self.head_length :]
        start, used_size = len(body), 0
        for index in reversed(range(len(body))):
            message_size = _measure_message(conversation[body[index]], self.unit)
            if (used_size := used_size + message_size) > self.size:
                break
            if message_size or index == 0:
                start = index
        while 0 < start < len(body) and self._is_skipped(conversation[body[start]]):
            start += -1 if self.boundary == "include call" else 1
        return head + body[start:]

    def _is_skipped(self, message: Message) -> bool:
        if self.boundary == "skip to user":
            return bool(message["role"] != "user")
        return self.boundary != "any" and message["role"] == "tool"


@dataclass(frozen=True)
class Clearing:
    """Replaces all but the last `kept_count` tool results, or those of as many turns."""

    placeholder: str
    counted_role: str
    kept_count: int
    min_characters: int
    """Shorter conversations are left unchanged."""

    def find_positions(self, conversation: Sequence[Message], positions: list[int]) -> set[int]:
        if self.min_characters and _measure_all(conversation, "characters") < self.min_characters:
            return set()
        cleared_positions, later_count = set(), 0
        for position in reversed(positions):
            message = conversation[position]
            if message["role"] == "tool" and later_count >= self.kept_count:
                cleared_positions.add(position)
            later_count += message["role"] == self.counted_role
        return cleared_positions


@dataclass(frozen=True)
class TrimmingPattern:
    hidden_categories: frozenset[Category] = frozenset()
    window: Window | None = None
    clearing: Clearing | None = None

    def build_view(self, conversation: Sequence[Message], categories: Sequence[Category]) -> View:
        positions = self.list_positions(conversation, categories)
        if self.clearing is None:
            return list(map(ViewEntry, positions))
        cleared_positions = self.clearing.find_positions(conversation, positions)
        patch = {"content": self.clearing.placeholder, "content_parts": None}
        return [ViewEntry(p, patch if p in cleared_positions else None) for p in positions]

    def list_positions(
        self, conversation: Sequence[Message], categories: Sequence[Category]
    ) -> list[int]:
        hidden = self.hidden_categories
        positions = [
            p for p in range(len(conversation)) if not hidden or categories[p] not in hidden
        ]
        return self.window.select_positions(conversation, positions) if self.window else positions


NO_TRIMMING = TrimmingPattern()


def infer_pattern(examples: Sequence[Example]) -> TrimmingPattern | None:
    """Return the simplest pattern that reproduces every one of `examples`, or None.

    Messages that only the requests have are ignored.
    """
    examples = examples[::-1]  # the longest conversation rejects most candidates
    for pattern in _iter_selections(examples):
        if all(
            pattern.list_positions(example.conversation, example.categories)
            == _list_sent_positions(example)
            for example in examples
        ):
            if not any(map(_find_replacements, examples)):
                return pattern
            clearing = _infer_clearing(examples)
            return replace(pattern, clearing=clearing) if clearing else None
    return None


def has_omitted_content(example: Example) -> bool:
    return len(example.view) < len(example.conversation) or bool(_find_replacements(example))


def _iter_selections(examples: Sequence[Example]) -> Iterator[TrimmingPattern]:
    yield NO_TRIMMING
    sent_categories = {e.categories[p] for e in examples for p in _list_sent_positions(e)}
    hidden = frozenset(c for example in examples for c in example.categories) - sent_categories
    # Only a window explains why an agent lacks its own messages.
    foreign = frozenset(category for category in hidden if category[0] != "own")
    yield TrimmingPattern(foreign)
    for hidden_categories in dict.fromkeys([frozenset[Category](), foreign]):
        pattern = TrimmingPattern(hidden_categories)
        head_length = _infer_head_length(pattern, examples)
        tails = [
            [e.conversation[p] for p in _list_sent_positions(e)[head_length:]] for e in examples
        ]
        for unit in get_args(Unit):
            sizes = [_measure_all(tail, unit) for tail in tails]
            for boundary in get_args(Boundary):
                # "include call" exceeds the size by the part of a step that it restores.
                excesses = range(4 if boundary == "include call" and unit == "messages" else 1)
                for size in (max(sizes) - excess for excess in excesses):
                    yield replace(pattern, window=Window(head_length, unit, size, boundary))
    yield TrimmingPattern(hidden)


def _infer_head_length(pattern: TrimmingPattern, examples: Sequence[Example]) -> int:
    """Return the number of leading messages that all trimmed requests have."""
    lengths = []
    for example in examples:
        visible = pattern.list_positions(example.conversation, example.categories)
        if (sent := _list_sent_positions(example)) != visible:
            pairs = enumerate(zip(visible, sent, strict=False))
            lengths.append(next((index for index, (a, b) in pairs if a != b), len(sent)))
    return min(lengths, default=0)


def _infer_clearing(examples: Sequence[Example]) -> Clearing | None:
    replacements = list(map(_find_replacements, examples))
    placeholders = [text for texts in replacements for text in texts.values()]
    if len({_NUMBER.sub("", text) for text in placeholders}) > 1:
        return None
    cleared_examples = [
        (e, texts) for e, texts in zip(examples, replacements, strict=True) if texts
    ]
    example, texts = cleared_examples[0]
    later_roles = [
        example.conversation[p]["role"] for p in _list_sent_positions(example) if p > max(texts)
    ]
    threshold = min(_measure_all(e.conversation, "characters") for e, _ in cleared_examples)
    for min_characters, role in product((0, threshold), ("tool", "assistant")):
        clearing = Clearing(placeholders[0], role, later_roles.count(role), min_characters)
        if all(
            clearing.find_positions(e.conversation, _list_sent_positions(e)) == texts.keys()
            for e, texts in zip(examples, replacements, strict=True)
        ):
            return clearing
    return None


def _list_sent_positions(example: Example) -> list[int]:
    return [position for position, _ in example.view if position is not None]


def _find_replacements(example: Example) -> dict[int, str]:
    """Return, by position, the texts that were sent in place of recorded ones."""
    return {
        position: patch["content"] or ""
        for position, patch in example.view
        if position is not None
        and patch
        and "content" in patch
        and (patch["content"] or "").split()
        != (example.conversation[position]["content"] or "").split()
    }


def _measure_all(messages: Sequence[Message], unit: Unit) -> int:
    return sum(_measure_message(message, unit) for message in messages)


def _measure_message(message: Message, unit: Unit) -> int:
    if unit == "characters":
        calls = message.get("tool_calls") or ()
        argument_length = sum(len(call["function"]["arguments"]) for call in calls)
        return len(message["content"] or "") + argument_length + _MESSAGE_OVERHEAD_CHARACTERS
    counted_role = {"turns": "assistant", "user messages": "user"}.get(unit, message["role"])
    return int(message["role"] == counted_role)
