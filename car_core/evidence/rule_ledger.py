"""Evaluate a user's `EvidenceRule` with the same ledger that cases use."""

import operator
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from car_core.evidence.formatting import describe_other_reads, format_list, format_value
from car_core.evidence.ledger import (
    Call,
    Check,
    Fact,
    FieldPredicate,
    Group,
    Ledger,
    Requirement,
    is_argument_reference,
    resolve_argument_reference,
)
from car_core.evidence.rules import EvidenceRule, describe_constraint
from car_core.evidence.sources import Source
from car_core.evidence.values import get_at_path, iter_objects, matches_value, parse_number
from car_core.trace import as_text

RESULT_FIELD = "result"
"""The field under which a rule sees a tool result that is not a JSON object."""


class RuleLedger:
    """The facts that one rule's read tool returned, by record. A newer read replaces an older."""

    def __init__(self, rule: EvidenceRule, index: int) -> None:
        self.rule = rule
        self._facts: dict[tuple[str, ...], list[Fact]] = {}
        self._invalidating_writes: dict[tuple[str, ...], Call] = {}
        self._failed_reads: dict[tuple[str, ...], Call] = {}
        predicates = {path: _compile_predicate(expected) for path, expected in rule.require.items()}
        self._predicates = predicates
        self._requirement = Requirement(
            f"rule {index + 1}",
            str(rule),
            [dict(predicates)],
            [
                Group([{path: _create_violation_predicate(predicate)}])
                for path, predicate in predicates.items()
            ],
        )

    def record_result(self, result: Source) -> None:
        call = result.call
        if not call or call.tool != self.rule.read:
            return
        requested_key = _get_record_key(call.arguments, self.rule.same)
        if result.failed or result.is_empty:
            if requested_key is not None:
                self._failed_reads[requested_key] = call
            return
        for record, fields in self._extract_records(result, requested_key).items():
            self._facts[record] = [Fact(fields, call)]
            self._invalidating_writes.pop(record, None)

    def record_write(self, result: Source) -> None:
        call, rule = result.call, self.rule
        if not (call and rule.fresh and rule.require and rule.same) or result.failed:
            return
        record = _get_record_key(call.arguments, rule.same.values()) or _get_record_key(
            call.arguments, rule.same
        )
        if record is None or record not in self._facts:
            return
        fields = self._extract_records(result, record).get(record, {})
        if all(get_at_path(fields, path) is not None for path in rule.require):
            self._facts[record] = [Fact(fields, call)]
            self._invalidating_writes.pop(record, None)
        else:
            self._facts[record], self._invalidating_writes[record] = [], call

    def check_action(self, action: Call) -> Check:
        rule, record = self.rule, _get_record_key(action.arguments, self.rule.same.values())
        facts = [] if record is None else self._facts.get(record, [])
        check = Ledger(facts).check_requirement(self._requirement, action)
        if not check.failed:
            return check
        if facts:
            return replace(
                check, facts=tuple(facts), reason=self._describe_unmet_field(facts[0], action)
            )
        values = {
            read_path: get_at_path(action.arguments, action_path)
            for read_path, action_path in rule.same.items()
        }
        check = replace(check, required_read=Call(rule.read, values))
        if record is None:
            return replace(check, reason=f"the call names no {format_list(rule.same.values())}")
        if write := self._invalidating_writes.get(record):
            reason = f"step {write.step} changed the record after it was read"
            return replace(check, reason=reason, facts=(Fact({}, write),))
        if read := self._failed_reads.get(record):
            reason = f"{read} at step {read.step} returned no record"
            return replace(check, reason=reason, facts=(Fact({}, read),))
        if 0 < len(self._facts) <= 8:
            other_facts = tuple(fact for facts in self._facts.values() for fact in facts)
            return replace(
                check, reason=describe_other_reads(map("/".join, self._facts)), facts=other_facts
            )
        return replace(check, reason=f"{check.required_read} was never read")

    def _extract_records(
        self, result: Source, requested_key: tuple[str, ...] | None
    ) -> dict[tuple[str, ...], dict[str, Any]]:
        """Return the records in `result`, by key.

        Top-level fields belong to `requested_key` only if they do not identify a record themselves.
        """
        records: dict[tuple[str, ...], dict[str, Any]] = {}
        is_object = isinstance(result.data, dict)
        top_level_fields = result.data if is_object else {RESULT_FIELD: result.text}
        for item in (*iter_objects(result.data), top_level_fields):
            if (record := _get_record_key(item, self.rule.same)) is not None:
                records.setdefault(record, item)
        identifies_record = is_object and _get_record_key(top_level_fields, self.rule.same)
        if requested_key is not None and not identifies_record:
            records[requested_key] = records.get(requested_key, {}) | top_level_fields
        return records

    def _describe_unmet_field(self, fact: Fact, action: Call) -> str:
        unmet_paths = [
            path
            for path, predicate in self._predicates.items()
            if not predicate(fact.get(path), action)
        ]
        path = min(unmet_paths, key=lambda path: fact.get(path) is None)
        if fact.get(path) is None:
            return f"the result of step {fact.source.step} has no {path}"
        return (
            f"step {fact.source.step} showed its {path} to be {format_value(fact.get(path))}, "
            f"and it must be {describe_constraint(self.rule.require[path])}"
        )


def _get_record_key(fields: Mapping[str, Any], paths: Iterable[str]) -> tuple[str, ...] | None:
    values = [get_at_path(fields, path) for path in paths]
    if None in values:
        return None
    return tuple(str(v).removesuffix(".0") if isinstance(v, float) else str(v) for v in values)


def _compile_predicate(expected: Any) -> FieldPredicate:
    def is_satisfied(actual: Any, action: Call, expected: Any = expected) -> bool:
        if actual is None:
            return False
        if isinstance(expected, list):
            return any(is_satisfied(actual, action, option) for option in expected)
        if not isinstance(expected, dict) or is_argument_reference(expected):
            return matches_value(
                actual,
                resolve_argument_reference(expected, action),
                allow_wildcard=not is_argument_reference(expected),
            )
        return all(
            not is_satisfied(actual, action, operand)
            if operator_name == "not"
            else _evaluate_comparison(
                operator_name, actual, resolve_argument_reference(operand, action)
            )
            for operator_name, operand in expected.items()
        )

    return is_satisfied


def _evaluate_comparison(operator_name: str, actual: Any, operand: Any) -> bool:
    """Apply `operator_name`. Numbers compare numerically, other values as text (for ISO dates)."""
    if operator_name == "contains":
        return str(operand).casefold() in as_text(actual).casefold()
    compare = operator.ge if operator_name == "at_least" else operator.le
    actual_number, operand_number = parse_number(actual), parse_number(operand)
    if actual_number is None and operand_number is None and operand is not None:
        return bool(compare(str(actual).replace(" ", "T"), str(operand).replace(" ", "T")))
    return (
        actual_number is not None
        and operand_number is not None
        and bool(compare(actual_number, operand_number))
    )


def _create_violation_predicate(predicate: FieldPredicate) -> FieldPredicate:
    return lambda actual, action: actual is not None and not predicate(actual, action)
