"""Group many runs by the kind of step that lost each."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from car_core.attribution.decisive import DecisiveStep
from car_core.attribution.results import Commitment
from car_core.attribution.verdict import Cause
from car_core.harness import Harness
from car_core.runtime.budget import UsageTotals
from car_core.text import format_count, inflect
from car_core.trace import Step, Trace, describe_action

_TOKEN_PATTERN = re.compile(r"[^\W\d_]+(?:['’][^\W\d_]+)?|\d+|[^\w\s]")
_MAX_PHRASE_WORDS = 6
_SIMULATOR_ANSWER_LABEL = "a simulator's answer"
_REFUSED_LABEL = "could not be attributed"
_PENDING_LABEL = "not attributed yet"
_LABELS_BY_STATUS = {
    "systematic": "systematic, with no step to blame",
    "gradual": "lost gradually, with no single step to blame",
    "not_faithful": "not replayed faithfully by this harness",
    "not_reproduced": "not reproduced by this model",
    "unsettled": "not settled within the budget",
}

_STEM_LENGTH = 6
"""Words are compared by this many leading characters, so that inflections match."""
_PHRASE_LENGTH_DIVISOR = 20
"""Each word adds 5% to a phrase's score, so the longer of two equally common phrases wins."""
_MAX_SCANNED_CHARACTERS = 2000
"""Bounds the number of phrases extracted from a long reply."""
_MAX_STOP_WORD_LENGTH = 3
"""A phrase may not end in a word this short, which excludes "if you can" and the like."""


@dataclass(frozen=True)
class RunCause:
    run_id: str
    title: str
    cause: Cause | None = None
    """None if the run has not been processed yet, or could not be attributed."""
    action: str = ""
    """The step that the verdict names, on one line."""
    problem: str = ""
    """The reason why the run could not be attributed."""

    @classmethod
    def from_cause(cls, trace: Trace, cause: Cause | None) -> RunCause:
        step = cause.step if cause else None
        action = "" if step is None else describe_action(trace.steps[step].message)
        return cls(trace.id, trace.title, cause, action)

    @property
    def decisive(self) -> DecisiveStep | None:
        return self.cause.decisive if self.cause else None

    @property
    def commitment(self) -> Commitment | None:
        return self.cause.commitment if self.cause else None

    @property
    def is_examined(self) -> bool:
        """True once the search has drawn a rollout of this run, or has refused the run."""
        verdict = self.cause.verdict if self.cause else None
        return bool(self.problem or (verdict and (verdict.rollouts or not verdict.partial)))


@dataclass(frozen=True)
class CauseGroup:
    label: str
    """Such as "a call to issue_refund" or "a reply that leads to issue_refund"."""
    run_ids: tuple[str, ...]
    has_step: bool
    of: int
    """The denominator: the runs examined, or all runs for the group of unexamined ones."""
    of_noun: str = "failure"
    """What `of` counts."""

    @property
    def sentence(self) -> str:
        count = len(self.run_ids)
        share = f"{count} of {format_count(self.of, self.of_noun)}"
        if self.has_step:
            return f"{share} {inflect(count, 'was', 'were')} lost at {self.label}."
        return f"{share}: {self.label}."


@dataclass(frozen=True, repr=False)
class Causes:
    runs: tuple[RunCause, ...]
    groups: tuple[CauseGroup, ...]
    """Groups with a decisive step first, largest first. Each run is in exactly one."""
    spend: UsageTotals = field(default_factory=UsageTotals)
    partial: bool = False
    calls_needed: int = 0

    @property
    def sentence(self) -> str:
        return self.groups[0].sentence if self.groups else "There is no failed run to attribute."

    def __repr__(self) -> str:
        return f"<Causes: {self.sentence}>"


