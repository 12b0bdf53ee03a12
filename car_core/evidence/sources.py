"""Index the messages and tool results an agent has received, to find a value's origin."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any

from car_core.evidence.identifiers import extract_record_ids, is_identifier
from car_core.evidence.ledger import Call
from car_core.evidence.results import Argument, Origin
from car_core.evidence.values import iter_leaves, iter_objects, parse_number, parse_result
from car_core.trace import Message, ToolCall, ToolKind, Trace, as_text

_TOKEN_PATTERN = re.compile(r"[a-z]+|\d+(?:\.\d+)?|[^\W\x00-\x7f]")
_THOUSANDS_SEPARATOR = re.compile(r"(?<=\d),(?=\d{3}(?![\d,]*\d{4}))")
_TRAILING_ZEROS = re.compile(r"(?<=\d)\.0+\b|(?<=\.\d)0\b")
_ERROR_TEXT = re.compile(
    r"\W*(\w*error|\w*exception|traceback|failed|failure|timed? ?out|(access|permission) denied)\b"
    r"(?![ _-]?(rate|count|log)s?\b)"
    r"|[^\n{\[]{0,60}\b(not found|does not exist|no such|timed out)\b",
    re.IGNORECASE,
)
_ERROR_STATUSES = ("error", "not_found", "no_matching_record", "timeout")
_EMPTY_RESULTS = ("", "[]", "{}", "null", "None")
_MAX_TRACED_LENGTH = 300
_MAX_SOURCES = 50
_MAX_ECHOED_VALUES = 500


def tokenize_text(text: str) -> list[str]:
    """Split `text` into tokens, normalizing case, punctuation and number formatting."""
    return _TOKEN_PATTERN.findall(
        _TRAILING_ZEROS.sub("", _THOUSANDS_SEPARATOR.sub("", text.casefold()))
    )


@dataclass(eq=False)
class Source:
    origin: Origin
    text: str
    step: int | None = None
    call: Call | None = None
    kind: ToolKind = "unknown"
    is_error: bool = False
    _record_id_cache: dict[str, dict[object, set[str]]] = field(default_factory=dict)

    @classmethod
    def from_tool_call(cls, tool_call: ToolCall, call: Call, kind: ToolKind) -> Source:
        text = tool_call.result or ""
        return cls("tool result", text, call.step, call, kind, tool_call.is_error)

    @cached_property
    def data(self) -> Any:
        return parse_result(self.text)

    @cached_property
    def failed(self) -> bool:
        """True if `is_error` is set or the text looks like an error, as many logs have no flag."""
        if self.is_error:
            return True
        if isinstance(self.data, dict):
            return bool(
                self.data.get("error")
                or self.data.get("status") in _ERROR_STATUSES
                or any(self.data.get(key) is False for key in ("ok", "success", "found"))
            )
        return self.data is None and bool(_ERROR_TEXT.match(self.text[:200]))

    @property
    def is_empty(self) -> bool:
        return self.text.strip() in _EMPTY_RESULTS

    @cached_property
    def record_ids(self) -> dict[str, str]:
        """The record identifiers in the call's arguments, by argument name."""
        return extract_record_ids(self.call.arguments) if self.call else {}

    @cached_property
    def fields(self) -> dict[str, list[Any]]:
        values_by_key = defaultdict(list)
        for _, key, value in iter_leaves(self.data):
            values_by_key[key].append(value)
        return dict(values_by_key)

    @cached_property
    def described_values(self) -> set[str]:
        """Object keys, and scalars in objects with several fields. Excludes bare list items."""
        values: set[str] = set()
        for item in iter_objects(self.data):
            values.update(item)
            if len(item) > 1:
                values.update(str(v) for v in item.values() if not isinstance(v, dict | list))
        return values

    def find_records_containing(self, name: str, value: object) -> set[str]:
        """Return the ids (field `name`) of the records that contain `value` at any depth."""
        if name not in self._record_id_cache:
            index = self._record_id_cache[name] = defaultdict(set)
            for item in iter_objects(self.data):
                for _, _, leaf_value in iter_leaves(item) if name in item else ():
                    index[parse_number(leaf_value) or str(leaf_value)].add(str(item[name]))
        return self._record_id_cache[name].get(parse_number(value) or str(value), set())

    @cached_property
    def normalized_text(self) -> str:
        text = self.text
        if "\\" in text and self.data is not None:  # undo JSON escapes
            text = " ".join(f"{path} {value}" for path, _, value in iter_leaves(self.data))
        if self.call and self.failed:
            # An error may echo an invented id, so remove the call's arguments from the text.
            for _, _, value in islice(iter_leaves(self.call.arguments), _MAX_ECHOED_VALUES):
                text = text.replace(str(value), " ") if len(str(value)) > 1 else text
        elif self.call and self.kind == "read" and not self.is_empty:
            # A non-empty read result confirms the read's arguments.
            text = " ".join(
                [text, *(str(value) for _, _, value in iter_leaves(self.call.arguments))]
            )
        elif self.kind in ("write", "unknown"):
            text = " ".join([text, *self.record_ids.values()])
        return f" {' '.join(tokenize_text(text))} "


