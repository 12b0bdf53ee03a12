"""The four report formats."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from car_core.errors import InputError
from car_core.output_files import write_output
from car_core.report.compose import compose_document
from car_core.report.data import as_csv, as_json
from car_core.report.document import Document
from car_core.report.findings import Findings
from car_core.report.markdown import as_markdown
from car_core.report.page import as_html


@dataclass(frozen=True)
class Format:
    render: Callable[[Document], str]
    encoding: str = "utf-8"


FORMATS = {
    "html": Format(as_html),
    "md": Format(as_markdown),
    "json": Format(as_json),
    "csv": Format(as_csv, "utf-8-sig"),  # Excel needs the byte order mark to detect UTF-8
}
_ALIASES = {"htm": "html", "markdown": "md"}


def resolve_format(name: str) -> str:
    """Return the FORMATS key for `name`, which is a format name or a file name."""
    extension = name.rpartition(".")[2].lower()
    if (format_name := _ALIASES.get(extension, extension)) not in FORMATS:
        raise InputError(f"{name} is not a supported report format. Use .html, .md, .json or .csv.")
    return format_name


def render_report(findings: Findings, format: str = "html", mask: bool = True) -> bytes:
    output_format = FORMATS[resolve_format(format)]
    return output_format.render(compose_document(findings, mask)).encode(
        output_format.encoding, "replace"
    )


def save_report(findings: Findings, path: str | os.PathLike[str], mask: bool = True) -> Path:
    """Write the report to `path`, whose extension selects the format."""
    content = render_report(findings, Path(path).name, mask)
    return write_output(path, content, [findings.trace.source_path])
