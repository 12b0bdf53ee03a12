"""The Setup page's Model, Prompt and User sections."""

from typing import Literal

import streamlit as st

from car_core.harness_file.editing import to_model, with_model, with_schemas
from car_core.harness_file.schema import ModelTable, UserTable
from car_core.importers import missing_prompt_share
from car_core.models.providers import split_model_name
from car_core.trace import truncate_text
from pages.shared.model_form import render_model_form
from pages.shared.text import render_caption, render_notice
from pages.views.setup.draft import HarnessDraft

_USER_SOURCES: dict[Literal["simulated", "recorded", "none"] | None, str] = {
    None: "Automatic: simulated where the recording is a conversation",
    "simulated": "A model, from a brief",
    "recorded": "The recorded turns, whatever the agent says",
    "none": "Nobody: the agent's first reply ends the run",
}


def render_model_section(draft: HarnessDraft) -> None:
    file, trace = draft.file, draft.trace
    if trace.model:
        settings = (f"{name} {value}" for name, value in trace.settings.items())
        recorded_text = truncate_text(", ".join([trace.model, *settings]), 160)
        render_caption(f"Recorded with {recorded_text}. Any other model is labelled a stand-in.")
    else:
        render_caption(
            "The log does not name its model, so the one you pick is labelled a stand-in."
        )
    render_policy_form(draft)
    with st.container(horizontal=True):
        if file.policy.model:
            file.policy.max_tokens = _render_count_input(
                draft, "Reply token limit", file.policy.max_tokens
            )
        provider, _ = split_model_name(file.policy.model or "")
        if provider and provider.sets_context_window:
            file.policy.context_window = _render_count_input(
                draft, "Context window", file.policy.context_window
            )
        file.max_steps = _render_count_input(draft, "Step limit", file.max_steps)
        file.turns = _render_count_input(draft, "Turns per redraw", file.turns)


def render_policy_form(draft: HarnessDraft) -> None:
    policy = draft.file.policy
    if policy.python:
        render_python_notice("The agent", policy.python)
    else:
        draft.file.policy = with_model(
            policy, render_model_form(draft.build_key("policy"), to_model(policy))
        )


def render_auxiliary_model_form[AnyTable: ModelTable](
    draft: HarnessDraft, role: str, table: AnyTable
) -> AnyTable:
    """Render the model choice for a simulator or judge and return the updated `table`.

    The default is the agent's model.
    """
    if table.python:
        render_python_notice(f"The {role}", table.python)
        return table
    key = draft.build_key(role)
    if st.toggle(f"Give the {role} its own model", bool(table.model), key=f"{key}-own"):
        return with_model(table, render_model_form(key, to_model(table)))
    return with_model(table, None) if table.model else table


def render_python_notice(component_name: str, reference: str) -> None:
    render_notice(
        f"{component_name} is the Python function {reference}. "
        "It is kept; edit the file to change it."
    )


def warn_of_missing_prompt(draft: HarnessDraft, location_text: str) -> None:
    share = missing_prompt_share(draft.trace) or 0
    if share > 0.5 and draft.file.system_prompt is None:
        render_notice(
            f"By the provider's token count, about {min(share, 0.99):.0%} of the agent's prompt is "
            f"not in this log. Paste the system prompt and the tool schemas {location_text}.",
            "warning",
        )


def render_prompt_section(draft: HarnessDraft, height: int = 220) -> None:
    file, trace = draft.file, draft.trace
    recorded_text = trace.system_prompt or ""
    prompt = st.text_area(
        "System prompt",
        recorded_text if file.system_prompt is None else file.system_prompt,
        placeholder="The log holds none. Paste the agent's own.",
        key=draft.build_key("prompt"),
        height=height,
    )
    if prompt != file.system_prompt:
        # Browsers normalise every line ending to \n.
        is_unchanged = prompt.splitlines() == recorded_text.splitlines()
        file.system_prompt = None if is_unchanged else prompt
    schemas_text = st.text_area(
        "Tool schemas, as JSON",
        placeholder="Paste the `tools` list of an OpenAI, Anthropic, Gemini or MCP request.",
        key=draft.build_key("schemas"),
        height=90,
    )
    if schemas_text.strip():
        file.tools = with_schemas(file.tools, schemas_text)
    if tools_with_schemas := [
        name for name, tool in file.tools.items() if tool.parameters is not None
    ]:
        with st.container(horizontal=True, vertical_alignment="center", wrap=False):
            render_caption(
                "The harness has its own schemas for "
                f"{truncate_text(', '.join(tools_with_schemas), 200)}."
            )
            st.button("Remove them", type="tertiary", on_click=_remove_schemas, args=(draft,))
    elif trace.tools_inferred:
        render_caption("The log has no schemas. Those inferred from its calls lack descriptions.")


def _remove_schemas(draft: HarnessDraft) -> None:
    st.session_state[draft.build_key("schemas")] = ""
    for tool in draft.file.tools.values():
        tool.description = tool.parameters = None


def render_user_section(draft: HarnessDraft) -> None:
    file, trace = draft.file, draft.trace
    render_caption(
        "While the agent says what it said in the recording, it gets the recorded answer."
    )
    source = st.selectbox(
        "After that, who answers the agent?",
        list(_USER_SOURCES.values()),
        list(_USER_SOURCES).index(file.user.source if file.user else None),
        key=draft.build_key("user"),
    )
    selected_source = next(key for key, label in _USER_SOURCES.items() if label == source)
    user = file.user or UserTable()
    if selected_source in (None, "simulated"):
        user = _render_brief_editor(draft, user, trace.user_brief)
    if selected_source is None and user == UserTable():
        file.user = None
    else:
        file.user = user.model_copy(update={"source": selected_source or "simulated"})


def _render_brief_editor(
    draft: HarnessDraft, user: UserTable, recorded_brief: str | None
) -> UserTable:
    brief = st.text_area(
        "The simulated user's brief",
        user.brief or recorded_brief or "",
        placeholder="Who they are and what they want. They also get the recorded user turns.",
        key=draft.build_key("brief"),
        height=170,
    ).strip()
    is_unchanged = brief.split() == (recorded_brief or "").split()
    if recorded_brief:
        render_caption(
            "This brief is from the log. Each run of the file uses its own."
            if is_unchanged or not brief
            else "An edited brief is used for every run that this harness replays."
        )
    user = user.model_copy(update={"brief": None if is_unchanged else brief or None})
    return render_auxiliary_model_form(draft, "user", user)


def _render_count_input(draft: HarnessDraft, label: str, value: int | None) -> int | None:
    # No fixed value is passed, so that the field can be emptied again.
    st.session_state.setdefault(key := draft.build_key(label), value)
    return st.number_input(label, value=None, min_value=1, step=1, placeholder="Default", key=key)
