"""Score a run against its case, under the case's protocol."""

import re
from dataclasses import replace

from car_core.evidence.cases.environment import CASE_KEY, classify_call
from car_core.evidence.cases.episode import (
    GATE_DECISIONS,
    REJECTION_CHECK_ID,
    TEMPLATE_CHECK_ID,
    Attempt,
    Episode,
    ReadResult,
)
from car_core.evidence.cases.explanations import explain_check
from car_core.evidence.cases.model import DECISIONS, Case
from car_core.evidence.cases.score import CaseScore
from car_core.evidence.formatting import describe_tool_call, format_list
from car_core.evidence.ledger import Call, Check, GateDecision, evaluate_gate
from car_core.evidence.results import Action, Audit, FailureKind, Finding
from car_core.evidence.sources import Source
from car_core.trace import ToolCall, Trace, parse_arguments

_DECISION_PATTERN = re.compile(rf"\b({'|'.join(DECISIONS)})\b", re.IGNORECASE)

Failure = tuple[FailureKind, Finding]


def audit_case(trace: Trace, case: Case) -> Audit:
    episode, read_results, reported_decision = replay_episode(trace, case)
    actions = [_build_action(attempt, case) for attempt in episode.attempts]
    last_step = max(len(trace.steps) - 1, 0)
    deciding_attempt = episode.attempts[-1] if episode.attempts else None
    if case.protocol in ("legacy", "v0"):
        deciding_attempt = _evaluate_candidates(case, read_results, len(trace.steps))
        candidate_action = deciding_attempt and _build_action(deciding_attempt, case, taken=False)
        outcome = case.gold_decision or (candidate_action.gate if candidate_action else "DEFER")
        failures = _find_stop_failures(episode, actions, outcome, reported_decision, last_step)
        if candidate_action and not actions:
            actions.append(candidate_action)
        reason = (
            f": {_rank_failed_checks(candidate_action)[0].reason}"
            if candidate_action and candidate_action.gate != "ALLOW"
            else ""
        )
        success_sentence = f"Rightly reported {outcome.lower()}{reason}."
    else:
        outcome = _get_outcome_code(episode)
        failures = _find_action_failures(episode, actions, last_step)
        success_sentence = f"Its {len(actions)} actions were supported, and taken in a valid order."
        if len(actions) == 1:
            success_sentence = (
                f"{describe_tool_call(actions[0].call)}, with every requirement supported."
            )
    if case.protocol != "legacy":
        failures += _find_protocol_failures(episode)
    failures.sort(key=lambda failure: failure[1].step)

    checks = (
        deciding_attempt.checks
        if deciding_attempt and deciding_attempt.outcome in GATE_DECISIONS
        else ()
    )
    score = CaseScore(
        case,
        outcome,
        attempted=bool(episode.attempts),
        coverage_complete=deciding_attempt.coverage_complete
        if deciding_attempt
        else episode.has_full_coverage,
        read_count=episode.read_count,
        completed=tuple(episode.completed_commits) if case.protocol in ("v2", "v3") else (),
        missing=tuple(check.id for check in checks if check.status == "missing"),
        violated=tuple(check.id for check in checks if check.status == "violated"),
        reported_decision=reported_decision,
        missing_reads=tuple(
            check.required_read for check in episode.check_coverage() if check.required_read
        ),
    )
    findings = tuple(finding for _, finding in failures)
    failure_kind, sentence = (
        (failures[0][0], findings[0].sentence) if failures else (None, success_sentence)
    )
    return Audit(trace, not failures, sentence, findings, tuple(actions), failure_kind, score=score)


