"""The replay job: one intervention, many rollouts, and optionally its control."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from car_core.harness import Harness
from car_core.jobs.base import Job
from car_core.jobs.result_kind import ResultKind
from car_core.rollout.cost_estimate import CostEstimate
from car_core.rollout.experiment import (
    Experiment,
    compute_experiment_key,
    estimate_experiment_cost,
    run_experiment,
)
from car_core.rollout.interventions import Intervention
from car_core.rollout.replayer import Replayer
from car_core.runtime.session import Session
from car_core.trace import Trace
from car_core.workspace import StoredResult, Workspace


def _count_scored_rollouts(experiment: Experiment) -> int:
    return sum(arm.failure.trials for arm in (experiment.arm, experiment.control) if arm)


EXPERIMENTS = ResultKind(
    "experiment",
    Experiment,
    is_partial=lambda experiment: experiment.partial or experiment.p_fail is None,
    count_samples=_count_scored_rollouts,
)


def load_experiments(
    workspace: Workspace, trace: Trace, harness: Harness | None = None
) -> list[StoredResult[Experiment]]:
    return EXPERIMENTS.list_entries(workspace, trace.id, harness)


@dataclass(frozen=True, eq=False)
class ReplayJob(Job[Experiment]):
    """`rollouts` and `control` are not part of the key: a larger job extends a smaller one."""

    trace: Trace
    harness: Harness
    intervention: Intervention
    rollouts: int
    seed: int = 0
    control: bool = False
    sequential: bool = False
    """`rollouts` was chosen after seeing earlier results of this experiment."""

    title = "Replaying"

    @staticmethod
    def build_key(trace: Trace, harness: Harness, experiment_key: str) -> str:
        return f"replay/{trace.id}/{harness.fingerprint}/{experiment_key}"

    @cached_property
    def experiment_key(self) -> str:
        return compute_experiment_key(self._replayer, self.intervention, self.seed)

    @property
    def key(self) -> str:
        return self.build_key(self.trace, self.harness, self.experiment_key)

    @property
    def runs(self) -> Sequence[Trace]:
        return [self.trace]

    def estimate_cost(self) -> CostEstimate:
        return estimate_experiment_cost(
            self._replayer, self.intervention, self.rollouts, self._has_control
        )

    async def run(self, session: Session) -> Experiment:
        return await run_experiment(
            Replayer(self.trace, self.harness, session),
            self.intervention,
            self.rollouts,
            self.seed,
            control=self._has_control,
            sequential=self.sequential,
        )

    def save(self, workspace: Workspace, result: Experiment) -> None:
        EXPERIMENTS.save(workspace, self.trace.id, result.key, result, self.harness)

    def load(self, workspace: Workspace) -> Experiment | None:
        return EXPERIMENTS.load(workspace, self.trace.id, self.experiment_key, self.harness)

    @property
    def _has_control(self) -> bool:
        """False for a control that keeps a marked action, which it would only repeat."""
        from car_core.harness_file.marking import get_marked_step

        marked_step = get_marked_step(self.harness)
        return self.control and (
            marked_step is None or self.intervention.control.start_step <= marked_step
        )

    @cached_property
    def _replayer(self) -> Replayer:
        return Replayer(self.trace, self.harness)
