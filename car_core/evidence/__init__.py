"""Evidence audits: check that an agent read the required records before each action."""

from car_core.evidence.auditing import EvidenceOutcome, audit_run, audit_runs, summarise_audits
from car_core.evidence.cases.conditions import CONDITIONS
from car_core.evidence.cases.environment import get_embedded_case
from car_core.evidence.cases.experiments import Study
from car_core.evidence.cases.file import load_cases, parse_case
from car_core.evidence.cases.harness import case_harness
from car_core.evidence.cases.model import PROTOCOLS, Case
from car_core.evidence.cases.runner import CaseRuns
from car_core.evidence.results import FAILURE_DESCRIPTIONS, Action, Audit, Finding
from car_core.evidence.rules import EvidenceRule, check_rules, parse_rules
from car_core.evidence.summary import Summary

__all__ = [
    "CONDITIONS",
    "FAILURE_DESCRIPTIONS",
    "PROTOCOLS",
    "Action",
    "Audit",
    "Case",
    "CaseRuns",
    "EvidenceOutcome",
    "EvidenceRule",
    "Finding",
    "Study",
    "Summary",
    "audit_run",
    "audit_runs",
    "case_harness",
    "check_rules",
    "get_embedded_case",
    "load_cases",
    "parse_case",
    "parse_rules",
    "summarise_audits",
]