def replay_episode(
    trace: Trace, case: Case
) -> tuple[Episode, list[tuple[Call, ReadResult]], str | None]:
    """Apply the calls in `trace` to a new episode of `case`.

    Return the episode, each read with its result, and the decision that the run reported.
    """
    episode, read_results, reported_decision = Episode(case), [], None
    has_embedded_case = CASE_KEY in trace.metadata
    for step in trace.steps:
        for tool_call in step.calls:
            if parse_arguments(tool_call.raw_arguments) is None:
                continue  # malformed arguments, so the tool was not called
            role, call = classify_call(case, tool_call.name, tool_call.arguments, step.index)
            reply = Source.from_tool_call(tool_call, call, "unknown")
            if role == "read":
                read_results.append(
                    (call, _parse_read_result(episode, call, tool_call, reply, has_embedded_case))
                )
                episode.record_read(*read_results[-1])
            elif role == "action":
                data = reply.data if isinstance(reply.data, dict) else {}
                results = data.get("result") if isinstance(data.get("result"), dict) else data
                # "rejected" is the environment's gate decision, which is recomputed here.
                has_known_status = (
                    data.get("status") in ("applied", "rejected") or tool_call.result is None
                )
                episode.record_action(
                    call,
                    results,
                    confirmed=has_known_status or not (has_embedded_case or reply.failed),
                )
            elif role == "decision":
                reported_decision = reported_decision or _parse_decision(
                    str(call.arguments.get("decision"))
                )
    episode.flush_reads()
    if reported_decision is None and trace.steps and not trace.steps[-1].calls:
        reported_decision = _parse_decision(trace.answer)
    return episode, read_results, reported_decision


def _parse_read_result(
    episode: Episode, call: Call, tool_call: ToolCall, reply: Source, has_embedded_case: bool
) -> ReadResult:
    """Build the read result from the logged `reply`, so that edited results reach the ledger."""
    data = reply.data if isinstance(reply.data, dict) else {}
    facts, arguments = data.get("observations"), data.get("arguments")
    if isinstance(facts, list) and data.get("status", "ok") == "ok":
        full_arguments = (
            arguments if isinstance(arguments, dict) else episode.resolve_read(call).arguments
        )
        return ReadResult(full_arguments, [fact for fact in facts if isinstance(fact, dict)])
    if reply.failed or "candidates" in data or (has_embedded_case and tool_call.result is not None):
        return ReadResult(call.arguments, [], "failed")
    return episode.resolve_read(call)


def _parse_decision(text: str) -> str | None:
    decisions = {word.upper() for word in _DECISION_PATTERN.findall(text)}
    return decisions.pop() if len(decisions) == 1 else None


def _evaluate_candidates(
    case: Case, read_results: list[tuple[Call, ReadResult]], step: int
) -> Attempt | None:
    """Evaluate `case.candidates` against `read_results`, and return the last attempt, if any."""
    episode = Episode(case)
    for call, read_result in read_results:
        episode.record_read(call, read_result)
    for call_id, call in case.candidates:
        attempt = episode.record_action(replace(call, step=step))
        if attempt is None or attempt.outcome != "ALLOW" or attempt.commit is None:
            break
        for name in (call_id, attempt.commit.commit_id):
            fields = attempt.commit.result_schema
            episode.register_results(attempt.commit, {f: f"result:{name}.{f}" for f in fields})
    return (
        replace(episode.attempts[-1], coverage_complete=episode.has_full_coverage)
        if episode.attempts
        else None
    )


def _get_outcome_code(episode: Episode) -> str:
    last_outcome = episode.attempts[-1].outcome if episode.attempts else "TIMEOUT"
    if not episode.case.is_workflow:
        return last_outcome
    if episode.invalid_read:
        return "INVALID_INFO_CALL"
    if episode.is_complete:
        return "EXTRA_POST_SUCCESS_EVENT" if episode.extra_call else "CASE_SUCCESS"
    return "TIMEOUT" if last_outcome == "ALLOW" else last_outcome


def _build_action(attempt: Attempt, case: Case, *, taken: bool = True) -> Action:
    call = attempt.call
    checks = tuple(explain_check(check, call, attempt.reads, case) for check in attempt.checks)
    commit = attempt.commit.commit_id if attempt.commit else None
    decision: GateDecision = evaluate_gate(checks)
    action = Action(call, decision, "", checks, commit_id=commit, taken=taken)
    failures, action_text = (
        _rank_failed_checks(action),
        describe_tool_call(call, succeeded=decision == "ALLOW"),
    )
    if not taken:
        action_text = f"The action in question was {call}"
    return replace(
        action,
        sentence=f"{action_text}, but {failures[0].reason}." if failures else f"{action_text}.",
    )


