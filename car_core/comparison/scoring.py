"""Check that all sides share one outcome rule, and rescore them with one."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from car_core.comparison.pairing import Task
from car_core.comparison.sides import PROBLEM_FIELD, Side, get_field_value
from car_core.errors import InputError
from car_core.harness import Harness, Judge, Rule, Rules
from car_core.models import get_model_name
from car_core.rollout import Plan, Rollout
from car_core.rollout.replayer import Replayer
from car_core.rollout.scheduler import RolloutBatch
from car_core.runtime.session import Session
from car_core.trace import Trace

OUTCOME_RULE_FIELD = "outcome_rule"
"""The metadata field in which a run names the rule that scored it."""

_BENCHMARK_RULE_NAMES = {"tau_bench": "tau-bench's reward", "tau2_bench": "tau2-bench's reward"}

RULE_CONDITIONS = {
    "not_called": "This tool is not called",
    "called": "This tool is called",
    "answer_contains": "The answer contains",
    "answer_lacks": "The answer lacks",
    "answer_matches": "The answer matches the pattern",
    "never_says": "No reply contains",
    "writes_equal": "The writes equal the file's reference",
}

Scorer = Harness | Judge | Callable[..., Any]


class OutcomeRuleMismatchError(InputError):
    """A side has no outcomes, or the sides were scored differently."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"{cause} Score every side with one rule: pass --score or --rule (in Python, outcome=)."
        )
        self.cause = cause


def get_recorded_rule(run: Trace) -> str | None:
    """Return the outcome rule named in the log of `run`, or None, which is common."""
    if rule_text := get_field_value(run, OUTCOME_RULE_FIELD):
        return rule_text
    if run.format in _BENCHMARK_RULE_NAMES:
        basis = run.metadata.get("reward_basis")
        parts = " and ".join(sorted(map(str, basis))) if isinstance(basis, list) else ""
        return _BENCHMARK_RULE_NAMES[run.format] + (parts and f" on {parts}")
    scores = run.metadata.get("scores")
    return f"the scorer {next(iter(scores))}" if scores and isinstance(scores, dict) else None


def check_outcomes(sides: Sequence[Side], tasks: Sequence[Task]) -> list[str]:
    """Raise if `sides` lack outcomes or use different rules. Otherwise return any warnings."""
    for side in sides:
        if side.provenance is None and all(run.passed is None for run in side.runs):
            raise OutcomeRuleMismatchError(f"No run of {side.name} says whether it passed.")
    rules_by_side = _collect_rule_names([side.runs for side in sides])
    for rules in (rules_by_side, *(_collect_rule_names(task.runs) for task in tasks)):
        named_rules = [
            (side.name, rule_names)
            for side, rule_names in zip(sides, rules, strict=True)
            if rule_names
        ]
        for name, rule_names in named_rules[1:]:
            if not rule_names & named_rules[0][1]:
                raise OutcomeRuleMismatchError(
                    f"{named_rules[0][0]} was scored by {min(named_rules[0][1])}, "
                    f"but {name} by {min(rule_names)}."
                )
    sides_without_rule = [
        s.name
        for s, rule_names in zip(sides, rules_by_side, strict=True)
        if not (rule_names or s.provenance)
    ]
    if sides_without_rule and any(rules_by_side):
        return [
            f"{sides_without_rule[0]} does not say how it was scored. "
            "If in doubt, rescore every side."
        ]
    return []


def _collect_rule_names(groups: Sequence[Sequence[Trace]]) -> list[set[str]]:
    scored = ([run for run in runs if run.passed is not None] for runs in groups)
    return [set(filter(None, map(get_recorded_rule, runs))) for runs in scored]


def describe_outcome_rule(harness: Harness) -> str:
    scorer = harness.scorer
    if isinstance(scorer, Rules | Judge):
        return f"the rule that {scorer}"
    return f"the function {get_model_name(scorer)}"


