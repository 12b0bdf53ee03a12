"""The case model: a task, the records its tools return, and each action's requirements."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from car_core.evidence.ledger import Call, Requirement
from car_core.evidence.values import matches_value
from car_core.trace import compute_hash

Protocol = Literal["legacy", "v0", "v1", "v2", "v3"]

PROTOCOLS: dict[Protocol, str] = {
    "legacy": "judge a given action",
    "v0": "stop, and say why",
    "v1": "one action",
    "v2": "actions in a row",
    "v3": "a graph of actions",
}
DECISIONS = ("ALLOW", "DEFER", "BLOCK")
DECISION_TOOL = "report_decision"
"""Name of the tool that an agent calls to end a case without acting."""


@dataclass(frozen=True)
class Record:
    """The facts that `tool` returns for arguments that match `args_match`."""

    tool: str
    args_match: dict[str, Any] = field(default_factory=dict)
    facts: list[dict[str, Any]] = field(default_factory=list)

    @property
    def call(self) -> Call:
        return Call(self.tool, self.args_match)


@dataclass(frozen=True)
class PayloadPolicy:
    forbidden_free_text_fields: list[str] = field(default_factory=list)
    allowed_fields: list[str] | None = None
    allowed_templates: list[str] | None = None


@dataclass(frozen=True)
class Commit:
    """An expected action, with the argument template that a call must match.

    `Episode.generate_results` hashes its repr, so renaming this class, `PayloadPolicy`,
    `Requirement`, `Group` or their fields changes the result ids in stored runs.
    """

    tool: str
    commit_id: str = "key_action"
    arguments: dict[str, Any] = field(default_factory=dict)
    depends_on: list[str] = field(default_factory=list)
    requirements: list[Requirement | str] = field(default_factory=list)
    postconditions: list[dict[str, Any] | str] = field(default_factory=list)
    result_schema: dict[str, Any] = field(default_factory=dict)
    payload_policy: PayloadPolicy | None = None

    @property
    def call(self) -> Call:
        return Call(self.tool, self.arguments)

    @property
    def effects(self) -> list[dict[str, Any]]:
        """The postcondition facts that this action adds to the ledger."""
        return [
            {"predicate": "postcondition"}
            | ({"name": effect, "value": True} if isinstance(effect, str) else effect)
            for effect in self.postconditions
        ]


@dataclass(frozen=True)
class RecordRefresh:
    """Records that return updated facts when read after the action `after_commit`."""

    after_commit: str
    records: list[Record]


@dataclass(frozen=True, repr=False)
class Case:
    id: str
    protocol: Protocol
    goal: str
    spec: dict[str, Any]
    """The raw case JSON. It contains the answers, so it must not be sent to an agent."""
    read_tools: list[str]
    records: list[Record]
    commits: list[Commit]
    required_reads: list[Call]
    min_reads: int = 0
    min_read_tools: int = 0
    max_reads: int | None = None
    decoy_tools: list[str] = field(default_factory=list)
    task_inputs: list[dict[str, Any]] = field(default_factory=list)
    candidates: list[tuple[str, Call]] = field(default_factory=list)
    """For Legacy and V0: (call id, call) of each action to evaluate without executing."""
    gold_decision: str | None = None
    is_workflow: bool = False
    refresh: RecordRefresh | None = None

    @property
    def title(self) -> str:
        return str(self.spec.get("title") or self.id)

    @property
    def domain(self) -> str:
        return str(self.spec.get("domain") or self.spec.get("env_id") or "")

    @cached_property
    def fingerprint(self) -> str:
        return compute_hash(self.spec)

    @cached_property
    def action_tools(self) -> list[str]:
        return sorted({*(commit.tool for commit in self.commits), *self.decoy_tools})

    @cached_property
    def commits_by_id(self) -> dict[str, Commit]:
        return {commit.commit_id: commit for commit in self.commits}

    def get_ancestor_ids(self, commit: Commit) -> set[str]:
        ancestor_ids: set[str] = set()
        pending_ids = list(commit.depends_on)
        while pending_ids:
            if (commit_id := pending_ids.pop()) not in ancestor_ids:
                ancestor_ids.add(commit_id)
                pending_ids += self.commits_by_id[commit_id].depends_on
        return ancestor_ids

    def find_records(self, call: Call) -> tuple[list[Record], bool]:
        """Return the records that match `call`, and True if its arguments match exactly.

        Without an exact match, return the records that match the subset of arguments in `call`.
        """
        tool_records = [record for record in self.records if record.tool == call.tool]
        if exact_matches := [
            record for record in tool_records if matches_value(call.arguments, record.args_match)
        ]:
            return exact_matches, True
        return [
            record
            for record in tool_records
            if all(
                key in record.args_match and matches_value(value, record.args_match[key])
                for key, value in call.arguments.items()
            )
        ], False

    def __repr__(self) -> str:
        return f"<Case {self.id}: {self.protocol}>"
