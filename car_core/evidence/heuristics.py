"""Heuristic checks that need no configuration. Each fails only on evidence in the log."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from car_core.evidence.formatting import describe_other_reads, format_value
from car_core.evidence.identifiers import (
    extract_record_ids,
    is_identifier,
    is_new_record_id,
    split_name,
)
from car_core.evidence.ledger import Call, Check, CheckStatus, Fact
from car_core.evidence.results import Argument
from car_core.evidence.sources import Source, SourceIndex, resolve_argument_origin
from car_core.evidence.values import iter_leaves, matches_value, parse_number
from car_core.trace import to_json

HEURISTIC_LABELS = {
    "invented": "Every identifier came from somewhere",
    "failed read": "The read of this record succeeded",
    "other record": "What was read is about this record",
    "stale": "What was read was still current",
    "repeated": "It had not been done already",
}
_MAX_LISTED_RECORDS = 8
_TRANSIENT_ERROR_PATTERN = re.compile(
    r"time.?out|timed out|again|retry|later|temporar|unavailable|busy|rate.?limit|connection"
    r"|\b(429|50[0234])\b",
    re.IGNORECASE,
)
_AMOUNT_WORDS = frozenset(
    {"refund", "charge", "pay", "credit", "discount", "coupon", "price", "item", "items", "adjust"}
)
_NON_QUANTITY_WORDS = frozenset(("zip", "postal", "postcode", "phone", "year", "port"))


class HeuristicChecker:
    """Tracks the calls of one run, and checks each write against the preceding context."""

    def __init__(self, sources: SourceIndex, *, is_log_complete: bool) -> None:
        self.sources, self._is_log_complete = sources, is_log_complete
        self._reads: dict[str, dict[str, Source]] = defaultdict(dict)
        """The latest successful read, by argument name and then by record id."""
        self._failed_reads: dict[str, Source] = {}
        self._last_write_by_record: dict[str, Source] = {}
        """The latest successful write, by record id."""
        self._previous_calls: dict[bytes, Source] = {}
        self._last_write: Source | None = None

    def record_result(self, result: Source) -> None:
        """Record that the agent has received `result`."""
        if result.kind != "neutral" or not _is_echo(result):
            self.sources.add_source(result)
        if result.kind != "read":
            return
        for key, record in result.record_ids.items():
            if result.failed:
                self._failed_reads[record] = result
            elif not result.is_empty:
                self._reads[key][record] = result

    def record_write(self, result: Source) -> None:
        """Record a call that may have changed state, even if the agent has not seen `result`."""
        assert result.call
        previous_result = self._previous_calls.get(key := _get_call_key(result.call))
        if not result.failed or not previous_result or previous_result.failed:
            self._previous_calls[key] = result
        if not result.failed:
            self._last_write = result
            self._last_write_by_record.update(dict.fromkeys(result.record_ids.values(), result))

    def check_write(self, result: Source) -> tuple[list[Argument], list[Check]]:
        call, record_ids = result.call, result.record_ids
        assert call
        arguments, checks = [], []
        for path, key, value in iter_leaves(call.arguments):
            matching_sources, is_id = self.sources.find_sources(value), is_identifier(key, value)
            if (
                is_id
                and not matching_sources
                and (spaced_source := self.sources.find_ignoring_separators(value))
            ):
                matching_sources = [spaced_source]
            # For a non-identifier value, prefer sources that are not about another record.
            relevant_sources = [
                source
                for source in matching_sources
                if is_id or not _is_about_other_record(source, record_ids)
            ]
            arguments.append(
                resolve_argument_origin(path, key, value, relevant_sources or matching_sources)
            )
            if is_id and is_new_record_id(call.tool, key):
                continue
            if path in record_ids and (
                unread_check := self._check_record_was_read(key, record_ids[path], matching_sources)
            ):
                checks.append(unread_check)
            elif is_id and not matching_sources and self._is_log_complete:
                reason = f"{key} {format_value(value)} appears nowhere earlier in the run"
                checks.append(_build_failed_check("invented", reason))
            elif matching_sources:
                other_record_ids = {k: record for k, record in record_ids.items() if k != path}
                checks += _check_value_ownership(key, value, matching_sources, other_record_ids)
                checks += self._check_stale_value(key, value, matching_sources, other_record_ids)
        return arguments, [*checks, *self._check_repeated_call(result)]

    def _check_record_was_read(
        self, key: str, record: str, matching_sources: list[Source]
    ) -> Check | None:
        if any(_has_record_details(source, record) for source in matching_sources):
            return None
        if failed_read := self._failed_reads.get(record):
            reason = f"the read of {format_value(record)} at step {failed_read.step} had failed"
            return _build_failed_check(
                "failed read", reason, failed_read, required_read=failed_read.call
            )
        reads_by_record = self._reads.get(key)
        if (
            not reads_by_record
            or not matching_sources
            or any(s.origin == "system prompt" for s in matching_sources)
        ):
            return None
        latest_reads = list(reads_by_record.items())[-_MAX_LISTED_RECORDS:]
        latest_call = latest_reads[-1][1].call
        assert latest_call
        required_read = Call(latest_call.tool, latest_call.arguments | {key: record})
        reason = (
            describe_other_reads(reads_by_record)
            if len(reads_by_record) <= _MAX_LISTED_RECORDS
            else f"{format_value(record)} was never read"
        )
        return _build_failed_check(
            "other record",
            reason,
            *(source for _, source in latest_reads),
            required_read=required_read,
        )

    def _check_stale_value(
        self, key: str, value: Any, matching_sources: list[Source], record_ids: dict[str, str]
    ) -> Iterator[Check]:
        read, is_amount = matching_sources[0], _is_amount(key, value)
        for record in record_ids.values():
            write = self._last_write_by_record.get(record)
            if not (write and write.kind == "write" and read.kind == "read"):
                continue
            if not all(
                _is_before_write(source, write, record, is_amount) for source in matching_sources
            ):
                continue
            if _is_invalidated_by_write(write, read, key, value):
                reason = (
                    f"{key} {format_value(value)} was read at step {read.step}, "
                    f"before step {write.step} changed {format_value(record)}"
                )
                yield _build_failed_check("stale", reason, read, write, required_read=read.call)
                return

    def _check_repeated_call(self, result: Source) -> Iterator[Check]:
        assert result.call
        previous_result = self._previous_calls.get(_get_call_key(result.call))
        if not previous_result or not result.call.arguments:
            return
        if previous_result.failed:
            # A retry is valid unless it returns the same non-transient error.
            if previous_result.text == result.text and not _TRANSIENT_ERROR_PATTERN.search(
                result.text
            ):
                reason = f"the same call had been refused at step {previous_result.step}"
                yield _build_failed_check("repeated", reason, previous_result, status="violated")
            return
        # A repeat may be deliberate after another write to the record or to one it created.
        created_ids = (
            extract_record_ids(previous_result.data)
            if isinstance(previous_result.data, dict)
            else {}
        )
        records = [*list(previous_result.record_ids.values())[:1], *created_ids.values()]
        latest_writes = [self._last_write_by_record.get(record) for record in records] or [
            self._last_write
        ]
        if not any(
            w and w is not previous_result and (w.step or 0) >= (previous_result.step or 0)
            for w in latest_writes
        ):
            reason = f"step {previous_result.step} had already done exactly that"
            yield _build_failed_check("repeated", reason, previous_result, status="violated")


def _is_before_write(source: Source, write: Source, record: str, is_amount: bool) -> bool:
    """Return True if `source` precedes `write` and describes `record`.

    A message counts only if `is_amount`: a user who names an old setting may want it restored, but
    an old amount is out of date.
    """
    is_earlier = source.step is None or source.step < (write.step or 0)
    return is_earlier and (record in source.record_ids.values() or (is_amount and not source.call))


def _is_invalidated_by_write(write: Source, read: Source, key: str, value: Any) -> bool:
    """Return True if `write` replaced `value`, or may have changed it as an amount."""
    assert write.call
    arguments = list(iter_leaves(write.call.arguments))
    written_values = [other for _, name, other in arguments if name == key]
    current_values = write.fields.get(key, written_values)
    if any(
        matches_value(other, value, allow_wildcard=False)
        for other in (*current_values, *written_values)
    ):
        return False
    if current_values and value in read.fields.get(key, ()):
        return True
    changes_amounts = _AMOUNT_WORDS.intersection(split_name(write.call.tool)) or any(
        _is_quantity(name, other) for _, name, other in arguments
    )
    return _is_amount(key, value) and bool(changes_amounts)


def _check_value_ownership(
    key: str, value: Any, matching_sources: list[Source], record_ids: dict[str, str]
) -> Iterator[Check]:
    """Yield a failed check if `value` occurs only in other records of the target's type."""
    if not (is_identifier(key, value) or _is_amount(key, value)):
        return
    for name, record in record_ids.items():
        owners = [_find_owning_record(source, name, key, value) for source in matching_sources]
        if all(owner not in (None, record) for owner in owners):
            reason = (
                f"{key} {format_value(value)} was read from {format_value(owners[0])}, "
                f"not {format_value(record)}"
            )
            yield _build_failed_check("other record", reason, matching_sources[0])
            return


