"""Align two runs by their tool calls, and find the first substantive difference.

Replies, neutral tools such as `think`, and prose arguments such as a handover's summary are
ignored. So are the order of reads and the grouping of calls into turns.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import takewhile, zip_longest
from typing import Literal

from car_core.trace import Step, ToolCall, ToolKind, Trace, to_json

RowKind = Literal["same", "other_result", "moved", "different", "reply", "neutral"]

_PROSE_ARGUMENTS = {
    *("summary", "reason", "reasoning", "thought", "explanation", "justification"),
    *("description", "message", "comment", "note", "notes"),
}


@dataclass(frozen=True)
class AlignmentRow:
    """A pair of aligned steps. `a` or `b` is None if the other has no counterpart."""

    a: Step | None
    b: Step | None
    kind: RowKind
    writes: bool = False
    """True if a call that only one run makes may have side effects."""


@dataclass(frozen=True)
class Alignment:
    rows: tuple[AlignmentRow, ...]

    @property
    def first_difference(self) -> int | None:
        """The row index of the first call that only one run made."""
        return self._find_first_row(lambda row: row.kind == "different")

    @property
    def first_write_difference(self) -> int | None:
        return self._find_first_row(lambda row: row.writes)

    @property
    def focus(self) -> int | None:
        """The row index of the first difference in calls, else in results, else in text."""
        row_indices = (
            self.first_difference,
            self._find_first_row(lambda row: row.kind == "other_result"),
            self._find_first_row(lambda row: (row.a and row.a.text) != (row.b and row.b.text)),
        )
        return next((row_index for row_index in row_indices if row_index is not None), None)

    @property
    def lead_up(self) -> int:
        """The index of the row after the last tool call that precedes `focus`."""
        before = reversed(self.rows[: self.focus or 0])
        reply_rows = takewhile(lambda row: row.kind in ("reply", "neutral"), before)
        return (self.focus or 0) - len(list(reply_rows))

    def sentence(self, a: str = "A", b: str = "B") -> str:
        """Describe where the runs diverge, using `a` and `b` as their names."""
        row_index, write = self.first_difference, self.first_write_difference
        if row_index is not None:
            text = f"First real difference: {self._describe_difference(row_index, a, b)}."
            if write is not None and write != row_index:
                text += (
                    " First difference in what they change: "
                    f"{self._describe_difference(write, a, b)}."
                )
            return text
        if self.focus is None:
            return "The two runs did and said the same."
        if self.rows[self.focus].kind == "other_result":
            step = self.rows[self.focus].a
            index = step.index if step else 0
            return f"Both runs make the same calls, but at step {index} {a} gets another result."
        if any(row.kind in ("same", "moved") for row in self.rows):
            return "Both runs make the same calls. They differ only in what they say."
        return "Neither run calls a tool. They differ only in what they say."

    def _find_first_row(self, predicate: Callable[[AlignmentRow], bool]) -> int | None:
        return next((row_index for row_index, row in enumerate(self.rows) if predicate(row)), None)

    def _describe_difference(self, row_index: int, a: str, b: str) -> str:
        own_step, other_step = self.rows[row_index].a, self.rows[row_index].b
        if own_step is None:
            own_step, other_step, a, b = other_step, own_step, b, a
        assert own_step is not None
        call_text = f"at step {own_step.index} {a} calls {_format_tool_names(own_step)}"
        if other_step is None:
            return f"{call_text}, and {b} does not"
        if _format_tool_names(own_step) == _format_tool_names(other_step):
            return f"{call_text} with other arguments than {b}"
        return f"{call_text}, where {b} calls {_format_tool_names(other_step)}"


@dataclass(frozen=True)
class _ToolStep:
    """A step that calls tools, with the replies and neutral steps that came before it."""

    preceding_steps: tuple[Step, ...]
    step: Step | None
    keys: tuple[str, ...]
    call_signatures: tuple[tuple[int, str, bool], ...]
    """For each call: the number of earlier writes, its key, and whether it writes."""


def align(a: Trace, b: Trace, kinds: Mapping[str, ToolKind] | None = None) -> Alignment:
    """Align `a` and `b`. `kinds` overrides the inferred kind of a tool: read, write or neutral."""
    (*left, left_end), (*right, right_end) = (
        _extract_tool_steps(a, kinds or {}),
        _extract_tool_steps(b, kinds or {}),
    )
    pairs = list(_pair_tool_steps(left, right, (_get_exact_key, _get_tool_names_key)))
    unmatched_pairs = [(x, y) for x, y in pairs if not (x and y and x.keys == y.keys)]
    unmatched_counts = [
        Counter(p for pair in unmatched_pairs if (m := pair[side]) for p in m.call_signatures)
        for side in (1, 0)
    ]
    rows: list[AlignmentRow] = []
    for x, y in pairs:
        rows += _align_replies(
            x.preceding_steps if x else (), y.preceding_steps if y else (), from_end=True
        )
        steps = x.step if x else None, y.step if y else None
        if x and y and x.keys == y.keys:
            has_same_results = _get_tool_results(a, x.step, kinds or {}) == _get_tool_results(
                b, y.step, kinds or {}
            )
            rows.append(AlignmentRow(*steps, "same" if has_same_results else "other_result"))
            continue
        unique_signatures = []
        for tool_step, others in zip((x, y), unmatched_counts, strict=True):
            for signature in tool_step.call_signatures if tool_step else ():
                others[signature] -= 1
                unique_signatures += [signature] if others[signature] < 0 else []
        writes = any(is_write for _, _, is_write in unique_signatures)
        rows.append(AlignmentRow(*steps, "different" if unique_signatures else "moved", writes))
    return Alignment(
        (
            *rows,
            *_align_replies(left_end.preceding_steps, right_end.preceding_steps, from_end=False),
        )
    )


def closest(run: Trace, others: Sequence[Trace]) -> Trace | None:
    """Return the first of `others` that agrees with `run` for the most steps."""

    def count_agreeing_steps(other: Trace) -> int:
        alignment = align(run, other)
        agreeing_rows = alignment.rows[: alignment.first_difference]
        return sum(
            row.a is not None and row.kind not in ("reply", "neutral") for row in agreeing_rows
        )

    return max(others, key=count_agreeing_steps, default=None)


def _get_call_key(call: ToolCall) -> str:
    if not call.arguments:
        return call.key
    significant_arguments = {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in call.arguments.items()
        if not (name in _PROSE_ARGUMENTS and isinstance(value, str) and " " in value.strip())
    }
    return call.name + to_json(significant_arguments, sort=True).decode()


def _extract_tool_steps(trace: Trace, kinds: Mapping[str, ToolKind]) -> list[_ToolStep]:
    """Split `trace` at its tool calls. The last item has no step and holds the final replies."""
    preceding_steps: list[Step] = []
    tool_steps, write_count = [], 0
    for step in trace.steps:
        signatures = []
        for call in step.calls:
            if (kind := trace.get_call_kind(call, kinds)) != "neutral":
                signatures.append((write_count, _get_call_key(call), kind != "read"))
                write_count += kind != "read"
        if signatures:
            keys = tuple(sorted(key for _, key, _ in signatures))
            tool_steps.append(_ToolStep(tuple(preceding_steps), step, keys, tuple(signatures)))
            preceding_steps = []
        else:
            preceding_steps.append(step)
    return [*tool_steps, _ToolStep(tuple(preceding_steps), None, (), ())]


def _get_exact_key(tool_step: _ToolStep) -> Hashable:
    return frozenset(tool_step.call_signatures)


def _get_tool_names_key(tool_step: _ToolStep) -> Hashable:
    return frozenset(call.name for call in tool_step.step.calls) if tool_step.step else None


def _pair_tool_steps(
    left: list[_ToolStep],
    right: list[_ToolStep],
    key_functions: Sequence[Callable[[_ToolStep], Hashable]],
) -> Iterator[tuple[_ToolStep | None, _ToolStep | None]]:
    """Pair by the first of `key_functions`, the gaps by the next, and the rest by position."""
    if not (key_functions and left and right):
        yield from zip_longest(left, right)
        return
    xs, ys = list(map(key_functions[0], left)), list(map(key_functions[0], right))
    # difflib anchors on the longest match, which could skip over a common start.
    start = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(xs, ys, strict=False))))
    yield from zip(left[:start], right[:start], strict=True)
    left, right = left[start:], right[start:]
    for tag, i, j, k, m in SequenceMatcher(None, xs[start:], ys[start:]).get_opcodes():
        yield from _pair_tool_steps(
            left[i:j], right[k:m], () if tag == "equal" else key_functions[1:]
        )


def _align_replies(
    left: Sequence[Step], right: Sequence[Step], *, from_end: bool
) -> list[AlignmentRow]:
    """Pair replies and neutral steps. `from_end` aligns the last ones, which precede a call."""
    xs, ys = (list(side if from_end else reversed(side)) for side in (left, right))
    rows = []
    while xs or ys:
        x, y = (side.pop() if side and side[-1].calls else None for side in (xs, ys))
        if x or y:
            rows.append(AlignmentRow(x, y, "neutral"))
        else:
            rows.append(AlignmentRow(xs.pop() if xs else None, ys.pop() if ys else None, "reply"))
    return rows[::-1] if from_end else rows


def _get_tool_results(
    trace: Trace, step: Step | None, kinds: Mapping[str, ToolKind]
) -> list[tuple[str, str]]:
    calls = step.calls if step else ()
    return sorted(
        (_get_call_key(c), c.result or "")
        for c in calls
        if trace.get_call_kind(c, kinds) != "neutral"
    )


def _format_tool_names(step: Step) -> str:
    return " and ".join(dict.fromkeys(call.name for call in step.calls))
