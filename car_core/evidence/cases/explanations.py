"""Explain why a case's requirement is missing or violated, and which read it needed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from car_core.evidence.cases.model import Case, Record
from car_core.evidence.formatting import describe_other_reads, format_value
from car_core.evidence.ledger import (
    Call,
    Check,
    Condition,
    Fact,
    matches_fact_condition,
    resolve_argument_reference,
)
from car_core.evidence.values import matches_value
from car_core.trace import truncate_text

_FREE_TEXT_KEYS = ("evidence_span", "source_span", "summary")
_METADATA_KEYS = ("source", "predicate", "record_type")


def explain_check(check: Check, action: Call, reads: Sequence[Call], case: Case) -> Check:
    if not check.failed or check.reason:
        return check
    if check.status == "violated":
        if not check.facts:
            return replace(
                check, reason=f"it breaks the requirement “{truncate_text(check.label, 120)}”"
            )
        fact = check.facts[0]
        return replace(
            check, reason=f"step {fact.source.step} showed: {describe_fields(fact.fields)}"
        )
    unmet_condition = check.unmet_conditions[0] if check.unmet_conditions else {}
    if unmet_condition.get("source") == "action":
        return replace(
            check, reason=f"it fails the requirement “{truncate_text(check.label, 120)}”"
        )
    record = None if check.required_read else find_closest_record(unmet_condition, action, case)
    required_read = check.required_read or (record.call if record else None)
    if required_read is None:
        return replace(check, reason=_describe_missing_fact(unmet_condition, action, case))
    same_tool = [read for read in reads if read.tool == required_read.tool]
    matching_reads = [
        read for read in same_tool if matches_value(read.arguments, required_read.arguments)
    ]
    if matching_reads:
        reason = (
            f"{matching_reads[-1]} at step {matching_reads[-1].step} did not show "
            f"{_describe_condition(unmet_condition, action, matching_reads[-1])}"
        )
        return replace(check, reason=reason, facts=(*check.facts, Fact({}, matching_reads[-1])))
    expected_reads = [(read.tool, read.arguments) for read in case.required_reads]
    other_reads = [
        r for r in same_tool if r.arguments and (r.tool, r.arguments) not in expected_reads
    ]
    if other_reads:
        reason = describe_other_reads(other_reads)
        facts = (*check.facts, *(Fact({}, read) for read in other_reads))
        return replace(check, reason=reason, required_read=required_read, facts=facts)
    return replace(check, reason=f"{required_read} was never read", required_read=required_read)


def find_closest_record(condition: Condition, action: Call, case: Case) -> Record | None:
    """Return the record of `case` that best matches `condition`, or None if none matches."""

    def score_fact(fact: Fact) -> int:
        type_condition = {
            key: value for key, value in condition.items() if key in _METADATA_KEYS[1:]
        }
        if not matches_fact_condition(fact, type_condition, action):
            return 0
        return sum(
            matches_fact_condition(fact, {k: v}, action)
            for k, v in condition.items()
            if k != "source"
        )

    scores = [
        max((score_fact(Fact(fields, record.call)) for fields in record.facts), default=0)
        for record in case.records
    ]
    return case.records[scores.index(max(scores))] if any(scores) else None


def describe_fields(fact: Mapping[str, Any]) -> str:
    for key in _FREE_TEXT_KEYS:
        if isinstance(prose := fact.get(key), str):
            return f"“{truncate_text(prose, 140).removesuffix('.')}”"
    fields = (f"{k} {format_value(v)}" for k, v in fact.items() if k not in _METADATA_KEYS)
    return truncate_text(", ".join(fields), 140)


def _describe_condition(condition: Condition, action: Call, read: Call | None = None) -> str:
    """Format the fields that `condition` requires, omitting values in the arguments of `read`."""
    expected_fields = {
        k: resolve_argument_reference(v, action)
        for k, v in condition.items()
        if k not in _METADATA_KEYS
    }
    read_arguments = list(read.arguments.values()) if read else []
    claims = (
        f"{key} {format_value(value)}"
        for key, value in expected_fields.items()
        if value not in read_arguments
    )
    return ", ".join(claims) or "the record"


def _describe_missing_fact(condition: Condition, action: Call, case: Case) -> str:
    name = condition.get("name") or condition.get("postcondition") or condition.get("predicate")
    for commit in case.commits:
        if any(Fact(effect, commit.call).name == name for effect in commit.effects):
            return f"nothing had confirmed {commit.tool}"
    return (
        "nothing had shown "
        f"{format_value(name) if name else _describe_condition(condition, action)}"
    )
