"""The job that attributes many runs under one budget and groups their causes."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from car_core.attribution.grouping import Causes, RunCause, group_causes
from car_core.attribution.results import DEFAULT_RESCUE_THRESHOLD
from car_core.errors import InputError
from car_core.harness import Harness, Judge
from car_core.jobs.base import Job
from car_core.jobs.cause import CauseJob, load_cause
from car_core.jobs.harnesses import HarnessLike, as_harness
from car_core.rollout.cost_estimate import NO_COST, CostEstimate
from car_core.rollout.scoring import resolve_outcomes
from car_core.runtime.budget import Budget
from car_core.runtime.execution import run_blocking
from car_core.runtime.session import Session
from car_core.trace import Trace, compute_hash
from car_core.workspace import Workspace

_COST_SAMPLE_SIZE = 50
"""The cost of a longer list is extrapolated from this many evenly spaced runs."""


@dataclass(frozen=True, eq=False)
class SharedCausesJob(Job[Causes]):
    pairs: Sequence[tuple[Trace, Harness]]
    """Each run with its harness. Runs with no recorded outcome are scored first."""
    threshold: float = DEFAULT_RESCUE_THRESHOLD
    seed: int = 0

    title = "Finding the causes"

    @classmethod
    def from_runs(
        cls, traces: Iterable[Trace], harness: HarnessLike, threshold: float, seed: int
    ) -> SharedCausesJob:
        runs = list(traces) if isinstance(traces, Iterable) else []
        if not runs or not all(isinstance(trace, Trace) for trace in runs):
            raise InputError(
                "traces must be a non-empty list of Trace objects, such as car.load(path)."
            )
        loaded_harness = harness and as_harness(harness, Trace([]))
        pairs = [(run, as_harness(loaded_harness, run)) for run in runs if not run.passed]
        job = cls(pairs, threshold, seed)
        if not job.candidates:
            raise InputError("Every one of these runs passed, so there is no failure to attribute.")
        return job

    @cached_property
    def candidates(self) -> list[tuple[Trace, Harness]]:
        """`pairs` without the runs that are known to pass at no cost. A judge is not asked."""
        unjudged = [pair for pair in self.pairs if not isinstance(pair[1].outcome, Judge)]
        outcomes = run_blocking(Session(Budget(0)), lambda s: resolve_outcomes(s, unjudged))
        passed_ids = {run.id for (run, _), passed in zip(unjudged, outcomes, strict=True) if passed}
        return [pair for pair in self.pairs if pair[0].id not in passed_ids]

    @cached_property
    def key(self) -> str:
        inputs = [(trace.id, harness.fingerprint) for trace, harness in self.pairs]
        return f"causes/{compute_hash(inputs, self.threshold, self.seed)}"

    @property
    def runs(self) -> Sequence[Trace]:
        return [trace for trace, _ in self.pairs]

    def estimate_cost(self) -> CostEstimate:
        sampled_pairs = self.candidates[:: len(self.candidates) // _COST_SAMPLE_SIZE + 1]
        total = NO_COST
        for pair in sampled_pairs:
            with suppress(InputError):  # the result lists this run with the reason
                total += self._create_run_job(*pair).estimate_cost()
        scale = len(self.candidates) / max(len(sampled_pairs), 1)
        return replace(
            total, calls=round(scale * total.calls), cost=total.cost and scale * total.cost
        )

    async def run(self, session: Session) -> Causes:
        from car_core.attribution.batch import attribute_runs

        return await attribute_runs(session, self.pairs, threshold=self.threshold, seed=self.seed)

    def save(self, workspace: Workspace, result: Causes) -> None:
        pairs = {pair[0].id: pair for pair in self.pairs}
        for run in result.runs:
            if run.cause:
                self._create_run_job(*pairs[run.run_id]).save(workspace, run.cause)

    def load(self, workspace: Workspace) -> Causes | None:
        causes = self.load_with_problems(workspace, {})
        return causes if any(run.cause for run in causes.runs) else None

    def load_with_problems(self, workspace: Workspace, problems: Mapping[str, str]) -> Causes:
        """Group the stored verdicts. `problems` says, by run id, why a run has none."""
        runs = []
        for trace, harness in self.candidates:
            cause = load_cause(workspace, trace, harness)
            run = RunCause.from_cause(trace, cause)
            runs.append(run if cause else replace(run, problem=problems.get(trace.id, "")))
        return Causes(tuple(runs), group_causes(self.candidates, runs))

    def _create_run_job(self, trace: Trace, harness: Harness) -> CauseJob:
        return CauseJob(trace, harness, self.seed, threshold=self.threshold, shapley_method=None)
