"""The report as Markdown, short enough to paste into a ticket."""

import re
from collections.abc import Iterable

from car_core.report.document import Document, Section, Table
from car_core.trace import format_message, truncate_text

_MARKUP = re.compile(r"[\\`*_\[\]<>|$~&#{}]|^[-+=]|(?<=^\d)[.)]")
_LINK = re.compile(r"(?i):(?=//)|(?<=\bwww)\.|@")
_CONTEXT_STEPS = 12
_MAX_MESSAGE_LENGTH = 500
_MAX_ROWS = 40


def as_markdown(document: Document) -> str:
    answer, *support = document.verdict
    facts = (f"{name}: {fact}" for name, fact in document.facts.items())
    blocks = [
        f"# {_escape_text(document.title)}",
        f"**{_escape_text(answer)}**",
        _format_bullets([document.outcome, *support]),
        _escape_text(" · ".join(facts)),
        "## Transcript",
        _format_bullets(document.notes),
        _format_transcript(document),
        *(block for section in document.sections for block in _format_section(section)),
        "## Method",
        *map(_escape_text, document.methods),
        f"Made with CAR Workbench. {document.masking}",
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _format_section(section: Section) -> list[str]:
    return [
        f"## {_escape_text(section.title)}",
        _escape_text(section.sentence),
        *map(_format_table, section.tables),
        _format_bullets(section.notes),
        f"Source: {_escape_text(section.source)}",
    ]


def _format_table(table: Table) -> str:
    header, *body = (
        [_escape_text(truncate_text(str(cell), 300)) for cell in row]
        for row in (table.columns, *table.rows[:_MAX_ROWS])
    )
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body)]
    if (omitted_count := len(table.rows) - _MAX_ROWS) > 0:
        lines.append(f"\n{omitted_count:,} more rows are in the HTML report.")
    return "\n".join(lines)


def _format_transcript(document: Document) -> str:
    """Format the opening and the steps around `blamed_step`, or the last steps if it is None."""
    numbered = document.numbered_messages
    last_step = max((step or 0 for step, _ in numbered), default=0)
    centre_step = (
        last_step - _CONTEXT_STEPS if document.blamed_step is None else document.blamed_step
    )
    first_step = max(0, min(centre_step - _CONTEXT_STEPS, last_step - 2 * _CONTEXT_STEPS))
    visible_steps = range(first_step, min(first_step + 2 * _CONTEXT_STEPS, last_step) + 1)
    lines, previous_step = [], None
    for step, message in numbered:
        if step is None or step in visible_steps:
            if step != previous_step:
                suffix = " (the cause)" if step == document.blamed_step else ""
                lines.append(f"\n-- Step {step}{suffix}")
            lines += [truncate_text(format_message(message), _MAX_MESSAGE_LENGTH)]
            previous_step = step
    if len(visible_steps) <= last_step:
        lines.append(
            f"\nThese are steps {first_step} to {visible_steps[-1]}. The HTML report has all."
        )
    text = "\n".join(lines)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def _format_bullets(texts: Iterable[str]) -> str:
    return "\n".join(f"- {_escape_text(text)}" for text in texts)


def _escape_text(text: str) -> str:
    """Escape Markdown in `text`, and insert U+2060 to prevent autolinks and @mentions."""
    escaped = _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))
    return _LINK.sub("\\g<0>\N{WORD JOINER}", escaped)
