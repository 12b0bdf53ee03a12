"""Save and load belief questions and belief-tracking results."""

from collections.abc import Iterable
from contextlib import suppress

from car_core.beliefs import GIVEN, Beliefs, Question
from car_core.beliefs.provided import has_beliefs, load_provided_beliefs
from car_core.beliefs.question import load_file_question
from car_core.errors import InputError
from car_core.harness import Harness
from car_core.jobs.result_kind import ResultKind
from car_core.trace import Trace, compute_hash
from car_core.workspace import RunSummary, Workspace


def _count_samples(result: Beliefs) -> int:
    """Count the scored steps and, for the replay channel, the scored rollouts before them."""
    shares = (next(iter(s.before.shares.values()), None) for s in result.steps if s.scored)
    return result.scored + sum(share.trials for share in shares if share)


BELIEFS = ResultKind(
    "beliefs",
    Beliefs,
    is_partial=lambda result: result.partial or not result.scored,
    count_samples=_count_samples,
)
QUESTIONS = ResultKind("question", Question, is_partial=lambda _: False, count_samples=lambda _: 1)
PROPOSALS = ResultKind("proposal", Question, is_partial=lambda _: False, count_samples=lambda _: 1)


def save_question(workspace: Workspace, trace: Trace, question: Question) -> None:
    """Freeze `question`. The pages show only the results for a run's frozen question."""
    QUESTIONS.save(workspace, trace.id, "", question)


def load_question(workspace: Workspace, trace: Trace) -> Question | None:
    """Return the question saved for `trace`, or else the one in its source file."""
    return QUESTIONS.load_latest(workspace, trace.id) or load_file_question(trace)


def save_provided_beliefs(workspace: Workspace, results: Iterable[Beliefs]) -> None:
    """Store `results` that were read from a side file."""
    for result in results:
        key = compute_hash(result.channel, result.evaluator, result.asked)
        BELIEFS.save(workspace, result.run_id, key, result)


def load_beliefs(
    workspace: Workspace,
    trace: Trace,
    harness: Harness | None = None,
    question: Question | None = None,
) -> list[Beliefs]:
    """Return one result per channel and evaluator for `question`, by default the frozen one.

    Complete results come first, then newer ones. If `harness` is given, replay results from other
    harnesses are excluded.
    """
    question = question or load_question(workspace, trace)
    entries = BELIEFS.list_entries(workspace, trace.id)
    best_results: dict[tuple[str, str, str], Beliefs] = {}
    for entry in sorted(entries, key=lambda entry: BELIEFS.is_partial(entry.value)):
        result = entry.value
        matches_harness = harness is None or entry.harness in ("", harness.fingerprint)
        if matches_harness and (question is None or result.asked == question.key):
            best_results.setdefault((result.label, result.asked, entry.harness), result)
    results = list(best_results.values())
    is_in_file = has_beliefs(trace) and all(result.channel != GIVEN for result in results)
    # The file's beliefs are about the file's candidates, even if others were saved later.
    if (
        is_in_file
        and question
        and (embedded_question := load_file_question(trace))
        and embedded_question.ids == question.ids
    ):
        results.append(load_provided_beliefs(trace, question))
    return results


def load_beliefs_by_channel(
    workspace: Workspace, runs: Iterable[RunSummary]
) -> dict[str, list[Beliefs]]:
    """Return each run's best result, by channel. Runs that raise `InputError` are skipped."""
    channels: dict[str, list[Beliefs]] = {}
    for run in runs:
        if run.format == "asv" or BELIEFS.list_entries(workspace, run.id):
            with suppress(InputError):
                results = load_beliefs(workspace, workspace.load_trace(run.id, run.source))
                for channel, result in {b.channel: b for b in reversed(results)}.items():
                    channels.setdefault(channel, []).append(result)
    return channels
