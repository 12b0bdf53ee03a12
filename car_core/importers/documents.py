"""Parse a file's bytes into JSON records, recovering the valid parts of a corrupted file."""

import io
import json
import re
from itertools import islice
from typing import Any

from car_core.errors import InputError
from car_core.importers.diagnosis import NotATraceError, describe_non_json_file
from car_core.importers.limits import MAX_RECORDS, LimitError, create_count_limit_error
from car_core.importers.source import Record, Source
from car_core.importers.values import (
    LENIENT_JSON_DECODER,
    is_nested_too_deeply,
    replace_lone_surrogates,
)
from car_core.json_codec import from_json
from car_core.trace.nesting import MAX_JSON_NESTING, MAX_JSON_VALUES, has_too_many_values

_LINE = re.compile(rb"[^\r\n]+")
_COMMENT_PREFIXES = (b"```", b"//", b"#")
"""Prefixes of code fences and comments, which occur in pasted or manually edited logs."""
_SEPARATOR = re.compile(r"(?:[\s,]+|\xef\xbb\xbf|(?:```|//|#)[^\r\n]*)*+")
_KEY = re.compile(r'"([^"\\]*)"\s*:\s*')
_OBJECT_PREFIX = re.compile(r'\{\s*"[^"\\]{1,80}"')
_MAX_REPAIR_DEPTH = 8
_MAX_REPAIRS = 20
_MISSING: Any = object()


