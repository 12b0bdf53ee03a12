"""The redaction that every export applies: secrets, e-mail addresses and card numbers."""

import json
import os
import re
from bisect import bisect
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from typing import Any, cast

from car_core.trace.model import Trace
from car_core.trace.nesting import parse_json
from car_core.trace.personal_data import find_personal_data
from car_core.trace.secrets import (
    MASK,
    find_secret_spans,
    has_high_entropy,
    is_probable_secret,
    is_secret_name,
    replace_spans,
)

_MIN_KNOWN_LENGTH = 6
_UNAMBIGUOUS_PREFIX_LENGTH = 16
_MAX_KNOWN_LENGTH = 4096
_MAX_NAME_LENGTH = 80
_WORD_START = re.compile(r"(?:(?<![^\W_])|(?<=\\[nrt]))\S")
_PLAIN_WORD = re.compile(r"[A-Za-z][a-z]{0,15}|[A-Z]+(?:_[A-Z]+)+|[a-z]+(?:[_.][a-z]+)+")
_SECRET_VARIABLE = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD)$")
_JSON_START = re.compile(r'\s*+(?:\{|\[\s*+["{\[])')
_CARD_FIELD = re.compile(r"(?i)(?:card|cc)[_ -]?(?:number|num|no)$")
_SCHEMA_TYPES = ("string", "integer", "number", "boolean", "array", "object")
_SCHEMA_VALUE_KEYWORDS = ("default", "const", "examples", "value")
# An address stays an address, so that a replayed agent and its tools still accept it.
_PLACEHOLDER_FORMATS = {
    "email": "email-{}@redacted.invalid",
    "card": "[card-{}]",
    "ssn": "[ssn-{}]",
}
_TRUNCATED_EMAIL = "[email]"
_PLACEHOLDER = re.compile(r"email-\d{1,9}@redacted\.invalid|\[(?:card|ssn)-\d{1,9}\]")


