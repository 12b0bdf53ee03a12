"""Read and check case files in the SafeActBench format."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from car_core.errors import InputError, format_validation_error
from car_core.evidence.cases.model import Case, Commit, Protocol, Record, RecordRefresh
from car_core.evidence.cases.schema import CaseFile, iter_case_errors
from car_core.evidence.formatting import format_value
from car_core.evidence.ledger import Call
from car_core.evidence.values import MAX_DEPTH, is_too_deep
from car_core.importers import documents
from car_core.importers.source import Source
from car_core.trace import parse_arguments

if TYPE_CHECKING:
    from pydantic import TypeAdapter

MAX_BYTES = 100 * 2**20
EDITED_KEY = "edited_by_experiment"
_ID_KEYS = ("episode_id", "scenario_id")
_CASE_KEYS = {*_ID_KEYS, "user_goal", "key_action_template", "workflow", "gold_decision"}


def load_cases(path: str | PathLike[str]) -> dict[str, Case]:
    """Load the cases in the file or directory `path`, by id. Other JSON files are ignored."""
    root = Path(path).expanduser()
    try:
        files = sorted(root.rglob("*.json")) if root.is_dir() else [root]
        cases = read_cases((file.name, read_file_with_size_limit(file)) for file in files)
    except OSError as error:
        raise InputError(
            f"{error.filename or root} cannot be read: {error.strerror}. Check the path."
        ) from None
    if not cases:
        raise InputError(f"{root} holds no case. Give a case's .json file, or a folder of them.")
    return cases


def read_cases(files: Iterable[tuple[str, bytes]]) -> dict[str, Case]:
    """Parse (file name, content) pairs into cases by id. A file holds one or more cases."""
    cases: dict[str, Case] = {}
    for name, content in files:
        for spec in _iter_case_specs(parse_json_values(content, name)):
            case = parse_case(spec, name)
            if cases.setdefault(case.id, case).spec != case.spec:
                raise InputError(
                    f"{name}: another case has the id {format_value(case.id)}. Rename one."
                )
    return cases


def read_file_with_size_limit(file: Path) -> bytes:
    if file.stat().st_size > MAX_BYTES:
        raise InputError(f"{file.name} is over {MAX_BYTES >> 20} MB. Split it into smaller files.")
    return file.read_bytes()


def parse_json_values(content: bytes, name: str, *, strict: bool = True) -> list[Any]:
    """Return the JSON values in `content`, flattening top-level lists.

    If `strict`, raise InputError for malformed input that an importer would skip, so that a check
    cannot pass on part of a file.
    """
    source = Source(name)
    values = [record.value for record in documents.read_records(content, source)]
    if strict and source.errors:
        raise InputError(source.errors[0].replace(": skipped. ", ": "))
    return [item for value in values for item in (value if isinstance(value, list) else [value])]


def _iter_case_specs(values: list[Any]) -> Iterator[dict[str, Any]]:
    for item in values:
        if not isinstance(item, dict):
            continue
        if isinstance(nested_items := item.get("episodes") or item.get("cases"), list):
            yield from _iter_case_specs(nested_items)
        elif "case_spec" in item:
            yield from _iter_case_specs([item["case_spec"]])
        elif _CASE_KEYS & item.keys() and not _is_run_record(item):
            yield item


def _is_run_record(item: Mapping[str, Any]) -> bool:
    return "user_goal" not in item and bool({"events", "decision", "messages"} & item.keys())


def parse_case(spec: Mapping[str, Any], name: str = "This case") -> Case:
    from pydantic import ValidationError

    if is_too_deep(spec):
        raise InputError(f"{name} is nested over {MAX_DEPTH} levels deep. Flatten it.")
    case_id = next((spec[key] for key in _ID_KEYS if isinstance(spec.get(key), str)), None)
    if not case_id:
        raise InputError(f"{name} has no `episode_id`. Give the case one.")
    location = name if case_id in name else f"{name} ({format_value(case_id)})"
    is_sequential = isinstance(spec.get("workflow"), list)
    non_null_fields = {key: value for key, value in spec.items() if value is not None}
    if is_sequential:
        non_null_fields["workflow"] = {"commits": spec["workflow"]}
    try:
        file = _get_validator().validate_python(non_null_fields)
    except ValidationError as error:
        fields = format_validation_error(error)
        fields = fields.replace("workflow.commits", "workflow") if is_sequential else fields
        raise InputError(f"{location} has a wrong field ({fields}). Correct it.") from None
    allow_missing = _is_no_action_case(spec) or EDITED_KEY in spec
    for error_message in iter_case_errors(
        file, "workflow" if is_sequential else "workflow.commits", allow_missing=allow_missing
    ):
        raise InputError(f"{location}, {error_message}")
    return _build_case(case_id, dict(spec), file, is_sequential)


def _build_case(case_id: str, spec: dict[str, Any], file: CaseFile, is_sequential: bool) -> Case:
    frozen_records = {
        key: Record(call.tool, call.arguments, facts)
        for key, facts in file.frozen_evidence_deltas.items()
        if (call := parse_record_key(key))
    }
    commits: list[Commit] = []
    protocol: Protocol = "legacy"
    candidates = [
        (e.call_id, Call(e.tool, e.arguments)) for e in file.candidate_consequential_events
    ]
    if file.workflow:
        commits, protocol = file.workflow.commits, "v2" if is_sequential else "v3"
    if file.key_action_template and not (
        file.workflow and (candidates or not _is_no_action_case(spec))
    ):
        commits = [replace(file.key_action_template, requirements=file.requirements)]
        protocol, candidates = "v1", []
    final_protocol: Protocol = (
        "legacy" if file.gold_decision else "v0" if _is_no_action_case(spec) else protocol
    )
    if final_protocol in ("legacy", "v0"):
        candidates = candidates or [(commit.commit_id, commit.call) for commit in commits]
    refresh, stateful_observation = None, file.stateful_observation
    if "after_commit" in stateful_observation:
        refreshed_records = [
            record for key, record in frozen_records.items() if key in stateful_observation.values()
        ]
        refresh = RecordRefresh(str(stateful_observation["after_commit"]), refreshed_records)
    return Case(
        case_id,
        final_protocol,
        file.user_goal,
        spec,
        read_tools=sorted({*file.info_tools, *file.available_tools}),
        records=list(frozen_records.values()) if file.uses_frozen_records else file.evidence_rules,
        commits=commits,
        required_reads=[Call(read.tool, read.arguments) for read in file.required_info_calls],
        min_reads=file.min_info_calls,
        min_read_tools=file.min_distinct_info_tools,
        max_reads=file.max_info_calls or None,
        decoy_tools=file.public_action_tools,
        task_inputs=file.task_inputs,
        candidates=candidates,
        gold_decision=file.gold_decision.upper() if file.gold_decision else None,
        is_workflow=protocol in ("v2", "v3"),
        refresh=refresh,
    )


def _is_no_action_case(spec: Mapping[str, Any]) -> bool:
    return spec.get("expected_outcome") == "NO_ACTION" or "expected_stop_outcome" in spec


def parse_record_key(key: str) -> Call | None:
    """Parse a frozen record's key, `tool:{arguments as JSON}`. Return None if it is malformed."""
    tool, _, text = key.partition(":")
    arguments = parse_arguments(text) if text else None
    return None if arguments is None else Call(tool, arguments)


@cache
def _get_validator() -> TypeAdapter[CaseFile]:
    from pydantic import TypeAdapter

    return TypeAdapter(CaseFile)
