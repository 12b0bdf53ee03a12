"""Resolve a user's arguments to a channel, a question per run, and a belief job."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from car_core.beliefs import GIVEN, REPLAY, Beliefs, Question
from car_core.beliefs.channels import DEFAULT_CHANNEL, Channel
from car_core.beliefs.provided import SideFile, has_beliefs, load_provided_beliefs, read_side_file
from car_core.beliefs.question import (
    CandidatesLike,
    build_label_question,
    build_question,
    create_no_candidates_error,
    get_outcome_labels,
    load_file_question,
)
from car_core.beliefs.states import DEFAULT_STATE_CHARACTERS
from car_core.errors import InputError
from car_core.harness import Harness
from car_core.jobs.beliefs import ReplayBeliefsJob, ScoreBeliefsJob, load_or_derive_replay_beliefs
from car_core.jobs.beliefs_results import load_beliefs, load_question
from car_core.jobs.harnesses import HarnessLike, as_harness, get_default_harness
from car_core.jobs.runner import JobRun
from car_core.models import ModelLike, as_model
from car_core.trace import Trace
from car_core.workspace import Workspace

_NO_CANDIDATES_HINT = (
    "List them (--candidate), have the model propose some (--propose), "
    "or use the replay channel, which finds its own."
)


@dataclass(frozen=True)
class BeliefInputs:
    """The arguments that select the question of a run. Explicit ones are frozen with the result."""

    harness: HarnessLike = None
    candidates: CandidatesLike | None = None
    gold: str | None = None
    workspace: Workspace | None = None

    def build_replay_job(
        self, trace: Trace, rollouts: int | None = None, seed: int = 0
    ) -> ReplayBeliefsJob:
        harness, question = as_harness(self.harness, trace), self._find_explicit_question(trace)
        return ReplayBeliefsJob(trace, harness, question, rollouts, seed, self._is_explicit)

    def build_scoring_job(
        self,
        traces: Sequence[Trace],
        model: ModelLike,
        channel_names: Sequence[str] | None,
        state_limit: int = DEFAULT_STATE_CHARACTERS,
        allow_leaks: bool = False,
    ) -> ScoreBeliefsJob:
        questions = [(trace, self._resolve_question(trace)) for trace in traces]
        return ScoreBeliefsJob(
            as_model(model), questions, channel_names, state_limit, allow_leaks, self._is_explicit
        )

    def load_provided_beliefs(self, trace: Trace, side_file: SideFile) -> Beliefs:
        return load_provided_beliefs(trace, self._resolve_question(trace), side_file)

    def load_stored_beliefs(self, trace: Trace) -> list[Beliefs]:
        if self.workspace is None:
            return []
        question = self._find_explicit_question(trace)
        return load_beliefs(self.workspace, trace, self._find_harness(trace), question)

    @property
    def _is_explicit(self) -> bool:
        return bool(self.candidates or self.gold)

    def _find_harness(self, trace: Trace) -> Harness | None:
        if self.harness is None:
            return get_default_harness(trace)
        return as_harness(self.harness, trace)

    def _find_explicit_question(self, trace: Trace) -> Question | None:
        """Return the question from `candidates`, else from `workspace`, else from the file."""
        candidates = self.candidates or (
            load_question(self.workspace, trace) if self.workspace else load_file_question(trace)
        )
        if not candidates and self.gold is not None:
            raise InputError("A gold answer is one of the candidates. List them too (--candidate).")
        return build_question(trace, candidates, self.gold) if candidates else None

    def _resolve_question(self, trace: Trace) -> Question:
        if question := self._find_explicit_question(trace):
            return question
        if harness := self._find_harness(trace):
            if question := find_outcome_question(trace, harness, self.workspace):
                return question
            # An outcome function's labels appear only in rollouts, and scripted ones cost nothing.
            if harness.scripted:
                return JobRun(ReplayBeliefsJob(trace, harness)).execute().question
        raise create_no_candidates_error(trace, _NO_CANDIDATES_HINT)


def find_outcome_question(
    trace: Trace, harness: Harness, workspace: Workspace | None
) -> Question | None:
    """Return a question whose candidates are outcome labels: those replayed, or else declared."""
    if workspace and (result := load_or_derive_replay_beliefs(workspace, trace, harness)):
        return result.question
    labels = get_outcome_labels(harness)
    return build_label_question(trace, labels) if labels else None


def resolve_channel(
    traces: Sequence[Trace], channel: str | None, model: object, harness: object, beliefs: object
) -> str:
    """Return the channel name that the arguments select. Raise InputError if they conflict."""
    if not channel:
        has_recorded_beliefs = beliefs is not None or (
            harness is None and any(map(has_beliefs, traces))
        )
        if (
            model is None
            and not has_recorded_beliefs
            and harness is None
            and not get_default_harness(traces[0])
        ):
            raise InputError(
                "This run holds no beliefs. Name an evaluator (--model), a harness for the replay "
                "channel (--harness), or a file of beliefs (--beliefs)."
            )
        channel = (
            DEFAULT_CHANNEL if model is not None else GIVEN if has_recorded_beliefs else REPLAY
        )
    needs_model = channel not in (REPLAY, GIVEN) and bool(Channel.from_name(channel))
    if needs_model != (model is not None):
        advice = (
            "needs an evaluator. Name one" if needs_model else "uses no evaluator. Leave it out"
        )
        raise InputError(f"The {channel} channel {advice} (--model).")
    if beliefs is not None and channel != GIVEN:
        raise InputError(f"The {channel} channel computes its own beliefs. Leave --beliefs out.")
    return channel


def load_side_file(path: str | os.PathLike[str] | None, traces: Sequence[Trace]) -> SideFile:
    if path is None:
        return {}
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    return read_side_file(data, Path(path).name, traces)
