"""Compare the actions of rollouts with the recorded ones, across detours and one-off tokens."""

import re
import sys
from collections import Counter
from collections.abc import Sequence
from difflib import SequenceMatcher

import numpy as np

from car_core.attribution.arrays import IntArray

type Signature = tuple[str, ...]

UNOBSERVED, REPEATED, DELAYED, OMITTED = range(4)
"""What a rollout did with a recorded action. DELAYED is repeated after an inserted action."""

_TOKEN = re.compile(r"\w+|[^\w\s\"]")
_MAX_OMITTED_STEPS = 3
"""A rollout that omits more consecutive steps has diverged, and says nothing about the rest."""


class ActionMatcher:
    """Two actions are the same if they differ only in tokens that no other turn contains.

    Such tokens are identifiers, timestamps and the like, which make every free-form command unique.
    """

    def __init__(self, recorded_actions: Sequence[str]) -> None:
        self._recorded_actions = recorded_actions
        self._tokens: dict[str, Signature] = {}
        self._turn_counts: Counter[str] = Counter()
        self.add_actions(recorded_actions)

    def add_actions(self, actions: Sequence[str]) -> None:
        """Count the tokens of `actions`. The other methods accept only actions added here."""
        for action in actions:
            if action not in self._tokens:
                self._tokens[action] = tuple(map(sys.intern, _TOKEN.findall(action)))
            self._turn_counts.update(set(self._tokens[action]))

    def compute_signature(self, action: str) -> Signature:
        counts = self._turn_counts
        return tuple([token for token in self._tokens[action] if counts[token] > 1])

    def match_rollouts(self, rollouts: Sequence[tuple[int, Sequence[str]]]) -> IntArray:
        """Return a code per rollout and recorded step. A rollout is (start step, actions)."""
        distinct_actions = set(self._recorded_actions).union(*(actions for _, actions in rollouts))
        hashes = {action: hash(self.compute_signature(action)) for action in distinct_actions}
        recorded = [hashes[action] for action in self._recorded_actions]
        codes = np.full((len(rollouts), len(recorded)), UNOBSERVED)
        for row, (start, actions) in zip(codes, rollouts, strict=True):
            _write_codes(row[start:], recorded[start:], [hashes[action] for action in actions])
        return codes


def _write_codes(codes: IntArray, recorded: list[int], sampled: list[int]) -> None:
    previous_tag = ""
    for tag, _, _, start, end in SequenceMatcher(None, sampled, recorded).get_opcodes():
        if tag == "equal":
            codes[start:end] = REPEATED
            if previous_tag == "delete":  # turns of `sampled` that `recorded` lacks
                codes[start] = DELAYED
        else:
            codes[start : min(end, start + _MAX_OMITTED_STEPS)] = OMITTED
        previous_tag = tag