@dataclass
class SourceIndex:
    _tool_result_index: dict[str, list[Source]] = field(default_factory=lambda: defaultdict(list))
    _message_index: dict[str, list[Source]] = field(default_factory=lambda: defaultdict(list))

    @classmethod
    def from_initial_context(cls, trace: Trace) -> SourceIndex:
        sources = cls()
        if trace.tools and not trace.tools_inferred:
            sources.add_source(Source("system prompt", as_text(trace.tools)))
        for message in trace.opening_context:
            sources.add_message(message, None)
        return sources

    def add_message(self, message: Message, step: int | None) -> None:
        origins: dict[str, Origin] = {"user": "user only", "tool": "tool result"}
        origin = origins.get(message["role"], "system prompt")
        self.add_source(Source(origin, message.get("content") or "", step))

    def add_source(self, source: Source) -> None:
        index = self._tool_result_index if source.origin == "tool result" else self._message_index
        for token in set(source.normalized_text.split()):
            index[token].append(source)

    def find_sources(self, value: object) -> list[Source]:
        """Return the sources that contain `value`: tool results, then messages, newest first."""
        text = as_text(value)
        query_tokens = tokenize_text(text) if len(text) <= _MAX_TRACED_LENGTH else []
        if not query_tokens or value is None or isinstance(value, bool):
            return []
        return [
            *_search_index(self._tool_result_index, query_tokens),
            *_search_index(self._message_index, query_tokens),
        ]

    def find_ignoring_separators(self, value: object) -> Source | None:
        """Return a message that contains `value` with any separators: "555 0100" for 5550100."""
        joined_text = "".join(tokenize_text(as_text(value)))
        for length in range(1, min(len(joined_text), 12)):
            for source in self._message_index.get(joined_text[:length], ())[-_MAX_SOURCES:]:
                if re.search(f" {' ?'.join(map(re.escape, joined_text))} ", source.normalized_text):
                    return source
        return None


def _search_index(index: dict[str, list[Source]], query_tokens: list[str]) -> Iterator[Source]:
    phrase, match_count = f" {' '.join(query_tokens)} ", 0
    for source in reversed(min((index.get(token, []) for token in query_tokens), key=len)):
        if phrase in source.normalized_text:
            yield source
            match_count += 1
            if match_count == _MAX_SOURCES:
                return


def resolve_argument_origin(
    path: str, key: str, value: object, matching_sources: list[Source]
) -> Argument:
    """Return an `Argument` whose origin is the highest-priority of `matching_sources`."""
    if (number := parse_number(value)) is not None and -10 < number < 10:
        # Small numbers match by coincidence, so a tool result must have it under the same key.
        matching_sources = [
            source
            for source in matching_sources
            if source.origin == "user only"
            or value in source.fields.get(key, ())
            or str(value) in source.record_ids.values()
        ]
    order = ("tool result", "user only", "system prompt")
    best_source = min(
        matching_sources, key=lambda s: (order.index(s.origin), s.kind == "write"), default=None
    )
    origin, step = (best_source.origin, best_source.step) if best_source else ("nowhere", None)
    return Argument(path, value, origin, step, is_identifier(key, value))
