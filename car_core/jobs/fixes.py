"""The jobs that test fixes, and that run one check of an exported pytest file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched

from car_core.comparison.configurations import Baseline, resolve_task_harness
from car_core.errors import InputError
from car_core.fixes.application import Fix
from car_core.fixes.check_runner import CheckResult, iter_check_plans, run_check
from car_core.fixes.export import Suite
from car_core.fixes.keys import SUFFIX_SEPARATOR, compute_result_key
from car_core.fixes.results import FixResult
from car_core.fixes.runner import estimate_fixes_cost, try_fixes
from car_core.fixes.selection import MAX_FAILED_RUNS, MAX_PASSED_RUNS, pick_runs
from car_core.harness import Harness, Judge
from car_core.jobs.base import Job, TransientJob
from car_core.jobs.result_kind import ResultKind
from car_core.rollout.cost_estimate import NO_COST, CostEstimate
from car_core.rollout.scheduler import estimate_total_cost
from car_core.rollout.scoring import estimate_judge_cost, resolve_outcomes
from car_core.runtime.budget import Budget
from car_core.runtime.execution import run_blocking
from car_core.runtime.session import Session
from car_core.trace import Trace, compute_hash
from car_core.workspace import StoredResult, Workspace

FIX_ROLLOUTS = 20


def _count_scored_rollouts(result: FixResult) -> int:
    trials = filter(None, (*result.trials, result.confirmation))
    runs = (run for trial in trials for run in trial.runs)
    return sum(run.unchanged_rate.trials + run.fixed_rate.trials for run in runs)


FIX_RESULTS = ResultKind(
    "fix",
    FixResult,
    is_partial=lambda result: result.partial or result.final.on_failed.change.value is None,
    count_samples=_count_scored_rollouts,
)


@dataclass(frozen=True, eq=False)
class FixJob(Job[FixResult]):
    """`rollouts` and `confirm` are not part of the key: a larger job extends a smaller one."""

    traces: Trace | Sequence[Trace]
    """The runs to test on, or one failed run to which others of its file are added.

    An intervention refers to the first run.
    """
    baseline: Baseline
    fixes: Sequence[Fix]
    rollouts: int = FIX_ROLLOUTS
    seed: int = 0
    confirm: bool = False
    max_failed: int = MAX_FAILED_RUNS
    max_passed: int = MAX_PASSED_RUNS
    """Like `max_failed`, it applies only if `traces` is one run."""

    title = "Testing the fix"

    def __post_init__(self) -> None:
        if not isinstance(self.traces, Trace) and not self.traces:
            raise InputError(
                "There is no run to test the fix on. Pass the failed runs, then others."
            )

    @staticmethod
    def build_key(trace: Trace, harness: Harness, result_key: str) -> str:
        return f"fix/{trace.id}/{harness.fingerprint}/{result_key}"

    @property
    def trace(self) -> Trace:
        """The run that the result is stored under."""
        return self.traces if isinstance(self.traces, Trace) else self.traces[0]

    @cached_property
    def harness(self) -> Harness:
        return resolve_task_harness(self.trace, self.baseline, self.baseline)

    @cached_property
    def result_key(self) -> str:
        return compute_result_key(self.runs, self.baseline, self.fixes, self.seed)

    @property
    def key(self) -> str:
        return self.build_key(self.trace, self.harness, self.result_key)

    @cached_property
    def runs(self) -> Sequence[Trace]:
        """The runs to test on. If selecting them needs a judge, all that it selects from."""
        if not isinstance(self.traces, Trace):
            return list({run.id: run for run in self.traces}.values())
        if self._needs_judge:
            return [self.trace, *self._candidates]
        if self._unscored_candidates:
            return run_blocking(Session(Budget(0)), self._score_and_pick_runs)
        return self._pick_runs({})

    def estimate_cost(self) -> CostEstimate:
        runs, scoring_cost = self.runs, NO_COST
        if self._needs_judge:
            runs = runs[: self.max_failed + self.max_passed]
            scoring_cost = estimate_judge_cost(self._unscored_candidates, self.harness)
        return scoring_cost + estimate_fixes_cost(
            runs, self.baseline, self.fixes, self.rollouts, self.confirm
        )

    async def run(self, session: Session) -> FixResult:
        runs = await self._score_and_pick_runs(session) if self._needs_judge else self.runs
        return await try_fixes(
            session, runs, self.baseline, self.fixes, self.rollouts, self.seed, confirm=self.confirm
        )

    def save(self, workspace: Workspace, result: FixResult) -> None:
        FIX_RESULTS.save(workspace, self.trace.id, self.result_key, result, self.harness)

    def load(self, workspace: Workspace) -> FixResult | None:
        return FIX_RESULTS.load(workspace, self.trace.id, self.result_key, self.harness)

    @cached_property
    def _candidates(self) -> list[Trace]:
        siblings = self.traces.siblings() if isinstance(self.traces, Trace) else ()
        return list({r.id: r for r in siblings if r.steps and r.id != self.trace.id}.values())

    @cached_property
    def _unscored_candidates(self) -> list[Trace]:
        return [run for run in self._candidates if run.passed is None]

    @property
    def _needs_judge(self) -> bool:
        return bool(self._unscored_candidates) and isinstance(self.harness.outcome, Judge)

    def _pick_runs(self, outcomes: Mapping[str, bool | None]) -> list[Trace]:
        return pick_runs(
            self.trace, self._candidates, self.harness, self.max_failed, self.max_passed, outcomes
        )

    async def _score_and_pick_runs(self, session: Session) -> list[Trace]:
        """Score the runs with no recorded outcome. A judge is asked only until there are enough."""
        outcomes: dict[str, bool | None] = {}
        max_runs = max(self.max_failed, 1) + self.max_passed
        batch_size = max_runs if self._needs_judge else len(self._unscored_candidates)
        for runs in batched(self._unscored_candidates, batch_size, strict=False):
            if len(self._pick_runs(outcomes)) == max_runs or session.stop_reason:
                break
            pairs = [(run, resolve_task_harness(run, self.baseline, self.baseline)) for run in runs]
            verdicts = await resolve_outcomes(session, pairs)
            outcomes.update(zip((run.id for run in runs), verdicts, strict=True))
        return self._pick_runs(outcomes)


@dataclass(frozen=True, eq=False)
class ExportedCheckJob(TransientJob[CheckResult]):
    suite: Suite
    check_index: int
    baseline: Baseline
    with_fix: bool = False
    seed: int = 0

    title = "Running the exported test"

    @property
    def key(self) -> str:
        runs = self.suite.traces
        harnesses = (resolve_task_harness(run, self.baseline, self.baseline) for run in runs)
        inputs = self.suite, self.check_index, self.with_fix, self.seed
        return f"check/{compute_hash(*inputs, [harness.fingerprint for harness in harnesses])}"

    def estimate_cost(self) -> CostEstimate:
        check = self.suite.checks[self.check_index]
        plans = iter_check_plans(Session(), self.suite, check, self.baseline, self.with_fix)
        return estimate_total_cost(
            (replayer, plan.start_step, check.repeats) for replayer, plan in plans
        )

    async def run(self, session: Session) -> CheckResult:
        check = self.suite.checks[self.check_index]
        return await run_check(session, self.suite, check, self.baseline, self.with_fix, self.seed)


def list_fix_results(
    workspace: Workspace, trace: Trace, harness: Harness | None = None
) -> list[StoredResult[FixResult]]:
    """Return the fix tests of `trace`, newest first.

    Format version 1 could store one test twice, under 300 and 300.0. The older copy is omitted.
    """
    entries, completed_tests = [], []
    for entry in FIX_RESULTS.list_entries(workspace, trace.id, harness):
        test_inputs = [
            entry.harness,
            entry.key.partition(SUFFIX_SEPARATOR)[2],
            [(t.fix, t.variant, [(r.run_id, r.start) for r in t.runs]) for t in entry.value.trials],
        ]
        if test_inputs not in completed_tests:
            entries.append(entry)
        if not FIX_RESULTS.is_partial(entry.value):
            completed_tests.append(test_inputs)
    return entries


def load_fixes(
    workspace: Workspace, trace: Trace, harness: Harness | None = None
) -> list[FixResult]:
    return [entry.value for entry in list_fix_results(workspace, trace, harness)]
