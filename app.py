"""The dashboard. Start it with `car-workbench`, or with `streamlit run app.py`."""

import sys
from pathlib import Path

import streamlit as st

# A callable app does not put its own directory on sys.path, and the pages import from it.
sys.path.insert(0, str(Path(__file__).resolve().parent))

from pages.shared.server import MIDDLEWARE, ROUTES
from pages.shared.shell import render_page


def main() -> None:
    render_page()


app = st.App(main, routes=ROUTES, middleware=MIDDLEWARE)
