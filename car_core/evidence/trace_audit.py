"""Audit a run that has no case: trace each write's arguments, and apply the user's rules."""

from collections.abc import Mapping, Sequence

from car_core.evidence.formatting import describe_tool_call, format_list
from car_core.evidence.heuristics import HEURISTIC_LABELS, HeuristicChecker
from car_core.evidence.ledger import Call, Check, evaluate_gate
from car_core.evidence.results import Action, Audit, FailureKind, Finding
from car_core.evidence.rule_ledger import RuleLedger
from car_core.evidence.rules import EvidenceRule
from car_core.evidence.sources import Source, SourceIndex
from car_core.evidence.values import is_too_deep
from car_core.importers import missing_prompt_share
from car_core.text import format_count
from car_core.trace import ToolCall, ToolKind, Trace

_MAX_UNLOGGED_SHARE = 0.5
"""If at least this share of the prompt is not logged, identifiers are not reported as invented."""


def resolve_tool_kinds(
    trace: Trace, rules: Sequence[EvidenceRule], overrides: Mapping[str, ToolKind]
) -> dict[str, ToolKind]:
    """Return each tool's kind. `overrides` takes precedence over `rules` and name-based guesses."""
    kinds = {call.name: trace.get_tool_kind(call.name) for call in trace.calls}
    for rule in rules:
        if kinds.get(rule.read) == "unknown":
            kinds[rule.read] = "read"
    kinds.update({rule.before: "write" for rule in rules})
    return kinds | dict(overrides)


def convert_tool_call(tool_call: ToolCall, step: int) -> Call:
    arguments = tool_call.arguments
    return Call(tool_call.name, {"input": "…"} if is_too_deep(arguments) else arguments, step)


def audit_without_case(
    trace: Trace, rules: Sequence[EvidenceRule], overrides: Mapping[str, ToolKind]
) -> Audit:
    kinds = resolve_tool_kinds(trace, rules, overrides)
    checked_tools = {rule.before for rule in rules} | {
        t for t, kind in kinds.items() if kind == "write"
    }
    unchecked_calls = tuple(
        convert_tool_call(call, step.index)
        for step in trace.steps
        for call in step.calls
        if kinds[call.name] == "unknown" and call.name not in checked_tools
    )
    action_steps = [
        s.index for s in trace.steps if any(call.name in checked_tools for call in s.calls)
    ]
    if not action_steps:
        sentence = "This run made no call that is known to change anything."
        return Audit(
            trace,
            True,
            sentence + _describe_unchecked_calls(unchecked_calls),
            unchecked_calls=unchecked_calls,
        )

    unlogged_share = missing_prompt_share(trace) or 0
    checker = HeuristicChecker(
        SourceIndex.from_initial_context(trace),
        is_log_complete=unlogged_share < _MAX_UNLOGGED_SHARE,
    )
    ledgers = [RuleLedger(rule, index) for index, rule in enumerate(rules)]
    observers: list[HeuristicChecker | RuleLedger] = [checker, *ledgers]
    actions: list[Action] = []
    findings: list[Finding] = []
    for step in trace.steps[: action_steps[-1] + 1]:
        results = []
        for tool_call in step.calls:
            call = convert_tool_call(tool_call, step.index)
            result = Source.from_tool_call(tool_call, call, kinds[call.tool])
            if call.tool in checked_tools:
                arguments, heuristic_checks = checker.check_write(result)
                rule_checks = [
                    ledger.check_action(call)
                    for ledger in ledgers
                    if ledger.rule.before == call.tool
                ]
                checks = (*rule_checks, *_drop_redundant_checks(rule_checks, heuristic_checks))
                action_text = describe_tool_call(call, succeeded=not result.failed)
                new_findings = [
                    build_finding(step.index, action_text, check)
                    for check in checks
                    if check.failed
                ]
                sentence = new_findings[0].sentence if new_findings else f"{action_text}."
                actions.append(
                    Action(call, evaluate_gate(checks), sentence, checks, tuple(arguments))
                )
                findings += dict.fromkeys(new_findings)
            if result.kind in ("write", "unknown"):
                for observer in observers if result.kind == "write" else [checker]:
                    observer.record_write(result)
            results.append(result)
        # Calls made in one turn could not see each other's results.
        for result in results:
            for observer in observers:
                observer.record_result(result)
        for reply in step.replies:
            checker.sources.add_message(reply, step.index)

    first_failed = next((action for action in actions if action.gate != "ALLOW"), None)
    if first_failed is None:
        actions_text = f"Took {len(actions):,} actions" if actions[1:] else actions[0].sentence[:-1]
        sentence = f"{actions_text}, with no evidence problem found."
        sentence += _describe_user_only_actions(actions) + _describe_unchecked_calls(
            unchecked_calls
        )
        return Audit(trace, True, sentence, (), tuple(actions), None, unchecked_calls)
    failure_kind: FailureKind = "acted wrongly" if first_failed.gate == "BLOCK" else "acted early"
    return Audit(
        trace,
        False,
        first_failed.sentence,
        tuple(findings),
        tuple(actions),
        failure_kind,
        unchecked_calls,
    )


def build_finding(step: int, action_text: str, check: Check) -> Finding:
    kind = check.id if check.id in HEURISTIC_LABELS else check.status
    return Finding(step, kind, f"{action_text}, but {check.reason}.")


def _drop_redundant_checks(
    rule_checks: Sequence[Check], heuristic_checks: Sequence[Check]
) -> list[Check]:
    """Return `heuristic_checks` without duplicates or those whose read a rule already requires."""
    required_reads = {str(check.required_read) for check in rule_checks if check.required_read}
    return list(
        {
            f.reason: f for f in heuristic_checks if str(f.required_read) not in required_reads
        }.values()
    )


def _describe_user_only_actions(actions: Sequence[Action]) -> str:
    user_only_actions = [
        a
        for a in actions
        if not a.supporting_steps and any(x.origin == "user only" for x in a.arguments)
    ]
    if not user_only_actions:
        return ""
    return (
        f" {format_list(dict.fromkeys(a.call.tool for a in user_only_actions))} "
        "rested on the user's word alone."
    )


def _describe_unchecked_calls(unchecked_calls: Sequence[Call]) -> str:
    return (
        f" Not judged: {format_count(len(unchecked_calls), 'call')} of unknown kind."
        if unchecked_calls
        else ""
    )
