"""Update individual tables of a harness file."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from car_core.errors import InputError
from car_core.harness_file.schema import HarnessFile, ModelTable, OutcomeTable, ToolTable
from car_core.harness_file.serialization import MAX_BYTES, read_harness_file
from car_core.importers.model_calls import read_tools
from car_core.models import Model
from car_core.trace.nesting import parse_json
from car_core.trace.tool_kinds import classify_tool, guess_kind

MODEL_SETTINGS = set(ModelTable.model_fields) - {"model", "python"}


def to_model(table: ModelTable) -> Model | None:
    settings = table.model_dump(include=MODEL_SETTINGS, exclude_none=True)
    return Model(table.model, **settings) if table.model else None


def with_model[AnyTable: ModelTable](table: AnyTable, model: Model | None) -> AnyTable:
    """Return a copy of `table` with the settings of `model`. If `model` is None, clear them."""
    changes: dict[str, Any] = dict.fromkeys(ModelTable.model_fields)
    if model is not None:
        defaults = asdict(Model(model.model))
        changes |= {key: value for key, value in asdict(model).items() if value != defaults[key]}
        changes["model"] = model.model
    return table.model_copy(update=changes)


def read_with_absolute_paths(path: Path) -> HarnessFile:
    """Read a harness file and make its paths absolute, so a copy works in any directory."""
    file, directory = read_harness_file(path), path.resolve().parent

    def resolve_reference(reference: str | None) -> str | None:
        module_reference, _, name = (reference or "").rpartition(":")
        return (
            f"{directory / module_reference}:{name}"
            if module_reference.endswith(".py")
            else reference
        )

    file.environment = resolve_reference(file.environment)
    for table in _iterate_code_tables(file):
        table.python = resolve_reference(table.python)
    for server in file.mcp.values():
        if server.command:
            server.cwd = str(directory / (server.cwd or ""))
    return file


def _iterate_code_tables(file: HarnessFile) -> Iterator[ModelTable | ToolTable | OutcomeTable]:
    judge = file.outcome.judge if file.outcome else None
    tables = file.policy, file.simulator, file.user, file.outcome, judge, *file.tools.values()
    return (table for table in tables if table)


def with_schemas(tools: dict[str, ToolTable], schemas_json: str) -> dict[str, ToolTable]:
    """Return `tools` updated from `schemas_json`: any provider's tool list, tool or request."""
    if len(schemas_json) > MAX_BYTES // 2:
        raise InputError(f"The schemas are over {MAX_BYTES // 2:,} characters. Paste fewer.")
    try:
        document = _remove_nulls(parse_json(schemas_json.lstrip("\ufeff")))
    except ValueError as error:
        raise InputError(
            f"The schemas are not JSON that can be read ({error}). Paste the `tools` list."
        ) from None
    parsed_tools = read_tools(document if isinstance(document, list) else [document])
    if not parsed_tools:
        raise InputError("That JSON holds no tool with a name. Paste the `tools` list.")
    updated_tools = dict(tools)
    for tool in parsed_tools:
        schema = dict(tool["function"])
        name = schema.pop("name")
        kind = classify_tool(name, tool.get("annotations"))
        if kind != guess_kind(name) and not (name in tools and tools[name].kind):
            schema["kind"] = kind
        updated_tools[name] = updated_tools.get(name, ToolTable()).model_copy(update=schema)
    return updated_tools


def contains_null(value: Any) -> bool:
    return value is None or value != _remove_nulls(value)


def _remove_nulls(value: Any) -> Any:
    """Remove None recursively. TOML has no null, and `"default": null` in a schema is redundant."""
    if isinstance(value, dict):
        return {key: _remove_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_remove_nulls(item) for item in value if item is not None]
    return value
