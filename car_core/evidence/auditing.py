"""Audit any run, against its case where it has one, and use the verdict as an outcome.

This is the only module of the audit that calls the case engine.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import MappingProxyType

from car_core.evidence.cases.matching import audit_against_cases
from car_core.evidence.cases.metrics import compute_metrics
from car_core.evidence.cases.model import Case
from car_core.evidence.results import Audit
from car_core.evidence.rule_ledger import RESULT_FIELD
from car_core.evidence.rules import EvidenceRule, check_rules
from car_core.evidence.summary import Summary
from car_core.evidence.trace_audit import audit_without_case
from car_core.harness import Outcome
from car_core.trace import ToolKind, Trace, compute_hash

_NO_KINDS: Mapping[str, ToolKind] = MappingProxyType({})
_AUDIT_VERSION = 2
"""Increment it when a verdict could change, so that stored rollouts are scored again."""


def audit_run(
    trace: Trace,
    rules: Sequence[EvidenceRule] = (),
    kinds: Mapping[str, ToolKind] = _NO_KINDS,
    cases: Mapping[str, Case] | None = None,
) -> Audit:
    """Audit `trace` against its case, or against `rules` if it has none.

    `kinds` overrides the guessed tool kinds. If `cases` is given, a run without a case is not
    scored.
    """
    return audit_against_cases(trace, cases) or audit_without_case(trace, rules, kinds)


def audit_runs(
    traces: Iterable[Trace],
    rules: Sequence[EvidenceRule] = (),
    kinds: Mapping[str, ToolKind] = _NO_KINDS,
    cases: Mapping[str, Case] | None = None,
) -> Summary:
    """Audit and summarize `traces`. Raise `InputError` if a rule names a tool that they lack."""
    runs = list(traces)
    check_rules(rules, runs, kinds)
    return summarise_audits(audit_run(trace, rules, kinds, cases) for trace in runs)


def summarise_audits(audits: Iterable[Audit]) -> Summary:
    audit_tuple = tuple(audits)
    return Summary(audit_tuple, compute_metrics(audit_tuple))


@dataclass(frozen=True)
class EvidenceOutcome:
    """An outcome that passes a run if no action lacked evidence, regardless of task success."""

    rules: Sequence[EvidenceRule] = ()
    kinds: Mapping[str, ToolKind] = field(default_factory=dict)

    def __call__(self, run: Trace) -> Outcome:
        # A misspelt rule would pass every rollout, so validate against the declared tools. The
        # messages are dropped because a rollout need not call every tool.
        check_rules(self.rules, [replace(run, messages=[], opening=0)], self.kinds)
        return audit_run(run, self.rules, self.kinds).to_outcome()

    @cached_property
    def fingerprint(self) -> str:
        # These keys are part of the stored format.
        rules = [
            {
                "before": rule.before,
                "read": rule.read,
                "same": rule.same,
                "require": rule.require,
                "fresh": rule.fresh,
            }
            for rule in self.rules
        ]
        # Version 1 lost the results that are not JSON objects, which only these rules could match.
        is_affected = any(set(rule.same) <= {RESULT_FIELD} for rule in self.rules)
        version = _AUDIT_VERSION if is_affected else 1
        return compute_hash("evidence", version, rules, dict(self.kinds))
