"""The belief jobs: the replay channel, scoring by an evaluator, and proposing candidates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from car_core.beliefs import REPLAY, Beliefs, Question
from car_core.beliefs.channels import SWAPPED, Channel, parse_channels
from car_core.beliefs.evaluator import ScoringInput
from car_core.beliefs.proposal import estimate_proposal_cost, propose_question
from car_core.beliefs.replay_channel import (
    compute_replay_beliefs,
    count_stored_rollouts,
    estimate_replay_cost,
    get_default_rollout_count,
)
from car_core.beliefs.scoring import (
    build_scoring_input,
    estimate_scoring_cost,
    list_audit_channels,
    score_states,
)
from car_core.beliefs.states import DEFAULT_STATE_CHARACTERS
from car_core.errors import CarError
from car_core.harness import Harness
from car_core.jobs.base import Job, TransientJob
from car_core.jobs.beliefs_results import (
    BELIEFS,
    PROPOSALS,
    load_beliefs,
    load_question,
    save_question,
)
from car_core.jobs.runner import JobRun
from car_core.jobs.sequence import JobSequence
from car_core.models import AnyModel, Model, compute_fingerprint, get_model_name
from car_core.rollout.cost_estimate import NO_COST, CostEstimate
from car_core.rollout.replayer import Replayer
from car_core.runtime.budget import Budget
from car_core.runtime.session import Session
from car_core.trace import Trace, compute_hash
from car_core.workspace import Workspace


@dataclass(frozen=True, eq=False)
class ReplayBeliefsJob(Job[Beliefs]):
    """`rollouts` is not part of the key: a larger job extends a smaller one."""

    trace: Trace
    harness: Harness
    question: Question | None = None
    """None takes the candidates from the outcome labels."""
    rollouts: int | None = None
    """Per step. None selects the harness's default."""
    seed: int = 0
    freezes_question: bool = False
    stores_rollouts: bool = True
    """False suits a scripted agent, whose rollouts are faster to sample than to store."""

    title = "Redrawing each step"

    @property
    def key(self) -> str:
        return f"beliefs/{self.trace.id}/{self.harness.fingerprint}/{self._result_key}"

    @property
    def runs(self) -> Sequence[Trace]:
        return [self.trace]

    @property
    def rollouts_per_step(self) -> int:
        return get_default_rollout_count(self.harness) if self.rollouts is None else self.rollouts

    def estimate_cost(self, workspace: Workspace | None = None) -> CostEstimate:
        """With `workspace`, exclude the rollouts that it holds."""
        replayer = Replayer(self.trace, self.harness, Session(store=workspace))
        return estimate_replay_cost(replayer, self.rollouts_per_step, self.seed)

    async def run(
        self, session: Session, report: Callable[[Callable[[], Beliefs], float], None] | None = None
    ) -> Beliefs:
        if not self.stores_rollouts:
            session.store = None
        replayer = Replayer(self.trace, self.harness, session)
        return await compute_replay_beliefs(
            replayer, self.question, self.rollouts_per_step, self.seed, report=report
        )

    def save(self, workspace: Workspace, result: Beliefs) -> None:
        if self.freezes_question and self.question:
            save_question(workspace, self.trace, self.question)
        BELIEFS.save(workspace, self.trace.id, self._result_key, result, self.harness)

    def load(self, workspace: Workspace) -> Beliefs | None:
        return BELIEFS.load(workspace, self.trace.id, self._result_key, self.harness)

    @property
    def _result_key(self) -> str:
        return compute_hash(REPLAY, self.question and self.question.key, self.seed)


@dataclass(frozen=True, eq=False)
class ReplayBeliefsBatchJob(JobSequence[Beliefs]):
    """A sequence whose progress snapshots hold the results of all the finished runs."""

    jobs: Sequence[ReplayBeliefsJob]

    title = ReplayBeliefsJob.title

    async def run(self, session: Session) -> list[Beliefs]:
        results: list[Beliefs] = []
        store, job_count = session.store, len(self.jobs)

        def report_progress(_: object, fraction: float) -> None:
            note = f"Redrawing run {len(results) + 1} of {job_count}"
            session.report_progress(results.copy, (len(results) + fraction) / job_count, note)

        for job in self.jobs:
            session.store = store  # the previous job may have disabled it
            try:
                results.append(await job.run(session, report_progress))
            except CarError as error:
                session.fail(error)  # the earlier runs' results are still stored
            if session.stop_reason:
                break
        return results


@dataclass(frozen=True, eq=False)
class StoredRolloutBeliefsJob(TransientJob[Beliefs | None]):
    """The replay channel from the rollouts that other jobs stored. None if there are none."""

    trace: Trace
    harness: Harness
    question: Question | None

    title = "Reading stored rollouts"

    @property
    def key(self) -> str:
        return f"stored-{ReplayBeliefsJob(self.trace, self.harness, self.question).key}"

    def estimate_cost(self) -> CostEstimate:
        return NO_COST

    async def run(self, session: Session) -> Beliefs | None:
        replayer = Replayer(self.trace, self.harness, session)
        if not any(count_stored_rollouts(replayer)[:-1]):
            return None
        return await compute_replay_beliefs(replayer, self.question, stored_only=True)


