"""Find the decisive step of many failed runs, under one budget."""

from collections.abc import Callable, Sequence
from functools import partial

from car_core.attribution.cause import VerdictFinder
from car_core.attribution.commitment import check_settings
from car_core.attribution.costs import estimate_decisive_calls
from car_core.attribution.grouping import Causes, RunCause, group_causes
from car_core.attribution.results import DEFAULT_RESCUE_THRESHOLD
from car_core.attribution.sampler import RolloutSampler
from car_core.attribution.verdict import Cause
from car_core.errors import InputError
from car_core.harness import Harness
from car_core.rollout.replayer import Replayer
from car_core.rollout.scoring import resolve_outcomes
from car_core.runtime.session import Session
from car_core.trace import Trace

FIRST_PASS_BUDGET_MULTIPLIER = 2
"""The first pass limits a run to this multiple of its estimated calls, so that one hard run cannot
use the whole budget.
"""


async def attribute_runs(
    session: Session,
    runs: Sequence[tuple[Trace, Harness]],
    *,
    threshold: float = DEFAULT_RESCUE_THRESHOLD,
    seed: int = 0,
) -> Causes:
    """Attribute the failed ones among `runs` within the budget of `session`.

    Runs with no recorded outcome are scored first, and left out if they pass.
    A run that cannot be attributed, such as one that its rule passes, is listed with the reason.
    """
    check_settings(threshold, "search", None)
    distinct_runs = list({trace.id: (trace, harness) for trace, harness in runs}.values())
    outcomes = await resolve_outcomes(session, distinct_runs)
    failed_runs = [run for run, passed in zip(distinct_runs, outcomes, strict=True) if not passed]
    batch = _AttributionBatch(session, failed_runs, threshold, seed)
    for is_first_pass in (True, False):
        for run_index in list(batch.unfinished_searches):
            if session.stop_reason is None:
                await batch.attribute_run(run_index, is_first_pass)
    return batch.build_result()


def _get_blocking_problem(cause: Cause, is_first_pass: bool) -> str | None:
    """In the first pass, only a run with no conclusive rollout is given up."""
    provenance = cause.verdict.provenance
    has_outcomes = provenance.inconclusive < provenance.rollouts
    return None if is_first_pass and has_outcomes else cause.blocking_problem


class _AttributionBatch:
    def __init__(
        self, session: Session, runs: list[tuple[Trace, Harness]], threshold: float, seed: int
    ) -> None:
        self._session, self._runs = session, runs
        self._causes = [RunCause(trace.id, trace.title) for trace, _ in runs]
        self.unfinished_searches: dict[int, tuple[RolloutSampler, VerdictFinder]] = {}
        self._estimated_calls: dict[int, int] = {}
        for run_index, (trace, harness) in enumerate(runs):
            try:
                sampler = RolloutSampler(Replayer(trace, harness, session), seed)
                self.unfinished_searches[run_index] = sampler, VerdictFinder(sampler, threshold)
                self._estimated_calls[run_index] = estimate_decisive_calls(sampler.replayer)
            except InputError as error:
                self._record_error(run_index, error)

    async def attribute_run(self, run_index: int, is_first_pass: bool) -> None:
        sampler, finder = self.unfinished_searches[run_index]
        sampler.reset_budget(
            FIRST_PASS_BUDGET_MULTIPLIER * self._estimated_calls[run_index]
            if is_first_pass
            else None
        )
        try:
            cause = await finder.run(partial(self._report_progress, run_index))
        except InputError as error:
            self._record_error(run_index, error)
            return
        if self._session.stop_reason is None and (
            problem := _get_blocking_problem(cause, is_first_pass)
        ):
            self._record_error(run_index, InputError(problem))
            return
        self._record_cause(run_index, cause)
        if not cause.partial:
            del self.unfinished_searches[run_index]

    def _record_error(self, run_index: int, error: InputError) -> None:
        trace = self._runs[run_index][0]
        self._causes[run_index] = RunCause(trace.id, trace.title, problem=str(error))
        self.unfinished_searches.pop(run_index, None)

    def _record_cause(self, run_index: int, cause: Cause) -> None:
        self._causes[run_index] = RunCause.from_cause(self._runs[run_index][0], cause)

    def _report_progress(
        self, run_index: int, get_partial_result: Callable[[], Cause], fraction: float, _: str
    ) -> None:
        def build_causes() -> Causes:
            self._record_cause(run_index, get_partial_result())
            return self.build_result()

        run_count = len(self._runs)
        total_fraction = (run_count - len(self.unfinished_searches) + fraction) / run_count
        self._session.report_progress(
            build_causes, total_fraction, f"Run {run_index + 1} of {run_count}"
        )

    def build_result(self) -> Causes:
        unfinished = (
            (run_index, self._causes[run_index].cause) for run_index in self.unfinished_searches
        )
        return Causes(
            tuple(self._causes),
            group_causes(self._runs, self._causes),
            self._session.spend,
            bool(self.unfinished_searches),
            sum(
                cause.calls_needed if cause else self._estimated_calls[k] for k, cause in unfinished
            ),
        )
