"""Make a variant of a harness in a dialog."""

from contextlib import suppress
from dataclasses import replace
from itertools import count

import streamlit as st

from car_core.charts.comparison import build_changes_html
from car_core.comparison import Variant
from car_core.comparison.variants import build_configured_opening, compare_configurations
from car_core.errors import InputError
from car_core.harness import Harness, build_tool_schemas
from car_core.jobs.variants import delete_variant, load_variants, save_variant
from car_core.models import Model, as_model
from car_core.scenarios import find_sample
from car_core.trace import Trace
from pages.shared.dialogs import define_dialog
from pages.shared.model_form import render_model_form
from pages.shared.state import get_app_context
from pages.shared.text import render_caption, show_errors


@define_dialog("Make a variant", width="large")
def show_variant_dialog(trace: Trace, harness: Harness, picker_key: str) -> None:
    """Edit a variant of `harness`, save it for `trace`, and select it in widget `picker_key`."""
    workspace = get_app_context().workspace
    saved_variants = load_variants(workspace, trace)
    names = ["System prompt", "Model and temperature", "Tools", "Step limit"]
    tabs = st.tabs(names + (["Your variants"] if saved_variants else []))
    if saved_variants:
        with tabs[4]:
            _render_variant_list(trace, list(saved_variants), picker_key)
    with tabs[0]:
        prompt, addition = _render_prompt_editor(trace, harness)
    with tabs[1]:
        model, temperature = _render_model_editor(harness)
    with tabs[2]:
        hidden_tools, tool_descriptions = _render_tools_editor(trace, harness)
    steps = tabs[3].number_input(
        "Step limit", 1, 10_000, harness.max_steps, placeholder="Twice the recording's"
    )
    limit = None if steps == harness.max_steps else steps
    variant = None
    with suppress(InputError):  # nothing is changed yet
        variant = Variant(
            None, model, temperature, prompt, addition, hidden_tools, tool_descriptions, limit
        )
    if variant is None:
        render_caption("Change something above, and the difference shows here.")
    else:
        with show_errors():
            sides = harness, variant.apply(harness, trace)
            st.html(
                build_changes_html(
                    compare_configurations(*(build_configured_opening(trace, h) for h in sides))
                )
            )
    with st.container(horizontal=True, vertical_alignment="bottom"):
        default_name = next(
            name for n in count(1) if (name := f"Variant {n}") not in saved_variants
        )
        name = st.text_input("Name", placeholder=default_name, max_chars=60)
        if st.button("Add the variant", type="primary", disabled=variant is None) and variant:
            variant = replace(variant, name=name.strip() or default_name)
            save_variant(workspace, trace, variant)
            selected_names = [*st.session_state.get(picker_key, ()), variant.title]
            st.session_state[picker_key] = list(dict.fromkeys(selected_names))
            st.rerun()


def _render_variant_list(trace: Trace, names: list[str], picker_key: str) -> None:
    for name in names:
        with st.container(horizontal=True, vertical_alignment="center", wrap=False):
            st.text(name, width="stretch")
            if st.button("Delete", key=f"delete-variant-{name}", icon=":material/delete:"):
                delete_variant(get_app_context().workspace, trace, name)
                selected_names = st.session_state.get(picker_key, ())
                st.session_state[picker_key] = [other for other in selected_names if other != name]
                st.rerun()


def _render_prompt_editor(trace: Trace, harness: Harness) -> tuple[str | None, str | None]:
    """Return (replacement prompt, appended text).

    Appended text is stored separately, so that each run keeps its own prompt.
    """
    default_prompt = harness.apply_system_prompt(trace).system_prompt or ""
    preset_prompts, preset_label = _get_preset_prompts(trace, harness), None
    if preset_prompts and harness.scripted:
        label = "This agent is scripted, and reads only sentences that it knows. Start from:"
        preset_label = st.pills(label, list(preset_prompts))
    text = st.text_area(
        "System prompt",
        preset_prompts.get(preset_label or "", default_prompt),
        height=170,
        label_visibility="collapsed",
    )
    if text.strip() == default_prompt.strip():
        return None, None
    if default_prompt and text.startswith(default_prompt) and text[len(default_prompt)].isspace():
        return None, text[len(default_prompt) :].strip()
    return text, None


def _get_preset_prompts(trace: Trace, harness: Harness) -> dict[str, str]:
    sample, prompts = find_sample(trace), {}
    for preset in sample.presets if sample else ():
        with suppress(InputError):  # the run has too few steps for this preset
            context = preset.intervention.build_plan(trace, as_model(harness.policy)).context
            if context and (prompt := Trace(list(context)).system_prompt) != trace.system_prompt:
                prompts[preset.label] = prompt or ""
    return prompts


def _render_model_editor(harness: Harness) -> tuple[Model | None, float | None]:
    policy = as_model(harness.policy)
    default_model = policy if isinstance(policy, Model) else None
    selected_model = render_model_form("variant-model", default_model)
    if selected_model is None or selected_model == default_model:
        return None, None
    temperature = selected_model.temperature
    if (
        default_model
        and temperature is not None
        and selected_model == replace(default_model, temperature=temperature)
    ):
        return None, temperature
    return selected_model, None


def _render_tools_editor(trace: Trace, harness: Harness) -> tuple[list[str], dict[str, str]]:
    functions = (tool["function"] for tool in build_tool_schemas(trace, harness))
    descriptions = {f["name"]: f.get("description", "") for f in functions}
    if not descriptions:
        render_caption("This agent has no tools.")
        return [], {}
    hidden_tools = st.multiselect("Take these tools away", list(descriptions))
    edited_tools = st.multiselect("Reword these tools' descriptions", list(descriptions))
    texts = {}
    for name in edited_tools:
        st.text(name)
        texts[name] = st.text_area(
            "Description", descriptions[name], key=f"describe-{name}", label_visibility="collapsed"
        )
    return hidden_tools, {name: text for name, text in texts.items() if text != descriptions[name]}
