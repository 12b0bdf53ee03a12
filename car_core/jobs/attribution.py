"""The attribution jobs for one run: their base class, the commitment and Shapley values."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from car_core.attribution import costs
from car_core.attribution.results import (
    DEFAULT_RESCUE_THRESHOLD,
    Blame,
    Commitment,
    CommitmentMethod,
    Players,
    ShapleyMethod,
)
from car_core.harness import Harness
from car_core.jobs.base import Job
from car_core.jobs.result_kind import ResultKind
from car_core.rollout.cost_estimate import CostEstimate
from car_core.rollout.replayer import Replayer
from car_core.runtime.session import Session
from car_core.trace import Trace, compute_hash
from car_core.workspace import Workspace

COMMITMENTS = ResultKind("commitment", Commitment, lambda r: r.partial, lambda r: r.rollouts)
BLAMES = ResultKind("blame", Blame, lambda r: r.partial, lambda r: r.rollouts)


@dataclass(frozen=True, eq=False)
class AttributionJob[T](Job[T]):
    """The inputs that all attribution jobs share. They also share one pool of rollouts."""

    trace: Trace
    harness: Harness
    seed: int = 0
    max_calls: int | None = None
    """How many new calls the estimator plans for. None leaves the amount to the estimator."""

    @property
    @abstractmethod
    def options_key(self) -> str:
        """A hash of the options that affect the result."""

    @abstractmethod
    def estimate_calls(self) -> int: ...

    @property
    def key(self) -> str:
        return "/".join((self.title, self.trace.id, self.harness.fingerprint, self.options_key))

    @property
    def runs(self) -> Sequence[Trace]:
        return [self.trace]

    def estimate_cost(self) -> CostEstimate:
        self.trace.get_step(0)  # rejects a run with no step
        calls = self.estimate_calls()
        return self.estimate_cost_of_calls(min(calls, self.max_calls or calls))

    def estimate_cost_of_calls(self, call_count: int) -> CostEstimate:
        # Rollouts start anywhere and run to the end, so the mean call is two thirds into the run.
        start_step = len(self.trace.steps) // 3
        return self._replayer.estimate_cost(call_count, start_step)

    @cached_property
    def _replayer(self) -> Replayer:
        return Replayer(self.trace, self.harness)


@dataclass(frozen=True, eq=False)
class CommitmentJob(AttributionJob[Commitment]):
    threshold: float = DEFAULT_RESCUE_THRESHOLD
    method: CommitmentMethod = "search"
    rollouts: int | None = None

    title = "Finding the point of commitment"

    @property
    def options_key(self) -> str:
        return compute_hash(self.threshold, self.method, self.rollouts, self.seed)

    def estimate_calls(self) -> int:
        return costs.estimate_commitment_calls(self._replayer, self.method, self.rollouts)

    async def run(self, session: Session) -> Commitment:
        from car_core.attribution.commitment import find_commitment

        return await find_commitment(
            Replayer(self.trace, self.harness, session),
            threshold=self.threshold,
            method=self.method,
            rollouts=self.rollouts,
            max_calls=self.max_calls,
            seed=self.seed,
        )

    def save(self, workspace: Workspace, result: Commitment) -> None:
        COMMITMENTS.save(workspace, self.trace.id, self.options_key, result, self.harness)

    def load(self, workspace: Workspace) -> Commitment | None:
        return COMMITMENTS.load(workspace, self.trace.id, self.options_key, self.harness)


@dataclass(frozen=True, eq=False)
class ShapleyJob(AttributionJob[Blame]):
    players: Players = "decisions"
    method: ShapleyMethod = "screening"
    precision: float | None = None

    title = "Splitting the blame"

    @property
    def options_key(self) -> str:
        return compute_hash(self.players, self.method, self.precision, self.seed)

    def estimate_calls(self) -> int:
        return costs.estimate_shapley_calls(self._replayer, self.method, self.players)

    async def run(self, session: Session) -> Blame:
        from car_core.attribution.shapley import estimate_blame

        return await estimate_blame(
            Replayer(self.trace, self.harness, session),
            players=self.players,
            method=self.method,
            precision=self.precision,
            max_calls=self.max_calls,
            seed=self.seed,
        )

    def save(self, workspace: Workspace, result: Blame) -> None:
        BLAMES.save(workspace, self.trace.id, self.options_key, result, self.harness)

    def load(self, workspace: Workspace) -> Blame | None:
        return BLAMES.load(workspace, self.trace.id, self.options_key, self.harness)


def load_commitment(
    workspace: Workspace, trace: Trace, harness: Harness | None = None
) -> Commitment | None:
    """Return the latest commitment of `trace`, whatever options it was computed with."""
    return COMMITMENTS.load_latest(workspace, trace.id, harness)


def load_blame(workspace: Workspace, trace: Trace, harness: Harness | None = None) -> Blame | None:
    """Return the latest Shapley values of `trace`, whatever options they were computed with."""
    return BLAMES.load_latest(workspace, trace.id, harness)
