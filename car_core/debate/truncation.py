"""Format a trace to fit a context window, with a marker at each omission."""

from bisect import bisect_right
from dataclasses import dataclass

from car_core.errors import InputError
from car_core.trace import Trace, format_message

MIN_MESSAGE_LENGTH = 120
OPENING_WEIGHT = 4
"""The length limit of the opening messages, as a multiple of the limit of other messages."""

_TRUNCATION_MARKER = " [… {:,} characters left out …] "
_MARKER_LENGTH = len(_TRUNCATION_MARKER.format(10**6))


@dataclass(frozen=True)
class FittedText:
    text: str
    note: str = ""
    """A description of the omissions. Empty if `text` is not truncated."""


def truncate_with_marker(text: str, max_length: int) -> str:
    """Truncate `text` to `max_length` characters by replacing its middle with a marker."""
    if len(text) <= max_length:
        return text
    retained_length = max(0, max_length - _MARKER_LENGTH)
    tail_length = retained_length // 3
    return (
        text[: retained_length - tail_length]
        + _TRUNCATION_MARKER.format(len(text) - retained_length)
        + text[len(text) - tail_length :]
    )


def truncate_trace(trace: Trace, max_characters: int) -> FittedText:
    """Format the messages of `trace` in at most `max_characters` characters.

    The longest messages are truncated first. Middle steps are omitted only if that is not enough.
    """
    opening = [format_message(message) for message in trace.opening_context]
    steps = [list(map(format_message, trace.messages[s.start : s.end])) for s in trace.steps]

    def format_trace(length: int, visible_step_count: int) -> str:
        lines = [truncate_with_marker(text, length * OPENING_WEIGHT) for text in opening]
        omitted_steps = _get_omitted_steps(len(steps), visible_step_count)
        for index in (*range(omitted_steps.start), *range(omitted_steps.stop, len(steps))):
            if omitted_steps and index == omitted_steps.stop:
                lines.append(f"\n[… steps {omitted_steps[0]} to {omitted_steps[-1]} left out …]")
            lines += [
                f"\n[step {index}]",
                *(truncate_with_marker(text, length) for text in steps[index]),
            ]
        return "\n".join(lines).strip()

    max_message_length = max(len(text) for texts in (opening, *steps) for text in texts)
    if len(full_text := format_trace(max_message_length, len(steps))) <= max_characters:
        return FittedText(full_text)
    counts = range(min(2, len(steps)), len(steps) + 1)
    valid_count = bisect_right(
        counts, max_characters, key=lambda count: len(format_trace(MIN_MESSAGE_LENGTH, count))
    )
    if not valid_count:
        raise InputError(
            "This run does not fit the model's window even when shortened. Raise the context "
            "window (--context-window), or pick models with a larger one."
        )
    visible_step_count, lengths = (
        counts[valid_count - 1],
        range(MIN_MESSAGE_LENGTH, max(max_characters, MIN_MESSAGE_LENGTH) + 1),
    )
    length = lengths[
        bisect_right(
            lengths, max_characters, key=lambda n: len(format_trace(n, visible_step_count))
        )
        - 1
    ]
    text, omitted_steps = (
        format_trace(length, visible_step_count),
        _get_omitted_steps(len(steps), visible_step_count),
    )
    omissions = (
        [f"steps {omitted_steps[0]} to {omitted_steps[-1]} were left out"] if omitted_steps else []
    )
    if text != format_trace(max_message_length, visible_step_count):
        omissions.append(f"messages over {length:,} characters lost their middle")
    retained_fraction = min(len(text) / len(full_text), 0.99)
    return FittedText(
        text,
        f"The run was shortened to {retained_fraction:.0%} of its text to fit the models' window: "
        f"{', and '.join(omissions)}. Each cut is marked in place.",
    )


def _get_omitted_steps(step_count: int, visible_step_count: int) -> range:
    first = (visible_step_count + 1) // 2
    return range(first, first + step_count - visible_step_count)
