"""The result of the fidelity check."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from difflib import unified_diff
from itertools import islice
from typing import Literal, Self

from car_core.text import format_count

NOT_FAITHFUL_HEADLINE = "This harness does not replay the recorded agent, so no step is named."

_MAX_DIFF_LINES = 20
_MAX_DIFF_LINE_LENGTH = 200
_MAX_COMPARED_LINES = 200
"""Bounds the time of difflib, which is quadratic."""


@dataclass(frozen=True)
class FidelityFinding:
    """One difference between the replay and the recording."""

    kind: str
    severity: Literal["error", "notice"]
    """An error could change the answer, so it withholds the verdict. A notice does not."""
    message: str
    label: str = ""
    """A few words to show beside a result. Empty if the result's provenance already says it."""
    remedy: str = ""
    step: int | None = None
    diff: str = ""
    """A unified diff from the recording to the replay."""

    def __str__(self) -> str:
        return "\n".join(filter(None, [self.message, self.diff, self.remedy]))


@dataclass(frozen=True, repr=False)
class FidelityReport:
    findings: tuple[FidelityFinding, ...] = ()
    """Errors come first."""
    compared_results: int = 0
    """The number of recorded tool results that were compared with live ones."""

    @classmethod
    def from_findings(
        cls,
        findings: Iterable[FidelityFinding],
        accepted_kinds: Collection[str],
        compared_results: int = 0,
    ) -> Self:
        """Return a report in which the errors of `accepted_kinds` are notices."""
        resolved_findings = (
            replace(finding, severity="notice", remedy="")
            if finding.kind in accepted_kinds
            else finding
            for finding in findings
        )
        return cls(
            tuple(sorted(resolved_findings, key=lambda finding: finding.severity != "error")),
            compared_results,
        )

    @property
    def errors(self) -> list[FidelityFinding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def faithful(self) -> bool:
        return not self.errors

    @property
    def sentence(self) -> str:
        if errors := self.errors:
            return (
                f"Not faithful: {format_count(len(errors), 'departure')} could change the answer."
            )
        if self.findings:
            return f"The replay is faithful, with {format_count(len(self.findings), 'notice')}."
        return "The replay is faithful to the recording."

    def __repr__(self) -> str:
        return f"<FidelityReport: {self.sentence}>"


def describe_acceptance(kind: str) -> str:
    return f'If that is intended, set `accept = ["{kind}"]` in the harness.'


def format_diff(recorded_text: str, replayed_text: str) -> str:
    """Return the start of a unified diff. Long lines are cut around their first difference."""
    sides = recorded_text.splitlines(), replayed_text.splitlines()
    first_line = _count_common_items(*sides)
    first_column = _count_common_items(*("".join(s[first_line : first_line + 1]) for s in sides))
    start = max(0, first_line - 1)
    recorded_lines, replayed_lines = (side[start : start + _MAX_COMPARED_LINES] for side in sides)
    if (offset := first_column - _MAX_DIFF_LINE_LENGTH // 2) > 0:
        for lines in (recorded_lines, replayed_lines):
            lines[first_line - start] = "…" + lines[first_line - start][offset:]
    diff = unified_diff(recorded_lines, replayed_lines, "recorded", "replayed", n=1, lineterm="")
    shown_lines = (line[:_MAX_DIFF_LINE_LENGTH] for line in diff if not line.startswith("@@"))
    return "\n".join(islice(shown_lines, _MAX_DIFF_LINES))


def _count_common_items(first: Iterable[str], second: Iterable[str]) -> int:
    count = 0
    for first_item, second_item in zip(first, second, strict=False):
        if first_item != second_item:
            break
        count += 1
    return count
