"""Reports of one run and its analysis results, as HTML, Markdown, JSON or CSV."""

from car_core.report.findings import Findings, Result, collect_findings
from car_core.report.formats import FORMATS, render_report, resolve_format, save_report

__all__ = [
    "FORMATS",
    "Findings",
    "Result",
    "collect_findings",
    "render_report",
    "resolve_format",
    "save_report",
]
