"""The jobs that compare recorded runs, and that run several harnesses on the same tasks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import cast

from car_core.comparison import Comparison, Side, Variant, compare_sides
from car_core.comparison.comparing import compare_rescored
from car_core.comparison.configurations import Baseline, Configuration, resolve_task_harness
from car_core.comparison.pairing import PAIR_AUTO, pair_runs
from car_core.comparison.running import (
    check_configurations,
    estimate_sides_cost,
    run_sides,
)
from car_core.comparison.scoring import Scorer, as_scorer, check_outcomes
from car_core.comparison.stored import StoredComparison
from car_core.comparison.tasks import DEFAULT_REPEATS, select_distinct_tasks
from car_core.jobs.base import Job, TransientJob
from car_core.jobs.result_kind import ResultKind
from car_core.rollout.cost_estimate import NO_COST, CostEstimate
from car_core.rollout.scoring import estimate_judge_cost
from car_core.runtime.session import Session
from car_core.trace import Trace, compute_hash
from car_core.workspace import Workspace

COMPARISONS = ResultKind(
    "comparison",
    StoredComparison,
    is_partial=lambda stored: any(s.pending or not s.count_scored_runs() for s in stored.sides),
    count_samples=lambda stored: sum(side.count_scored_runs() for side in stored.sides),
)


@dataclass(frozen=True, eq=False)
class RecordedComparisonJob(TransientJob[Comparison]):
    """Compares `sides` with the first. If set, `outcome` rescores every run."""

    sides: Sequence[Side]
    pair_by: str = PAIR_AUTO
    outcome: Scorer | None = None

    title = "Comparing"

    @cached_property
    def key(self) -> str:
        sides = [(side.name, [run.id for run in side.runs]) for side in self.sides]
        rule = self.outcome and as_scorer(self.outcome).outcome_fingerprint
        return f"recorded-comparison/{compute_hash(sides, self.pair_by, rule)}"

    def check_outcome_rules(self) -> None:
        """Raise the `OutcomeRuleMismatchError` that `run` would raise, if any."""
        if self.outcome is None:
            check_outcomes(self.sides, pair_runs(self.sides, self.pair_by).tasks)

    def estimate_cost(self) -> CostEstimate:
        if self.outcome is None:
            return NO_COST
        runs = [run for side in self.sides for run in side.runs]
        return estimate_judge_cost(runs, as_scorer(self.outcome))

    async def run(self, session: Session) -> Comparison:
        if self.outcome is None:
            return compare_sides(self.sides, self.pair_by)
        return await compare_rescored(session, self.sides, self.outcome, self.pair_by)


@dataclass(frozen=True, eq=False)
class HarnessComparisonJob(Job[Comparison]):
    """Runs each of `configurations` on each distinct task of `traces`."""

    traces: Sequence[Trace]
    configurations: Mapping[str, Configuration]
    """By side name. The first is the baseline."""
    repeats: int = DEFAULT_REPEATS
    seed: int = 0

    title = "Running the tasks"

    def __post_init__(self) -> None:
        check_configurations(self.tasks, self.configurations)

    @staticmethod
    def build_key(first_task: Trace, result_key: str) -> str:
        return f"comparison/{first_task.id}/{result_key}"

    @cached_property
    def tasks(self) -> list[Trace]:
        return select_distinct_tasks(self.traces)

    @property
    def baseline(self) -> Baseline:
        return cast(Baseline, next(iter(self.configurations.values())))

    @cached_property
    def result_key(self) -> str:
        sides = [(name, self._list_fingerprints(c)) for name, c in self.configurations.items()]
        return compute_hash([task.id for task in self.tasks], sides, self.repeats, self.seed)

    @property
    def key(self) -> str:
        return self.build_key(self.tasks[0], self.result_key)

    @property
    def runs(self) -> Sequence[Trace]:
        return self.traces

    def estimate_cost(self) -> CostEstimate:
        return estimate_sides_cost(self.tasks, self.configurations, self.repeats)

    async def run(self, session: Session) -> Comparison:
        return await run_sides(session, self.tasks, self.configurations, self.repeats, self.seed)

    def save(self, workspace: Workspace, result: Comparison) -> None:
        stored = StoredComparison.from_comparison(result, self.tasks)
        COMPARISONS.save(workspace, self.tasks[0].id, self.result_key, stored)

    def load(self, workspace: Workspace) -> Comparison | None:
        stored = COMPARISONS.load(workspace, self.tasks[0].id, self.result_key)
        return stored.comparison if stored else None

    def _list_fingerprints(self, configuration: Configuration) -> list[str]:
        """Return the distinct fingerprints of the harnesses that `configuration` resolves to."""
        # A variant changes the baseline in the same way on every task.
        tasks = self.tasks[:1] if isinstance(configuration, Variant) else self.tasks
        harnesses = [resolve_task_harness(task, configuration, self.baseline) for task in tasks]
        distinct_harnesses = {id(harness): harness for harness in harnesses}.values()
        return sorted({harness.fingerprint for harness in distinct_harnesses})


def list_comparisons(workspace: Workspace, first_task: Trace) -> dict[str, StoredComparison]:
    """Return the comparisons whose first task is `first_task` by result key, newest first."""
    return {entry.key: entry.value for entry in COMPARISONS.list_entries(workspace, first_task.id)}


def load_latest_comparison(workspace: Workspace, first_task: Trace) -> Comparison | None:
    """Return the newest complete comparison, or else the newest partial one."""
    stored = COMPARISONS.load_latest(workspace, first_task.id)
    return stored.comparison if stored else None