class Redactor:
    """Redacts the values of one export, with one placeholder per address or card number.

    A value found in `sources` is also replaced where it recurs truncated or without its field name.
    If `mask` is False, only the secrets in `os.environ` are replaced.
    """

    def __init__(self, *sources: object, mask: bool = True) -> None:
        self._mask = mask
        self._placeholders: dict[str, str] = {}
        self._reserved_placeholders: set[str] = set()
        self._counts: Counter[str] = Counter()
        self._known_values: dict[str, str] = {}
        self._sorted_values: list[str] = []
        self._known_prefixes: set[str] = set()
        self._redacted_texts: dict[str, str] = {}
        for name, value in os.environ.items():
            if _SECRET_VARIABLE.search(name):
                self._register_value(value.strip(), MASK)
        if mask:
            self.redact(sources)
        if self._reserved_placeholders:  # `sources` were redacted before: renumber around those
            self._known_values = {v: p for v, p in self._known_values.items() if p == MASK}
            self._placeholders.clear()
            self._counts.clear()
            self._redacted_texts.clear()
            self.redact(sources)
        self._sorted_values = sorted(self._known_values)
        self._known_prefixes = {value[:_MIN_KNOWN_LENGTH] for value in self._sorted_values}
        self._redacted_texts.clear()

    def redact[Value](self, value: Value) -> Value:
        """Return a redacted copy of a string, or of nested lists, dicts and dataclasses."""
        return cast(Value, self._redact_value(value))

    def _redact_value(self, value: Any, is_secret: bool = False) -> Any:
        """If `is_secret` is True, `value` is nested under a secret name and is fully masked."""
        if isinstance(value, Mapping):
            return self._redact_mapping(value, is_secret)
        if isinstance(value, list | tuple):
            items = [self._redact_value(item, is_secret) for item in value]
            if self._mask and _is_secret_pair(value):
                items[1] = self._redact_value(value[1], is_secret=True)
            return tuple(items) if isinstance(value, tuple) else items
        if is_dataclass(value) and not isinstance(value, type):
            names = [field.name for field in fields(value) if field.init]
            return replace(value, **{name: self.redact(getattr(value, name)) for name in names})
        if not isinstance(value, str | int) or isinstance(value, bool) or value == "":
            return value
        if is_secret:
            self._register_value(str(value), MASK)
            self._redact_text(str(value))  # registers a token inside it, as in "Bearer TOKEN"
            return MASK
        if isinstance(value, int) and not 10**12 <= value < 10**19:  # not a card number
            return value
        redacted_text = self._redact_text(str(value))
        return value if redacted_text == str(value) else redacted_text

    def _redact_mapping(self, mapping: Mapping[Any, Any], is_secret: bool) -> dict[Any, Any]:
        pair_name = next(
            (mapping[key] for key in ("name", "Name", "key", "Key") if key in mapping), None
        )
        redacted = {}
        for key, item in mapping.items():
            if self._mask and key == "content_parts":
                continue  # an image cannot be searched for secrets; `content` has its placeholder
            is_pair_value = key in ("value", "Value") and isinstance(pair_name, str)
            name = str(pair_name if is_pair_value else key)[-_MAX_NAME_LENGTH:]
            has_secret = self._mask and (
                is_secret_name(name) or (isinstance(item, str) and is_probable_secret(name, item))
            )
            if has_secret and not is_secret and _is_json_schema(item):
                # The schema of a `password` parameter must stay valid.
                redacted_item: Any = {
                    keyword: self._redact_value(part, keyword in _SCHEMA_VALUE_KEYWORDS)
                    for keyword, part in item.items()
                }
            elif self._mask and _is_card_field(name, item):
                redacted_item = self._assign_placeholder("card", re.sub(r"\D", "", str(item)))
                self._register_value(str(item), redacted_item)
            else:
                redacted_item = self._redact_value(item, is_secret or has_secret)
            redacted[self.redact(key)] = redacted_item
        return redacted

    def _redact_text(self, text: str) -> str:
        if text not in self._redacted_texts:
            parsed = None
            if self._mask and _JSON_START.match(text):
                with suppress(ValueError):
                    parsed = parse_json(text)
            if parsed is None:
                result = replace_spans(text, self._find_replacements(text))
            else:
                redacted = self.redact(parsed)
                result = text if redacted == parsed else json.dumps(redacted, ensure_ascii=False)
            self._redacted_texts[text] = result
        return self._redacted_texts[text]

    def _find_replacements(self, text: str) -> Iterator[tuple[int, int, str]]:
        # First, so that a truncated address gets the placeholder of the full one.
        yield from self._find_known_values(text)
        if self._mask:
            self._reserved_placeholders.update(_PLACEHOLDER.findall(text))
            for start, end in find_secret_spans(text):
                self._register_value(text[start:end], MASK)
                yield start, end, MASK
            for (start, end), kind, value in find_personal_data(text):
                if _PLACEHOLDER.fullmatch(value):
                    continue
                if kind == "email" and text.startswith("…", end):
                    yield start, end, _TRUNCATED_EMAIL
                else:
                    placeholder = self._assign_placeholder(kind, value)
                    self._register_value(text[start:end], placeholder)
                    yield start, end, placeholder

    def _assign_placeholder(self, kind: str, value: str) -> str:
        while value not in self._placeholders:
            self._counts[kind] += 1
            placeholder = _PLACEHOLDER_FORMATS[kind].format(self._counts[kind])
            if placeholder not in self._reserved_placeholders:
                self._placeholders[value] = placeholder
        return self._placeholders[value]

    def _register_value(self, value: str, placeholder: str) -> None:
        if len(value) >= _MIN_KNOWN_LENGTH and not _PLAIN_WORD.fullmatch(value):
            self._known_values.setdefault(value[:_MAX_KNOWN_LENGTH], placeholder)

    def _find_known_values(self, text: str) -> Iterator[tuple[int, int, str]]:
        offset = 0
        for word in _WORD_START.finditer(text) if self._known_prefixes else ():
            start = word.start()
            if start >= offset and text[start : start + _MIN_KNOWN_LENGTH] in self._known_prefixes:
                length, placeholder = self._match_known_value(
                    text[start : start + _MAX_KNOWN_LENGTH]
                )
                if length:
                    offset = start + length
                    yield start, offset, placeholder

    def _match_known_value(self, text: str) -> tuple[int, str]:
        """Return the length and placeholder of the known value that starts `text`, or length 0."""
        index = bisect(self._sorted_values, text)
        length, neighbour = max(
            (len(os.path.commonprefix([text, value])), value)  # noqa: RUF071
            for value in self._sorted_values[max(index - 1, 0) : index + 1]
        )
        placeholder = self._known_values[neighbour]
        is_unambiguous = placeholder == MASK and length >= _UNAMBIGUOUS_PREFIX_LENGTH
        if is_unambiguous or text.startswith(("…", "..."), length):
            return length, placeholder
        for end in range(length, _MIN_KNOWN_LENGTH - 1, -1):
            if text[:end] in self._known_values:
                return end, self._known_values[text[:end]]
        return 0, ""


def redact_traces(traces: Iterable[Trace], mask: bool = True) -> list[Trace]:
    """Return redacted copies of `traces`, with each `parent` updated to the redacted run's id."""
    originals = list(traces)
    copies = Redactor(originals, mask=mask).redact(originals)
    ids: dict[str | None, str] = {
        original.id: copy.id for original, copy in zip(originals, copies, strict=True)
    }
    return [replace(copy, parent=ids.get(copy.parent, copy.parent)) for copy in copies]


def _is_secret_pair(items: list[Any] | tuple[Any, ...]) -> bool:
    match items:
        case [str(name), str(value)]:
            return is_secret_name(name[-_MAX_NAME_LENGTH:]) and has_high_entropy(value)
    return False


def _is_card_field(name: str, value: object) -> bool:
    """Whether `value` is a card number by its field name, even if its checksum is invalid."""
    return bool(_CARD_FIELD.search(name) and re.fullmatch(r"[\d -]{12,23}", str(value)))


def _is_json_schema(value: object) -> bool:
    if not isinstance(value, Mapping):
        return False
    declared_type = value.get("type")
    return (
        declared_type in _SCHEMA_TYPES
        or isinstance(declared_type, list)
        or not value.keys().isdisjoint(("anyOf", "oneOf", "$ref"))
    )