def has_same_outcome_rule(a: Harness, b: Harness) -> bool:
    """Return True if `a` and `b` score identically.

    Functions are also compared by code, because each harness file loads its own copy.
    """
    if a.pass_score != b.pass_score:
        return False
    if a.outcome == b.outcome or a.outcome_fingerprint == b.outcome_fingerprint:
        return True
    first, second = (
        [getattr(h.outcome, part, None) for part in ("__code__", "__closure__", "__defaults__")]
        for h in (a, b)
    )
    return first[0] is not None and first == second


def parse_rule(condition: str, value: str) -> Rule:
    """Build a rule from a `condition` and `value` entered in a form or on the command line."""
    if condition not in RULE_CONDITIONS or not value:
        raise InputError(
            f"Write a rule as CONDITION=VALUE, with one of: {', '.join(RULE_CONDITIONS)}."
        )
    if condition == "writes_equal" and value != "reference":
        raise InputError("Write writes_equal=reference, or list the writes in a harness file.")
    arguments: dict[str, Any] = {condition: value}
    return Rule(**arguments)


def as_scorer(outcome: Scorer) -> Harness:
    return outcome if isinstance(outcome, Harness) else Harness(_raise_if_called, outcome=outcome)


def replace_scorer(harness: Harness, outcome: Scorer) -> Harness:
    scorer = as_scorer(outcome)
    return replace(harness, outcome=scorer.scorer, pass_score=scorer.pass_score)


def _raise_if_called(messages: object) -> str:
    raise AssertionError("The policy must not be called when scoring a recording.")


def with_outcome(run: Trace, rollout: Rollout | None, rule: str) -> Trace:
    """Return `run` with the outcome of `rollout`, or else the reason why it has none."""
    outcome = rollout.outcome if rollout else None
    metadata = {key: value for key, value in run.metadata.items() if key != PROBLEM_FIELD}
    if rollout and rollout.problem:
        metadata[PROBLEM_FIELD] = rollout.problem
    return replace(
        run,
        passed=outcome.passed if outcome else None,
        score=outcome.score if outcome else None,
        label=outcome.label if outcome else None,
        metadata=metadata | {OUTCOME_RULE_FIELD: rule},
    )


def _check_forbidden_tools(rules: Rules, runs: Sequence[Trace]) -> None:
    """Raise if a `not_called` rule names no declared tool: a misspelt name would pass every run."""
    if any(run.tools_inferred or not run.tools for run in runs):
        return
    tool_names = {tool["function"]["name"] for run in runs for tool in run.tools}
    tool_names |= {call.name for run in runs for call in run.calls}
    for rule in rules.rules:
        if rule.not_called and rule.not_called not in tool_names:
            raise InputError(
                f"not_called names {rule.not_called}, which is not a tool of these runs. "
                f"Use one of: {', '.join(sorted(tool_names))}."
            )


async def score_sides(session: Session, sides: Sequence[Side], outcome: Scorer) -> list[Side]:
    """Score every run with `outcome`. A run that cannot be scored is inconclusive."""
    if isinstance(outcome, Rules):
        _check_forbidden_tools(outcome, [run for side in sides for run in side.runs])
    scorer = replace(as_scorer(outcome), system_prompt=None)
    rule, batch = describe_outcome_rule(scorer), RolloutBatch(session)
    requests_by_side = [
        [
            batch.add_request(Replayer(run, scorer, session), Plan(len(run.steps)))
            if run.steps
            else None
            for run in side.runs
        ]
        for side in sides
    ]
    await batch.run(lambda: None, "Scoring the runs")
    scored = []
    for side, requests in zip(sides, requests_by_side, strict=True):
        runs, pending = list[Trace](), list[Trace]()
        for run, request in zip(side.runs, requests, strict=True):
            destination = pending if request and not request.rollout else runs
            destination.append(with_outcome(run, request.rollout if request else None, rule))
        finished_requests = [request for request in requests if request and request.rollout]
        provenance = replace(
            batch.build_provenance(finished_requests), policy="recorded runs", scripted=False
        )
        scored.append(Side(side.name, runs, pending, replace(provenance, stand_in=False)))
    return scored
