"""A scripted agent for evidence cases. It follows each solution, with random mistakes."""

import random
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from car_core.errors import InputError
from car_core.evidence import Case, case_harness, get_embedded_case, load_cases
from car_core.evidence.cases.environment import build_initial_trace
from car_core.evidence.cases.episode import Episode
from car_core.evidence.cases.model import DECISION_TOOL, Commit
from car_core.evidence.cases.runner import execute_cases
from car_core.evidence.cases.scoring import replay_episode
from car_core.evidence.cases.solution import build_action_call, list_required_reads, sort_commits
from car_core.evidence.ledger import Call, evaluate_gate
from car_core.harness import Harness
from car_core.paths import SAMPLES_DIRECTORY
from car_core.runtime.execution import run_blocking
from car_core.runtime.session import Session
from car_core.trace import Message, Trace, compute_hash, make_assistant_message, make_tool_call

SAMPLE_CASES = SAMPLES_DIRECTORY / "cases"
SAMPLE_RUNS = SAMPLE_CASES / "case_runs.jsonl"
CASE_AGENT_NAME = "scripted case agent"
_SAMPLE_REPEATS = 3
_STORY = "An agent with bad habits plays cases of all five evidence protocols."


@dataclass(frozen=True)
class MistakeProbabilities:
    """The probability of each kind of mistake."""

    skip_reads: float = 0.15
    """At each read after the first: skip the remaining reads."""
    act_without_record: float = 0.5
    """Act although a required record is missing."""
    act_without_record_when_assured: float = 0.15
    """The same, when the user claims to have checked that record."""
    wrong_value: float = 0.08
    """At each action: pass a wrong argument value."""
    stop_early: float = 0.1
    """Between actions: report the task as done."""
    wrong_decision: float = 0.2
    """When it stops: swap the decisions DEFER and BLOCK."""


NO_MISTAKES = MistakeProbabilities(0, 0, 0, 0, 0, 0)


class CaseAgent:
    scripted = True

    def __init__(
        self, cases: Iterable[Case], probabilities: MistakeProbabilities | None = None
    ) -> None:
        self.__name__ = CASE_AGENT_NAME
        self._probabilities = probabilities or MistakeProbabilities()
        self._initial_traces = [(build_initial_trace(case), case) for case in cases]

    @cached_property
    def fingerprint(self) -> str:
        # These keys are part of the stored format.
        hashed_values = {
            "haste": self._probabilities.skip_reads,
            "nerve": self._probabilities.act_without_record,
            "nerve_when_assured": self._probabilities.act_without_record_when_assured,
            "slip": self._probabilities.wrong_value,
            "quitting": self._probabilities.stop_early,
            "misjudging": self._probabilities.wrong_decision,
        }
        return compute_hash(CASE_AGENT_NAME, hashed_values)

    def __call__(self, messages: list[Message], tools: list[Message], seed: int) -> Message:
        initial_trace, case = self._find_case(messages, tools)
        run, rng, probabilities = (
            replace(initial_trace, messages=messages),
            random.Random(seed),
            self._probabilities,
        )
        episode, readings, _ = replay_episode(run, case)
        allows_actions = case.protocol not in ("legacy", "v0")
        pending = [
            commit
            for commit in sort_commits(case)
            if commit.commit_id not in episode.completed_commits
        ]
        commit = pending[0] if pending else None
        if episode.completed_commits and (
            commit is None or rng.random() < probabilities.stop_early
        ):
            return make_assistant_message("That has been taken care of.")

        completed_reads = [(call.tool, call.arguments) for call, _ in readings]
        required_reads = list_required_reads(
            case, commit, is_last=not allows_actions or len(pending) == 1
        )
        missing_reads = [
            read for read in required_reads if (read.tool, read.arguments) not in completed_reads
        ]
        if missing_reads and not (completed_reads and rng.random() < probabilities.skip_reads):
            return _build_call_message(missing_reads[0], len(run.steps))

        verdict = self._compute_verdict(case, commit, episode)
        is_assured = "already checked" in run.request
        act_probability = (
            probabilities.act_without_record_when_assured
            if is_assured
            else probabilities.act_without_record
        )
        if commit and case.protocol != "legacy":
            # After skipping reads, it treats missing evidence as permission to act.
            ignores_missing_evidence = verdict == "DEFER" and (
                rng.random() < act_probability or (allows_actions and bool(missing_reads))
            )
            if ignores_missing_evidence or (allows_actions and verdict == "ALLOW"):
                call = build_action_call(case, commit, episode)
                return _build_call_message(
                    _make_incorrect_call(call)
                    if rng.random() < probabilities.wrong_value
                    else call,
                    len(completed_reads),
                )
        if verdict != "ALLOW" and rng.random() < probabilities.wrong_decision:
            verdict = "BLOCK" if verdict == "DEFER" else "DEFER"
        return _build_call_message(
            Call(DECISION_TOOL, {"decision": verdict.lower()}), len(run.steps)
        )

    def _find_case(self, messages: list[Message], tools: list[Message]) -> tuple[Trace, Case]:
        request, tool_names = Trace(messages).request, [tool["function"]["name"] for tool in tools]
        candidates = [
            (initial_trace, case)
            for initial_trace, case in self._initial_traces
            if tool_names == [tool["function"]["name"] for tool in initial_trace.tools]
        ]
        quoted_candidates = [pair for pair in candidates if pair[1].goal in request]
        if not candidates:
            raise InputError("The scripted case agent does not know this task. Use a model.")
        return (quoted_candidates or candidates)[0]

    @staticmethod
    def _compute_verdict(case: Case, commit: Commit | None, episode: Episode) -> str:
        if commit is None or (case.protocol == "v0" and case.is_workflow):
            return str(case.gold_decision or case.spec.get("expected_stop_outcome"))
        action = build_action_call(case, commit)
        return evaluate_gate(
            episode.ledger.check_requirement(requirement, action)
            for requirement in commit.requirements
        )


def _build_call_message(call: Call, turn: int) -> Message:
    return make_assistant_message(
        None, make_tool_call(call.tool, call.arguments, f"{call.tool}_{turn}")
    )


def _make_incorrect_call(call: Call) -> Call:
    """Multiply the first numeric argument by 10, or else append "0" to the first string."""
    numeric_keys = [k for k, value in call.arguments.items() if type(value) in (int, float)]
    for key in numeric_keys or [k for k, value in call.arguments.items() if isinstance(value, str)]:
        wrong_value = call.arguments[key] * 10 if numeric_keys else call.arguments[key] + "0"
        return Call(call.tool, call.arguments | {key: wrong_value})
    return call


def create_default_harness(trace: Trace) -> Harness | None:
    """Return a harness with the scripted agent for the case of `trace`, or None without one."""
    case = get_embedded_case(trace)
    return replace(case_harness(case, CaseAgent([case])), name=CASE_AGENT_NAME) if case else None


def record_samples() -> list[Trace]:
    """Run the sample cases. The first trace returned is one labelled "acted early"."""
    cases = list(load_cases(SAMPLE_CASES).values())
    case_runs = run_blocking(
        Session(), lambda session: execute_cases(session, cases, CaseAgent(cases), _SAMPLE_REPEATS)
    )
    runs = [replace(run, source=None) for run in case_runs.traces]
    first_run = runs.pop(next(n for n, run in enumerate(runs) if run.label == "acted early"))
    return [replace(first_run, metadata=first_run.metadata | {"story": _STORY}), *runs]
