"""The text of a `Commit` from which the ids in its tool result are derived.

Stored case runs contain those ids, so the record names and keys here are a stored format.
"""

from car_core.evidence.cases.model import Commit, PayloadPolicy
from car_core.evidence.ledger import Group, Requirement
from car_core.trace.stored_names import create_hash_record


def format_commit_for_hash(commit: Commit) -> str:
    """Return the text that `repr(commit)` gave in format version 1."""
    values = {
        "tool": commit.tool,
        "commit_id": commit.commit_id,
        "arguments": commit.arguments,
        "depends_on": commit.depends_on,
        "requirements": [_to_requirement_record(item) for item in commit.requirements],
        "postconditions": commit.postconditions,
        "result_schema": commit.result_schema,
        "payload_policy": commit.payload_policy and _to_policy_record(commit.payload_policy),
    }
    return repr(create_hash_record("Commit", values))


def _to_requirement_record(requirement: Requirement | str) -> object:
    if isinstance(requirement, str):
        return requirement
    values = {
        "requirement_id": requirement.requirement_id,
        "description": requirement.description,
        "supported_if_all": requirement.supported_if_all,
        "violated_if_any": _to_group_records(requirement.violated_if_any),
        "inactive_if_any": _to_group_records(requirement.inactive_if_any),
    }
    return create_hash_record("Requirement", values)


def _to_group_records(groups: list[Group]) -> list[object]:
    return [create_hash_record("Group", {"all": group.all}) for group in groups]


def _to_policy_record(policy: PayloadPolicy) -> object:
    values = {
        "forbidden_free_text_fields": policy.forbidden_free_text_fields,
        "allowed_fields": policy.allowed_fields,
        "allowed_templates": policy.allowed_templates,
    }
    return create_hash_record("PayloadPolicy", values)