def _is_about_other_record(source: Source, record_ids: dict[str, str]) -> bool:
    return any(source.record_ids.get(name, record) != record for name, record in record_ids.items())


def _find_owning_record(source: Source, name: str, key: str, value: Any) -> str | None:
    """Return the id (field `name`) of the record in `source` that contains `value`, or None."""
    if source.kind != "read":
        return None
    record_ids = source.find_records_containing(name, value)
    if len(record_ids) > 1 or (is_identifier(key, value) and key not in source.fields):
        return None
    return min(record_ids) if record_ids else source.record_ids.get(name)


def _has_record_details(source: Source, record: str) -> bool:
    """Return True if `source` has data about `record`, rather than only listing its id."""
    if not source.call:
        return source.origin == "tool result"
    if source.failed:
        return False
    return (
        record in source.record_ids.values()
        or source.data is None
        or record in source.described_values
    )


def _is_echo(result: Source) -> bool:
    """Return True if `result` is not a number. A neutral tool's text may only echo its input."""
    return parse_number(result.text) is None


def _is_quantity(key: str, value: Any) -> bool:
    is_label = is_identifier(key, value) or _NON_QUANTITY_WORDS.intersection(split_name(key))
    return not is_label and parse_number(value) is not None


def _is_amount(key: str, value: Any) -> bool:
    """Return True for a quantity unlikely to match by coincidence: not an integer in -9..9."""
    number = parse_number(value) if _is_quantity(key, value) else None
    return number is not None and (not -10 < number < 10 or number % 1 != 0)


def _get_call_key(call: Call) -> bytes:
    return to_json([call.tool, call.arguments], sort=True)


def _build_failed_check(
    kind: str,
    reason: str,
    *sources: Source,
    required_read: Call | None = None,
    status: CheckStatus = "missing",
) -> Check:
    facts = tuple(Fact({}, source.call) for source in sources if source.call)
    return Check(
        kind, HEURISTIC_LABELS[kind], status, facts, reason=reason, required_read=required_read
    )
