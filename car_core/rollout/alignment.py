"""Match a rollout's turns to recorded steps while it runs, across detours and omitted steps.

A single turn does not show whether it replaces a recorded step or precedes it. `Alignment` holds
that knowledge, which `attribution.step_alignment` infers from complete rollouts.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import astuple, dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from car_core.trace import Message, compute_hash, to_json
from car_core.trace.messages import parse_arguments

type Tools = tuple[str, ...]
"""The sorted tool names of a turn. Empty for a turn with only text."""
type Parameter = tuple[str, str]
"""(tool name, parameter name)"""
type Argument = tuple[str, str, str]
"""(tool name, parameter name, value as JSON)"""

_WORD = re.compile(r"\w+")
_LOOKAHEAD_STEPS = 3
"""A turn that repeats no recorded call can skip at most this many required steps."""


@dataclass(frozen=True)
class Signature:
    """The calls of a turn. As a pattern, it holds only the arguments that a turn must have."""

    tools: Tools
    arguments: tuple[Argument, ...] = ()

    def matches(self, other: Signature) -> bool:
        return self.tools == other.tools and set(self.arguments) <= set(other.arguments)


TEXT_DETOUR = Signature(("",))


class Turn(NamedTuple):
    """The parts of an assistant message that alignment reads."""

    calls: tuple[tuple[str, str], ...]
    """(tool name, raw arguments) of each call."""
    text: str

    @classmethod
    def from_message(cls, message: Message) -> Turn:
        functions = (call["function"] for call in message.get("tool_calls") or ())
        texts = filter(None, (message.get("reasoning_content"), message.get("content")))
        return cls(
            tuple((f["name"], f["arguments"]) for f in functions), "\n".join(map(str, texts))
        )

    def get_signature(self, free_parameters: tuple[Parameter, ...] = ()) -> Signature:
        return _compute_signature(self.calls, free_parameters)

    def extract_words(self, free_parameters: tuple[Parameter, ...] = ()) -> frozenset[str]:
        """Return the words of the text and of the arguments for `free_parameters`."""
        values = (a[2] for a in self.get_signature().arguments if a[:2] in free_parameters)
        return frozenset(_WORD.findall(" ".join([self.text, *values]).casefold()))


@lru_cache(maxsize=4096)
def _compute_signature(
    calls: tuple[tuple[str, str], ...], free_parameters: tuple[Parameter, ...]
) -> Signature:
    arguments = []
    for tool, raw_arguments in calls:
        parsed = parse_arguments(raw_arguments)
        for name, value in ({"": raw_arguments} if parsed is None else parsed).items():
            if (tool, name) not in free_parameters:
                arguments.append((tool, name, to_json(value, sort=True).decode()))
    return Signature(tuple(sorted(tool for tool, _ in calls)), tuple(sorted(arguments)))


@dataclass(frozen=True)
class StepPattern:
    """How to recognize one recorded step in a rollout."""

    signature: Signature
    alternatives: tuple[Signature, ...] = ()
    """Patterns of the other actions that take this step's position."""
    is_optional: bool = False
    """The agent sometimes omits this step. If the step is forced, it is then inserted."""
    required_words: tuple[str, ...] | None = None
    """If set, forcing holds only the wording: it applies only to a turn with `signature` and these
    words, so it cannot overrule what an earlier decision changed."""

    def matches(self, signature: Signature) -> bool:
        return any(pattern.matches(signature) for pattern in self.alternatives)


@dataclass(frozen=True)
class Alignment:
    steps: tuple[StepPattern, ...]
    detour_tools: tuple[Tools, ...] = ()
    """Tools that the agent mostly calls in addition to the recorded steps."""
    free_parameters: tuple[Parameter, ...] = ()
    """Parameters whose text never repeats. They count as wording."""
    detour_words: tuple[str, ...] = ()
    """Words that mark a turn with only text as a detour, such as a question to the user."""

    def get_signature(self, turn: Turn) -> Signature:
        is_text_detour = not (turn.calls or turn.extract_words().isdisjoint(self.detour_words))
        return TEXT_DETOUR if is_text_detour else turn.get_signature(self.free_parameters)

    @cached_property
    def key(self) -> str:
        return compute_hash(astuple(self))

    def can_force(self, step: int, turn: Turn) -> bool:
        """Return True if forcing `step` replaces `turn`, which is aligned with it."""
        pattern = self.steps[step]
        return pattern.required_words is None or (
            self.get_signature(turn) == pattern.signature
            and turn.extract_words(self.free_parameters).issuperset(pattern.required_words)
        )


class StepMatch(NamedTuple):
    step: int | None
    """None for a detour."""
    is_forced: bool = False
    """The recorded action replaces the turn."""


class StepAligner:
    """Aligns the turns of one rollout, in order."""

    def __init__(
        self, alignment: Alignment, start_step: int, forced_steps: Collection[int] = ()
    ) -> None:
        self._alignment, self._forced_steps = alignment, forced_steps
        self.next_step = start_step

    def align_turn(self, turn: Turn) -> StepMatch:
        alignment = self._alignment
        step = self._find_step(alignment.get_signature(turn))
        if step is None:
            return StepMatch(None)
        for skipped_step in range(self.next_step, step):
            pattern = alignment.steps[skipped_step]
            if not pattern.is_optional:
                break
            if skipped_step in self._forced_steps and pattern.required_words is None:
                step = skipped_step
                break
        self.next_step = step + 1
        return StepMatch(step, step in self._forced_steps and alignment.can_force(step, turn))

    def _find_step(self, signature: Signature) -> int | None:
        patterns = self._alignment.steps
        candidates = list(self._iter_steps(0))
        for step in candidates:
            if patterns[step].signature == signature:
                return step
        for step in candidates:
            if patterns[step].matches(signature):
                return step
        if signature.tools in self._alignment.detour_tools:
            return None
        # The rollout has omitted a required step, or replaced it with an unknown action.
        nearby_steps = list(self._iter_steps(_LOOKAHEAD_STEPS))
        for step in range(self.next_step, len(patterns)) if signature.tools else nearby_steps:
            if patterns[step].signature == signature and not patterns[step].is_optional:
                return step
        for step in nearby_steps:
            pattern = patterns[step]
            has_same_tools = pattern.signature.tools == signature.tools
            if has_same_tools and pattern.matches(signature) and not pattern.is_optional:
                return step
        return None

    def _iter_steps(self, max_skipped_count: int) -> Iterator[int]:
        """Yield the steps reached by skipping at most `max_skipped_count` required steps."""
        patterns, skipped_count = self._alignment.steps, 0
        for step in range(self.next_step, len(patterns)):
            yield step
            skipped_count += not patterns[step].is_optional
            if skipped_count > max_skipped_count:
                return
