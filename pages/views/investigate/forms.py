"""A form for each of the five interventions.

Each returns None until its input changes something.
"""

from collections.abc import Callable
from typing import Any

import streamlit as st

from car_core.errors import InputError
from car_core.jobs.preview import ReplayPreview
from car_core.models import Model
from car_core.rollout import (
    Intervention,
    do_action,
    do_context,
    do_observation,
    do_policy,
    do_resample,
)
from car_core.trace import Step, as_text, format_message, truncate_text
from car_core.trace.nesting import parse_json
from pages.shared.model_form import render_model_form
from pages.shared.text import escape_markdown, render_caption

InterventionForm = Callable[[ReplayPreview, Step, str], Intervention | None]

_TEXT_REPLY = "Reply in words"
_TEXT_HEIGHT = 76
_MAX_RECENT_MESSAGES = 200


def _render_resample_form(_: ReplayPreview, step: Step, key: str) -> Intervention:
    render_caption("The agent decides this step again, and all after it, from the same context.")
    return do_resample(step.index)


def _render_action_form(preview: ReplayPreview, step: Step, key: str) -> Intervention | None:
    schemas = preview.tool_schemas
    options = [_TEXT_REPLY, *schemas]
    recorded_tool = step.calls[0].name if step.calls else _TEXT_REPLY
    with st.container(horizontal=True, vertical_alignment="top"):
        index = options.index(recorded_tool) if recorded_tool in options else 0
        tool = st.selectbox("Action", options, index, key=f"{key}-tool", width=190)
        if tool == _TEXT_REPLY:
            text = st.text_area("Reply", step.text, key=f"{key}-text", height=_TEXT_HEIGHT + 20)
            return do_action(step.index, text) if text and text.strip() else None
        parameters = schemas[tool].get("parameters") or {}
        recorded_arguments = _collect_recorded_arguments(preview, step, tool)
        required = parameters.get("required") or ()
        value_getters = {
            name: _render_argument_field(
                name, schema, recorded_arguments.get(name), name in required, f"{key}-{tool}-{name}"
            )
            for name, schema in (parameters.get("properties") or {}).items()
        }
    arguments = {
        name: value
        for name, get_value in value_getters.items()
        if (value := get_value()) is not None
    }
    if missing_names := [
        name for name in required if name in value_getters and name not in arguments
    ]:
        render_caption(f"Fill in {', '.join(missing_names)}.")
        return None
    return do_action(step.index, tool=tool, arguments=arguments)


def _collect_recorded_arguments(preview: ReplayPreview, step: Step, tool: str) -> dict[str, Any]:
    """Return recorded argument values by name.

    The call to `tool` nearest to `step` takes precedence.
    """
    calls = [(s.index, call) for s in preview.trace.steps for call in s.calls]
    calls.sort(key=lambda pair: (pair[1].name == tool, -abs(pair[0] - step.index)))
    return {name: value for _, call in calls[-50:] for name, value in call.arguments.items()}


def _render_argument_field(
    name: str, schema: Any, recorded_value: Any, required: bool, key: str
) -> Callable[[], Any]:
    """Render the field and return a function that parses its value.

    Parsing is deferred so that an invalid value does not prevent later fields from rendering.
    """
    schema = schema if isinstance(schema, dict) else {}
    label, json_type = escape_markdown(name), schema.get("type")
    if isinstance(
        options := schema.get("enum") or (json_type == "boolean" and [True, False]), list
    ):
        index = (
            options.index(recorded_value) if recorded_value in options else 0 if required else None
        )
        selected_value = st.selectbox(
            label, options, index, format_func=as_text, key=key, width=170
        )
        return lambda: selected_value
    initial_text = "" if recorded_value is None else as_text(recorded_value)
    if json_type in ("array", "object") or len(initial_text) > 60:
        text = st.text_area(label, initial_text, key=key, height=_TEXT_HEIGHT + 20) or ""
    else:
        text = st.text_input(label, initial_text, key=key, width=170) or ""
    return lambda: _parse_argument(name, text, json_type) if text.strip() else None


def _parse_argument(name: str, text: str, json_type: object) -> Any:
    python_types: dict[str, Any] = {
        "integer": int,
        "number": int | float,
        "array": list,
        "object": dict,
    }
    if json_type == "string":
        return text
    try:
        value = parse_json(text)
    except ValueError:
        value = text
    if not isinstance(value, python_types.get(str(json_type), object)):
        example = {"integer": "3", "number": "2.5", "array": '["a", "b"]'}.get(
            str(json_type), '{"a": 1}'
        )
        raise InputError(f"{name} must be of type {json_type}. Write it like {example}.")
    return value


def _render_observation_form(_: ReplayPreview, step: Step, key: str) -> Intervention | None:
    call_index = None
    if len(step.calls) > 1:
        names = [
            f"{i}: {c.name} {truncate_text(c.raw_arguments, 50)}" for i, c in enumerate(step.calls)
        ]
        call_index = names.index(st.selectbox("Call", names, key=f"{key}-call"))
    if step.calls:
        label, recorded_text = "The tool's result", step.calls[call_index or 0].result or ""
    else:
        label, recorded_text = (
            "The user's reply",
            step.replies[0]["content"] if step.replies else "",
        )
    text = (
        st.text_area(label, recorded_text, key=f"{key}-{call_index}", height=_TEXT_HEIGHT + 20)
        or ""
    )
    return None if text == recorded_text else do_observation(step.index, text, call=call_index)


def _render_context_form(preview: ReplayPreview, step: Step, key: str) -> Intervention | None:
    trace = preview.trace
    has_system = trace.system_prompt is not None
    positions = [-1, *range(max(has_system, step.start - _MAX_RECENT_MESSAGES), step.start)]
    position = st.selectbox(
        "Message",
        positions,
        format_func=lambda index: (
            "The system prompt"
            if index < 0
            else f"{index}. {truncate_text(format_message(trace.messages[index]), 80)}"
        ),
        key=f"{key}-message",
        label_visibility="collapsed",
    )
    recorded_text = (
        trace.system_prompt if position < 0 else trace.messages[position].get("content")
    ) or ""
    text = st.text_area(
        "New text",
        recorded_text,
        key=f"{key}-{position}",
        height=_TEXT_HEIGHT,
        label_visibility="collapsed",
    )
    if text is None or text == recorded_text:
        return None
    if position < 0:
        return do_context(step.index, system=text)
    return do_context(step.index, messages={position: text})


def _render_policy_form(preview: ReplayPreview, step: Step, key: str) -> Intervention | None:
    current_policy = preview.policy
    model = render_model_form(key, current_policy if isinstance(current_policy, Model) else None)
    return None if model in (None, current_policy) else do_policy(step.index, model)


FORMS: dict[str, tuple[str, InterventionForm]] = {
    "resample": ("Resample", _render_resample_form),
    "action": ("Force action", _render_action_form),
    "observation": ("Edit result", _render_observation_form),
    "context": ("Edit context", _render_context_form),
    "policy": ("Change model", _render_policy_form),
}