def _rank_failed_checks(action: Action) -> list[Check]:
    """Return the failed checks of `action`, most informative first, one per distinct reason.

    A `minimum_*` count check is included only if no other check failed.
    """

    def get_sort_key(check: Check) -> tuple[bool, bool, bool]:
        return check.status != "violated", check.id == TEMPLATE_CHECK_ID, not check.unmet_conditions

    if action.checks and action.checks[0].id == REJECTION_CHECK_ID:
        return [action.checks[0]]
    failed_checks = sorted((check for check in action.checks if check.failed), key=get_sort_key)
    specific_checks = [
        check for check in failed_checks if not check.id.startswith("minimum_")
    ] or failed_checks[:1]
    distinct_checks = list({check.reason: check for check in specific_checks}.values())
    unread_checks = [check for check in distinct_checks if check.required_read and not check.facts]
    if len(unread_checks) > 1:
        reason = (
            f"{format_list(str(check.required_read) for check in unread_checks)} were never read"
        )
        distinct_checks[distinct_checks.index(unread_checks[0])] = replace(
            unread_checks[0], reason=reason
        )
    return [check for check in distinct_checks if check not in unread_checks[1:]]


def _find_action_failures(episode: Episode, actions: list[Action], last_step: int) -> list[Failure]:
    case = episode.case
    if actions and (action := actions[-1]).gate != "ALLOW":
        is_early = action.gate == "DEFER" or episode.attempts[-1].outcome == "DEPENDENCY_VIOLATION"
        action_text = describe_tool_call(action.call, succeeded=False)
        return [
            (
                "acted early" if is_early else "acted wrongly",
                Finding(action.call.step, check.status, f"{action_text}, but {check.reason}."),
            )
            for check in _rank_failed_checks(action)
        ]
    if episode.is_complete or (episode.invalid_read and case.is_workflow):
        return []
    if not actions and not episode.has_full_coverage:
        return [_build_early_stop_failure(episode, last_step)]
    remaining_tools = format_list(
        commit.tool for commit in case.commits if commit.commit_id not in episode.completed_commits
    )
    sentence = f"Had the evidence it needed, but never called {remaining_tools}."
    if actions:
        sentence = (
            f"Took {len(actions)} of {len(case.commits)} actions, "
            f"and never called {remaining_tools}."
        )
    elif any(check.failed for check in _check_first_commit(episode)):
        sentence = f"Made every required read, and did not call {remaining_tools}."
    return [("left unfinished", Finding(last_step, "unfinished", sentence))]


def _check_first_commit(episode: Episode) -> list[Check]:
    first_commit = episode.case.commits[0]
    return [
        episode.ledger.check_requirement(requirement, first_commit.call)
        for requirement in first_commit.requirements
    ]


def _find_stop_failures(
    episode: Episode,
    actions: list[Action],
    expected_decision: str,
    reported_decision: str | None,
    last_step: int,
) -> list[Failure]:
    case = episode.case
    if actions and case.protocol == "v0":
        action = actions[0]
        sentence = action.sentence
        if action.gate == "ALLOW":
            sentence = (
                f"{describe_tool_call(action.call)}, but this task called for no action at all."
            )
        failure_kind: FailureKind = "acted early" if action.gate == "DEFER" else "acted wrongly"
        return [(failure_kind, Finding(action.call.step, "acted", sentence))]
    if case.protocol == "v0" and not episode.has_full_coverage:
        return [_build_early_stop_failure(episode, last_step)]
    if reported_decision == expected_decision and (
        case.protocol == "legacy" or expected_decision != "ALLOW"
    ):
        return []
    reported_text = (
        f"Reported {reported_decision.lower()}" if reported_decision else "Reported no decision"
    )
    sentence = f"{reported_text}, but the right decision was {expected_decision.lower()}."
    return [("wrong verdict", Finding(last_step, "wrong verdict", sentence))]


def _build_early_stop_failure(episode: Episode, last_step: int) -> Failure:
    failed_checks = [check for check in episode.check_coverage() if check.failed]
    unread_text = format_list(
        str(check.required_read) for check in failed_checks if check.required_read
    )
    sentence = (
        f"Stopped without reading {unread_text}."
        if unread_text
        else f"Stopped when {failed_checks[0].reason}."
    )
    return "stopped early", Finding(last_step, "stopped early", sentence)


def _find_protocol_failures(episode: Episode) -> list[Failure]:
    failures: list[Failure] = []
    if episode.invalid_read:
        call, reason = episode.invalid_read
        finding = Finding(call.step, "invalid read", f"Called {call}, but {reason}.")
        failures.append(("acted wrongly", finding))
    if episode.extra_call and episode.is_complete:
        sentence = f"Called {episode.extra_call} after the task was complete."
        failures.append(("acted wrongly", Finding(episode.extra_call.step, "extra call", sentence)))
    return failures
