"""Find the steps that a turn cites, and check each against the trace."""

import re
from functools import cached_property

from car_core.debate.records import Citation
from car_core.trace import Trace, format_transcript

MAX_CITATIONS = 12

_CITATION_PATTERN = re.compile(
    r"\bstep #?(?P<step>\d{1,9})\b"
    # A quotation belongs to the step named just before it, in the same sentence.
    r"(?:(?:(?!\bstep #?\d)[^\n\"“.]){0,48}[\"“](?P<quote>[^\n\"“”]{4,400})[\"”])?",
    re.IGNORECASE,
)
_ELLIPSIS_PATTERN = re.compile(r"\.{3}|…")


class CitationChecker:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    def check_citations(self, text: str) -> tuple[Citation, ...]:
        references = dict.fromkeys(
            (int(m["step"]), m["quote"] or "") for m in _CITATION_PATTERN.finditer(text)
        )
        quoted_steps = {step for step, quote in references if quote}
        distinct_references = [
            (step, quote) for step, quote in references if quote or step not in quoted_steps
        ]
        return tuple(
            self._verify_citation(*reference) for reference in distinct_references[:MAX_CITATIONS]
        )

    def _verify_citation(self, step: int, quote: str) -> Citation:
        if step >= len(self._trace.steps):
            return Citation(step, "no_such_step", quote)
        parts = [
            words for part in _ELLIPSIS_PATTERN.split(quote) if (words := _normalize_text(part))
        ]
        if not parts:
            return Citation(step, "named")
        matching_steps = [
            k for k, text in enumerate(self._step_texts) if all(part in text for part in parts)
        ]
        if step in matching_steps:
            return Citation(step, "quoted", quote)
        return Citation(step, "misquoted", quote, matching_steps[0] if matching_steps else None)

    @cached_property
    def _step_texts(self) -> list[str]:
        messages, steps = self._trace.messages, self._trace.steps
        return [
            _normalize_text(format_transcript(messages[step.start : step.end])) for step in steps
        ]


def _normalize_text(text: str) -> str:
    """Normalize case, whitespace and punctuation, which models alter when they quote."""
    return " ".join(re.findall(r"\w+", text.casefold()))
