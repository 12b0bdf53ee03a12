"""Estimate the belief before step k from the outcome frequencies of `do_resample(k)` rollouts."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from car_core.beliefs.metrics import to_log_scores
from car_core.beliefs.question import (
    MAX_CANDIDATES,
    Candidate,
    Question,
    build_label_question,
    get_outcome_labels,
)
from car_core.beliefs.values import REPLAY, SHARED_ROLLOUTS_NOTE, Beliefs, Reading
from car_core.defaults import DEFAULT_ROLLOUTS
from car_core.errors import InputError
from car_core.harness import Harness, Judge
from car_core.rollout import Plan, Rollout
from car_core.rollout.cost_estimate import CostEstimate
from car_core.rollout.replayer import Replayer
from car_core.rollout.scheduler import (
    MAX_ROLLOUTS,
    RolloutRequest,
    RolloutScheduler,
    list_started_results,
)
from car_core.stats.proportions import Rate

SCRIPTED_ROLLOUTS = 100
OTHER_CANDIDATE = "other"

_PSEUDOCOUNT = 0.5

_RolloutsByState = list[list[Rollout | None]]
"""For each state, its rollouts in launch order. None marks a rollout in progress."""


def get_default_rollout_count(harness: Harness) -> int:
    return SCRIPTED_ROLLOUTS if harness.scripted else DEFAULT_ROLLOUTS


def count_stored_rollouts(replayer: Replayer, seed: int = 0) -> list[int]:
    return [
        replayer.count_stored(Plan(start_step), seed) for start_step in _get_state_indices(replayer)
    ]


def estimate_replay_cost(
    replayer: Replayer, rollouts: int | None = None, seed: int = 0
) -> CostEstimate:
    """Estimate the cost of the rollouts that are not stored yet."""
    rollouts = rollouts or get_default_rollout_count(replayer.harness)
    missing_counts = (max(0, rollouts - count) for count in count_stored_rollouts(replayer, seed))
    calls = sum(
        n * replayer.estimate_calls_per_rollout(start_step)
        for start_step, n in enumerate(missing_counts)
        if n
    )
    return replayer.estimate_cost(calls)


async def compute_replay_beliefs(
    replayer: Replayer,
    question: Question | None = None,
    rollouts: int | None = None,
    seed: int = 0,
    *,
    stored_only: bool = False,
    report: Callable[[Callable[[], Beliefs], float], None] | None = None,
) -> Beliefs:
    """Compute beliefs from rollouts. If `question` is None, the outcome labels are the candidates.

    If `stored_only` is True, use only the rollouts already stored in the workspace.
    """
    replayer.trace.get_step(0)
    session, states = replayer.session, _get_state_indices(replayer)
    rollouts = get_default_rollout_count(replayer.harness) if rollouts is None else rollouts
    if not 1 <= rollouts <= MAX_ROLLOUTS:
        raise InputError(f"rollouts must be between 1 and {MAX_ROLLOUTS:,}, got {rollouts}.")
    requested_counts = (
        count_stored_rollouts(replayer, seed) if stored_only else [rollouts] * len(states)
    )
    is_outcome_fixed = not isinstance(replayer.harness.scorer, Judge)
    if is_outcome_fixed:
        requested_counts[-1] = 1  # the recorded outcome, which varies only under a Judge
    requests_by_state: list[list[RolloutRequest]] = [[] for _ in states]

    def iter_requests() -> Iterator[RolloutRequest]:
        # Round-robin over states, so that a job that stops early has sampled every step.
        for index in range(max(requested_counts)):
            for start_step in reversed(states):
                if index < requested_counts[start_step]:
                    request = RolloutRequest(replayer, Plan(start_step), index, seed)
                    requests_by_state[start_step].append(request)
                    yield request

    def build_result() -> Beliefs:
        rollouts_by_state = list(map(list_started_results, requests_by_state))
        completed_count = sum(
            r is not None and r.status != "cut_off" for arm in rollouts_by_state for r in arm
        )
        partial = stored_only or completed_count < sum(requested_counts)
        return _build_beliefs(
            replayer,
            question,
            rollouts_by_state,
            partial=partial,
            is_outcome_fixed=is_outcome_fixed,
        )

    finished_count, total = 0, sum(requested_counts)
    async for _ in RolloutScheduler(session).iter_completed(iter_requests()):
        finished_count += 1
        (report or session.report_progress)(build_result, finished_count / total)
    return build_result()


def _get_state_indices(replayer: Replayer) -> range:
    return range(len(replayer.trace.steps) + 1)


def _build_beliefs(
    replayer: Replayer,
    provided_question: Question | None,
    rollouts_by_state: _RolloutsByState,
    *,
    partial: bool,
    is_outcome_fixed: bool,
) -> Beliefs:
    finished = [rollout for arm in rollouts_by_state for rollout in arm if rollout is not None]
    classifier = (
        _LabelClassifier(replayer, finished)
        if provided_question is None
        else _CandidateClassifier(replayer, provided_question)
    )
    counts = [
        Counter(classifier.classify_rollout(r) for r in arm if r and r.outcome)
        for arm in rollouts_by_state
    ]
    unknown_counts = [
        len(arm) - count.total() for arm, count in zip(rollouts_by_state, counts, strict=True)
    ]
    if is_outcome_fixed:
        # Match the previous state's sample size, or the pseudocount alone would change the belief.
        copies = next((count.total() for count in counts[-2::-1] if count), 0)
        counts[-1] = Counter(dict.fromkeys(counts[-1], copies))
    question, notes = classifier.question, [SHARED_ROLLOUTS_NOTE]
    if OTHER_CANDIDATE not in question.ids and any(count[OTHER_CANDIDATE] for count in counts):
        question = replace(question, candidates=(*question.candidates, Candidate(OTHER_CANDIDATE)))
        notes.insert(
            0, f"Rollouts that ended on no listed candidate are counted as “{OTHER_CANDIDATE}”."
        )
    readings = [
        _build_reading(question, arm, count, unknown_count, partial)
        for arm, count, unknown_count in zip(rollouts_by_state, counts, unknown_counts, strict=True)
    ]
    if is_outcome_fixed and readings[-1].shares:
        fixed_sample_shares = {
            name: replace(rate, sequential=False) for name, rate in readings[-1].shares.items()
        }
        readings[-1] = replace(readings[-1], shares=fixed_sample_shares)
    provenance = replayer.build_provenance(
        [r for r in finished if r.keep < len(rollouts_by_state) - 1]
    )
    agent, *caveats = provenance.labels
    beliefs = Beliefs.from_readings(
        replayer.trace, question, REPLAY, agent, list(pairwise(readings))
    )
    return replace(
        beliefs,
        run_id=replayer.run_id,
        asked=provided_question.key if provided_question else "",
        spend=replayer.session.spend,
        partial=partial,
        notes=[*provenance.problem_sentences, *notes],
        basis=" · ".join([f"{provenance.rollouts:,} rollouts", *caveats]),
    )


def _build_reading(
    question: Question,
    arm: Sequence[Rollout | None],
    counts: Counter[str],
    unknown_count: int,
    sequential: bool,
) -> Reading:
    if not (total := counts.total()):
        return Reading(problem=next((r.problem for r in arm if r and r.problem), ""))
    smoothed_total = total + _PSEUDOCOUNT * len(question.ids)
    belief = {name: (counts[name] + _PSEUDOCOUNT) / smoothed_total for name in question.ids}
    shares = {name: Rate(counts[name], total, unknown_count, sequential) for name in question.ids}
    return Reading(belief, to_log_scores(belief), shares=shares)


class _LabelClassifier:
    """Classifies rollouts by outcome label. All passing labels merge into the gold candidate."""

    def __init__(self, replayer: Replayer, rollouts: Sequence[Rollout]) -> None:
        label_counts = Counter((r.outcome.name, r.outcome.passed) for r in rollouts if r.outcome)
        labels = [label for label, _ in label_counts.most_common()]
        labels += [
            label
            for label in get_outcome_labels(replayer.harness).items()
            if label not in label_counts
        ]
        self._gold = " or ".join(sorted(name for name, passes in labels if passes)) or "passed"
        failing = [name for name, passes in labels if not passes] or ["failed"]
        max_failing_labels = MAX_CANDIDATES - 1 - (len(failing) >= MAX_CANDIDATES)
        self._failing = {
            n: f"{n} (failed)" if n == self._gold else n for n in failing[:max_failing_labels]
        }
        passes = dict.fromkeys(self._failing.values(), False) | {self._gold: True}
        self.question = build_label_question(replayer.trace, passes)

    def classify_rollout(self, rollout: Rollout) -> str:
        name = rollout.outcome.name if rollout.outcome else ""
        return self._gold if rollout.passed else self._failing.get(name, OTHER_CANDIDATE)


class _CandidateClassifier:
    """Classifies a rollout by outcome label, or else by the only candidate in its last reply."""

    def __init__(self, replayer: Replayer, question: Question) -> None:
        self.question, self._trace = question, replayer.trace
        self._id_by_alias = {
            w.casefold(): c.id for c in question.candidates for w in (str(c), c.text, c.id) if w
        }
        # Longest first, so that "not supported" is not also read as "supported".
        aliases = sorted(self._id_by_alias, key=len, reverse=True)
        self._alias_pattern = re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, aliases))})(?!\w)")

    def classify_rollout(self, rollout: Rollout) -> str:
        if rollout.outcome and (
            candidate_id := self._id_by_alias.get(rollout.outcome.name.casefold())
        ):
            return candidate_id
        response_texts = (
            turn["content"] for turn in reversed(rollout.turns) if turn.get("content")
        )
        answer = next(response_texts, "") if rollout.messages else self._trace.answer
        mentioned_ids = {
            self._id_by_alias[alias] for alias in self._alias_pattern.findall(answer.casefold())
        }
        return mentioned_ids.pop() if len(mentioned_ids) == 1 else OTHER_CANDIDATE
