"""Mount one of the small scripts in `pages/assets`. Each defines a function `render`."""

from functools import cache
from typing import Any

import streamlit as st

from car_core.paths import APP_DIRECTORY
from car_core.trace import to_json

_ENTRY_POINT = """
export default (it) => render({ ...it, data: JSON.parse(new TextDecoder().decode(it.data)) });
"""


def register_component(name: str, css_class: str) -> Any:
    # Registering again is cheap, and each runtime (one for each test) needs its own.
    markup = f'<div class="{css_class}"></div>'
    mount = st.components.v2.component(
        f"car_{name}", html=markup, js=_load_script(name), isolate_styles=False
    )
    # Pass bytes: for any other data type, Streamlit imports pandas to detect dataframes.
    return lambda data=None, **options: mount(data=to_json(data), **options)


@cache
def _load_script(name: str) -> str:
    return (APP_DIRECTORY / "pages" / "assets" / f"{name}.js").read_text(
        encoding="utf-8"
    ) + _ENTRY_POINT
