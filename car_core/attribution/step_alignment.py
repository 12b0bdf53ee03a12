"""Infer an `Alignment` from finished rollouts, which tell a detour from a replacement."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from car_core.attribution.arrays import IntArray
from car_core.rollout.alignment import (
    TEXT_DETOUR,
    Alignment,
    Argument,
    Parameter,
    Signature,
    StepPattern,
    Tools,
    Turn,
)

type _Run = tuple[int, list[Signature]]
"""(start step, the signature of each turn)"""
type _Path = Sequence[int | None]
"""The recorded step of each turn, or None for an inserted one."""

# Edit costs. Any substitution is cheaper than two gaps, unless one of the gaps is a detour.
_REPEAT_COST = -30
_SAME_TOOLS_COST = 39
_SHARED_ARGUMENTS_DISCOUNT = 8
_OTHER_TOOLS_COST = 55
_GAP_COST = 30
_DETOUR_GAP_COST = 20

_MIN_INSERTIONS = 2
"""One insertion may be an error of the edit alignment."""
_DETOUR_INSERTED_SHARE = 0.4
"""Tools are detour tools if at least this share of their calls align with no recorded step."""
_MAX_DETOUR_REPEAT_SHARE = 0.5
"""A recorded step that more rollouts repeat is part of the task, whatever its tools."""
_MIN_DETOUR_WORD_Z_SCORE = 3
_VARIANCE_FLOOR = 0.5
"""Keeps a word that occurs once or twice from reaching that z-score."""
_MIN_PARAMETER_USES = 8
_FREE_DISTINCT_SHARE = 0.9
"""A parameter is free text if at least this share of its string values are distinct."""
_MIN_REPEATED_CALL_SHARE = 0.3
"""If fewer calls of a tool repeat a recorded call, its steps cannot be told apart."""
_MAX_AMBIGUOUS_STEP_SHARE = 2 / 3


class Redraw(NamedTuple):
    """The turns of a rollout that had the recorded context at `start_step` and forced no step."""

    start_step: int
    turns: tuple[Turn, ...]


@dataclass(frozen=True)
class InferredAlignment:
    alignment: Alignment
    detour_steps: frozenset[int]
    """Recorded steps that rollouts mostly omit, with tools that they insert elsewhere."""


def find_free_parameters(redraws: Sequence[Redraw]) -> tuple[Parameter, ...]:
    values: dict[Parameter, list[str]] = defaultdict(list)
    for redraw in redraws:
        for turn in redraw.turns:
            for tool, name, value in turn.get_signature().arguments:
                values[tool, name].append(value)
    return tuple(
        parameter
        for parameter, texts in sorted(values.items())
        if len(texts) >= _MIN_PARAMETER_USES
        and len(set(texts)) >= _FREE_DISTINCT_SHARE * len(texts)
        and all(text.startswith('"') for text in texts)
    )


def is_alignable(recorded_turns: Sequence[Turn], redraws: Sequence[Redraw]) -> bool:
    """Return False if most steps share a tool whose recorded calls `redraws` rarely repeat."""
    free_parameters = find_free_parameters(redraws)

    def get_identity(turn: Turn) -> Signature:
        signature = turn.get_signature(free_parameters)
        return signature if signature.arguments else turn.get_signature()

    recorded = [get_identity(turn) for turn in recorded_turns if turn.calls]
    sampled = Counter(get_identity(turn) for redraw in redraws for turn in redraw.turns)
    call_counts: Counter[Tools] = Counter()
    repeat_counts: Counter[Tools] = Counter()
    for signature, count in sampled.items():
        call_counts[signature.tools] += count
    for signature in set(recorded):
        repeat_counts[signature.tools] += sampled[signature]
    ambiguous_count = sum(
        step_count
        for tools, step_count in Counter(signature.tools for signature in recorded).items()
        if step_count > 1 and repeat_counts[tools] < _MIN_REPEATED_CALL_SHARE * call_counts[tools]
    )
    return ambiguous_count <= _MAX_AMBIGUOUS_STEP_SHARE * len(recorded)


def infer_alignment(recorded_turns: Sequence[Turn], redraws: Sequence[Redraw]) -> InferredAlignment:
    """`redraws` must have run to their end."""
    alignment = Alignment((), free_parameters=find_free_parameters(redraws))
    alignment = replace(
        alignment, detour_words=_find_detour_words(alignment, recorded_turns, redraws)
    )
    recorded = list(map(alignment.get_signature, recorded_turns))
    runs = [(r.start_step, list(map(alignment.get_signature, r.turns))) for r in redraws]
    paths, inserted_tools, detour_tools = _align_runs(recorded, runs)

    instances = [{signature} for signature in recorded]
    repeat_counts: Counter[int] = Counter()
    for (_, signatures), path in zip(runs, paths, strict=True):
        for signature, step in zip(signatures, path, strict=True):
            # After a change, other tools may belong to another branch of the task.
            if step is not None and signature.tools == recorded[step].tools:
                instances[step].add(signature)
                repeat_counts[step] += signature == recorded[step]
    detour_candidates = {
        step
        for step, signature in enumerate(recorded)
        if signature.tools in inserted_tools
        and repeat_counts[step] < _MAX_DETOUR_REPEAT_SHARE * sum(start <= step for start, _ in runs)
    } | {step for step, signature in enumerate(recorded) if signature == TEXT_DETOUR}
    optional_steps = {step for step in detour_candidates if recorded[step].tools in detour_tools}
    optional_steps |= detour_candidates & _find_omitted_steps(runs, paths)
    required_steps = sorted(set(range(len(recorded))) - optional_steps)
    for (start_step, signatures), path in zip(runs, paths, strict=True):
        # Up to its first required step, a run has the recorded context but for detours.
        first_step = next((step for step in required_steps if step >= start_step), len(recorded))
        for signature, step in zip(signatures, path, strict=True):
            if step is None or step < first_step:
                continue
            if step > first_step and detour_candidates.issuperset(range(first_step + 1, step)):
                optional_steps.add(first_step)
            else:  # a replacement, or a longer skip such as ending the run here
                instances[first_step].add(signature)
            break
    patterns = (
        StepPattern(signature, _generalize(instances[step], inserted_tools), step in optional_steps)
        for step, signature in enumerate(recorded)
    )
    return InferredAlignment(
        replace(alignment, steps=tuple(patterns), detour_tools=tuple(sorted(detour_tools))),
        frozenset(optional_steps & detour_candidates),
    )


def _find_omitted_steps(runs: Sequence[_Run], paths: Sequence[_Path]) -> set[int]:
    """Return the steps that most runs skip on their way to a later call."""
    balances: Counter[int] = Counter()
    for (next_step, signatures), path in zip(runs, paths, strict=True):
        for signature, step in zip(signatures, path, strict=True):
            if step is not None:
                balances.update(range(next_step, step) if signature.tools else ())
                balances[step] -= 1
                next_step = step + 1
    return set(+balances)


def _find_detour_words(
    alignment: Alignment, recorded_turns: Sequence[Turn], redraws: Sequence[Redraw]
) -> tuple[str, ...]:
    """Return words that tell inserted text turns from those that align with a recorded one."""
    word_counts = Counter(
        word for r in redraws for turn in r.turns if not turn.calls for word in turn.extract_words()
    )

    def get_signature(turn: Turn) -> Signature:
        if turn.calls:
            return alignment.get_signature(turn)
        words = sorted(word for word in turn.extract_words() if word_counts[word] > 1)
        return Signature((), tuple(("", "", word) for word in words))

    runs = [(redraw.start_step, list(map(get_signature, redraw.turns))) for redraw in redraws]
    if all(signature.tools for _, signatures in runs for signature in signatures[:-1]):
        return ()
    paths, _, _ = _align_runs(list(map(get_signature, recorded_turns)), runs)
    text_turns = [
        (turn.extract_words(), step is None)
        for redraw, path in zip(redraws, paths, strict=True)
        for turn, step in zip(redraw.turns, path, strict=True)
        if not turn.calls
    ]
    for redraw, path in zip(redraws, paths, strict=True):
        # A recorded turn that a rollout skips on its way to a later call is evidence too.
        call_steps = (s or 0 for turn, s in zip(redraw.turns, path, strict=True) if turn.calls)
        text_turns += [
            (frozenset(w for w in recorded_turns[step].extract_words() if word_counts[w] > 1), True)
            for step in range(redraw.start_step, max(call_steps, default=0))
            if not recorded_turns[step].calls and step not in path
        ]
    detour_words = []
    while word := _find_detour_word(text_turns):
        detour_words.append(word)
        text_turns = [text_turn for text_turn in text_turns if word not in text_turn[0]]
    return tuple(detour_words)


def _find_detour_word(text_turns: Sequence[tuple[frozenset[str], bool]]) -> str | None:
    """Return the best marker of insertion, if any. A text turn is (words, is inserted)."""
    counts = Counter(word for words, _ in text_turns for word in words)
    insertions = Counter(word for words, is_inserted in text_turns if is_inserted for word in words)
    rate = sum(is_inserted for _, is_inserted in text_turns) / max(len(text_turns), 1)
    z_scores = {
        word: (insertions[word] - rate * count)
        / math.sqrt(rate * (1 - rate) * count * (1 - count / len(text_turns)) + _VARIANCE_FLOOR)
        for word, count in sorted(counts.items())
        if insertions[word] >= _DETOUR_INSERTED_SHARE * count
    }
    word = max(z_scores, key=z_scores.__getitem__, default=None)
    return word if word and z_scores[word] > _MIN_DETOUR_WORD_Z_SCORE else None


def _generalize(
    instances: Collection[Signature], inserted_tools: Collection[Tools]
) -> tuple[Signature, ...]:
    """Return a pattern per tool set. Shared arguments tell it from a detour with the same tools."""
    patterns = []
    for tools in sorted({signature.tools for signature in instances}):
        shared = set.intersection(*(set(s.arguments) for s in instances if s.tools == tools))
        patterns.append(Signature(tools, tuple(sorted(shared)) if tools in inserted_tools else ()))
    return tuple(patterns)


def _align_runs(
    recorded: Sequence[Signature], runs: Sequence[_Run]
) -> tuple[Sequence[_Path], set[Tools], set[Tools]]:
    """Return each turn's step, the tools that were inserted, and those that mostly were."""
    if all(start_step + len(signatures) == len(recorded) for start_step, signatures in runs):
        return [range(start_step, len(recorded)) for start_step, _ in runs], set(), set()
    call_counts = Counter(signature.tools for _, signatures in runs for signature in signatures)
    aligner, detour_tools = _EditAligner(recorded), {TEXT_DETOUR.tools}
    for _ in range(2):  # the second pass knows the detour tools
        paths = [aligner.align(start, signatures, detour_tools) for start, signatures in runs]
        insertion_counts = Counter(
            signature.tools
            for (_, signatures), path in zip(runs, paths, strict=True)
            for signature, step in zip(signatures, path, strict=True)
            if step is None
        )
        inserted_tools = {t for t, count in insertion_counts.items() if count >= _MIN_INSERTIONS}
        detour_tools = {TEXT_DETOUR.tools} | {
            tools
            for tools in inserted_tools
            if insertion_counts[tools] >= _DETOUR_INSERTED_SHARE * call_counts[tools]
        }
    return paths, inserted_tools | detour_tools, detour_tools


