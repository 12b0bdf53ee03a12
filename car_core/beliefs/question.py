"""Build and validate the question that a run answers, with its fixed set of candidates."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from car_core.errors import InputError
from car_core.harness import Harness, Judge, Rules
from car_core.importers.values import as_dict, as_list
from car_core.trace import Trace, compute_hash, truncate_text

MAX_CANDIDATES = 10


@dataclass(frozen=True)
class Candidate:
    id: str
    text: str = ""

    def __str__(self) -> str:
        return self.id if self.text in ("", self.id) else f"{self.id}: {self.text}"


@dataclass(frozen=True)
class Question:
    text: str
    candidates: tuple[Candidate, ...]
    gold: str | None = None
    """The id of the correct candidate. Used only by the metrics, never in prompts."""
    origin: str = "you"
    """The source of the candidates, displayed after the word "from"."""

    @property
    def ids(self) -> list[str]:
        return [candidate.id for candidate in self.candidates]

    @property
    def key(self) -> str:
        return compute_hash(self.text, list(map(str, self.candidates)), self.gold)


CandidatesLike = Question | Mapping[str, str] | Sequence[str] | str
_LocatedCandidates = Iterable[tuple[str, Candidate]]


def get_asv_record(trace: Trace) -> Mapping[str, Any] | None:
    """Return the `asv.v1` trajectory that `trace` was loaded from, or None."""
    record = as_dict(trace.metadata.get("asv"))
    steps = as_list(record.get("steps"))
    is_valid = record and len(steps) == len(trace.steps) and all(isinstance(s, dict) for s in steps)
    return record if is_valid else None


def format_trace_location(trace: Trace) -> str:
    """Return the source file and the line (or title) of `trace`, for error messages."""
    return f"{trace.source or 'The file'}, {trace.metadata.get('asv_line') or trace.title}"


def load_file_question(trace: Trace) -> Question | None:
    """Load the question from an `asv.v1` task, or from `candidates` and `gold` in the metadata."""
    if record := get_asv_record(trace):
        space = as_dict(as_dict(record.get("task")).get("candidate_space"))
        raw_candidates, gold = space.get("candidates"), space.get("gold_candidate_id")
    else:
        raw_candidates, gold = trace.metadata.get("candidates"), trace.metadata.get("gold")
        # Some logs use the `candidates` key for other data, such as alternative replies.
        texts = (
            raw_candidates.values()
            if isinstance(raw_candidates, dict)
            else as_list(raw_candidates) or [None]
        )
        if not all(isinstance(text, str) for text in texts):
            return None
    if not raw_candidates:
        return None
    location = format_trace_location(trace)
    if not isinstance(raw_candidates, list | dict):
        raise InputError(f"{location}: `candidates` must be a list. Correct it and load it again.")
    entries = (
        raw_candidates.items()
        if isinstance(raw_candidates, dict)
        else map(_parse_candidate_entry, raw_candidates)
    )
    located_candidates = [
        (location, Candidate(_to_stripped_text(name), _to_stripped_text(text)))
        for name, text in entries
    ]
    return _validate_question(
        trace.request, located_candidates, _to_stripped_text(gold) or None, "the file", location
    )


def build_question(trace: Trace, candidates: CandidatesLike, gold: str | None = None) -> Question:
    """Build a question from a `Question`, an id-to-text mapping, or `id` / `id: text` lines."""
    if isinstance(candidates, Question):
        located_candidates = [(f"Candidate {n}", c) for n, c in enumerate(candidates.candidates, 1)]
        return _validate_question(
            candidates.text, located_candidates, gold or candidates.gold, candidates.origin
        )
    if isinstance(candidates, Mapping):
        noun, entries = "Candidate", list(candidates.items())
    else:
        is_text = isinstance(candidates, str)
        lines = candidates.splitlines() if isinstance(candidates, str) else candidates
        noun = "Line" if is_text else "Candidate"
        entries = [str(line).partition(": ")[::2] for line in lines]
    located_candidates = [
        (f"{noun} {number}", Candidate(_to_stripped_text(name), _to_stripped_text(text)))
        for number, (name, text) in enumerate(entries, 1)
        if _to_stripped_text(name) or _to_stripped_text(text)
    ]
    return _validate_question(trace.request, located_candidates, gold, "you")


def get_outcome_labels(harness: Harness) -> dict[str, bool]:
    """Map each label of `harness.outcome` to whether it passes. Empty for a function outcome."""
    outcome = harness.outcome
    if isinstance(outcome, Judge):
        return dict(outcome.labels)
    if isinstance(outcome, Rules):
        failures = {rule.label or "failed": False for rule in outcome.rules}
        return failures | {outcome.passed_label or "passed": True}
    return {}


def build_label_question(trace: Trace, labels: Mapping[str, bool]) -> Question:
    """Build a question from `labels`, sorted so that their order does not reveal the gold."""
    passing = [name for name, passes in labels.items() if passes]
    candidates = tuple(Candidate(name) for name in sorted(labels))
    gold = passing[0] if len(passing) == 1 else None
    return Question(trace.request, candidates, gold, "the outcome labels")


def create_no_candidates_error(trace: Trace, hint: str) -> InputError:
    return InputError(f"“{truncate_text(trace.title, 60)}” has no candidate answers. {hint}")


def _validate_question(
    text: str,
    located_candidates: _LocatedCandidates,
    gold: str | None,
    origin: str,
    location: str = "",
) -> Question:
    candidates_by_id: dict[str, Candidate] = {}
    texts: set[str] = set()
    for candidate_location, candidate in located_candidates:
        name, normalized_text = (
            truncate_text(candidate.id, 40),
            (candidate.text or candidate.id).casefold(),
        )
        if not candidate.id:
            raise InputError(
                f"{candidate_location}: a candidate has no id. Give each a short name."
            )
        if candidate.id.casefold() in candidates_by_id or normalized_text in texts:
            raise InputError(
                f"{candidate_location}: the candidate “{name}” is a duplicate. List each once."
            )
        if len(candidates_by_id) == MAX_CANDIDATES:
            raise InputError(
                f"{candidate_location}: too many candidates, from “{name}” on. "
                f"At most {MAX_CANDIDATES} can "
                "be scored, so merge the unlikely ones into one."
            )
        candidates_by_id[candidate.id.casefold()] = candidate
        texts.add(normalized_text)
    question = Question(text, tuple(candidates_by_id.values()), None, origin)
    message_prefix = f"{location}: the" if location else "The"
    if not candidates_by_id:
        raise InputError(f"{message_prefix} list of candidates is empty. Give two or more.")
    if gold is not None and gold not in question.ids:
        raise InputError(
            f"{message_prefix} gold answer “{truncate_text(gold, 40)}” is not a candidate. "
            f"Use one of: {truncate_text(', '.join(question.ids), 200)}."
        )
    return replace(question, gold=gold)


def _parse_candidate_entry(entry: object) -> tuple[object, object]:
    return (entry.get("id"), entry.get("text")) if isinstance(entry, dict) else (entry, "")


def _to_stripped_text(value: object) -> str:
    return "" if value is None else str(value).strip()
