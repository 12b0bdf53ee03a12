"""Serialize a report as JSON or CSV."""

import csv
import io
import json
from collections.abc import Iterator, Mapping
from typing import Any

from car_core.report.document import Cell, Document, Estimate, Section
from car_core.trace import format_message
from car_core.trace.spreadsheet import escape_csv_cell

FORMAT_VERSION = 1
CSV_COLUMNS = (
    "kind",
    "section",
    "item",
    "measure",
    "value",
    "low",
    "high",
    "samples",
    "text",
    "source",
)


def as_json(document: Document) -> str:
    data = {
        "car_report": FORMAT_VERSION,
        "title": document.title,
        "outcome": document.outcome,
        "passed": document.passed,
        "verdict": document.verdict,
        "cause": document.cause,
        "run": document.facts,
        "masked": document.is_masked,
        "notes": document.notes,
        "sections": list(map(_serialize_section, document.sections)),
        "methods": document.methods,
        "messages": document.messages,
    }
    return json.dumps(data, indent=2) + "\n"


def _serialize_section(section: Section) -> dict[str, Any]:
    tables = [
        [dict(zip(table.columns, map(_serialize_cell, row), strict=True)) for row in table.rows]
        for table in section.tables
    ]
    texts = {name: getattr(section, name) for name in ("kind", "title", "sentence", "source")}
    return texts | {"notes": section.notes, "tables": tables}


def _serialize_cell(cell: Cell) -> object:
    if not isinstance(cell, Estimate):
        return cell
    return {name: getattr(cell, name) for name in ("value", "interval", "samples", "text")}


def as_csv(document: Document) -> str:
    """Return CSV with one row per sentence, table cell and message."""
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, CSV_COLUMNS, quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    for row in _iterate_csv_rows(document):
        writer.writerow({name: escape_csv_cell(cell) for name, cell in row.items()})
    return buffer.getvalue()


def _iterate_csv_rows(document: Document) -> Iterator[Mapping[str, object]]:
    run_fields = {"Title": document.title, "Outcome": document.outcome, **document.facts}
    yield from ({"kind": "verdict", "text": sentence} for sentence in document.verdict)
    yield from ({"kind": "run", "measure": name, "text": fact} for name, fact in run_fields.items())
    for section in document.sections:
        section_fields = {"kind": section.kind, "section": section.title, "source": section.source}
        yield from ({**section_fields, "text": text} for text in (section.sentence, *section.notes))
        for table in section.tables:
            for name, *cells in table.rows:
                for measure, cell in zip(table.columns[1:], cells, strict=True):
                    yield {
                        **section_fields,
                        "item": name,
                        "measure": measure,
                        **_to_csv_fields(cell),
                    }
    for step, message in document.numbered_messages:
        content = format_message(message)
        yield {"kind": "transcript", "item": step, "measure": message["role"], "text": content}


def _to_csv_fields(cell: Cell) -> dict[str, object]:
    if not isinstance(cell, Estimate):
        return {"text" if isinstance(cell, str) else "value": cell}
    low, high = cell.interval or (None, None)
    return {"value": cell.value, "low": low, "high": high, "samples": cell.samples}