class _EditAligner:
    """Finds the alignment with the least weighted edit distance (Needleman-Wunsch)."""

    def __init__(self, recorded: Sequence[Signature]) -> None:
        self._recorded = recorded
        self._steps_by_key: dict[Signature | Tools | Argument, list[int]] = defaultdict(list)
        for step, signature in enumerate(recorded):
            self._steps_by_key[signature].append(step)
            for key in (signature.tools, *signature.arguments):
                self._steps_by_key[key].append(step)

    def align(
        self, start_step: int, signatures: Sequence[Signature], detour_tools: Collection[Tools]
    ) -> list[int | None]:
        """Return the recorded step of each of `signatures`, or None for an inserted one."""

        def get_gap_cost(signature: Signature) -> int:
            return _DETOUR_GAP_COST if signature.tools in detour_tools else _GAP_COST

        skip_costs = np.cumsum([0, *map(get_gap_cost, self._recorded)])
        # totals[turn, step] is the least cost of aligning both suffixes.
        totals = np.empty((len(signatures) + 1, len(skip_costs)), np.int32)
        totals[-1] = skip_costs[-1] - skip_costs
        is_match = np.zeros(totals.shape, bool)
        for turn, signature in reversed(list(enumerate(signatures))):
            match_totals = totals[turn + 1, 1:] + self._compute_substitution_costs(signature)
            row = totals[turn + 1] + get_gap_cost(signature)
            row[:-1] = np.minimum(row[:-1], match_totals)
            totals[turn] = np.minimum.accumulate((row + skip_costs)[::-1])[::-1] - skip_costs
            is_match[turn, :-1] = totals[turn, :-1] == match_totals
        path: list[int | None] = []
        step = start_step
        while (turn := len(path)) < len(signatures):
            if is_match[turn, step]:
                path.append(step)
                step += 1
            elif totals[turn, step] == totals[turn + 1, step] + get_gap_cost(signatures[turn]):
                path.append(None)
            else:
                step += 1
        return path

    def _compute_substitution_costs(self, signature: Signature) -> IntArray:
        costs = np.full(len(self._recorded), _OTHER_TOOLS_COST)
        costs[self._steps_by_key[signature.tools]] = _SAME_TOOLS_COST
        for argument in signature.arguments:
            discount = _SHARED_ARGUMENTS_DISCOUNT // len(signature.arguments)
            costs[self._steps_by_key[argument]] -= discount
        costs[self._steps_by_key[signature]] = _REPEAT_COST
        return costs
