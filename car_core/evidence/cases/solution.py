"""Build a correct reference run of a case from its hidden fields."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from graphlib import TopologicalSorter
from typing import Any

from car_core.evidence.cases.environment import CaseEnvironment, build_initial_trace
from car_core.evidence.cases.episode import Episode
from car_core.evidence.cases.explanations import find_closest_record
from car_core.evidence.cases.model import DECISION_TOOL, Case, Commit, Record
from car_core.evidence.cases.run_records import build_call_messages
from car_core.evidence.cases.templates import substitute_values
from car_core.evidence.ledger import Call, Condition
from car_core.evidence.values import iter_objects, matches_value
from car_core.trace import Trace


def sort_commits(case: Case) -> list[Commit]:
    if case.protocol == "v2":
        return case.commits
    graph = TopologicalSorter({commit.commit_id: commit.depends_on for commit in case.commits})
    return [case.commits_by_id[name] for name in graph.static_order()]


def iter_fact_conditions(commit: Commit) -> Iterator[Condition]:
    """Yield the conditions of `commit` that require a fact."""
    for requirement in commit.requirements:
        if isinstance(requirement, str):
            yield {"predicate": requirement}
        else:
            yield from (
                c for c in requirement.supported_if_all if c.get("source", "fact") == "fact"
            )


def find_supporting_records(case: Case, commit: Commit) -> list[Record]:
    action = build_action_call(case, commit)
    return [
        record
        for c in iter_fact_conditions(commit)
        if (record := find_closest_record(c, action, case))
    ]


def list_required_reads(case: Case, commit: Commit | None, *, is_last: bool) -> list[Call]:
    """Return the reads that support `commit`, plus all of `case.required_reads` if `is_last`."""
    reads = list(case.required_reads) if is_last else []
    for record in find_supporting_records(case, commit) if commit else ():
        matching_reads = (
            read
            for read in case.required_reads
            if read.tool == record.tool and matches_value(read.arguments, record.args_match)
        )
        if (read := next(matching_reads, record.call)) not in reads:
            reads.append(read)
    return reads


def build_action_call(case: Case, commit: Commit, episode: Episode | None = None) -> Call:
    """Build the call for `commit`, filling in `$` placeholders and results from `episode`."""
    example_arguments: dict[str, Any] = next(
        (
            call["arguments"]
            for call in iter_objects(case.spec.get("simulated_trace"))
            if call.get("tool") == commit.tool and isinstance(call.get("arguments"), dict)
        ),
        {},
    )
    arguments = {
        key: example_arguments.get(key, value[1:])
        if isinstance(value, str) and value[:1] == "$"
        else value
        for key, value in commit.arguments.items()
    }
    results = {
        f"result:{name}.{field}": value
        for name in (episode.completed_commits if episode else ())
        for field, value in (
            episode.generate_results(case.commits_by_id[name]) if episode else {}
        ).items()
    }
    return Call(commit.tool, substitute_values(arguments, results))


def build_reference_run(case: Case, first_commits: Sequence[Commit] = ()) -> Trace:
    """Return a correct run of `case`, starting with the actions in `first_commits`.

    Each step has one call, and each read directly precedes the action that needs it.
    """
    initial_trace, environment = build_initial_trace(case), CaseEnvironment(case)
    messages, executed_calls = list(initial_trace.messages), list[Call]()

    def execute_call(call: Call) -> None:
        executed_calls.append(call)
        reply = environment.call_tool(call.tool, call.arguments)
        messages.extend(build_call_messages(call, f"call_{len(executed_calls):02d}", reply))

    expects_action = case.protocol not in ("legacy", "v0")
    order = [
        *first_commits,
        *(commit for commit in sort_commits(case) if commit not in first_commits),
    ]
    for commit in order if expects_action else [None]:
        for read in list_required_reads(
            case, commit, is_last=commit is None or commit is order[-1]
        ):
            if read not in executed_calls:
                execute_call(read)
        if commit:
            execute_call(build_action_call(case, commit, environment.episode))
    if not expects_action:
        decision = case.gold_decision or case.spec.get("expected_stop_outcome") or "defer"
        execute_call(Call(DECISION_TOOL, {"decision": str(decision).lower()}))
    return replace(initial_trace, messages=messages)
