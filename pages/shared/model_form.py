"""Choose an endpoint and one of its models."""

from dataclasses import replace

import streamlit as st

from car_core.errors import CarError
from car_core.models import Model, list_models
from car_core.models.providers import PROVIDERS
from pages.shared.context import get_app_context
from pages.shared.text import render_caption, render_notice

_FLEX_TIMEOUT_SECONDS = 900.0


def render_model_form(
    key: str, default: Model | None = None, show_temperature: bool = True
) -> Model | None:
    """Render the form and return the model, or None until one is named.

    No server is contacted until the user clicks "List models".
    """
    if get_app_context().is_demo:
        render_notice(
            "The demo contacts no model server. Install the workbench to use your own models."
        )
        return None
    with st.container(horizontal=True, vertical_alignment="bottom"):
        provider = st.selectbox(
            "Server",
            list(PROVIDERS),
            list(PROVIDERS).index(default.provider) if default else 0,
            format_func=lambda prefix: PROVIDERS[prefix].title,
            key=f"{key}-provider",
        )
        provider_default = default if default and default.provider == provider else None
        url_variable = PROVIDERS[provider].url_variable
        is_same_kind = default and default.provider_spec.url_variable == url_variable
        url = st.text_input(
            "URL",
            default.base_url if default and is_same_kind else None,
            placeholder=f"From {url_variable}",
            key=f"{key}-url-{url_variable}",
        )
        url = (url or "").strip() or None
        # Reuse the API key variable only for the URL that it was configured with.
        key_variable = (
            provider_default.api_key_env
            if provider_default and provider_default.base_url == url
            else None
        )
        if url and not PROVIDERS[provider].is_local:
            key_variable = st.text_input(
                "Key variable",
                key_variable,
                placeholder="None",
                help="The name of the environment variable that holds this server's key.",
                key=f"{key}-variable-{url}",
            )
    if key_variable and not (key_variable.isidentifier() and key_variable.isupper()):
        render_notice(
            "Give the name of a variable, such as MY_API_KEY, and never the key itself.", "error"
        )
        return None
    listings = st.session_state.setdefault("model_listings", {})
    with st.container(horizontal=True, vertical_alignment="bottom"):
        name_container = st.container()
        selected_temperature = default.temperature if default else None
        if show_temperature:
            selected_temperature = st.number_input(
                "Temperature",
                min_value=0.0,
                max_value=max(2.0, float(selected_temperature or 0)),
                value=None if selected_temperature is None else float(selected_temperature),
                step=0.1,
                placeholder="Default",
                key=f"{key}-temperature",
                width=130,
            )
        if st.button("List models", key=f"{key}-list"):
            try:
                listings[provider, url] = list_models(provider, url, key_variable or None)
            except CarError as error:
                listings[provider, url] = str(error)
    listing = listings.get((provider, url), [])
    if isinstance(listing, str):
        render_notice(listing, "error")
    elif (provider, url) in listings:
        render_caption(f"Models on this server: {len(listing)}.")
    names = [
        *([provider_default.name] if provider_default else []),
        *(listing if isinstance(listing, list) else []),
    ]
    name = name_container.selectbox(
        "Model",
        list(dict.fromkeys(names)),
        0 if provider_default else None,
        accept_new_options=True,
        placeholder="Type a name, or list the server's",
        key=f"{key}-name-{provider}",
    )
    if not name:
        return None
    settings = provider_default or Model(f"{provider}:{name}")
    if settings.base_url != url:  # headers may carry the credentials of the other URL
        settings = replace(settings, headers=None, header_env=None)
    if PROVIDERS[provider].has_flex_tier and show_temperature:
        settings = _render_flex_option(f"{key}-flex-{provider}", settings)
    return replace(
        settings.with_name(f"{provider}:{name}"),
        base_url=url,
        api_key_env=key_variable or None,
        temperature=selected_temperature,
    )


def _render_flex_option(key: str, model: Model) -> Model:
    was_flex = model.extra.get("service_tier") == "flex"
    help_text = "About half the price, on the models that offer it. A reply can take minutes."
    if st.checkbox("Flex tier", was_flex, key=key, help=help_text) == was_flex:
        return model
    extra = {name: value for name, value in model.extra.items() if name != "service_tier"}
    if was_flex:
        return replace(model, extra=extra)
    timeout = max(model.timeout, _FLEX_TIMEOUT_SECONDS)
    return replace(model, extra=extra | {"service_tier": "flex"}, timeout=timeout)
