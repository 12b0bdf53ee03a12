"""Parse and describe channels. A channel is a method of presenting a state to the evaluator.

Every metric depends on the channel.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import cast

from car_core.beliefs.states import StateSlice
from car_core.beliefs.values import GIVEN, REPLAY
from car_core.errors import InputError
from car_core.trace import truncate_text

DIRECT, DEFAULT_CHANNEL, LONG_CHANNEL = "direct", "rationale-128", "rationale-512"
SWAPPED, CANDIDATE_ONLY = "swapped-rationale", "candidate-only"
CONTROL_CHANNELS = (SWAPPED, CANDIDATE_ONLY)

_DEFAULT_RATIONALE_TOKENS = 128
_MAX_SHIFTS = 3
_NAME_PATTERN = re.compile(
    rf"({DIRECT}|rationale-([1-9]\d{{0,3}})|extractive|quote|{SWAPPED}|{CANDIDATE_ONLY})"
    r"(?:/(evidence|agent))?(?:/shift-([1-9]))?"
)
_METHOD_DESCRIPTIONS = {
    REPLAY: "The belief before a step is the share of its redraws that end on each answer.",
    GIVEN: "The beliefs came with the data.",
    DIRECT: "The evaluator picks an answer straight from the state.",
    "extractive": "Lines of evidence copied from the state stand in for the rationale.",
    "quote": "Lines of evidence copied from the state replace it.",
    SWAPPED: "A control: the rationale was written for another run.",
    CANDIDATE_ONLY: "A control: the state is hidden.",
}
_SLICE_DESCRIPTIONS = {
    "full": "",
    "evidence": " It sees the evidence, and none of the agent's words.",
    "agent": " It sees only the agent's own output.",
}


@dataclass(frozen=True)
class Channel:
    name: str
    method: str
    max_tokens: int
    """The token limit of the generated rationale, or 0 if the channel generates none."""
    state_slice: StateSlice = "full"
    shift: int = 0
    """The rotation offset of the letter-to-candidate assignment."""

    @classmethod
    def from_name(cls, name: str) -> Channel:
        if not (match := _NAME_PATTERN.fullmatch(name)):
            raise InputError(
                f"There is no evaluator channel “{truncate_text(name, 40)}”. "
                "Use direct, rationale-N, "
                f"extractive, quote, {SWAPPED} or {CANDIDATE_ONLY}, followed if you wish by "
                "/evidence or /agent, and by /shift-N."
            )
        method, tokens, state_slice, shift = match.groups()
        max_tokens = int(tokens or (_DEFAULT_RATIONALE_TOKENS if method in CONTROL_CHANNELS else 0))
        return cls(
            name, method, max_tokens, cast(StateSlice, state_slice or "full"), int(shift or 0)
        )


def describe_channel(name: str) -> str:
    if name in (REPLAY, GIVEN):
        return _METHOD_DESCRIPTIONS[name]
    channel = Channel.from_name(name)
    rationale_text = (
        f"The evaluator writes up to {channel.max_tokens} tokens of notes, then picks an answer."
    )
    rotation_text = f" The letters are rotated by {channel.shift}." if channel.shift else ""
    return (
        _METHOD_DESCRIPTIONS.get(channel.method, rationale_text)
        + _SLICE_DESCRIPTIONS[channel.state_slice]
        + rotation_text
    )


def is_control_channel(name: str) -> bool:
    return name.startswith(CONTROL_CHANNELS)


def list_audit_channel_names(candidate_count: int) -> list[str]:
    """Return the names of all audit channels, in display order."""
    shifts = range(1, min(candidate_count - 1, _MAX_SHIFTS) + 1)
    return [
        *(DIRECT, DEFAULT_CHANNEL, LONG_CHANNEL, "extractive", "quote"),
        *(f"{DEFAULT_CHANNEL}/shift-{shift}" for shift in shifts),
        *(
            f"{method}/{state_slice}"
            for state_slice in ("evidence", "agent")
            for method in (DIRECT, DEFAULT_CHANNEL)
        ),
        *CONTROL_CHANNELS,
    ]


def parse_channels(names: Iterable[str]) -> list[Channel]:
    return [Channel.from_name(name) for name in dict.fromkeys(names)]
