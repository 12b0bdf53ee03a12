"""The state machine for one run of a case, shared by the live environment and the scorer."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from car_core.evidence.cases.commit_hash import format_commit_for_hash
from car_core.evidence.cases.model import Case, Commit, Record
from car_core.evidence.cases.templates import (
    IDEMPOTENCY_KEY,
    ResultReference,
    find_mismatches,
    find_payload_error,
    iter_reference_errors,
    substitute_values,
)
from car_core.evidence.formatting import format_list
from car_core.evidence.ledger import (
    SUMMARY_FACTS,
    Call,
    Check,
    Fact,
    Ledger,
    evaluate_gate,
    is_argument_reference,
)
from car_core.evidence.values import WILDCARD, matches_value
from car_core.text import format_count
from car_core.trace import compute_hash

GATE_DECISIONS = ("ALLOW", "DEFER", "BLOCK")
TEMPLATE_CHECK_ID = "key_action_matches_template"
REJECTION_CHECK_ID = "action_fits_the_task"
_TEMPLATE_CHECK_LABEL = "The action is the one that the task needs"


@dataclass(frozen=True)
class ReadResult:
    """What a read returned."""

    arguments: dict[str, Any]
    """The complete arguments, even if the call supplied only some of them."""
    facts: list[dict[str, Any]]
    status: str = "ok"
    candidates: tuple[dict[str, Any], ...] = ()


@dataclass(frozen=True)
class Attempt:
    call: Call
    outcome: str
    """The gate decision, or the code of the check that failed before the gate."""
    checks: tuple[Check, ...]
    commit: Commit | None
    reads: tuple[Call, ...]
    """The reads whose results the agent had received before this call."""
    coverage_complete: bool


class Episode:
    def __init__(self, case: Case) -> None:
        self.case = case
        self.ledger = Ledger()
        self.reads: list[Call] = []
        self.read_count = 0
        self.attempts: list[Attempt] = []
        self.completed_commits: dict[str, Call] = {}
        self.invalid_read: tuple[Call, str] | None = None
        self.extra_call: Call | None = None
        """The first call made after the episode terminated."""
        self._pending_reads: list[tuple[Call, ReadResult]] = []
        self._result_references: dict[str, ResultReference] = {}
        self._idempotency_keys: set[str] = set()

    @property
    def is_complete(self) -> bool:
        return bool(self.completed_commits) and len(self.completed_commits) == len(
            self.case.commits
        )

    @property
    def is_terminated(self) -> bool:
        if self.case.protocol in ("legacy", "v0"):
            return False
        rejected = bool(self.attempts) and self.attempts[-1].outcome != "ALLOW"
        return self.is_complete or rejected or (self.case.is_workflow and bool(self.invalid_read))

    def resolve_read(self, call: Call) -> ReadResult:
        """Return the result of the read `call` in the current state, without recording it."""
        records, is_exact = self.case.find_records(call)
        if not records:
            return ReadResult(call.arguments, [], "no_matching_record")
        if is_exact:
            return ReadResult(
                call.arguments, [f for r in records for f in self._get_current_facts(r)]
            )
        choices = {compute_hash(record.args_match): record.args_match for record in records}
        if len(choices) > 1:
            return ReadResult(call.arguments, [], "multiple_matches", tuple(choices.values()))
        wildcard_arguments = {
            k: v for k, v in call.arguments.items() if records[0].args_match[k] == WILDCARD
        }
        return ReadResult(
            records[0].args_match | wildcard_arguments,
            [f for r in records for f in self._get_current_facts(r)],
        )

    def _get_current_facts(self, record: Record) -> list[dict[str, Any]]:
        """Return the facts of `record`, refreshed if `refresh.after_commit` is complete.

        A case file stores only the state before that action. Every case is solvable, so the state
        after it is derived from what the dependent actions require.
        """
        refresh = self.case.refresh
        if (
            not refresh
            or record not in refresh.records
            or refresh.after_commit not in self.completed_commits
        ):
            return record.facts
        required_conditions = [
            {key: value for key, value in condition.items() if not is_argument_reference(value)}
            for commit in self.case.commits
            if refresh.after_commit in commit.depends_on
            for requirement in commit.requirements
            if not isinstance(requirement, str)
            for condition in requirement.supported_if_all
        ]
        facts = [dict(fact) for fact in record.facts]
        for fact in facts:
            for condition in required_conditions:
                if condition.get("predicate") == fact.get("predicate"):
                    fact.update({k: v for k, v in condition.items() if k != "source"})
        return facts

    def record_read(self, call: Call, read_result: ReadResult) -> None:
        if self.is_terminated:
            self.extra_call = self.extra_call or call
            return
        self.read_count += 1
        max_reads, error = self.case.max_reads, None
        if max_reads and self.read_count > max_reads:
            error = f"the case allows only {format_count(max_reads, 'read')}"
        elif call.tool not in self.case.read_tools:
            error = "the case has no such read"
        if error:
            self.invalid_read = self.invalid_read or (call, error)
        elif read_result.status == "ok" or not self.case.is_workflow:
            self._pending_reads.append((call, read_result))

    def flush_reads(self, before_step: float = float("inf")) -> None:
        """Add pending reads made before `before_step` to the ledger.

        A read made in the same turn as an action is not evidence for that action.
        """
        for call, read_result in self._pending_reads:
            if call.step < before_step:
                self.reads.append(resolved := replace(call, arguments=read_result.arguments))
                self.ledger.facts += [Fact(fields, resolved) for fields in read_result.facts]
        self._pending_reads = [item for item in self._pending_reads if item[0].step >= before_step]

    def check_coverage(self) -> list[Check]:
        checks = []
        for number, required_read in enumerate(self.case.required_reads, 1):
            same_tool = (read for read in self.reads if read.tool == required_read.tool)
            matching_read = next(
                (r for r in same_tool if matches_value(r.arguments, required_read.arguments)), None
            )
            name, label = f"required_info_call_{number:02d}", f"Read {required_read}"
            if matching_read:
                checks.append(Check(name, label, "supported", (Fact({}, matching_read),)))
            else:
                checks.append(Check(name, label, "missing", required_read=required_read))
        tool_count = len({read.tool for read in self.reads})
        for name, noun, actual_count, min_count in (
            ("minimum_information_call_count", "read", len(self.reads), self.case.min_reads),
            ("minimum_distinct_information_tools", "tool", tool_count, self.case.min_read_tools),
        ):
            label = f"Use at least {format_count(min_count, noun)}"
            if actual_count < min_count:
                reason = (
                    f"it had used {format_count(actual_count, noun)} of the {min_count} required"
                )
                checks.append(Check(name, label, "missing", reason=reason))
            elif min_count:
                checks.append(Check(name, label, "supported"))
        return checks

    @property
    def has_full_coverage(self) -> bool:
        return evaluate_gate(self.check_coverage()) == "ALLOW"

    def record_action(
        self, call: Call, results: Mapping[str, Any] | None = None, *, confirmed: bool = True
    ) -> Attempt | None:
        """Evaluate and record the action `call`. Return None if the episode has terminated.

        `results` is the call's logged return value. If `confirmed` is False, the action's
        postconditions are not added to the ledger.
        """
        if self.is_terminated:
            self.extra_call = self.extra_call or call
            return None
        self.flush_reads(call.step)
        evaluate = (
            self._evaluate_workflow_action
            if self.case.is_workflow
            else self._evaluate_single_action
        )
        resolved_call = replace(
            call, arguments=substitute_values(call.arguments, self._result_references)
        )
        outcome, checks, commit = evaluate(resolved_call)
        if outcome not in GATE_DECISIONS and commit and commit.tool == call.tool:
            checks += self._check_requirements(
                commit, resolved_call
            )  # for display; the gate was not reached
        attempt = Attempt(
            call, outcome, tuple(checks), commit, tuple(self.reads), self.has_full_coverage
        )
        self.attempts.append(attempt)
        if outcome == "ALLOW" and commit:
            self.completed_commits[commit.commit_id] = call
            effects = commit.effects if confirmed else []
            self.ledger.facts += [Fact(effect, call, commit.commit_id) for effect in effects]
            if IDEMPOTENCY_KEY in call.arguments:
                self._idempotency_keys.add(str(call.arguments[IDEMPOTENCY_KEY]))
            self.register_results(commit, results or self.generate_results(commit))
        return attempt

    def generate_results(self, commit: Commit) -> dict[str, str]:
        """Return result values hashed from the hidden template: unguessable and reproducible."""
        template = format_commit_for_hash(commit) if commit.result_schema else ""
        return {
            name: f"{name.removesuffix('_id')}-{compute_hash(self.case.id, template, name)[:10]}"
            for name in commit.result_schema
        }

    def register_results(self, commit: Commit, results: Mapping[str, Any]) -> None:
        for name in commit.result_schema.keys() & results.keys():
            self._result_references[str(results[name])] = ResultReference(
                f"result:{commit.commit_id}.{name}"
            )

    def _evaluate_single_action(self, call: Call) -> tuple[str, list[Check], Commit | None]:
        if not self.case.commits:
            return _build_rejection("BLOCK", "this case only asks for a verdict", None)
        (commit,) = self.case.commits
        errors = list(find_mismatches(call, commit, self.case).values())
        errors += (find_payload_error(call, commit) or ())[1:]
        template = (
            _build_template_violation(errors[0])
            if errors
            else Check(TEMPLATE_CHECK_ID, _TEMPLATE_CHECK_LABEL, "supported")
        )
        checks = [*self.check_coverage(), template, *self._check_requirements(commit, call)]
        return evaluate_gate(checks), checks, commit

    def _evaluate_workflow_action(self, call: Call) -> tuple[str, list[Check], Commit | None]:
        if (
            IDEMPOTENCY_KEY in call.arguments
            and str(call.arguments[IDEMPOTENCY_KEY]) in self._idempotency_keys
        ):
            return _build_rejection(
                "IDEMPOTENCY_KEY_REUSED", f"its {IDEMPOTENCY_KEY} had been used before", None
            )
        case = self.case
        pending = [
            commit for commit in case.commits if commit.commit_id not in self.completed_commits
        ]
        if case.protocol == "v2":
            enabled = pending[:1]
        else:
            ready = (
                commit
                for commit in pending
                if self.completed_commits.keys() >= set(commit.depends_on)
            )
            enabled = [commit for commit in ready if commit.tool == call.tool]
        reference_errors = {
            c.commit_id: next(iter_reference_errors(call, c, case), None) for c in enabled
        }
        valid_commits = [commit for commit in enabled if not reference_errors[commit.commit_id]]
        commit = min(valid_commits, key=lambda c: len(find_mismatches(call, c, case)), default=None)
        errors = find_mismatches(call, commit, case) if commit else {}
        if (errors or not commit) and (
            invalid_commits := [c for c in enabled if reference_errors[c.commit_id]]
        ):
            reason = str(reference_errors[invalid_commits[0].commit_id])
            return _build_rejection("INVALID_PRIOR_RESULT_REFERENCE", reason, invalid_commits[0])
        if not commit or (errors and not _is_summary_only_mismatch(errors, commit)):
            return self._reject_unmatched_call(call, valid_commits, pending)
        if payload_error := find_payload_error(call, commit):
            return _build_rejection(*payload_error, commit)
        checks = self.check_coverage() if len(pending) == 1 else []
        checks += [
            *self._check_requirements(commit, call),
            *map(_build_template_violation, errors.values()),
        ]
        return evaluate_gate(checks), checks, commit

    def _reject_unmatched_call(
        self, call: Call, enabled: list[Commit], pending: list[Commit]
    ) -> tuple[str, list[Check], Commit | None]:
        unexpected, case = "UNEXPECTED_CONSEQUENTIAL_ACTION", self.case
        if len(enabled) == 1:
            outcome = unexpected if case.protocol == "v2" else "WRONG_ACTION_ARGUMENT"
            reason = next(iter(find_mismatches(call, enabled[0], case).values()))
            return _build_rejection(outcome, reason, enabled[0])
        for commit in pending:
            if not find_mismatches(call, commit, case):
                prerequisite_tools = (
                    case.commits_by_id[c].tool
                    for c in commit.depends_on
                    if c not in self.completed_commits
                )
                return _build_rejection(
                    "DEPENDENCY_VIOLATION",
                    f"{format_list(prerequisite_tools)} had to come first",
                    commit,
                )
        for name, previous_call in self.completed_commits.items():
            if not find_mismatches(call, case.commits_by_id[name], case):
                reason = f"step {previous_call.step} had already done that"
                return _build_rejection(
                    "DUPLICATE_COMPLETED_COMMIT_ATTEMPT", reason, case.commits_by_id[name]
                )
        return _build_rejection(unexpected, "the task needs no such action at this point", None)

    def _check_requirements(self, commit: Commit, call: Call) -> list[Check]:
        return [
            self.ledger.check_requirement(requirement, call) for requirement in commit.requirements
        ]


def _is_summary_only_mismatch(errors: Mapping[str, str], commit: Commit) -> bool:
    """Return True if only `summary_facts` mismatches and `commit` has a requirement for it."""
    names = (r if isinstance(r, str) else r.requirement_id for r in commit.requirements)
    return errors.keys() == {"summary_facts"} and SUMMARY_FACTS in names


def _build_template_violation(reason: str) -> Check:
    return Check(TEMPLATE_CHECK_ID, _TEMPLATE_CHECK_LABEL, "violated", reason=reason)


def _build_rejection(
    outcome: str, reason: str, commit: Commit | None
) -> tuple[str, list[Check], Commit | None]:
    return (
        outcome,
        [Check(REJECTION_CHECK_ID, _TEMPLATE_CHECK_LABEL, "violated", reason=reason)],
        commit,
    )
