"""Split a step's context into removable parts."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from car_core.rollout import get_step_context
from car_core.trace import Message, Trace, parse_arguments

MAX_PARTS = 48
EMPTY_PLACEHOLDER = "…"
"""Replaces the content of an emptied message, which some providers would reject."""
_MAX_PARAGRAPH_LENGTH = 200

_PARAGRAPH_END = re.compile(r"\n[ \t\r]*\n\s*")
_SENTENCE_END = re.compile(
    r"(?<!\b[A-Z][a-z]\.)(?<!\bMrs\.)(?<!\.[a-z]\.)(?<!^\d\.)(?<=[.!?])[\"'”’)]*\s+(?![a-z\s])"
    r"|(?<=[。！？।؟])\s*|\n\s*",
    re.MULTILINE,
)
_SEPARATORS = re.compile(r"[\s,:]*")
_SOURCES = {"system": "the system prompt", "user": "the user", "assistant": "the agent"}

Span = tuple[int, int, int]
"""A message index, and the start and end offsets in its text."""


@dataclass(frozen=True)
class Part:
    source: str
    """Where it came from, such as "the user"."""
    text: str
    spans: tuple[Span, ...]

    @property
    def is_paragraph(self) -> bool:
        """True for a part of the system prompt that has several sentences."""
        return self.source == _SOURCES["system"] and bool(_SENTENCE_END.search(self.text))


def split_context(trace: Trace, step: int, by_sentence: bool = False) -> list[Part]:
    """Split into system prompt paragraphs, user sentences, and sentences or fields of results.

    `by_sentence` also splits short paragraphs. A long context is split more coarsely. Few-shot
    examples and the agent's tool calls are never removable.
    """
    prefix = get_step_context(trace, step)
    tools = {call.result_position: call.name for call in trace.calls}
    pieces = {
        position: list(_split_message(message, 0 if by_sentence else _MAX_PARAGRAPH_LENGTH))
        for position, message in enumerate(prefix)
        if (message.get("content") or "").strip() and not _is_example(trace, position)
    }

    def group_spans(count: int) -> list[list[Span]]:
        groups: list[list[Span]] = []
        for position, ranges in pieces.items():
            limit = max(count, 12) if prefix[position]["role"] == "system" else count
            groups += _merge_groups([[(position, *piece)] for piece in ranges], limit)
        return groups

    for count in (MAX_PARTS, 12, 6, 3, 2, 1):
        if len(groups := group_spans(count)) <= MAX_PARTS:
            break
    else:
        recent_count = MAX_PARTS // 2
        groups = (
            _merge_groups(groups[:-recent_count], MAX_PARTS - recent_count) + groups[-recent_count:]
        )
    return [_build_part(prefix, spans, tools) for spans in groups]


def remove_parts(messages: Sequence[Message], removed_parts: Collection[Part]) -> list[Message]:
    edited = list(messages)
    ranges_by_message: dict[int, list[tuple[int, int]]] = {}
    for position, start, end in sorted(span for part in removed_parts for span in part.spans):
        ranges_by_message.setdefault(position, []).append((start, end))
    for position, ranges in ranges_by_message.items():
        message, text = messages[position], messages[position]["content"]
        boundaries = [0, *(boundary for text_range in ranges for boundary in text_range), len(text)]
        remaining_text = "".join(
            text[start:end] for start, end in zip(boundaries[::2], boundaries[1::2], strict=True)
        )
        if _has_fields(message):
            remaining_text = remaining_text.rstrip()[:-1].rstrip().removesuffix(",") + "}"
        placeholder = None if message.get("tool_calls") else EMPTY_PLACEHOLDER
        edited[position] = {**message, "content": remaining_text.strip() or placeholder}
    return edited


def _is_example(trace: Trace, position: int) -> bool:
    """Return True for a non-system message up to the last assistant turn of the opening."""
    opening_messages = trace.messages[position : trace.opening]
    return trace.messages[position]["role"] != "system" and any(
        message["role"] == "assistant" for message in opening_messages
    )


def _has_fields(message: Message) -> bool:
    return message["role"] == "tool" and len(parse_arguments(message["content"]) or ()) > 1


def _split_message(message: Message, max_paragraph_length: int) -> Iterator[tuple[int, int]]:
    text, role = message["content"], message["role"]
    if _has_fields(message):
        yield from _iter_field_ranges(text)
    elif role == "assistant" or (role == "tool" and text.lstrip()[0] in "[{"):
        yield 0, len(text)
    else:
        for start, end in _split_range(text, _PARAGRAPH_END, 0, len(text)):
            if role == "system" and end - start <= max_paragraph_length:
                yield start, end
            else:
                yield from _split_range(text, _SENTENCE_END, start, end)


def _split_range(
    text: str, delimiter: re.Pattern[str], start: int, end: int
) -> list[tuple[int, int]]:
    boundaries = [start, *(match.end() for match in delimiter.finditer(text, start, end)), end]
    return [(left, right) for left, right in pairwise(boundaries) if text[left:right].strip()]


def _iter_field_ranges(text: str) -> Iterator[tuple[int, int]]:
    """Yield the range of each top-level field of a JSON object, including its trailing comma."""
    decoder = json.JSONDecoder()

    def skip_separators(offset: int) -> int:
        match = _SEPARATORS.match(text, offset)
        return match.end() if match else offset

    start = skip_separators(text.index("{") + 1)
    while text[start] != "}":
        value_offset = skip_separators(decoder.raw_decode(text, start)[1])
        end = skip_separators(decoder.raw_decode(text, value_offset)[1])
        yield start, end
        start = end


def _merge_groups(groups: list[list[Span]], max_groups: int) -> list[list[Span]]:
    """Merge adjacent `groups` into at most `max_groups` groups of about equal size."""
    count = min(max_groups, len(groups))
    boundaries = [len(groups) * n // count for n in range(count + 1)]
    return [[span for group in groups[a:b] for span in group] for a, b in pairwise(boundaries)]


def _build_part(prefix: Sequence[Message], spans: list[Span], tools: dict[int | None, str]) -> Part:
    merged_spans: list[Span] = []
    for position, start, end in spans:
        is_next = bool(merged_spans) and merged_spans[-1][0] == position
        merged_spans.append((position, merged_spans.pop()[1] if is_next else start, end))
    position = merged_spans[0][0]
    source = (
        _SOURCES.get(prefix[position]["role"]) or f"the result of {tools.get(position, 'a tool')}"
    )
    text = " ".join(
        prefix[message_index]["content"][start:end].strip()
        for message_index, start, end in merged_spans
    )
    return Part(
        source if len(merged_spans) == 1 else "earlier turns", text.rstrip(","), tuple(merged_spans)
    )
