"""The job that finds the decisive step of one run."""

from dataclasses import dataclass

from car_core.attribution import costs
from car_core.attribution.decisive import DecisiveStep
from car_core.jobs.attribution import AttributionJob
from car_core.jobs.result_kind import ResultKind
from car_core.rollout.replayer import Replayer
from car_core.runtime.session import Session
from car_core.trace import compute_hash
from car_core.workspace import Workspace

DECISIVE_STEPS = ResultKind("decisive", DecisiveStep, lambda r: r.partial, lambda r: r.rollouts)


@dataclass(frozen=True, eq=False)
class DecisiveStepJob(AttributionJob[DecisiveStep]):
    rollouts: int | None = None
    """The minimum per step."""

    title = "Finding the decisive step"

    @property
    def options_key(self) -> str:
        return compute_hash(self.rollouts, self.seed)

    def estimate_calls(self) -> int:
        return costs.estimate_decisive_calls(self._replayer, self.rollouts)

    async def run(self, session: Session) -> DecisiveStep:
        from car_core.attribution.decisive.finder import DecisiveStepFinder
        from car_core.attribution.sampler import RolloutSampler

        replayer = Replayer(self.trace, self.harness, session)
        sampler = RolloutSampler(replayer, self.seed, self.max_calls)
        return await DecisiveStepFinder(sampler, self.rollouts).run()

    def save(self, workspace: Workspace, result: DecisiveStep) -> None:
        DECISIVE_STEPS.save(workspace, self.trace.id, self.options_key, result, self.harness)

    def load(self, workspace: Workspace) -> DecisiveStep | None:
        return DECISIVE_STEPS.load(workspace, self.trace.id, self.options_key, self.harness)
