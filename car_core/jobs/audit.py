"""The audit job: check the evidence behind every action of many runs. No model is called."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Self

from car_core.evidence import Audit, Case, EvidenceRule, Summary, audit_run, summarise_audits
from car_core.jobs.base import TransientJob
from car_core.rollout.cost_estimate import NO_COST, CostEstimate
from car_core.runtime.session import Session
from car_core.trace import ToolKind, Trace, compute_hash


@dataclass(frozen=True, eq=False)
class AuditJob(TransientJob[Summary]):
    run_ids: Sequence[str]
    load_run: Callable[[int], Trace]
    """Returns the run at an index of `run_ids`. It is called in the job's thread."""
    rules: Sequence[EvidenceRule] = ()
    kinds: Mapping[str, ToolKind] = field(default_factory=dict)
    cases: Mapping[str, Case] | None = None

    title = "Checking runs"

    @classmethod
    def from_traces(
        cls,
        traces: Sequence[Trace],
        rules: Sequence[EvidenceRule],
        kinds: Mapping[str, ToolKind],
        cases: Mapping[str, Case] | None,
    ) -> Self:
        return cls([trace.id for trace in traces], traces.__getitem__, rules, kinds, cases)

    @cached_property
    def key(self) -> str:
        cases = self.cases and [case.fingerprint for case in self.cases.values()]
        rules = [asdict(rule) for rule in self.rules]
        return f"audit/{compute_hash(self.run_ids, rules, dict(self.kinds), cases)}"

    def estimate_cost(self) -> CostEstimate:
        return NO_COST

    async def run(self, session: Session) -> Summary:
        audits: list[Audit] = []
        for index in range(len(self.run_ids)):
            if session.stop_reason:
                break
            audits.append(audit_run(self.load_run(index), self.rules, self.kinds, self.cases))
            session.report_progress(
                lambda: summarise_audits(audits), len(audits) / len(self.run_ids)
            )
        return summarise_audits(audits)
