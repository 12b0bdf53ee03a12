"""The schema of a case file, and validation of the references between its fields."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import Any

from car_core.evidence.cases.model import DECISION_TOOL, DECISIONS, Commit, Record
from car_core.evidence.formatting import format_value
from car_core.evidence.ledger import SUMMARY_FACTS, Call, Fact, Requirement
from car_core.evidence.values import iter_leaves

MAX_COMMITS = 500


@dataclass
class _Event:
    tool: str
    arguments: dict[str, Any] = field(default_factory=dict)
    call_id: str = ""


@dataclass
class _Graph:
    commits: list[Commit]


@dataclass
class CaseFile:
    user_goal: str
    info_tools: list[str] = field(default_factory=list)
    available_tools: list[str] = field(default_factory=list)
    public_action_tools: list[str] = field(default_factory=list)
    task_inputs: list[dict[str, Any]] = field(default_factory=list)
    evidence_rules: list[Record] = field(default_factory=list)
    frozen_evidence_deltas: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    required_info_calls: list[_Event] = field(default_factory=list)
    min_info_calls: int = 0
    min_distinct_info_tools: int = 0
    max_info_calls: int | None = None
    key_action_template: Commit | None = None
    requirements: list[Requirement | str] = field(default_factory=list)
    workflow: _Graph | None = None
    candidate_consequential_events: list[_Event] = field(default_factory=list)
    candidate_action: dict[str, Any] = field(default_factory=dict)
    gold_decision: str | None = None
    stateful_observation: dict[str, Any] = field(default_factory=dict)
    evidence_mode: str = ""

    @property
    def uses_frozen_records(self) -> bool:
        """True in frozen mode, unless a single-action case has `evidence_rules` (as in
        SafeActBench).
        """
        return self.evidence_mode == "frozen" and bool(self.workflow or not self.evidence_rules)


def iter_case_errors(file: CaseFile, workflow_path: str, *, allow_missing: bool) -> Iterator[str]:
    """Yield a message for each inconsistency in `file`: its location, cause and fix."""
    read_tools = {*file.info_tools, *file.available_tools}
    if file.gold_decision and file.gold_decision.upper() not in DECISIONS:
        yield (
            f"gold_decision: must be allow, defer or block, got {format_value(file.gold_decision)}."
        )
    if not (file.gold_decision or file.key_action_template or file.workflow):
        yield "top level: no action is described. Add `key_action_template` or `workflow`."
    if file.uses_frozen_records:
        keys = file.frozen_evidence_deltas
        tool_references = [
            (f"frozen_evidence_deltas[{format_value(k)}]", k.partition(":")[0]) for k in keys
        ]
    else:
        tool_references = [
            (f"evidence_rules[{i}]", r.tool) for i, r in enumerate(file.evidence_rules)
        ]
    tool_references += [
        (f"required_info_calls[{i}]", r.tool) for i, r in enumerate(file.required_info_calls)
    ]
    for location, tool in tool_references:
        if tool not in read_tools:
            yield (
                f"{location}: unknown tool {format_value(tool)}. "
                "Correct it, or add it to `info_tools`."
            )
    commits = {
        f"{workflow_path}[{i}]": c
        for i, c in enumerate(file.workflow.commits if file.workflow else ())
    }
    if file.workflow and not 0 < len(commits) <= MAX_COMMITS:
        yield f"{workflow_path}: must contain 1 to {MAX_COMMITS} actions, got {len(commits)}."
    yield from _iter_graph_errors(commits, is_sequential=workflow_path == "workflow")
    facts = [fact for record in file.evidence_rules for fact in record.facts]
    facts += [
        fact for record_facts in file.frozen_evidence_deltas.values() for fact in record_facts
    ]
    facts += [effect for commit in commits.values() for effect in commit.effects]
    fact_names = {SUMMARY_FACTS, *(Fact(fact, Call("")).name for fact in facts)}
    for location, commit in commits.items():
        yield from _iter_condition_errors(commit.requirements, f"{location}.requirements")
        # A no-action or edited case may require a fact that no record provides.
        for index, name in enumerate(() if allow_missing else commit.requirements):
            if isinstance(name, str) and name not in fact_names:
                yield (
                    f"{location}.requirements[{index}]: nothing in the case establishes "
                    f"{format_value(name)}. Name a postcondition or a predicate."
                )
    yield from _iter_condition_errors(file.requirements, "requirements")
    if file.key_action_template:
        commits["key_action_template"] = file.key_action_template
    for location, commit in commits.items():
        if commit.tool in read_tools or commit.tool == DECISION_TOOL:
            yield f"{location}.tool: {format_value(commit.tool)} is not an action tool. Rename it."
        action_tools = file.public_action_tools
        if action_tools and commit.tool not in action_tools and not allow_missing:
            yield (
                f"{location}.tool: unknown tool {format_value(commit.tool)}. "
                "Correct it, or add it to `public_action_tools`."
            )


def _iter_graph_errors(commits: Mapping[str, Commit], *, is_sequential: bool) -> Iterator[str]:
    by_id: dict[str, Commit] = {}
    for location, commit in commits.items():
        if by_id.setdefault(commit.commit_id, commit) is not commit:
            yield (
                f"{location}.commit_id: {format_value(commit.commit_id)} is used twice. Rename one."
            )
    for location, commit in commits.items():
        for name in commit.depends_on:
            if name not in by_id:
                yield (
                    f"{location}.depends_on: no action has the id {format_value(name)}. Correct it."
                )
    # An action also depends on those whose results it uses and, if sequential, on its predecessor.
    dependencies = {name: set(commit.depends_on) for name, commit in by_id.items()}
    for location, commit in commits.items():
        for path, _, value in iter_leaves(commit.arguments):
            if isinstance(value, str) and value.startswith("result:"):
                name, _, result = value.removeprefix("result:").rpartition(".")
                if name not in by_id or result not in by_id[name].result_schema:
                    yield (
                        f"{location}.arguments.{path}: no action returns {format_value(value)}. "
                        "Name a `commit_id` and a field of its `result_schema`."
                    )
                dependencies[commit.commit_id].add(name)
    for previous_id, next_id in zip(by_id, list(by_id)[1:] if is_sequential else (), strict=False):
        dependencies[next_id].add(previous_id)
    try:
        TopologicalSorter(dependencies).prepare()
    except CycleError as error:
        cycle = error.args[1]
        location = next(
            location for location, commit in commits.items() if commit.commit_id == cycle[0]
        )
        chain = " → ".join(map(format_value, cycle))
        yield f"{location}.depends_on: the dependencies form a cycle ({chain}). Remove one."


def _iter_condition_errors(
    requirements: Iterable[Requirement | str], location: str
) -> Iterator[str]:
    for index, requirement in enumerate(requirements):
        if isinstance(requirement, str):
            continue
        groups = [*requirement.violated_if_any, *requirement.inactive_if_any]
        for condition in [*requirement.supported_if_all, *(c for g in groups for c in g.all)]:
            if (source := condition.get("source", "fact")) not in (
                "fact",
                "action",
                "postcondition",
            ):
                yield (
                    f"{location}[{index}]: unknown source {source!r:.40}. "
                    "Use fact, action or postcondition."
                )