def load_or_derive_replay_beliefs(
    workspace: Workspace, trace: Trace, harness: Harness
) -> Beliefs | None:
    """Return the stored replay result, or run `StoredRolloutBeliefsJob` with no model calls."""
    stored_results = (b for b in load_beliefs(workspace, trace, harness) if b.channel == REPLAY)
    if (stored_result := next(stored_results, None)) is not None or harness.outcome is None:
        return stored_result
    job = StoredRolloutBeliefsJob(trace, harness, load_question(workspace, trace))
    return JobRun(job, Budget(max_calls=0), workspace).execute()


@dataclass(frozen=True, eq=False)
class ScoreBeliefsJob(Job[list[Beliefs]]):
    """An evaluator scores every state. The result has one item per run and channel, by run."""

    model: AnyModel
    questions: Sequence[tuple[Trace, Question]]
    channel_names: Sequence[str] | None = None
    """None selects the channel audit: every channel that all the runs support."""
    state_limit: int = DEFAULT_STATE_CHARACTERS
    allow_leaks: bool = False
    freezes_question: bool = False

    title = "Scoring states"

    @cached_property
    def key(self) -> str:
        return f"beliefs-scores/{compute_hash(self._result_keys)}"

    @property
    def runs(self) -> Sequence[Trace]:
        return [trace for trace, _ in self.questions]

    def estimate_cost(self) -> CostEstimate:
        return estimate_scoring_cost(self.model, self._scoring_inputs, self._channels)

    async def run(self, session: Session) -> list[Beliefs]:
        return await score_states(
            session, self.model, self._scoring_inputs, self._channels, allow_leaks=self.allow_leaks
        )

    def save(self, workspace: Workspace, result: list[Beliefs]) -> None:
        if self.freezes_question:
            for trace, question in self.questions:
                save_question(workspace, trace, question)
        for (run_id, key), beliefs in zip(self._result_keys, result, strict=True):
            BELIEFS.save(workspace, run_id, key, beliefs)

    def load(self, workspace: Workspace) -> list[Beliefs] | None:
        results = (BELIEFS.load(workspace, run_id, key) for run_id, key in self._result_keys)
        return [result for result in results if result] or None

    @cached_property
    def _scoring_inputs(self) -> list[ScoringInput]:
        return [build_scoring_input(*item, self.state_limit) for item in self.questions]

    @cached_property
    def _channels(self) -> list[Channel]:
        if self.channel_names:
            return parse_channels(self.channel_names)
        return list_audit_channels(self._scoring_inputs)

    @cached_property
    def _result_keys(self) -> list[tuple[str, str]]:
        """The run id and the storage key of each item of the result."""
        keys = []
        for scoring_input in self._scoring_inputs:
            for channel in self._channels:
                inputs = [channel.name, get_model_name(self.model), scoring_input.question.key]
                if not self._has_default_settings:
                    inputs += [
                        compute_fingerprint(self.model),
                        f"{self.state_limit}/{self.allow_leaks}",
                    ]
                if channel.method == SWAPPED and scoring_input.swap_source:
                    inputs.append(scoring_input.swap_source.states.trace.id)
                keys.append((scoring_input.states.trace.id, compute_hash(*inputs)))
        return keys

    @property
    def _has_default_settings(self) -> bool:
        """Default settings are left out of a key, which then equals that of format version 1."""
        return (
            isinstance(self.model, Model)
            and self.model == Model(self.model.model)
            and self.state_limit == DEFAULT_STATE_CHARACTERS
            and not self.allow_leaks
        )


@dataclass(frozen=True, eq=False)
class ProposeCandidatesJob(Job[Question]):
    """The proposal is stored apart from the frozen question, until the user accepts it."""

    trace: Trace
    model: AnyModel

    title = "Proposing candidates"

    @property
    def key(self) -> str:
        return f"proposal/{self.trace.id}/{self._model_fingerprint}"

    @property
    def runs(self) -> Sequence[Trace]:
        return [self.trace]

    def estimate_cost(self) -> CostEstimate:
        return estimate_proposal_cost(self.model, self.trace)

    async def run(self, session: Session) -> Question:
        return await propose_question(session, self.model, self.trace)

    def save(self, workspace: Workspace, result: Question) -> None:
        PROPOSALS.save(workspace, self.trace.id, self._model_fingerprint, result)

    def load(self, workspace: Workspace) -> Question | None:
        return PROPOSALS.load(workspace, self.trace.id, self._model_fingerprint)

    @cached_property
    def _model_fingerprint(self) -> str:
        return compute_fingerprint(self.model)
