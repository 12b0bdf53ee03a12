"""The layout shared by every page: navigation, styles and error display."""

import sys
from functools import cache

import streamlit as st

from car_core.charts.conversation import STYLESHEET_PATH
from car_core.paths import APP_DIRECTORY
from pages.shared.component import register_component
from pages.shared.dialogs import mark_dialog_closed
from pages.shared.jobs import record_running_jobs
from pages.shared.state import get_page_path
from pages.shared.text import show_errors

# Jobs and pages share the GIL. A short switch interval keeps pages responsive during a job.
sys.setswitchinterval(0.0005)

PAGES = ("investigate", "runs", "beliefs", "evidence", "compare", "debate", "setup", "tour")


def render_page() -> None:
    st.set_page_config(page_title="CAR Workbench", layout="wide")
    mark_dialog_closed()
    pages = [
        st.Page(get_page_path(name), title=name.title(), url_path=name, default=name == PAGES[0])
        for name in PAGES
    ]
    page = st.navigation(pages, position="top")
    st.html(_load_styles())
    register_component("history", "car-mount")(key="history")
    with show_errors():
        record_running_jobs()
        page.run()


@cache
def _load_styles() -> str:
    files = STYLESHEET_PATH, *sorted((APP_DIRECTORY / "pages" / "assets").glob("*.css"))
    return f"<style>{''.join(file.read_text(encoding='utf-8') for file in files)}</style>"