def has_json_prefix(head: bytes) -> bool:
    return b"{" in head or head.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")[:1] in (b"[", b"")


def read_records(data: bytes, source: Source) -> list[Record]:
    """Parse `data` into one record for a JSON file, or one record per line for JSON Lines."""
    try:
        if (encoding := json.detect_encoding(data)) != "utf-8":
            data = data.decode(encoding).encode()
        if has_too_many_values(data):
            raise create_count_limit_error(source.name, MAX_JSON_VALUES, "JSON values")
        records = _parse_records(data, source)
    except UnicodeError:
        raise InputError(describe_non_json_file(data, source.name, is_decodable=False)) from None
    except RecursionError:
        records = None
    if records is None or any(is_nested_too_deeply(record.value) for record in records):
        raise LimitError(
            f"{source.name} is nested more than {MAX_JSON_NESTING} levels deep, which is the "
            "limit. Check that it is a trace, and export it again."
        )
    if not records and source.errors:
        raise InputError(f"No whole run could be read. {source.errors[0]}")
    if not records:
        raise NotATraceError(describe_non_json_file(data, source.name))
    return records


def _parse_records(data: bytes, source: Source) -> list[Record]:
    try:
        return [Record("", from_json(data))]
    except json.JSONDecodeError:
        pass
    if _is_json_lines(data):
        return _parse_json_lines(data, source)
    return PartialJsonParser(data, source).parse_records()


def _is_json_lines(data: bytes) -> bool:
    lines = [match[0] for match in islice(_LINE.finditer(data), 20)]
    lines = [line for line in lines if line.strip() and not line.startswith(_COMMENT_PREFIXES)]
    if len(lines) < 2 or lines[0].strip() in (b"[", b"{") or lines[0].rstrip().endswith(b"["):
        return False
    for line in lines:
        try:
            if line.lstrip()[:1] in b"{[" and _parse_json(line):
                return True
        except ValueError:
            if line is lines[0] and line.rstrip().endswith((b"},", b"],")):
                return False  # a JSON array with one entry per line
    return False


def _parse_json(data: bytes) -> Any:
    try:
        return from_json(data)
    except json.JSONDecodeError:
        return LENIENT_JSON_DECODER.decode(replace_lone_surrogates(data.decode("utf-8-sig")))


def _is_truncated(line: bytes, error: ValueError) -> bool:
    """Return True if `line` is invalid only because its end is missing."""
    if not line.rstrip().endswith((b"}", b"]")):
        return True
    if not isinstance(error, json.JSONDecodeError):
        return False
    return error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated")


def _parse_json_lines(data: bytes, source: Source) -> list[Record]:
    records = []
    data = data if b"\n" in data else data.replace(b"\r", b"\n")
    if data.count(b"\n") > MAX_RECORDS:
        raise create_count_limit_error(source.name, MAX_RECORDS, "lines")
    lines = io.BytesIO(data)
    for line_number, line in enumerate(lines, 1):
        if line.isspace() or line.startswith(_COMMENT_PREFIXES):
            continue
        try:
            records.append(Record(f"line {line_number}", _parse_json(line)))
        except ValueError as error:
            source.is_damaged = True
            is_last = not data[lines.tell() : lines.tell() + 100].strip()
            if is_last and _is_truncated(line, error):
                reason = "The file is cut off in this line. Copy or export it again."
            elif isinstance(error, UnicodeError):
                reason = "It is not UTF-8 text. Save the file as UTF-8."
            else:
                reason = "It is not valid JSON."
            source.record_error(f"line {line_number}", reason)
    return records


class PartialJsonParser:
    """Parses corrupted JSON value by value and retains each complete list entry."""

    def __init__(self, data: bytes, source: Source) -> None:
        self.data, self.source = data, source
        self.text = data.decode("latin-1")
        """Used only to find value boundaries. Latin-1 makes character and byte offsets equal."""
        self.repair_count = 0
        self.error_offset = 0
        """Offset of the most recent parse error."""

    def parse_records(self) -> list[Record]:
        start = self._skip_separators(0)
        if not self.text.startswith(("{", "["), start):
            return []
        values, _ = self._parse_entries(start, 0, "")
        if len(values) == 1:
            return [Record("", values[0])]
        return [
            Record(f"entry {entry_number}", value) for entry_number, value in enumerate(values, 1)
        ]

    def _parse_entries(
        self, offset: int, depth: int, closing_bracket: str
    ) -> tuple[list[Any], int | None]:
        """Parse values from `offset` to `closing_bracket`.

        Return them with the offset at which to resume, or None if parsing cannot continue.
        """
        entries: list[Any] = []
        while (offset := self._skip_separators(offset)) < len(self.text):
            if self.text[offset] == closing_bracket:
                return entries, offset + 1
            value, end = self._parse_complete_value(offset)
            if end is None and (end := self._find_next_entry(offset)) is not None:
                self._report_error(offset, resume_offset=end)
            elif end is None and entries:
                self._report_error(offset)
            elif end is None:
                value, end = self._parse_partial_value(offset, depth + 1)
            if value is not _MISSING:
                entries.append(value)
            if len(entries) > MAX_RECORDS:
                raise create_count_limit_error(self.source.name, MAX_RECORDS, "entries")
            if end is None:
                return entries, None
            offset = end
        if closing_bracket:
            self.error_offset = offset
            self._report_error(offset)
        return entries, None

    def _parse_complete_value(self, offset: int) -> tuple[Any, int | None]:
        try:
            end = LENIENT_JSON_DECODER.raw_decode(self.text, offset)[1]
        except json.JSONDecodeError as error:
            is_truncated = error.msg.startswith("Unterminated") or len(self.text) - error.pos < 12
            self.error_offset = len(self.text) if is_truncated else error.pos
        except ValueError:  # a number of thousands of digits
            self.error_offset = offset
        else:
            return _parse_json(self.data[offset:end]), end
        return _MISSING, None

    def _parse_partial_value(self, offset: int, depth: int) -> tuple[Any, int | None]:
        if depth > _MAX_REPAIR_DEPTH or not self.text.startswith(("{", "["), offset):
            self._report_error(offset)
            return _MISSING, None
        if self.text[offset] == "[":
            entries, end = self._parse_entries(offset + 1, depth, "]")
            return entries or _MISSING, end
        fields: dict[str, Any] = {}
        end = offset + 1
        while end is not None:
            offset = self._skip_separators(end)
            if self.text.startswith("}", offset):
                return fields, offset + 1
            if not (key := _KEY.match(self.text, offset)):
                self._report_error(offset)
                break
            value, end = self._parse_complete_value(key.end())
            if end is None:
                value, end = self._parse_partial_value(key.end(), depth + 1)
            if value is not _MISSING:
                fields[key[1]] = value
        return fields or _MISSING, None

    def _find_next_entry(self, offset: int) -> int | None:
        """Return the offset of the next entry with the same first key and indentation, or None."""
        prefix = _OBJECT_PREFIX.match(self.text, offset)
        if not prefix or self.repair_count >= _MAX_REPAIRS or self.error_offset == len(self.text):
            return None
        next_offset = self.text.find(prefix[0], max(self.error_offset, offset + 1))
        return next_offset if next_offset >= 0 else None

    def _skip_separators(self, offset: int) -> int:
        separator = _SEPARATOR.match(self.text, offset)
        return separator.end() if separator else offset

    def _report_error(self, offset: int, resume_offset: int | None = None) -> None:
        self.repair_count += 1
        self.source.is_damaged = True
        if self.error_offset == len(self.text):
            reason = "The file is cut off. Copy or export it again to get the rest."
        else:
            reason = (
                f"It is not valid JSON at {self._format_location(self.error_offset)}. "
                "Correct it there."
            )
        end = "the end" if resume_offset is None else self._format_location(resume_offset)
        self.source.record_error(f"from {self._format_location(offset)} to {end}", reason)

    def _format_location(self, offset: int) -> str:
        line, column = (
            self.text.count("\n", 0, offset) + 1,
            offset - self.text.rfind("\n", 0, offset),
        )
        return f"line {line}" + (f", column {column}" if column > 80 else "")
