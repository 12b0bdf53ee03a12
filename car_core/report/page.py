"""Render a report as one HTML file whose CSP allows only its own scripts and no requests."""

from base64 import b64encode
from datetime import UTC, datetime
from functools import cache
from hashlib import sha256
from importlib.metadata import version
from importlib.resources import files
from typing import cast

from jinja2 import Environment, StrictUndefined, Template
from markupsafe import Markup

from car_core.charts.conversation import STYLESHEET_PATH, build_message_html
from car_core.charts.outcomes import ProportionLike, build_bar_html
from car_core.report.document import Cell, Document, Estimate


def as_html(document: Document) -> str:
    figures = [section.figure for section in document.sections if section.figure]
    scripts = [_read_plotly_script()] if figures else []
    scripts.append(_read_resource("report.js"))
    hashes = (b64encode(sha256(script.encode()).digest()).decode() for script in scripts)
    return _load_template().render(
        report=document,
        turns=_render_turns(document),
        figures=figures,
        styles=Markup(STYLESHEET_PATH.read_text(encoding="utf-8") + _read_resource("report.css")),
        scripts=map(Markup, scripts),
        allowed_scripts=" ".join(f"'sha256-{digest}'" for digest in hashes),
        cell=_render_cell,
        made=f"CAR Workbench {version('car-workbench')} on {datetime.now(UTC):%Y-%m-%d}",
    )


def _render_turns(document: Document) -> list[tuple[Markup, bool]]:
    """Return each message's HTML, and whether it is the step that the verdict names."""
    turns = []
    for step, message in document.numbered_messages:
        number = step if message["role"] == "assistant" else None
        is_cause = number is not None and number == document.blamed_step
        turns.append((Markup(build_message_html(message, number)), is_cause))
    return turns


def _render_cell(cell: Cell) -> str:
    if isinstance(cell, Estimate) and cell.tone and cell.interval:
        return Markup(build_bar_html(cast(ProportionLike, cell), cell.tone))
    return f"{cell:,}" if isinstance(cell, int) else str(cell)


def _read_resource(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


@cache
def _read_plotly_script() -> str:
    return (files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8")


@cache
def _load_template() -> Template:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    return environment.from_string(_read_resource("report.html"))
