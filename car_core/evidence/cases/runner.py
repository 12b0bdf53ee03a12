"""Run a policy on evidence cases, and return each rollout as a `Trace`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

from car_core.errors import InputError
from car_core.evidence.cases.environment import build_initial_trace
from car_core.evidence.cases.harness import case_harness
from car_core.evidence.cases.matching import audit_against_cases
from car_core.evidence.cases.metrics import compute_metrics
from car_core.evidence.cases.model import Case
from car_core.evidence.summary import Summary
from car_core.harness import Harness
from car_core.models import ModelLike
from car_core.rollout import Plan, Provenance
from car_core.rollout.replayer import Replayer, Seed
from car_core.rollout.scheduler import RolloutBatch, RolloutRequest
from car_core.runtime.budget import UsageTotals
from car_core.runtime.session import Session
from car_core.trace import Trace

MAX_REPEATS = 1000


@dataclass(frozen=True, repr=False)
class CaseRuns:
    traces: list[Trace]
    """The completed runs. Infrastructure errors are counted in `provenance`, not as failures."""
    requested: int
    spend: UsageTotals = field(default_factory=UsageTotals)
    provenance: Provenance = field(default_factory=Provenance)

    @property
    def partial(self) -> bool:
        return len(self.traces) + self.provenance.inconclusive < self.requested

    @cached_property
    def summary(self) -> Summary:
        audits = tuple(filter(None, (audit_against_cases(run, None) for run in self.traces)))
        return Summary(audits, compute_metrics(audits))

    def __repr__(self) -> str:
        return f"<CaseRuns: {self.summary.sentence}>"


def validate_repeats(repeats: int) -> None:
    if not 1 <= repeats <= MAX_REPEATS:
        raise InputError(f"repeats must be between 1 and {MAX_REPEATS:,}, got {repeats}.")


def build_case_provenance(requests: Sequence[RolloutRequest]) -> Provenance:
    """Return the provenance of `requests`. `stand_in` is False: a case has no recorded model."""
    return replace(RolloutBatch.build_provenance(requests), stand_in=False)


def build_request_transcript(request: RolloutRequest) -> Trace:
    """Return the run of a finished `request`, with its repeat as the trial."""
    assert request.rollout
    run = request.replayer.build_transcript(request.plan, request.rollout)
    return replace(run, trial=request.index)


async def execute_cases(
    session: Session,
    cases: Sequence[Case],
    policy: ModelLike | Harness,
    repeats: int = 1,
    seed: Seed = 0,
) -> CaseRuns:
    batch = RolloutBatch(session)
    request_cases: dict[RolloutRequest, Case] = {}
    for case in cases:
        replayer = Replayer(build_initial_trace(case), case_harness(case, policy), session)
        for repeat in range(repeats):
            request_cases[batch.add_request(replayer, Plan(), repeat, seed)] = case

    @cache
    def build_run(request: RolloutRequest) -> Trace:
        run, title = build_request_transcript(request), request_cases[request].title
        name = f"{title}, run {request.index + 1}" if repeats > 1 else title
        return replace(run, name=name, source=f"cases played by {run.model}")

    def build_result() -> CaseRuns:
        traces = [build_run(request) for request in batch.requests if request.outcome]
        provenance = build_case_provenance(batch.requests)
        return CaseRuns(traces, len(batch.requests), session.spend, provenance)

    await batch.run(build_result)
    return build_result()
