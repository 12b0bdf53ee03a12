"""The job behind "Find the cause": all attribution results of one run."""

from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce

from car_core.attribution.decisive import DecisiveStep
from car_core.attribution.results import (
    DEFAULT_RESCUE_THRESHOLD,
    Blame,
    Commitment,
    CommitmentMethod,
    Players,
    ShapleyMethod,
    sum_spend,
)
from car_core.attribution.verdict import Cause
from car_core.harness import Harness
from car_core.jobs.attribution import (
    AttributionJob,
    CommitmentJob,
    ShapleyJob,
    load_blame,
    load_commitment,
)
from car_core.jobs.decisive import DECISIVE_STEPS, DecisiveStepJob
from car_core.rollout.replayer import Replayer
from car_core.runtime.session import Session
from car_core.trace import Trace, compute_hash
from car_core.workspace import Workspace


@dataclass(frozen=True, eq=False)
class CauseJob(AttributionJob[Cause]):
    """Stores the decisive step, the commitment and the Shapley values as their own jobs do."""

    threshold: float = DEFAULT_RESCUE_THRESHOLD
    commitment_method: CommitmentMethod | None = None
    """None spends no call on the commitment. "search" extends that result, under the same key."""
    rollouts: int | None = None
    players: Players = "decisions"
    shapley_method: ShapleyMethod | None = "screening"
    """None leaves the Shapley values out."""
    precision: float | None = None

    title = "Finding the cause"

    @property
    def options_key(self) -> str:
        jobs = (self._decisive_job, self._commitment_job, self._shapley_job)
        return compute_hash([job.options_key for job in jobs if job])

    def estimate_calls(self) -> int:
        commitment_job = self._commitment_job if self.commitment_method else None
        jobs = (self._decisive_job, commitment_job, self._shapley_job)
        return sum(job.estimate_calls() for job in jobs if job)

    async def run(self, session: Session) -> Cause:
        from car_core.attribution.cause import find_cause

        return await find_cause(
            Replayer(self.trace, self.harness, session),
            threshold=self.threshold,
            players=self.players,
            commitment_method=self.commitment_method,
            shapley_method=self.shapley_method,
            rollouts=self.rollouts,
            precision=self.precision,
            max_calls=self.max_calls,
            seed=self.seed,
            on_verdict=partial(session.save_checkpoint, self),
        )

    def save(self, workspace: Workspace, result: Cause) -> None:
        if result.decisive:
            self._decisive_job.save(workspace, result.decisive)
        if result.commitment:
            self._commitment_job.save(workspace, result.commitment)
        if result.blame and self._shapley_job:
            self._shapley_job.save(workspace, result.blame)

    def load(self, workspace: Workspace) -> Cause | None:
        cause = _combine_results(
            self._decisive_job.load(workspace),
            self._commitment_job.load(workspace),
            self._shapley_job.load(workspace) if self._shapley_job else None,
        )
        return cause and replace(cause, is_commitment_requested=bool(self.commitment_method))

    @cached_property
    def _decisive_job(self) -> DecisiveStepJob:
        return DecisiveStepJob(self.trace, self.harness, self.seed, rollouts=self.rollouts)

    @cached_property
    def _commitment_job(self) -> CommitmentJob:
        job = CommitmentJob(self.trace, self.harness, self.seed, threshold=self.threshold)
        return replace(job, method=self.commitment_method or "search", rollouts=self.rollouts)

    @cached_property
    def _shapley_job(self) -> ShapleyJob | None:
        if self.shapley_method is None:
            return None
        job = ShapleyJob(self.trace, self.harness, self.seed, players=self.players)
        return replace(job, method=self.shapley_method, precision=self.precision)


def load_cause(workspace: Workspace, trace: Trace, harness: Harness | None = None) -> Cause | None:
    """Return the latest results of `trace`, whatever options they were computed with."""
    return _combine_results(
        DECISIVE_STEPS.load_latest(workspace, trace.id, harness),
        load_commitment(workspace, trace, harness),
        load_blame(workspace, trace, harness),
    )


def load_cause_step(workspace: Workspace, trace: Trace, harness: Harness | None) -> int | None:
    """Return the step that the stored verdict of `trace` names, if any."""
    cause = load_cause(workspace, trace, harness)
    return cause.step if cause else None


def _combine_results(
    decisive: DecisiveStep | None, commitment: Commitment | None, blame: Blame | None
) -> Cause | None:
    if decisive is None and commitment is None:
        return None
    spends = (result.spend for result in (decisive, commitment, blame) if result)
    return Cause(decisive, commitment, blame, reduce(sum_spend, spends))
