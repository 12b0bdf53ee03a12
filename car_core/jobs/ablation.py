"""The "Why here?" job: which parts of a step's context drive it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from car_core.ablation.estimator import estimate_drivers_cost, find_drivers
from car_core.ablation.results import Drivers, Measure
from car_core.harness import Harness
from car_core.jobs.base import Job
from car_core.jobs.cause import CauseJob
from car_core.jobs.result_kind import ResultKind
from car_core.rollout.cost_estimate import CostEstimate
from car_core.rollout.replayer import Replayer
from car_core.runtime.session import Session
from car_core.trace import Trace
from car_core.workspace import Workspace

ABLATIONS = ResultKind(
    "drivers",
    Drivers,
    is_partial=lambda result: result.partial,
    count_samples=lambda result: result.rollouts,
)


@dataclass(frozen=True, eq=False)
class AblationJob(Job[Drivers]):
    """`rollouts` is not part of the key: a larger job extends a smaller one."""

    trace: Trace
    harness: Harness
    step: int
    measure: Measure = "failure"
    by_sentence: bool = False
    rollouts: int | None = None
    seed: int = 0

    title = "Removing parts of the context"

    @property
    def key(self) -> str:
        return f"ablation/{self.trace.id}/{self.harness.fingerprint}/{self._result_key}"

    @property
    def runs(self) -> Sequence[Trace]:
        return [self.trace]

    def estimate_cost(self) -> CostEstimate:
        replayer = Replayer(self.trace, self.harness)
        return estimate_drivers_cost(
            replayer, self.step, self.measure, self.rollouts, self.by_sentence
        )

    async def run(self, session: Session) -> Drivers:
        replayer = Replayer(self.trace, self.harness, session)
        return await find_drivers(
            replayer, self.step, self.measure, self.rollouts, self.seed, self.by_sentence
        )

    def save(self, workspace: Workspace, result: Drivers) -> None:
        ABLATIONS.save(workspace, self.trace.id, self._result_key, result, self.harness)

    def load(self, workspace: Workspace) -> Drivers | None:
        return ABLATIONS.load(workspace, self.trace.id, self._result_key, self.harness)

    @property
    def _result_key(self) -> str:
        return f"{self.step}/{self.measure}/{self.by_sentence}/{self.seed}"


@dataclass(frozen=True, eq=False)
class DecisiveAblationJob(Job[Drivers]):
    """Finds the decisive step, and runs `ablation` there. With none, `ablation` keeps its step."""

    ablation: AblationJob

    title = AblationJob.title

    @property
    def key(self) -> str:
        return f"decisive/{self.ablation.key}"

    @property
    def runs(self) -> Sequence[Trace]:
        return self.ablation.runs

    def estimate_cost(self) -> CostEstimate:
        return self._search_job.estimate_cost() + self.ablation.estimate_cost()

    async def run(self, session: Session) -> Drivers:
        from car_core.attribution.cause import VerdictFinder
        from car_core.attribution.sampler import RolloutSampler

        job = self.ablation
        sampler = RolloutSampler(Replayer(job.trace, job.harness, session), job.seed)
        cause = await VerdictFinder(sampler).run(
            lambda _, fraction, note: session.report_progress(lambda: None, None, note)
        )
        session.save_checkpoint(self._search_job, cause)
        return await self._create_job_at(cause.verdict.step).run(session)

    def save(self, workspace: Workspace, result: Drivers) -> None:
        self._create_job_at(result.step).save(workspace, result)

    def load(self, workspace: Workspace) -> Drivers | None:
        cause = self._search_job.load(workspace)
        return self._create_job_at(cause.verdict.step).load(workspace) if cause else None

    @property
    def _search_job(self) -> CauseJob:
        job = self.ablation
        return CauseJob(job.trace, job.harness, job.seed, shapley_method=None)

    def _create_job_at(self, step: int | None) -> AblationJob:
        return self.ablation if step is None else replace(self.ablation, step=step)


def list_ablations(
    workspace: Workspace, trace: Trace, harness: Harness | None = None
) -> list[Drivers]:
    """Return one result per step and measure: the newest complete one, else the newest partial."""
    results = [entry.value for entry in ABLATIONS.list_entries(workspace, trace.id, harness)]
    selected: dict[tuple[int, Measure], Drivers] = {}
    for result in sorted(results, key=ABLATIONS.is_partial):
        selected.setdefault((result.step, result.measure), result)
    return list(selected.values())


def find_last_write_step(trace: Trace, harness: Harness) -> int:
    """Return the last write step, else the last step. Used if no resample rescues the run."""
    write_steps = (
        step.index
        for step in trace.steps
        if any(trace.get_call_kind(call, harness.kinds) == "write" for call in step.calls)
    )
    return max(write_steps, default=len(trace.steps) - 1)
