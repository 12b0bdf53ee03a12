"""Several jobs under one budget."""

from collections.abc import Sequence
from dataclasses import dataclass

from car_core.jobs.base import Job
from car_core.rollout.cost_estimate import NO_COST, CostEstimate
from car_core.runtime.session import Session
from car_core.trace import Trace, compute_hash
from car_core.workspace import Workspace


@dataclass(frozen=True, eq=False)
class JobSequence[T](Job[list[T]]):
    """Runs `jobs` in order until the session stops. Progress snapshots are the current job's."""

    jobs: Sequence[Job[T]]

    title = "Working"

    @property
    def key(self) -> str:
        return f"sequence/{compute_hash([job.key for job in self.jobs])}"

    @property
    def runs(self) -> Sequence[Trace]:
        return [run for job in self.jobs for run in job.runs]

    def estimate_cost(self) -> CostEstimate:
        return sum((job.estimate_cost() for job in self.jobs), NO_COST)

    async def run(self, session: Session) -> list[T]:
        return [await job.run(session) for job in self.jobs if session.stop_reason is None]

    def save(self, workspace: Workspace, result: list[T]) -> None:
        for job, job_result in zip(self.jobs, result, strict=False):
            job.save(workspace, job_result)

    def load(self, workspace: Workspace) -> list[T] | None:
        results = [result for job in self.jobs if (result := job.load(workspace)) is not None]
        return results if len(results) == len(self.jobs) else None
