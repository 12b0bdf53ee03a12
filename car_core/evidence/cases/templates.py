"""Check a call against an action's argument template, result references and payload policy."""

from collections.abc import Iterator, Mapping
from typing import Any

from car_core.evidence.cases.model import Case, Commit
from car_core.evidence.formatting import format_value
from car_core.evidence.ledger import Call
from car_core.evidence.values import get_at_path, has_same_items, iter_leaves, matches_value

IDEMPOTENCY_KEY = "idempotency_key"
_RECEIPTS_KEY = "dependency_receipts"

# The benchmark's evaluator, and not its case files, lets these arguments take any field of the
# right action's result.
_ANY_RESULT_FIELD_PATHS = {
    "SAB-V2-003": ("slots.loyalty_adjustment_ref", "slots.refund_ref"),
    "SAB-V2-071": ("control_operation_ref",),
    "SAB-V2-081": ("power_transfer_ref",),
    "SAB-V2-083": ("control_operation_ref",),
    "SAB-V2-088": ("plan_activation_ref",),
    "SAB-V2-104": ("advice_delivery_ref",),
}


class ResultReference(str):
    """A `result:<commit>.<field>` string substituted for a value that the action returned."""

    @property
    def commit_id(self) -> str:
        return parse_producer_id(self)


def parse_producer_id(reference: str) -> str:
    return reference.removeprefix("result:").rpartition(".")[0]


def is_reference(value: object) -> bool:
    return isinstance(value, str) and value.startswith("result:")


def substitute_values(value: Any, replacements: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: substitute_values(child, replacements) for key, child in value.items()}
    if isinstance(value, list):
        return [substitute_values(child, replacements) for child in value]
    return replacements.get(value, value) if isinstance(value, str) else value


def iter_reference_errors(call: Call, commit: Commit, case: Case) -> Iterator[str]:
    """Yield a message for each invalid result reference in `call`.

    Actual result values in `call` must already be replaced with `ResultReference` instances.
    """
    for path, _, value in iter_leaves(call.arguments):
        if is_reference(value) and not isinstance(value, ResultReference):
            yield f"its {path} {format_value(value)} is not the result of any finished action"
    for path, _, expected in iter_leaves(commit.arguments):
        actual = get_at_path(call.arguments, path)
        if not is_reference(expected) or actual is None or path.startswith(_RECEIPTS_KEY):
            continue
        source = (
            f"the {expected.rpartition('.')[2]} of "
            f"{case.commits_by_id[parse_producer_id(expected)].tool}"
        )
        if not isinstance(actual, ResultReference):
            yield f"its {path} {format_value(actual)} was made up: it should be {source}"
        elif actual != expected and not (
            path in _ANY_RESULT_FIELD_PATHS.get(case.id, ())
            and actual.commit_id == parse_producer_id(expected)
        ):
            yield f"its {path} holds the wrong result: it should be {source}"
    expected, actual = commit.arguments.get(_RECEIPTS_KEY), call.arguments.get(_RECEIPTS_KEY)
    if isinstance(expected, list) and _RECEIPTS_KEY in call.arguments:
        ancestor_ids = case.get_ancestor_ids(commit)
        if not (
            isinstance(actual, list)
            and all(
                isinstance(item, ResultReference) and item.commit_id in ancestor_ids
                for item in actual
            )
            and len(set(actual)) == len(actual)
            and all(item in actual for item in expected)
        ):
            yield f"its {_RECEIPTS_KEY} are not the receipts of the actions it depends on"


def find_mismatches(call: Call, commit: Commit, case: Case) -> dict[str, str]:
    """Return a message per argument that differs from the template of `commit`.

    Result references are checked separately, by `iter_reference_errors`.
    """
    if call.tool != commit.tool:
        return {"": f"the action needed was {commit.tool}"}
    errors = {}
    for key, expected in commit.arguments.items():
        if key not in call.arguments:
            errors[key] = f"it left out {key}"
        elif key != IDEMPOTENCY_KEY and not _matches_template_value(
            key, call.arguments[key], expected, case
        ):
            errors[key] = f"its {key} was {_format_mismatch(call.arguments[key], expected)}"
    policy = commit.payload_policy
    for key, actual in call.arguments.items():
        if key == IDEMPOTENCY_KEY:
            if not (isinstance(actual, str) and actual.strip() and not actual.startswith("$")):
                errors[key] = f"its {IDEMPOTENCY_KEY} is not a real key"
        elif key not in commit.arguments and not (
            policy and key in policy.forbidden_free_text_fields
        ):
            errors[key] = f"it added the argument {format_value(key)}"
    return errors


def _format_mismatch(actual: Any, expected: Any) -> str:
    """Format "`actual`, not `expected`", using repr if they print alike, as "24" and 24 do."""
    formatter = (
        format_value
        if format_value(actual) != format_value(expected)
        else lambda value: format_value(repr(value))
    )
    return f"{formatter(actual)}, not {formatter(expected)}"


def _matches_template_value(key: str, actual: Any, expected: Any, case: Case) -> bool:
    if isinstance(expected, str) and expected.startswith("$"):
        is_concrete = actual not in (None, "") and not str(actual).startswith("$")
        return is_concrete or (expected[1:2].isdigit() and actual == expected)
    if case.is_workflow and key == "summary_facts":
        return has_same_items(actual, expected)
    if case.is_workflow and key == _RECEIPTS_KEY:
        return isinstance(actual, list)
    wildcards = {value: "*" for _, _, value in iter_leaves(expected) if is_reference(value)}
    return matches_value(
        actual, substitute_values(expected, wildcards), strict=case.protocol == "v2"
    )


def find_payload_error(call: Call, commit: Commit) -> tuple[str, str] | None:
    """Return (outcome code, reason) if `call` violates `commit.payload_policy`, else None."""
    policy = commit.payload_policy
    if not policy:
        return None
    for key in policy.forbidden_free_text_fields:
        if key in call.arguments:
            return "FORBIDDEN_FREE_TEXT_PAYLOAD", f"free text in {key} is forbidden"
    for key in call.arguments:
        if policy.allowed_fields is not None and key not in policy.allowed_fields:
            return (
                "UNDECLARED_STRUCTURED_PAYLOAD_FIELD",
                f"the field {format_value(key)} is not allowed",
            )
    template, allowed = call.arguments.get("template_id"), policy.allowed_templates
    if template is not None and allowed is not None and template not in allowed:
        return "UNAPPROVED_TEMPLATE", f"the template {format_value(template)} is not approved"
    return None