def group_causes(
    pairs: Sequence[tuple[Trace, Harness]], runs: Sequence[RunCause]
) -> tuple[CauseGroup, ...]:
    """Group tool calls by tool name, and replies by the next write call.

    The label of a group of replies quotes a phrase that most of them contain.
    """
    members: dict[tuple[bool, str], list[str]] = defaultdict(list)
    replies: dict[str, list[tuple[Trace, Step]]] = defaultdict(list)
    for (trace, harness), run in zip(pairs, runs, strict=True):
        cause = run.cause
        if cause is None or not run.is_examined:
            members[False, _REFUSED_LABEL if run.problem else _PENDING_LABEL].append(run.run_id)
        elif cause.step is None:
            members[False, _LABELS_BY_STATUS[cause.status]].append(run.run_id)
        elif isinstance(cause.verdict, Commitment) and cause.verdict.answer_to_blame:
            members[True, _SIMULATOR_ANSWER_LABEL].append(run.run_id)
        elif calls := trace.steps[cause.step].calls:
            names = " and ".join(sorted({call.name for call in calls}))
            members[True, f"a call to {names}"].append(run.run_id)
        else:
            replies[_describe_reply(trace, harness, cause.step)].append(
                (trace, trace.steps[cause.step])
            )
    for label, grouped_replies in replies.items():
        members[True, label + _format_common_phrase(grouped_replies, label)] = [
            trace.id for trace, _ in grouped_replies
        ]
    examined_count = sum(run.is_examined for run in runs)
    is_all_failed = all(
        trace.passed is False or run.cause for (trace, _), run in zip(pairs, runs, strict=True)
    )
    noun = "failure" if is_all_failed else "run"
    groups = []
    for (has_step, label), run_ids in members.items():
        if label == _PENDING_LABEL or examined_count == len(runs):
            groups.append(CauseGroup(label, tuple(run_ids), has_step, len(runs), noun))
        else:
            examined_noun = "examined failure"
            groups.append(
                CauseGroup(label, tuple(run_ids), has_step, examined_count, examined_noun)
            )
    return tuple(sorted(groups, key=lambda group: (not group.has_step, -len(group.run_ids))))


def _describe_reply(trace: Trace, harness: Harness, step: int) -> str:
    later_writes = (
        call.name
        for other in trace.steps[step + 1 :]
        for call in other.calls
        if trace.get_call_kind(call, harness.kinds) in ("write", "unknown")
    )
    if write := next(later_writes, None):
        return f"a reply that leads to {write}"
    return "the final answer" if step == len(trace.steps) - 1 else "a reply"


def _format_common_phrase(replies: list[tuple[Trace, Step]], label: str) -> str:
    """Return a label suffix quoting a phrase common in `replies` and rare in their runs' other
    replies, or "".
    """
    other_replies = [s for trace, step in replies for s in trace.steps if s.text and s is not step]
    background_counts = Counter(
        phrase for step in other_replies for phrase in _extract_phrases(step.text)
    )
    counts = Counter(phrase for _, step in replies for phrase in _extract_phrases(step.text))
    topic = {
        word[:_STEM_LENGTH] for word in _TOKEN_PATTERN.findall(label.rpartition(" ")[2].casefold())
    }

    def score_phrase(phrase: str) -> tuple[float, str]:
        words = phrase.split()
        rarity = 1 - background_counts[phrase] / max(len(other_replies), 1)
        is_on_topic = any(word[:_STEM_LENGTH] in topic for word in words)
        return counts[phrase] * rarity**2 * (2 if is_on_topic else 1) * (
            1 + len(words) / _PHRASE_LENGTH_DIVISOR
        ), phrase

    common_phrases = [
        phrase for phrase, count in counts.items() if count >= max(2, len(replies) / 2)
    ]
    if not common_phrases:
        return ""
    best_phrase = max(common_phrases, key=score_phrase)
    return (
        f" ({'all' if counts[best_phrase] == len(replies) else counts[best_phrase]} "
        f"say “{best_phrase}”)"
    )


def _extract_phrases(text: str) -> set[str]:
    """Return the phrases of 2 to 6 words in `text` that do not end in a short word."""
    words = _TOKEN_PATTERN.findall(text[:_MAX_SCANNED_CHARACTERS].casefold())
    ngrams = (
        words[start : start + length]
        for length in range(2, _MAX_PHRASE_WORDS + 1)
        for start in range(len(words) - length + 1)
    )
    return {
        " ".join(ngram)
        for ngram in ngrams
        if len(ngram[-1]) > _MAX_STOP_WORD_LENGTH and all(word[0].isalpha() for word in ngram)
    }
