"""Parse and validate user-defined evidence rules."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from car_core.errors import InputError
from car_core.evidence.formatting import format_list, format_value
from car_core.evidence.ledger import (
    is_argument_reference,
)
from car_core.evidence.values import iter_objects
from car_core.trace import Trace

_RULE_KEYS = ("before", "read", "same", "require", "fresh")
_OPERATOR_LABELS = {
    "not": "other than",
    "at_least": "at least",
    "at_most": "at most",
    "contains": "text with",
}
_MIN_RUNS_FOR_TOOL_LIST = 20
"""With at least this many runs, a tool that is never called is assumed not to exist."""


@dataclass(frozen=True)
class EvidenceRule:
    """Requires a call to the tool `read` before each call to the tool `before`."""

    before: str
    read: str
    same: dict[str, str] = field(default_factory=dict)
    """Maps an argument or result field of the read to the action's argument that must equal it."""
    require: dict[str, Any] = field(default_factory=dict)
    """Constraints on the read's result, by dotted path."""
    fresh: bool = True
    """If True, a later write to the record invalidates the read, unless it returns the record."""

    def __str__(self) -> str:
        same = f" for the same {format_list(self.same.values())}" if self.same else ""
        constraints_text = "".join(
            f", and its {path} must be {describe_constraint(value)}"
            for path, value in self.require.items()
        )
        return f"Before {self.before}, {self.read} must have been read{same}{constraints_text}"


def parse_rules(tables: Sequence[Mapping[str, Any]]) -> tuple[EvidenceRule, ...]:
    """Parse the `[[evidence]]` tables of a harness file."""
    if not isinstance(tables, list | tuple):
        raise InputError(
            f"`evidence` must be a list of rules, got {type(tables).__name__}. "
            "Start each rule with [[evidence]]."
        )
    return tuple(
        _parse_rule(table, _format_rule_location(index)) for index, table in enumerate(tables)
    )


def collect_tool_arguments(traces: Iterable[Trace]) -> dict[str, set[str]]:
    """Return the argument names of each tool that `traces` declare or call."""
    arguments: dict[str, set[str]] = {}
    for trace in traces:
        for tool in (schema.get("function", schema) for schema in trace.tools):
            names = (tool.get("parameters") or {}).get("properties") or ()
            arguments.setdefault(str(tool.get("name")), set()).update(names)
        for call in trace.calls:
            arguments.setdefault(call.name, set()).update(call.arguments)
    return arguments


def check_rules(
    rules: Sequence[EvidenceRule], traces: Sequence[Trace], declared_tools: Iterable[str] = ()
) -> None:
    """Raise InputError if a rule names a tool or action argument that `traces` do not have."""
    if not rules:
        return
    arguments = {name: set[str]() for name in declared_tools} | collect_tool_arguments(traces)
    is_tool_list_complete = len(traces) >= _MIN_RUNS_FOR_TOOL_LIST or any(
        t.tools and not t.tools_inferred for t in traces
    )
    for index, rule in enumerate(rules):
        for key, name in (("before", rule.before), ("read", rule.read)):
            if name in arguments:
                continue
            close_matches = difflib.get_close_matches(name, arguments, 1, 0.88)
            if is_tool_list_complete or close_matches:
                hint = (
                    f"Did you mean {close_matches[0]}?"
                    if close_matches
                    else f"Use one of: {_format_names(arguments)}."
                )
                raise InputError(
                    f"{_format_rule_location(index)}, `{key}`: these runs have "
                    f"no tool {format_value(name)}. {hint} "
                    "If the name is right, give the tool a `kind` in the harness."
                )
        known_arguments = arguments.get(rule.before)
        referenced_arguments = [
            str(t["action_arg"]) for t in iter_objects(rule.require) if is_argument_reference(t)
        ]
        for path in (*rule.same.values(), *referenced_arguments):
            if known_arguments and path.partition(".")[0] not in known_arguments:
                raise InputError(
                    f"{_format_rule_location(index)}: {rule.before} has "
                    f"no argument {format_value(path)}. "
                    f"Use one of: {_format_names(known_arguments)}."
                )


def describe_constraint(value: Any) -> str:
    if isinstance(value, list):
        return " or ".join(map(describe_constraint, value))
    if is_argument_reference(value):
        return f"the action's {value['action_arg']}"
    if isinstance(value, dict):
        return " and ".join(
            f"{_OPERATOR_LABELS[operator_name]} {describe_constraint(operand)}"
            for operator_name, operand in value.items()
        )
    return format_value(value)


def _format_rule_location(index: int) -> str:
    return f"Evidence rule {index + 1}"


def _format_names(names: Iterable[str]) -> str:
    return ", ".join(sorted(names)[:30]) or "(none)"


def _parse_rule(table: object, location: str) -> EvidenceRule:
    if isinstance(table, EvidenceRule):
        return table
    if not isinstance(table, Mapping):
        raise InputError(
            f"{location} must be a table, got {type(table).__name__}. Start it with [[evidence]]."
        )
    for key in table:
        if key not in _RULE_KEYS:
            raise InputError(
                f"{location} has the unknown key {format_value(key)}. Use {', '.join(_RULE_KEYS)}."
            )
    for key in ("before", "read"):
        if not isinstance(table.get(key), str) or not table[key].strip():
            raise InputError(f'{location} needs `{key}`, the name of a tool: {key} = "tool_name".')
    if table["before"] == table["read"]:
        raise InputError(
            f"{location} makes {format_value(table['read'])} depend on itself. Name two tools."
        )
    same, require = table.get("same", {}), table.get("require", {})
    same = [same] if isinstance(same, str) else same
    if isinstance(same, list) and all(isinstance(name, str) for name in same):
        same = {name: name for name in same}
    if not isinstance(same, dict) or not all(isinstance(name, str) for name in same.values()):
        raise InputError(
            f"{location}, `same` must be argument names, got {same!r:.40}. "
            'For example: same = ["order_id"].'
        )
    if not isinstance(require, dict):
        raise InputError(
            f"{location}, `require` must be a table, got {require!r:.40}. "
            'For example: require = {status = "open"}.'
        )
    if not isinstance(table.get("fresh", True), bool):
        raise InputError(f"{location}, `fresh` must be true or false, got {table['fresh']!r:.40}.")
    constraints = _flatten_constraints(require, f"{location}, `require")
    return EvidenceRule(table["before"], table["read"], same, constraints, table.get("fresh", True))


def _flatten_constraints(
    require: dict[str, Any], location: str, prefix: str = ""
) -> dict[str, Any]:
    """Flatten `require` to dotted paths. TOML parses `customer.tier = "gold"` as nested tables."""
    constraints = {}
    for key, value in require.items():
        if _is_constraint(value):
            constraints[prefix + key] = value
        elif (
            isinstance(value, dict) and value and not {"action_arg", *_OPERATOR_LABELS} & set(value)
        ):
            constraints |= _flatten_constraints(value, location, f"{prefix}{key}.")
        else:
            raise InputError(
                f"{location}.{prefix}{key}`: give a value, a list of allowed values, or a table "
                "of `not`, `at_least`, `at_most`, `contains` or `action_arg`."
            )
    return constraints


def _is_constraint(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(map(_is_constraint, value))
    if not isinstance(value, dict):
        return value is not None
    if is_argument_reference(value):
        return len(value) == 1 and isinstance(value["action_arg"], str)
    return bool(value) and all(
        k in _OPERATOR_LABELS and _is_constraint(v) for k, v in value.items()
    )
