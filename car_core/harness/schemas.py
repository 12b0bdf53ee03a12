"""Build the tool schemas sent to the policy: the recorded ones, with the harness's overrides."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Iterable
from copy import deepcopy
from types import SimpleNamespace
from typing import Any, get_origin, get_type_hints
from weakref import WeakKeyDictionary

from car_core.harness.mcp import McpTool
from car_core.harness.model import Harness
from car_core.trace import Trace
from car_core.trace.inferred_schemas import infer_schemas

_parameter_schemas: WeakKeyDictionary[Callable[..., Any], dict[str, Any]] = WeakKeyDictionary()
"""Every job needs these, and pydantic takes milliseconds to build one."""


def build_tool_schemas(trace: Trace, harness: Harness) -> list[dict[str, Any]]:
    functions = {t["function"]["name"]: t["function"] for t in trace.tools if "function" in t}
    declared_names = set() if trace.tools_inferred else set(functions)
    if not trace.tools:
        functions = {t["function"]["name"]: t["function"] for t in infer_schemas([trace])}
    for name, tool in harness.tool_settings.items():
        if tool.hidden:
            functions.pop(name, None)
            continue
        schema = dict(functions.get(name, {}))
        if tool.function is not None and name not in declared_names:
            schema |= _infer_schema(tool.function)
        if tool.description is not None:
            schema["description"] = tool.description
        if tool.parameters is not None:
            schema["parameters"] = tool.parameters
            schema.pop("strict", None)  # a strict schema has constraints that this may not meet
        if schema or tool.result is not None:
            functions[name] = {"parameters": {"type": "object", "properties": {}}} | schema
            functions[name]["name"] = name
    native_fields = {
        tool["function"]["name"]: {"native": tool["native"]}
        for tool in trace.tools
        if "native" in tool and tool["function"] == functions.get(tool["function"]["name"])
    }
    return [
        {"type": "function", "function": function} | native_fields.get(name, {})
        for name, function in functions.items()
    ]


def _infer_schema(function: Callable[..., Any]) -> dict[str, Any]:
    if isinstance(function, McpTool):
        return function.schema
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return {}
    # FORWARDREF tolerates annotations that are imported only under TYPE_CHECKING.
    signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    parameters = signature.parameters.values()
    schema: dict[str, Any] = {"description": text} if (text := inspect.getdoc(function)) else {}
    if not any(p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL) for p in parameters):
        if function not in _parameter_schemas:
            namespace = inspect.unwrap(function).__globals__
            _parameter_schemas[function] = _build_parameters_schema(parameters, namespace)
        schema["parameters"] = deepcopy(_parameter_schemas[function])
    return schema


def _build_parameters_schema(
    parameters: Iterable[inspect.Parameter], namespace: dict[str, Any]
) -> dict[str, Any]:
    from pydantic import Field, create_model

    # Fields have aliases, because a parameter may have a name that pydantic reserves.
    fields: dict[str, Any] = {
        f"field_{index}": (
            _resolve_annotation(parameter.annotation, namespace),
            Field(alias=parameter.name)
            if parameter.default is parameter.empty
            else Field(alias=parameter.name, default_factory=lambda: None),
        )
        for index, parameter in enumerate(parameters)
    }
    schema: dict[str, Any] = create_model("Parameters", **fields).model_json_schema()
    for titled_schema in (schema, *schema["properties"].values()):
        titled_schema.pop("title", None)  # generated titles only repeat the names
    return {"type": "object", "properties": {}, "required": []} | schema


def _resolve_annotation(annotation: Any, namespace: dict[str, Any]) -> Any:
    """Evaluate `annotation`. If it has no JSON schema, return its container type or `Any`."""
    from pydantic import PydanticUserError, TypeAdapter

    try:
        holder = SimpleNamespace(__annotations__={"value": annotation})
        resolved_type = get_type_hints(holder, namespace, include_extras=True)["value"]
        TypeAdapter(resolved_type).json_schema()
    except NameError, AttributeError, SyntaxError, TypeError, PydanticUserError:
        return get_origin(annotation) if get_origin(annotation) in (list, dict) else Any
    return resolved_type
